"""Convert each library's Swin state dict to mmdet's keys and patch-merging order."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from swin_det.checkpoint.loading import StateDict, check_single_model, strip_prefix
from swin_det.errors import CheckpointError

RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]


@dataclass(frozen=True)
class Layout:
    """One library's naming of the Swin parameters.

    Attributes:
        name: The name shown in the log.
        key_pattern: Matches the keys of the first block's attention.
        rename_rules: Regex substitutions that give mmdet's keys when applied in order.
        has_unfold_order: Whether patch merging's 4C axis is in `nn.Unfold` order, as in mmdet.
    """

    name: str
    key_pattern: str
    rename_rules: tuple[RenameRule, ...]
    has_unfold_order: bool = False


_ORIGINAL_TO_MMDET: tuple[RenameRule, ...] = (
    (r"^layers[._]", "stages."),
    (r"^patch_embed\.proj\.", "patch_embed.projection."),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.rpe_mlp\.", ".cpb_mlp."),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
)
_TORCHVISION_TO_ORIGINAL: tuple[RenameRule, ...] = (
    (r"^features\.0\.0\.", "patch_embed.proj."),
    (r"^features\.0\.2\.", "patch_embed.norm."),
    (r"^features\.(\d*[13579])\.", lambda match: f"layers.{int(match[1]) // 2}.blocks."),
    (r"^features\.(\d+)\.", lambda match: f"layers.{int(match[1]) // 2 - 1}.downsample."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.3\.", ".mlp.fc2."),
)
# Files on the hub have version 4's names. Version 5's V1 modules have q_proj, o_proj and mlp.
_TRANSFORMERS_TO_ORIGINAL: tuple[RenameRule, ...] = (
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.position_embeddings$", "absolute_pos_embed"),
    (r"^encoder\.layers\.", "layers."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(self\.|relative_position_bias\.)?", ".attn."),
    (r"\.attn\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.continuous_position_bias_mlp\.", ".cpb_mlp."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"^layernorm\.", "norm."),
    (r"^hidden_states_norms\.stage(\d+)\.", lambda match: f"norm{int(match[1]) - 1}."),
    (r"^hidden_states_norms\.(\d+)\.", r"norm\1."),
    (r"^classifier\.", "head."),
)
LAYOUTS = (
    Layout("OpenMMLab", r"stages\.0\.blocks\.0\.attn\.w_msa\.", (), has_unfold_order=True),
    Layout("timm or original", r"layers[._]0\.blocks\.0\.attn\.", _ORIGINAL_TO_MMDET),
    Layout("torchvision", r"features\.1\.0\.attn\.", _TORCHVISION_TO_ORIGINAL + _ORIGINAL_TO_MMDET),
    Layout(
        "transformers",
        r"encoder\.layers\.0\.blocks\.0\.attention\.",
        _TRANSFORMERS_TO_ORIGINAL + _ORIGINAL_TO_MMDET,
    ),
)

# Some libraries store these as siblings of the module that contains the stages.
_SIBLING_PREFIXES = ("head.", "classifier.", "hidden_states_norms.")
# Other keys belong to the rest of the checkpoint's model: a neck, a decoder, a mask token.
_SWIN_KEY = re.compile(r"stages\.\d+\.|patch_embed\.|absolute_pos_embed$|(norm\d*|head)\.\w+$")
_DERIVED_BUFFERS = ("attn_mask", "relative_position_index")


def detect_layout(state_dict: StateDict) -> tuple[Layout, str] | None:
    """Return the layout and key prefix of the Swin model in `state_dict`, or None."""
    layouts_by_prefix = {
        key[: match.start()]: layout
        for layout in LAYOUTS
        for key in state_dict
        if (match := re.search(rf"(?<![^.]){layout.key_pattern}", key))
    }
    check_single_model(sorted(layouts_by_prefix))
    return next(((layout, prefix) for prefix, layout in layouts_by_prefix.items()), None)


def convert_state_dict(state_dict: StateDict) -> tuple[Layout, StateDict]:
    """Return the detected layout, and the Swin model with its classifier head in mmdet's layout."""
    detected = detect_layout(state_dict)
    if detected is None:
        raise CheckpointError(
            f"it contains no Swin Transformer in a known layout (its first key is "
            f"{next(iter(state_dict))!r}). The known layouts are OpenMMLab's, timm's, "
            "torchvision's, transformers' and the original implementation's."
        )
    layout, prefix = detected
    parent = strip_prefix(state_dict, re.sub(r"[^.]*\.$", "", prefix))
    siblings = {key: value for key, value in parent.items() if key.startswith(_SIBLING_PREFIXES)}
    selected = siblings | strip_prefix(state_dict, prefix)
    renamed = {_rename_key(key, layout): value for key, value in selected.items()}
    converted = {
        key: value
        for key, value in renamed.items()
        if _SWIN_KEY.match(key) and not key.endswith(_DERIVED_BUFFERS)
    }
    for step in (_move_patch_merging, _rename_final_norm, _fuse_qkv, _split_v2_qkv_bias):
        converted = step(converted)
    if not layout.has_unfold_order:
        is_v2 = any(key.endswith(".logit_scale") for key in converted)
        converted = {k: _permute_to_unfold_order(k, v, is_v2) for k, v in converted.items()}
    return layout, converted


