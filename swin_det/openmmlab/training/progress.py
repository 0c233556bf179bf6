"""Showing a run's progress on the console."""

import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from swin_det.utils.logging import ConsoleHandler

LOSS_WINDOW = 20
REFRESH_SECONDS = 0.2
# Without a terminal: the number of lines in each stage, and the longest time between two.
LINE_COUNTS = {"train": 20, "val": 0, "test": 4}
MAX_LINE_SECONDS = 60

_HEADLINE_METRICS = {"coco/bbox_mAP": "box AP", "coco/segm_mAP": "mask AP"}


def format_headline_metrics(metrics: Mapping[str, Any]) -> str:
    """Return the box and mask AP as text, or "" if `metrics` has neither."""
    names = _HEADLINE_METRICS.items()
    return ", ".join(f"{name} {metrics[key]:.3f}" for key, name in names if key in metrics)


class ProgressHook(Hook):
    """Shows a progress bar on a terminal, and prints plain lines elsewhere."""

    priority = "LOWEST"  # A run must save before it writes to a terminal that has closed.

    def __init__(self, handler: ConsoleHandler) -> None:
        self._handler = handler
        self._has_bar = handler.console.is_interactive and is_main_process()
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=handler.console,
            transient=True,
            # A refresh thread could hold the console's lock while loader workers are forked.
            auto_refresh=False,
            disable=not self._has_bar,
        )
        self._task = self._progress.add_task("starting", status="", total=None)
        self._update_time = -math.inf if self._has_bar else time.monotonic()

    def before_train(self, runner: Runner) -> None:
        self._start("training", runner.iter, runner.max_iters)

    def before_test(self, runner: Runner) -> None:
        self._start("testing", 0, len(runner.test_dataloader))

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self._is_due("train", runner.iter + 1, runner.max_iters):
            # The message hub has the losses that have been read from the device so far.
            losses = runner.message_hub.log_scalars.get("train/loss")
            status = f"loss {losses.mean(LOSS_WINDOW):.3f}  " if losses else ""
            label = f"epoch {runner.epoch + 1}/{runner.max_epochs}"
            self._show(label, runner.iter + 1, runner.max_iters, status + _format_eta(runner))

    def after_val_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if self._is_due("val", batch_idx + 1, total := len(runner.val_dataloader)):
            self._show("validating", batch_idx + 1, total, _format_eta(runner))

    def after_test_iter(self, runner: Runner, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        if self._is_due("test", batch_idx + 1, total := len(runner.test_dataloader)):
            self._show("testing", batch_idx + 1, total, _format_eta(runner))

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if scores := format_headline_metrics(metrics):
            self._handler.print(f"validation after step {runner.iter}: {scores}")

    def close(self) -> None:
        """Remove the bar."""
        if self._has_bar:
            self._progress.stop()

    def _start(self, label: str, completed: int, total: int) -> None:
        self._progress.update(self._task, description=label, completed=completed, total=total)
        self._progress.start()

    def _is_due(self, stage: str, completed: int, total: int) -> bool:
        elapsed_seconds = time.monotonic() - self._update_time
        if self._has_bar:
            return elapsed_seconds >= REFRESH_SECONDS
        line_count = LINE_COUNTS[stage]
        starts_line = completed * line_count // total > (completed - 1) * line_count // total
        return starts_line or elapsed_seconds > MAX_LINE_SECONDS

    def _show(self, label: str, completed: int, total: int, status: str) -> None:
        if self._has_bar:
            fields: dict[str, Any] = dict(description=label, completed=completed, total=total)
            self._progress.update(self._task, **fields, status=status, refresh=True)
        else:
            self._handler.print(f"{label}  step {completed}/{total}  {status}")
        self._update_time = time.monotonic()


def _format_eta(runner: Runner) -> str:
    return f"{datetime.timedelta(seconds=round(runner.message_hub.get_info('eta', 0)))} left"
