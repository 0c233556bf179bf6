"""Converting a run's state to a checkpoint of tensors and plain data, and back."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mmengine
import torch
from mmengine.dist import all_reduce, is_main_process
from mmengine.runner import EpochBasedTrainLoop
from mmengine.runner.checkpoint import weights_to_cpu

from swin_det.checkpoint import FORMAT_VERSION
from swin_det.errors import CheckpointError
from swin_det.openmmlab.config.dump import redact_paths, to_builtin
from swin_det.openmmlab.config.tree import get_by_path, iter_config_items
from swin_det.openmmlab.training.failures import TrainingError
from swin_det.utils.files import write_atomically
from swin_det.utils.formatting import format_list

if TYPE_CHECKING:
    from swin_det.openmmlab.training.runner import SwinRunner

logger = logging.getLogger(__name__)

Checkpoint = dict[str, Any]

# Each launch sets these again.
_UNSAVED_INFO = ("cfg", "dataset_meta", "experiment_name", "loop_stage", "max_epochs", "max_iters")
_SCHEDULE_PATHS = ("param_scheduler", "optim_wrapper.optimizer", "optim_wrapper.paramwise_cfg")
_ACCUMULATION_PATH = "optim_wrapper.accumulative_counts"
# These change what the weights mean without always changing their shapes.
_GEOMETRY_KEYS = ("window_size", "anchor_generator", "bbox_coder", "featmap_strides")
_NEW_RUN_HINT = "To start a new run from its weights, use --load-from and another --work-dir."


def save_state(runner: "SwinRunner", path: Path, meta: dict[str, Any], resumable: bool) -> None:
    """Write a checkpoint atomically on rank 0. If `resumable`, every rank must call this."""
    is_accumulating = meta["iter"] % (get_by_path(runner.plan.config, _ACCUMULATION_PATH) or 1)
    gradients = _get_pending_gradients(runner.detector) if resumable and is_accumulating else {}
    if not is_main_process():
        return
    config = runner.cfg.to_stored_dict()
    info = {k: v for k, v in runner.message_hub.runtime_info.items() if k not in _UNSAVED_INFO}
    checkpoint: Checkpoint = dict(
        meta=dict(
            meta,
            format_version=FORMAT_VERSION,
            epoch_length=len(runner.train_dataloader),
            seed=int(runner.seed),
            dataset_meta=to_builtin(getattr(runner.train_dataloader.dataset, "metainfo", {})),
            # Weights-only files get published, and only resuming needs the paths.
            config=config if resumable else redact_paths(config),
            experiment_name=runner.experiment_name,
            time=time.strftime("%Y%m%d_%H%M%S"),
            mmengine_version=mmengine.__version__,
        ),
        state_dict=weights_to_cpu(runner.detector.state_dict()),
        message_hub=dict(log_scalars={}, runtime_info=to_builtin(info), resumed_keys={}),
    )
    for name, _ in runner.detector.named_parameters():
        if name in checkpoint["state_dict"] and not checkpoint["state_dict"][name].isfinite().all():
            raise TrainingError(
                f"The weights ({name}) are not finite after step {meta['iter']}, "
                "so they are not saved. Lower the learning rate, or pass --no-amp."
            )
    if resumable:
        checkpoint.update(to_builtin(_get_optimizer_state(runner)), gradients=gradients)
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    # Given a path, torch.save reports a full disk without its errno.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(checkpoint, file)


def _get_optimizer_state(runner: "SwinRunner") -> Checkpoint:
    optimizer = runner.optim_wrapper.state_dict()
    schedulers = [scheduler.state_dict() for scheduler in _get_schedulers(runner)]
    if groups := runner.merged_param_groups:
        optimizer = groups.split_state(optimizer)
        schedulers = list(map(groups.split_scheduler_state, schedulers))
    return dict(optimizer=optimizer, param_schedulers=schedulers)


def _get_pending_gradients(detector: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the gradients accumulated since the last update, averaged over the ranks."""
    parameters = {name: p for name, p in detector.named_parameters() if p.requires_grad}
    has_grad = torch.tensor([p.grad is not None for p in parameters.values()], dtype=torch.int32)
    all_reduce(has_grad, "max")
    gradients = {}
    for (name, parameter), is_present in zip(parameters.items(), has_grad.tolist(), strict=True):
        if is_present:
            local = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = local.clone(memory_format=torch.contiguous_format)
            all_reduce(gradient, "mean")
            gradients[name] = gradient.cpu()
    return gradients


