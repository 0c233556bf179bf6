"""Load a whole detector from a swin-det, MMDetection or original Swin checkpoint."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from swin_det.checkpoint.backbone import plan_backbone_load
from swin_det.checkpoint.layouts import convert_state_dict, detect_layout
from swin_det.checkpoint.loading import (
    LoadPlan,
    StateDict,
    add_error_context,
    extract_state_dict,
    get_module_name,
    strip_prefix,
)
from swin_det.checkpoint.sources import CheckpointSource, read_checkpoint
from swin_det.errors import CheckpointError
from swin_det.model_zoo import ARCHITECTURES
from swin_det.utils.formatting import format_list

logger = logging.getLogger(__name__)

# The parameters of mmdet's heads whose first axis depends on the number of classes.
_CLASS_PARAMETER = re.compile(
    r"(?<!rpn_head)(?<!semantic_head)\."
    r"(?P<layer>fc_cls|fc_reg|conv_logits|fc_mask_iou|cls_branches|cls_embed|label_embedding"
    r"|(retina|conv|multi_level_conv|atss|gfl|rtm|tood|vfnet)_cls)"
    r"(\.\d+)?\.(weight|bias)$"
)
_FINETUNE_HINT = (
    "Use the config and the dataset that it was trained with, or fine-tune it first with "
    "`swin-det train --load-from`."
)


def load_detector(
    model: nn.Module,
    checkpoint: Mapping[str, Any] | CheckpointSource,
    *,
    finetune: bool,
    classes: Sequence[str] | None = None,
) -> None:
    """Load a checkpoint into an MMDetection detector, and log every difference between them.

    Args:
        model: The detector. It is left unchanged if the checkpoint does not match.
        checkpoint: The result of `read_checkpoint`, or its argument.
        finetune: If False, every weight must come from the checkpoint, unchanged. If True,
            neck and head layers that differ keep their initial values, and the backbone's weights
            are adapted as in `load_pretrained`.
        classes: The model's class names in label order. If the checkpoint stores its own, the rows
            of the class-specific layers are matched by name.
    """
    source = "the checkpoint"
    if not isinstance(checkpoint, Mapping):
        source, checkpoint = str(checkpoint), read_checkpoint(checkpoint)
    model_state = model.state_dict()
    checkpoint_classes = get_checkpoint_classes(checkpoint)
    with add_error_context(source):
        state_dict = _extract_detector_state(checkpoint, model_state)
        plan = _plan_detector_load(model, state_dict, finetune)
        if not finetune:
            _check_no_adaptation(plan, model, state_dict, checkpoint)
        if not strip_prefix(model_state, "roi_head.mask_head."):
            plan.skip_keys([], [k for k in plan.state_dict if k.startswith("roi_head.mask_head.")])
        if not finetune:
            _check_class_count(plan.state_dict, model_state)
        if classes and checkpoint_classes and tuple(classes) != checkpoint_classes:
            _match_classes(plan, model, checkpoint_classes, classes, finetune)
        if finetune:
            _skip_changed_layers(plan, model_state)
        plan.apply(model)
    has_untrained_layers = any(not _CLASS_PARAMETER.search(key) for key in plan.missing_keys)
    level = logging.WARNING if has_untrained_layers else logging.INFO
    logger.log(level, "Loaded the detector from %s.%s", source, plan.format_summary())


def get_checkpoint_classes(checkpoint: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the class names that mmdet 2, mmdet 3 or swin-det stored, or an empty tuple."""
    meta = checkpoint.get("meta")
    if not isinstance(meta, Mapping):
        return ()
    for mapping in (meta.get("dataset_meta"), meta):
        if isinstance(mapping, Mapping):
            names = mapping.get("classes", mapping.get("CLASSES"))
            names = names.tolist() if hasattr(names, "tolist") else names  # type: ignore[union-attr]
            if names is not None:
                return tuple(map(str, names if isinstance(names, list | tuple) else [names]))
    return ()


def count_box_head_classes(checkpoint: Mapping[str, Any]) -> int | None:
    """Return the number of foreground classes of an R-CNN box head, or None without one."""
    with add_error_context("the checkpoint"):
        state_dict = extract_state_dict(checkpoint)
    return next((v.numel() - 1 for k, v in state_dict.items() if k.endswith(".fc_cls.bias")), None)


