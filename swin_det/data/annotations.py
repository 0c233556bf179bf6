"""The in-memory form of a dataset's annotations, which every format is read into."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

from swin_det.data.packed import ABSENT, PackedSegmentations, PackedStrings
from swin_det.data.validation import Problem
from swin_det.errors import DatasetError
from swin_det.structures.boxes import (
    flip_negative_sizes,
    has_low_iou,
    has_positive_size,
    is_normalized,
    xywh_to_xyxy,
)
from swin_det.structures.instances import Instances

Id = int | str
SPLITS = ("train", "val", "test")
SPLIT_VERSION = 2
PLACEHOLDER_LABEL = -1
INSTANCE_DTYPE = np.dtype(
    [
        ("image", np.int32),  # a row of `images`
        ("label", np.int32),  # an index into `categories.names`
        ("box", np.float64, 4),  # x, y, width, height
        ("area", np.float64),  # NaN if not annotated
        ("mask", np.int32),  # an index into `segmentations`, or ABSENT
        ("crowd", bool),
        ("ignore", bool),
    ]
)


@dataclass(frozen=True)
class SplitSource:
    """The files of one split.

    Attributes:
        annotations: The annotation file or directory.
        images: The directory that image names are relative to.
        holdout: "train" or "val" selects one side of annotations that serve both splits.
        format: A key of `formats.FORMATS`.
        subset: The split's name inside `annotations`, for formats that list several.
        split_version: 1 reproduces the splits of work dirs that record no version.
        exclude_images: Names of images to omit.
    """

    annotations: Path
    images: Path
    holdout: str | None = None
    format: str = "coco"
    subset: str | None = None
    split_version: int = SPLIT_VERSION
    exclude_images: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.holdout not in (None, "train", "val"):
            raise DatasetError(f"holdout is {self.holdout!r}. Use 'train', 'val' or None.")
        if self.split_version not in (1, 2):
            raise DatasetError(f"split_version is {self.split_version!r}. Use 1 or 2.")
        for field in ("annotations", "images"):
            object.__setattr__(self, field, Path(os.path.abspath(getattr(self, field))))


@dataclass(frozen=True)
class Categories:
    """The classes of an annotation source.

    Attributes:
        names: Class names, in the order of their ids.
        ids: The category id of each class, as written in the source.
        labels_by_id: The label of each normalized category id, or `PLACEHOLDER_LABEL`.
    """

    names: tuple[str, ...]
    ids: tuple[Id, ...]
    labels_by_id: dict[Id | None, int]

    def get_label_map(self, classes: Sequence[str]) -> np.ndarray:
        """Return the index in `classes` of each of `names`, or -1 where it is missing."""
        labels = {normalize_class_name(name): label for label, name in enumerate(classes)}
        return np.array([labels.get(name, -1) for name in self.names], int)

    def get_ids(self, classes: Sequence[str]) -> tuple[Id, ...]:
        """Return the category id of each of `classes`. A missing class gets an unused id."""
        ids = dict(zip(self.names, self.ids, strict=True))
        unused_ids = (number for number in count(1) if number not in self.labels_by_id)
        names = map(normalize_class_name, classes)
        return tuple(ids[name] if name in ids else next(unused_ids) for name in names)

    def find_duplicate_names(self) -> list[str]:
        """Return the class names that several category ids share."""
        id_counts = Counter(self.labels_by_id.values())
        return [name for label, name in enumerate(self.names) if id_counts[label] > 1]


@dataclass(frozen=True, eq=False)
class ImageRecords:
    """Image ids, file names and `(N, 2)` sizes (width, height; 0 if not recorded), by row."""

    ids: np.ndarray
    names: PackedStrings
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def get_id(self, row: int) -> Id:
        """Return an image's id, as written in the source."""
        return self.ids.item(row)

    def get_rows_by_id(self) -> dict[Id | None, int]:
        """Return a mapping from normalized image id to row."""
        return {normalize_id(value): row for row, value in enumerate(self.ids.tolist())}


