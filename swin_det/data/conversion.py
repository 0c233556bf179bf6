"""Writing any readable dataset as a COCO file."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.annotations import Id
from swin_det.data.dataset import DatasetOptions
from swin_det.data.splits import Split, open_split
from swin_det.data.validation import Problem, raise_on_errors, report_problem
from swin_det.errors import ConfigError
from swin_det.utils.files import write_atomically


@dataclass(frozen=True)
class Conversion:
    """The result of `convert_dataset`.

    Attributes:
        image_root: The directory that the written file names are relative to.
        image_counts: By split.
        instance_count: The number of annotations written.
        problems: The input's problems.
    """

    image_root: Path
    image_counts: dict[str, int]
    instance_count: int
    problems: list[Problem]


def convert_dataset(
    options: DatasetOptions, output: Path, *, split: str | None = None, overwrite: bool = False
) -> Conversion:
    """Write a dataset's annotations as one COCO file. Images are not copied.

    Args:
        options: The dataset's location.
        output: The JSON file.
        split: The split to write. By default all are, and each image record names its `split`.
        overwrite: Replace an existing `output`.
    """
    if output.exists() and not overwrite:
        raise ConfigError(f"{output} exists. Choose another path, or pass --overwrite.")
    sources = options.find_sources(None if split is None else [split])
    if split is None and "train" in sources and sources["train"].holdout:
        sources["train"] = replace(sources["train"], holdout=None)
        del sources["val"]
    if any(output.exists() and output.samefile(item.annotations) for item in sources.values()):
        raise ConfigError(f"{output} is the dataset's own annotation file. Choose another path.")
    splits = {name: open_split(item, thorough=options.skip_bad) for name, item in sources.items()}
    problems = list(dict.fromkeys(problem for item in splits.values() for problem in item.problems))
    raise_on_errors(problems, options.skip_bad)
    problems += _remove_repeated_images(splits)

    image_root = Path(os.path.commonpath([source.images for source in sources.values()]))
    content = _build_content(splits, image_root)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(output) as temporary_path:
            temporary_path.write_text(json.dumps(content))
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}.") from None
    image_counts = {name: len(item) for name, item in splits.items()}
    return Conversion(image_root, image_counts, len(content["annotations"]), problems)


def _remove_repeated_images(splits: dict[str, Split]) -> list[Problem]:
    """Keep an image file that several splits list only in the last one, in place."""
    later_paths: set[str] = set()
    repeated: list[str] = []
    for name, split in reversed(list(splits.items())):
        paths = list(map(os.path.abspath, split.paths))
        names = [split.get_image_name(i) for i, path in enumerate(paths) if path in later_paths]
        splits[name] = split.exclude_images(names)
        later_paths.update(paths)
        repeated += map(repr, names)
    return report_problem("images in several splits, written only for the last one", repeated)


def _build_content(splits: Mapping[str, Split], image_root: Path) -> dict[str, Any]:
    all_categories = [split.annotations.categories for split in splits.values()]
    classes = list(dict.fromkeys(name for item in all_categories for name in item.names))
    category_ids = all_categories[0].get_ids(classes)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for name, split in splits.items():
        image_ids = {}
        for index, row in enumerate(split.rows.tolist()):
            image_ids[row] = (
                len(images) + 1 if len(splits) > 1 else split.annotations.images.get_id(row)
            )
            file_name = Path(os.path.relpath(split.paths[index], image_root)).as_posix()
            width, height = split.get_image_size(index)
            images.append(dict(id=image_ids[row], file_name=file_name, width=width, height=height))
            if len(splits) > 1:
                images[-1]["split"] = name
        annotations += _iter_annotations(split, classes, image_ids, category_ids)
    return {
        "info": {},
        "images": images,
        "annotations": [{"id": number, **item} for number, item in enumerate(annotations, 1)],
        "categories": [
            dict(id=i, name=name) for i, name in zip(category_ids, classes, strict=True)
        ],
    }


def _iter_annotations(
    split: Split, classes: Sequence[str], image_ids: Mapping[int, Id], category_ids: Sequence[Id]
) -> Iterator[dict[str, Any]]:
    annotations = split.annotations
    table = annotations.relabel_instances(annotations.select_instances(split.rows), classes)
    sizes = split.image_sizes[np.searchsorted(split.rows, table["image"])]
    for instance, area in zip(table, annotations.compute_areas(table, sizes).tolist(), strict=True):
        record = {
            "image_id": image_ids[int(instance["image"])],
            "category_id": category_ids[instance["label"]],
            "bbox": instance["box"].tolist(),
            "area": area,
            "iscrowd": int(instance["crowd"]),
        }
        if segmentation := annotations.segmentations.get(instance["mask"]):
            record["segmentation"] = segmentation
        if instance["ignore"]:
            record["ignore"] = 1
        yield record
