"""A dataset: its splits, its classes and the problems between its splits."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.annotations import SPLIT_VERSION, SPLITS, Id, SplitSource, get_fuzzy_key
from swin_det.data.discovery import find_sources
from swin_det.data.formats.coco_layouts import find_unused_json_files
from swin_det.data.image_files import find_identical_files
from swin_det.data.packed import ABSENT
from swin_det.data.pixels import PixelFormat, estimate_pixel_format, sample_pixels
from swin_det.data.splits import Split, open_split
from swin_det.data.validation import (
    Problem,
    raise_on_errors,
    report_instance_problem,
    report_problem,
)
from swin_det.errors import DatasetError, format_suggestion
from swin_det.structures.boxes import is_normalized
from swin_det.utils.formatting import format_list

COCO_MAX_DETS = 100
_PIXEL_SAMPLE_IMAGES = 64
_MAX_TYPICAL_CROWD_FRACTION = 0.1  # COCO's is about 0.01.


def compute_max_dets(max_instances: int) -> int:
    """Return the detections to keep per image: COCO's 100, or twice a larger instance count."""
    if max_instances <= COCO_MAX_DETS:
        return COCO_MAX_DETS
    return -(-2 * max_instances // 100) * 100


@dataclass(frozen=True)
class Dataset:
    """Validated splits, whose classes are matched by name.

    Attributes:
        splits: By name, with "train" first if it was requested.
        classes: The first split's classes, followed by those that only validation uses.
        category_ids: The id of each class in the first split's annotations.
        problems: The problems within and between the splits.
        skip_bad: Whether unusable images and annotations are omitted instead of stopping a run.
        pixel_format: That of most images in the first split, with their value range.
    """

    splits: dict[str, Split]
    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]
    problems: list[Problem]
    skip_bad: bool
    pixel_format: PixelFormat

    @property
    def has_masks(self) -> bool:
        """Whether the first split has masks."""
        return next(iter(self.splits.values())).has_masks

    @property
    def max_instances(self) -> int:
        """The largest number of instances in one image."""
        return max(int(split.instances_per_image.max(initial=0)) for split in self.splits.values())

    @property
    def detection_limit(self) -> int:
        """The number of detections per image at which recall is not capped."""
        return compute_max_dets(self.max_instances)

    @property
    def notes(self) -> list[str]:
        """Descriptions of the choices that were made automatically."""
        return list(_iter_notes(self))

    def require_usable(self) -> None:
        """Raise a `DatasetError` if any problem stops a run."""
        raise_on_errors(self.problems, self.skip_bad)


@dataclass(frozen=True)
class DatasetOptions:
    """The location of a dataset. Each field is the command-line flag of the same name."""

    data: Path | None = None
    train_annotations: Path | None = None
    train_images: Path | None = None
    val_annotations: Path | None = None
    val_images: Path | None = None
    test_annotations: Path | None = None
    test_images: Path | None = None
    images: Path | None = None
    skip_bad: bool = False
    format: str | None = None

    def find_sources(
        self, splits: Iterable[str] | None = ("train", "val"), split_version: int = SPLIT_VERSION
    ) -> dict[str, SplitSource]:
        """Return the sources of the required `splits`, or with None, of all that exist."""
        names = SPLITS if splits is None else ["val" if s == "valid" else s for s in splits]
        for name in names:
            if name not in SPLITS:
                raise DatasetError(f"there is no split {name!r}. {format_suggestion(name, SPLITS)}")
        root = None if self.data is None else Path(self.data)
        annotations, images = self._get_paths("annotations"), self._get_paths("images", self.images)
        sources = find_sources(root, names, annotations, images, self.format, split_version)
        for name in names:
            if name not in sources and (splits is not None or not sources):
                location = "" if root is None else f" in {root}"
                raise DatasetError(
                    f"found no {name} annotations{location}. Pass --{name}-annotations FILE."
                )
        return sources

    def open_dataset(
        self,
        splits: Iterable[str] | None = ("train", "val"),
        *,
        thorough: bool | None = None,
        split_version: int = SPLIT_VERSION,
    ) -> Dataset | None:
        """Return the dataset, or None if the options specify none. See `open_dataset`."""
        if self.data is None and not self._get_paths("annotations"):
            if self._get_paths("images", self.images):
                raise DatasetError("an image directory needs annotations: also pass --data DIR.")
            return None
        sources, reserved = self.find_sources(splits, split_version), {}
        if splits is not None and "train" in sources and "test" not in sources:
            with suppress(DatasetError):  # Training does not depend on a usable test split.
                reserved["test"] = open_split(self.find_sources(["test"], split_version)["test"])
        return load_dataset(sources, skip_bad=self.skip_bad, thorough=thorough, reserved=reserved)

    def _get_paths(self, suffix: str, default: Path | None = None) -> dict[str, Path]:
        paths = {split: getattr(self, f"{split}_{suffix}") or default for split in SPLITS}
        return {split: Path(path) for split, path in paths.items() if path}


