"""Determine the window sizes that a V2 position MLP was trained with, which no shape reveals."""

import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from swin_det.checkpoint.loading import StateDict
from swin_det.checkpoint.sources import HUB_CONFIG_FILE, HUB_WEIGHT_FILES
from swin_det.errors import CheckpointError

logger = logging.getLogger(__name__)


def resolve_pretrained_windows(
    state_dict: StateDict, num_stages: int, path: Path | None, override: Sequence[int] | None
) -> tuple[int, ...]:
    """Return the pretrained window size of each of the first `num_stages` stages.

    Args:
        state_dict: A V2 model in mmdet's layout. Sizes stored in its buffers have priority.
        num_stages: The length of the result.
        path: The file that `state_dict` came from. A config.json next to it is the last fallback.
        override: The user's `pretrained_window_sizes`, which must agree with the buffers.
    """
    override = tuple(override[:num_stages]) if override is not None else None
    if stored := _read_from_buffers(state_dict, num_stages):
        if override and override != stored:
            raise CheckpointError(
                f"it was trained with windows {stored}, but pretrained_window_sizes is {override}. "
                "Remove that option to use the checkpoint's values."
            )
        return stored
    from_hub = _read_from_hub_config(path, num_stages) if path else None
    if override and from_hub and override != from_hub:
        logger.warning(
            "Using pretrained_window_sizes=%s; config.json implies %s.", override, from_hub
        )
    if window_sizes := override or from_hub:
        return window_sizes
    raise CheckpointError(
        "it is a Swin V2 that does not store the windows it was trained with, and a wrong value "
        "gives wrong features. Set the backbone's pretrained_window_sizes: (8, 8, 8, 8) for "
        "window 8 at 256 px, (16, 16, 16, 8) for window 16 at 256 px, (12, 12, 12, 6) for window "
        "12 at 192 px and the files fine-tuned from it."
    )


def _read_from_buffers(state_dict: StateDict, num_stages: int) -> tuple[int, ...] | None:
    sizes = []
    for stage in range(num_stages):
        prefix = f"stages.{stage}.blocks.0.attn.w_msa."
        if (size := state_dict.get(f"{prefix}pretrained_window")) is not None and size.numel() == 1:
            sizes.append(int(size))
        elif (table := state_dict.get(f"{prefix}relative_coords_table")) is not None:
            sizes.append(_invert_coords_table(table))
    return tuple(sizes) if len(sizes) == num_stages and min(sizes) > 0 else None


def _invert_coords_table(table: Tensor) -> int:
    """Solve c = log2(1 + 8 * offset / (w - 1)) / 3 for w at the largest offset; 0 if invalid."""
    if table.ndim != 4 or table.numel() == 0:
        return 0
    scaled_offset = float(8 ** table[..., 0].double().max() - 1)
    if not (math.isfinite(scaled_offset) and scaled_offset > 0):
        return 0
    return round(8 * (table.shape[1] // 2) / scaled_offset) + 1


def _read_from_hub_config(path: Path, num_stages: int) -> tuple[int, ...] | None:
    """Read the config.json that timm or transformers wrote next to the weights."""
    if path.name not in HUB_WEIGHT_FILES:
        return None
    try:
        config = json.loads(path.with_name(HUB_CONFIG_FILE).read_bytes())
        if "architecture" in config:
            config = _convert_timm_config(config)
        window_size = _get_side_length(config["window_size"])
        grid_size = _get_side_length(config["image_size"]) // config.get("patch_size", 4)
        sizes = config.get("pretrained_window_sizes") or [0] * num_stages
        # 0 means the model's own window, which both libraries clamp to the feature map's size.
        return tuple(int(sizes[i] or min(window_size, grid_size >> i)) for i in range(num_stages))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _convert_timm_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return timm's metadata under transformers' keys. `model_args` overrides the model name."""
    match = re.search(r"window(\d+)(to\d+)?_(\d+)", config["architecture"])
    if match is None:
        return {}
    options = {"window_size": int(match[1]), "image_size": int(match[3])}
    overrides = config.get("model_args", {})
    if match[2]:  # A model fine-tuned at a second size keeps the windows of the first.
        return options | {"pretrained_window_sizes": overrides.get("pretrained_window_sizes")}
    if input_size := config.get("pretrained_cfg", {}).get("input_size"):
        options["image_size"] = input_size[1:]
    return options | overrides | {"image_size": overrides.get("img_size", options["image_size"])}


def _get_side_length(size: int | list[int]) -> int:
    """Return the side of a square size. Raise ValueError for a non-square one."""
    (side,) = set(size) if isinstance(size, list) else {size}
    return side
