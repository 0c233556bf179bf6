"""Setting a config's datasets, metrics and classes."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swin_det.errors import ConfigError
from swin_det.openmmlab.config.options import DatasetSummary
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.tree import (
    STAGES,
    ConfigNode,
    as_list,
    find_transforms,
    get_all_leaf_datasets,
    get_by_path,
    get_dataloaders,
    get_leaf_datasets,
    get_type_name,
    iter_config_dicts,
    iter_config_items,
    set_by_path,
)

SHAPES_DATASET = "SwinShapesDataset"
SWIN_DATASETS = ("SwinCocoDataset", SHAPES_DATASET)
# The `num_classes` of these modules is unrelated to the dataset's classes.
CLASS_AGNOSTIC_MODULES = ("backbone", "rpn_head", "semantic_head")

_COCO_ROOT = "data/coco/"
_COCO_FILES = ("annotations/instances_train2017.json", "annotations/instances_val2017.json")
_PATH_KEYS = ("ann_file", "data_prefix", "data_root")
_SWIN_TRANSFORMS = {"LoadImageFromFile": "SwinLoadImage", "LoadAnnotations": "SwinLoadAnnotations"}
_KEPT_DATASET_OPTIONS = ("pipeline", "filter_cfg", "test_mode", "indices", "return_classes")
_BOX_ONLY_TYPES = {"MaskRCNN": "FasterRCNN", "CascadeRCNN": "CascadeRCNN"}


def get_overridden_data_root(config: ConfigNode) -> str | None:
    """Return a child config's top-level `data_root`, if its datasets still have the base's."""
    root, datasets = config.get("data_root"), get_all_leaf_datasets(config)
    if root and datasets and all(map(_has_default_root, datasets)):
        return None if Path(root) == Path(datasets[0]["data_root"]) else str(root)
    return None


def _has_default_root(dataset: ConfigNode) -> bool:
    return dataset.get("data_root") == _COCO_ROOT or get_type_name(dataset) == SHAPES_DATASET


def propagate_dataset_paths(source: LoadedConfig) -> LoadedConfig:
    """Return `source` with its default paths updated to match the files that the user names.

    A top-level `data_root` becomes the root of those files, so that no layout is searched for. A
    default test dataset follows the validation dataset, and a default metric follows its dataset.
    """
    config = copy.deepcopy(source.values)
    loaders = get_dataloaders(config)
    datasets = {stage: get_leaf_datasets(loader) for stage, loader in loaders.items()}
    custom_stages = [stage for stage in loaders if _names_files(source, stage)]
    if not custom_stages:
        return source
    if "val" in custom_stages and "test" not in custom_stages:
        for val, test in zip(datasets["val"], datasets.get("test", ()), strict=False):
            keys = (*_PATH_KEYS, "type", "holdout", "metainfo")
            test.update({key: copy.deepcopy(val[key]) for key in keys if key in val})
    if root := get_overridden_data_root(config):
        for dataset in get_all_leaf_datasets(config):
            dataset["data_root"] = root
            if get_type_name(dataset) == SHAPES_DATASET:
                dataset["type"] = "SwinCocoDataset"
    for stage, stage_datasets in datasets.items():
        key = f"{stage}_evaluator"
        for path, file in iter_config_items(config.get(key), key):
            is_default = not source.is_explicit(path) or file == _COCO_ROOT + _COCO_FILES[1]
            if path.endswith(".ann_file") and file and is_default and len(stage_datasets) == 1:
                set_by_path(config, path, str(_get_annotation_path(stage_datasets[0])))
    return replace(source, values=config)


def _names_files(source: LoadedConfig, stage: str) -> bool:
    """Return whether the user wrote paths other than COCO's defaults for that stage."""
    key = f"{stage}_dataloader"
    return any(
        value not in (*_COCO_FILES, _COCO_ROOT, "train2017/", "val2017/")
        for path, value in iter_config_items(source.values[key], key)
        if path in source.explicit_paths and not set(_PATH_KEYS).isdisjoint(path.split("."))
    )


def select_test_split(
    source: LoadedConfig, split: str | None, has_data_flags: bool
) -> tuple[LoadedConfig, str]:
    """Return the config whose test loader reads `split`, and the name of the split that it reads.

    Without `split`, that is the validation data, unless the config has other test data.
    """
    config, loaders = source.values, get_dataloaders(source.values)
    if (
        has_data_flags
        or get_overridden_data_root(config)
        or split == "train"
        or "val" not in loaders
    ):
        return source, split or "val"
    if _get_image_set(loaders["val"]) == _get_image_set(loaders["test"]):
        if split == "test":
            raise ConfigError(
                "--split test: the config's test_dataloader reads the validation data. Name a test "
                "split with --data DIR or --test-annotations FILE, or use --split val."
            )
        return source, "val"
    if split == "val":
        changes = dict(test_dataloader=loaders["val"], test_evaluator=config["val_evaluator"])
        source = replace(source, values=config | copy.deepcopy(changes))
    return source, split or "test"


def _get_image_set(loader: ConfigNode) -> list[tuple[Any, ...]]:
    return [
        (_get_annotation_path(dataset).resolve(), dataset.get("holdout"), dataset.get("subset"))
        for dataset in get_leaf_datasets(loader)
    ]


def _get_annotation_path(dataset: ConfigNode) -> Path:
    return Path(dataset.get("data_root") or "", str(dataset["ann_file"]))