def open_dataset(
    root: str | os.PathLike[str],
    splits: Iterable[str] | None = ("train", "val"),
    *,
    thorough: bool | None = None,
    split_version: int = SPLIT_VERSION,
    **options: Any,
) -> Dataset:
    """Find, read and validate a dataset.

    Args:
        root: The dataset directory, a COCO file or a YOLO description file.
        splits: The required splits, or None for all that exist.
        thorough: Decode every image, even in a large dataset. The default is `skip_bad`.
        split_version: See `SplitSource`.
        **options: The other fields of `DatasetOptions`.
    """
    dataset = DatasetOptions(Path(root), **options).open_dataset(
        splits, thorough=thorough, split_version=split_version
    )
    assert dataset is not None
    return dataset


def load_dataset(
    sources: Mapping[str, SplitSource],
    *,
    skip_bad: bool = False,
    thorough: bool | None = None,
    reserved: Mapping[str, Split] | None = None,
) -> Dataset:
    """Read and validate splits whose files are known.

    Training images that have the bytes of an image in another split are excluded, and listed in
    the training split's `source.exclude_images`.

    Args:
        sources: By split name, with "train" first.
        skip_bad: Omit unusable images and annotations.
        thorough: As in `open_dataset`.
        reserved: Further splits whose images must not be trained on.
    """
    thorough = skip_bad if thorough is None else thorough
    splits = {name: open_split(source, thorough=thorough) for name, source in sources.items()}
    categories = next(iter(splits.values())).annotations.categories
    classes = dict.fromkeys(categories.names)
    problems = list(dict.fromkeys(item for split in splits.values() for item in split.problems))
    pixel_format = _estimate_pixel_format(next(iter(splits.values())))
    for name, split in splits.items():
        splits[name], pixel_problems = _remove_incompatible_images(split, pixel_format)
        problems += pixel_problems
    if "train" in splits:
        for name, split in {**splits, **(reserved or {})}.items():
            if name != "train":
                splits["train"], overlap_problems = _remove_overlap(splits["train"], split, name)
                problems += overlap_problems
        if "val" in splits:
            classes.update(dict.fromkeys(_get_used_classes(splits["val"])))
    for name, split in splits.items():
        if "train" in splits and name != "train":
            problems += _find_untrained_classes(splits["train"], split, name)
        problems += _find_split_problems(split, name)
    problems += _find_similar_class_names(splits.values())
    category_ids = categories.get_ids(list(classes))
    return Dataset(splits, tuple(classes), category_ids, problems, skip_bad, pixel_format)


