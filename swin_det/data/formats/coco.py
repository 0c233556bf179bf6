"""The reader of COCO and LVIS JSON files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.annotations import (
    INSTANCE_DTYPE,
    PLACEHOLDER_LABEL,
    Annotations,
    Categories,
    Id,
    ImageRecords,
    LvisMetadata,
    SplitSource,
    normalize_class_name,
    normalize_id,
    repair_instances,
)
from swin_det.data.json_files import (
    Record,
    parse_flag,
    read_json,
    require_records,
    to_float_array,
)
from swin_det.data.packed import ABSENT, PackedSegmentations, PackedStrings
from swin_det.data.validation import (
    MAX_PIXELS,
    MAX_SIDE,
    Problem,
    check_size_limits,
    report_problem,
)
from swin_det.errors import DatasetError
from swin_det.structures.boxes import has_positive_size

_PLACEHOLDER_NAMES = {"_background_", "__background__", "__ignore__"}
_LVIS_IMAGE_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")


def read_coco(source: SplitSource) -> Annotations:
    """Read a COCO instances file."""
    path = source.annotations
    segmentations = PackedSegmentations(str(path))
    content = read_json(path, segmentations.pack_record)
    if not isinstance(content, dict) or "images" not in content:
        raise DatasetError(f"{path} {_describe_other_content(content)}")
    images, categories, records = (
        require_records(content.get(key), f'"{key}" in {path}')
        for key in ("images", "categories", "annotations")
    )
    if records and "segments_info" in records[0]:
        raise DatasetError(f"{path} is a panoptic file. Use the corresponding instances file.")
    if records and not categories:
        raise DatasetError(
            f'{path} has annotations but no "categories". Add a list that names each category_id, '
            'such as [{"id": 1, "name": "fig"}].'
        )
    return build_annotations(path, images, categories, records, segmentations)


def build_annotations(
    path: Path,
    image_records: list[Record],
    category_records: list[Record],
    records: list[Record],
    segmentations: PackedSegmentations,
    problems: Sequence[Problem] = (),
) -> Annotations:
    """Validate COCO records and convert them to arrays. Every format's reader ends here.

    Args:
        path: The source, for messages.
        image_records: COCO's `images`.
        category_records: COCO's `categories`.
        records: COCO's `annotations`, with each `segmentation` as an index into `segmentations`.
        segmentations: The packed polygons and RLEs.
        problems: Problems that the reader has already found.
    """
    images = _parse_images(image_records, path)
    category_ids = [normalize_id(record.get("category_id")) for record in records]
    categories = _parse_categories(category_records, set(category_ids), path)
    rows_by_id = images.get_rows_by_id()

    table = np.empty(len(records), INSTANCE_DTYPE)
    table["image"] = [rows_by_id.get(normalize_id(item.get("image_id")), -1) for item in records]
    table["label"] = [categories.labels_by_id.get(key, -1) for key in category_ids]
    table["box"] = to_float_array([record.get("bbox") for record in records], (4,))
    table["area"] = to_float_array([record.get("area") for record in records])
    table["area"][table["area"] <= 0] = np.nan
    table["mask"] = [record.get("segmentation", ABSENT) for record in records]
    table["crowd"] = [parse_flag(record.get("iscrowd")) for record in records]
    table["ignore"] = [parse_flag(record.get("ignore")) for record in records]

    problems = list(problems) + report_problem(
        f"{path}: categories that share a name, and count as one class",
        map(repr, categories.find_duplicate_names()),
    )
    for summary, is_affected, blocking in repair_instances(table, images, segmentations):
        rows = np.flatnonzero(is_affected).tolist()
        subjects = (_describe_annotation(records, table, images, row) for row in rows)
        problems += report_problem(f"{path}: annotations {summary}", subjects, blocking)
    table = table[(table["image"] >= 0) & (table["label"] >= 0) & has_positive_size(table["box"])]
    table = table[np.argsort(table["image"], kind="stable")]
    lvis = _parse_lvis_metadata(image_records, category_records, rows_by_id, categories)
    return Annotations(path, images, categories, table, segmentations, tuple(problems), lvis)


def _parse_images(records: list[Record], path: Path) -> ImageRecords:
    """Merge repeated records of one image. Two different images with one id are an error."""
    records_by_id: dict[Id, Record] = {}
    for record in records:
        key, name = normalize_id(record.get("id")), _get_file_name(record)
        if key is None:
            raise DatasetError(f'{path}: the image {name!r} has no "id". Add one.')
        if (first_name := _get_file_name(records_by_id.setdefault(key, record))) != name:
            raise DatasetError(
                f"{path}: image id {key} is both {first_name!r} and {name!r}, so its annotations "
                "could belong to either. Give each image a unique id."
            )
    unique = list(records_by_id.values())
    names = PackedStrings(map(_get_file_name, unique))
    ids = [item["id"] if type(item["id"]) is str else key for key, item in records_by_id.items()]
    fits_int64 = all(type(value) is int and abs(value) < 2**63 for value in ids)
    sides = [to_float_array([item.get(side) for item in unique]) for side in ("width", "height")]
    sizes = np.nan_to_num(np.stack(sides, axis=1)).clip(0, 2**31).round().astype(np.int64)
    sizes[~sizes.all(axis=1)] = 0
    for row in np.flatnonzero((sizes.max(axis=1) > MAX_SIDE) | (sizes.prod(axis=1) > MAX_PIXELS)):
        width, height = sizes[row]
        check_size_limits(width, height, f"{path}: {names[int(row)]!r}")
    return ImageRecords(np.array(ids, np.int64 if fits_int64 else object), names, sizes)


def _get_file_name(record: Record) -> str:
    return str(record.get("file_name") or record.get("coco_url") or "")  # LVIS has only the URL.


def _parse_categories(
    records: list[Record], used_ids: Collection[Id | None], path: Path
) -> Categories:
    """Drop unused placeholder categories, and merge categories that share a name."""
    records_by_id: dict[Id, Record] = {}
    for record in records:
        key = normalize_id(record.get("id"))
        if key is None or record.get("name") is None:
            raise DatasetError(f'{path}: every category needs an "id" and a "name": {record}')
        if (first_name := records_by_id.setdefault(key, record)["name"]) != record["name"]:
            raise DatasetError(
                f"{path}: category id {key} is both {first_name!r} and {record['name']!r}. "
                "Give each category a unique id."
            )
    names = {key: normalize_class_name(record["name"]) for key, record in records_by_id.items()}
    used_names = {name for key, name in names.items() if key in used_ids}
    supercategories = {
        normalize_class_name(record.get("supercategory"))
        for key, record in records_by_id.items()
        if key != 0
    }
    labels_by_name: dict[str, int] = {}
    labels_by_id: dict[Id | None, int] = {}
    ids: list[Id] = []
    for key in sorted(names, key=lambda key: (isinstance(key, str), key)):
        name, original_id = names[key], records_by_id[key]["id"]
        is_root = key == 0 and (supercategories == {name} or name.lower() == "background")
        if key not in used_ids and (is_root or name in _PLACEHOLDER_NAMES or name in used_names):
            labels_by_id[key] = PLACEHOLDER_LABEL
            continue
        if name not in labels_by_name:
            labels_by_name[name] = len(ids)
            ids.append(original_id if isinstance(original_id, str) else key)
        labels_by_id[key] = labels_by_name[name]
    return Categories(tuple(labels_by_name), tuple(ids), labels_by_id)


def _parse_lvis_metadata(
    image_records: list[Record],
    category_records: list[Record],
    rows_by_id: dict[Id | None, int],
    categories: Categories,
) -> LvisMetadata | None:
    if not any("neg_category_ids" in record for record in image_records):
        return None
    image_labels = {}
    for key in _LVIS_IMAGE_KEYS:
        pairs = [
            (rows_by_id[normalize_id(record["id"])], label)
            for record in image_records
            if isinstance(record.get(key), list)
            for category_id in record[key]
            if (label := categories.labels_by_id.get(normalize_id(category_id), -1)) >= 0
        ]
        image_labels[key] = np.array(pairs, np.int64).reshape(-1, 2)
    frequencies = {
        normalize_class_name(record["name"]): str(record.get("frequency", ""))
        for record in category_records
    }
    return LvisMetadata(image_labels, tuple(frequencies[name] for name in categories.names))


def _describe_annotation(
    records: list[Record], table: np.ndarray, images: ImageRecords, row: int
) -> str:
    record, image_row = records[row], table["image"][row]
    text = f"id {record['id']}" if "id" in record else f"box {record.get('bbox')}"
    if image_row >= 0:
        text += f" in {images.names[image_row]!r}"
    else:
        text += f" in image_id {record.get('image_id')!r}"
    if table["label"][row] < 0:
        text += f" with category_id {record.get('category_id')!r}"
    return text


def _describe_other_content(content: Any) -> str:
    first = content[0] if isinstance(content, list) and content else None
    if isinstance(first, dict) and ("score" in first or "image_id" in first):
        return "is a results file: a list of detections. Pass the annotation file here."
    if isinstance(first, dict) and "data" in first:
        return "is in Label Studio's own format. Export the project as COCO."
    if isinstance(content, dict) and "shapes" in content:
        return "is the labelme file of one image. Pass the directory that contains it."
    return 'is not a COCO annotation file: an object with "images", "annotations" and "categories".'
