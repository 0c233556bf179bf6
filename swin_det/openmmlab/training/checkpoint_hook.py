"""Deciding when checkpoints are written and which are kept."""

import hashlib
import inspect
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmdet.registry import HOOKS
from mmengine import dist
from mmengine.hooks import CheckpointHook
from mmengine.runner import IterBasedTrainLoop

from swin_det.checkpoint import find_checkpoint, read_checkpoint
from swin_det.errors import ConfigError, format_suggestion
from swin_det.openmmlab.config.dump import redact_paths
from swin_det.openmmlab.training.checkpoint_files import CheckpointNames, publish_checkpoint
from swin_det.openmmlab.training.distributed import all_reduce_max, run_on_rank_zero
from swin_det.openmmlab.training.loops import is_validation_due, split_by_padded_shape
from swin_det.openmmlab.training.signals import StopRequest, TrainingInterrupted
from swin_det.openmmlab.training.validation import get_validation_meta
from swin_det.openmmlab.training.work_dir import LAST_CHECKPOINT, lock_work_dir, set_last_checkpoint

if TYPE_CHECKING:
    from swin_det.openmmlab.training.runner import SwinRunner

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # Between two exchanges of stop requests among GPU ranks.


@HOOKS.register_module()
class SwinCheckpointHook(CheckpointHook):
    """`CheckpointHook` that also saves on a timer, before each validation, and on a stop signal.

    Those extra checkpoints are deleted once a newer one is on disk.

    Args:
        minutes: The longest time between checkpoints. None turns the timer off.
        **options: The arguments of `CheckpointHook`. `out_dir` must be a local directory.

    Attributes:
        best: The best score and its checkpoint, by metric key.
    """

    def __init__(self, minutes: float | None = 5, **options: Any) -> None:
        _require_supported_options(options)
        super().__init__(**options)
        self._names = CheckpointNames("epoch" if self.by_epoch else "iter", self.filename_tmpl)
        self._output_root = options.get("out_dir")
        self.seconds = minutes * 60 if minutes is not None else float("inf")
        self.best: dict[str, tuple[float, Path]] = {}
        self._stop_request = StopRequest()
        self._validation_hash: str | None = None

    def before_train(self, runner: "SwinRunner") -> None:
        self._open_output_directory(runner)
        self.last_ckpt = str(runner.resume_from) if runner.resume_from else None
        runner.exit_stack.enter_context(self._stop_request.install_signal_handlers())
        if runner.resume_from:
            run_on_rank_zero(lambda: self._archive_later_checkpoints(runner))
            for path in run_on_rank_zero(lambda: sorted(Path(self.out_dir).glob("best_*.pth"))):
                self._restore_best(runner, path)
        self._save_time = self._poll_time = time.monotonic()
        self._poll_step, self._poll_interval = runner.iter, 1

    def _open_output_directory(self, runner: "SwinRunner") -> None:
        """Set `out_dir` as mmengine does, and refuse one that belongs to another run."""
        directory = work_dir = Path(runner.work_dir)
        root = Path(self._output_root or work_dir).expanduser().absolute()
        if work_dir.resolve() not in (root.resolve(), (root / work_dir.name).resolve()):
            directory = root / work_dir.name
            runner.exit_stack.enter_context(lock_work_dir(directory, runner.resume_from))
        self.out_dir = str(directory)
        existing = run_on_rank_zero(self._list_checkpoints)
        if existing and not self._resumes_in_output_directory(runner):
            raise ConfigError(
                f"{existing[0]} is a checkpoint of an earlier run. "
                "Continue that run with --resume FILE, or choose another --work-dir."
            )

    def _list_checkpoints(self) -> list[Path]:
        directory = Path(self.out_dir)
        periodic = [path for path, *_ in self._names.iter_checkpoints(directory)]
        return [*periodic, *sorted(directory.glob("best_*.pth"))]

    def _resumes_in_output_directory(self, runner: "SwinRunner") -> bool:
        return runner.resume_from is not None and runner.resume_from.parent.samefile(self.out_dir)

    def after_train_iter(self, runner: "SwinRunner", *args: Any, **kwargs: Any) -> None:
        step, loop = runner.iter + 1, runner.train_loop
        signal_number, is_overdue = self._poll_ranks(step)
        is_iter_based = isinstance(loop, IterBasedTrainLoop)
        is_last = (
            (is_iter_based or not self.by_epoch) and self.save_last and step == runner.max_iters
        )
        validates = is_iter_based and is_validation_due(loop, step)
        if signal_number or is_overdue or is_last or validates or self._is_scheduled("iter", step):
            self._save(runner, self._names.format_name("iter", step), epoch=runner.epoch, step=step)
        if signal_number:
            dist.barrier()  # A launcher kills the whole job soon after its first rank has ended.
            self._stop(signal_number)

    def _poll_ranks(self, step: int) -> tuple[int, bool]:
        """Return any rank's stop signal, and whether the timer has expired on any rank.

        With NCCL the exchange waits for the GPU, so the ranks agree on a step count between
        exchanges that takes about `POLL_SECONDS`.
        """
        step_count, now = step - self._poll_step, time.monotonic()
        if step_count < self._poll_interval:
            return 0, False
        signal_number, unsaved_seconds, elapsed_seconds = all_reduce_max(
            self._stop_request.signal_number, now - self._save_time, now - self._poll_time
        )
        if dist.get_world_size() > 1 and dist.get_backend() != "gloo":
            interval = int(step_count * POLL_SECONDS / max(elapsed_seconds, 1e-3))
            self._poll_interval = min(max(interval, 1), 2 * step_count)
        self._poll_step, self._poll_time = step, now
        return int(signal_number), unsaved_seconds >= self.seconds

    def after_train_epoch(self, runner: "SwinRunner") -> None:
        epoch, loop = runner.epoch + 1, runner.train_loop
        if isinstance(loop, IterBasedTrainLoop):
            return
        is_last = self.by_epoch and self.save_last and epoch == runner.max_epochs
        if is_last or is_validation_due(loop, epoch) or self._is_scheduled("epoch", epoch):
            self._save(
                runner, self._names.format_name("epoch", epoch), epoch=epoch, step=runner.iter
            )

    def after_val_iter(self, runner: "SwinRunner", *args: Any, **kwargs: Any) -> None:
        # The weights were saved just before, and resuming repeats the validation.
        if self._stop_request.signal_number:
            self._stop(self._stop_request.signal_number)

    def after_val_epoch(self, runner: "SwinRunner", metrics: dict[str, Any]) -> None:
        if not (self.save_best and metrics and self.last_ckpt and dist.is_main_process()):
            return
        for key in self._get_best_keys(metrics):
            score = float(metrics[key])
            if key not in self.best or self._is_better(key, score):
                name = f"best_{key}_{Path(self.last_ckpt).name}".replace("/", "_")
                best = dict(key=key, score=score, validation_hash=self._get_validation_hash(runner))
                meta = dict(epoch=runner.epoch, iter=runner.iter, best=best)
                meta.update(get_validation_meta(runner.val_evaluator))
                runner.save_checkpoint(self.out_dir, name, save_optimizer=False, meta=meta)
                self._update_best(key, score, Path(self.out_dir, name))

    def before_save_checkpoint(self, runner: "SwinRunner", checkpoint: dict[str, Any]) -> None:
        if not self.save_param_scheduler:
            checkpoint.pop("param_schedulers", None)

    def after_train(self, runner: "SwinRunner") -> None:
        if self.published_keys is None or not dist.is_main_process():
            return
        paths = [path for _, path in self.best.values()]
        if self.save_last and self.last_ckpt:
            paths.append(Path(self.last_ckpt))
        for path in paths:
            logger.info("Published %s", publish_checkpoint(path, self.published_keys))

    def _get_best_keys(self, metrics: dict[str, Any]) -> list[str]:
        if self.save_best == ["auto"]:
            # Per-class metrics may precede the overall one.
            keys = ("coco/segm_mAP", *(key for key in metrics if key.endswith("mAP")), *metrics)
            return [next(key for key in keys if key in metrics)]
        if missing_keys := [key for key in self.save_best if key not in metrics]:
            raise ConfigError(
                f"save_best names {missing_keys[0]!r}, and validation gives {', '.join(metrics)}. "
                "Correct it and continue with --resume."
            )
        return self.save_best

    def _is_better(self, key: str, score: float) -> bool:
        if not self.save_best:
            return False
        default = self.rule_map[self.rules[0] or self._infer_rule(key)]
        return self.is_better_than.get(key, default)(score, self.best[key][0])

    def _infer_rule(self, key: str) -> str:
        """Return the rule for a key that `save_best="auto"` chose: whole names, then substrings."""
        rules = [("greater", name.lower()) for name in self.greater_keys]
        rules += [("less", name.lower()) for name in self.less_keys]
        matches = [rule for rule, name in rules if name == key.lower()]
        matches += [rule for rule, name in rules if name in key.lower()]
        return matches[0] if matches else "greater"

    def _update_best(self, key: str, score: float, path: Path) -> None:
        """Keep the better of `path` and the best checkpoint so far, and delete the other."""
        candidates = {path, self.best[key][1]} if key in self.best else {path}
        if key not in self.best or self._is_better(key, score):
            self.best[key] = (score, path)
        for worse_path in candidates - {self.best[key][1]}:
            worse_path.unlink(missing_ok=True)

    def _restore_best(self, runner: "SwinRunner", path: Path) -> None:
        """Take the score of a best checkpoint, recomputing one from another validation set."""
        best = run_on_rank_zero(lambda: read_checkpoint(path)["meta"].get("best"))
        if not best:
            return
        if runner.val_loop is not None:
            validation_hash = run_on_rank_zero(lambda: self._get_validation_hash(runner))
            if best.get("validation_hash") != validation_hash:
                logger.info("Scoring %s on this run's validation set.", path.name)
                metrics = _validate_checkpoint(runner, path)
                if best["key"] not in metrics:
                    return
                best.update(score=float(metrics[best["key"]]), validation_hash=validation_hash)
        if dist.is_main_process():
            self._update_best(best["key"], best["score"], path)

    def _get_validation_hash(self, runner: "SwinRunner") -> str:
        """Return a hash of the validation samples, pipeline, metric and post-processing."""
        if self._validation_hash is None:
            config, dataset = runner.cfg.to_stored_dict(), runner.val_dataloader.dataset
            loader = config.get("val_dataloader") or {}
            settings = [loader.get("dataset"), config.get("val_evaluator"), config["model"]]
            digest = hashlib.sha256(repr(redact_paths(settings)).encode(errors="replace"))
            for index in range(len(dataset)):
                info = dataset.get_data_info(index) if hasattr(dataset, "get_data_info") else {}
                path = str(info.get("img_path"))
                size = os.path.getsize(path) if os.path.isfile(path) else None
                digest.update(ascii((Path(path).name, size, info.get("instances"))).encode())
            self._validation_hash = digest.hexdigest()
        return self._validation_hash

    def _is_scheduled(self, unit: str, count: int) -> bool:
        if self.by_epoch != (unit == "epoch") or self.interval <= 0 or count < self.save_begin:
            return False
        return (count - self.save_begin) % self.interval == 0

    def _save(self, runner: "SwinRunner", name: str, epoch: int, step: int) -> None:
        meta = dict(epoch=epoch, iter=step)
        runner.save_checkpoint(self.out_dir, name, save_optimizer=self.save_optimizer, meta=meta)
        previous, self.last_ckpt = self.last_ckpt, str(Path(self.out_dir, name))
        self._save_time = time.monotonic()
        if dist.is_main_process():
            set_last_checkpoint(Path(self.last_ckpt), Path(runner.work_dir))
            self._prune(runner, step, previous)
            runner.logger.info(f"Saved {self.last_ckpt}")

    def _prune(self, runner: "SwinRunner", step: int, previous: str | None) -> None:
        """Delete unscheduled checkpoints but the last, and those beyond `max_keep_ckpts`."""
        scheduled = []
        for path, unit, count in self._names.iter_checkpoints(Path(self.out_dir)):
            saved_step = count * len(runner.train_dataloader) if unit == "epoch" else count
            if self._is_scheduled(unit, count):
                if saved_step <= step:
                    scheduled.append((saved_step, path))
            elif str(path) != self.last_ckpt and (saved_step <= step or str(path) == previous):
                path.unlink()
        if self.max_keep_ckpts > 0:
            for _, path in sorted(scheduled)[: -self.max_keep_ckpts]:
                path.unlink()

    def _stop(self, signal_number: int) -> None:
        if self.save_optimizer:
            logger.info("Stopped. The run is saved in %s: continue with --resume.", self.last_ckpt)
        else:
            logger.info("Stopped. The weights are saved in %s.", self.last_ckpt)
        raise TrainingInterrupted(signal_number)

    def _archive_later_checkpoints(self, runner: "SwinRunner") -> None:
        """On a rollback, move the checkpoints that the run would replace to a subdirectory."""
        work_dir, directory, resumed = Path(runner.work_dir), Path(self.out_dir), runner.resume_from
        if resumed is None or not self._resumes_in_output_directory(runner):
            return

        def get_progress(path: Path) -> float:
            meta = read_checkpoint(path).get("meta") or {}
            is_iter_based = isinstance(runner.train_loop, IterBasedTrainLoop)
            return meta.get("iter", 0) / (1 if is_iter_based else meta.get("epoch_length", 1))

        has_pointer = (directory / LAST_CHECKPOINT).exists()
        if has_pointer and find_checkpoint(directory, prefer="last").samefile(resumed):
            return
        progress = get_progress(resumed)
        if later := [path for path in self._list_checkpoints() if get_progress(path) > progress]:
            prefix = f"before_rollback_{runner.timestamp}_"
            archive = Path(tempfile.mkdtemp(prefix=prefix, dir=directory))
            shutil.copymode(directory, archive)
            for name in ("metrics.json", "report.html"):
                if (work_dir / name).exists():
                    shutil.copy2(work_dir / name, archive)
            for path in later:
                path.rename(archive / path.name)
            logger.info(
                "Rolling back to %s. Later checkpoints are kept in %s.", resumed.name, archive
            )
        set_last_checkpoint(resumed, work_dir)


