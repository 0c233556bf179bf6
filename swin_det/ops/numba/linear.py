"""A float32 linear layer for AMD CPUs without AVX-512, on which MKL is not tuned.

A thread copies a block of weights into *panels* of `LANES` columns, which stay in its cache while
the input's rows pass by. The input is read in place and the output is written once, with its bias.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from swin_det.ops.cpu.memory import empty_rows
from swin_det.ops.numba import LANES
from swin_det.ops.numba.matrices import TILE_ROWS, Matrix, add_tile, copy_transposed, locate
from swin_det.ops.numba.runtime import TASKS_PER_THREAD, get_share, launch_kernel
from swin_det.ops.numba.simd import Pointer, broadcast, jit, load, prefetch, store

_BLOCK_NUMEL = 50_000  # Less than half of the second-level cache.
_MAX_TASK_ROWS = 1100
# With fewer rows, reading the weights takes about as long as multiplying by them. A block is then
# one panel, and each of its first eight tiles prefetches an eighth of the next.
_MIN_ROWS_FOR_BLOCKS = 230
_PREFETCH_INTERVAL = 8


class _Sizes(NamedTuple):
    rows: int
    depth: int
    columns: int
    row_shares: int
    column_shares: int
    block_panels: int
    has_bias: int
    is_transposed: int


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` without autograd.

    `x` has at least `TILE_ROWS` rows, and the sizes of `weight` are multiples of `LANES`.
    """
    (rows, depth), columns = x.shape, weight.shape[0]
    is_transposed = weight.stride() == (1, columns)
    weight = weight.T if is_transposed else weight.contiguous()
    output = empty_rows(rows, columns, x)
    tensors = x.contiguous(), weight, output if bias is None else bias.contiguous(), output
    shape = rows, depth, columns
    sizes = _Sizes(*shape, *_divide_work(*shape), bias is not None, is_transposed)
    task_count = sizes.row_shares * sizes.column_shares
    scratch_numel = sizes.block_panels * depth * LANES
    launch_kernel(linear_forward, task_count, *tensors, sizes, scratch_numel=scratch_numel)
    return output


def _divide_work(rows: int, depth: int, columns: int) -> tuple[int, int, int]:
    """Return the `row_shares`, `column_shares` and `block_panels` that keep all threads busy."""
    thread_count, panel_count = torch.get_num_threads(), columns // LANES
    min_tasks = TASKS_PER_THREAD * thread_count
    if rows < _MIN_ROWS_FOR_BLOCKS:
        return 1, min(panel_count, min_tasks), 1
    block_panels = max(1, min(panel_count, _BLOCK_NUMEL // (depth * LANES)))
    column_shares = math.ceil(panel_count / block_panels)
    row_shares = math.ceil(max(rows / _MAX_TASK_ROWS, min_tasks / column_shares))
    while row_shares * column_shares % thread_count and row_shares < 2 * thread_count:
        row_shares += 1
    return row_shares, column_shares, block_panels


@jit
def _copy_block(weight: Pointer, block: Pointer, first: int, stop: int, sizes: _Sizes) -> Matrix:
    """Copy the columns from `first` to `stop` as (panel, depth, lane).

    Return the cache lines of the next panel's weights, one in each row.
    """
    depth, columns = sizes.depth, sizes.columns
    if sizes.is_transposed:
        for index in range(depth):
            for column in range(first, stop, LANES):
                target = block + ((column - first) * depth + index * LANES)
                store(target, load(weight + (index * columns + column)))
        return Matrix(weight + stop, columns, 1)
    for column in range(first, stop, LANES):
        panel = Matrix(block + (column - first) * depth, LANES, 1)
        copy_transposed(Matrix(weight + column * depth, depth, 1), panel, LANES, depth)
    return Matrix(weight + stop * depth, LANES, 1)


@jit
def linear_forward(
    task: int,
    block: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    output: Pointer,
    sizes: _Sizes,
) -> None:
    """Compute one share of the output's rows and columns."""
    rows, depth, columns = sizes.rows, sizes.depth, sizes.columns
    row_share, column_share = divmod(task, sizes.column_shares)
    outputs = Matrix(output, columns, 1)
    tiles = get_share((rows + TILE_ROWS - 1) // TILE_ROWS, row_share, sizes.row_shares)
    panels = get_share(columns // LANES, column_share, sizes.column_shares)
    for first in range(panels.start * LANES, panels.stop * LANES, sizes.block_panels * LANES):
        stop = min(first + sizes.block_panels * LANES, panels.stop * LANES)
        next_lines = _copy_block(weight, block, first, stop, sizes)
        line = 0
        for tile in tiles:
            row = min(tile * TILE_ROWS, rows - TILE_ROWS)  # The last overlaps the one before it.
            for column in range(first, stop, LANES):
                panel = block + (column - first) * depth
                for offset in range(TILE_ROWS):
                    prefetch(locate(outputs, row + offset, column))
                vector = load(bias + column) if sizes.has_bias else broadcast(0)
                sums = vector, vector, vector, vector, vector, vector
                for index in range(0, depth, _PREFETCH_INTERVAL):
                    if line < depth:
                        prefetch(locate(next_lines, line, 0))
                        line += 1
                    left = Matrix(x + (row * depth + index), depth, 1)
                    sums = add_tile(sums, left, panel + index * LANES, LANES, _PREFETCH_INTERVAL)
                for offset in range(TILE_ROWS):
                    store(locate(outputs, row + offset, column), sums[offset])
