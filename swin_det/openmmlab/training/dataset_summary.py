"""Reading and validating a run's datasets, and summarizing them for config resolution."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine.registry import DefaultScope

from swin_det.data import (
    Dataset,
    DatasetOptions,
    find_undersized_objects,
    generate_shapes,
    load_dataset,
    open_split,
)
from swin_det.data.json_files import read_json
from swin_det.errors import ConfigError, DatasetError
from swin_det.openmmlab.config import data, image_size, tiling
from swin_det.openmmlab.config.options import DatasetSummary
from swin_det.openmmlab.config.tree import (
    ConfigNode,
    as_list,
    get_by_path,
    get_dataloaders,
    get_leaf_datasets,
    get_type_name,
    iter_config_dicts,
)
from swin_det.openmmlab.datasets import get_dataset_options, get_metric_options, get_split_source
from swin_det.utils.formatting import format_list

logger = logging.getLogger(__name__)


def summarize_train_data(
    config: ConfigNode, options: DatasetOptions, split_version: int
) -> DatasetSummary:
    """Validate and summarize the training and validation splits."""
    splits: dict[str, str] = {
        stage: stage for stage in ("train", "val") if stage in get_dataloaders(config)
    }
    summary = _summarize_splits(config, options, split_version, splits)
    if "val" in summary.sources:
        summary = replace(
            summary,
            sources={**summary.sources, "test": summary.sources["val"]},
            metric_sources={**summary.metric_sources, "test": summary.metric_sources["val"]},
        )
    if not summary.sources:
        for dataset in get_leaf_datasets(config["train_dataloader"]):
            if get_type_name(dataset) == "CocoDataset" and not dataset.get("backend_args"):
                _require_stock_classes(dataset)
    return replace(summary, sample_count=_count_samples(config, summary))


def summarize_test_data(
    config: ConfigNode, options: DatasetOptions, split_version: int, split: str
) -> DatasetSummary:
    """Validate and summarize the split that the test loader will read."""
    reads_train_loader = split == "train" and "train" in get_dataloaders(config)
    if reads_train_loader and not (names_dataset(options) or data.get_overridden_data_root(config)):
        return _summarize_splits(config, options, split_version, {"test": split}, "train")
    return _summarize_splits(config, options, split_version, {"test": split})


def names_dataset(options: DatasetOptions) -> bool:
    """Return whether the options replace the config's dataset."""
    annotations = (options.train_annotations, options.val_annotations, options.test_annotations)
    return bool(options.data or any(annotations))


def warn_about_small_objects(config: ConfigNode) -> None:
    """Log the training objects that the resolved config's image size makes too small."""
    if tiling.get_tile_size(config):  # Crops are sized for the objects.
        return
    resize = image_size.find_test_resize(config)
    for dataset in get_leaf_datasets(config["train_dataloader"]):
        if resize and get_type_name(dataset) in data.SWIN_DATASETS:
            split = open_split(get_split_source(dataset), reuse=True)
            for problem in find_undersized_objects(split, max(as_list(resize["scale"]))):
                logger.warning("%s", problem.text)


def _summarize_splits(
    config: ConfigNode,
    options: DatasetOptions,
    split_version: int,
    splits: Mapping[str, str],
    loader_stage: str | None = None,
) -> DatasetSummary:
    """Summarize the dataset that the options, `data_root` or the data loaders name.

    Args:
        splits: The split that each stage reads.
        loader_stage: The data loader that names the files, if not each stage's own.
    """
    has_data_flags = names_dataset(options)
    if not has_data_flags and (root := data.get_overridden_data_root(config)):
        options = replace(options, data=Path(root))
    dataset = options.open_dataset(splits.values(), split_version=split_version)
    replaces_config = bool(dataset or options.skip_bad or loader_stage)
    if not dataset:
        loaders = get_dataloaders(config)
        split_loaders = {split: loaders[loader_stage or stage] for stage, split in splits.items()}
        dataset = _load_config_dataset(split_loaders, options.skip_bad, replaces_config)
    if not dataset:
        if replaces_config:
            raise ConfigError("--skip-bad and --split train need COCO data: pass --data DIR.")
        return DatasetSummary()
    dataset.require_usable()
    for note in dataset.notes:
        logger.info("%s", note)
    for problem in dataset.problems:
        logger.warning("%s", problem.text)
    summary = _compute_statistics(dataset)
    if not replaces_config:
        return summary
    sources = {
        stage: get_dataset_options(dataset.splits[split].source) | dict(skip_bad=dataset.skip_bad)
        for stage, split in splits.items()
    }
    classes = data.get_config_classes(config)
    # With --data, only a selection that the user wrote for these classes still applies.
    is_selection = "flags" not in config and set(classes) <= set(dataset.classes)
    if classes and (is_selection or not has_data_flags):
        for source in sources.values():
            source["metainfo"] = dict(classes=classes)
    metric_sources = {stage: get_metric_options(source) for stage, source in sources.items()}
    return replace(summary, sources=sources, metric_sources=metric_sources)


