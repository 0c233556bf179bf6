"""Load pretrained Swin weights into a backbone or a classifier, resizing them where needed."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from swin_det.checkpoint.layouts import convert_state_dict, get_stage_index
from swin_det.checkpoint.loading import (
    LoadPlan,
    StateDict,
    add_error_context,
    extract_state_dict,
    strip_prefix,
)
from swin_det.checkpoint.pretrained_window import resolve_pretrained_windows
from swin_det.checkpoint.serialization import read_checkpoint_file
from swin_det.checkpoint.sources import CheckpointSource, find_weights
from swin_det.errors import CheckpointError
from swin_det.model_zoo import Architecture, get_imagenet_weights

logger = logging.getLogger(__name__)

_OPTIONAL_MODULE = re.compile(r"norm\d+|head|absolute_pos_embed")


def load_pretrained(
    model: nn.Module,
    architecture: Architecture,
    source: CheckpointSource,
    pretrained_window_sizes: Sequence[int] | None = None,
) -> None:
    """Load Swin weights in any known layout into `model`, and log what was adapted.

    Args:
        model: A backbone or a classifier. It is left unchanged if the weights do not match.
        architecture: The architecture of `model`.
        source: A file, a directory, a URL, a Hugging Face repository or "imagenet".
        pretrained_window_sizes: For V2 weights that do not store them. 0 means the model's window.
    """
    if source == "imagenet":
        source = get_imagenet_weights(architecture)
    window_size = architecture.window_size
    if pretrained_window_sizes is not None:
        pretrained_window_sizes = [size or window_size for size in pretrained_window_sizes]
    path = find_weights(source)
    checkpoint = read_checkpoint_file(path)
    with add_error_context(source):
        layout, state_dict = convert_state_dict(extract_state_dict(checkpoint))
        plan = plan_backbone_load(model, state_dict, path, pretrained_window_sizes)
        plan.apply(model)
    first_window = plan.state_dict.get("stages.0.blocks.0.attn.w_msa.pretrained_window")
    if first_window is not None and first_window != window_size:
        plan.adaptations.append(f"position bias from window {int(first_window)} to {window_size}")
    # Python shows only warnings by default. Missing output norms are normal for a classifier.
    has_untrained_layers = any(not key.startswith("norm") for key in plan.missing_keys)
    logger.log(
        logging.WARNING if has_untrained_layers else logging.INFO,
        "Loaded %s from %s (%s layout).%s",
        _infer_architecture(state_dict).describe(),
        source,
        layout.name,
        plan.format_summary(),
    )


def plan_backbone_load(
    model: nn.Module,
    state_dict: StateDict,
    path: Path | None,
    pretrained_window_sizes: Sequence[int] | None,
) -> LoadPlan:
    """Return the plan that loads `state_dict`, which is in mmdet's layout, into `model`.

    Tensors that cannot be adapted stay in the plan, so that `LoadPlan.apply` reports them.
    `path` and `pretrained_window_sizes` are passed to `resolve_pretrained_windows`.
    """
    model_state = model.state_dict()
    source, target = _infer_architecture(state_dict), _infer_architecture(model_state)
    if not source.shares_stages_with(target):
        raise CheckpointError(
            f"this file is {source.describe()}; the model is {target.describe()}. "
            "Change the backbone's arch to match, or choose another file."
        )
    if "absolute_pos_embed" in state_dict and "absolute_pos_embed" not in model_state:
        raise CheckpointError(
            "it was trained with an absolute position embedding. Set use_abs_pos_embed=True."
        )
    num_stages = min(len(source.depths), len(target.depths))
    if source.version == 2:
        windows = resolve_pretrained_windows(state_dict, num_stages, path, pretrained_window_sizes)
    plan = LoadPlan({k: v for k, v in state_dict.items() if not k.endswith("coords_table")})
    for key, model_value in model_state.items():
        stage = get_stage_index(key) or 0
        if key.endswith(".relative_position_index"):
            plan.state_dict[key] = model_value
        elif key.endswith(".pretrained_window") and stage < num_stages:
            plan.state_dict[key] = torch.tensor(windows[stage])
        elif key == "absolute_pos_embed" and key in state_dict:
            _resize_position_embedding(plan, model_value, getattr(model, "absolute_grid", None))
        elif key.endswith(".relative_position_bias_table") and key in state_dict:
            _resize_bias_table(plan, key, model_value)
        elif key == "patch_embed.projection.weight" and key in state_dict:
            _adapt_input_channels(plan, key, model_value)

    missing_keys = _find_optional_keys(model_state, state_dict)
    head_weights = [s["head.weight"] for s in (state_dict, model_state) if "head.weight" in s]
    if len({weight.shape[:1] for weight in head_weights}) > 1:
        missing_keys += [key for key in model_state if key.startswith("head.")]
    plan.skip_keys(missing_keys, _find_optional_keys(plan.state_dict, model_state))
    return plan


def _infer_architecture(state_dict: StateDict) -> Architecture:
    """Return the architecture of a state dict in mmdet's layout, without its window size."""
    depths: dict[int, int] = {}
    num_heads: dict[int, int] = {}
    version, embed_dims = 1, 0
    for key, value in state_dict.items():
        if not (match := re.match(r"stages\.(\d+)\.blocks\.(\d+)\.", key)):
            continue
        stage, block = int(match[1]), int(match[2])
        depths[stage] = max(depths.get(stage, 0), block + 1)
        if key.endswith(".logit_scale"):
            version, num_heads[stage] = 2, value.numel()
        elif key.endswith(".relative_position_bias_table") and value.ndim == 2:
            num_heads[stage] = value.shape[1]
        elif stage == 0 and key.endswith(".norm1.weight"):
            embed_dims = value.numel()
    stages = sorted(depths)
    return Architecture(
        name="",
        version=version,
        embed_dims=embed_dims,
        depths=tuple(depths[stage] for stage in stages),
        num_heads=tuple(num_heads.get(stage, 0) for stage in stages),
        window_size=0,
    )