def _extract_detector_state(checkpoint: Mapping[str, Any], model_state: StateDict) -> StateDict:
    """Return the detector's state dict without a prefix such as `module.` or `_orig_mod.`."""
    state_dict = extract_state_dict(checkpoint)
    prefixes = {k[: m.start()] for k in state_dict if (m := re.search(r"(?<![^.])backbone\.", k))}
    if prefixes and state_dict.keys().isdisjoint(model_state):
        state_dict = strip_prefix(state_dict, min(prefixes, key=len))
    head_keys = [key for key in model_state if not key.startswith("backbone.")]
    if head_keys and state_dict.keys().isdisjoint(head_keys):
        raise CheckpointError(
            "it is not an MMDetection detector of this type: it has no weights for the neck or the "
            "heads. To start from a backbone or a classifier, pass "
            "--cfg-options model.backbone.pretrained=FILE."
        )
    # mmdet 2 stored its moving averages as buffers of the model.
    return {key: value for key, value in state_dict.items() if not key.startswith("ema_")}


def _plan_detector_load(model: nn.Module, state_dict: StateDict, can_adapt: bool) -> LoadPlan:
    """Convert the layout of a Swin backbone. Other backbones and the heads are loaded as is."""
    model_backbone = strip_prefix(model.state_dict(), "backbone.")
    checkpoint_backbone = strip_prefix(state_dict, "backbone.")
    layout, prefix = detect_layout(model_backbone) or (None, "")
    if layout is None or not layout.has_unfold_order or prefix or not checkpoint_backbone:
        return LoadPlan(state_dict)
    backbone = model.get_submodule("backbone")
    converted = convert_state_dict(checkpoint_backbone)[1]
    windows = getattr(getattr(backbone, "options", None), "pretrained_window_sizes", None)
    windows = [size or _get_window_size(model) for size in windows] if windows else None
    plan = plan_backbone_load(backbone, converted, None, windows)
    head_state = {k: v for k, v in state_dict.items() if not k.startswith("backbone.")}
    return LoadPlan(
        {f"backbone.{key}": value for key, value in plan.state_dict.items()} | head_state,
        plan.adaptations,
        [f"backbone.{key}" for key in plan.missing_keys] if can_adapt else [],
        [f"backbone.{key}" for key in plan.unexpected_keys],
    )


def _check_no_adaptation(
    plan: LoadPlan, model: nn.Module, state_dict: StateDict, checkpoint: Mapping[str, Any]
) -> None:
    """Raise unless the backbone will compute what it computed in training."""
    trained_size = _infer_window_size(state_dict) or _get_stored_window_size(checkpoint)
    window_size = _get_window_size(model)
    if trained_size and window_size and trained_size != window_size:
        raise CheckpointError(
            f"it was trained with window_size={trained_size}, and the model has "
            f"window_size={window_size}. {_FINETUNE_HINT}"
        )
    if plan.adaptations:
        raise CheckpointError(f"that would change its {plan.adaptations[0]}. {_FINETUNE_HINT}")


def _get_window_size(model: Any) -> int:
    architecture = getattr(getattr(model, "backbone", None), "architecture", None)
    return getattr(architecture, "window_size", 0) or _infer_window_size(model.state_dict())


def _get_stored_window_size(checkpoint: Mapping[str, Any]) -> int:
    """Return the window size in swin-det's stored config, or 0. No V2 weight depends on it."""
    try:
        backbone = checkpoint["meta"]["config"]["model"]["backbone"]
        return backbone.get("window_size") or ARCHITECTURES[backbone["arch"]].window_size
    except (AttributeError, KeyError, TypeError):
        return 0


def _infer_window_size(state_dict: StateDict) -> int:
    """Return the window size of the `(window ** 2, window ** 2)` index buffers; 0 without any."""
    sizes = (v.numel() for k, v in state_dict.items() if k.endswith(".relative_position_index"))
    return round(max(sizes, default=0) ** 0.25)


def _check_class_count(state_dict: StateDict, model_state: StateDict) -> None:
    for key, value in state_dict.items():
        match, expected = _CLASS_PARAMETER.search(key), model_state.get(key, value)
        # If only fc_reg differs, the cause is reg_class_agnostic.
        if not match or match["layer"] == "fc_reg":
            continue
        if value.shape == expected.shape or value.shape[1:] != expected.shape[1:]:
            continue
        if match["layer"] == "fc_cls":  # The last row is the background.
            difference = f"{len(value) - 1} classes and the model has {len(expected) - 1}"
        else:
            difference = (
                f"another number of classes ({key} has {len(value)} rows, "
                f"the model's {len(expected)})"
            )
        raise CheckpointError(f"it was trained for {difference}. {_FINETUNE_HINT}")