def set_split_version(source: LoadedConfig, version: int) -> LoadedConfig:
    """Return `source` with that `split_version` in each of swin-det's datasets that has none."""
    config = copy.deepcopy(source.values)
    for dataset in get_all_leaf_datasets(config):
        if get_type_name(dataset) in SWIN_DATASETS:
            dataset.setdefault("split_version", version)
    return replace(source, values=config)


def set_datasets(config: ConfigNode, summary: DatasetSummary) -> None:
    """Make each data loader and metric read the split that `summary` gives for its stage."""
    metric_names = ["bbox", "segm"] if predicts_masks(config) else ["bbox"]
    for stage, loader in get_dataloaders(config).items():
        datasets = get_leaf_datasets(loader)
        if stage not in summary.sources:
            if stage == "train" and summary.excluded_images:
                datasets[0]["exclude_images"] = list(summary.excluded_images)
            continue
        if len(datasets) != 1:
            raise ConfigError(
                f"{stage}_dataloader reads {len(datasets)} datasets, and --data can replace only "
                "one. Omit --data and name the files in the config."
            )
        kept = {key: datasets[0][key] for key in _KEPT_DATASET_OPTIONS if key in datasets[0]}
        datasets[0].clear()
        datasets[0].update(kept, type="SwinCocoDataset", **copy.deepcopy(summary.sources[stage]))
        for node in iter_config_dicts(loader):
            if get_type_name(node) in _SWIN_TRANSFORMS:
                node["type"] = _SWIN_TRANSFORMS[get_type_name(node)]
        if stage != "train":
            if not find_coco_metrics(config.get(f"{stage}_evaluator")):
                config[f"{stage}_evaluator"] = dict(type="CocoMetric", metric=list(metric_names))
            for metric in find_coco_metrics(config[f"{stage}_evaluator"]):
                metric.pop("file_client_args", None)
                metric.update(type="SwinCocoMetric", **summary.metric_sources.get(stage, {}))


def find_coco_metrics(evaluators: Any) -> list[ConfigNode]:
    """Return the `CocoMetric` and `SwinCocoMetric` nodes in an evaluator config."""
    nodes = iter_config_dicts(evaluators)
    return [node for node in nodes if get_type_name(node) in ("CocoMetric", "SwinCocoMetric")]


def _get_evaluators(config: ConfigNode) -> list[Any]:
    return [config.get(f"{stage}_evaluator") for stage in STAGES]


def predicts_masks(config: ConfigNode) -> bool:
    """Return whether the config's detector does instance segmentation."""
    if get_by_path(config, "model.roi_head"):
        return bool(get_by_path(config, "model.roi_head.mask_head"))
    metrics = iter_config_dicts(_get_evaluators(config))
    return any("segm" in as_list(metric.get("metric")) for metric in metrics)


def disable_mask_metrics(config: ConfigNode) -> None:
    """Score boxes only."""
    for metric in find_coco_metrics(_get_evaluators(config)):
        if "segm" in (names := as_list(metric.get("metric"))):
            metric["metric"] = [name for name in names if name != "segm"] or ["bbox"]


def disable_masks(config: ConfigNode) -> None:
    """Neither load nor score masks."""
    for transform in find_transforms(config, *_SWIN_TRANSFORMS, *_SWIN_TRANSFORMS.values()):
        if transform.get("with_mask"):
            transform["with_mask"] = False
    disable_mask_metrics(config)


def remove_mask_head(config: ConfigNode) -> None:
    """Convert the detector to its box-only form."""
    model = config["model"]
    if predicts_masks(config):
        if get_type_name(model) not in _BOX_ONLY_TYPES:
            raise ConfigError(
                f"{get_type_name(model)} trains on masks, and the annotations have only boxes. "
                "Export them with segmentations, or use finetune.py."
            )
        model["type"] = _BOX_ONLY_TYPES[get_type_name(model)]
        del model["roi_head"]["mask_head"]
        model["roi_head"].pop("mask_roi_extractor", None)
    disable_masks(config)


def get_config_classes(config: ConfigNode) -> tuple[str, ...]:
    """Return the first `metainfo.classes` among the config's datasets, or `()`."""
    for dataset in get_all_leaf_datasets(config):
        if classes := get_by_path(dataset, "metainfo.classes"):
            return tuple(as_list(classes))
    return ()


def set_classes(config: ConfigNode, classes: Sequence[str]) -> None:
    """Set the class names of every dataset and the class count of every head."""
    for dataset in get_all_leaf_datasets(config):
        dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": list(classes)}
    model, count = config["model"], len(classes)
    for name in ("bbox_head", "mask_head"):
        for head in as_list(get_by_path(model, f"roi_head.{name}")):
            head.setdefault("num_classes", count)
    for node in iter_config_dicts(model, skip=CLASS_AGNOSTIC_MODULES):
        if "num_things_classes" in node:
            old_count = node["num_things_classes"] + node["num_stuff_classes"]
            _resize_class_weights(node, old_count, count)
            node.update(num_things_classes=count, num_stuff_classes=0)
        elif "num_classes" in node:
            _resize_class_weights(node, node["num_classes"], count)
            node["num_classes"] = count


def _resize_class_weights(head: ConfigNode, old_count: int, count: int) -> None:
    """Resize a query-based head's list of class weights, whose last is the background's."""
    weights = get_by_path(head, "loss_cls.class_weight")
    if isinstance(weights, list | tuple) and len(weights) == old_count + 1 != count + 1:
        head["loss_cls"]["class_weight"] = [1.0] * count + [weights[-1]]
