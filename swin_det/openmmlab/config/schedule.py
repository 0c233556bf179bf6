"""Resolving the batch size, run length, learning rate, schedulers and intervals."""

import math
from collections.abc import Iterator
from typing import Any

from swin_det.errors import ConfigError
from swin_det.openmmlab.config.options import HardwareInfo, TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.recorded import get_recorded_number
from swin_det.openmmlab.config.tree import (
    AUTO,
    ConfigNode,
    get_by_path,
    get_type_name,
    set_by_path,
)

DEFAULT_EPOCHS = 12
MIN_UPDATES = 300
MAX_CPU_SAMPLES = 30_000  # About half a day on two cores.
MIN_STEPS_PER_VALIDATION = 60
MIN_LOG_POINTS = 20
GPU_GIB_RESERVED = 2.0
GPU_GIB_PER_MEGAPIXEL = 3.0

_TIME_KEYS = ("begin", "end", "T_max", "step_size", "milestones")


def choose_batch_size(sample_count: int, long_side: int, hardware: HardwareInfo) -> int:
    """Return a batch size that fits in memory and gives a small dataset enough updates."""
    preferred = 2 if sample_count < 500 else 4 if sample_count < 2000 else 8
    if hardware.device == "cuda":
        available_gib = hardware.gpu_memory_gib - GPU_GIB_RESERVED
        max_size = int(available_gib / (GPU_GIB_PER_MEGAPIXEL * long_side**2 / 1e6))
    else:
        max_size = 1 if sample_count < 500 else 2
    return max(1, min(preferred, max_size, sample_count // (4 * hardware.world_size)))


def get_accumulation_count(config: ConfigNode) -> int:
    return config["optim_wrapper"].get("accumulative_counts", 1)


def get_effective_batch_size(config: ConfigNode, world_size: int) -> int:
    """Return the number of images in one optimizer update, over all ranks."""
    return config["train_dataloader"]["batch_size"] * world_size * get_accumulation_count(config)


def get_epoch_length(config: ConfigNode, sample_count: int, world_size: int) -> int:
    """Return the number of steps in one epoch."""
    loader = config["train_dataloader"]
    drop_last = loader.get("drop_last") or get_by_path(loader, "batch_sampler.drop_last")
    batch_count = math.ceil(sample_count / world_size) / loader["batch_size"]
    step_count = math.floor(batch_count) if drop_last else math.ceil(batch_count)
    if step_count == 0:
        raise ConfigError(
            f"{sample_count} training images make no batch of {loader['batch_size']}. "
            "Lower --batch-size, and check that the dataset's filter_cfg and classes keep images."
        )
    return loader.get("num_batch_per_epoch") or step_count


def scale_lr(config: ConfigNode, world_size: int, force: bool = False) -> None:
    """Scale the recipe's learning rate to the batch size. `force` also scales the user's."""
    rule = config.get("auto_scale_lr") or {}
    optimizer = get_by_path(config, "optim_wrapper.optimizer") or {}
    if rule.pop("recipe_lr", optimizer.get("lr")) != optimizer.get("lr"):
        rule["enable"] = False
    if not (force or rule.get("enable")):
        return
    if "base_batch_size" not in rule:
        raise ConfigError("Scaling the learning rate needs `auto_scale_lr.base_batch_size`.")
    batch_size = get_effective_batch_size(config, world_size)
    optimizer["lr"] *= (batch_size / rule["base_batch_size"]) ** rule.get("power", 1)
    rule.update(enable=False, base_batch_size=batch_size)


def resolve_schedule(
    config: ConfigNode,
    source: LoadedConfig,
    options: TrainOptions,
    sample_count: int,
    hardware: HardwareInfo,
    recorded: ConfigNode | None,
) -> None:
    """Resolve the run's length, then every value that is relative to it."""
    loop = config["train_cfg"]
    epoch_length = get_epoch_length(config, sample_count, hardware.world_size)
    if loop.get("max_epochs") == AUTO:
        loop["max_epochs"] = (
            options.epochs
            or get_recorded_number(recorded, "train_cfg.max_epochs")
            or _choose_epochs(sample_count, epoch_length / get_accumulation_count(config), hardware)
        )
    elif options.epochs:
        key, unit = ("max_iters", epoch_length) if "max_iters" in loop else ("max_epochs", 1)
        for path, scheduler in iter_schedulers(config):
            is_overridden = any(f"{path}.{name}" in options.cfg_options for name in _TIME_KEYS)
            if not is_warmup(scheduler) and not is_overridden:
                _scale_scheduler(scheduler, options.epochs * unit / loop[key])
        loop[key] = options.epochs * unit
    scale_inherited_milestones(config, source)
    step_count = loop.get("max_iters") or loop["max_epochs"] * epoch_length
    max_warmup_steps = step_count // 10
    for path, scheduler in iter_schedulers(config):
        unit = epoch_length if scheduler.get("by_epoch", True) else 1
        _resolve_percentages(scheduler, step_count / unit)
        was_capped = get_recorded_number(recorded, f"{path}.end") == max(max_warmup_steps, 1)
        if is_warmup(scheduler) and (was_capped or not source.is_explicit(f"{path}.end")):
            _cap_warmup(scheduler, max_warmup_steps, unit)
    _resolve_intervals(config, source, step_count, recorded)


def scale_inherited_milestones(config: ConfigNode, source: LoadedConfig) -> None:
    """Extend or shorten an inherited `MultiStepLR` to the config's `max_epochs`."""
    epochs = get_by_path(config, "train_cfg.max_epochs")
    for path, scheduler in list(iter_schedulers(config))[-1:]:
        end: Any = scheduler.get("end")
        is_by_epoch = epochs and scheduler.get("by_epoch", True) and isinstance(end, int)
        if not is_by_epoch or get_type_name(scheduler) != "MultiStepLR":
            continue
        if source.is_explicit(f"{path}.end"):
            continue
        if source.is_explicit(f"{path}.milestones"):
            scheduler["end"] = epochs
        elif max(scheduler["milestones"], default=0) <= end:
            _scale_scheduler(scheduler, epochs / end)


def iter_schedulers(config: ConfigNode) -> Iterator[tuple[str, ConfigNode]]:
    """Yield the dotted path and the config of each parameter scheduler."""

    def visit(path: str, node: Any) -> Iterator[tuple[str, ConfigNode]]:
        if isinstance(node, dict) and "type" in node:
            yield path, node
        elif isinstance(node, dict | list | tuple):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from visit(f"{path}.{key}", child)

    return visit("param_scheduler", config.get("param_scheduler"))


def is_warmup(scheduler: ConfigNode) -> bool:
    increases = scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1.0)
    return get_type_name(scheduler) == "LinearLR" and increases and scheduler.get("begin", 0) == 0


def _choose_epochs(sample_count: int, updates_per_epoch: float, hardware: HardwareInfo) -> int:
    epochs = DEFAULT_EPOCHS
    if hardware.device == "cpu":
        epochs = min(epochs, MAX_CPU_SAMPLES // sample_count)
    return max(epochs, math.ceil(MIN_UPDATES / updates_per_epoch))


def _scale_scheduler(scheduler: ConfigNode, ratio: float) -> None:
    def scale_time(time: Any) -> Any:
        if isinstance(time, list | tuple):
            return list(map(scale_time, time))
        if isinstance(time, str) or not time:
            return time
        if scheduler.get("convert_to_iter_based"):
            return time * ratio
        return max(1, round(time * ratio))

    scheduler.update({key: scale_time(scheduler[key]) for key in _TIME_KEYS if key in scheduler})
    if "begin" in scheduler and scheduler["begin"] == scheduler.get("end"):
        scheduler["end"] += 1


def _resolve_percentages(scheduler: ConfigNode, run_length: float) -> None:
    """Convert a `begin` or `end` such as "50%" to epochs or steps."""
    for key in ("begin", "end"):
        if isinstance(scheduler.get(key), str):
            time = run_length * float(scheduler[key].removesuffix("%")) / 100
            scheduler[key] = time if scheduler.get("convert_to_iter_based") else int(time)


def _cap_warmup(scheduler: ConfigNode, max_steps: int, steps_per_unit: int) -> None:
    if scheduler.get("end", math.inf) * steps_per_unit <= max_steps:
        return
    scheduler.pop("convert_to_iter_based", None)
    scheduler.update(by_epoch=False, end=max(max_steps, 1))
    if max_steps < 2:
        # A one-step LinearLR would keep its start factor for the whole run.
        scheduler["start_factor"] = scheduler.get("end_factor", 1.0)


def _resolve_intervals(
    config: ConfigNode, source: LoadedConfig, step_count: int, recorded: ConfigNode | None
) -> None:
    loop = config["train_cfg"]
    if loop.get("val_interval") == AUTO:
        run_length = loop.get("max_iters") or loop["max_epochs"]
        validation_count = max(1, step_count // MIN_STEPS_PER_VALIDATION)
        recorded_interval = get_recorded_number(recorded, "train_cfg.val_interval")
        loop["val_interval"] = recorded_interval or math.ceil(run_length / validation_count)
    if get_by_path(config, "default_hooks.checkpoint.interval") == AUTO:
        config["default_hooks"]["checkpoint"]["interval"] = loop.get("val_interval", 1)
    for path in ("default_hooks.logger.interval", "log_processor.window_size"):
        if (interval := get_by_path(config, path)) and not source.is_explicit(path):
            set_by_path(config, path, min(interval, max(1, step_count // MIN_LOG_POINTS)))
