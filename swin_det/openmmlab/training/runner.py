"""mmengine's Runner with safe checkpoints, exact resuming and distribution on any device."""

import copy
import functools
import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import BaseLoop, Runner
from torch.utils.checkpoint import checkpoint as checkpoint_activations
from torch.utils.data import DataLoader

from swin_det.checkpoint import load_detector
from swin_det.openmmlab.autocast import keep_geometry_in_float32
from swin_det.openmmlab.compat.extension import require_supplied_ops
from swin_det.openmmlab.config.dump import TextSafeConfig, dump_config
from swin_det.openmmlab.config.options import EvalOptions, HardwareInfo, RunOptions, TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.tree import as_list, get_by_path, get_type_name, iter_config_dicts
from swin_det.openmmlab.models.graph_steps import GraphSteps, install_graph_steps
from swin_det.openmmlab.restore import restore_detector
from swin_det.openmmlab.training import distributed, loops, state
from swin_det.openmmlab.training.failures import TrainingError, translate_errors
from swin_det.openmmlab.training.hooks import DeferredLossHook, InitialValidationHook
from swin_det.openmmlab.training.optimizer import MergedParamGroups, merge_param_groups
from swin_det.openmmlab.training.plan import RunPlan, plan_from_config, plan_testing, plan_training
from swin_det.openmmlab.training.signals import SignalMaskingWorkerInit
from swin_det.openmmlab.training.work_dir import create_work_dir, lock_work_dir
from swin_det.utils.logging import buffer_log_records, get_console_handler

logger = logging.getLogger(__name__)

_LOOP_TYPES = {
    "EpochBasedTrainLoop": loops.ResumableEpochLoop,
    "IterBasedTrainLoop": loops.ResumableIterLoop,
    "ValLoop": loops.ShapeGroupedValLoop,
    "TestLoop": loops.ShapeGroupedTestLoop,
}