def get_stage_index(key: str) -> int | None:
    """Return the stage that a key in mmdet's layout belongs to, or None."""
    match = re.match(r"stages\.(\d+)\.", key)
    return int(match[1]) if match else None


def _rename_key(key: str, layout: Layout) -> str:
    for pattern, replacement in (*layout.rename_rules, (r"^head\.fc\.", "head.")):
        key = re.sub(pattern, replacement, key)
    return key


def _move_patch_merging(state_dict: StateDict) -> StateDict:
    """timm and mmpretrain's V2 store patch merging at the start of the next stage."""
    if any(key.startswith("stages.0.downsample.") for key in state_dict):
        return state_dict
    return {
        re.sub(r"^stages\.(\d+)(?=\.downsample)", lambda m: f"stages.{int(m[1]) - 1}", key): value
        for key, value in state_dict.items()
    }


def _rename_final_norm(state_dict: StateDict) -> StateDict:
    """A classifier's final norm becomes the output norm of its last stage."""
    last_stage = max(get_stage_index(key) or 0 for key in state_dict)
    norm = {f"norm{last_stage}.{k}": v for k, v in strip_prefix(state_dict, "norm.").items()}
    return norm | {key: value for key, value in state_dict.items() if not key.startswith("norm.")}


def _fuse_qkv(state_dict: StateDict) -> StateDict:
    """transformers has separate q, k and v projections, and in V2 no bias for k."""
    fused = dict(state_dict)
    for query_key in [key for key in fused if ".w_msa.q." in key]:
        prefix, _, parameter = query_key.rpartition("q.")
        keys = [f"{prefix}{projection}.{parameter}" for projection in "qkv"]
        if all(key in fused and fused[key].shape == fused[query_key].shape for key in keys):
            fused[f"{prefix}qkv.{parameter}"] = torch.cat([fused.pop(key) for key in keys])
    return {re.sub(r"\.([qv])\.bias$", r".\1_bias", key): value for key, value in fused.items()}


def _split_v2_qkv_bias(state_dict: StateDict) -> StateDict:
    """torchvision's V2 stores a whole qkv bias and ignores the part for k."""
    result = dict(state_dict)
    for key in [key for key in result if key.endswith(".logit_scale")]:
        prefix = key.removesuffix("logit_scale")
        if (bias := result.pop(f"{prefix}qkv.bias", None)) is not None:
            result[f"{prefix}q_bias"], _, result[f"{prefix}v_bias"] = bias.tensor_split(3)
    return result


def _permute_to_unfold_order(key: str, value: Tensor, is_v2: bool) -> Tensor:
    """Reorder patch merging's 4C axis from (column, row, C) to (C, row, column)."""
    if ".downsample." not in key or value.ndim == 0 or value.shape[-1] % 4:
        return value
    if is_v2 and ".norm." in key:  # V2's norm follows the reduction, so it has no 4C axis.
        return value
    return value.unflatten(-1, (2, 2, -1)).transpose(-3, -1).flatten(-3)
