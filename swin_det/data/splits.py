"""One split: its usable images, the instances that training uses, and the validation holdout."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from swin_det.data.annotations import Annotations, SplitSource, contains_masks
from swin_det.data.formats import read_annotations
from swin_det.data.image_files import (
    find_identical_files,
    locate_images,
    split_path,
    verify_images,
)
from swin_det.data.images import IgnoreExifPath, Size, read_pixels
from swin_det.data.packed import PackedStrings
from swin_det.data.validation import (
    MIN_EVIDENCE_COUNT,
    Problem,
    diagnose_box_format,
    report_instance_problem,
    report_problem,
)
from swin_det.structures.boxes import exceeds_image, has_low_iou, is_normalized, is_trainable
from swin_det.structures.instances import Instances

HOLDOUT_FRACTION = 0.2
_MAX_CACHED_SPLITS = 6
_split_cache: dict[SplitSource, "Split"] = {}


@dataclass(frozen=True, eq=False)
class Split:
    """The validated images and instances of one source.

    Attributes:
        source: The files that were read.
        annotations: Their full content, including images outside this split.
        rows: `(N,)` ascending rows of `annotations.images`, one per usable image.
        paths: The N file paths.
        image_sizes: `(N, 2)` width and height.
        pixel_types: `(N,)` records of `sample_type` and `band_count`.
        instances: The trainable rows of `annotations.instances`, including crowd regions.
        problems: The problems found in the annotations and images.
        exif_ignored: Whether the annotation tool ignored EXIF orientation.
    """

    source: SplitSource
    annotations: Annotations
    rows: np.ndarray
    paths: PackedStrings
    image_sizes: np.ndarray
    pixel_types: np.ndarray
    instances: np.ndarray
    problems: tuple[Problem, ...]
    exif_ignored: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self  # Immutable, and too large to copy for each subset of a dataset.

    @cached_property
    def _offsets(self) -> np.ndarray:
        """`(N + 1,)` start of each image's rows in `instances`."""
        return np.append(np.searchsorted(self.instances["image"], self.rows), len(self.instances))

    @property
    def instance_count(self) -> int:
        """The number of instances, including crowd regions."""
        return len(self.instances)

    @property
    def instances_per_image(self) -> np.ndarray:
        """`(N,)` instance counts."""
        return np.diff(self._offsets)

    @property
    def annotated(self) -> bool:
        """False for a file that only lists images, such as COCO's test-dev."""
        return len(self.annotations.instances) > 0

    @property
    def has_masks(self) -> bool:
        return contains_masks(self.instances)

    @property
    def relative_box_sides(self) -> np.ndarray:
        """The square root of each non-crowd box's area, divided by its image's long side."""
        long_sides = np.repeat(self.image_sizes.max(axis=1), self.instances_per_image)
        sides = np.sqrt(self.instances["box"][:, 2:].prod(axis=1)) / long_sides
        return sides[~self.instances["crowd"]]

    def get_image_name(self, index: int) -> str:
        """Return an image's name as written in the annotations."""
        return self.annotations.images.names[self.rows[index]]

    def get_image_path(self, index: int) -> str:
        """Return an image's path, for `read_image`."""
        return IgnoreExifPath(self.paths[index]) if self.exif_ignored else self.paths[index]

    def get_image_size(self, index: int) -> Size:
        """Return an image's width and height."""
        width, height = self.image_sizes[index].tolist()
        return width, height

    def read_pixels(self, index: int) -> np.ndarray:
        """Return an image as `(H, W, bands)` in its stored depth, oriented as annotated."""
        return read_pixels(self.get_image_path(index), self.get_image_size(index))[0]

    def get_instance_table(self, index: int) -> np.ndarray:
        """Return an image's rows of `instances`."""
        start, stop = self._offsets[index : index + 2]
        return self.instances[start:stop]

    def get_instances(self, index: int, classes: Sequence[str]) -> Instances:
        """Return an image's instances of `classes`, with labels that index it."""
        table = self.annotations.relabel_instances(self.get_instance_table(index), classes)
        return self.annotations.to_instances(table, *self.get_image_size(index))

    def exclude_images(self, names: Sequence[str]) -> "Split":
        """Return the split without the images that have one of `names`."""
        if not names:
            return self
        excluded = dict.fromkeys([*self.source.exclude_images, *names])
        keep = [index for index in range(len(self)) if self.get_image_name(index) not in excluded]
        return replace(
            self,
            source=replace(self.source, exclude_images=tuple(excluded)),
            rows=self.rows[keep],
            paths=PackedStrings(self.paths[index] for index in keep),
            image_sizes=self.image_sizes[keep],
            pixel_types=self.pixel_types[keep],
            instances=self.instances[np.isin(self.instances["image"], self.rows[keep])],
        )


def open_split(source: SplitSource, *, thorough: bool = False, reuse: bool = False) -> Split:
    """Read and validate a split.

    Args:
        source: Its files.
        thorough: Decode every image, even in a large dataset.
        reuse: Accept this process's last validation of the same, unchanged annotations.
    """
    annotations, key = read_annotations(source), replace(source, exclude_images=())
    split = _split_cache.pop(key, None)
    if not reuse or split is None or split.annotations is not annotations:
        split = _build_split(key, annotations, thorough)
    _split_cache[key] = split
    if len(_split_cache) > _MAX_CACHED_SPLITS:
        del _split_cache[next(iter(_split_cache))]
    return split.exclude_images(source.exclude_images)


