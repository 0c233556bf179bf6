"""Window attention's kernels. A task is one head of some consecutive windows.

A window's attention weights stay in scratch memory, as (key, query): with a query in each lane, the
softmax needs no sum across lanes. Backward recomputes them.
"""

import math
from typing import NamedTuple

from swin_det.ops.numba import LANES
from swin_det.ops.numba.matrices import (
    Matrix,
    copy_transposed,
    locate,
    multiply,
    round_up,
    transpose,
)
from swin_det.ops.numba.runtime import get_share
from swin_det.ops.numba.simd import (
    LOG2_E,
    Pointer,
    Vector,
    accumulate,
    broadcast,
    exp2,
    fill_zeros,
    inline,
    jit,
    load,
    maximum,
    select_if_less,
    store,
    sum_lanes,
)
from swin_det.ops.portable_attention import KERNEL_HEAD_DIM as HEAD_DIM
from swin_det.ops.portable_attention import MIN_NORM
from swin_det.ops.windows import MASK_VALUE

# The queries that are processed at a time: a multiple of both `TILE_ROWS` and `LANES`.
QUERY_BLOCK = 96


class Sizes(NamedTuple):
    """The sizes of a launch. Its windows are split into `group_count` groups."""

    window_count: int
    group_count: int
    window_rows: int
    window_columns: int
    table_window: int
    heads: int
    is_cosine: int


class _Scratch(NamedTuple):
    """A thread's memory, for a window of `area` slots."""

    area: int
    # (slot, channel)
    q: Pointer
    k: Pointer
    v: Pointer
    per_query: Pointer  # The output, or its gradient and then that of `q`.
    grad_k: Pointer
    grad_v: Pointer
    # (key, query of a block), and (channel, query of a block)
    weights: Pointer
    grad_logits: Pointer
    transposed: Pointer
    # (slot,)
    q_inverse_norms: Pointer
    k_inverse_norms: Pointer
    # (key, query)
    bias: Matrix
    grad_bias: Matrix


def get_scratch_numel(sizes: Sizes) -> int:
    """Return the size of `_Scratch`."""
    slots = round_up(sizes.window_rows * sizes.window_columns, QUERY_BLOCK)
    return slots * (6 * HEAD_DIM + 2 * QUERY_BLOCK + 2 + 2 * slots) + HEAD_DIM * QUERY_BLOCK


@jit
def _prepare_scratch(memory: Pointer, sizes: Sizes, table: Pointer) -> _Scratch:
    """Divide `memory`, and gather the position bias from the head's column of the table."""
    area = sizes.window_rows * sizes.window_columns
    slots, stride = round_up(area, QUERY_BLOCK), round_up(area, LANES)
    size, weights = slots * HEAD_DIM, memory + 6 * slots * HEAD_DIM
    norms = weights + (2 * slots + HEAD_DIM) * QUERY_BLOCK
    bias = Matrix(norms + 2 * slots, stride, 1)
    # Whole vectors include slots after the window's last, which must stay finite.
    for matrix in range(4):
        fill_zeros(memory + (matrix * size + area * HEAD_DIM), (stride - area) * HEAD_DIM)
    for key in range(area):
        fill_zeros(locate(bias, key, stride - LANES), LANES)
    _exchange_with_table(bias, table, sizes, False)
    return _Scratch(
        area,
        memory,
        memory + size,
        memory + 2 * size,
        memory + 3 * size,
        memory + 4 * size,
        memory + 5 * size,
        weights,
        weights + slots * QUERY_BLOCK,
        weights + 2 * slots * QUERY_BLOCK,
        norms,
        norms + slots,
        bias,
        Matrix(locate(bias, area, 0), stride, 1),
    )


