# mypy: allow-untyped-defs
"""The window attention kernels. None uses atomics, so results repeat exactly.

`single_tile_*` serve a window that fits one tile. Their grid is (heads, groups): a program takes
every `groups`-th window, so the position bias and its gradient stay in registers.

`tiled_*` serve larger windows. Forward is an online softmax. Backward sums the logit gradients over
keys, over queries and over windows, in three kernels that each recompute them.
"""

import triton
import triton.language as tl

from swin_det.ops.triton.attention_tiles import (
    HEAD_DIM,
    KEY,
    QUERY,
    VALUE,
    compute_logits,
    get_head,
    get_layout,
    get_slots,
    load_features,
    load_position_bias,
    load_qkv,
    load_scale,
    load_statistic,
    locate_tokens,
    locate_window,
    matmul,
    normalize,
    normalize_backward,
    store_features,
    store_grad_logits,
    store_grad_qkv,
    store_grad_qkv_bias,
    store_grad_scale,
    store_statistic,
)

# Sizes are run-time values, so one binary serves every image, stage, window and shift.
kernel = triton.jit(
    do_not_specialize=["batch", "height", "width", "heads", "window", "shift", "full_bias_grad"]
)


@kernel
def single_tile_forward(
    output,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    layout = get_layout(batch, height, width, window, shift)
    head = get_head(tl.program_id(0), heads)
    factor = load_scale(logit_scale, scale, head, COSINE)
    slots = get_slots(window, 0, TILE)
    bias = load_position_bias(table, window, head, slots, slots, False)

    for index in range(tl.program_id(1), layout.window_count, tl.num_programs(1)):
        origin = locate_window(layout, index)
        tokens = locate_tokens(layout, origin, slots)
        q = load_qkv(qkv, qkv_bias, head, tokens, QUERY)
        k = load_qkv(qkv, qkv_bias, head, tokens, KEY)
        logits = compute_logits(q, k, factor, bias, layout, origin, slots, slots, COSINE, DOT)
        exps = tl.exp2(logits - tl.max(logits, 1)[:, None])
        v = load_qkv(qkv, qkv_bias, head, tokens, VALUE)
        store_features(output, head, tokens, matmul(exps, v, DOT) * (1 / tl.sum(exps, 1))[:, None])


@kernel
def single_tile_backward(
    grad_output, grad_qkv, channel_sums, logit_sums, full_bias_grad,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(1)
    layout = get_layout(batch, height, width, window, shift)
    head = get_head(tl.program_id(0), heads)
    factor = load_scale(logit_scale, scale, head, COSINE)
    slots = get_slots(window, 0, TILE)
    bias = load_position_bias(table, window, head, slots, slots, False)
    grad_bias = tl.zeros((TILE, TILE), tl.float32)
    grad_scale = tl.zeros((TILE,), tl.float32)
    # Padded queries have no gradient, and the gradients of a whole window's keys sum to zero. So
    # the query bias and the key bias never both have a gradient, and share registers.
    grad_qk_bias = tl.zeros((TILE // 16, 8, HEAD_DIM), tl.float32)
    grad_v_bias = tl.zeros((TILE // 16, 8, HEAD_DIM), tl.float32)

    for index in range(group, layout.window_count, tl.num_programs(1)):
        origin = locate_window(layout, index)
        tokens = locate_tokens(layout, origin, slots)
        q = load_qkv(qkv, qkv_bias, head, tokens, QUERY)
        k = load_qkv(qkv, qkv_bias, head, tokens, KEY)
        q_normalized = normalize(q, COSINE)
        k_normalized = normalize(k, COSINE)
        logits = compute_logits(q, k, factor, bias, layout, origin, slots, slots, COSINE, DOT)
        exps = tl.exp2(logits - tl.max(logits, 1)[:, None])
        weights = exps * (1 / tl.sum(exps, 1))[:, None]

        grad_out = load_features(grad_output, head, tokens)
        grad_v = matmul(tl.trans(weights), grad_out, DOT)
        grad_v_bias += store_grad_qkv(grad_qkv, head, tokens, VALUE, grad_v, full_bias_grad)

        v = load_qkv(qkv, qkv_bias, head, tokens, VALUE)
        grad_weights = matmul(grad_out, tl.trans(v), DOT)
        grad_logits = weights * (grad_weights - tl.sum(weights * grad_weights, 1)[:, None])
        grad_bias += grad_logits
        grad_logits = grad_logits.to(q.dtype)

        grad_acc = matmul(grad_logits, k_normalized.vectors, DOT)
        grad_q, scale_terms = normalize_backward(q_normalized, grad_acc, factor, COSINE)
        grad_qk_bias += store_grad_qkv(grad_qkv, head, tokens, QUERY, grad_q, full_bias_grad)
        grad_scale += scale_terms

        grad_acc = matmul(tl.trans(grad_logits), q_normalized.vectors, DOT)
        grad_k = normalize_backward(k_normalized, grad_acc, factor, COSINE)[0]
        terms = store_grad_qkv(grad_qkv, head, tokens, KEY, grad_k, full_bias_grad)
        if not COSINE:
            grad_qk_bias += tl.where(full_bias_grad == 0, terms, 0.0)

    store_grad_logits(logit_sums, group, head, TILE, slots, slots, grad_bias)
    is_query = full_bias_grad != 0
    store_grad_qkv_bias(channel_sums, group, head, QUERY, tl.where(is_query, grad_qk_bias, 0.0))
    store_grad_qkv_bias(channel_sums, group, head, KEY, tl.where(is_query, 0.0, grad_qk_bias))
    store_grad_qkv_bias(channel_sums, group, head, VALUE, grad_v_bias)
    store_grad_scale(channel_sums, group, head, grad_scale)


@triton.jit
def locate_program(layout, heads, TILE: tl.constexpr):
    """Return this program's head, window and slots, in a flat (windows, tiles, heads) grid."""
    head = get_head(tl.program_id(0) % heads, heads)
    tile = tl.program_id(0) // heads
    tile_count = (layout.window * layout.window + TILE - 1) // TILE
    origin = locate_window(layout, tile // tile_count)
    return head, origin, get_slots(layout.window, tile % tile_count * TILE, TILE)


@triton.jit
def compute_grad_logits(logits, grad_out, v, log_sum, delta, DOT: tl.constexpr):
    """`delta` is each query's sum over keys of weight times the weight's gradient."""
    weights = tl.exp2(logits - log_sum[:, None])
    return weights * (matmul(grad_out, tl.trans(v), DOT) - delta[:, None])


@kernel
def tiled_forward(
    output, log_sums,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    layout = get_layout(batch, height, width, window, shift)
    head, origin, queries = locate_program(layout, heads, TILE)
    factor = load_scale(logit_scale, scale, head, COSINE)
    query_tokens = locate_tokens(layout, origin, queries)
    q = load_qkv(qkv, qkv_bias, head, query_tokens, QUERY)
    row_max = tl.full((TILE,), float("-inf"), tl.float32)
    row_sum = tl.zeros((TILE,), tl.float32)
    acc = tl.zeros((TILE, HEAD_DIM), tl.float32)

    for start in range(0, window * window, TILE):
        keys = get_slots(window, start, TILE)
        key_tokens = locate_tokens(layout, origin, keys)
        k = load_qkv(qkv, qkv_bias, head, key_tokens, KEY)
        v = load_qkv(qkv, qkv_bias, head, key_tokens, VALUE)
        bias = load_position_bias(table, window, head, queries, keys, True)
        logits = compute_logits(q, k, factor, bias, layout, origin, queries, keys, COSINE, DOT)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        rescale = tl.exp2(row_max - new_max)
        exps = tl.exp2(logits - new_max[:, None])
        row_sum = row_sum * rescale + tl.sum(exps, 1)
        acc = acc * rescale[:, None] + matmul(exps, v, DOT)
        row_max = new_max

    store_features(output, head, query_tokens, acc * (1 / row_sum)[:, None])
    store_statistic(log_sums, head, query_tokens, row_max + tl.log2(row_sum))


@kernel
def tiled_backward_queries(
    grad_output, output, log_sums, deltas, grad_qkv, channel_sums, full_bias_grad,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Runs first: it writes the `deltas` that the other two read."""
    layout = get_layout(batch, height, width, window, shift)
    head, origin, queries = locate_program(layout, heads, TILE)
    factor = load_scale(logit_scale, scale, head, COSINE)
    query_tokens = locate_tokens(layout, origin, queries)
    q = load_qkv(qkv, qkv_bias, head, query_tokens, QUERY)
    grad_out = load_features(grad_output, head, query_tokens)
    log_sum = load_statistic(log_sums, head, query_tokens, float("inf"))
    delta = tl.sum(grad_out.to(tl.float32) * load_features(output, head, query_tokens), 1)
    store_statistic(deltas, head, query_tokens, delta)
    grad_acc = tl.zeros((TILE, HEAD_DIM), tl.float32)

    for start in range(0, window * window, TILE):
        keys = get_slots(window, start, TILE)
        key_tokens = locate_tokens(layout, origin, keys)
        k = load_qkv(qkv, qkv_bias, head, key_tokens, KEY)
        v = load_qkv(qkv, qkv_bias, head, key_tokens, VALUE)
        bias = load_position_bias(table, window, head, queries, keys, True)
        logits = compute_logits(q, k, factor, bias, layout, origin, queries, keys, COSINE, DOT)
        grad_logits = compute_grad_logits(logits, grad_out, v, log_sum, delta, DOT)
        grad_acc += matmul(grad_logits, normalize(k, COSINE).vectors, DOT)

    row = tl.program_id(0) // heads
    grad_q, scale_terms = normalize_backward(normalize(q, COSINE), grad_acc, factor, COSINE)
    terms = store_grad_qkv(grad_qkv, head, query_tokens, QUERY, grad_q, full_bias_grad)
    store_grad_qkv_bias(channel_sums, row, head, QUERY, terms)
    store_grad_scale(channel_sums, row, head, scale_terms)


@kernel
def tiled_backward_keys(
    grad_output, log_sums, deltas, grad_qkv, channel_sums, full_bias_grad,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Works on transposed logits, which feed both matrix multiplications from registers."""
    layout = get_layout(batch, height, width, window, shift)
    head, origin, keys = locate_program(layout, heads, TILE)
    factor = load_scale(logit_scale, scale, head, COSINE)
    key_tokens = locate_tokens(layout, origin, keys)
    k = load_qkv(qkv, qkv_bias, head, key_tokens, KEY)
    v = load_qkv(qkv, qkv_bias, head, key_tokens, VALUE)
    grad_acc = tl.zeros((TILE, HEAD_DIM), tl.float32)
    grad_v = tl.zeros((TILE, HEAD_DIM), tl.float32)

    for start in range(0, window * window, TILE):
        queries = get_slots(window, start, TILE)
        query_tokens = locate_tokens(layout, origin, queries)
        q = load_qkv(qkv, qkv_bias, head, query_tokens, QUERY)
        grad_out = load_features(grad_output, head, query_tokens)
        log_sum = load_statistic(log_sums, head, query_tokens, float("inf"))
        delta = load_statistic(deltas, head, query_tokens, 0.0)
        bias = tl.trans(load_position_bias(table, window, head, queries, keys, True))
        logits = compute_logits(k, q, factor, bias, layout, origin, keys, queries, COSINE, DOT)
        weights = tl.exp2(logits - log_sum[None, :])
        grad_v += matmul(weights, grad_out, DOT)
        grad_logits = weights * (matmul(v, tl.trans(grad_out), DOT) - delta[None, :])
        grad_acc += matmul(grad_logits, normalize(q, COSINE).vectors, DOT)

    row = tl.program_id(0) // heads
    grad_k = normalize_backward(normalize(k, COSINE), grad_acc, factor, COSINE)[0]
    terms = store_grad_qkv(grad_qkv, head, key_tokens, KEY, grad_k, full_bias_grad)
    store_grad_qkv_bias(channel_sums, row, head, KEY, tl.zeros_like(terms) if COSINE else terms)
    terms = store_grad_qkv(grad_qkv, head, key_tokens, VALUE, grad_v, full_bias_grad)
    store_grad_qkv_bias(channel_sums, row, head, VALUE, terms)


@kernel
def tiled_backward_bias(
    grad_output, log_sums, deltas, logit_sums,
    qkv, qkv_bias, table, logit_scale, scale, batch, height, width, heads, window, shift,
    TILE: tl.constexpr, COSINE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """The grid is (heads, pairs of tiles, groups). A program takes every `groups`-th window."""
    group = tl.program_id(2)
    layout = get_layout(batch, height, width, window, shift)
    head = get_head(tl.program_id(0), heads)
    factor = load_scale(logit_scale, scale, head, COSINE)
    tile_count = (window * window + TILE - 1) // TILE
    queries = get_slots(window, tl.program_id(1) // tile_count * TILE, TILE)
    keys = get_slots(window, tl.program_id(1) % tile_count * TILE, TILE)
    bias = load_position_bias(table, window, head, queries, keys, True)
    grad_bias = tl.zeros((TILE, TILE), tl.float32)

    for index in range(group, layout.window_count, tl.num_programs(2)):
        origin = locate_window(layout, index)
        query_tokens = locate_tokens(layout, origin, queries)
        key_tokens = locate_tokens(layout, origin, keys)
        q = load_qkv(qkv, qkv_bias, head, query_tokens, QUERY)
        k = load_qkv(qkv, qkv_bias, head, key_tokens, KEY)
        v = load_qkv(qkv, qkv_bias, head, key_tokens, VALUE)
        grad_out = load_features(grad_output, head, query_tokens)
        log_sum = load_statistic(log_sums, head, query_tokens, float("inf"))
        delta = load_statistic(deltas, head, query_tokens, 0.0)
        logits = compute_logits(q, k, factor, bias, layout, origin, queries, keys, COSINE, DOT)
        grad_bias += compute_grad_logits(logits, grad_out, v, log_sum, delta, DOT)

    store_grad_logits(logit_sums, group, head, tile_count * TILE, queries, keys, grad_bias)


@triton.jit(do_not_specialize=["heads", "window", "side"])
def bias_table_backward(grad_table, grad_logits, heads, window, side, OFFSETS: tl.constexpr):
    """Sum `(heads, side, side)` logit gradients by offset. The grid is (heads, offset tiles)."""
    head, span = tl.program_id(0), 2 * window - 1
    offsets = tl.program_id(1) * OFFSETS + tl.arange(0, OFFSETS)
    matrix = grad_logits + head * side * side
    total = tl.zeros((OFFSETS, 64), tl.float32)
    for start in range(0, window * window, 64):
        queries = get_slots(window, start, 64)
        row = queries.row[None, :] - (offsets // span - (window - 1))[:, None]
        column = queries.column[None, :] - (offsets % span - (window - 1))[:, None]
        is_key = (row >= 0) & (row < window) & (column >= 0) & (column < window)
        pointers = matrix + queries.index[None, :] * side + row * window + column
        total += tl.load(pointers, is_key & queries.in_window[None, :], 0.0)
    tl.store(grad_table + offsets * heads + head, tl.sum(total, 1), offsets < span * span)
