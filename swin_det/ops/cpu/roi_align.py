"""RoIAlign of one channels-last map, as a weighted sum of whole pixels.

torchvision's CPU kernel takes one channel at a time on one thread, after copying the map to
channels-first. But each output bin is a weighted sum of a few whole pixels, and the weights are a
product of one factor per axis. That sum is `embedding_bag`, which is vectorized over channels and
threaded, forward and backward.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.winograd import flatten_pixels_for_gather


class _Taps(NamedTuple):
    """Along one axis, the pixels that each RoI's bins read, in order of RoI and bin."""

    roi_indices: Tensor
    pixels: Tensor
    weights: Tensor
    starts: Tensor  # (K, bins): each bin's first tap
    counts: Tensor  # (K, bins)


def align_with_embedding_bag(
    features: Tensor,
    rois: Tensor,
    size: tuple[int, int],
    scale: float,
    sampling_ratio: int,
    margin: float,
) -> Tensor:
    """Pool (K, 5) `rois` from (N, C, H, W) `features` into (K, h, w, C)."""
    _, channels, height, width = features.shape
    if not len(rois):
        return flatten_pixels_for_gather(features)[:0].view(0, *size, channels)
    left, top, right, bottom = (rois.detach()[:, 1:] * scale - 0.5).unbind(1)
    y = _compute_taps(top, bottom, size[0], height, sampling_ratio, margin)
    x = _compute_taps(left, right, size[1], width, sampling_ratio, margin)
    row_starts = (rois[:, 0].long()[y.roi_indices] * height + y.pixels) * width

    # One entry for each bin and vertical tap, then one for each of those and horizontal tap.
    y_counts, x_counts = _broadcast_over_bins(y.counts, x.counts)
    y_starts, x_starts = _broadcast_over_bins(y.starts, x.starts)
    bins, y_taps = _expand_ranges(y_starts, y_counts)
    rows, x_taps = _expand_ranges(x_starts.take(bins), x_counts.take(bins))
    pixels = row_starts.take(y_taps).take(rows) + x.pixels.take(x_taps)
    weights = y.weights.take(y_taps).take(rows) * x.weights.take(x_taps)

    counts = y_counts * x_counts
    pooled = F.embedding_bag(
        pixels,
        flatten_pixels_for_gather(features),
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=weights,
    )
    return pooled.view(-1, *size, channels)


def _broadcast_over_bins(by_row: Tensor, by_column: Tensor) -> tuple[Tensor, Tensor]:
    by_row, by_column = torch.broadcast_tensors(by_row[:, :, None], by_column[:, None])
    return by_row.flatten(), by_column.flatten()


def _compute_taps(
    start: Tensor, end: Tensor, bin_count: int, length: int, sampling_ratio: int, margin: float
) -> _Taps:
    step = ((end - start) / bin_count)[:, None, None]
    sample_counts = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()
    sample_counts = sample_counts.nan_to_num(0, 0, 0)  # A diverged model must reach its NaN loss.
    samples = torch.arange(max(int(sample_counts.max()), 1), device=start.device)
    bin_starts = start[:, None, None] + torch.arange(bin_count, device=start.device)[:, None] * step
    positions = bin_starts + (samples + 0.5) * step / sample_counts
    is_used = (samples < sample_counts) & (positions >= -margin)
    is_used &= positions <= length - 1 + margin
    positions = positions.where(is_used, length).clamp(0, length - 1)
    lower, sample_weights = positions.long(), is_used / sample_counts.clamp(min=1)
    first_pixels = lower.amin(2, keepdim=True)
    offsets, fractions = (lower - first_pixels) * is_used, positions - lower
    weights = positions.new_zeros(*positions.shape[:2], int(offsets.max()) + 2)
    weights.scatter_add_(2, offsets, (1 - fractions) * sample_weights)
    weights.scatter_add_(2, offsets + 1, fractions * sample_weights)
    rois, bins, offsets = weights.nonzero().unbind(1)
    counts = weights.count_nonzero(2)
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    pixels = first_pixels[rois, bins, 0] + offsets
    return _Taps(rois, pixels, weights[rois, bins, offsets], starts, counts)


def _expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the range, and the value, for every element of each range."""
    range_indices = torch.repeat_interleave(counts)
    positions = torch.arange(len(range_indices), device=counts.device)
    return range_indices, (starts + counts - counts.cumsum(0)).take(range_indices) + positions