@inline
def _exchange_with_table(bias: Matrix, table: Pointer, sizes: Sizes, is_gradient: bool) -> None:
    """Fill `bias` from a head's column of the table or, if `is_gradient`, add it to that."""
    side, rows, columns = 2 * sizes.table_window - 1, sizes.window_rows, sizes.window_columns
    for key in range(rows * columns):
        origin = side * side // 2 - key // columns * side - key % columns
        for y in range(rows):
            values, entries = (
                locate(bias, key, y * columns),
                table + (origin + y * side) * sizes.heads,
            )
            for x in range(columns):
                if is_gradient:
                    entries[x * sizes.heads] += values[x]
                else:
                    values[x] = entries[x * sizes.heads]


@inline
def _by_slot(values: Pointer, first_slot: int) -> Matrix:
    """View `values` as (slot, channel)."""
    return Matrix(values + first_slot * HEAD_DIM, HEAD_DIM, 1)


@inline
def _by_query(values: Pointer) -> Matrix:
    """View `values` as (key or channel, query of the block)."""
    return Matrix(values, QUERY_BLOCK, 1)


@jit
def _multiply_by_block(
    scratch: _Scratch, keys: Pointer, queries: Pointer, output: Pointer, area: int, count: int
) -> None:
    """Write `keys @ queries.T` to `output`."""
    transposed = _by_query(scratch.transposed)
    copy_transposed(_by_slot(queries, 0), transposed, count, HEAD_DIM)
    multiply(_by_slot(keys, 0), transposed, _by_query(output), area, HEAD_DIM, count, 0)


@jit
def _sum_over_keys(weights: Pointer, keys: Pointer, output: Pointer, area: int, count: int) -> None:
    """Write `weights.T @ keys` to `output`."""
    matrices = transpose(_by_query(weights)), _by_slot(keys, 0), _by_slot(output, 0)
    multiply(*matrices, count, area, HEAD_DIM, 0)


@jit
def _sum_over_queries(
    weights: Pointer, queries: Pointer, output: Pointer, area: int, count: int, adds: int
) -> None:
    """Write or add `weights @ queries` to `output`."""
    matrices = _by_query(weights), _by_slot(queries, 0), _by_slot(output, 0)
    multiply(*matrices, area, count, HEAD_DIM, adds)


@jit
def _gather(
    tokens: Pointer,
    stride: int,
    rows: Pointer,
    bias: tuple[Vector, Vector],
    target: Pointer,
    area: int,
) -> None:
    """Copy a head's two vectors of each slot's token, plus `bias`. Padding is only the bias."""
    for slot in range(area):
        low, high = bias
        if rows[slot] >= 0:
            token = tokens + rows[slot] * stride
            low, high = low + load(token), high + load(token + LANES)
        store(target + slot * HEAD_DIM, low)
        store(target + (slot * HEAD_DIM + LANES), high)


@inline
def _compute_dot(a: Pointer, b: Pointer, slot: int) -> float:
    total = broadcast(0)
    for channel in range(0, HEAD_DIM, LANES):
        total += load(a + (slot * HEAD_DIM + channel)) * load(b + (slot * HEAD_DIM + channel))
    return sum_lanes(total)


@jit
def _normalize(x: Pointer, inverse_norms: Pointer, area: int) -> None:
    """Scale each slot to a norm of one. A zero vector stays zero and gets no gradient."""
    for slot in range(area):
        norm = math.sqrt(_compute_dot(x, x, slot))
        inverse_norms[slot] = 0 if norm == 0 else 1 / max(norm, MIN_NORM)
    for slot in range(area):
        for channel in range(0, HEAD_DIM, LANES):
            pointer = x + (slot * HEAD_DIM + channel)
            store(pointer, load(pointer) * inverse_norms[slot])


