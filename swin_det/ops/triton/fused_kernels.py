# mypy: allow-untyped-defs
"""Kernels that make one pass over the rows of a feature map: norms, residual sums and GELU.

Values are loaded and stored in their own dtypes and are float32 in between, so casts need no pass.
A pointer that is None leaves its term out. Backward kernels loop over tiles, and each program
writes partial sums of the parameters' gradients.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Image sizes are run-time values, so they never cause a compilation.
kernel = triton.jit(do_not_specialize=["row_count", "height", "width"])


class Tile(NamedTuple):
    rows: tl.tensor  # (ROWS,)
    columns: tl.tensor  # (1, COLUMNS)
    offsets: tl.tensor
    row_mask: tl.tensor
    column_mask: tl.tensor
    mask: tl.tensor


@triton.jit
def get_tile(index, start, row_count, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = index * ROWS + tl.arange(0, ROWS)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    offsets = rows.to(tl.int64)[:, None] * channels + columns
    row_mask, column_mask = rows < row_count, columns < channels
    return Tile(rows, columns, offsets, row_mask, column_mask, row_mask[:, None] & column_mask)


@triton.jit
def load_tile(matrix, tile):
    return tl.load(matrix + tile.offsets, tile.mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(matrix, tile, values):
    tl.store(matrix + tile.offsets, values, tile.mask)


@triton.jit
def load_vector(vector, tile):
    """Load one value per column, for every row: a single row would get another register layout."""
    columns = tl.broadcast_to(tile.columns, tile.mask.shape)
    return tl.load(vector + columns, tile.column_mask, 0.0).to(tl.float32)


@triton.jit
def store_partial_sum(partial_sums, index, terms, CHANNELS: tl.constexpr):
    """Store the column sums of `terms` as row `index` of `partial_sums`."""
    columns = tl.arange(0, terms.shape[1])
    tl.store(partial_sums + index * CHANNELS + columns, tl.sum(terms, 0), columns < CHANNELS)


@triton.jit
def locate_patches(tile, height, width, CHANNELS: tl.constexpr):
    """Return the `(ROWS, 4, COLUMNS / 4)` offsets and mask of each row's 2×2 input tokens."""
    patch_rows, patch_columns = (height + 1) // 2, (width + 1) // 2
    corners = tl.arange(0, 4)[None, :]
    image = (tile.rows // patch_columns // patch_rows)[:, None]
    y = (tile.rows // patch_columns % patch_rows * 2)[:, None] + corners // 2
    x = (tile.rows % patch_columns * 2)[:, None] + corners % 2
    tokens = (image * height + y).to(tl.int64) * width + x
    in_map = tile.row_mask[:, None] & (y < height) & (x < width)
    channels = tl.arange(0, tile.columns.shape[1] // 4)[None, None, :]
    offsets = tokens[:, :, None] * (CHANNELS // 4) + channels
    return offsets, in_map[:, :, None] & (channels < CHANNELS // 4)


@triton.jit
def load_input(x, tile, height, width, CHANNELS: tl.constexpr, MERGE: tl.constexpr):
    """Load rows of `x` or, with `MERGE`, its zero-padded 2×2 patches in `nn.Unfold`'s order."""
    if MERGE:
        offsets, mask = locate_patches(tile, height, width, CHANNELS)
        patches = tl.permute(tl.load(x + offsets, mask, 0.0), (0, 2, 1))
        return tl.reshape(patches, tile.mask.shape).to(tl.float32)
    else:
        return load_tile(x, tile)


@triton.jit
def store_grad_input(
    grad_x, tile, grad, height, width, CHANNELS: tl.constexpr, MERGE: tl.constexpr
):
    if MERGE:
        offsets, mask = locate_patches(tile, height, width, CHANNELS)
        patches = tl.reshape(grad, (grad.shape[0], grad.shape[1] // 4, 4))
        tl.store(grad_x + offsets, tl.permute(patches, (0, 2, 1)), mask)
    else:
        store_tile(grad_x, tile, grad)


@triton.jit
def load_drop_path_scale(noise, keep_prob, tile, sample_rows):
    """Return `(ROWS, 1)` scales. With `keep_prob` = 1, `noise` is not read."""
    keep = tl.full(tile.rows.shape, keep_prob, tl.float32)
    values = tl.load(noise + tile.rows // sample_rows, tile.row_mask & (keep < 1), 0.0)
    return tl.where(keep + values >= 1, 1 / keep, 0.0)[:, None]


@triton.jit
def get_row_means(values, CHANNELS: tl.constexpr):
    return tl.sum(values, 1)[:, None] * (1.0 / CHANNELS)


@triton.jit
def standardize(values, tile, eps, CHANNELS: tl.constexpr):
    """Return rows of zero mean and unit variance, and their inverse standard deviations."""
    centered = tl.where(tile.mask, values - get_row_means(values, CHANNELS), 0.0)
    inverse_std = tl.rsqrt(get_row_means(centered * centered, CHANNELS) + eps)
    return centered * inverse_std, inverse_std


@triton.jit
def standardize_backward(grad, standardized, inverse_std, CHANNELS: tl.constexpr):
    projection = standardized * get_row_means(grad * standardized, CHANNELS)
    return (grad - get_row_means(grad, CHANNELS) - projection) * inverse_std


@kernel
def add_norm_forward(
    x, branch, branch_bias, noise, weight, bias, total, output,
    keep_prob, eps, row_count, height, width,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MERGE: tl.constexpr,
):  # fmt: skip
    """Compute `total = x + drop_path(branch + branch_bias)` and `output = norm(total)`."""
    tile = get_tile(tl.program_id(0), 0, row_count, CHANNELS, ROWS, COLUMNS)
    values = load_input(x, tile, height, width, CHANNELS, MERGE)
    if branch is not None:
        scale = load_drop_path_scale(noise, keep_prob, tile, height * width)
        values += scale * (load_tile(branch, tile) + load_vector(branch_bias, tile))
        # Normalize the rounded sum, which is what backward reads.
        values = values.to(total.dtype.element_ty)
        store_tile(total, tile, values)
        values = values.to(tl.float32)
    if weight is not None:
        values = standardize(values, tile, eps, CHANNELS)[0]
        values = values * load_vector(weight, tile) + load_vector(bias, tile)
    if output is not None:
        store_tile(output, tile, values)


@kernel
def add_norm_backward(
    partial_sums, total, noise, weight, bias, grad_total, grad_output, grad_x, grad_branch, output,
    keep_prob, eps, row_count, height, width,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MERGE: tl.constexpr,
):  # fmt: skip
    """Also recompute `output`. `partial_sums` is (programs, [weight, bias, branch_bias], C)."""
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_branch_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.program_id(0), (row_count + ROWS - 1) // ROWS, tl.num_programs(0)):
        tile = get_tile(index, 0, row_count, CHANNELS, ROWS, COLUMNS)
        # All loads come first, so that their latencies overlap.
        if grad_total is not None:
            grad_residual = load_tile(grad_total, tile)
        if grad_branch is not None:
            scale = load_drop_path_scale(noise, keep_prob, tile, height * width)
        if grad_output is None:
            grad = grad_residual
        else:
            grad = load_tile(grad_output, tile)
            values = load_input(total, tile, height, width, CHANNELS, MERGE)
            if weight is not None:
                standardized, inverse_std = standardize(values, tile, eps, CHANNELS)
                gamma = load_vector(weight, tile)
                values = standardized * gamma + load_vector(bias, tile)
                grad_weight += grad * standardized
                grad_bias += grad
                grad = standardize_backward(grad * gamma, standardized, inverse_std, CHANNELS)
            if output is not None:
                store_tile(output, tile, values)
            if grad_total is not None:
                grad += grad_residual
            store_grad_input(grad_x, tile, grad, height, width, CHANNELS, MERGE)
        if grad_branch is not None:
            grad_branch_bias += scale * grad
            store_tile(grad_branch, tile, scale * grad)

    store_partial_sum(partial_sums, 3 * tl.program_id(0), grad_weight, CHANNELS)
    store_partial_sum(partial_sums, 3 * tl.program_id(0) + 1, grad_bias, CHANNELS)
    store_partial_sum(partial_sums, 3 * tl.program_id(0) + 2, grad_branch_bias, CHANNELS)


@kernel
def norm_add_forward(
    x, branch, branch_bias, noise, weight, bias, total, total_copy,
    keep_prob, eps, row_count, height, width,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute `total = x + drop_path(norm(branch + branch_bias))`, and a copy in another dtype."""
    tile = get_tile(tl.program_id(0), 0, row_count, CHANNELS, ROWS, COLUMNS)
    residual = load_tile(x, tile)
    scale = load_drop_path_scale(noise, keep_prob, tile, height * width)
    values = load_tile(branch, tile) + load_vector(branch_bias, tile)
    values = standardize(values, tile, eps, CHANNELS)[0]
    values = residual + scale * (values * load_vector(weight, tile) + load_vector(bias, tile))
    store_tile(total, tile, values)
    if total_copy is not None:
        store_tile(total_copy, tile, values)


@kernel
def norm_add_backward(
    partial_sums, branch, branch_bias, noise, weight, grad_total, grad_copy, grad_x, grad_branch,
    keep_prob, eps, row_count, height, width,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`partial_sums` is (programs, [weight, bias, branch_bias], C)."""
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_branch_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.program_id(0), (row_count + ROWS - 1) // ROWS, tl.num_programs(0)):
        tile = get_tile(index, 0, row_count, CHANNELS, ROWS, COLUMNS)
        values = load_tile(branch, tile) + load_vector(branch_bias, tile)
        scale = load_drop_path_scale(noise, keep_prob, tile, height * width)
        grad = load_tile(grad_total, tile)
        if grad_copy is not None:
            grad += load_tile(grad_copy, tile)
            store_tile(grad_x, tile, grad)
        grad *= scale
        standardized, inverse_std = standardize(values, tile, eps, CHANNELS)
        grad_weight += grad * standardized
        grad_bias += grad
        grad *= load_vector(weight, tile)
        grad = standardize_backward(grad, standardized, inverse_std, CHANNELS)
        grad_branch_bias += grad
        store_tile(grad_branch, tile, grad)

    store_partial_sum(partial_sums, 3 * tl.program_id(0), grad_weight, CHANNELS)
    store_partial_sum(partial_sums, 3 * tl.program_id(0) + 1, grad_bias, CHANNELS)
    store_partial_sum(partial_sums, 3 * tl.program_id(0) + 2, grad_branch_bias, CHANNELS)


@triton.jit
def compute_normal_distribution(x):
    """Return the standard normal CDF and density, which share one exponential.

    The CDF is formula 26.2.17 of Abramowitz and Stegun, with an absolute error under 7.5e-8. It
    takes half as many instructions as `erf`, with which GELU would not be memory-bound.
    """
    density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    root = tl.rsqrt(1 + 0.2316419 * tl.abs(x))
    t = root * root
    series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
    tail = density * (series + 0.319381530) * t
    return tl.where(x < 0, tail, 1 - tail), density


@kernel
def bias_gelu_forward(
    x, bias, output, row_count, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The grid is flat (row tiles, column tiles)."""
    column_tiles = (channels + COLUMNS - 1) // COLUMNS
    index, start = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * COLUMNS
    tile = get_tile(index, start, row_count, channels, ROWS, COLUMNS)
    values = load_tile(x, tile) + load_vector(bias, tile)
    store_tile(output, tile, values * compute_normal_distribution(values)[0])


@kernel
def bias_gelu_backward(
    x, bias, gradient, output, partial_sums,
    row_count, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Replace the output's `gradient` by that of `x`, and recompute `output`.

    The grid is (column tiles, groups of row tiles).
    """
    start, group = tl.program_id(0) * COLUMNS, tl.program_id(1)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(group, (row_count + ROWS - 1) // ROWS, tl.num_programs(1)):
        tile = get_tile(index, start, row_count, channels, ROWS, COLUMNS)
        values = load_tile(x, tile) + load_vector(bias, tile)
        grad = load_tile(gradient, tile)
        cdf, density = compute_normal_distribution(values)
        grad *= cdf + values * density
        grad_bias += grad
        store_tile(gradient, tile, grad)
        store_tile(output, tile, values * cdf)

    columns = start + tl.arange(0, COLUMNS)
    tl.store(partial_sums + group * channels + columns, tl.sum(grad_bias, 0), columns < channels)
