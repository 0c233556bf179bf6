"""Checking a dataset before training: its statistics and all of its problems."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from swin_det.data.dataset import Dataset, DatasetOptions
from swin_det.data.splits import Split
from swin_det.data.validation import Problem, report_instance_problem
from swin_det.errors import ConfigError

MIN_OBJECT_SIDE = 8  # a quarter of the smallest anchor, and two cells of the finest feature map


def check_dataset(options: DatasetOptions, image_size: int, thorough: bool = True) -> Dataset:
    """Open every split, and add the problems that depend on the training resolution.

    Args:
        options: The dataset's location.
        image_size: The long side that images will be resized to.
        thorough: Decode every image, even in a large dataset.
    """
    dataset = options.open_dataset(splits=None, thorough=thorough)
    if dataset is None:
        raise ConfigError("specify a dataset: swin-det check DIR.")
    problems = list(dataset.problems)
    for split in dataset.splits.values():
        problems += find_undersized_objects(split, image_size)
    if "train" not in dataset.splits:
        problems.append(Problem("There is no training split. Set one with --train-annotations."))
    return replace(dataset, problems=problems)


def find_undersized_objects(split: Split, long_side: int) -> list[Problem]:
    """Report the objects that resizing their image to `long_side` makes too small to detect."""
    table = split.instances[~split.instances["crowd"]]
    sides = np.sqrt(table["box"][:, 2:].prod(axis=1))
    resized_sides = split.relative_box_sides * long_side
    return report_instance_problem(
        f"{split.source.annotations}: raise --image-size or cut the images into tiles, for "
        f"objects under {MIN_OBJECT_SIDE} pixels at an image size of {long_side}",
        table["image"][(resized_sides < MIN_OBJECT_SIDE) & (sides >= MIN_OBJECT_SIDE)],
        split.annotations.images.names,
    )


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the classes, split sizes and problems, as `swin-det check --json` prints them."""
    errors = [problem for problem in dataset.problems if problem.stops_run(dataset.skip_bad)]
    summary = {
        "classes": dataset.classes,
        "splits": {
            name: {"images": len(split), "instances": split.instance_count}
            for name, split in dataset.splits.items()
        },
        "problems": [problem.describe() for problem in dataset.problems],
        "blocking": [problem.describe() for problem in errors],
    }
    if dataset.pixel_format.is_rgb8:
        return summary
    return {**summary, "pixel_format": dataset.pixel_format.to_config()}


def compute_split_statistics(split: Split) -> dict[str, int]:
    """Return image and instance counts by their row heading. Sizes use COCO's annotated areas."""
    table, counts = split.instances, split.instances_per_image
    areas = np.where(np.isnan(table["area"]), table["box"][:, 2:].prod(axis=1), table["area"])
    small, medium, large = np.bincount(np.digitize(areas, [32**2, 96**2]), minlength=3)
    statistics = {
        "images": len(split),
        "  with no instances": (counts == 0).sum(),
        "  median long side": np.median(split.image_sizes.max(axis=1)) if len(split) else 0,
        "instances": split.instance_count,
        "  with a mask": (table["mask"] >= 0).sum(),
        "  crowd regions": table["crowd"].sum(),
        "  maximum per image": counts.max(initial=0),
        "  small (under 32²)": small,
        "  medium": medium,
        "  large (from 96²)": large,
    }
    return {heading: int(value) for heading, value in statistics.items()}


def count_instances_by_class(split: Split) -> Counter[str]:
    """Return the number of instances of each class name."""
    counts = np.bincount(split.instances["label"]).tolist()
    return Counter(dict(zip(split.annotations.categories.names, counts, strict=False)))
