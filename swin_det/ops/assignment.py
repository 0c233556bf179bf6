"""Assigning ground truth to anchors and proposals, and sampling them, for a whole batch.

An assignment is -1 for an ignored prior, 0 for background, or the instance's index plus 1.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from swin_det.ops.backend import should_use_triton
from swin_det.ops.boxes import draw_boxes

# Overlaps computed at once: what a CPU's cache holds, and enough to occupy a GPU.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 2**19, 2**24


class IoUThresholds(NamedTuple):
    """The options of mmdet's `MaxIoUAssigner`."""

    positive: float
    negative: float
    min_positive: float | None  # None turns low-quality matches off.


def assign_max_iou(
    priors: Tensor, is_valid: Tensor, gt_boxes: Tensor, gt_counts: Tensor, thresholds: IoUThresholds
) -> tuple[Tensor, Tensor]:
    """Assign instances to priors as `MaxIoUAssigner` does, in memory linear in the priors.

    Args:
        priors: (N or 1, P, 4).
        is_valid: (N, P) bool. Other priors are ignored.
        gt_boxes: (N, G, 4), of which each image's first `gt_counts` are instances.

    Returns:
        The (N, P) int64 assignments, and each prior's highest IoU.
    """
    arguments = (priors, is_valid, gt_boxes, gt_counts, thresholds)
    if gt_boxes.dtype == priors.dtype and should_use_triton(check_assignment, priors):
        from swin_det.ops.triton.boxes import launch_assignment

        return launch_assignment(*arguments)
    return _assign_in_chunks(*arguments)


def _assign_in_chunks(
    priors: Tensor, is_valid: Tensor, gt_boxes: Tensor, gt_counts: Tensor, thresholds: IoUThresholds
) -> tuple[Tensor, Tensor]:
    left, top, right, bottom = priors.permute(2, 0, 1).contiguous()[:, :, None]
    areas = (right - left) * (bottom - top)
    max_ious = priors.new_zeros(is_valid.shape)
    best_matches = low_quality_matches = gt_counts.new_zeros(is_valid.shape)
    chunk_size = _CPU_CHUNK_SIZE if priors.is_cpu else _GPU_CHUNK_SIZE
    gts_per_chunk = max(chunk_size // max(is_valid.numel(), 1), 1)
    is_ignored = ~is_valid[:, None]
    for start in range(0, gt_boxes.shape[1], gts_per_chunk):
        x1, y1, x2, y2 = gt_boxes[:, start : start + gts_per_chunk, :, None].unbind(2)
        numbers = torch.arange(start + 1, start + 1 + x1.shape[1], device=priors.device)[:, None]
        is_instance = numbers <= gt_counts[:, None, None]
        # The operations of mmdet's `bbox_overlaps` in its order, so that ties stay exact.
        overlaps = right.minimum(x2).sub_(left.maximum(x1)).clamp_(min=0)
        overlaps *= bottom.minimum(y2).sub_(top.maximum(y1)).clamp_(min=0)
        ious = overlaps.div_((areas + (x2 - x1) * (y2 - y1)).sub_(overlaps).clamp_(min=1e-6))
        ious.masked_fill_(is_ignored | ~is_instance, -1)
        chunk_ious, chunk_matches = ious.max(1)
        best_matches = torch.where(chunk_ious > max_ious, chunk_matches + (start + 1), best_matches)
        max_ious = max_ious.maximum(chunk_ious)
        if thresholds.min_positive is not None:
            gt_max_ious = ious.amax(2, keepdim=True)
            numbers = torch.where(gt_max_ious >= max(thresholds.min_positive, 0), numbers, 0)
            matches = torch.where(ious == gt_max_ious, numbers, 0).amax(1)
            low_quality_matches = low_quality_matches.maximum(matches)
    assignments = torch.where(max_ious < thresholds.negative, 0, -1)
    assignments = torch.where(max_ious >= thresholds.positive, best_matches, assignments)
    assignments = torch.where(low_quality_matches > 0, low_quality_matches, assignments)
    return torch.where(is_valid, assignments, -1), max_ious


def check_assignment(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel's assignments and IoUs, each with the torch implementation's."""
    from swin_det.ops.triton.boxes import launch_assignment

    generator = torch.Generator(device).manual_seed(0)
    priors, gt_boxes = draw_boxes(generator, 1, 3000), draw_boxes(generator, 2, 9)
    is_valid = torch.rand(2, 3000, generator=generator, device=device) < 0.9
    for min_positive in (0.3, None):
        thresholds = IoUThresholds(0.7, 0.3, min_positive)
        arguments = (priors, is_valid, gt_boxes, torch.tensor([9, 4], device=device), thresholds)
        yield from zip(launch_assignment(*arguments), _assign_in_chunks(*arguments), strict=True)


def sample_assignments(
    assignments: Tensor, count: int, max_positives: int, max_negative_ratio: float = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw priors with the distribution of mmdet's `RandomSampler`, as the top-k of random keys.

    Args:
        assignments: (N, P).
        count: the samples of an image, of which at most `max_positives` are positive.
        max_negative_ratio: the limit of negatives per positive, or negative for none.

    Returns:
        (N, S) indices of the positives, then the negatives, then padding; and two (N, S) masks,
        `is_positive` and `is_valid`. S is the smaller of `count` and P.
    """
    prior_count = assignments.shape[1]
    sample_count = min(count, prior_count)
    keys = torch.rand(assignments.shape, device=assignments.device)
    positive_keys, positives = keys.where(assignments > 0, -1).topk(min(max_positives, prior_count))
    negative_keys, negatives = keys.where(assignments == 0, -1).topk(sample_count)
    has_positive = positive_keys >= 0
    positive_counts = has_positive.sum(1, keepdim=True)
    negative_limits = count - positive_counts
    if max_negative_ratio >= 0:
        ratio_limits = positive_counts.clamp(min=1).double() * max_negative_ratio
        negative_limits = negative_limits.minimum(ratio_limits.long())
    ranks = torch.arange(sample_count, device=keys.device)
    has_negative = (negative_keys >= 0) & (ranks < negative_limits)
    # Offsets of P and 2P make one sort order the three types of row.
    positives = positives.where(has_positive, 2 * prior_count)
    negatives = (negatives + prior_count).where(has_negative, 2 * prior_count)
    codes = torch.cat([positives, negatives], 1).sort().values[:, :sample_count]
    return codes % prior_count, codes < prior_count, codes < 2 * prior_count
