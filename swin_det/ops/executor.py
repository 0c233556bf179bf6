"""Running Swin's layers: in the CPU executor, as fused GPU ops, or through their own `forward`.

The functions take the modules of `swin_det.models.layers`. A layer runs its own `forward` when it
is traced, has hooks, or has had a submodule replaced.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.ops import fused
from swin_det.ops.attention import should_use_triton_attention, triton_window_attention
from swin_det.ops.cpu import executor as cpu_executor
from swin_det.ops.cpu.policy import get_policy
from swin_det.ops.execution import checkpoint_activations, get_matmul_dtype, has_dropout, is_traced
from swin_det.ops.patches import view_patches
from swin_det.ops.portable_attention import AttentionParams
from swin_det.ops.torch_private import has_hooks, list_modules
from swin_det.ops.windows import WindowGrid


def record_structure(layer: Any) -> Any:
    """Record the types of `layer`'s modules, so that a later replacement is detected. Return it."""
    layer.module_types = tuple(map(type, list_modules(layer)))
    return layer


def run_patch_embed(layer: Any, images: Tensor) -> Tensor:
    """Compute `layer(images)` for a `PatchEmbed`."""
    if not _can_bypass_forward(layer, images):
        return layer(images)
    if _uses_cpu_executor(images):
        return cpu_executor.run_patch_embed(layer, images)
    # One copy gathers and casts the patches, and the linear layer's output is channels-last.
    patches = view_patches(images.permute(0, 2, 3, 1), layer.patch_size).movedim(-1, -3)
    dtype = get_matmul_dtype(images.dtype, images.device)
    pixels = patches.to(dtype, memory_format=torch.contiguous_format).flatten(-3)
    return layer.norm(F.linear(pixels, layer.projection.weight.flatten(1), layer.projection.bias))


def run_patch_merging(layer: Any, x: Tensor, backend: str) -> Tensor:
    """Compute `layer(x)` for a `PatchMerging`."""
    if not _can_bypass_forward(layer, x):
        return layer(x)
    if fused.is_available(x, backend):
        weight = layer.reduction.weight
        if layer.post_norm or isinstance(layer.norm, nn.Identity):
            return layer.norm(fused.merge_norm_linear(x, None, weight))
        return fused.merge_norm_linear(x, layer.norm, weight)
    return cpu_executor.run_patch_merging(layer, x) if _uses_cpu_executor(x) else layer(x)


def run_blocks(blocks: Iterable[Any], x: Tensor, backend: str, with_cp: bool) -> Tensor:
    """Apply `SwinBlock`s in order to `(N, H, W, C)`.

    Args:
        backend: "auto", "portable" or "triton".
        with_cp: whether to save only each block's input for backward.
    """
    with_cp = with_cp and torch.is_grad_enabled()
    pending: list[_FusedBlock] = []  # Consecutive fused blocks share a kernel at their boundary.
    for block in blocks:
        can_bypass = _can_bypass_forward(block, x)
        fused_block = _prepare_fused_block(block, x, backend) if can_bypass else None
        if fused_block is not None and with_cp:
            x = checkpoint_activations(partial(_run_fused_blocks, [fused_block]), x)
        elif fused_block is not None:
            pending.append(fused_block)
        else:
            x, pending = _run_fused_blocks(pending, x), []
            if can_bypass and _uses_cpu_executor(x):
                x = cpu_executor.run_block(block, x, with_cp)
            else:
                x = checkpoint_activations(block, x, random=True) if with_cp else block(x)
    return _run_fused_blocks(pending, x)


def _can_bypass_forward(layer: Any, x: Tensor) -> bool:
    if is_traced(x):
        return False
    modules = list_modules(layer)
    if tuple(map(type, modules)) != getattr(layer, "module_types", None):
        return False
    return not any(has_hooks(module) or "forward" in vars(module) for module in modules)


def _uses_cpu_executor(x: Tensor) -> bool:
    return x.is_cpu and get_policy().enabled


class _FusedBlock(NamedTuple):
    """A block and the inputs of one call. The noise is drawn outside of any recomputation."""

    module: Any
    params: AttentionParams
    grid: WindowGrid
    attention_noise: Tensor | None
    ffn_noise: Tensor | None


def _prepare_fused_block(block: Any, x: Tensor, backend: str) -> _FusedBlock | None:
    """Return the inputs of `block`'s fused ops, or None if they do not cover it."""
    if not fused.is_available(x, backend) or has_dropout(block):
        return None
    if block.ffn.layers[0][1].approximate != "none":
        return None
    attention = block.attn.w_msa
    params, grid = attention.compute_attention_params(), block.attn.get_grid(x)
    dtype = get_matmul_dtype(attention.qkv.weight.dtype, x.device)
    if not should_use_triton_attention(x, dtype, params, grid, backend):
        return None
    draw_noise = block.drop_path.draw_noise
    return _FusedBlock(block, params, grid, draw_noise(x), draw_noise(x))


def _run_fused_blocks(blocks: list[_FusedBlock], x: Tensor) -> Tensor:
    if not blocks:
        return x
    run = _run_post_norm_blocks if blocks[0].module.post_norm else _run_pre_norm_blocks
    return run(blocks, x)


def _run_pre_norm_blocks(blocks: list[_FusedBlock], x: Tensor) -> Tensor:
    """Compute V1's blocks. Each branch is added by the kernel of the next norm."""
    branch = None
    for block in blocks:
        module = block.module
        weight, bias = module.attn.w_msa.qkv.weight, block.params.qkv_bias.detach()
        x, hidden = fused.add_norm_linear(x, branch, module.norm1, weight, bias)
        branch = _finish_attention(block, hidden)
        x, hidden = fused.add_norm_linear(x, branch, module.norm2, module.ffn.layers[0][0].weight)
        branch = _finish_ffn(block, hidden)
    assert branch is not None
    return fused.add_branch(x, branch)


def _run_post_norm_blocks(blocks: list[_FusedBlock], x: Tensor) -> Tensor:
    """Compute V2's blocks. Each norm's kernel also casts the input of the next linear layer."""
    x_cast = x.to(get_matmul_dtype(x.dtype, x.device))
    for block in blocks:
        module = block.module
        weight, bias = module.attn.w_msa.qkv.weight, block.params.qkv_bias.detach()
        branch = _finish_attention(block, fused.linear(x_cast, weight, bias))
        x, x_cast = fused.norm_add(x, branch, module.norm1, cast=True)
        branch = _finish_ffn(block, fused.linear(x_cast, module.ffn.layers[0][0].weight))
        x, x_cast = fused.norm_add(x, branch, module.norm2, cast=block is not blocks[-1])
    return x


def _finish_attention(block: _FusedBlock, qkv: Tensor) -> fused.Branch:
    """Attend and project. The attention kernel returns the whole gradient of the qkv bias."""
    proj, keep_prob = block.module.attn.w_msa.proj, block.module.drop_path.keep_prob
    output = triton_window_attention(qkv, block.params, block.grid, full_bias_grad=True)
    output = fused.linear(output, proj.weight)
    return fused.Branch(output, proj.bias, block.attention_noise, keep_prob)


def _finish_ffn(block: _FusedBlock, hidden: Tensor) -> fused.Branch:
    (fc1, _, _), fc2, _ = block.module.ffn.layers
    output = fused.bias_gelu_linear(hidden, fc1.bias, fc2.weight)
    return fused.Branch(output, fc2.bias, block.ffn_noise, block.module.drop_path.keep_prob)
