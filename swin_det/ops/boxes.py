"""Anchors, box deltas and non-maximum suppression. Boxes are (..., 4) as x1, y1, x2, y2."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torchvision.ops
from torch import Tensor

from swin_det.ops.backend import should_use_triton
from swin_det.ops.execution import is_traced
from swin_det.ops.padded_rows import get_constant
from swin_det.structures.padded_batch import PADDING_SCORE

_MAX_LOG_SCALE = math.log(1000 / 16)  # mmdet's `wh_ratio_clip`
_MAX_TRITON_NMS_BOXES = 16_384  # in a group, whose keep flags the kernel holds in registers


class Anchors(NamedTuple):
    """The anchors of a pyramid with L locations and A anchors at each, in mmdet's order."""

    boxes: Tensor  # (L * A, 4)
    origins: Tensor  # (L, 4): each location's top left corner in the image, as x, y, x, y


def generate_anchors(
    maps: Sequence[Tensor], strides: Sequence[tuple[int, int]], base_anchors: Sequence[tuple]
) -> Anchors:
    """Return the anchors of (N, C, H, W) `maps`, in at least float32.

    Args:
        strides: each level's horizontal and vertical stride.
        base_anchors: each level's A boxes at the origin.
    """
    dtype, device = torch.promote_types(maps[0].dtype, torch.float32), maps[0].device
    boxes, origins = [], []
    for features, (x_stride, y_stride), base in zip(maps, strides, base_anchors, strict=True):
        height, width = features.shape[2:]
        x = torch.arange(0, width * x_stride, x_stride, dtype=dtype, device=device)
        y = torch.arange(0, height * y_stride, y_stride, dtype=dtype, device=device)
        x, y = x.expand(height, width), y[:, None].expand(height, width)
        origins.append(torch.stack([x, y, x, y], -1).flatten(0, 1))
        boxes.append((origins[-1][:, None] + get_constant(base, x)).flatten(0, 1))
    return Anchors(torch.cat(boxes), torch.cat(origins))


def encode_boxes(priors: Tensor, boxes: Tensor, means: tuple, stds: tuple) -> Tensor:
    """Return the float32 deltas from `priors` to `boxes`, as `DeltaXYWHBBoxCoder` does."""
    prior_centers, prior_sizes = _split_centers_and_sizes(priors.float())
    centers, sizes = _split_centers_and_sizes(boxes.float())
    deltas = torch.cat([(centers - prior_centers) / prior_sizes, (sizes / prior_sizes).log()], -1)
    return (deltas - get_constant(means, deltas)) / get_constant(stds, deltas)


def decode_boxes(priors: Tensor, deltas: Tensor, means: tuple, stds: tuple) -> Tensor:
    """The inverse of `encode_boxes`, in the dtype of `priors`. The arguments broadcast."""
    deltas = deltas.to(priors.dtype) * get_constant(stds, priors) + get_constant(means, priors)
    shifts, log_scales = deltas.split(2, -1)
    prior_centers, prior_sizes = _split_centers_and_sizes(priors)
    centers = prior_centers + prior_sizes * shifts
    half_sizes = prior_sizes * log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() * 0.5
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def _split_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = boxes.split(2, -1)
    return (starts + ends) * 0.5, ends - starts


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip (N, ..., 4) boxes to their images' (N, 2) widths and heights."""
    limits = image_sizes.repeat(1, 2).view(-1, *[1] * (boxes.ndim - 2), 4)
    return boxes.clamp(min=0).minimum(limits)


def to_rois(boxes: Tensor) -> Tensor:
    """Return (N, P, 4) boxes as (N * P, 5) RoIs, which start with their image's index."""
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([images[:, None, None].expand(-1, boxes.shape[1], 1), boxes], -1).flatten(0, 1)


def suppress_overlaps(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Tensor:
    """Greedy non-maximum suppression within each of G groups.

    Args:
        boxes: (G, P, 4).
        scores: (G, P) probabilities, or `PADDING_SCORE`.
        labels: (G, P). If given, only boxes with equal labels suppress each other.

    Returns:
        `scores`, with `PADDING_SCORE` for each suppressed box.
    """
    box_count = int(scores.shape[1])  # It is a tensor under torch.jit.trace.
    variant = 1 << (box_count - 1).bit_length(), labels is not None
    if box_count <= _MAX_TRITON_NMS_BOXES and should_use_triton(check_nms, boxes, *variant):
        from swin_det.ops.triton.boxes import launch_nms

        return launch_nms(boxes, scores, iou_threshold, labels)
    return _suppress_with_torchvision(boxes, scores, iou_threshold, labels)


def _suppress_with_torchvision(
    boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None
) -> Tensor:
    group_count, box_count = scores.shape
    groups = torch.arange(group_count, device=scores.device)[:, None].expand(-1, box_count)
    if labels is not None:
        groups = groups + labels * group_count
    boxes, scores, groups = boxes.flatten(0, 1), scores.flatten(), groups.flatten()
    rows = (scores >= 0).nonzero()[:, 0]
    if is_traced(boxes):  # `batched_nms` branches on the number of boxes.
        boxes = boxes + groups[:, None] * (boxes.max() - boxes.min() + 1)
        kept = torchvision.ops.nms(boxes[rows], scores[rows], iou_threshold)
    else:
        # `batched_nms` separates groups by offsets, which assumes no negative coordinate.
        candidates = boxes[rows] - boxes[rows].min().clamp(max=0) if len(rows) else boxes[rows]
        kept = torchvision.ops.batched_nms(candidates, scores[rows], groups[rows], iou_threshold)
    result = torch.full_like(scores, PADDING_SCORE).scatter(0, rows[kept], scores[rows[kept]])
    return result.view(group_count, box_count)


def draw_boxes(generator: torch.Generator, *shape: int) -> Tensor:
    """Return random boxes for kernel checks. Integer coordinates make overlaps exact."""
    values = torch.randint(1, 40, (*shape, 4), generator=generator, device=generator.device)
    return torch.cat([values[..., :2], values[..., :2] + values[..., 2:]], -1).float()


def check_nms(
    device: torch.device, dtype: torch.dtype, box_count: int, has_labels: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel's keep flags and torchvision's."""
    from swin_det.ops.triton.boxes import launch_nms

    generator = torch.Generator(device).manual_seed(0)
    boxes = draw_boxes(generator, 2, box_count)
    ranks = torch.randperm(2 * box_count, generator=generator, device=device).view(2, -1)
    scores = torch.where(ranks % 7 == 3, PADDING_SCORE, ranks / (2 * box_count))
    arguments = (boxes, scores, 0.43719, ranks % 3 if has_labels else None)
    yield launch_nms(*arguments) >= 0, _suppress_with_torchvision(*arguments) >= 0