def _get_schedulers(runner: "SwinRunner") -> list[Any]:
    schedulers = runner.param_schedulers or []
    if isinstance(schedulers, dict):
        return [scheduler for group in schedulers.values() for scheduler in group]
    return schedulers


def require_resumable(checkpoint: Checkpoint, path: Path) -> None:
    """Raise unless `checkpoint` holds a whole training state in this release's format."""
    if get_by_path(checkpoint, "meta.format_version") != FORMAT_VERSION:
        raise CheckpointError(
            f"Cannot resume {path}: this version of swin-det did not write it. {_NEW_RUN_HINT}"
        )
    if "optimizer" not in checkpoint:
        raise CheckpointError(f"Cannot resume {path}: it holds weights only. {_NEW_RUN_HINT}")


def restore_state(runner: "SwinRunner", checkpoint: Checkpoint, path: Path) -> None:
    """Restore the weights, position, optimizer, schedulers and gradients of `checkpoint`."""
    require_resumable(checkpoint, path)
    _require_same_run(runner, checkpoint, path)
    meta, loop, epoch_length = checkpoint["meta"], runner.train_loop, len(runner.train_dataloader)
    loop._epoch, loop._iter = meta["epoch"], meta["iter"]
    if isinstance(loop, EpochBasedTrainLoop):
        # With another epoch length, the run continues at the same fraction of the epoch.
        loop._iter = meta["iter"] * epoch_length // meta["epoch_length"]
    if loop.iter > loop.max_iters:
        raise CheckpointError(
            f"Cannot resume {path}: it is at step {loop.iter}, and the schedule ends at step "
            f"{loop.max_iters}. Raise --epochs, or resume an earlier checkpoint."
        )
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    runner.detector.load_state_dict(checkpoint["state_dict"])
    runner.message_hub.update_info_dict(checkpoint["message_hub"]["runtime_info"])
    config = runner.cfg.to_stored_dict()
    is_same_schedule = epoch_length == meta["epoch_length"] and all(
        get_by_path(config, key) == get_by_path(meta["config"], key) for key in _SCHEDULE_PATHS
    )
    if not is_same_schedule:
        logger.warning(
            "The schedule differs from the checkpoint's (%s): "
            "continuing on the new one, from the same fraction of the epoch.",
            "its length or learning rate changed"
            if epoch_length == meta["epoch_length"]
            else f"{epoch_length} steps an epoch, was {meta['epoch_length']}",
        )
    # With `save_param_scheduler=False`, the schedule is stepped to the present.
    _restore_optimizer(runner, checkpoint, is_same_schedule and "param_schedulers" in checkpoint)
    _restore_gradients(runner, checkpoint)


def _restore_optimizer(
    runner: "SwinRunner", checkpoint: Checkpoint, is_same_schedule: bool
) -> None:
    """Load the moments. On a new schedule, keep its settings and step it to the present."""
    wrapper, groups = runner.optim_wrapper, runner.merged_param_groups
    state = dict(checkpoint["optimizer"])
    if not (state.get("loss_scaler") and hasattr(wrapper, "loss_scaler")):
        state.pop("loss_scaler", None)
    if not is_same_schedule:
        current = _get_optimizer_state(runner)["optimizer"]
        state.update(
            {k: current[k] for k in ("param_groups", "base_param_settings") if k in current}
        )
    wrapper.load_state_dict(groups.merge_state(state) if groups else state)
    for index, scheduler in enumerate(_get_schedulers(runner)):
        if is_same_schedule:
            saved = checkpoint["param_schedulers"][index]
            scheduler.load_state_dict(groups.merge_scheduler_state(saved) if groups else saved)
        elif not getattr(scheduler, "need_val_args", False):
            for _ in range(runner.epoch if scheduler.by_epoch else runner.iter):
                scheduler.step()


