"""3×3 convolution on CPU by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

The map is cut into 4×4 tiles of output, each computed from a 6×6 patch of input. Patches and
filters are transformed so that the convolution becomes 36 independent matrix products. The
transforms are sparse weighted sums of whole pixels, which `embedding_bag` reads straight from a
channels-last map. Backward skips every tile whose gradient is zero, which is most of a pyramid
level that only sampled anchors and RoIs have read.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops import linear
from swin_det.ops.cpu.memory import empty_rows, put_rows
from swin_det.ops.execution import is_eager_cpu, is_traced

_TILE, _PATCH = 4, 6
# The textbook's points are 0, ±1 and ±2. These round several times less in float32, and are exact
# in binary.
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
_TILES_PER_CHUNK = 512
# Below these, transforming the filters or the patches costs more than the products save.
_MIN_TILES, _MIN_CHANNELS = 96, 128


def should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    """Return whether `winograd_conv3x3` is faster than torch's convolution for these tensors."""
    if not is_eager_cpu(x) or torch.is_autocast_enabled("cpu") or x.ndim != 4:
        return False
    batch, _, height, width = x.shape
    is_large = (
        batch * height * width >= _MIN_TILES * _TILE**2 and min(weight.shape[:2]) >= _MIN_CHANNELS
    )
    return is_large and x.dtype == weight.dtype and x.dtype in (torch.float32, torch.float64)