def _estimate_pixel_format(split: Split) -> PixelFormat:
    """Return the format of the most common pixel type, from evenly spaced images that have it."""
    if split.source.split_version == 1 or not len(split):
        return PixelFormat(strict=False)  # Runs of that version record no pixel format.
    pixel_types = split.pixel_types.copy()
    pixel_types["band_count"][pixel_types["band_count"] == 1] = 3  # Gray and RGB can be mixed.
    unique_types, counts = np.unique(pixel_types, return_counts=True)
    if unique_types[counts.argmax()].tolist() == ("uint8", 3):
        return PixelFormat()
    indices = np.flatnonzero(pixel_types == unique_types[counts.argmax()])
    step = -(-len(indices) // _PIXEL_SAMPLE_IMAGES)
    selected = [*indices[::step], indices[split.pixel_types["band_count"][indices].argmax()]]
    return estimate_pixel_format([sample_pixels(split.read_pixels(i)) for i in np.unique(selected)])


def _remove_incompatible_images(
    split: Split, pixel_format: PixelFormat
) -> tuple[Split, list[Problem]]:
    """Return `split` without the images that `pixel_format` cannot convert, and a report."""
    types, errors = split.pixel_types, {}
    is_same_type = types["sample_type"] == pixel_format.sample_type
    is_same_type &= np.isin(types["band_count"], pixel_format.accepted_band_counts)
    for index in np.flatnonzero(~is_same_type).tolist():
        try:
            pixel_format.convert(split.read_pixels(index), split.paths[index])
        except DatasetError as error:
            errors[split.get_image_name(index)] = str(error).rstrip(".")
    summary = "images whose depth or band count differs from that of most images"
    return split.exclude_images(list(errors)), report_problem(summary, errors.values(), True)


def _remove_overlap(train: Split, other: Split, name: str) -> tuple[Split, list[Problem]]:
    """Return `train` without the images that are also in `other`, and a report of them."""
    duplicates = find_identical_files(train.paths, other.paths)
    subjects = [path if path == copy else f"{copy} = {path}" for path, copy in duplicates.items()]
    # Passing one file for both splits is a deliberate overfitting test.
    if train.source.split_version == 1 or replace(train.source, exclude_images=()) == other.source:
        summary = f"{name} images that are also training images, which inflates the metrics"
        return train, report_problem(summary, subjects)
    names = [train.get_image_name(i) for i, path in enumerate(train.paths) if path in duplicates]
    summary = f"training images that are also {name} images, and are excluded from training"
    return train.exclude_images(names), report_problem(summary, subjects)


def _get_used_classes(split: Split) -> list[str]:
    names = split.annotations.categories.names
    return [names[label] for label in np.unique(split.instances["label"])]


def _find_untrained_classes(train: Split, other: Split, name: str) -> list[Problem]:
    trained = set(_get_used_classes(train))
    untrained = [repr(item) for item in _get_used_classes(other) if trained and item not in trained]
    return report_problem(f"classes with {name} instances but none to train on", untrained)


def _find_similar_class_names(splits: Iterable[Split]) -> list[Problem]:
    groups = defaultdict(list)
    for name in dict.fromkeys(name for split in splits for name in _get_used_classes(split)):
        groups[get_fuzzy_key(name)].append(repr(name))
    return report_problem(
        "similar names that count as different classes; use one spelling if they are one class",
        (" and ".join(names) for names in groups.values() if len(names) > 1),
    )


def _find_split_problems(split: Split, name: str) -> Iterator[Problem]:
    source, table = split.source, split.instances
    if split.has_masks:
        yield from report_instance_problem(
            f"{source.annotations}: instances with a box but no mask, which count for boxes only",
            table["image"][(table["mask"] == ABSENT) & ~table["crowd"]],
            split.annotations.images.names,
        )
    if name == "val" and len(split) and table["crowd"].all():
        reason = _explain_missing_instances(split)
        yield Problem(f"{source.annotations} has no instances to validate on: {reason}.")
    if name == "val" and source.holdout and source.format == "coco":
        yield from report_problem(
            "JSON files that are not used; to validate on one, pass --val-annotations FILE",
            map(str, find_unused_json_files(source.annotations)),
        )
    if error := _find_fatal_error(split, name):
        yield Problem(f"{source.annotations} {error}", blocking=True, fatal=True)


def _find_fatal_error(split: Split, name: str) -> str | None:
    source = split.source
    if len(split) and (name != "train" or not split.instances["crowd"].all()):
        return None
    if name == "train" and source.exclude_images and not len(split):
        return (
            "has only images that are also validation or test images. Use separate images, or, "
            "to validate on the training images, pass the same file to --train-annotations and "
            "--val-annotations."
        )
    if source.holdout and not len(split) and not any(item.blocking for item in split.problems):
        return (
            "has too few annotated images with distinct names and content to hold some out. "
            "Annotate more, or pass --val-annotations FILE."
        )
    if not len(split):
        return f"has no usable images for the {name} split."
    return f"has no instances to train on: {_explain_missing_instances(split)}."


def _explain_missing_instances(split: Split) -> str:
    table = split.annotations.select_instances(split.rows)
    if split.instance_count:
        return "all have iscrowd 1, and single objects need 0"
    if not len(table):
        return "none of its usable images has an annotation with a category and a box or mask"
    if is_normalized(table["box"]).any():
        return "its boxes look normalized to 0-1, and must be in pixels"
    if table["ignore"].all():
        return 'all are marked "ignore"'
    return "boxes must be x, y, width and height in pixels, inside their image"


def _iter_notes(dataset: Dataset) -> Iterator[str]:
    val = dataset.splits.get("val")
    if val is not None and val.source.holdout:
        yield (
            f"There is no validation split, so about a fifth of {val.source.annotations.name} "
            f"is held out for validation: {len(val):,} of {len(val.annotations.images):,} images."
        )
    first = next(iter(dataset.splits.values()))
    for name, split in dataset.splits.items():
        if not split.has_masks and not split.instances["crowd"].all():
            usable = "usable " if any(problem.blocking for problem in split.problems) else ""
            crowds = ", except crowd regions" if (split.instances["mask"] != ABSENT).any() else ""
            use = "trained and evaluated" if name == "train" else "evaluated"
            yield f"The {name} split has no {usable}masks{crowds}, so only boxes are {use}."
            if split is first:
                break
    if value_range := dataset.pixel_format.value_range:
        listing = format_list([f"{low:.6g} to {high:.6g}" for low, high in value_range])
        yield f"The images have {dataset.pixel_format.describe()}, with values from {listing}."
    if dataset.detection_limit > COCO_MAX_DETS:
        yield (
            f"An image has {dataset.max_instances:,} instances, so up to "
            f"{dataset.detection_limit:,} detections per image are kept."
        )
    crowd_fraction = first.instances["crowd"].sum() / max(first.instance_count, 1)
    if first.source.format == "coco" and crowd_fraction > _MAX_TYPICAL_CROWD_FRACTION:
        yield (
            f"{first.instances['crowd'].sum():,} of {first.instance_count:,} instances have "
            "iscrowd 1, so training and evaluation ignore them. For single objects, set it to 0."
        )
    if any(split.exif_ignored for split in dataset.splits.values()):
        yield "EXIF orientation is not applied: the recorded sizes show that annotation ignored it."
    if dataset.skip_bad and any(problem.blocking for problem in dataset.problems):
        yield "Unusable images and annotations are omitted."
