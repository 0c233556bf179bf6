"""The CPU executor: runs Swin's layers in cache-sized chunks and recomputes cheap activations.

Its functions take the modules of `swin_det.models.layers`, and compute what their `forward` does.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swin_det.ops.cpu.chunks import (
    ChunkTask,
    TensorFunction,
    get_chunk_tokens,
    map_bands,
    map_chunks,
    map_padded_rows,
)
from swin_det.ops.cpu.kernels import bind_attention, bind_ffn_tail, norm_linear
from swin_det.ops.execution import checkpoint_activations, get_matmul_dtype, has_dropout
from swin_det.ops.linear import linear
from swin_det.ops.patches import view_patches
from swin_det.ops.windows import WindowChunk, get_window_chunks

# The drop-path scale of the attention branch and of the FFN branch. Zero skips the branch.
BranchScales = tuple[float, ...]


def run_patch_embed(layer: Any, images: Tensor) -> Tensor:
    """Compute `PatchEmbed.forward` as a matrix multiplication, whose output is channels-last."""
    weight, bias = layer.projection.weight.flatten(1), layer.projection.bias

    def embed(patches: Tensor) -> Tensor:
        pixels = patches.movedim(-1, -3).flatten(-3)
        return layer.norm(map_padded_rows(lambda x: linear(x, weight, bias), pixels))

    return map_bands(embed, view_patches(images.permute(0, 2, 3, 1), layer.patch_size))


def run_patch_merging(layer: Any, x: Tensor) -> Tensor:
    """Compute `PatchMerging.forward`."""

    def reduce_channels(rows: Tensor) -> Tensor:
        if layer.post_norm or isinstance(layer.norm, nn.Identity):
            return layer.reduce_channels(rows)
        return norm_linear(rows, layer.norm, layer.reduction.weight)

    def merge(patches: Tensor) -> Tensor:
        # A permuted copy would be twenty times slower.
        corners = [corner for row in patches.unbind(-3) for corner in row.unbind(-2)]
        return map_padded_rows(reduce_channels, torch.stack(corners, -1).flatten(-2))

    return map_bands(merge, view_patches(x, 2))


def run_block(block: Any, x: Tensor, with_cp: bool) -> Tensor:
    """Compute `SwinBlock.forward` on chunks of whole windows, skipping dropped samples."""
    if torch.is_grad_enabled() and not any(t.requires_grad for t in (x, *block.parameters())):
        with torch.no_grad():
            return run_block(block, x, with_cp)
    grid = block.attn.get_grid(x)
    run_chunk = _ChunkFunction(block, x, grid.window, with_cp)
    chunk_tokens = get_chunk_tokens(x.shape[-1], math.prod(grid.window))
    sample_groups, area = _group_samples(block.drop_path, x), grid.height * grid.width
    tasks = []
    for scales, samples in sample_groups.items():
        chunks = get_window_chunks(grid._replace(batch=len(samples)), chunk_tokens)
        for chunk in chunks:
            rows, function = chunk.rows, partial(run_chunk, chunk, scales)
            if len(sample_groups) > 1:
                rows = rows.new_tensor(samples)[rows // area] * area + rows % area
            tasks.append(ChunkTask(rows, chunk.padded_row_count, function))
    if not all(any(scales) for scales in zip(*sample_groups, strict=True)):
        run_last = tasks[-1].function
        tasks[-1] = tasks[-1]._replace(
            function=lambda chunk: _attach_zero_gradients(run_last(chunk), block.parameters())
        )
    return map_chunks(x.flatten(0, 2), tasks).view(x.shape)


class _ChunkFunction:
    """One call of a block, as a function of the `(T, C)` tokens of some whole windows.

    Backward recomputes the whole block (`with_cp`), or else the inputs of the linear layers.
    """

    def __init__(self, block: Any, x: Tensor, window: tuple[int, int], with_cp: bool) -> None:
        self.block, self.attention = block, block.attn.w_msa
        mode = get_matmul_dtype(x.dtype, x.device), self.attention.backend
        self.attend = bind_attention(self.attention.compute_attention_params(), window, *mode)
        self.finish_ffn, self.with_cp = bind_ffn_tail(block.ffn, *mode), with_cp

    def __call__(self, chunk: WindowChunk, scales: BranchScales, x: Tensor) -> Tensor:
        add_branches = partial(self._add_branches, chunk, scales)
        if self.with_cp:
            return checkpoint_activations(add_branches, x, random=has_dropout(self.block))
        return add_branches(x)

    def _add_branches(self, chunk: WindowChunk, scales: BranchScales, x: Tensor) -> Tensor:
        branches: tuple[TensorFunction, ...] = partial(self._run_attention, chunk), self._run_ffn
        norms = self.block.norm1, self.block.norm2
        for branch, norm, scale in zip(branches, norms, scales, strict=True):
            if scale:
                output = branch(x)
                x = _add_residual(x, norm(output) if self.block.post_norm else output, scale)
        return x

    def _run_attention(self, chunk: WindowChunk, x: Tensor) -> Tensor:
        qkv = self._run_norm_linear(self.block.norm1, self.attention.qkv.weight, x)
        return self.attention.proj_drop(self.attention.proj(self.attend(qkv, chunk)))

    def _run_ffn(self, x: Tensor) -> Tensor:
        weight = self.block.ffn.layers[0][0].weight
        return self.finish_ffn(self._run_norm_linear(self.block.norm2, weight, x))

    def _run_norm_linear(self, norm: nn.LayerNorm, weight: Tensor, x: Tensor) -> Tensor:
        """Apply V1's norm and a linear layer, whose bias the next op adds."""
        return linear(x, weight) if self.block.post_norm else norm_linear(x, norm, weight)


def _add_residual(x: Tensor, branch_output: Tensor, scale: float) -> Tensor:
    if scale == 1 and not branch_output.requires_grad and branch_output.dtype == x.dtype:
        return branch_output.add_(x)
    return x.add(branch_output, alpha=scale)


def _group_samples(drop_path: Any, x: Tensor) -> dict[BranchScales, list[int]]:
    """Draw the drop-path scales of both branches, and return the samples that share each pair."""
    attention_noise, ffn_noise = drop_path.draw_noise(x), drop_path.draw_noise(x)
    if attention_noise is None:
        return {(1.0, 1.0): list(range(len(x)))}
    noise = torch.stack([attention_noise.flatten(), ffn_noise.flatten()], 1)
    scales = (drop_path.keep_prob + noise).floor() / drop_path.keep_prob
    groups: dict[BranchScales, list[int]] = {}
    for sample, pair in enumerate(scales.tolist()):
        groups.setdefault(tuple(pair), []).append(sample)
    return groups


def _attach_zero_gradients(x: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Return `x`, with a dependency that gives each of `parameters` at least a zero gradient.

    DDP waits for every gradient, and optimizers treat a missing one differently from a zero.
    """
    return x + torch.cat([parameter.flatten()[:0] for parameter in parameters]).sum()
