# mypy: allow-untyped-defs
"""Kernels for RoIAlign of a feature pyramid, and of run-length masks.

Bilinear weights are a product of one factor per axis, so a bin reads each of its pixels once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.backend import launch_kernel
from swin_det.ops.padded_rows import get_constant

MAX_SAMPLES = tl.constexpr(16384.0)  # along a bin; bounds the time that a diverged box takes
MASK_SPLIT_COUNT = 4  # programs that share an instance's runs
RUNS_PER_TILE = 32


class BinSamples(NamedTuple):
    """The evenly spaced sample positions of a bin along one axis."""

    start: tl.tensor
    size: tl.tensor
    count: tl.tensor
    length: tl.tensor  # of the map, as a float


@triton.jit
def get_bin_samples(start, end, bin_index, bin_count, sampling_ratio, length):
    size = tl.math.div_rn(end - start, tl.cast(bin_count, tl.float32))
    count = tl.where(size > 0, tl.ceil(tl.minimum(size, MAX_SAMPLES)), 0.0).to(tl.int32)
    count = tl.where(sampling_ratio > 0, sampling_ratio, count)
    return BinSamples(start + bin_index * size, size, count, tl.cast(length, tl.float32))


@triton.jit
def get_position(samples, index, margin):
    """A sample's position, clamped to the map, and whether it lies within `margin` of it."""
    offset = tl.math.div_rn((index + 0.5) * samples.size, samples.count.to(tl.float32))
    position = samples.start + offset
    is_inside = (position >= -margin) & (position <= samples.length - 1 + margin)
    return tl.minimum(tl.maximum(position, 0.0), samples.length - 1), is_inside


@triton.jit
def sum_weights(samples, pixel, margin):
    """The bilinear weight of `pixel`, summed over the bin's samples."""
    weight = tl.zeros_like(samples.start - pixel)
    for index in range(samples.count):
        position, is_inside = get_position(samples, index, margin)
        weight += tl.where(is_inside, tl.maximum(1.0 - tl.abs(position - pixel), 0.0), 0.0)
    return weight


@triton.jit
def get_pixel_range(samples):
    """The pixels that the samples can weigh. The range is empty for a NaN box."""
    half_step = 0.5 * samples.size / tl.maximum(samples.count, 1)
    first, last = samples.start + half_step, samples.start + samples.size - half_step
    is_empty = ~((samples.count > 0) & (tl.abs(first) < 1e9) & (tl.abs(last) < 1e9))
    lowest = tl.where(is_empty, 0.0, tl.minimum(first, last))
    highest = tl.where(is_empty, 0.0, tl.maximum(first, last))
    begin = tl.minimum(tl.maximum(tl.floor(lowest), 0.0), samples.length - 1)
    end = tl.minimum(tl.maximum(tl.ceil(highest), 0.0), samples.length - 1) + 1
    return begin.to(tl.int32), tl.where(is_empty, 0.0, end).to(tl.int32)


