"""Partitioning feature maps into padded, shifted windows.

Padding, rolling and partitioning are one index: a token's *slot* is its position in the
concatenation of all windows. Slots that hold no token are padding.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.memory import put_rows, round_row_count, take_rows
from swin_det.ops.execution import is_capturing, is_traced
from swin_det.ops.numba import LANES
from swin_det.ops.torch_private import is_exporting

MASK_VALUE = -100.0
_MAX_CACHED_GRIDS = 64  # A backbone uses eight per input size.


class WindowGrid(NamedTuple):
    """The size of a batch of feature maps, and its window size and shift as (rows, columns)."""

    batch: int
    height: int
    width: int
    window: tuple[int, int]
    shift: tuple[int, int]


class MaskGroup(NamedTuple):
    """Consecutive windows and their shift mask: `(1 or window_count, 1, L, L)`, or None."""

    window_count: int
    mask: Tensor | None


class WindowPartition(NamedTuple):
    """The assignment of tokens to whole windows.

    Attributes:
        slots: each token's slot, or None if the tokens are in slot order with no padding.
        groups: the windows, grouped by shift mask.
        padding_slots: the slots that hold no token. Only CPU chunks list them.
    """

    slots: Tensor | None
    groups: tuple[MaskGroup, ...]
    padding_slots: Tensor | None = None


class WindowChunk(NamedTuple):
    """Some whole windows of a CPU batch, whose tokens are gathered into a matrix.

    Attributes:
        rows: the flattened batch's rows that the matrix holds: in order, if there is one chunk.
        padded_row_count: the matrix's rows. Those after `rows` are zeros and are in no window.
        slot_rows: `(windows, L)`, each slot's row of the matrix, or -1 for padding.
        slot_regions: `(windows, L rounded up)`. The shift mask separates slots whose values differ.
    """

    rows: Tensor
    padded_row_count: int
    partition: WindowPartition
    slot_rows: Tensor
    slot_regions: Tensor


def window_partition(tokens: Tensor, pad: Tensor, partition: WindowPartition, area: int) -> Tensor:
    """Scatter `(T, C)` tokens to `(windows * area, C)` slots, filling the others with `pad`."""
    slots, groups, padding_slots = partition
    if slots is None:
        return tokens
    if padding_slots is not None:
        return _Partition.apply(tokens, pad, slots, padding_slots)
    window_count = sum(group.window_count for group in groups)
    if is_exporting():  # ONNX Runtime gathers rows several times faster than it scatters them.
        numbers = torch.arange(1, slots.shape[0] + 1, device=slots.device)
        rows = slots.new_zeros(window_count * area).scatter(0, slots, numbers)
        return torch.cat([pad[None], tokens]).index_select(0, rows)
    return pad.expand(window_count * area, -1).index_copy(0, slots, tokens)


def window_reverse(windows: Tensor, partition: WindowPartition, row_count: int) -> Tensor:
    """Invert `window_partition`, for tokens that had `row_count` rows."""
    slots, _, padding_slots = partition
    if slots is None:
        return windows
    if padding_slots is not None:
        return _Reverse.apply(windows, slots, padding_slots, row_count)
    return windows.index_select(0, slots)


def get_partition(grid: WindowGrid, like: Tensor) -> WindowPartition:
    """Return the partition of a whole batch in row-major order, on `like`'s device."""
    if not is_traced(like):
        # A CUDA graph must own its tensors: the cache could free them between replays.
        build = _build_sorted_partition if is_capturing() else _get_sorted_partition
        return build(grid, like.device)
    # A traced graph cannot branch on sizes, so all windows form one group. Tracers specialize on
    # an axis of length one, which the extra window prevents.
    row_count, column_count = _count_windows(grid)
    window_count, mask = grid.batch * row_count * column_count + 1, None
    if any(grid.shift):
        mask_types = _get_mask_types(grid, window_count, like.device)
        mask = _build_masks(grid.window, grid.shift, like.device)[mask_types]
    return WindowPartition(_build_slots(grid, like.device), (MaskGroup(window_count, mask),))


def get_relative_position_index(window: tuple[int, int], table_window: int, like: Tensor) -> Tensor:
    """Return the `(L, L)` row of the bias table for each query and key, on `like`'s device."""
    build = build_relative_position_index if is_traced(like) or is_capturing() else _get_index
    return build(window, table_window, like.device)


