"""Running a training or a test with its progress display and its outputs."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mmdet.evaluation import DumpDetResults
from mmengine.hooks.test_time_aug_hook import PrepareTTAHook

from swin_det.checkpoint import read_checkpoint
from swin_det.openmmlab.config.options import EvalOptions, TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.stored import get_stored_threshold
from swin_det.openmmlab.config.tree import get_leaf_datasets
from swin_det.openmmlab.datasets import get_split_source
from swin_det.openmmlab.training import outputs
from swin_det.openmmlab.training.distributed import run_on_rank_zero
from swin_det.openmmlab.training.progress import ProgressHook
from swin_det.openmmlab.training.runner import SwinRunner
from swin_det.openmmlab.training.signals import TrainingInterrupted
from swin_det.utils.files import reserve_outputs
from swin_det.utils.logging import get_console_handler

logger = logging.getLogger(__name__)

# Detections do not depend on these data loader options.
_THROUGHPUT_KEYS = ("batch_size", "num_workers", "persistent_workers")


def run_training(source: LoadedConfig, options: TrainOptions) -> outputs.RunResult:
    """Train until the schedule ends or a stop signal arrives."""
    try:
        with (
            SwinRunner.open_training(source, options) as runner,
            _track_run(runner, runner.plan.sample_count) as hook,
        ):
            runner.train()
    except TrainingInterrupted as interruption:
        hook.update_checkpoints(runner)
        hook.result.signal_number = interruption.signal_number
    return hook.result


def run_test(
    source: LoadedConfig, checkpoint: str | Path, options: EvalOptions
) -> outputs.RunResult:
    """Evaluate a checkpoint."""
    with SwinRunner.open_testing(source, checkpoint, options) as runner, ExitStack() as stack:
        datasets = get_leaf_datasets(runner.plan.config["test_dataloader"])
        sources = [get_split_source(dataset) for dataset in datasets]
        if options.tta:
            runner.register_hook(PrepareTTAHook(copy.deepcopy(runner.cfg.tta_model)))
        if options.show_dir:
            assert runner.plan.checkpoint_path is not None
            meta = read_checkpoint(runner.plan.checkpoint_path).get("meta") or {}
            directories = [split_source.images for split_source in sources]
            runner.register_hook(
                outputs.DrawingHook(options.show_dir, directories, get_stored_threshold(meta))
            )
        if options.out:
            runner.test_evaluator.metrics.append(
                DumpDetResults(str(options.out), collect_device="gpu")
            )
        annotations = [split_source.annotations for split_source in sources]
        run_on_rank_zero(lambda: _reserve_test_outputs(runner, options, annotations, stack))
        with _track_run(runner, len(runner.test_dataloader.dataset)) as hook:
            runner.test()
        return hook.result


@contextmanager
def _track_run(runner: SwinRunner, image_count: int) -> Iterator[outputs.ResultHook]:
    """Log the settings, show progress unless the console is quiet, and collect the result."""
    settings = outputs.format_run_settings(runner.plan, image_count)
    logger.info("%s", outputs.format_fields(settings))
    result_hook = outputs.ResultHook(runner, settings)
    with ExitStack() as stack:
        if (handler := get_console_handler()) and handler.level <= logging.INFO:
            progress_hook = ProgressHook(handler)
            runner.register_hook(progress_hook)
            stack.callback(progress_hook.close)
        runner.register_hook(result_hook)
        yield result_hook


def _reserve_test_outputs(
    runner: SwinRunner, options: EvalOptions, annotations: list[Path], stack: ExitStack
) -> None:
    """Refuse to replace outputs of another checkpoint, dataset or config without `overwrite`."""
    plan = runner.plan
    loader = {k: v for k, v in plan.config["test_dataloader"].items() if k not in _THROUGHPUT_KEYS}
    settings = [
        plan.config.get(key) for key in ("model", "test_cfg", "test_evaluator", "tta_model")
    ]
    inputs = [plan.checkpoint_path, annotations, repr([loader, settings])]
    files = [plan.work_dir / "test_report.html"]
    for metric in runner.test_evaluator.metrics:
        if prefix := getattr(metric, "outfile_prefix", None):
            files += [Path(f"{prefix}.{name}.json") for name in ("bbox", "segm")]
    groups = {plan.work_dir / outputs.METRICS_FILE: files}
    if options.out:
        groups[options.out] = []
    if options.show_dir:
        directory = options.show_dir.resolve()
        images = [p for p in directory.rglob("*") if p.suffix.lower() in outputs.DRAWING_SUFFIXES]
        groups[directory.with_name(f"{directory.name}.drawings")] = images
    for main_output, other_outputs in groups.items():
        stack.enter_context(reserve_outputs(main_output, inputs, options.overwrite, other_outputs))
