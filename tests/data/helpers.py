"""A small reference dataset, and the samples that every variant of it must reproduce."""

import contextlib
import io
import json

import numpy as np
import pycocotools.mask
from PIL import Image

from swin_det.cli import main
from swin_det.data import read_image

WIDTH, HEIGHT = 64, 48
CLASSES = ("date", "fig", "hazelnut")
SPECIAL_NAMES = (
    "<script>",
    "a'b\"c",
    "../x",
    "{{fileDirname}}",
    "{{$HOME:x}}",
    "{{_base_.x}}",
    "榛子",
    "[/bold]$\\x$",
)


def build_coco(split="train", count=5, classes=CLASSES):
    """Return COCO content with one two-part polygon of each class in each image."""
    rng = np.random.default_rng(list(split.encode()))
    images, annotations = [], []
    for image_id in range(1, count + 1):
        name = f"{split}{image_id}.png"
        images.append(dict(id=image_id, file_name=name, width=WIDTH, height=HEIGHT))
        for category_id in range(1, len(classes) + 1):
            x, y, w, h = (rng.integers([0, 0, 48, 48], [140, 90, 100, 90]) / 4).tolist()
            polygons = [[x, y, x + w, y, x, y + h / 2], [x, y + h, x + w, y + h, x + w, y + h / 2]]
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image_id,
                    category_id=category_id,
                    bbox=[x, y, w, h],
                    segmentation=polygons,
                    area=int(pycocotools.mask.area(encode_polygons(polygons))),
                    iscrowd=0,
                )
            )
    categories = [dict(id=n, name=name, supercategory="") for n, name in enumerate(classes, 1)]
    return dict(info={}, licenses=[], images=images, annotations=annotations, categories=categories)


def encode_polygons(segmentation, height=HEIGHT, width=WIDTH):
    rle = pycocotools.mask.merge(pycocotools.mask.frPyObjects(segmentation, height, width))
    return dict(size=rle["size"], counts=rle["counts"].decode())


def generate_pixels(name):
    return np.random.default_rng(list(name.encode())).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_images(directory, content):
    directory.mkdir(parents=True, exist_ok=True)
    for image in content["images"]:
        Image.fromarray(generate_pixels(image["file_name"])).save(directory / image["file_name"])


def write_dataset(root, edit=None, classes=CLASSES):
    """Write the reference images, with annotations edited by `edit(content, split)`."""
    for split in ("train", "val"):
        content = build_coco(split, classes=classes)
        write_images(root / "images", content)
        if edit:
            edit(content, split)
        write_json(root / "annotations" / f"{split}.json", content)
    return root


def collect_samples(dataset):
    """Return each split's pixel hashes and instances, sorted."""
    return {
        name: sorted(_get_sample(split, index, dataset.classes) for index in range(len(split)))
        for name, split in dataset.splits.items()
    }


def _get_sample(split, index, classes):
    instances = split.get_instances(index, classes)
    masks = [mask and mask["counts"] for mask in instances.masks]
    columns = (
        [classes[n] for n in instances.labels],
        instances.boxes.tolist(),
        masks,
        instances.crowd.tolist(),
    )
    image = read_image(split.get_image_path(index), split.get_image_size(index))
    return hash(image.tobytes()), sorted(zip(*columns, strict=True))


def get_expected_samples(content):
    """Return what `collect_samples` must give, computed with pycocotools."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    instances = {image["id"]: [] for image in content["images"]}
    for item in content["annotations"]:
        x, y, w, h = item["bbox"]
        mask = encode_polygons(item["segmentation"])["counts"]
        instances[item["image_id"]].append(
            (names[item["category_id"]], [x, y, x + w, y + h], mask, 0)
        )
    return sorted(
        (hash(generate_pixels(image["file_name"]).tobytes()), sorted(instances[image["id"]]))
        for image in content["images"]
    )


def run_command(*arguments):
    """Return a command's exit status, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in arguments])
    return status, out.getvalue(), err.getvalue()


def evaluate_entries(annotations, results, directory, *flags):
    path = write_json(directory / "results.json", results)
    status, out, err = run_command("evaluate", annotations, path, "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def convert_to_results(split):
    """Return a split's ground truth as results entries, with the annotations' ids."""
    categories, images = split.annotations.categories, split.annotations.images
    return [
        entry
        for index, row in enumerate(split.rows)
        for entry in split.get_instances(index, categories.names).to_coco(
            categories.ids, image_id=images.get_id(row)
        )
    ]