def _match_classes(
    plan: LoadPlan,
    model: nn.Module,
    checkpoint_classes: Sequence[str],
    classes: Sequence[str],
    can_add_classes: bool,
) -> None:
    """Move each class's rows to its label in `classes`. New classes keep their initial rows."""
    new_classes = [repr(name) for name in classes if name not in checkpoint_classes]
    if new_classes and not can_add_classes:
        raise CheckpointError(
            f"it was not trained for the classes {format_list(new_classes)}. {_FINETUNE_HINT}"
        )
    label_map = {
        label: checkpoint_classes.index(name)
        for label, name in enumerate(classes)
        if name in checkpoint_classes
    }
    model_state = model.state_dict()
    heads = {
        key: _find_class_specific_head(model, key) for key in plan.state_dict.keys() & model_state
    }
    class_keys = sorted(key for key, head in heads.items() if head is not None)
    if not class_keys and not can_add_classes:
        raise CheckpointError(
            f"its classes are in the order {format_list(checkpoint_classes)}, and the rows of "
            f"{type(model).__name__} cannot be reordered. Give the dataset the same order."
        )
    for key in class_keys:
        source, target = plan.state_dict[key], model_state[key]
        rows = _copy_class_rows(key, heads[key], source, target, label_map, len(checkpoint_classes))
        if rows is not None and label_map:
            plan.state_dict[key] = rows
        elif can_add_classes:
            plan.skip_keys([key], [])
        else:
            raise CheckpointError(f"the rows of {key} do not match its classes. {_FINETUNE_HINT}")
    if label_map and class_keys:
        new_text = f" (new: {format_list(new_classes)})" if new_classes else ""
        plan.adaptations.append(f"{len(label_map)} classes matched by name{new_text}")


def _find_class_specific_head(model: nn.Module, key: str) -> Any:
    """Return the head that owns `key` if that parameter has rows for each class, else None."""
    if not (match := _CLASS_PARAMETER.search(key)):
        return None
    head = model.get_submodule(key[: match.start()])
    if match["layer"] == "fc_reg":
        is_agnostic = getattr(head, "reg_class_agnostic", True)
    else:
        is_agnostic = getattr(head, "class_agnostic", False)
    return head if hasattr(head, "num_classes") and not is_agnostic else None


def _copy_class_rows(
    key: str, head: Any, source: Tensor, target: Tensor, label_map: dict[int, int], num_names: int
) -> Tensor | None:
    """Return `target` with the rows of `source` for each `{target label: source label}`.

    The first axis is `(num_anchors, num_classes * rows_per_class + num_background_rows)`. Return
    None if `source` cannot have that layout for its `num_names` class names.
    """
    is_dense = hasattr(head, "num_base_priors")
    num_anchors = head.num_base_priors if is_dense else 1
    rows_per_class = 4 if ".fc_reg." in key else 1
    if source.shape[1:] != target.shape[1:] or len(source) % num_anchors:
        return None
    source = source.unflatten(0, (num_anchors, -1))
    result = target.cpu().clone().unflatten(0, (num_anchors, -1))
    num_background_rows = result.shape[1] - head.num_classes * rows_per_class
    # mmdet allows more outputs than names. In a dense head, that means another number of anchors.
    num_unnamed_rows = source.shape[1] - num_background_rows - num_names * rows_per_class
    if num_unnamed_rows < 0 or (is_dense and num_unnamed_rows):
        return None
    for target_label, source_label in label_map.items():
        rows = source.narrow(1, source_label * rows_per_class, rows_per_class)
        result.narrow(1, target_label * rows_per_class, rows_per_class).copy_(rows)
    if num_background_rows:
        result[:, -num_background_rows:] = source[:, -num_background_rows:]
    return result.flatten(0, 1)


def _skip_changed_layers(plan: LoadPlan, model_state: StateDict) -> None:
    """Skip each neck or head layer that only one side has, or whose shape differs."""
    model_keys = [key for key in model_state if not key.startswith("backbone.")]
    changed_layers = {
        get_module_name(key)
        for key in model_keys
        if key not in plan.state_dict or plan.state_dict[key].shape != model_state[key].shape
    }
    plan.skip_keys(
        [key for key in model_keys if get_module_name(key) in changed_layers],
        [k for k in plan.state_dict if k not in model_state and not k.startswith("backbone.")],
    )