class SwinRunner(Runner):
    """The owner of a run's process group, work-dir lock and resuming.

    A config's `runner_type` selects it under mmdet's scripts, which call `from_cfg`.
    `swin_det.train` and `swin_det.test` use `open_training` and `open_testing`.

    Args:
        plan: The resolved config, paths and checkpoint.
        model: A restored detector to use in place of the config's `model`.
        log_buffer: The records to copy to the log file.
        holds_lock: Whether the work dir is locked already. Otherwise `train` locks it.
    """

    cfg: TextSafeConfig
    _has_loaded: bool
    _used_timestamps: ClassVar[set[str]] = set()

    def __init__(
        self,
        plan: RunPlan,
        model: torch.nn.Module | None = None,
        log_buffer: MemoryHandler | None = None,
        holds_lock: bool = False,
    ) -> None:
        self.plan = plan
        self.resume_from: Path | None = None
        self.merged_param_groups: MergedParamGroups | None = None
        self.graph_steps: GraphSteps | None = None
        self.exit_stack = ExitStack()  # Closed when `train` ends.
        self._loss_hook = DeferredLossHook()
        self._log_buffer, self._holds_lock, self._is_training = log_buffer, holds_lock, False
        config = dict(plan.config, work_dir=str(plan.work_dir))
        cfg = TextSafeConfig(config, cfg_text="", filename=plan.config_path)
        parameters = inspect.signature(Runner).parameters
        arguments = {key: value for key, value in copy.deepcopy(cfg).items() if key in parameters}
        if model is not None:
            arguments["model"] = model
        super().__init__(**arguments, cfg=cfg)

    @classmethod
    def from_cfg(cls, cfg: Config) -> "SwinRunner":
        """Build a runner. Its process group stays open for the rest of the program."""
        source = LoadedConfig.from_config(cfg)
        options = RunOptions(launcher=source.values.get("launcher", "none"))
        _, hardware = ExitStack().enter_context(_open_process_group(source, options))
        return cls(plan_from_config(source, hardware))

    @classmethod
    @contextmanager
    def open_training(cls, source: LoadedConfig, options: TrainOptions) -> Iterator["SwinRunner"]:
        """Yield a runner for `train`, with the process group open and the work dir locked."""
        with buffer_log_records() as log_buffer, _open_process_group(source, options) as launch:
            launcher, hardware = launch
            with translate_errors():
                plan = plan_training(source, options, hardware)
            plan.config["launcher"] = launcher
            with (
                lock_work_dir(plan.work_dir, plan.checkpoint_path),
                translate_errors(plan.work_dir),
            ):
                yield cls(plan, log_buffer=log_buffer, holds_lock=True)

    @classmethod
    @contextmanager
    def open_testing(
        cls, source: LoadedConfig, checkpoint: str | Path, options: EvalOptions
    ) -> Iterator["SwinRunner"]:
        """Yield a runner for `test`, with the detector restored and the process group open."""
        with buffer_log_records() as log_buffer, _open_process_group(source, options) as launch:
            launcher, hardware = launch
            with translate_errors():
                plan = plan_testing(source, checkpoint, options, hardware)
                plan.config["launcher"] = launcher
                assert plan.checkpoint is not None
                model = restore_detector(plan.checkpoint, plan.config, is_resolved=True).model
                plan.checkpoint = None
                create_work_dir(plan.work_dir)
                yield cls(plan, model, log_buffer)

    @property
    def detector(self) -> Any:
        """The model without its distributed wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    def train(self) -> torch.nn.Module:
        self._is_training, self.resume_from = True, self.plan.checkpoint_path
        self._resume = self.resume_from is not None
        self.register_hook(InitialValidationHook())
        with self.exit_stack:
            if not self._holds_lock:
                self.exit_stack.enter_context(lock_work_dir(self.plan.work_dir, self.resume_from))
            try:
                model = super().train()
            except TrainingError:
                raise
            except Exception:
                # A non-finite loss that has not been read yet may be the cause.
                with suppress(RuntimeError):
                    self._loss_hook.flush(self)
                raise
        is_cuda = self.plan.hardware.device == "cuda"
        if is_cuda and self.graph_steps is not None and self.graph_steps.cache.captures:
            cache = self.graph_steps.cache
            self.logger.info(f"{len(cache)} CUDA graphs were replayed {cache.replay_count} times.")
        return model

    def test(self) -> dict[str, Any]:
        self._log_attention_path()
        return super().test()

    def _init_model_weights(self) -> None:
        if self.resume_from:
            return
        backbone: Any = getattr(self.detector, "backbone", None)
        if self._load_from and backbone is not None:
            # The checkpoint has the backbone's weights, so the pretrained ones are not fetched.
            backbone.is_init = True
        super()._init_model_weights()

    def _log_attention_path(self) -> None:
        """Log what the backbone logs in `init_weights`, which a restored one skips."""
        backbone: Any = getattr(self.detector, "backbone", None)
        if hasattr(backbone, "log_attention_path"):
            backbone.log_attention_path()

    def load_or_resume(self) -> None:
        if self.resume_from and self.plan.checkpoint:
            state.restore_state(self, self.plan.checkpoint, self.resume_from)
            self.plan.checkpoint = None
            logger.info("Resuming from %s, after step %d.", self.resume_from, self.iter)
            self._log_attention_path()
        elif self._load_from and not self._has_loaded:
            self.load_checkpoint(self._load_from)
        self._has_loaded = True
        if self._is_training:
            _disable_reentrant_checkpointing(
                self.detector, self.cfg.get("activation_checkpointing")
            )
            # Only now is it certain that this run belongs in the work dir.
            if is_main_process():
                dump_config(self.cfg, self.plan.work_dir)

    def dump_config(self) -> None:
        """Do nothing: building a runner must not replace another run's config."""

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load weights safely from any layout. Only training may change classes or heads."""
        classes = None
        if self._is_training:
            classes = getattr(self.train_dataloader.dataset, "metainfo", {}).get("classes")
        load_detector(self.detector, filename, finetune=self._is_training, classes=classes)
        checkpoint = dict(meta={}, state_dict=self.detector.state_dict())
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        self._has_loaded = True
        return checkpoint

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        """Write a checkpoint atomically. With `save_optimizer`, every rank must call this."""
        self._loss_hook.flush(self)
        position = dict(epoch=self.epoch + by_epoch, iter=self.iter + (not by_epoch))
        state.save_state(self, Path(out_dir, filename), position | (meta or {}), save_optimizer)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        super().setup_env(env_cfg)
        # The timestamp names mmengine's process-wide logger, message hub and visualizer.
        if self.timestamp in self._used_timestamps:
            self._timestamp = f"{self.timestamp}_{len(self._used_timestamps)}"
        self._used_timestamps.add(self.timestamp)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Under swin-det's own functions, print only the warnings and errors of this logger."""
        run_logger = super().build_logger(*args, **kwargs)
        if self._log_buffer and (console_handler := get_console_handler()):
            files = [h for h in run_logger.handlers if isinstance(h, logging.FileHandler)]
            run_logger.handlers = [*files, console_handler]
            self._log_buffer.setTarget(files[0] if files else logging.NullHandler())
            self._log_buffer.flush()
        return run_logger

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        hooks = dict(hooks or {})
        self.register_hook(self._loss_hook)
        if get_type_name(hooks.get("runtime_info") or {}) in ("", "RuntimeInfoHook"):
            hooks["runtime_info"] = None
        super().register_default_hooks(hooks)

    def wrap_model(self, model_wrapper_cfg: Any, model: torch.nn.Module) -> torch.nn.Module:
        if is_model_wrapper(model):
            return super().wrap_model(model_wrapper_cfg, model)
        require_supplied_ops(model)
        keep_geometry_in_float32(model)
        model = model.to(self.plan.hardware.device)
        is_cuda = self.plan.hardware.device == "cuda"
        if not (self.distributed and is_cuda):
            model = revert_sync_batchnorm(model)
        elif self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, self.cfg.sync_bn)
        if self.distributed:
            model = self._wrap_distributed(model_wrapper_cfg, model)
        cuda_graphs = self.cfg.get("cuda_graphs", False)
        if (is_cuda or cuda_graphs) and not (model_wrapper_cfg or self.cfg.get("compile")):
            self.graph_steps = install_graph_steps(model, cuda_graphs)
            if self.graph_steps is not None and not is_cuda:
                logger.info(
                    "CUDA graphs need a GPU: the GPU's padded step runs eagerly, "
                    "and draws other random samples."
                )
        elif cuda_graphs:
            logger.info("CUDA graphs are off: the config sets model_wrapper_cfg or compile.")
        return model

    def _wrap_distributed(self, model_wrapper_cfg: Any, model: torch.nn.Module) -> torch.nn.Module:
        is_cuda = self.plan.hardware.device == "cuda"
        defaults = dict(
            type=distributed.SwinDataParallel,
            module=model,
            device_ids=[torch.cuda.current_device()] if is_cuda else None,
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )
        return MODEL_WRAPPERS.build(dict(model_wrapper_cfg or {}), default_args=defaults)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        wrapper = super().build_optim_wrapper(optim_wrapper)
        if wrapper is not optim_wrapper:
            schedulers = list(iter_config_dicts(self.plan.config.get("param_scheduler")))
            self.merged_param_groups = merge_param_groups(wrapper, schedulers)
        return wrapper

    def build_train_loop(self, loop: Any) -> BaseLoop:
        if isinstance(loop, dict) and "by_epoch" in loop and "type" not in loop:
            loop = dict(loop)
            loop["type"] = "EpochBasedTrainLoop" if loop.pop("by_epoch") else "IterBasedTrainLoop"
        return super().build_train_loop(_replace_loop_type(loop, "EpochBasedTrainLoop"))

    def build_val_loop(self, loop: Any) -> BaseLoop:
        return super().build_val_loop(_replace_loop_type(loop, "ValLoop"))

    def build_test_loop(self, loop: Any) -> BaseLoop:
        return super().build_test_loop(_replace_loop_type(loop, "TestLoop"))

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        loader.worker_init_fn = SignalMaskingWorkerInit(loader.worker_init_fn)
        return loader

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        evaluator = super().build_evaluator(evaluator)
        for metric in evaluator.metrics:
            # "gpu" gathers through the process group, gloo's too, and needs no shared directory.
            if getattr(metric, "collect_dir", None) is None:
                metric.collect_device = "gpu"
        return evaluator