def _restore_gradients(runner: "SwinRunner", checkpoint: Checkpoint) -> None:
    """Restore accumulated gradients, converted to this run's loss scale and accumulation count."""
    meta = checkpoint["meta"]
    saved_count = get_by_path(meta["config"], _ACCUMULATION_PATH) or 1
    count = get_by_path(runner.plan.config, _ACCUMULATION_PATH) or 1
    # The fraction of an update that the gradients hold, and that they must stand for now.
    saved_fraction = meta["iter"] % saved_count / saved_count
    fraction = runner.iter % count / count
    if not (saved_fraction and fraction):
        return
    scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
    scale = scaler.get_scale() if scaler else 1.0
    saved_scale = get_by_path(checkpoint, "optimizer.loss_scaler.scale") or 1.0
    gradients = checkpoint["gradients"]
    has_overflow = not all(gradient.isfinite().all() for gradient in gradients.values())
    if has_overflow and not (scaler and scaler.is_enabled()):
        return  # The loss scaler would have skipped them.
    factor = (scale / saved_scale) * (fraction / saved_fraction)
    for name, gradient in gradients.items():
        parameter = runner.detector.get_parameter(name)
        parameter.grad = torch.empty_like(parameter).copy_(gradient * factor)


def _require_same_run(runner: "SwinRunner", checkpoint: Checkpoint, path: Path) -> None:
    saved_classes = list(get_by_path(checkpoint, "meta.dataset_meta.classes") or [])
    classes = list(getattr(runner.train_dataloader.dataset, "metainfo", {}).get("classes") or [])
    if saved_classes != classes:
        raise CheckpointError(
            f"Cannot resume {path}: it was trained on the classes {_format_names(saved_classes)}, "
            f"and the data has {_format_names(classes)}. {_NEW_RUN_HINT}"
        )
    saved_config, config = checkpoint["meta"]["config"], runner.cfg.to_stored_dict()
    signature = _get_model_signature(runner.detector.state_dict(), config)
    saved_signature = _get_model_signature(checkpoint["state_dict"], saved_config)
    names = {**signature, **saved_signature}
    if differences := [name for name in names if signature.get(name) != saved_signature.get(name)]:
        raise CheckpointError(
            f"Cannot resume {path}: it holds another model, which differs in "
            f"{_format_names(differences)}. Use the config and options that it was trained with. "
            f"{_NEW_RUN_HINT}"
        )
    key = "optim_wrapper.optimizer.type"
    if (saved_type := get_by_path(saved_config, key)) != get_by_path(config, key):
        raise CheckpointError(
            f"Cannot resume {path}: it was trained with {saved_type}. {_NEW_RUN_HINT}"
        )
    saved_groups = checkpoint["optimizer"].get("param_groups")
    if saved_groups and _count_parameters(saved_groups) != _count_parameters(
        runner.optim_wrapper.optimizer.param_groups
    ):
        raise CheckpointError(
            f"Cannot resume {path}: it had other frozen parameters. {_NEW_RUN_HINT}"
        )


def _count_parameters(groups: list[dict[str, Any]]) -> int:
    return sum(len(group["params"]) for group in groups)


def _get_model_signature(
    weights: dict[str, torch.Tensor], config: dict[str, Any]
) -> dict[str, Any]:
    """Return the weights' shapes, and the numbers in the config that give them their meaning."""
    settings = {
        path: value
        for path, value in iter_config_items(config["model"], "model")
        if isinstance(value, int | float) and not set(_GEOMETRY_KEYS).isdisjoint(path.split("."))
    }
    return {name: tensor.shape for name, tensor in weights.items()} | settings


def _format_names(names: list[str]) -> str:
    return format_list(list(map(repr, names)))