@dataclass(frozen=True, eq=False)
class LvisMetadata:
    """The fields that LVIS's federated evaluation needs.

    Attributes:
        image_labels: For `neg_category_ids` and `not_exhaustive_category_ids`, a `(K, 2)` array of
            image row and label.
        frequencies: "r", "c", "f" or "" for each label.
    """

    image_labels: dict[str, np.ndarray]
    frequencies: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Annotations:
    """The content of one annotation source.

    `instances` is an array of `INSTANCE_DTYPE`, sorted by image and otherwise in source order.
    `dependencies` lists the files and directories, other than `path`, that it was read from.
    """

    path: Path
    images: ImageRecords
    categories: Categories
    instances: np.ndarray
    segmentations: PackedSegmentations
    problems: tuple[Problem, ...]
    lvis: LvisMetadata | None = None
    dependencies: Sequence[str] = ()

    def select_instances(self, image_rows: np.ndarray) -> np.ndarray:
        """Return the rows of `instances` that belong to those images."""
        return self.instances[np.isin(self.instances["image"], image_rows)]

    def relabel_instances(self, table: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Return the rows of `table` whose class is in `classes`, with labels that index it."""
        labels = self.categories.get_label_map(classes)[table["label"]]
        relabeled = table[labels >= 0]
        relabeled["label"] = labels[labels >= 0]
        return relabeled

    def compute_areas(self, table: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
        """Return each row's annotated area, or else that of its mask, or else that of its box."""
        is_missing = np.isnan(table["area"])
        areas = np.where(is_missing, table["box"][:, 2:].prod(axis=1), table["area"])
        for index in np.flatnonzero(is_missing & (table["mask"] >= 0)):
            width, height = image_sizes[index].tolist()
            if rle := self.segmentations.get_rle(table["mask"][index], height, width):
                areas[index] = rle_ops.area(rle)
        return areas

    def to_instances(self, table: np.ndarray, width: int, height: int) -> Instances:
        """Convert rows of `instances` that belong to one image of the given size."""
        masks = [self.segmentations.get_rle(index, height, width) for index in table["mask"]]
        boxes = xywh_to_xyxy(table["box"])
        return Instances(boxes, table["label"], masks=masks, crowd=table["crowd"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Annotations":
        return self  # Immutable, and too large to copy for each subset of a dataset.


def normalize_id(value: Any) -> Id | None:
    """Return the same key for 7, 7.0 and "7", which tools mix within one file."""
    if value is None or type(value) is int:
        return value
    text = str(value)
    digits = text.removesuffix(".0")
    return int(digits) if digits.removeprefix("-").isdecimal() and len(digits) < 100 else text


def normalize_class_name(name: object) -> str:
    """Strip surrounding whitespace and apply Unicode NFC."""
    return unicodedata.normalize("NFC", str(name)).strip()


def get_fuzzy_key(name: str) -> str:
    """Return the same key for names that differ in case, width, separators or a plural s."""
    text = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;\0")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", text).removesuffix("s")


def contains_masks(table: np.ndarray) -> bool:
    """Return whether any non-crowd instance has a mask."""
    return bool(((table["mask"] != ABSENT) & ~table["crowd"]).any())


def repair_instances(
    table: np.ndarray, images: ImageRecords, segmentations: PackedSegmentations
) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Repair `table` in place where the correct value is unambiguous.

    Yields:
        For every other type of problem: its description, a boolean array of the affected rows, and
        whether it is blocking.
    """
    has_image = table["image"] >= 0
    yield "that refer to no image", ~has_image, True
    yield "that refer to no category", table["label"] < 0, True

    rows = table["image"][has_image]
    segmentations.fill_image_sizes(table["mask"][has_image], rows, images.sizes)
    sizes = np.zeros((len(table), 2), np.int64)
    sizes[has_image] = images.sizes[rows]

    mask_boxes = segmentations.get_boxes(table["mask"])
    is_invalid = segmentations.is_invalid(table["mask"], mask_boxes, sizes)
    yield "whose segmentation is corrupt or has another image size", is_invalid, True
    is_box_in_pixels = (np.abs(table["box"][:, 2:]) > 2).all(axis=1)
    is_mask_normalized = is_normalized(mask_boxes) & is_box_in_pixels & ~is_invalid
    yield "whose polygon looks normalized to 0-1 instead of pixels", is_mask_normalized, True
    is_unusable = is_invalid | is_mask_normalized | ~(mask_boxes[:, 2:] > 0).any(axis=1)
    mask_boxes[is_unusable] = np.nan
    table["mask"][is_unusable] = ABSENT

    use_mask_box = ~has_positive_size(table["box"]) & has_positive_size(mask_boxes)
    table["box"] = np.where(use_mask_box[:, None], mask_boxes, flip_negative_sizes(table["box"]))
    yield "with no area (no valid box or mask), omitted", ~has_positive_size(table["box"]), False
    is_mismatched = has_low_iou(table["box"], mask_boxes) & ~table["crowd"]
    yield "whose box is far from their mask (a box is x, y, width, height)", is_mismatched, False
    is_duplicate = _find_duplicates(table, segmentations) & has_image & (table["label"] >= 0)
    yield "that duplicate an earlier one, and count as false negatives", is_duplicate, False


def _find_duplicates(table: np.ndarray, segmentations: PackedSegmentations) -> np.ndarray:
    """Return which rows have the image, label, box and mask of an earlier row."""
    columns = (table["image"], table["label"], *table["box"].T)
    # A vectorized hash leaves few rows to compare in full.
    with np.errstate(over="ignore", invalid="ignore"):
        hashes = np.sum([np.pi**power * column for power, column in enumerate(columns)], axis=0)
    _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    is_candidate = (counts[groups] > 1) & ~table["crowd"] & has_positive_size(table["box"])
    is_duplicate, seen_keys = np.zeros(len(table), bool), set()
    for row in np.flatnonzero(is_candidate):
        mask_hash = hash(repr(segmentations.get(table["mask"][row])))
        key = (*(column[row] for column in columns), mask_hash)
        is_duplicate[row] = key in seen_keys
        seen_keys.add(key)
    return is_duplicate
