"""Deciding a run's paths, checkpoint and resolved config before its runner is built."""

import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swin_det.checkpoint import (
    find_checkpoint,
    get_checkpoint_classes,
    get_zoo_detector,
    read_checkpoint,
)
from swin_det.errors import CheckpointError
from swin_det.openmmlab.config import data, recorded, resolve, validate
from swin_det.openmmlab.config.options import (
    DatasetSummary,
    EvalOptions,
    HardwareInfo,
    RunOptions,
    TrainOptions,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.stored import get_stored_config
from swin_det.openmmlab.config.tree import ConfigNode, get_by_path
from swin_det.openmmlab.training import dataset_summary
from swin_det.openmmlab.training.distributed import run_on_rank_zero
from swin_det.openmmlab.training.initial_weights import resolve_initial_weights
from swin_det.openmmlab.training.state import require_resumable
from swin_det.openmmlab.training.work_dir import select_test_dir, select_train_paths

logger = logging.getLogger(__name__)


@dataclass
class RunPlan:
    """The inputs of one `SwinRunner`.

    Attributes:
        config: The resolved config.
        config_path: The file that it was resolved from.
        work_dir: The output directory.
        hardware: The resources of each rank.
        checkpoint_path: The checkpoint to resume or to test.
        checkpoint: Its content, until the runner has loaded it.
        split: The name of the evaluated split.
        sample_count: The number of samples in a training epoch, if known.
    """

    config: ConfigNode
    config_path: Path | None
    work_dir: Path
    hardware: HardwareInfo
    checkpoint_path: Path | None = None
    checkpoint: dict[str, Any] | None = None
    split: str = "val"
    sample_count: int = 0


def plan_training(source: LoadedConfig, options: TrainOptions, hardware: HardwareInfo) -> RunPlan:
    """Plan `swin_det.train`. A resumed run takes its unset options from its checkpoint."""
    _validate_options(source, options)
    overridden = source.with_options(options.cfg_options)
    validate.require_trainable(overridden.values)
    work_dir, path = run_on_rank_zero(lambda: select_train_paths(overridden, options))
    checkpoint = None
    if path:
        checkpoint = read_checkpoint(path)
        require_resumable(checkpoint, path)
        options = recorded.restore_options(options, source, checkpoint["meta"])
    elif options.seed is None and get_by_path(overridden.values, "randomness.seed") is None:
        options = replace(options, seed=run_on_rank_zero(lambda: secrets.randbelow(2**31)))
    recorded_config = _get_recorded_config(checkpoint)
    config, summary = _resolve_training(source, options, hardware, recorded_config)
    resolve_initial_weights(config, overridden, recorded_config)
    config["flags"] = recorded.serialize_options(options)
    if options.amp and not get_by_path(config, "optim_wrapper.dtype"):
        logger.warning("This device has no fast 16-bit arithmetic, so --amp keeps float32.")
    sample_count = summary.sample_count
    return RunPlan(config, source.path, work_dir, hardware, path, checkpoint, "val", sample_count)


def plan_from_config(source: LoadedConfig, hardware: HardwareInfo) -> RunPlan:
    """Plan a run for mmdet's scripts, which put all their options into the config."""
    work_dir, path = run_on_rank_zero(lambda: select_train_paths(source, TrainOptions()))
    checkpoint = read_checkpoint(path) if path else None
    recorded_config = _get_recorded_config(checkpoint)
    options = TrainOptions(seed=get_by_path(checkpoint, "meta.seed"))
    if resolve.needs_dataset_summary(source.values):
        config, _ = _resolve_training(source, options, hardware, recorded_config)
    else:
        source, _ = _prepare_datasets(source, options, recorded_config)
        config = resolve.resolve_static_config(source, options, hardware, recorded_config)
    resolve_initial_weights(config, source, recorded_config)
    return RunPlan(config, source.path, work_dir, hardware, path, checkpoint)


def plan_testing(
    source: LoadedConfig,
    checkpoint_source: str | Path,
    options: EvalOptions,
    hardware: HardwareInfo,
) -> RunPlan:
    """Plan `swin_det.test`."""
    _validate_options(source, options)
    validate.require_testable(source.with_options(options.cfg_options).values)
    path = find_checkpoint(checkpoint_source).absolute()
    checkpoint = read_checkpoint(path)
    recorded_config, classes = _get_recorded_config(checkpoint), get_checkpoint_classes(checkpoint)
    # A zoo detector was not trained on any holdout split, so it pins no split version.
    split_config = None if get_zoo_detector(checkpoint) else recorded_config
    source, split_version = _prepare_datasets(source, options, split_config)
    has_data_flags = dataset_summary.names_dataset(options.dataset)
    source, split = data.select_test_split(source, options.split, has_data_flags)
    summary = dataset_summary.summarize_test_data(
        source.values, options.dataset, split_version, split
    )
    if classes:
        _require_known_classes(classes, data.get_config_classes(source.values), summary, path)
    work_dir = run_on_rank_zero(lambda: select_test_dir(source, options.work_dir, path))
    config = resolve.resolve_test_config(
        source, options, summary, hardware, recorded_config, classes, str(work_dir / "results")
    )
    for warning in validate.iter_config_warnings(config, summary):
        logger.warning("%s", warning)
    return RunPlan(config, source.path, work_dir, hardware, path, checkpoint, split)


def _get_recorded_config(checkpoint: dict[str, Any] | None) -> ConfigNode | None:
    return get_stored_config(checkpoint) if checkpoint else None


def _validate_options(source: LoadedConfig, options: RunOptions) -> None:
    validate.require_valid_options(options.cfg_options, source.values)
    validate.require_data_root_applied(options.cfg_options, source)
    for warning in validate.iter_likely_typos(options.cfg_options, source):
        logger.warning("%s", warning)


def _prepare_datasets(
    source: LoadedConfig, options: RunOptions, recorded_config: ConfigNode | None
) -> tuple[LoadedConfig, int]:
    """Return the config with its options and final dataset paths, and the split version."""
    source = data.propagate_dataset_paths(source.with_options(options.cfg_options))
    split_version = recorded.get_split_version(source.values, recorded_config)
    return data.set_split_version(source, split_version), split_version


def _resolve_training(
    source: LoadedConfig,
    options: TrainOptions,
    hardware: HardwareInfo,
    recorded_config: ConfigNode | None,
) -> tuple[ConfigNode, DatasetSummary]:
    source, split_version = _prepare_datasets(source, options, recorded_config)
    summary = dataset_summary.summarize_train_data(source.values, options.dataset, split_version)
    config = resolve.resolve_train_config(source, options, summary, hardware, recorded_config)
    validate.require_known_best_key(config)
    for warning in validate.iter_config_warnings(config, summary):
        logger.warning("%s", warning)
    dataset_summary.warn_about_small_objects(config)
    return config, summary


def _require_known_classes(
    trained: tuple[str, ...], selected: tuple[str, ...], summary: DatasetSummary, path: Path
) -> None:
    """Refuse annotated classes that the checkpoint lacks: omitting them would inflate the mean."""
    scored = [name for name in summary.used_classes if not selected or name in selected]
    if unknown_names := [name for name in scored if name not in trained]:
        raise CheckpointError(
            f"{path} was trained for {len(trained)} classes, and the data has "
            f"{len(summary.classes)}, including {unknown_names[0]!r}, which it lacks.\nFine-tune "
            "it first with `swin-det train --load-from`, or list the classes to score in the "
            "config's test_dataloader.dataset.metainfo.classes."
        )