def select_image_rows(annotations: Annotations, source: SplitSource) -> np.ndarray:
    """Return the rows of `annotations.images` on the source's side of the holdout, or all rows."""
    rows = np.arange(len(annotations.images))
    if source.holdout is None:
        return rows
    if source.split_version == 1:
        return rows[_select_holdout_by_rank(annotations) == (source.holdout == "val")]
    is_holdout = _select_holdout_by_hash(annotations)
    if source.holdout == "train":
        return rows[~is_holdout]
    # A copy of a training image leaves the holdout, because an earlier run may have trained on it.
    paths = np.array(locate_images(list(annotations.images.names), rows, source.images)[0], object)
    duplicates = find_identical_files(
        *(filter(_is_readable, paths[side]) for side in (is_holdout, ~is_holdout))
    )
    return np.array([row for row in rows[is_holdout] if paths[row] not in duplicates], int)


def _is_readable(path: str) -> bool:
    return os.access(path, os.R_OK)


def _select_holdout_by_hash(annotations: Annotations) -> np.ndarray:
    """Hold out each image whose name hashes below a threshold, which growth can only lower."""
    hashes = np.array([_hash_image_name(name) for name in annotations.images.names])
    # In a very small dataset, the threshold rises until one annotated image is held out.
    annotated_hashes = hashes[annotations.instances["image"]]
    threshold = annotated_hashes.min() if len(annotated_hashes) else 0.0
    return hashes <= max(HOLDOUT_FRACTION, threshold)


def _hash_image_name(name: str) -> float:
    """Map a name to [0, 1), ignoring directories unless they number it: `case7/image.png`."""
    parts = split_path(name)[-2:]
    is_numbered = [bool(re.search(r"\d", os.path.splitext(part)[0])) for part in parts]
    key = parts if is_numbered == [True, False] else parts[-1:]
    return int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:6], "big") / 2**48


def _select_holdout_by_rank(annotations: Annotations) -> np.ndarray:
    """Split version 1: the first fifth in hash order, of images with and without instances."""
    keys = (ascii(split_path(name)[-1:]).encode() for name in annotations.images.names)
    order = np.argsort([hashlib.sha256(key).hexdigest() for key in keys], kind="stable")
    has_instances = np.isin(order, annotations.instances["image"])
    positives, negatives = order[has_instances], order[~has_instances]
    positive_count = max(round(len(positives) / 5), min(len(positives) - 1, 1))
    holdout_rows = np.concatenate([positives[:positive_count], negatives[: len(negatives) // 5]])
    return np.isin(np.arange(len(order)), holdout_rows)


def find_box_format_error(
    annotations: Annotations, table: np.ndarray, image_sizes: np.ndarray
) -> list[Problem]:
    """Return a fatal problem if most boxes in `table` are not `x, y, width, height` in pixels."""
    diagnosis = diagnose_box_format(table["box"], image_sizes)
    masked = table[(table["mask"] >= 0) & ~table["crowd"]]
    is_mismatched = has_low_iou(masked["box"], annotations.segmentations.get_boxes(masked["mask"]))
    if not diagnosis and is_mismatched.sum() >= MIN_EVIDENCE_COUNT and is_mismatched.mean() > 0.5:
        diagnosis = "are far from their masks"
    if not diagnosis:
        return []
    summary = (
        f"{annotations.path}: most boxes {diagnosis}. Convert them to x, y, width, height in "
        "pixels, inside their image."
    )
    return [Problem(summary, blocking=True, fatal=True)]


def _build_split(source: SplitSource, annotations: Annotations, thorough: bool) -> Split:
    rows = select_image_rows(annotations, source)
    files = verify_images(annotations.images, rows, source.images, thorough)
    usable = np.flatnonzero(files.sizes.all(axis=1))
    rows, sizes = rows[usable], files.sizes[usable]
    paths = PackedStrings(files.paths[index] for index in usable.tolist())

    table = annotations.select_instances(rows)
    instance_sizes = sizes[np.searchsorted(rows, table["image"])]
    problems = (
        *annotations.problems,
        *files.problems,
        *find_box_format_error(annotations, table, instance_sizes),
        *_find_box_problems(annotations, table, instance_sizes),
        *report_problem(
            f"{annotations.path}: images listed under several ids, each with its own annotations",
            (path for path, count in Counter(files.paths).items() if path and count > 1),
        ),
    )
    table = table[is_trainable(table["box"], instance_sizes) & ~table["ignore"]]
    pixel_types = files.pixel_types[usable]
    return Split(
        source, annotations, rows, paths, sizes, pixel_types, table, problems, files.exif_ignored
    )


def _find_box_problems(
    annotations: Annotations, table: np.ndarray, image_sizes: np.ndarray
) -> list[Problem]:
    path, names, boxes = annotations.path, annotations.images.names, table["box"]
    trainable = is_trainable(boxes, image_sizes)
    normalized = ~trainable & is_normalized(boxes)
    return [
        *report_instance_problem(
            f"{path}: boxes that look normalized to 0-1; multiply them by the image's width and "
            "height",
            table["image"][normalized],
            names,
            blocking=True,
        ),
        *report_problem(
            f"{path}: boxes under one pixel or outside their image, not trained on",
            (
                f"{[round(value, 2) for value in row['box'].tolist()]} in {names[row['image']]!r}"
                for row in table[~trainable & ~normalized]
            ),
        ),
        *report_instance_problem(
            f"{path}: boxes that extend far outside their image (a box is x, y, width, height)",
            table["image"][trainable & exceeds_image(boxes, image_sizes)],
            names,
        ),
    ]
