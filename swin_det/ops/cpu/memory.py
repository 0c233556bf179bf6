"""Allocating large CPU matrices, and gathering, scattering and transposing their rows."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.policy import get_policy

_MAX_HEAP_BLOCK_BYTES = (32 << 20) - (1 << 16)
_CACHE_LINE_BYTES = 64
_WIDEST_DTYPE = torch.complex128
_TRANSPOSE_BLOCK_COUNT = 8


@functools.cache
def raise_trim_threshold() -> None:
    """Allocate and free one untouched block, of the largest size that glibc adapts to.

    glibc returns free memory to the system once that exceeds twice the largest block freed so
    far. With a lower threshold, each chunk would fault its pages in again.
    """
    np.empty(_MAX_HEAP_BLOCK_BYTES, np.uint8)


def empty_rows(rows: int, columns: int, like: Tensor) -> Tensor:
    """Return an uninitialized `(rows, columns)` CPU matrix of `like`'s dtype.

    NumPy requests huge pages from Linux and torch does not. Faulting a large matrix in by 4 kB
    pages takes longer than filling it.
    """
    size = rows * columns * like.element_size()
    if size < get_policy().min_huge_page_bytes:
        return like.new_empty(rows, columns)
    buffer = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    aligned = torch.from_numpy(buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:size])
    return like.new_empty(0).set_(aligned.untyped_storage(), 0, (rows, columns), (columns, 1))


def round_row_count(row_count: int) -> int:
    """Round `row_count` up to a multiple of about its square root.

    oneDNN generates and caches code for every shape, at up to 2 ms and 0.5 MB each. With rounded
    counts, new image sizes soon reuse cached shapes.
    """
    return row_count + -row_count % (1 << row_count.bit_length() // 2)


def take_rows(matrix: Tensor, rows: Tensor, row_count: int) -> Tensor:
    """Return `matrix[rows]`, followed by rows of zeros up to `row_count`."""
    padding = row_count - len(rows)
    if not padding:
        return matrix.index_select(0, rows)
    output = matrix.index_select(0, F.pad(rows, (0, padding)))
    output[len(rows) :] = 0
    return output


def put_rows(matrix: Tensor, rows: Tensor, values: Tensor) -> None:
    """Assign `matrix[rows] = values[: len(rows)]`.

    Torch copies one element at a time, so aligned rows are viewed as the widest dtype.
    """
    values = values[: len(rows)].to(matrix.dtype).contiguous()
    counts = matrix.shape[1], values.stride(0), values.storage_offset()
    if all(count * matrix.element_size() % _WIDEST_DTYPE.itemsize == 0 for count in counts):
        matrix, values = matrix.view(_WIDEST_DTYPE), values.view(_WIDEST_DTYPE)
    matrix[rows] = values


def transpose_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()`. Torch transposes with SIMD only in `channel_shuffle`."""
    rows, columns = matrix.shape
    if columns % _TRANSPOSE_BLOCK_COUNT:
        return matrix.T.contiguous()
    blocks = matrix.unflatten(1, (_TRANSPOSE_BLOCK_COUNT, -1)).transpose(0, 1).contiguous()
    pixels = blocks.view(1, _TRANSPOSE_BLOCK_COUNT, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, rows).permute(0, 2, 3, 1).reshape(columns, rows)