@contextmanager
def _open_process_group(
    source: LoadedConfig, options: RunOptions
) -> Iterator[tuple[str, HardwareInfo]]:
    """Select the device and join the other ranks. Yield the launcher and the hardware."""
    launcher = options.launcher or distributed.detect_launcher()
    device = distributed.select_device(options.device)
    config = source.with_options(options.cfg_options).values
    with distributed.init_distributed(
        launcher, device, get_by_path(config, "env_cfg.dist_cfg") or {}
    ):
        yield launcher, distributed.detect_hardware(device)


def _replace_loop_type(loop: Any, default_type: str) -> Any:
    if not isinstance(loop, dict):
        return loop
    loop_type = _LOOP_TYPES.get(get_type_name(loop) or default_type)
    return dict(loop, type=loop_type) if loop_type else loop


def _disable_reentrant_checkpointing(model: torch.nn.Module, module_names: Any) -> None:
    """Rewrap the modules that mmengine's `activation_checkpointing` has wrapped.

    Reentrant checkpointing fails under DDP, and gives no gradients to a module whose input needs
    none, such as the backbone.
    """
    for name in as_list(module_names):
        module = attrgetter(name)(model)
        forward = module.forward.__wrapped__
        module.forward = functools.partial(checkpoint_activations, forward, use_reentrant=False)
