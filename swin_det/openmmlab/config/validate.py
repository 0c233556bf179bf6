"""Detecting config errors that would be ignored, or would fail late and obscurely."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.runner import Runner

from swin_det.errors import ConfigError, format_suggestion
from swin_det.openmmlab.config import data, schedule
from swin_det.openmmlab.config.options import DatasetSummary, RunOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.tree import (
    AUTO,
    STAGES,
    ConfigNode,
    as_list,
    get_all_leaf_datasets,
    get_by_path,
    get_type_name,
    iter_config_items,
)

RUNNER_TYPE = "swin_det.openmmlab.training.SwinRunner"
TRAIN_KEYS = ("train_dataloader", "train_cfg", "optim_wrapper")
VAL_KEYS = ("val_dataloader", "val_cfg", "val_evaluator")
TEST_KEYS = ("test_dataloader", "test_cfg", "test_evaluator")

_TOP_LEVEL_KEYS = (
    *inspect.signature(Runner).parameters,
    *("activation_checkpointing", "compile", "efficient_conv_bn_eval", "find_unused_parameters"),
    *("model_wrapper_cfg", "sync_bn", "tta_model", "tta_pipeline"),
    *("amp", "cuda_graphs", "custom_imports", "data_root", "limits_follow_data"),
    *("freeze_first_stage", "pixel_format", "prefer_coco_weights", "tile_size", "training_scale"),
)
# The values that must be positive integers, and whether each also accepts "auto".
_COUNT_PATHS = {
    "train_cfg.max_epochs": True,
    "train_cfg.val_interval": True,
    "train_cfg.max_iters": False,
    "optim_wrapper.accumulative_counts": False,
    **{f"{stage}_dataloader.batch_size": stage == "train" for stage in STAGES},
}
# By key, anywhere in the training settings: a test of the number, and what it requires.
_NUMBER_RULES: dict[str, tuple[Callable[[float], bool], str]] = {
    "lr_mult": (lambda value: value >= 0, "at least 0"),
    "max_mask_rois": (lambda value: type(value) is int and value > 0, "a positive integer or None"),
    "max_norm": (lambda value: value > 0, "positive. For no clipping, set clip_grad=None"),
    "pos_fraction": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "pos_iou_thr": (lambda value: value <= 1, "at most 1"),
}
# The strings that may replace a number end in one of these.
_NUMERIC_SUFFIXES = (AUTO, "dynamic", "%")


def require_valid_options(cfg_options: Mapping[str, Any], config: ConfigNode) -> None:
    """Check the top-level keys and the numbers of `--cfg-options`. Classes check nested keys."""
    known_keys = sorted({*config, *_TOP_LEVEL_KEYS})
    for path, value in cfg_options.items():
        if (key := path.partition(".")[0]) not in known_keys:
            raise ConfigError(
                f"--cfg-options {path}: the config has no `{key}`. "
                f"{format_suggestion(key, known_keys)}"
            )
        replaces_number = type(get_by_path(config, path)) in (int, float)
        if replaces_number and isinstance(value, str) and not value.endswith(_NUMERIC_SUFFIXES):
            raise ConfigError(f"--cfg-options {path}: expected a number, not {value!r}.")


def require_data_root_applied(cfg_options: Mapping[str, Any], source: LoadedConfig) -> None:
    """Refuse `--cfg-options data_root` where datasets have their own, as in a work dir's config."""
    if not (root := cfg_options.get("data_root")):
        return
    config = source.with_options(cfg_options).values
    roots = {Path(dataset.get("data_root") or "") for dataset in get_all_leaf_datasets(config)}
    if Path(root) not in roots and not data.get_overridden_data_root(config):
        raise ConfigError(
            "--cfg-options data_root has no effect, because this config's datasets name their own "
            "files. Use --data DIR, or the config that this one was resolved from."
        )