@triton.jit(
    do_not_specialize=[
        *("batch_size", "height", "width", "level_count"),
        *("bin_rows", "bin_columns", "sampling_ratio"),
    ]
)
def roi_align_kernel(
    pixels, pooled, rois, levels, scales,
    batch_size, height, width, level_count, bin_rows, bin_columns, sampling_ratio, margin,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One program per bin. With BACKWARD, both arrays are gradients and `pixels` is added to."""
    program = tl.program_id(0)
    roi = program // (bin_rows * bin_columns)
    level = tl.minimum(tl.maximum(tl.load(levels + roi), 0), level_count - 1).to(tl.int32)
    first_pixel = tl.cast(0, tl.int64)
    for _ in range(level):
        first_pixel += batch_size.to(tl.int64) * height * width
        height, width = (height + 1) // 2, (width + 1) // 2
    box, scale = rois + roi * 5, tl.load(scales + level)
    image = tl.minimum(tl.maximum(tl.load(box).to(tl.int64), 0), batch_size - 1)
    first_pixel += image * height * width
    left, top = tl.load(box + 1) * scale - 0.5, tl.load(box + 2) * scale - 0.5
    right, bottom = tl.load(box + 3) * scale - 0.5, tl.load(box + 4) * scale - 0.5
    row, column = program // bin_columns % bin_rows, program % bin_columns
    y_samples = get_bin_samples(top, bottom, row, bin_rows, sampling_ratio, height)
    x_samples = get_bin_samples(left, right, column, bin_columns, sampling_ratio, width)
    y_begin, y_end = get_pixel_range(y_samples)
    x_begin, x_end = get_pixel_range(x_samples)
    sample_weight = 1.0 / tl.maximum(y_samples.count * x_samples.count, 1)

    channels = tl.arange(0, BLOCK)
    in_range = channels < CHANNELS
    output = pooled + program.to(tl.int64) * CHANNELS + channels
    value = tl.zeros((BLOCK,), tl.float32)
    if BACKWARD:
        value = tl.load(output, in_range, 0.0).to(tl.float32)
    for y in range(y_begin, y_end):
        y_weight = sum_weights(y_samples, y, margin) * sample_weight
        for x in range(x_begin, x_end):
            weight = y_weight * sum_weights(x_samples, x, margin)
            pixel = pixels + (first_pixel + y * width + x) * CHANNELS + channels
            if BACKWARD:
                tl.atomic_add(pixel, weight * value, in_range, sem="relaxed")
            else:
                value += weight * tl.load(pixel, in_range, 0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(output, value, in_range)


class FlatPyramid:
    """A pyramid as one (pixels, C) matrix. Each level has half the size of the one before.

    Every `roi_align` call adds its gradient to one float32 buffer. Autograd would allocate, fill
    and sum a buffer of the pyramid's size for each.
    """

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self.shape = maps[0].shape
        self.gradient_slot: list[Tensor] = []
        self.pixels = _Flatten.apply(self.gradient_slot, *maps)

    def roi_align(
        self,
        rois: Tensor,
        levels: Tensor,
        scales: tuple[float, ...],
        size: tuple[int, int],
        sampling_ratio: int,
        margin: float,
    ) -> Tensor:
        """The Triton body of `FeaturePyramid.roi_align`. It returns (K, h, w, C)."""
        rois = rois.detach().float().contiguous()
        batch_size, channels, height, width = self.shape
        arguments = (
            *(rois, levels.contiguous(), get_constant(scales, rois)),
            *(batch_size, height, width, len(scales), *size, sampling_ratio, float(margin)),
        )
        return _RoIAlign.apply(
            self.pixels, self.gradient_slot, (len(rois), *size, channels), arguments
        )


def _launch_roi_align(pixels: Tensor, pooled: Tensor, arguments: tuple, backward: bool) -> None:
    channels = pooled.shape[-1]
    block = triton.next_power_of_2(channels)
    launch_kernel(
        roi_align_kernel,
        (pooled.numel() // channels,),
        *(pixels, pooled, *arguments),
        CHANNELS=channels,
        BLOCK=block,
        BACKWARD=backward,
        num_warps=min(max(block // 256, 1), 8),
    )


class _Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient_slot: list[Tensor], *maps: Tensor) -> Tensor:
        rows = [x.permute(0, 2, 3, 1) for x in maps]
        ctx.gradient_slot, ctx.dtype = gradient_slot, maps[0].dtype
        ctx.shapes = [x.shape for x in rows]
        ctx.set_materialize_grads(False)
        return torch.cat([x.flatten(0, 2) for x in rows])

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        if not ctx.gradient_slot:
            return (None,) * (1 + len(ctx.shapes))
        parts = ctx.gradient_slot.pop().to(ctx.dtype).split([s[:3].numel() for s in ctx.shapes])
        return None, *(
            x.view(shape).permute(0, 3, 1, 2) for x, shape in zip(parts, ctx.shapes, strict=True)
        )


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, gradient_slot: list[Tensor], shape: tuple, arguments: tuple
    ) -> Tensor:
        ctx.gradient_slot, ctx.shape, ctx.arguments = gradient_slot, pixels.shape, arguments
        pooled = pixels.new_empty(shape)
        _launch_roi_align(pixels, pooled, arguments, backward=False)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("RoIAlign has no second derivative, which create_graph asks for.")
        if not ctx.gradient_slot:
            ctx.gradient_slot.append(grad_output.new_zeros(ctx.shape, dtype=torch.float32))
        _launch_roi_align(ctx.gradient_slot[0], grad_output.contiguous(), ctx.arguments, True)
        return None, None, None, None


@triton.jit(do_not_specialize=["bin_rows", "bin_columns"])
def mask_target_kernel(
    partial_sums, runs, offsets, boxes, instances, mask_sizes, bin_rows, bin_columns,
    BINS: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """A vertical run adds the outer product of its row weights and its column weights."""
    roi, split = tl.program_id(0), tl.program_id(1)
    box, bins = boxes + roi * 4, tl.arange(0, BINS)
    width, height = tl.load(mask_sizes + roi * 2), tl.load(mask_sizes + roi * 2 + 1)
    left, top = tl.load(box) - 0.5, tl.load(box + 1) - 0.5
    right, bottom = tl.load(box + 2) - 0.5, tl.load(box + 3) - 0.5
    y_samples = get_bin_samples(top, bottom, bins[:, None], bin_rows, 0, height)
    x_samples = get_bin_samples(left, right, bins[None, :], bin_columns, 0, width)
    sample_count = y_samples.count * x_samples.count
    instance = tl.load(instances + roi)
    first_run = tl.load(offsets + instance)
    end_run = tl.where(sample_count > 0, tl.load(offsets + instance + 1), first_run)

    total = tl.zeros((BINS, BINS), tl.float32)
    for start in range(first_run + split * RUNS, end_run, tl.num_programs(1) * RUNS):
        indices = start + tl.arange(0, RUNS)
        run, in_range = runs + indices.to(tl.int64) * 4, indices < end_run
        run_x = tl.load(run + 1, in_range, 0).to(tl.float32)[:, None]
        run_top = tl.load(run + 2, in_range, 0).to(tl.float32)[None, :]
        run_bottom = tl.load(run + 3, in_range, 0).to(tl.float32)[None, :]
        row_weights = tl.zeros((BINS, RUNS), tl.float32)
        for index in range(y_samples.count):
            y, is_inside = get_position(y_samples, index, 1.0)
            entered = tl.minimum(tl.maximum(y - run_top + 1.0, 0.0), 1.0)
            exited = tl.minimum(tl.maximum(y - run_bottom + 1.0, 0.0), 1.0)
            row_weights += tl.where(is_inside, entered - exited, 0.0)
        total += tl.dot(row_weights, sum_weights(x_samples, run_x, 1.0), input_precision="ieee")

    output = (roi * tl.num_programs(1) + split).to(tl.int64) * bin_rows * bin_columns
    output += bins[:, None] * bin_columns + bins[None, :]
    in_range = (bins[:, None] < bin_rows) & (bins[None, :] < bin_columns)
    tl.store(partial_sums + output, total / tl.maximum(sample_count, 1), in_range)


def launch_mask_targets(
    runs: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    instances: Tensor,
    mask_sizes: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """The Triton body of `crop_masks`."""
    partial_sums = boxes.new_empty(len(boxes), MASK_SPLIT_COUNT, *size)
    launch_kernel(
        mask_target_kernel,
        (len(boxes), MASK_SPLIT_COUNT),
        partial_sums,
        *(x.contiguous() for x in (runs, offsets, boxes, instances, mask_sizes)),
        *size,
        BINS=max(triton.next_power_of_2(max(size)), 16),
        RUNS=RUNS_PER_TILE,
    )
    return partial_sums.sum(1)
