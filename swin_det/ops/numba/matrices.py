"""Products and transposes of small float32 matrices, for use inside kernels.

The functions are inlined, so that constant strides become constant addresses.
"""

from typing import NamedTuple

from swin_det.ops.numba import LANES
from swin_det.ops.numba.simd import (
    Pointer,
    Vector,
    broadcast,
    inline,
    load,
    store,
    transpose_4x4,
)

TILE_ROWS = 6  # With AVX2, six vectors of sums and their operands fill the registers.

Tile = tuple[Vector, ...]


class Matrix(NamedTuple):
    """A view whose element (i, j) is `values[i * row_stride + j * column_stride]`."""

    values: Pointer
    row_stride: int
    column_stride: int


@inline
def transpose(matrix: Matrix) -> Matrix:
    return Matrix(matrix.values, matrix.column_stride, matrix.row_stride)


@inline
def locate(matrix: Matrix, row: int, column: int) -> Pointer:
    """Return a pointer to an element."""
    return matrix.values + (row * matrix.row_stride + column * matrix.column_stride)


@inline
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@inline
def copy_transposed(source: Matrix, target: Matrix, rows: int, columns: int) -> None:
    """Transpose `(rows, columns)` values, with `rows` rounded up to `LANES`."""
    for row in range(0, round_up(rows, LANES), 4):
        for column in range(0, columns, 4):
            block, transposed = locate(source, row, column), locate(target, column, row)
            transpose_4x4(block, source.row_stride, transposed, target.row_stride)


@inline
def add_tile(sums: Tile, a: Matrix, b: Pointer, b_stride: int, depth: int) -> Tile:
    """Return `sums + a @ b`, where `a` is `(TILE_ROWS, depth)` and `b` is `(depth, LANES)`."""
    sum0, sum1, sum2, sum3, sum4, sum5 = sums
    for index in range(depth):
        vector, scalars = load(b + index * b_stride), locate(a, 0, index)
        sum0 += scalars[0] * vector
        sum1 += scalars[a.row_stride] * vector
        sum2 += scalars[2 * a.row_stride] * vector
        sum3 += scalars[3 * a.row_stride] * vector
        sum4 += scalars[4 * a.row_stride] * vector
        sum5 += scalars[5 * a.row_stride] * vector
    return sum0, sum1, sum2, sum3, sum4, sum5


@inline
def multiply(
    a: Matrix, b: Matrix, output: Matrix, rows: int, depth: int, columns: int, adds: int
) -> None:
    """Write `a @ b` to `output` or, if `adds`, add it.

    `rows` is rounded up to `TILE_ROWS` and `columns` to `LANES`. Only `a` may be transposed.
    """
    for row in range(0, rows, TILE_ROWS):
        for column in range(0, columns, LANES):
            zeros, left = broadcast(0), Matrix(locate(a, row, 0), a.row_stride, a.column_stride)
            sums = zeros, zeros, zeros, zeros, zeros, zeros
            sums = add_tile(sums, left, locate(b, 0, column), b.row_stride, depth)
            for index in range(TILE_ROWS):
                target = locate(output, row + index, column)
                store(target, load(target) + sums[index] if adds else sums[index])
