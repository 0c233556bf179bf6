"""Applying a function to a feature map in chunks, so that its intermediates stay in cache."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.memory import (
    empty_rows,
    put_rows,
    raise_trim_threshold,
    round_row_count,
    take_rows,
)
from swin_det.ops.cpu.policy import get_policy
from swin_det.ops.execution import checkpoint_activations
from swin_det.ops.linear import repacks_weights

# With more tokens in a window, a chunk's attention weights outgrow its FFN's hidden activations.
_LARGE_WINDOW_AREA = 128

TensorFunction = Callable[[Tensor], Tensor]


class ChunkTask(NamedTuple):
    """A function of some rows of a matrix, which it receives zero-padded to `padded_row_count`."""

    rows: Tensor
    padded_row_count: int
    function: TensorFunction


def get_chunk_tokens(channels: int, window_area: int = 1) -> int:
    """Return the number of tokens of this width to process at a time."""
    min_tokens, numel = get_policy().min_chunk_tokens, get_policy().chunk_numel
    if repacks_weights():  # Each chunk then costs a pass over every weight, and over its gradient.
        min_tokens, numel = 2 * min_tokens, (4 if torch.is_grad_enabled() else 3) * numel
    tokens = max(min_tokens, numel // channels)
    return tokens * _LARGE_WINDOW_AREA // max(_LARGE_WINDOW_AREA, window_area)


def map_chunks(x: Tensor, tasks: Sequence[ChunkTask]) -> Tensor:
    """Map the rows of the matrix `x` through `tasks`, which list each row exactly once.

    An only task lists the rows in order.
    """
    raise_trim_threshold()
    rows, row_counts, functions = zip(*tasks, strict=True)
    if row_counts == (len(x),):
        return functions[0](x)
    if not torch.is_grad_enabled():
        outputs = (function(take_rows(x, index, count)) for index, count, function in tasks)
        return _scatter_chunks(rows, outputs)
    chunks = zip(functions, _GatherChunks.apply(rows, row_counts, x), strict=True)
    return _ScatterChunks.apply(rows, *(function(chunk) for function, chunk in chunks))


def map_bands(function: TensorFunction, x: Tensor) -> Tensor:
    """Apply a per-token function to `(N, H, W, ...)` in bands of rows. Return `(N, H, W, C)`.

    Only `x` is saved for backward, unless it is small.
    """
    batch, height, width = x.shape[:3]
    if x.numel() < get_policy().min_recompute_numel:
        return function(x)
    band_tokens = get_chunk_tokens(math.prod(x.shape[3:]))
    if batch * height * width < 2 * band_tokens:
        return checkpoint_activations(function, x)
    if height * width < band_tokens:
        bands = list(x.split(band_tokens // (height * width)))
    else:
        bands = [band for image in x for band in image.split(max(1, band_tokens // width))]
    parts = (checkpoint_activations(function, band).flatten(0, -2) for band in bands)
    if torch.is_grad_enabled():
        return torch.cat(list(parts)).view(batch, height, width, -1)
    first = next(parts)
    output, start = empty_rows(batch * height * width, first.shape[1], first), 0
    for part in itertools.chain([first], parts):
        output[start : start + len(part)] = part
        start += len(part)
    return output.view(batch, height, width, -1)


def map_padded_rows(function: TensorFunction, x: Tensor) -> Tensor:
    """Apply a per-token function to `(..., C)`, with zero rows added by `round_row_count`."""
    rows = x.flatten(0, -2)
    padding = round_row_count(len(rows)) - len(rows) if repacks_weights() else 0
    output = function(F.pad(rows, (0, 0, 0, padding)))[: len(rows)] if padding else function(rows)
    return output.unflatten(0, x.shape[:-1])


def _scatter_chunks(rows: Sequence[Tensor], chunks: Iterable[Tensor]) -> Tensor:
    output = None
    for index, chunk in zip(rows, chunks, strict=True):
        if output is None:
            output = empty_rows(sum(map(len, rows)), chunk.shape[1], chunk)
        put_rows(output, index, chunk)
    assert output is not None
    return output


class _GatherChunks(torch.autograd.Function):
    """Indexing whose backward allocates one matrix, where autograd allocates one per chunk."""

    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Tensor], row_counts: Sequence[int], x: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rows = rows
        return tuple(take_rows(x, *chunk) for chunk in zip(rows, row_counts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, None, Tensor]:
        return None, None, _ScatterChunks.apply(ctx.rows, *grad_outputs)


class _ScatterChunks(torch.autograd.Function):
    """The inverse of `_GatherChunks`, and so also its gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Sequence[Tensor], *chunks: Tensor) -> Tensor:
        ctx.rows, ctx.row_counts = rows, [len(chunk) for chunk in chunks]
        return _scatter_chunks(rows, chunks)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_GatherChunks.apply(ctx.rows, ctx.row_counts, grad_output.contiguous())