@jit
def _load_window(
    scratch: _Scratch, qkv: Pointer, qkv_bias: Pointer, rows: Pointer, sizes: Sizes
) -> None:
    """Fill `q`, `k` and `v`, given pointers to the head's first query channel."""
    channels, area = sizes.heads * HEAD_DIM, scratch.area
    for part, target in enumerate((scratch.q, scratch.k, scratch.v)):
        bias = load(qkv_bias + part * channels), load(qkv_bias + (part * channels + LANES))
        _gather(qkv + part * channels, 3 * channels, rows, bias, target, area)
    if sizes.is_cosine:
        _normalize(scratch.q, scratch.q_inverse_norms, area)
        _normalize(scratch.k, scratch.k_inverse_norms, area)


@jit
def _compute_weights(scratch: _Scratch, regions: Pointer, scale: float, start: int) -> int:
    """Fill `weights` for the block of queries at `start`. Return the number of queries."""
    area, count = scratch.area, min(QUERY_BLOCK, scratch.area - start)
    _multiply_by_block(
        scratch, scratch.k, scratch.q + start * HEAD_DIM, scratch.weights, area, count
    )
    is_masked = regions[0] != regions[area - 1]
    for query in range(start, start + count, LANES):
        column = _by_query(scratch.weights + (query - start))
        column_max, column_sum = broadcast(-math.inf), broadcast(0)
        for key in range(area):
            logits = load(locate(column, key, 0)) * scale + load(locate(scratch.bias, key, query))
            if is_masked:
                difference = load(regions + query) - regions[key]
                logits += select_if_less(0, difference * difference, MASK_VALUE, 0)
            column_max = maximum(column_max, logits)
            store(locate(column, key, 0), logits)
        for key in range(area):
            weights = exp2((load(locate(column, key, 0)) - column_max) * LOG2_E)
            column_sum += weights
            store(locate(column, key, 0), weights)
        inverse_sum = 1 / column_sum
        for key in range(area):
            store(locate(column, key, 0), load(locate(column, key, 0)) * inverse_sum)
    return count


@jit
def attention_forward(
    task: int,
    memory: Pointer,
    qkv: Pointer,
    qkv_bias: Pointer,
    table: Pointer,
    logit_scale: Pointer,
    slot_rows: Pointer,
    slot_regions: Pointer,
    output: Pointer,
    scale: float,
    sizes: Sizes,
) -> None:
    group, head = divmod(task, sizes.heads)
    scratch = _prepare_scratch(memory, sizes, table + head)
    channels, offset, area = sizes.heads * HEAD_DIM, head * HEAD_DIM, scratch.area
    factor = scale * logit_scale[head] if sizes.is_cosine else scale
    for window in get_share(sizes.window_count, group, sizes.group_count):
        rows, regions = slot_rows + window * area, slot_regions + window * round_up(area, LANES)
        _load_window(scratch, qkv + offset, qkv_bias + offset, rows, sizes)
        for start in range(0, area, QUERY_BLOCK):
            count = _compute_weights(scratch, regions, factor, start)
            block = scratch.per_query + start * HEAD_DIM
            _sum_over_keys(scratch.weights, scratch.v, block, area, count)
        for slot in range(area):
            if rows[slot] >= 0:
                for channel in range(0, HEAD_DIM, LANES):
                    value = load(scratch.per_query + (slot * HEAD_DIM + channel))
                    store(output + (rows[slot] * channels + offset + channel), value)


@jit
def _backpropagate_block(scratch: _Scratch, start: int, count: int) -> None:
    """Replace a block's output gradient with its queries', and add to the keys' and values'.

    The gradients of the queries and keys still lack the factor of the logits.
    """
    block, area = scratch.per_query + start * HEAD_DIM, scratch.area
    _sum_over_queries(scratch.weights, block, scratch.grad_v, area, count, start)
    _multiply_by_block(scratch, scratch.v, block, scratch.grad_logits, area, count)
    for query in range(0, count, LANES):
        weights, grads = _by_query(scratch.weights + query), _by_query(scratch.grad_logits + query)
        mean = broadcast(0)
        for key in range(area):
            mean += load(locate(weights, key, 0)) * load(locate(grads, key, 0))
        for key in range(area):
            grad = load(locate(weights, key, 0)) * (load(locate(grads, key, 0)) - mean)
            store(locate(grads, key, 0), grad)
            accumulate(locate(scratch.grad_bias, key, start + query), grad)
    queries = scratch.q + start * HEAD_DIM
    _sum_over_queries(scratch.grad_logits, queries, scratch.grad_k, area, count, start)
    _sum_over_keys(scratch.grad_logits, scratch.k, block, area, count)


