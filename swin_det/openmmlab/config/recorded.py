"""The values that testing, prediction and resuming take from a checkpoint's config.

A checkpoint is untrusted, and a `type` in a config can run code. Only numbers, booleans, class
names and dataset paths are read from it.
"""

import copy
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from swin_det.data import DatasetOptions
from swin_det.data.annotations import SPLIT_VERSION
from swin_det.errors import ConfigError
from swin_det.openmmlab.config import data, image_size, pixels, tiling
from swin_det.openmmlab.config.options import TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.tree import (
    ConfigNode,
    as_list,
    find_transforms,
    get_all_leaf_datasets,
    get_by_path,
)

_INFERENCE_KEYS = {
    "model.data_preprocessor": ("mean", "std", "bgr_to_rgb", "pad_size_divisor"),
    "model.test_cfg": ("nms_pre", "max_per_img"),
    "model.test_cfg.rpn": ("nms_pre", "max_per_img"),
    "model.test_cfg.rcnn": ("max_per_img",),
}
# A resumed run keeps these, even if the shipped recipe that it inherits has changed since.
_RECIPE_KEYS = {
    "model.backbone": ("drop_path_rate", "frozen_stages"),
    "model.rpn_head.loss_bbox": ("loss_weight",),
    "model.train_cfg.rpn.assigner": ("pos_iou_thr",),
    "model.train_cfg.rcnn": ("max_mask_rois",),
    "model.train_cfg.rcnn.sampler": ("pos_fraction",),
    "optim_wrapper": ("clip_grad",),
    "optim_wrapper.optimizer": ("betas",),
    "optim_wrapper.paramwise_cfg": ("custom_keys",),
}
# The options in `meta.config.flags`, each with the config path that has the same effect.
_RECORDED_OPTIONS = {
    "epochs": "train_cfg.max_epochs",
    "batch_size": "train_dataloader.batch_size",
    "accumulate": "optim_wrapper.accumulative_counts",
    "seed": "randomness.seed",
    "image_size": None,
    "load_from": None,
    "amp": "amp",
    "auto_scale_lr": None,
}
# These keys select a run's initial state, which a resumed run does not need.
_INITIALIZATION_KEYS = {"work_dir", "resume", "load_from", "pretrained", "init_cfg"}


def get_recorded_number(recorded: ConfigNode | None, path: str) -> Any:
    """Return the value at `path` if it is a number or a sequence of numbers, else None."""
    value = get_by_path(recorded, path)
    return value if all(isinstance(item, int | float) for item in as_list(value)) else None


def get_recorded_scale(recorded: ConfigNode | None) -> Any:
    """Return the `scale` of the recorded evaluation `Resize`, or None."""
    scale = get_recorded_number(image_size.find_test_resize(recorded or {}), "scale")
    return tuple(scale) if isinstance(scale, list) else scale


def get_split_version(config: ConfigNode, recorded: ConfigNode | None) -> int:
    """Return the version of the split algorithm that a run used, or the latest for a new run."""
    for node in filter(None, (recorded, config)):
        for dataset in get_all_leaf_datasets(node):
            if version := get_recorded_number(dataset, "split_version"):
                return version
        # Resolved configs have named the version since there have been two.
        if node is recorded or "flags" in node:
            return 1
    return SPLIT_VERSION


def apply_recorded_settings(
    config: ConfigNode,
    recorded: ConfigNode,
    is_explicit: Callable[[str], bool] = lambda path: False,
) -> None:
    """Copy the pixel format, image and tile size, normalization and detection limits of training.

    Args:
        config: The config to modify.
        recorded: The config in the checkpoint.
        is_explicit: Tells which paths the user wrote. Those keep their values, unless the
            training run overrode them too.
    """
    pixels.resolve_pixel_format(config, pixels.get_recorded_pixel_format(recorded), is_explicit)
    for key, setting in tiling.get_tiling_settings(recorded).items():
        config.setdefault(key, setting)
    if config.get("tile_size"):  # The recorded limits are a tile's, and grow as needed.
        config["limits_follow_data"] = False
    for parent_path, key in _iter_keys(_INFERENCE_KEYS):
        path = f"{parent_path}.{key}"
        value, parent = get_recorded_number(recorded, path), get_by_path(config, parent_path)
        if value is None or parent is None:
            continue
        if not is_explicit(path) or _was_overridden(recorded, path):
            parent[key] = value
    resize, scale = image_size.find_test_resize(recorded), get_recorded_scale(recorded)
    is_size_explicit = any(map(is_explicit, _iter_test_scale_paths(config)))
    if resize and scale and (not is_size_explicit or _was_overridden(recorded, "scale")):
        for transform in find_transforms(config, "Resize"):
            transform.update(scale=scale, keep_ratio=bool(resize.get("keep_ratio")))
    if get_by_path(recorded, "model.roi_head") and not data.predicts_masks(recorded):
        data.remove_mask_head(config)