def iter_likely_typos(cfg_options: Mapping[str, Any], source: LoadedConfig) -> Iterator[str]:
    """Yield a warning for each new key that nearly matches a known key of the same dict."""
    siblings: dict[str, Sequence[str]] = {
        key: _TOP_LEVEL_KEYS
        for key in source.values
        # By convention, configs define variables such as `test_pipeline`.
        if source.is_explicit(key) and not key.endswith("_pipeline")
    }
    for path in cfg_options:
        parent = get_by_path(source.values, path.rpartition(".")[0])
        siblings[path] = tuple(map(str, parent)) if isinstance(parent, dict) else ()
    for path, known_keys in siblings.items():
        key = path.rpartition(".")[2]
        matches = difflib.get_close_matches(key, known_keys, 1, 0.85)
        if key not in known_keys and matches:
            yield f"`{path}` may have no effect. Did you mean `{matches[0]}`?"


def require_trainable(config: ConfigNode) -> None:
    """Check that an unresolved config has everything that training needs."""
    _require_runnable(config, TRAIN_KEYS, "train")
    if 0 < sum(config.get(key) is None for key in VAL_KEYS) < len(VAL_KEYS):
        raise ConfigError(
            f"Validation needs all of {', '.join(VAL_KEYS)}. "
            "To train without it, set all three to None."
        )
    if config.get("amp") not in (None, True, False, AUTO):
        raise ConfigError(f'amp must be True, False or "auto", not {config["amp"]!r}.')
    if not isinstance(clip_grad := get_by_path(config, "optim_wrapper.clip_grad"), dict | None):
        raise ConfigError(
            f"optim_wrapper.clip_grad must be None or like dict(max_norm=1.0), not {clip_grad!r}."
        )
    for root in ("model.train_cfg", "optim_wrapper"):
        for path, value in iter_config_items(get_by_path(config, root), root):
            rule = _NUMBER_RULES.get(path.rpartition(".")[2])
            if rule and isinstance(value, int | float) and not rule[0](value):
                raise ConfigError(f"{path} is {value}, and must be {rule[1]}.")


def require_testable(config: ConfigNode) -> None:
    """Check that an unresolved config has everything that testing needs."""
    _require_runnable(config, TEST_KEYS, "test")


def _require_runnable(config: ConfigNode, keys: Sequence[str], command: str) -> None:
    if config.get("runner_type", "Runner") not in ("Runner", RUNNER_TYPE):
        raise ConfigError(
            f"The config names the runner {config['runner_type']!r}, and swin-det's commands use "
            "SwinRunner. Remove `runner_type`, or use mmdet's train.py and test.py."
        )
    if missing_keys := [key for key in ("model", *keys) if config.get(key) is None]:
        raise ConfigError(
            f"The config has no `{missing_keys[0]}`, so it cannot {command}. "
            "`swin-det configs` lists complete configs to use or inherit from."
        )
    for path, accepts_auto in _COUNT_PATHS.items():
        value = get_by_path(config, path)
        is_count = isinstance(value, int) and value > 0
        if not (value is None or is_count or (accepts_auto and value == AUTO)):
            raise ConfigError(f"{path} must be a positive integer, not {value!r}.")
    for key in ("cuda_graphs", "freeze_first_stage", "limits_follow_data", "prefer_coco_weights"):
        if not isinstance(config.get(key, False), bool):
            raise ConfigError(f"{key} must be True or False, not {config[key]!r}.")
    _require_matching_channels(config["model"])