def winograd_conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)`, in channels-last memory."""
    return _Winograd.apply(x, weight, bias)


@torch.no_grad()
def map_conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """A function of each pixel (rows × C) of the convolution, whose own map is never made."""
    pixels, filters, output = flatten_pixels(x.detach()), _Filters(weight), None
    transforms = _get_transforms(x.dtype)
    for patches, tiles in _iter_chunks(x.shape):
        products = filters.multiply(transforms.patch.apply_to_pixels(pixels, patches))
        values = transforms.tile.apply_to_tiles(products).flatten(0, 1)
        values = function(values if bias is None else values.add_(bias))
        if output is None:
            output = empty_rows(len(pixels) + 1, values.shape[1], values)
        put_rows(output, _wrap_indices(tiles, output), values)
    assert output is not None
    return _unflatten_pixels(output, x)


def flatten_pixels(maps: Tensor) -> Tensor:
    """Return (N, C, H, W) as (N * H * W, C): a view, if the maps are channels-last."""
    return maps.permute(0, 2, 3, 1).contiguous().flatten(0, 2)


def flatten_pixels_for_gather(maps: Tensor) -> Tensor:
    """`flatten_pixels` for one of several consumers, whose gradients then add up in place."""
    return (
        _FlattenPixels.apply(maps)
        if maps.requires_grad and not is_traced(maps)
        else flatten_pixels(maps)
    )


class _FlattenPixels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        ctx.shape = maps.permute(0, 2, 3, 1).shape
        return flatten_pixels(maps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Autograd adds to a view by making a third map.
        return grad.reshape(ctx.shape).permute(0, 3, 1, 2).detach()


class _SparseMatrix:
    """A small matrix, applied to the pixels of many tiles at once."""

    def __init__(self, matrix: Tensor) -> None:
        self.columns, self.values = matrix.nonzero()[:, 1], matrix[matrix != 0]
        counts = matrix.count_nonzero(1)
        self.starts = counts.cumsum(0) - counts

    def apply_to_pixels(self, pixels: Tensor, rows: Tensor) -> Tensor:
        """tiles × outputs × C, given each tile's rows of `pixels`, with -1 for zeros."""
        columns = self.columns.expand(len(rows), -1)
        weights = (rows >= 0).to(pixels.dtype).gather(1, columns).mul_(self.values)
        return self._sum_rows(pixels, rows.clamp(min=0).int().gather(1, columns), weights)

    def _sum_rows(self, pixels: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        starts = torch.arange(0, indices.numel(), indices.shape[1])[:, None] + self.starts
        sums = F.embedding_bag(
            indices.flatten(),
            pixels,
            starts.flatten().int(),
            mode="sum",
            per_sample_weights=weights.flatten(),
        )
        return sums.view(len(indices), len(self.starts), -1)

    def apply_to_tiles(self, tiles: Tensor) -> Tensor:
        """The same for tiles × inputs × C, with either of the first two outermost in memory."""
        count, area, channels = tiles.shape
        strides = (area, 1) if tiles.is_contiguous() else (1, count)
        pixels = tiles if tiles.is_contiguous() else tiles.transpose(0, 1)
        indices = (
            torch.arange(count, dtype=torch.int32)[:, None] * strides[0]
            + self.columns.int() * strides[1]
        )
        return self._sum_rows(pixels.reshape(-1, channels), indices, self.values.expand(count, -1))


class _Transforms(NamedTuple):
    filter: Tensor  # 36×9
    patch: _SparseMatrix  # 36×36
    tile: _SparseMatrix  # 16×36
    patch_backward: _SparseMatrix
    tile_backward: _SparseMatrix
    filter_backward: _SparseMatrix


def build_transform_matrices(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the 36×9 filter, 36×36 patch and 16×36 tile transforms.

    Toom-Cook: evaluate polynomials at the points and at infinity, multiply, interpolate.
    """

    def build_vandermonde(term_count: int) -> Tensor:
        rows = [[point**power for power in range(term_count)] for point in _POINTS]
        return torch.tensor(
            [*rows, [0.0] * (term_count - 1) + [1.0]], dtype=torch.float64, device="cpu"
        )

    interpolation = F.hardshrink(build_vandermonde(_PATCH).inverse(), 1e-9)  # zeros stay zeros
    return tuple(
        torch.kron(m.contiguous(), m.contiguous()).to(dtype)
        for m in (build_vandermonde(3), interpolation.T, build_vandermonde(_TILE).T)
    )


@cache
def _get_transforms(dtype: torch.dtype) -> _Transforms:
    with torch.inference_mode(False):
        filter_, patch, tile = build_transform_matrices(dtype)
        return _Transforms(filter_, *map(_SparseMatrix, (patch, tile, patch.T, tile.T, filter_.T)))


def _build_index_map(batch: int, height: int, width: int) -> Tensor:
    """Where tiles are cut from: the maps' pixel rows side by side, between borders of -1.

    Maps whose sides are no multiple of a tile's share tiles, rather than each wasting a part.
    """
    column_count = min(batch, _TILE)
    borders = [1 if side % _TILE else _TILE for side in (width, height)]
    rows = torch.arange(batch * height * width).view(batch, height, width)
    cells = F.pad(rows, (0, borders[0], 0, borders[1], 0, -batch % column_count), value=-1)
    index_map = cells.unflatten(0, (-1, column_count)).transpose(1, 2).flatten(2).flatten(0, 1)
    return F.pad(index_map, (1, _TILE, 1, _TILE), value=-1)


def _iter_chunks(
    shape: torch.Size, is_required: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of the patches and tiles that hold any required pixel row, a few at a time."""
    patches = (
        _build_index_map(shape[0], *shape[2:]).unfold(0, _PATCH, _TILE).unfold(1, _PATCH, _TILE)
    )
    tiles = patches[:, :, 1:-1, 1:-1].flatten(2)
    is_used = (tiles >= 0) if is_required is None else (tiles >= 0) & is_required[tiles]
    tile_indices = is_used.any(2).nonzero()
    for chunk in (
        tile_indices.chunk(-(-len(tile_indices) // _TILES_PER_CHUNK)) if len(tile_indices) else ()
    ):
        yield patches[chunk.unbind(1)].flatten(1), tiles[chunk.unbind(1)]


def _wrap_indices(rows: Tensor, pixels: Tensor) -> Tensor:
    """Rows to write to. `pixels` has an extra row at its end, for what falls off the maps."""
    return rows.flatten() % len(pixels)


class _Filters:
    """A weight, out × in × 3 × 3, as one matrix for each pixel of a transformed patch."""

    _CONV_ARGUMENTS = [0, 0], [1, 1], [1, 1], _PATCH**2  # padding, stride, dilation, groups

    def __init__(self, weight: Tensor) -> None:
        outputs, inputs = weight.shape[:2]
        matrices = _get_transforms(weight.dtype).filter @ weight.reshape(-1, 9).T
        if weight.dtype == torch.float32 and linear.onednn_is_faster():
            # Torch has no batched product on oneDNN, but a grouped 1×1 convolution is one.
            self.matrices = torch.ops.mkldnn._reorder_convolution_weight(
                matrices.view(-1, inputs, 1, 1),
                *self._CONV_ARGUMENTS,
                [1, _PATCH**2 * inputs, _TILES_PER_CHUNK, 1],
            )
        else:
            self.matrices = matrices.view(-1, outputs, inputs).mT

    def multiply(self, tiles: Tensor) -> Tensor:
        """tiles × 36 × out, of tiles × 36 × in."""
        if not self.matrices.is_mkldnn:
            return torch.bmm(tiles.transpose(0, 1), self.matrices).transpose(0, 1)
        column = tiles.view(1, len(tiles), 1, -1).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise(
            column, self.matrices, None, *self._CONV_ARGUMENTS, "none", [], ""
        )
        return flatten_pixels(products).view(*tiles.shape[:2], -1)


def _unflatten_pixels(pixels: Tensor, like: Tensor) -> Tensor:
    """Pixel rows without their extra row, as maps the size of `like`."""
    return pixels[:-1].view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Detached so as not to be a view, which autograd would not let an in-place ReLU change.
        return map_conv3x3(x, weight, bias, lambda values: values).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        transforms = _get_transforms(x.dtype)
        pixels, grad_pixels = flatten_pixels(x.detach()), flatten_pixels(grad.detach())
        if needs_input:
            filters = _Filters(weight.transpose(0, 1))
            grad_input = empty_rows(len(pixels) + 1, pixels.shape[1], x).zero_()
        grad_filters = weight.new_zeros(_PATCH**2 if needs_weight else 0, *weight.shape[:2])
        nonzero = (grad_pixels.amax(1) != 0) | (grad_pixels.amin(1) != 0)
        for patches, tiles in _iter_chunks(x.shape, nonzero):
            grad_products = transforms.tile_backward.apply_to_pixels(grad_pixels, tiles)
            if needs_weight:
                transformed = transforms.patch.apply_to_pixels(pixels, patches)
                grad_filters.baddbmm_(grad_products.permute(1, 2, 0), transformed.transpose(0, 1))
            if needs_input:
                values = transforms.patch_backward.apply_to_tiles(filters.multiply(grad_products))
                grad_input.index_add_(0, _wrap_indices(patches, grad_input), values.flatten(0, 1))
        grad_weight = None
        if needs_weight:
            taps = transforms.filter_backward.apply_to_tiles(grad_filters.transpose(0, 1))
            grad_weight = taps.mT.reshape(weight.shape)
        return (
            _unflatten_pixels(grad_input, x) if needs_input else None,
            grad_weight,
            grad_pixels.sum(0) if needs_bias else None,
        )
