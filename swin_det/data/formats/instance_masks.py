"""The reader of one instance-id image per image, as Cellpose and StarDist use."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swin_det.data.annotations import Annotations, SplitSource
from swin_det.data.formats.common import (
    AnnotationBuilder,
    Candidates,
    ImagePairing,
    build_candidates,
    filter_by_suffix,
    get_directory_split,
    get_pairing_key,
    select_labels,
)
from swin_det.data.images import read_label_image
from swin_det.errors import DatasetError
from swin_det.structures.masks import RLEMasks

CLASS_NAME = "object"
MAX_INSTANCES = 1_000_000  # per image

_MASK_SUFFIX = r"_(cp_masks|masks?|labels?)"
_MASK_PATTERN = re.compile(rf"(^|/)(masks?|labels?)/|{_MASK_SUFFIX}\.\w+$", re.IGNORECASE)
_STEM_SUFFIX_PATTERN = re.compile(rf"({_MASK_SUFFIX}|_img|_image)$", re.IGNORECASE)
_CELLPOSE_FLOWS_SUFFIX = "_flows.tif"
_WHITE_VALUES = (2**8 - 1, 2**16 - 1, 2**24 - 1)  # 8-bit, 16-bit and packed RGB
_MIN_BORDER_FRACTION = 0.9  # of the image border, for a value to be the background
_MIN_REGION_RATIO = 0.1  # Smaller regions, relative to a value's largest, are stray pixels.
_MAX_CLASS_COUNT = 20
_MIN_MASK_COUNT = 3


def find_mask_sources(root: Path, files: Sequence[str]) -> Candidates:
    """Find the splits that directory names give, if masks have images of the same name."""
    masks, images = _separate_masks(files)
    if not masks or set(map(_get_key, masks)).isdisjoint(map(_get_key, images)):
        return {}
    return build_candidates(root, "masks", map(get_directory_split, masks))


def read_instance_masks(source: SplitSource) -> Annotations:
    """Read one split. Each positive value, or each color but black, is one object."""
    builder = AnnotationBuilder(source)
    files = builder.list_files(source.annotations)
    # A directory that was passed explicitly need not have a conventional name.
    masks = _separate_masks(files)[0] or filter_by_suffix(files)
    mask_paths = {source.annotations / mask for mask in masks}
    images = _separate_masks(builder.list_files(source.images))[1]
    images = [image for image in images if source.images / image not in mask_paths]
    pairing = ImagePairing(builder, masks, images, _get_key)
    statistics = _RegionStatistics()
    for label in select_labels(masks, source.subset):
        with builder.reading(path := source.annotations / label):
            if image := pairing.find_image(label):
                ids = _clear_background(read_label_image(str(path)), label, builder)
                values, instances = _encode_instances(ids, path)
                builder.add_image(image, (instances.width, instances.height))
                for rle in instances.to_rles():
                    builder.add_instance(CLASS_NAME, segmentation=rle)
                for value in statistics.add_mask(values, instances):
                    builder.report(
                        "mask values that cover separate regions, and are one object each; if they "
                        "are classes, give each object its own value",
                        f"{value} in {label!r}",
                        blocking=False,
                    )
    if statistics.indicates_class_masks():
        builder.report_fatal(
            "mask values cover several separate regions, as in binary or class masks. "
            "Give each object its own value, for example with scipy.ndimage.label."
        )
    pairing.report_unlabeled_images()
    return builder.build()


class _RegionStatistics:
    """Counts the mask values that cover several regions, which is typical of class masks."""

    def __init__(self) -> None:
        self._mask_count = 0
        self._disconnected_count = 0
        self._value_counts: Counter[int] = Counter()
        self._split_counts: Counter[int] = Counter()

    def add_mask(self, values: list[int], instances: RLEMasks) -> list[int]:
        """Count one mask image, and return its values that have several large regions."""
        split_values = []
        for index, value in enumerate(values):
            areas = _compute_region_areas(instances.patch(index)[0])
            self._disconnected_count += len(areas) > 1
            if (areas >= _MIN_REGION_RATIO * areas.max()).sum() > 1:
                split_values.append(value)
        self._mask_count += 1
        self._value_counts.update(values)
        self._split_counts.update(split_values)
        return split_values

    def indicates_class_masks(self) -> bool:
        """Return whether most objects are disconnected, or one of few values is in every mask."""
        return 2 * self._disconnected_count > self._value_counts.total() or (
            self._mask_count >= _MIN_MASK_COUNT
            and len(self._value_counts) <= _MAX_CLASS_COUNT
            and self._mask_count in self._split_counts.values()
        )


def _clear_background(ids: np.ndarray, label: str, builder: AnnotationBuilder) -> np.ndarray:
    """Return `ids` with a white background set to 0, and report any other nonzero background."""
    border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
    values, counts = np.unique(border, return_counts=True)
    value, has_background = values[counts.argmax()], ids.min() <= 0
    if value in _WHITE_VALUES and not has_background:
        return np.where(ids == value, 0, ids)
    if value > 0 and counts.max() >= _MIN_BORDER_FRACTION * len(border):
        if value in _WHITE_VALUES:
            raise DatasetError(
                f"{label!r} has both 0 and a border of {value}, so either could be the background. "
                "Use 0 for the background and positive values for objects."
            )
        summary = "mask values that cover the image border, and are objects; a background must be 0"
        builder.report(summary, f"{value} in {label!r}", blocking=False)
    return ids


def _separate_masks(files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the mask files and the other images."""
    masks, images = [], []
    for file in filter_by_suffix(files):
        if _MASK_PATTERN.search(file):
            masks.append(file)
        elif not file.endswith(_CELLPOSE_FLOWS_SUFFIX):
            images.append(file)
    return masks, images


def _get_key(path: str) -> str:
    return _STEM_SUFFIX_PATTERN.sub("", get_pairing_key(path))


def _encode_instances(ids: np.ndarray, path: Path) -> tuple[list[int], RLEMasks]:
    """Return the positive ids of an `(H, W)` image in ascending order, and their masks."""
    height, width = ids.shape
    is_start = np.ones((width, height), bool)
    is_start[:, 1:] = ids.T[:, 1:] != ids.T[:, :-1]
    x, top = np.nonzero(is_start)
    bottom = top + np.diff(x * height + top, append=height * width)
    runs = np.flatnonzero(ids[top, x] > 0)
    values, instance = np.unique(ids[top[runs], x[runs]], return_inverse=True)
    if len(values) > MAX_INSTANCES:
        raise DatasetError(f"{path} has {len(values):,} ids, above the limit of {MAX_INSTANCES:,}.")
    order = np.argsort(instance, kind="stable")
    columns = [instance[order], *(column[runs[order]] for column in (x, top, bottom))]
    return values.tolist(), RLEMasks.from_runs(columns, len(values), height, width)


def _compute_region_areas(patch: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return np.bincount(ndimage.label(patch, np.ones((3, 3)))[0].ravel())[1:]
