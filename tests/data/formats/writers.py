"""Writers of each format's label files, from COCO records."""

import base64
import io
import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from tests.data.helpers import generate_pixels


def write_files(root, files):
    """Write text or bytes by relative path. None writes a unique 64×48 image."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.fromarray(generate_pixels(name)).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def encode_png(pixels):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, "PNG")
    return buffer.getvalue()


def format_yolo_box(index, box, size):
    x, y, width, height = np.divide(box, [*size, *size])
    return f"{index} {x + width / 2:.6f} {y + height / 2:.6f} {width:.6f} {height:.6f}\n"


def format_yolo_polygon(index, polygon, size):
    values = (np.reshape(polygon, (-1, 2)) / size).ravel()
    return f"{index} {' '.join(f'{value:.6f}' for value in values)}\n"


def format_voc(objects, size=(64, 48), file_name="", extra=""):
    """`objects` has pairs of a class name and an xywh box. `extra` goes into each object."""
    elements = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>\n"
        for name, (x, y, width, height) in objects
    )
    return (
        f"<annotation><filename>{file_name}</filename>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{elements}</annotation>"
    )


def build_shape(label, points, shape_type="polygon", mask=None, **fields):
    if mask is not None:
        fields["mask"] = base64.b64encode(encode_png(mask.astype(np.uint8))).decode()
    points = np.reshape(points, (-1, 2)).tolist()
    return dict(label=label, points=points, shape_type=shape_type, **fields)


def format_labelme(shapes, size=(64, 48), image_path=""):
    return json.dumps(
        dict(shapes=shapes, imagePath=image_path, imageWidth=size[0], imageHeight=size[1])
    )


def get_objects(split):
    """Return each image's `(class name, xywh box)` pairs by file name, rounded to 0.01."""
    names = split.annotations.categories.names
    return {
        split.get_image_name(index).rpartition("/")[2]: [
            (names[row["label"]], row["box"].round(2).tolist())
            for row in split.get_instance_table(index)
        ]
        for index in range(len(split))
    }