def _find_optional_keys(state_dict: StateDict, other: StateDict) -> list[str]:
    """Return the keys of `state_dict` in optional modules that `other` lacks entirely."""
    last_stage = max(get_stage_index(key) or 0 for key in other)
    other_modules = {key.partition(".")[0] for key in other}
    # Patch merging after the last stage means that `other` is truncated, not shallower.
    is_complete = not strip_prefix(other, f"stages.{last_stage}.downsample.")

    def is_optional(key: str) -> bool:
        module, stage = key.partition(".")[0], get_stage_index(key)
        if stage is None:
            return module not in other_modules and bool(_OPTIONAL_MODULE.fullmatch(module))
        is_past_end = stage > last_stage or (stage == last_stage and ".downsample." in key)
        return is_complete and is_past_end

    return [key for key in state_dict if is_optional(key)]


def _resize_bias_table(plan: LoadPlan, key: str, target: Tensor) -> None:
    """Resize a `((2 * window - 1) ** 2, num_heads)` table to the window of `target`."""
    table = plan.state_dict[key]
    if table.ndim != 2 or len(table) == len(target):
        return
    old_window, new_window = ((math.isqrt(len(rows)) + 1) // 2 for rows in (table, target))
    if len(table) == (2 * old_window - 1) ** 2:
        from timm.layers import resize_rel_pos_bias_table_simple

        size = (new_window, new_window)
        plan.state_dict[key] = resize_rel_pos_bias_table_simple(table.float(), size, target.shape)
        plan.adaptations.append(f"bias tables from window {old_window} to {new_window}")


def _resize_position_embedding(
    plan: LoadPlan, target: Tensor, grid_size: tuple[int, int] | None
) -> None:
    """Resize the `(1, H * W, C)` absolute position embedding to `grid_size` (default: square)."""
    embedding, old_size = plan.state_dict["absolute_pos_embed"], None
    if embedding.ndim == 4:  # The original detectors store (1, C, H, W).
        old_size = (embedding.shape[2], embedding.shape[3])
        embedding = embedding.flatten(2).transpose(1, 2)
    elif embedding.ndim == 3 and embedding.shape != target.shape:
        old_size = _get_square_size(embedding.shape[1])
    new_size = grid_size or _get_square_size(target.shape[1])
    if old_size and new_size and old_size != new_size:
        from timm.layers import resample_abs_pos_embed

        embedding = resample_abs_pos_embed(
            embedding.float(), list(new_size), list(old_size), num_prefix_tokens=0, antialias=False
        )
        plan.adaptations.append(f"absolute position embedding from {old_size} to {new_size}")
    plan.state_dict["absolute_pos_embed"] = embedding


def _adapt_input_channels(plan: LoadPlan, key: str, target: Tensor) -> None:
    weight, in_channels = plan.state_dict[key], target.shape[1]
    if weight.ndim == 4 and weight.shape[1] == 3 != in_channels:
        from timm.models import adapt_input_conv

        plan.state_dict[key] = adapt_input_conv(in_channels, weight.float())
        plan.adaptations.append(f"input channels from 3 to {in_channels}")


def _get_square_size(num_positions: int) -> tuple[int, int] | None:
    side = math.isqrt(num_positions)
    return (side, side) if side * side == num_positions > 0 else None