def _require_matching_channels(model: ConfigNode) -> None:
    """Check that the heads take as many channels as a feature pyramid gives them."""
    neck = model.get("neck")
    if not (isinstance(neck, dict) and get_type_name(neck) in ("FPN", "SwinFPN")):
        return
    paths = ["rpn_head.in_channels", "bbox_head.in_channels"]
    for task in ("bbox", "mask"):
        extractor, head = f"roi_head.{task}_roi_extractor", f"roi_head.{task}_head"
        is_direct = get_by_path(model, head) and not get_by_path(model, "roi_head.shared_head")
        extractor_type = get_by_path(model, f"{extractor}.type")
        if is_direct and extractor_type in ("SingleRoIExtractor", "SwinRoIExtractor"):
            paths.append(f"{head}.in_channels")
        if is_direct and extractor_type == "SingleRoIExtractor":  # Ours takes the maps' count.
            paths.append(f"{extractor}.out_channels")
    expected = neck.get("out_channels")
    if mismatched := [path for path in paths if get_by_path(model, path) not in (None, expected)]:
        raise ConfigError(
            f"model.neck.out_channels is {expected}, and the heads must take as many channels. "
            f"Also set {' '.join(f'model.{path}={expected}' for path in mismatched)}."
        )


def require_single_data_source(options: RunOptions, summary: DatasetSummary) -> None:
    """Refuse `--cfg-options` that name files of a split which the dataset flags also name."""
    if not (options.dataset.data or options.dataset.train_annotations):
        return
    for path in options.cfg_options:
        stage, keys = path.partition("_")[0], path.split(".")
        if stage in summary.sources and {"ann_file", "data_prefix", "data_root"} & set(keys):
            raise ConfigError(
                f"--cfg-options {path} conflicts with --data. "
                f"Use --{stage}-annotations and --{stage}-images, or omit --data."
            )


def require_options_applied(options: RunOptions, config: ConfigNode) -> None:
    """Refuse a numeric `--cfg-options` value that a flag or the dataset has replaced."""
    for path, value in iter_config_items(dict(options.cfg_options)):
        resolved = get_by_path(config, path)
        is_scaled = path.startswith("auto_scale_lr.") or path == "optim_wrapper.optimizer.lr"
        if type(value) in (int, float) and resolved not in (value, None) and not is_scaled:
            raise ConfigError(
                f"--cfg-options sets {path} to {value}, but another flag or the dataset sets it "
                f"to {resolved}. Remove one of the two."
            )


def require_known_best_key(config: ConfigNode) -> None:
    """Check that a resolved config's `save_best` names a metric that its evaluator computes."""
    metrics = data.find_coco_metrics(config.get("val_evaluator"))
    if not metrics or metrics != as_list(config["val_evaluator"]):
        return
    known_prefixes = tuple(
        f"{metric.get('prefix') or 'coco'}/{'' if metric.get('classwise') else name}"
        for metric in metrics
        for name in (*as_list(metric.get("metric", "bbox")), "AR")
    )
    for key in as_list(get_by_path(config, "default_hooks.checkpoint.save_best")):
        if key != AUTO and not key.startswith(known_prefixes):
            raise ConfigError(
                f"save_best names {key!r}, which validation does not compute. "
                f"Use a key such as {known_prefixes[0] + '_mAP'!r}, or 'auto'."
            )


def iter_config_warnings(config: ConfigNode, summary: DatasetSummary) -> Iterator[str]:
    """Yield a warning for each value of a resolved config that is valid but limits accuracy."""
    for path in ("model.test_cfg.max_per_img", "model.test_cfg.rcnn.max_per_img"):
        if 0 < (get_by_path(config, path) or 0) < summary.max_instances:
            yield (
                f"{path} is {get_by_path(config, path)}, and an image has "
                f"{summary.max_instances:,} instances. Raise it to detect them all."
            )
    if loop := config.get("train_cfg"):
        # An upper bound: more ranks take fewer steps.
        epoch_length = math.ceil(summary.sample_count / config["train_dataloader"]["batch_size"])
        step_count = loop.get("max_iters") or loop["max_epochs"] * epoch_length
        for path, scheduler in schedule.iter_schedulers(config):
            unit = epoch_length if scheduler.get("by_epoch", True) else 1
            if schedule.is_warmup(scheduler) and scheduler.get("end", 0) * unit > step_count:
                yield f"{path}.end is {scheduler['end']}, so the run ends during its warm-up."