def _load_config_dataset(
    split_loaders: Mapping[str, ConfigNode], skip_bad: bool, accept_stock_type: bool
) -> Dataset | None:
    """Load the files that the config names, or return None if a third-party class reads them."""
    configs = {split: get_leaf_datasets(loader) for split, loader in split_loaders.items()}
    all_configs = [config for group in configs.values() for config in group]
    for config in all_configs:
        if get_type_name(config) == data.SHAPES_DATASET:
            generate_shapes(config["data_root"])
    _require_annotation_files(all_configs)
    types = (*data.SWIN_DATASETS, "CocoDataset") if accept_stock_type else data.SWIN_DATASETS
    if not all(len(group) == 1 and get_type_name(group[0]) in types for group in configs.values()):
        return None
    sources = {split: get_split_source(config) for split, (config,) in configs.items()}
    skip_bad = skip_bad or all(config.get("skip_bad") for config in all_configs)
    return load_dataset(sources, skip_bad=skip_bad)


def _require_annotation_files(configs: list[ConfigNode]) -> None:
    local = [c for c in configs if not c.get("backend_args") and c["ann_file"]]
    sources = [get_split_source(config) for config in local if isinstance(config["ann_file"], str)]
    if any(not source.annotations.exists() for source in sources):
        layout = "".join(f"  {source.annotations}\n  {source.images}/\n" for source in sources)
        raise DatasetError(
            f"The config's dataset is missing. It expects:\n{layout}"
            "Put it there, or name a dataset directory with --data DIR.\n"
            "To try swin-det without a dataset: swin-det train quickstart.py"
        )


def _require_stock_classes(config: ConfigNode) -> None:
    """Refuse a stock `CocoDataset` that would drop classes unasked, or give them the wrong names.

    It keeps the classes of `metainfo`, by default COCO's, and numbers them in the file's order.
    """
    path = get_split_source(config).annotations
    content = read_json(path)
    names = {category["id"]: category["name"] for category in content.get("categories", ())}
    selected = as_list(get_by_path(config, "metainfo.classes"))
    classes = selected or list(CocoDataset.METAINFO["classes"])
    used_names = {names.get(item.get("category_id")) for item in content.get("annotations", ())}
    drops_classes = not selected and not used_names - {None} <= set(classes)
    labels = [name for name in names.values() if name in classes]
    if drops_classes or not labels or labels != classes[: len(labels)]:
        raise ConfigError(
            f"CocoDataset has the classes {format_list(classes)}, and {path} has "
            f"{format_list(list(map(str, names.values())))}.\nList the file's classes, in its "
            "order, in each dataset's metainfo=dict(classes=...), or pass --data DIR."
        )


def _compute_statistics(dataset: Dataset) -> DatasetSummary:
    split = next(iter(dataset.splits.values()))
    sides, names = split.relative_box_sides, split.annotations.categories.names
    return DatasetSummary(
        classes=dataset.classes,
        used_classes=tuple(names[label] for label in np.unique(split.instances["label"])),
        has_masks=dataset.has_masks,
        annotated=split.annotated,
        max_instances=dataset.max_instances,
        detection_limit=dataset.detection_limit,
        long_side=int(np.median(split.image_sizes.max(axis=1))),
        small_object_ratio=float(np.quantile(sides, 0.1)) if len(sides) else 1.0,
        pixel_format=dataset.pixel_format,
        excluded_images=tuple(split.source.exclude_images),
    )


def _count_samples(config: ConfigNode, summary: DatasetSummary) -> int:
    """Build the training dataset, whose filters and wrappers determine its length."""
    config = copy.deepcopy(config)
    data.set_datasets(config, summary)
    dataset = config["train_dataloader"]["dataset"]
    for node in iter_config_dicts(dataset):
        if "pipeline" in node:
            node["pipeline"] = []
    with DefaultScope.overwrite_default_scope(config.get("default_scope") or "mmdet"):
        return len(DATASETS.build(dataset))
