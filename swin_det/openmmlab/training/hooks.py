"""The hooks that every training run has: deferred loss logging and checks before the first step."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from mmengine.hooks import Hook, LoggerHook, RuntimeInfoHook
from mmengine.optim import OptimWrapper, OptimWrapperDict

from swin_det.errors import ConfigError
from swin_det.openmmlab.training.failures import TrainingError

if TYPE_CHECKING:
    from swin_det.openmmlab.training.runner import SwinRunner

HISTORY_KEY = "history"
MAX_LOSS_POINTS = 500
MAX_FLUSH_DELAY_SECONDS = 1.0
# mmengine copies a scalar's whole history on each append, up to a million values by default.
MAX_SCALAR_HISTORY = 2000


@dataclass(frozen=True)
class _StepRecord:
    step: int  # Counted from 1.
    outputs: dict[str, Any]
    image_paths: list[str]


class DeferredLossHook(RuntimeInfoHook):
    """`RuntimeInfoHook` that reads losses from the device late and in bulk.

    Reading a tensor makes the host wait for the GPU. This hook keeps each step's outputs until
    `flush`, which runs before each log line, checkpoint and validation, and once a second. It
    then checks that they are finite, gives them to the message hub, and extends the loss curve
    that checkpoints store.
    """

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._records: list[_StepRecord] = []
        self._gradient_norms: list[tuple[str, torch.Tensor]] = []
        self._curve_losses: list[float] = []
        self._flush_time = -math.inf

    def before_train(self, runner: "SwinRunner") -> None:
        super().before_train(runner)
        runner.message_hub.update_info(HISTORY_KEY, runner.message_hub.get_info(HISTORY_KEY, []))
        self._log_intervals = [h.interval for h in runner.hooks if isinstance(h, LoggerHook)]
        wrapper = runner.optim_wrapper
        for item in wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]:
            if getattr(item, "clip_grad_kwargs", None):
                self._defer_gradient_norm(item)

    def _defer_gradient_norm(self, wrapper: OptimWrapper) -> None:
        """Intercept the norm, which `OptimWrapper` would convert to a float at every update."""
        clip_func = wrapper.clip_func

        def clip_gradients(*args: Any, **kwargs: Any) -> None:
            if (norm := clip_func(*args, **kwargs)) is not None:
                self._gradient_norms.append((wrapper.grad_name, norm))

        wrapper.clip_func = clip_gradients

    def after_train_iter(
        self, runner: "SwinRunner", batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        samples = data_batch.get("data_samples", ()) if isinstance(data_batch, Mapping) else ()
        values = {k: v.detach() if torch.is_tensor(v) else v for k, v in (outputs or {}).items()}
        image_paths = [str(getattr(sample, "img_path", None)) for sample in samples]
        self._records.append(_StepRecord(runner.iter + 1, values, image_paths))
        if (
            any(self.every_n_inner_iters(batch_idx, interval) for interval in self._log_intervals)
            or self.end_of_epoch(runner.train_dataloader, batch_idx)
            or time.monotonic() - self._flush_time >= MAX_FLUSH_DELAY_SECONDS
        ):
            self.flush(runner)

    def before_val(self, runner: "SwinRunner") -> None:
        self.flush(runner)
        super().before_val(runner)

    def after_val_epoch(self, runner: "SwinRunner", metrics: Any = None) -> None:
        super().after_val_epoch(runner, metrics)
        if (history := runner.message_hub.get_info(HISTORY_KEY)) is not None:
            scores = {key: float(value) for key, value in metrics.items() if "mAP" in key}
            history.append(dict(step=runner.iter, **scores))

    def after_train(self, runner: "SwinRunner") -> None:
        self.flush(runner)
        super().after_train(runner)

    def flush(self, runner: "SwinRunner") -> None:
        """Read and log the pending steps. Raise `TrainingError` if a loss is not finite."""
        records, self._records = self._records, []
        norms, self._gradient_norms = self._gradient_norms, []
        pending = [value for record in records for value in record.outputs.values()]
        numbers = iter(_read_scalars([*pending, *(norm for _, norm in norms)]))
        for record in records:
            self._log_step(runner, record, {name: next(numbers) for name in record.outputs})
        for name, _ in norms:
            runner.message_hub.update_scalar(f"train/{name}", next(numbers))
        if not runner.log_processor.custom_cfg:  # Custom statistics may span the whole run.
            for buffer in runner.message_hub.log_scalars.values():
                buffer.max_length = max(MAX_SCALAR_HISTORY, runner.log_processor.window_size)
        self._flush_time = time.monotonic()

    def _log_step(
        self, runner: "SwinRunner", record: _StepRecord, values: dict[str, float]
    ) -> None:
        loss = values.get("loss", 0.0)
        if not math.isfinite(loss):
            names = [name for name, value in values.items() if not math.isfinite(value)]
            raise TrainingError(
                f"The loss is not finite at step {record.step} ({', '.join(names)}), on "
                f"{', '.join(record.image_paths)}.\nCheck their annotations, lower the learning "
                "rate (--cfg-options optim_wrapper.optimizer.lr=...), or train in float32 "
                "(--no-amp)."
            )
        for name, value in values.items():
            runner.message_hub.update_scalar(f"train/{name}", value)
        self._curve_losses.append(loss)
        if len(self._curve_losses) * MAX_LOSS_POINTS >= runner.max_iters:
            point = dict(step=record.step, loss=statistics.fmean(self._curve_losses))
            runner.message_hub.get_info(HISTORY_KEY).append(point)
            self._curve_losses.clear()


def _read_scalars(values: list[Any]) -> list[float]:
    """Convert one-element tensors and numbers to floats, with one transfer for each device."""
    indices_by_device = defaultdict(list)
    for index, value in enumerate(values):
        if torch.is_tensor(value):
            indices_by_device[value.device].append(index)
    numbers = list(values)
    for indices in indices_by_device.values():
        tensors = [values[i].reshape(()) if values[i].dim() else values[i] for i in indices]
        for index, number in zip(indices, torch.stack(tensors).tolist(), strict=True):
            numbers[index] = number
    return [float(number) for number in numbers]


class InitialValidationHook(Hook):
    """Validates before the first step.

    After a resume, this runs the validation that followed the checkpoint. Otherwise it predicts
    one validation image, so that a config that cannot validate fails now and not after an epoch.
    """

    priority = "LOWEST"

    def before_train(self, runner: "SwinRunner") -> None:
        loop = runner.train_loop
        if hasattr(loop, "has_pending_validation") and loop.has_pending_validation():
            runner.val_loop.run()
        elif runner.val_loop is not None and len(runner.val_dataloader.dataset):
            self._predict_first_image(runner)

    @torch.no_grad()
    def _predict_first_image(self, runner: "SwinRunner") -> None:
        loader = runner.val_dataloader
        runner.model.eval()
        outputs = runner.detector.val_step(loader.collate_fn([loader.dataset[0]]))
        runner.model.train()
        instances = getattr(outputs[0], "pred_instances", None)
        scores_masks = any(
            "segm" in getattr(metric, "metrics", ()) for metric in runner.val_evaluator.metrics
        )
        if scores_masks and instances is not None and "masks" not in instances:
            raise ConfigError("The model predicts no masks. Remove 'segm' from the metric.")