@jit
def _backpropagate_norm(grad: Pointer, unit: Pointer, inverse_norms: Pointer, area: int) -> float:
    """Turn the gradient of `_normalize`'s output into its input's. Return `sum(grad * unit)`."""
    total = 0.0
    for slot in range(area):
        dot = _compute_dot(grad, unit, slot)
        total += dot
        for channel in range(0, HEAD_DIM, LANES):
            offset = slot * HEAD_DIM + channel
            tangent = load(grad + offset) - load(unit + offset) * dot
            store(grad + offset, tangent * inverse_norms[slot])
    return total


@jit
def _scatter_gradient(
    grad: Pointer,
    factor: float,
    grad_tokens: Pointer,
    stride: int,
    rows: Pointer,
    grad_bias: Pointer,
    area: int,
) -> None:
    """Backpropagate `grad * factor` through `_gather`."""
    for channel in range(0, HEAD_DIM, LANES):
        total = broadcast(0)
        for slot in range(area):
            value = load(grad + (slot * HEAD_DIM + channel)) * factor
            total += value
            if rows[slot] >= 0:
                store(grad_tokens + (rows[slot] * stride + channel), value)
        accumulate(grad_bias + channel, total)


@jit
def attention_backward(
    task: int,
    memory: Pointer,
    qkv: Pointer,
    qkv_bias: Pointer,
    table: Pointer,
    logit_scale: Pointer,
    slot_rows: Pointer,
    slot_regions: Pointer,
    grad_output: Pointer,
    grad_qkv: Pointer,
    qkv_bias_sums: Pointer,
    table_sums: Pointer,
    logit_scale_sums: Pointer,
    scale: float,
    sizes: Sizes,
) -> None:
    group, head = divmod(task, sizes.heads)
    scratch = _prepare_scratch(memory, sizes, table + head)
    channels, offset, area = sizes.heads * HEAD_DIM, head * HEAD_DIM, scratch.area
    factor = scale * logit_scale[head] if sizes.is_cosine else scale
    fill_zeros(scratch.grad_bias.values, area * scratch.grad_bias.row_stride)
    for window in get_share(sizes.window_count, group, sizes.group_count):
        rows, regions = slot_rows + window * area, slot_regions + window * round_up(area, LANES)
        _load_window(scratch, qkv + offset, qkv_bias + offset, rows, sizes)
        _gather(
            grad_output + offset,
            channels,
            rows,
            (broadcast(0), broadcast(0)),
            scratch.per_query,
            area,
        )
        for start in range(0, area, QUERY_BLOCK):
            count = _compute_weights(scratch, regions, factor, start)
            _backpropagate_block(scratch, start, count)
        if sizes.is_cosine:
            _backpropagate_norm(scratch.grad_k, scratch.k, scratch.k_inverse_norms, area)
            logit_scale_sums[task] += scale * _backpropagate_norm(
                scratch.per_query, scratch.q, scratch.q_inverse_norms, area
            )
        for part, grad in enumerate((scratch.per_query, scratch.grad_k, scratch.grad_v)):
            part_factor, column = factor if part < 2 else 1, part * channels + offset
            grad_bias = qkv_bias_sums + (group * 3 * channels + column)
            _scatter_gradient(
                grad, part_factor, grad_qkv + column, 3 * channels, rows, grad_bias, area
            )
    table_size = (2 * sizes.table_window - 1) ** 2 * sizes.heads
    _exchange_with_table(scratch.grad_bias, table_sums + (group * table_size + head), sizes, True)
