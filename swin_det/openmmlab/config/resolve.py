"""Resolving a config, user options and a dataset summary into the plain config of a run.

These functions are pure: they read no file, query no device and leave their arguments unchanged.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

from swin_det.errors import ConfigError
from swin_det.openmmlab.config import (
    backbone_swap,
    data,
    image_size,
    pixels,
    schedule,
    tiling,
    validate,
)
from swin_det.openmmlab.config.options import (
    DatasetSummary,
    EvalOptions,
    HardwareInfo,
    RunOptions,
    TrainOptions,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.recorded import (
    apply_recorded_recipe,
    apply_recorded_settings,
    get_recorded_number,
    get_recorded_scale,
)
from swin_det.openmmlab.config.tree import (
    AUTO,
    ConfigNode,
    as_list,
    get_by_path,
    get_dataloaders,
    get_leaf_datasets,
    get_type_name,
    iter_config_dicts,
    merge_options,
    set_by_path,
)

PROPOSALS_PER_INSTANCE = 4
MIN_CROWD_INSTANCES, MAX_CROWD_PROPOSALS = 100, 4096
MAX_SAMPLED_ROIS = 1024  # Sampling fewer RoIs than instances slows training but caps no recall.
MAX_MASK_ROIS = 256
CPU_CORES_PER_WORKER = 8  # One worker loads images faster than eight cores train on them.
MAX_GPU_WORKERS = 12
MIN_GPU_WORKERS = 4
STEPS_PER_WORKER = 4  # A tiny dataset gets one worker for this many steps of an epoch.

_AMP_WRAPPERS = ("AmpOptimWrapper", "SwinAmpOptimWrapper")
_TTA_MODEL_TYPE = "swin_det.openmmlab.training.tta.SwinTTAModel"
_TTA_META_KEYS = (
    *("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
    *("flip", "flip_direction"),
)


def resolve_train_config(
    source: LoadedConfig,
    options: TrainOptions,
    summary: DatasetSummary,
    hardware: HardwareInfo,
    recorded: ConfigNode | None = None,
) -> ConfigNode:
    """Return the config that a training run builds, dumps and records in its checkpoints.

    Args:
        source: The config. `options.cfg_options` may or may not be applied to it already.
        options: The user's options, which take precedence over the config.
        summary: Statistics of the training data.
        hardware: The resources of each rank.
        recorded: The config of the checkpoint being resumed. Automatic values are taken from it.
    """
    source = source.with_options(options.cfg_options)
    config = _resolve_data(source, options, summary)
    summary = tiling.resolve_crops(config, options, summary, hardware, recorded)
    _resolve_recipe(config, source, recorded)
    pixel_format = summary.pixel_format
    if recorded:
        has_format = bool(recorded.get("pixel_format"))
        pixel_format = pixels.get_recorded_pixel_format(recorded) if has_format else None
    pixels.resolve_pixel_format(config, pixel_format, source.is_explicit)
    pixels.require_pixel_format_applied(config)
    _resolve_limits(config, source, summary, recorded)
    recorded_side = max(as_list(get_recorded_scale(recorded)), default=None)
    _resolve_image_size(
        config, options, recorded_side or image_size.choose_long_side(summary, hardware)
    )
    tiling.record_training_scale(config, summary)
    if summary.classes:
        classes = data.get_config_classes(config) or summary.classes
        recorded_classes = data.get_config_classes(recorded or {})
        is_permutation = set(recorded_classes) == set(classes)
        data.set_classes(config, recorded_classes if is_permutation else classes)
    was_box_only = get_by_path(recorded, "model.roi_head") and not data.predicts_masks(
        recorded or {}
    )
    if not summary.has_masks or was_box_only:
        data.remove_mask_head(config)
    _resolve_batch_size(config, options, summary, hardware, recorded)
    schedule.resolve_schedule(config, source, options, summary.sample_count, hardware, recorded)
    schedule.scale_lr(config, hardware.world_size, force=bool(options.auto_scale_lr))
    _resolve_optimizer(config, source, options, hardware, recorded)
    _set_seed(config, options.seed)
    if options.load_from:
        config["load_from"] = options.load_from
    epoch_length = schedule.get_epoch_length(config, summary.sample_count, hardware.world_size)
    resolve_workers(config, hardware, epoch_length)
    _set_runner(config)
    validate.require_options_applied(options, config)
    return config


def resolve_test_config(
    source: LoadedConfig,
    options: EvalOptions,
    summary: DatasetSummary,
    hardware: HardwareInfo,
    recorded: ConfigNode | None = None,
    classes: tuple[str, ...] = (),
    results_prefix: str = "results",
) -> ConfigNode:
    """Return the config that evaluates a checkpoint.

    Args:
        source: The config.
        options: The user's options, which take precedence over the config and the checkpoint.
        summary: Statistics of the evaluated split.
        hardware: The resources of each rank.
        recorded: The checkpoint's config, if it has one.
        classes: The checkpoint's class names, if it has them.
        results_prefix: Where the detections of a split without annotations are written.
    """
    source = source.with_options(options.cfg_options)
    config = _resolve_data(source, options, summary)
    if recorded:
        apply_recorded_settings(config, recorded, source.is_explicit)
        config = _reapply_options(config, options)
    _resolve_limits(config, source, summary)
    _resolve_image_size(config, options, image_size.choose_long_side(summary, hardware))
    config.update(dict.fromkeys((*validate.TRAIN_KEYS, *validate.VAL_KEYS, "param_scheduler")))
    pixels.require_pixel_format_applied(config)
    if summary.classes:
        data.set_classes(config, classes or data.get_config_classes(config) or summary.classes)
    if not summary.annotated:
        for metric in data.find_coco_metrics(config["test_evaluator"]):
            prefix = metric.get("outfile_prefix") or results_prefix
            metric.update(format_only=True, outfile_prefix=prefix)
    elif not summary.has_masks:
        data.disable_masks(config)
    if options.batch_size:
        config["test_dataloader"]["batch_size"] = options.batch_size
    if options.tta:
        _enable_tta(config)
    resolve_workers(config, hardware)
    _set_runner(config)
    if options.show:
        hook = dict(type="DetVisualizationHook", draw=True, show=True, wait_time=options.wait_time)
        config["default_hooks"]["visualization"] = hook
    config.update(load_from=None, resume=False)
    validate.require_options_applied(options, config)
    return config


def needs_dataset_summary(config: ConfigNode) -> bool:
    """Return whether `config` has values that only `resolve_train_config` can resolve."""
    paths = ("train_cfg.max_epochs", "train_cfg.val_interval", "train_dataloader.batch_size")
    has_auto_value = any(get_by_path(config, path) == AUTO for path in paths) or any(
        node.get("scale") == AUTO for node in iter_config_dicts(config.get("train_dataloader"))
    )
    is_adaptive = config.get("limits_follow_data") and "flags" not in config
    needs_data = has_auto_value or is_adaptive or data.get_overridden_data_root(config)
    return bool(config.get("train_dataloader") and (needs_data or config.get("amp") is not None))


def resolve_static_config(
    source: LoadedConfig,
    options: TrainOptions,
    hardware: HardwareInfo,
    recorded: ConfigNode | None = None,
) -> ConfigNode:
    """Resolve what needs no dataset. A config that is already resolved is returned unchanged."""
    config = _resolve_data(source, options, DatasetSummary())
    _resolve_recipe(config, source, recorded)
    pixels.resolve_pixel_format(config, None, source.is_explicit)
    if config.get("train_dataloader"):
        schedule.scale_inherited_milestones(config, source)
        schedule.scale_lr(config, hardware.world_size)
    _set_seed(config, options.seed)
    resolve_workers(config, hardware)
    return config


def resolve_workers(
    config: ConfigNode, hardware: HardwareInfo, epoch_length: int | None = None
) -> None:
    """Set `num_workers` in each data loader that has none, and make the workers persistent."""
    counts = dict.fromkeys(("train", "eval"), hardware.core_count // CPU_CORES_PER_WORKER)
    if hardware.device == "cuda":
        useful_count = max(MIN_GPU_WORKERS, (epoch_length or 2**31) // STEPS_PER_WORKER)
        count = min(hardware.core_count * 3 // 4, MAX_GPU_WORKERS, useful_count)
        counts = dict(train=count, eval=min(count, max(2, count // 2)))
    for stage, loader in get_dataloaders(config).items():
        has_workers = loader.setdefault("num_workers", counts.get(stage, counts["eval"])) > 0
        loader["persistent_workers"] = has_workers and loader.get("persistent_workers", True)


def _resolve_recipe(config: ConfigNode, source: LoadedConfig, recorded: ConfigNode | None) -> None:
    if recorded:
        apply_recorded_recipe(config, recorded, source.is_explicit)
    else:
        backbone_swap.require_matching_pyramid(config.get("model") or {})
    backbone_swap.resolve_normalization(config, source.is_explicit, recorded)


def _set_seed(config: ConfigNode, seed: int | None) -> None:
    if seed is not None:
        config["randomness"] = {**(config.get("randomness") or {}), "seed": seed}


def _resolve_data(source: LoadedConfig, options: RunOptions, summary: DatasetSummary) -> ConfigNode:
    validate.require_single_data_source(options, summary)
    config = copy.deepcopy(data.propagate_dataset_paths(source).values)
    data.set_datasets(config, summary)
    if get_by_path(config, "model.roi_head") and not data.predicts_masks(config):
        data.disable_mask_metrics(config)
    return _reapply_options(config, options)


def _reapply_options(config: ConfigNode, options: RunOptions) -> ConfigNode:
    """Apply `--cfg-options` again, except those of a mask head that has been removed."""
    has_mask_head = bool(get_by_path(config, "model.roi_head.mask_head"))
    cfg_options = {
        key: value
        for key, value in options.cfg_options.items()
        if has_mask_head or not key.startswith("model.roi_head.mask_")
    }
    return merge_options(config, cfg_options)


def _resolve_limits(
    config: ConfigNode,
    source: LoadedConfig,
    summary: DatasetSummary,
    recorded: ConfigNode | None = None,
) -> None:
    """Raise the inherited proposal, RoI and detection limits to suit the most crowded image."""
    if not config.get("limits_follow_data"):
        return
    config["limits_follow_data"] = False
    for path, minimum in _iter_limit_minimums(config, summary):
        limit = get_by_path(config, path)
        # mmdet writes "no limit" as -1.
        if limit is not None and limit > 0 and not source.is_explicit(path):
            set_by_path(config, path, get_recorded_number(recorded, path) or max(limit, minimum))


def _iter_limit_minimums(config: ConfigNode, summary: DatasetSummary) -> Iterator[tuple[str, int]]:
    proposal_count = PROPOSALS_PER_INSTANCE * summary.max_instances
    test_count = proposal_count
    if summary.max_instances > MIN_CROWD_INSTANCES:
        # In a crowd, the proposals of high-scoring objects displace those of the others.
        test_count = max(proposal_count, min(4 * proposal_count, MAX_CROWD_PROPOSALS))
    counts = {"model.train_cfg.rpn_proposal": proposal_count, "model.test_cfg.rpn": test_count}
    for path, count in counts.items():
        yield f"{path}.nms_pre", 2 * count
        yield f"{path}.max_per_img", count
    for path in ("model.test_cfg", "model.test_cfg.rcnn"):
        yield f"{path}.nms_pre", proposal_count
        yield f"{path}.max_per_img", summary.detection_limit
    yield "model.train_cfg.rcnn.max_mask_rois", min(summary.max_instances, MAX_MASK_ROIS)
    stage_count = len(as_list(get_by_path(config, "model.train_cfg.rcnn")))
    for stage in ("rpn", "rcnn", *(f"rcnn.{index}" for index in range(stage_count))):
        path = f"model.train_cfg.{stage}.sampler"
        if fraction := get_by_path(config, f"{path}.pos_fraction"):
            yield f"{path}.num", min(math.ceil(summary.max_instances / fraction), MAX_SAMPLED_ROIS)


def _resolve_image_size(config: ConfigNode, options: RunOptions, auto_side: Any) -> None:
    if options.image_size:
        image_size.set_long_side(config, options.image_size)
    image_size.resolve_auto_scales(config, auto_side)


def _resolve_batch_size(
    config: ConfigNode,
    options: TrainOptions,
    summary: DatasetSummary,
    hardware: HardwareInfo,
    recorded: ConfigNode | None,
) -> None:
    loader = config["train_dataloader"]
    loader["batch_size"] = options.batch_size or loader.get("batch_size", 1)
    if loader["batch_size"] == AUTO:
        resize = image_size.find_test_resize(config)
        side = max(as_list(resize["scale"])) if resize else summary.long_side
        batch_size = get_recorded_number(recorded, "train_dataloader.batch_size")
        batch_size = batch_size or schedule.choose_batch_size(summary.sample_count, side, hardware)
        loader["batch_size"] = batch_size
    if options.accumulate:
        config["optim_wrapper"]["accumulative_counts"] = options.accumulate


def _resolve_optimizer(
    config: ConfigNode,
    source: LoadedConfig,
    options: TrainOptions,
    hardware: HardwareInfo,
    recorded: ConfigNode | None,
) -> None:
    """Select the fused optimizer and the precision."""
    wrapper = config["optim_wrapper"]
    optimizer = wrapper.get("optimizer") or {}
    if get_type_name(optimizer) in ("Adam", "AdamW") and "foreach" not in optimizer:
        optimizer.setdefault("fused", True)
    wrapper_type = get_type_name(wrapper) or "OptimWrapper"
    amp = config.pop("amp", None)
    if amp == AUTO and not source.is_explicit("optim_wrapper.type"):
        was_amp = get_by_path(recorded, "optim_wrapper.type") in _AMP_WRAPPERS
        amp = was_amp if recorded else hardware.device == "cuda"
    elif not isinstance(amp, bool):
        amp = wrapper_type in _AMP_WRAPPERS
    if options.amp is not None:
        amp = options.amp
    if wrapper_type not in ("OptimWrapper", *_AMP_WRAPPERS):
        if amp:
            raise ConfigError(f"--amp cannot replace the config's {wrapper_type}. Omit the flag.")
        return
    dtype = wrapper.pop("dtype", None) or hardware.amp_dtype
    if amp and dtype:
        wrapper.update(type="SwinAmpOptimWrapper", dtype=dtype)
    elif wrapper_type in _AMP_WRAPPERS:
        wrapper["type"] = "OptimWrapper"
        wrapper.pop("loss_scale", None)


def _enable_tta(config: ConfigNode) -> None:
    """Merge each image's detections with its horizontal flip's, unless the config defines TTA."""
    if not config.get("tta_model"):
        max_count = get_by_path(config, "model.test_cfg.rcnn.max_per_img")
        max_count = max_count or get_by_path(config, "model.test_cfg.max_per_img") or 100
        tta_cfg = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=max_count)
        config["tta_model"] = dict(type="DetTTAModel", tta_cfg=tta_cfg)
    if get_type_name(config["tta_model"]) == "DetTTAModel":  # It refuses masks.
        config["tta_model"]["type"] = _TTA_MODEL_TYPE
    # Images of different sizes in one batch would be padded, which changes their detections.
    config["test_dataloader"]["batch_size"] = 1
    for dataset in get_leaf_datasets(config["test_dataloader"]):
        flips = [dict(type="RandomFlip", prob=probability) for probability in (1.0, 0.0)]
        pack = [dict(type="PackDetInputs", meta_keys=_TTA_META_KEYS)]
        augmentation = dict(type="TestTimeAug", transforms=[flips, pack])
        dataset["pipeline"] = config.get("tta_pipeline") or [
            *dataset["pipeline"][:-1],
            augmentation,
        ]


def _set_runner(config: ConfigNode) -> None:
    """Name `SwinRunner` and its checkpoint hook, so that any launcher can run the config."""
    config["runner_type"] = validate.RUNNER_TYPE
    config.setdefault("default_scope", "mmdet")
    custom = config["custom_imports"] = config.get("custom_imports") or {}
    custom["imports"] = list(dict.fromkeys(["swin_det", *as_list(custom.get("imports"))]))
    hooks = config["default_hooks"] = config.get("default_hooks") or {}
    hook = hooks.setdefault("checkpoint", dict(type="CheckpointHook", interval=1))
    if hook and get_type_name(hook) == "CheckpointHook":
        hook["type"] = "SwinCheckpointHook"
        hook.setdefault("save_best", "auto")
    # A named visualizer is a process-wide singleton, which would write to an earlier work dir.
    (config.get("visualizer") or {}).pop("name", None)
