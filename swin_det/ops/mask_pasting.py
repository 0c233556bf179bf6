"""Between a box's small grid of mask values and the image's pixels, in both directions."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.ops
from torch import Tensor

from swin_det.ops.backend import should_use_triton
from swin_det.ops.boxes import draw_boxes
from swin_det.structures.masks import RLEMasks


def compute_mask_targets(
    runs: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    instances: Tensor,
    mask_sizes: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """Return the (K, h, w) RoIAlign of run-length masks, with values from 0 to 1.

    Args:
        runs: (R, 4) rows of `RLEMasks.runs`.
        offsets: each instance's first run, followed by the end of the last instance.
        boxes: (K, 4).
        instances: (K,) indices into `offsets`.
        mask_sizes: (K, 2) float32: the width and height of each instance's mask.
    """
    arguments = (runs, offsets, boxes, instances, mask_sizes, size)
    if should_use_triton(check_mask_targets, boxes, size):
        from swin_det.ops.triton.roi_align import launch_mask_targets

        return launch_mask_targets(*arguments)
    return _compute_targets_on_canvas(*arguments)


def _compute_targets_on_canvas(
    runs: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    instances: Tensor,
    mask_sizes: Tensor,
    size: tuple[int, int],
) -> Tensor:
    bounds = offsets.cpu().numpy()
    all_runs = runs[: bounds[-1]].cpu().numpy().copy()
    all_runs[:, 0] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    targets = boxes.new_empty(len(boxes), *size)
    for mask_size in mask_sizes.unique(dim=0):
        rows = (mask_sizes == mask_size).all(1)
        width, height = mask_size.int().tolist()
        masks = RLEMasks(all_runs, len(bounds) - 1, height, width)
        targets[rows] = cut_masks(masks, boxes[rows], instances[rows].cpu().numpy(), size)
    return targets


def check_mask_targets(
    device: torch.device, dtype: torch.dtype, size: tuple[int, int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel's targets and torchvision's."""
    from swin_det.ops.triton.roi_align import launch_mask_targets

    masks = RLEMasks.from_dense(np.random.default_rng(0).random((2, 40, 50)) < 0.8, 40, 50)
    offsets = masks.runs[:, 0].searchsorted(np.arange(3)).astype(np.int32)
    boxes = draw_boxes(torch.Generator(device).manual_seed(0), 4) * 0.83
    runs, bounds = (torch.from_numpy(x).to(device) for x in (masks.runs, offsets))
    instances, mask_sizes = torch.arange(4, device=device) % 2, boxes.new_tensor([[50, 40]] * 4)
    arguments = (runs, bounds, boxes, instances, mask_sizes, size)
    yield launch_mask_targets(*arguments), _compute_targets_on_canvas(*arguments)


def cut_masks(
    masks: RLEMasks, boxes: Tensor, instances: np.ndarray, size: tuple[int, int]
) -> Tensor:
    """Return the (K, h, w) RoIAlign of mask `instances[i]` in `boxes[i]`, by torchvision.

    Each mask in turn is drawn on one canvas. Moving each box onto a smaller one instead would
    change how its sample positions round, and with that the targets that are exactly one half.
    """
    canvas = boxes.new_zeros(1, 1, masks.height, masks.width)
    rois, targets = F.pad(boxes, (1, 0)), boxes.new_empty(len(boxes), 1, *size)
    for instance in np.unique(instances):
        patch, left, top = masks.patch(instance)
        region = canvas[0, 0, top : top + patch.shape[0], left : left + patch.shape[1]]
        region.copy_(torch.from_numpy(patch))
        rows = torch.from_numpy(np.flatnonzero(instances == instance)).to(boxes.device)
        targets[rows] = torchvision.ops.roi_align(canvas, rois[rows], size, aligned=True)
        region.zero_()
    return targets[:, 0]


def paste_masks(
    grids: Tensor, boxes: Tensor, height: int, width: int, threshold: float
) -> RLEMasks:
    """Return where each (N, h, w) grid, stretched bilinearly over its box, reaches `threshold`.

    Down a column of the image the stretched grid is linear between the grid's rows, so the ends of
    the runs are solved for and no pixel is ever made.
    """
    if grids.is_mps:  # It has no float64.
        grids, boxes = grids.cpu(), boxes.cpu()
    grids, boxes = grids.detach().float(), boxes.detach().float().nan_to_num(0, 0, 0)
    limits = boxes.new_tensor([width, height])
    first = (boxes[:, :2].floor() - 1).clamp(min=0).minimum(limits).long()
    end = (boxes[:, 2:].ceil() + 1).minimum(limits).long().maximum(first)
    widths = (end - first)[:, 0]
    instance = torch.repeat_interleave(widths)
    x = torch.arange(len(instance), device=boxes.device) + (end[:, 0] - widths.cumsum(0))[instance]

    grids, top, row_height = _get_row_geometry(grids, boxes)
    values = _interpolate_columns(grids, boxes, instance, x)
    column, row = (values >= threshold).diff(dim=1).nonzero().unbind(1)
    above, below, instance = values[column, row], values[column, row + 1], instance[column]
    crossing = row - 0.5 + (threshold - above).double() / (below - above)
    y = top[instance] + crossing * row_height[instance] - 0.5
    # The rows of zeros around the grid make every column enter and leave in turn.
    y = torch.where(above < below, y.ceil(), y.floor() + 1).long()
    y = y.clamp(first[instance, 1], end[instance, 1])
    runs = torch.stack([instance[::2], x[column[::2]], y[::2], y[1::2]])
    return RLEMasks.from_runs(list(runs.cpu().numpy()), len(boxes), height, width)


def _get_row_geometry(grids: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The grids, their tops and their rows' heights. A box of no height shows its middle row."""
    rows, top, extent = grids.shape[1], boxes[:, 1].double(), (boxes[:, 3] - boxes[:, 1]).double()
    is_flat = extent <= 0
    middle = (grids[:, (rows - 1) // 2] + grids[:, rows // 2])[:, None] / 2
    # Rows 8 pixels high around a flat box put its faded edges beyond the pixels that it may cover.
    top, row_height = top.where(~is_flat, top - 4 * rows), torch.where(is_flat, 8, extent / rows)
    return torch.where(is_flat[:, None, None], middle, grids), top, row_height


def _interpolate_columns(grids: Tensor, boxes: Tensor, instance: Tensor, x: Tensor) -> Tensor:
    """For each image column, its grid's values from top to bottom between two zeros."""
    columns = grids.shape[2]
    padded = F.pad(grids.nan_to_num(0), (1, 2, 1, 1)).mT.contiguous()
    left, extent = boxes[instance, 0], (boxes[:, 2] - boxes[:, 0])[instance]
    fractions = torch.where(extent > 0, (x + 0.5 - left) / extent, 0.5)
    positions = (fractions * columns + 0.5).clamp(0, columns + 1)
    lower = positions.long()
    return padded[instance, lower].lerp(padded[instance, lower + 1], (positions - lower)[:, None])