def build_relative_position_index(
    window: tuple[int, int], table_window: int, device: torch.device
) -> Tensor:
    """Return a new tensor with the value of `get_relative_position_index`."""
    side = 2 * table_window - 1
    y, x = (torch.arange(size, device=device) for size in window)
    position = (y[:, None] * side + x).flatten()
    return (position + side * side // 2)[:, None] - position


def _count_windows(grid: WindowGrid) -> tuple[int, int]:
    rows, columns = grid.window
    return (grid.height + rows - 1) // rows, (grid.width + columns - 1) // columns


def _build_slots(grid: WindowGrid, device: torch.device) -> Tensor:
    """Return the `(N * H * W,)` slots, with the windows in row-major order."""
    (row_count, column_count), (rows, columns) = _count_windows(grid), grid.window
    y = torch.arange(grid.height, device=device) - grid.shift[0]
    x = torch.arange(grid.width, device=device) - grid.shift[1]
    y = torch.where(y < 0, y + row_count * rows, y)
    x = torch.where(x < 0, x + column_count * columns, x)
    area = rows * columns
    image_offsets = torch.arange(grid.batch, device=device) * (row_count * column_count * area)
    y_offsets = y // rows * (column_count * area) + y % rows * columns
    x_offsets = x // columns * area + x % columns
    slots = image_offsets[:, None, None] + y_offsets[None, :, None] + x_offsets[None, None, :]
    return slots.flatten()


def _get_mask_types(grid: WindowGrid, window_count: int, device: torch.device) -> Tensor:
    """Return each window's mask type: 0 interior, 1 right edge, 2 bottom edge, 3 both."""
    row_count, column_count = _count_windows(grid)
    index = torch.arange(window_count, device=device)
    row = index // column_count
    is_right = index - row * column_count == column_count - 1
    is_bottom = row - row // row_count * row_count == row_count - 1
    return is_right.long() + 2 * is_bottom.long()


def _build_masks(window: tuple[int, int], shift: tuple[int, int], device: torch.device) -> Tensor:
    """Return the shift mask of each type, `(4, 1, L, L)`."""
    rows, columns = window
    slot = torch.arange(rows * columns, device=device)
    wrapped_y = slot // columns >= rows - shift[0]
    wrapped_x = slot % columns >= columns - shift[1]
    masked_y, masked_x = wrapped_y[:, None] != wrapped_y, wrapped_x[:, None] != wrapped_x
    masked = torch.stack([torch.zeros_like(masked_x), masked_x, masked_y, masked_x | masked_y])
    return masked[:, None].float() * MASK_VALUE


def _build_sorted_partition(grid: WindowGrid, device: torch.device) -> WindowPartition:
    """Sort the windows by mask type, and within each type put the padded windows last."""
    (row_count, column_count), area = _count_windows(grid), grid.window[0] * grid.window[1]
    window_count = grid.batch * row_count * column_count
    slots = _build_slots(grid, device)
    window = slots // area
    token_counts = slots.new_zeros(window_count).index_add_(0, window, torch.ones_like(window))
    sort_key = (token_counts < area).long()
    groups = [MaskGroup(window_count, None)]
    if any(grid.shift):
        sort_key += 2 * _get_mask_types(grid, window_count, device)
        counts = ((row_count - 1) * (column_count - 1), row_count - 1, column_count - 1, 1)
        build = _build_masks if is_capturing() else _get_masks
        masks = (None, *build(grid.window, grid.shift, device)[1:, None])
        groups = [MaskGroup(grid.batch * n, m) for n, m in zip(counts, masks, strict=True) if n]
    offsets = sort_key.argsort(stable=True).argsort() - torch.arange(window_count, device=device)
    return WindowPartition(slots + (offsets * area).index_select(0, window), tuple(groups))


def _build_chunks(grid: WindowGrid, chunk_tokens: int) -> tuple[WindowChunk, ...]:
    """Split the windows of a CPU batch into equal chunks of about `chunk_tokens` tokens."""
    slots, groups, _ = _build_sorted_partition(grid, torch.device("cpu"))
    assert slots is not None
    window_count = sum(group.window_count for group in groups)
    area = grid.window[0] * grid.window[1]
    slot_rows = slots.new_full((window_count * area,), -1)
    slot_rows.index_copy_(0, slots, torch.arange(len(slots), device="cpu"))
    chunk_count = min(window_count, max(1, round(len(slots) / chunk_tokens)))
    chunks = []
    for index in range(chunk_count):
        start, stop = window_count * index // chunk_count, window_count * (index + 1) // chunk_count
        rows, chunk_groups = (
            slot_rows[start * area : stop * area],
            _slice_groups(groups, start, stop),
        )
        filled = slots if chunk_count == 1 else (rows >= 0).nonzero().flatten()
        chunks.append(_build_chunk(rows, filled, chunk_groups, area))
    return tuple(chunks)


def _build_chunk(
    batch_rows: Tensor, slots: Tensor, groups: tuple[MaskGroup, ...], area: int
) -> WindowChunk:
    """Build a chunk from each slot's row of the batch, and the `slots` of the chunk's own rows."""
    padding = (batch_rows < 0).nonzero().flatten()
    row_count = round_row_count(len(slots)) if len(padding) else len(slots)
    row_numbers = torch.arange(len(slots), device="cpu")
    is_ordered = not len(padding) and slots.equal(row_numbers)
    partition = WindowPartition(None if is_ordered else slots, groups, padding)
    slot_rows = torch.full_like(batch_rows, -1).index_copy_(0, slots, row_numbers)
    # A region is named by its first slot.
    no_regions = slots.new_zeros(1, area)
    regions = torch.cat(
        [(no_regions if mask is None else mask[0].argmax(-1)).expand(n, -1) for n, mask in groups]
    )
    regions = F.pad(regions.float(), (0, -area % LANES))
    return WindowChunk(batch_rows[slots], row_count, partition, slot_rows.view(-1, area), regions)


def _slice_groups(groups: tuple[MaskGroup, ...], start: int, stop: int) -> tuple[MaskGroup, ...]:
    """Return the parts of `groups` that cover the windows from `start` to `stop`."""
    sliced, offset = [], 0
    for window_count, mask in groups:
        overlap = min(stop, offset + window_count) - max(start, offset)
        if overlap > 0:
            sliced.append(MaskGroup(overlap, mask))
        offset += window_count
    return tuple(sliced)


def _cache_tensors(function: Callable[..., Any], max_size: int) -> Any:
    # Tensors created in inference mode could not be used by a later training step.
    return functools.lru_cache(max_size)(torch.inference_mode(False)(function))


get_window_chunks = _cache_tensors(_build_chunks, _MAX_CACHED_GRIDS)
_get_sorted_partition = _cache_tensors(_build_sorted_partition, _MAX_CACHED_GRIDS)
_get_masks = _cache_tensors(_build_masks, 8)
_get_index = _cache_tensors(build_relative_position_index, 8)
CACHES = (get_window_chunks, _get_sorted_partition, _get_masks, _get_index)


def clear_caches() -> None:
    """Free the cached indices and masks."""
    for cache in CACHES:
        cache.cache_clear()


class _Partition(torch.autograd.Function):
    """Writes each slot once and reads each gradient once, given the padding slots."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, pad: Tensor, slots: Tensor, padding: Tensor) -> Tensor:
        ctx.slots, ctx.padding, ctx.row_count = slots, padding, len(tokens)
        windows = tokens.new_empty(len(slots) + len(padding), len(pad))
        put_rows(windows, slots, tokens)
        put_rows(windows, padding, pad[None])
        return windows

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_pad = grad_output.index_select(0, ctx.padding).sum(0)
        return take_rows(grad_output, ctx.slots, ctx.row_count), grad_pad, None, None


class _Reverse(torch.autograd.Function):
    """Avoids the gradient of `index_select`, which zeroes every slot and then adds each row."""

    @staticmethod
    def forward(
        ctx: Any, windows: Tensor, slots: Tensor, padding: Tensor, row_count: int
    ) -> Tensor:
        ctx.slots, ctx.padding = slots, padding
        return take_rows(windows, slots, row_count)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        zeros = grad_output.new_zeros(grad_output.shape[1])
        return _Partition.apply(grad_output, zeros, ctx.slots, ctx.padding), None, None, None
