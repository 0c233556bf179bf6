"""The reader of labelme's JSON files, one per image."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_det.data.annotations import Annotations, SplitSource, normalize_class_name
from swin_det.data.formats.common import (
    AnnotationBuilder,
    Candidates,
    ImagePairing,
    build_candidates,
    contains_pattern,
    filter_by_suffix,
    get_directory_split,
    select_labels,
)
from swin_det.data.images import Size, read_image_size
from swin_det.data.json_files import Record, read_json, require_records, to_float_array
from swin_det.data.validation import check_size_limits
from swin_det.errors import DatasetError
from swin_det.structures.boxes import xyxy_to_xywh
from swin_det.structures.masks import RLEMasks, encode_patch, encode_segmentation

MAX_FILE_BYTES = 1024 * 2**20  # A file can embed its image.

_NON_OBJECT_LABELS = ("__ignore__", "_background_")
_NON_REGION_TYPES = ("point", "points", "line", "linestrip")
_POLYGON_TYPES = ("polygon", "rotation", "oriented_rectangle")
_CIRCLE_VERTEX_COUNT = 64
_MAX_COORDINATE_FACTOR = 10  # times the image's long side


def find_labelme_sources(root: Path, files: Sequence[str]) -> Candidates:
    """Find the splits that directory names give."""
    labels = filter_by_suffix(files, [".json"])
    if not contains_pattern((root / label for label in labels), rb'"shapes"\s*:'):
        return {}
    return build_candidates(root, "labelme", map(get_directory_split, labels))


def read_labelme(source: SplitSource) -> Annotations:
    """Read one split. Shapes with the same label and `group_id` are one instance."""
    builder = AnnotationBuilder(source)
    labels = filter_by_suffix(builder.list_files(source.annotations), [".json"])
    pairing = ImagePairing(builder, labels, filter_by_suffix(builder.list_files(source.images)))
    for label in select_labels(labels, source.subset):
        with builder.reading(path := source.annotations / label):
            content = read_json(path, max_bytes=MAX_FILE_BYTES)
            if not isinstance(content, dict) or "shapes" not in content:
                builder.report("JSON files that are not labelme's, omitted", repr(label), False)
            elif image := pairing.find_image(label, str(content.get("imagePath") or "")):
                size = _parse_size(content, path) or read_image_size(str(source.images / image))
                builder.add_image(image, size)
                shapes = require_records(content["shapes"], f'"shapes" in {path}')
                _add_shapes(shapes, size, label, builder)
    pairing.report_unlabeled_images()
    return builder.build()


def _parse_size(content: Record, path: Path) -> Size | None:
    width, height = to_float_array([content.get("imageWidth"), content.get("imageHeight")]).tolist()
    if not (width >= 1 and height >= 1):
        return None
    check_size_limits(width, height, f"the image of {path}")
    return round(width), round(height)


def _add_shapes(shapes: list[Record], size: Size, file: str, builder: AnnotationBuilder) -> None:
    # Each instance's rectangles as corners, and its other shapes as polygons and RLEs.
    groups: dict[tuple[str, Any], tuple[list[np.ndarray], list[Any]]] = {}
    for number, shape in enumerate(shapes, 1):
        subject, shape_type = f"shape {number} in {file!r}", shape.get("shape_type") or "polygon"
        name = "" if shape.get("label") is None else normalize_class_name(shape["label"])
        if name in _NON_OBJECT_LABELS:
            continue
        if shape_type in _NON_REGION_TYPES:
            builder.report("points and lines, omitted", subject, blocking=False)
            continue
        try:
            geometry = _parse_geometry(shape, shape_type, size)
        except (ValueError, TypeError, OverflowError, OSError, SyntaxError):
            builder.report("shapes with invalid points, mask or shape_type", subject)
            continue
        if not name:
            builder.report("shapes with no label", subject)
            continue
        group_id = shape.get("group_id")
        key = name, number if group_id in (None, "") else str(group_id)
        boxes, regions = groups.setdefault(key, ([], []))
        (boxes if shape_type == "rectangle" else regions).append(geometry)
    for (name, _), (boxes, regions) in groups.items():
        box = None
        if boxes:  # Otherwise the box is computed from the mask.
            points = np.concatenate([*boxes, *map(_get_region_points, regions)])
            box = xyxy_to_xywh(_get_hull(points))[0].tolist()
        if any(isinstance(region, dict) for region in regions):
            regions = [
                region if isinstance(region, dict) else encode_segmentation([region], *size[::-1])
                for region in regions
            ]
        builder.add_instance(name, box, regions)


def _get_region_points(region: Any) -> np.ndarray:
    """Return a polygon's vertices, or the corners of an RLE's box, as `(K, 2)`."""
    if not isinstance(region, dict):
        return np.reshape(region, (-1, 2))
    mask = RLEMasks.from_rles([region], *region["size"])
    return mask.boxes[mask.areas > 0].reshape(-1, 2)


def _get_hull(points: np.ndarray) -> np.ndarray:
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def _parse_geometry(shape: Record, shape_type: Any, size: Size) -> Any:
    """Return a rectangle's `(K, 2)` corners, a mask's RLE, or any other shape's flat polygon."""
    points = np.array(shape.get("points"), np.float64)
    if points.shape[1:] != (2,) or not np.abs(points).max() <= _MAX_COORDINATE_FACTOR * max(size):
        raise ValueError("invalid points")
    if shape_type == "rectangle" and len(points) in (2, 4):
        return points
    if shape_type == "mask" and len(points) == 2:
        left, top = points.min(axis=0).astype(int).tolist()
        return _decode_mask(shape.get("mask", ""), left, top, size)
    if shape_type == "circle" and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_VERTEX_COUNT, endpoint=False)
        radius = np.linalg.norm(points[1] - points[0])
        return (points[0] + radius * np.c_[np.cos(angles), np.sin(angles)]).ravel().tolist()
    if shape_type in _POLYGON_TYPES and len(points) >= 3:
        return points.ravel().tolist()
    raise ValueError("invalid shape_type")


def _decode_mask(text: str, left: int, top: int, size: Size) -> dict[str, Any]:
    """Convert a base64 PNG whose corner is at `(left, top)` to an RLE of the whole image."""
    width, height = size
    try:
        patch = np.array(
            Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).convert("L")
        )
    except Image.DecompressionBombError as error:
        raise DatasetError(f"a labelme mask is too large: {error}") from None
    patch = patch[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)] > 0
    return encode_patch(patch, max(left, 0), max(top, 0), height, width)