def apply_recorded_recipe(
    config: ConfigNode, recorded: ConfigNode, is_explicit: Callable[[str], bool]
) -> None:
    """Replace each inherited value in `_RECIPE_KEYS` with the recorded one, or remove it."""
    for parent_path, key in _iter_keys(_RECIPE_KEYS):
        parent, recorded_parent = (get_by_path(tree, parent_path) for tree in (config, recorded))
        if not (isinstance(parent, dict) and isinstance(recorded_parent, dict)):
            continue
        if is_explicit(f"{parent_path}.{key}"):
            continue
        if key not in recorded_parent:
            parent.pop(key, None)
        elif not _contains_text(recorded_parent[key]):
            parent[key] = copy.deepcopy(recorded_parent[key])


def _iter_keys(keys_by_path: Mapping[str, tuple[str, ...]]) -> Iterator[tuple[str, str]]:
    return ((path, key) for path, keys in keys_by_path.items() for key in keys)


def _iter_test_scale_paths(config: ConfigNode) -> Iterator[str]:
    prefix = "test_dataloader.dataset.pipeline"
    for index, transform in enumerate(as_list(get_by_path(config, prefix))):
        if transform.get("scale") not in (None, "auto"):
            yield f"{prefix}.{index}.scale"


def _was_overridden(recorded: ConfigNode, path_suffix: str) -> bool:
    """Return whether the recorded run replaced its config file's value."""
    if path_suffix == "scale" and get_by_path(recorded, "flags.image_size"):
        return True
    # A resolved config with this switch still on had all its limits raised, explicit ones too.
    if path_suffix.startswith("model.test_cfg") and recorded.get("limits_follow_data"):
        return True
    pairs = as_list(get_by_path(recorded, "flags.cfg_options"))
    return any(str(get_by_path(pair, "0")).endswith(path_suffix) for pair in pairs)


def serialize_options(options: TrainOptions) -> dict[str, Any]:
    """Return the `flags` entry of a resolved config, from which `restore_options` reads."""
    flags = {name: getattr(options, name) for name in _RECORDED_OPTIONS}
    for name, value in dataclasses.asdict(options.dataset).items():
        is_path = value is not None and _is_path_option(name)
        flags[name] = os.fspath(Path(value).absolute()) if is_path else value
    # Stored as pairs, since config traversal would take the keys of a dict for settings.
    flags["cfg_options"] = [
        (key, value)
        for key, value in options.cfg_options.items()
        if _INITIALIZATION_KEYS.isdisjoint(key.split("."))
    ]
    return {name: value for name, value in flags.items() if value is not None}


def restore_options(options: TrainOptions, source: LoadedConfig, meta: ConfigNode) -> TrainOptions:
    """Return `options` with each unset one taken from the run that wrote the checkpoint."""
    flags = {**(get_by_path(meta, "config.flags") or {}), "seed": meta["seed"]}
    restored: dict[str, Any] = {}
    cfg_options = dict(flags.get("cfg_options", ()))
    for name, path in _RECORDED_OPTIONS.items():
        if getattr(options, name) is not None:
            cfg_options.pop(path, None)
        elif name in flags and path not in options.cfg_options:
            restored[name] = flags[name]
    if options.image_size:
        cfg_options = {k: v for k, v in cfg_options.items() if not k.endswith(".scale")}
    cfg_options = {k: v for k, v in cfg_options.items() if k not in options.cfg_options}
    _require_no_text(cfg_options, source.values)
    return dataclasses.replace(
        options,
        **restored,
        dataset=_restore_dataset_options(options.dataset, flags),
        cfg_options={**cfg_options, **options.cfg_options},
    )


def _is_path_option(name: str) -> bool:
    return name == "data" or name.endswith(("annotations", "images"))


def _restore_dataset_options(options: DatasetOptions, flags: dict[str, Any]) -> DatasetOptions:
    values = dataclasses.asdict(options)
    names_paths = any(value for name, value in values.items() if _is_path_option(name))
    for name in values.keys() & flags.keys():
        if not _is_path_option(name):
            values[name] = values[name] or flags[name]
        elif not names_paths:
            values[name] = Path(flags[name])
    return DatasetOptions(**values)


def _require_no_text(cfg_options: dict[str, Any], config: ConfigNode) -> None:
    assignments = [
        f"{key}={value}"
        for key, value in cfg_options.items()
        if _contains_text(value) and value != get_by_path(config, key)
    ]
    if assignments:
        raise ConfigError(
            "The run started with options that contain text, which is never read from a "
            f"checkpoint. To resume it, pass them again: --cfg-options {shlex.join(assignments)}"
        )


def _contains_text(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_contains_text, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float | None)
