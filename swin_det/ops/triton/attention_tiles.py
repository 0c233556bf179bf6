# mypy: allow-untyped-defs
"""Device functions of the attention kernels: indexing, memory access and logits of one tile.

A *slot* is a position in a window, in row-major order. A *tile* is a range of slots; the last tile
of a window may extend beyond it. A *token* is what a slot of one window holds: a position of the
feature map, or padding. Padding, shift and partition are index arithmetic.

Logits are float32 and in base 2, since exp2 is one instruction. Their gradients are in base e.
Arguments carry no annotations, which Triton would read as types to cast to.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from swin_det.ops.portable_attention import KERNEL_HEAD_DIM
from swin_det.ops.triton.runtime import ALIGNMENT_BYTES
from swin_det.ops.windows import MASK_VALUE

HEAD_DIM = tl.constexpr(KERNEL_HEAD_DIM)
QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ROW_ALIGNMENT = tl.constexpr(ALIGNMENT_BYTES)
LOG2_E = tl.constexpr(1.4426950408889634)
SHIFT_MASK = tl.constexpr(MASK_VALUE * LOG2_E.value)
MAX_INVERSE_NORM = tl.constexpr(1e12)  # 1 / F.normalize's eps


class MapLayout(NamedTuple):
    height: tl.tensor
    width: tl.tensor
    window: tl.tensor
    shift: tl.tensor
    window_rows: tl.tensor
    window_columns: tl.tensor
    window_count: tl.tensor  # in the batch


class WindowOrigin(NamedTuple):
    image: tl.tensor
    top: tl.tensor
    left: tl.tensor
    wrapped_rows: tl.tensor  # how many the shift rolled from the top of the map
    wrapped_columns: tl.tensor


class Slots(NamedTuple):
    index: tl.tensor
    row: tl.tensor
    column: tl.tensor
    in_window: tl.tensor


class Tokens(NamedTuple):
    index: tl.tensor  # among the batch's positions
    in_map: tl.tensor


class Head(NamedTuple):
    index: tl.tensor
    count: tl.tensor
    channel_count: tl.tensor  # of all heads
    channels: tl.tensor  # of this head, (1, HEAD_DIM)


class Normalized(NamedTuple):
    vectors: tl.tensor
    inverse_norms: tl.tensor


@triton.jit
def get_layout(batch, height, width, window, shift):
    rows = (height + window - 1) // window
    columns = (width + window - 1) // window
    return MapLayout(height, width, window, shift, rows, columns, batch * rows * columns)


@triton.jit
def locate_window(layout, index):
    column = index % layout.window_columns
    row = index // layout.window_columns % layout.window_rows
    return WindowOrigin(
        index // layout.window_columns // layout.window_rows,
        row * layout.window + layout.shift,
        column * layout.window + layout.shift,
        tl.where(row == layout.window_rows - 1, layout.shift, 0),
        tl.where(column == layout.window_columns - 1, layout.shift, 0),
    )


@triton.jit
def divmod_window(index, window):
    """Compute divmod without a division per slot. Exact for windows up to 64."""
    row = (index * ((2**20 - 1) // window + 1)) >> 20
    return row, index - row * window


@triton.jit
def get_slots(window, start, TILE: tl.constexpr):
    index = start + tl.arange(0, TILE)
    row, column = divmod_window(index, window)
    return Slots(index, row, column, index < window * window)


@triton.jit
def locate_tokens(layout, origin, slots):
    padded_height = layout.window_rows * layout.window
    padded_width = layout.window_columns * layout.window
    y = origin.top + slots.row
    x = origin.left + slots.column
    y = tl.where(y < padded_height, y, y - padded_height)
    x = tl.where(x < padded_width, x, x - padded_width)
    in_map = slots.in_window & (y < layout.height) & (x < layout.width)
    return Tokens((origin.image * layout.height + y) * layout.width + x, in_map)


@triton.jit
def get_shift_regions(layout, origin, slots):
    """Return a label per slot. Slots with different labels were not adjacent before the shift."""
    # From the index, not the row and column: terms that are equal in every window would be
    # hoisted out of the loop over windows, into about 80 registers.
    index = slots.index + origin.wrapped_rows * layout.window
    row, column = divmod_window(index, layout.window)
    is_wrapped_row = row >= layout.window
    is_wrapped_column = column >= layout.window - origin.wrapped_columns
    return is_wrapped_row.to(tl.int32) * 2 + is_wrapped_column.to(tl.int32)


@triton.jit
def get_head(index, heads):
    channels = index * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    return Head(index, heads, heads * HEAD_DIM, channels)


@triton.jit
def get_row_pointer(array, row, row_length):
    """Rows are counted in 32 bits, but a large feature map has more values than that."""
    return array + row.to(tl.int64) * row_length


@triton.jit
def load_qkv(qkv, qkv_bias, head, tokens, PART: tl.constexpr):
    # Selecting the address, not the value, lets tiles be copied directly to shared memory.
    rows = get_row_pointer(qkv, tokens.index, 3 * head.channel_count)
    rows = tl.where(tokens.in_map, rows, qkv_bias)
    rows = tl.multiple_of(rows, ROW_ALIGNMENT)  # lost in `where`, and needed for vector loads
    return tl.load(rows[:, None] + (PART * head.channel_count + head.channels))


@triton.jit
def store_grad_qkv(grad_qkv, head, tokens, PART: tl.constexpr, tile, full_bias_grad):
    """Store the gradients of the map's tokens. Return the tile's terms of the bias gradient."""
    rows = get_row_pointer(grad_qkv, tokens.index, 3 * head.channel_count)
    pointers = rows[:, None] + (PART * head.channel_count + head.channels)
    tl.store(pointers, tile, tokens.in_map[:, None])
    terms = tl.where((tokens.in_map & (full_bias_grad == 0))[:, None], 0.0, tile)
    # In the tensor cores' layout, one thread holds rows r and r + 8: their sum needs no shuffle.
    return tl.sum(tl.reshape(terms, (tile.shape[0] // 16, 2, 8, HEAD_DIM)), 1)


@triton.jit
def get_partial_sums_row(channel_sums, row, head):
    """A row of `channel_sums` holds 3C terms of the qkv bias's gradient, then the logit scale's."""
    return get_row_pointer(channel_sums, row, 3 * head.channel_count + head.count)


@triton.jit
def store_grad_qkv_bias(channel_sums, row, head, PART: tl.constexpr, terms):
    pointers = get_partial_sums_row(channel_sums, row, head) + PART * head.channel_count
    tl.store(pointers + head.channels, tl.sum(tl.sum(terms, 0), 0)[None, :])


@triton.jit
def store_grad_scale(channel_sums, row, head, terms):
    pointer = get_partial_sums_row(channel_sums, row, head) + 3 * head.channel_count + head.index
    tl.store(pointer, tl.sum(terms, 0))


@triton.jit
def store_grad_logits(logit_sums, group, head, side, queries, keys, tile):
    """Store into a `(groups, heads, side, side)` array."""
    matrix = get_row_pointer(logit_sums, group * head.count + head.index, side * side)
    tl.store(matrix + queries.index[:, None] * side + keys.index[None, :], tile)


@triton.jit
def load_features(features, head, tokens):
    """Load from an `(N, H, W, C)` map. Padding reads as zero."""
    rows = get_row_pointer(features, tokens.index, head.channel_count)
    return tl.load(rows[:, None] + head.channels, tokens.in_map[:, None], 0.0)


@triton.jit
def store_features(features, head, tokens, tile):
    rows = get_row_pointer(features, tokens.index, head.channel_count)
    tl.store(rows[:, None] + head.channels, tile, tokens.in_map[:, None])


@triton.jit
def load_statistic(statistics, head, tokens, padding_value):
    """Load from an `(N, H, W, heads)` map."""
    pointers = get_row_pointer(statistics + head.index, tokens.index, head.count)
    return tl.load(pointers, tokens.in_map, padding_value)


@triton.jit
def store_statistic(statistics, head, tokens, values):
    pointers = get_row_pointer(statistics + head.index, tokens.index, head.count)
    tl.store(pointers, values, tokens.in_map)


@triton.jit
def load_scale(logit_scale, scale, head, COSINE: tl.constexpr):
    if COSINE:
        return tl.load(logit_scale + head.index)
    else:
        return tl.cast(scale, tl.float32)


@triton.jit
def load_position_bias(table, window, head, queries, keys, HEAD_MAJOR: tl.constexpr):
    """Load from `(offsets, heads)`, or its transpose. Keys beyond the window get no weight."""
    span = 2 * window - 1
    query_positions = tl.where(queries.in_window, queries.row * span + queries.column, 0)
    key_positions = tl.where(keys.in_window, keys.row * span + keys.column, 0)
    offsets = (query_positions + span * span // 2)[:, None] - key_positions[None, :]
    if HEAD_MAJOR:
        bias = tl.load(table + head.index * span * span + offsets)
    else:
        bias = tl.load(table + head.index + offsets * head.count)
    return tl.where(keys.in_window[None, :], bias * LOG2_E, float("-inf"))


@triton.jit
def get_inverse_norms(vectors):
    """Return zero for a zero vector, so that it gets no gradient."""
    values = vectors.to(tl.float32)
    squares = tl.sum(values * values, 1)
    inverse = tl.minimum(tl.rsqrt(tl.maximum(squares, 1e-30)), MAX_INVERSE_NORM)
    return tl.where(squares == 0, 0.0, inverse)


@triton.jit
def compute_logits(
    q, k, scale, bias, layout, origin, queries, keys, COSINE: tl.constexpr, DOT: tl.constexpr
):
    products = tl.dot(q, tl.trans(k), input_precision=DOT)
    if COSINE:
        # Dividing afterwards avoids rounding the unit vectors, which `scale` would amplify.
        products *= get_inverse_norms(k)[None, :]
        logits = products * (get_inverse_norms(q) * (scale * LOG2_E))[:, None] + bias
    else:
        logits = products * (scale * LOG2_E) + bias
    if origin.wrapped_rows + origin.wrapped_columns > 0:
        query_regions = get_shift_regions(layout, origin, queries)
        key_regions = get_shift_regions(layout, origin, keys)
        is_masked = query_regions[:, None] != key_regions[None, :]
        logits = tl.where(is_masked, logits + SHIFT_MASK, logits)
    return logits


@triton.jit
def matmul(left, right, DOT: tl.constexpr):
    """Multiply in the dtype of `right`, and accumulate in float32."""
    return tl.dot(left.to(right.dtype), right, input_precision=DOT)


@triton.jit
def normalize(vectors, COSINE: tl.constexpr):
    """Return queries or keys as they enter the logits."""
    if COSINE:
        inverse_norms = get_inverse_norms(vectors)
        return Normalized((vectors * inverse_norms[:, None]).to(vectors.dtype), inverse_norms)
    else:
        return Normalized(vectors, 1.0)


@triton.jit
def normalize_backward(normalized, grad_acc, scale, COSINE: tl.constexpr):
    """Return the gradient of queries or keys, and each token's term of the logit scale's.

    `grad_acc` is the logits' gradient times the other operand's normalized vectors.
    """
    if COSINE:
        dot = tl.sum(normalized.vectors * grad_acc, 1)
        # A clamped norm is constant.
        radial = tl.where(normalized.inverse_norms < MAX_INVERSE_NORM, dot, 0.0)
        tangent = grad_acc - normalized.vectors * radial[:, None]
        return tangent * (normalized.inverse_norms * scale)[:, None], dot
    else:
        return grad_acc * scale, tl.zeros((grad_acc.shape[0],), tl.float32)