def _require_supported_options(options: dict[str, Any]) -> None:
    known = [*inspect.signature(CheckpointHook).parameters, "minutes"]
    known.remove("kwargs")
    for name in options:
        if name not in known:
            raise ConfigError(
                f"The checkpoint hook has no option {name!r}. {format_suggestion(name, known)}"
            )
    storage = options.get("backend_args") or options.get("file_client_args") or {}
    is_local = storage.get("backend", "local") in ("local", "disk")
    if not is_local or "://" in str(options.get("out_dir")):
        raise ConfigError(
            "The checkpoint hook names remote storage, which cannot be locked or written "
            "atomically. Remove its `backend_args`, and set `out_dir` to a local or mounted path."
        )


@torch.no_grad()
def _validate_checkpoint(runner: "SwinRunner", path: Path) -> dict[str, Any]:
    """Return the validation metrics of the weights in `path`, without calling any hook."""
    model, loader, evaluator = runner.detector, runner.val_dataloader, runner.val_evaluator
    current_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(run_on_rank_zero(lambda: read_checkpoint(path)["state_dict"]))
    model.eval()
    for data_batch in loader:
        for batch in split_by_padded_shape(data_batch, model):
            evaluator.process(data_samples=model.val_step(batch), data_batch=batch)
    metrics = evaluator.evaluate(len(loader.dataset))
    model.load_state_dict(current_weights)
    return metrics
