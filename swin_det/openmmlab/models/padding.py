"""Converting between MMDetection's per-image structures and padded batches."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.openmmlab.datasets.masks import CompactMasks, to_compact_masks
from swin_det.structures.padded_batch import PaddedDetections, PaddedTargets


def stack_sizes(shapes: Sequence[Sequence[int]], device: torch.device | str) -> Tensor:
    """Return mmdet's (height, width) shapes as (N, 2) float32 widths and heights."""
    return torch.tensor([(s[1], s[0]) for s in shapes], dtype=torch.float32, device=device)


def stack_rows(tensors: Sequence[Tensor], capacity: int) -> Tensor:
    """Stack tensors of at most `capacity` rows, padded with zeros."""
    padded = tensors[0].new_zeros(len(tensors), capacity, *tensors[0].shape[1:])
    for destination, rows in zip(padded, tensors, strict=True):
        destination[: len(rows)] = rows
    return padded


def round_capacity(count: int, minimum: int | None) -> int:
    """Return `minimum`, doubled until it holds `count`. Without a minimum, return `count` or 1."""
    if minimum is None:
        return max(count, 1)
    return minimum << (max(count - 1, 0) // minimum).bit_length()


def pad_targets(
    samples: Sequence[DetDataSample],
    with_masks: bool = False,
    min_instances: int | None = None,
    min_runs: int | None = None,
) -> PaddedTargets | None:
    """Return the samples' ground truth on its own device, or None if it cannot be padded.

    Args:
        with_masks: include the masks, which must be binary bitmaps.
        min_instances, min_runs: the smallest capacities. They double as needed, so that few
            shapes occur and nothing is dropped. By default the batch's own counts are used.
    """
    instances = [sample.gt_instances for sample in samples]
    if any(type(gt.bboxes) not in (Tensor, HorizontalBoxes) for gt in instances):
        return None
    capacity = round_capacity(max(map(len, instances)), min_instances)
    boxes = stack_rows([get_box_tensor(gt.bboxes) for gt in instances], capacity)
    padded_shapes = [sample.get("pad_shape", sample.img_shape) for sample in samples]
    targets = PaddedTargets(
        image_sizes=stack_sizes([sample.img_shape for sample in samples], boxes.device),
        padded_sizes=stack_sizes(padded_shapes, boxes.device),
        boxes=boxes,
        labels=stack_rows([gt.labels.long() for gt in instances], capacity),
        counts=torch.tensor([len(gt) for gt in instances], device=boxes.device),
    )
    if not with_masks:
        return targets
    masks = [to_compact_masks(gt.get("masks")) for gt in instances]
    if not all(isinstance(image_masks, CompactMasks) for image_masks in masks):
        return None
    return _add_masks(targets, masks, min_runs)


def _add_masks(
    targets: PaddedTargets, masks: Sequence[CompactMasks], min_runs: int | None
) -> PaddedTargets:
    capacity, device = targets.boxes.shape[1], targets.boxes.device
    runs = [image_masks.to_runs().runs for image_masks in masks]
    run_counts = np.concatenate([np.bincount(rows[:, 0], minlength=capacity) for rows in runs])
    offsets = np.cumsum([0, *run_counts], dtype=np.int32)
    padded_runs = np.zeros((round_capacity(int(offsets[-1]), min_runs), 4), np.int32)
    np.concatenate(runs, out=padded_runs[: offsets[-1]])
    return targets._replace(
        has_mask=stack_rows([torch.from_numpy(m.annotated) for m in masks], capacity).to(device),
        mask_sizes=stack_sizes([(m.height, m.width) for m in masks], device),
        mask_runs=torch.from_numpy(padded_runs).to(device),
        mask_offsets=torch.from_numpy(offsets).to(device),
    )


def pad_proposals(proposals: Sequence[InstanceData]) -> tuple[Tensor, Tensor]:
    """Return each image's proposals as (N, P, 4) boxes and an (N, P) validity mask."""
    boxes = [get_box_tensor(instances.bboxes) for instances in proposals]
    capacity = round_capacity(max(map(len, boxes)), None)
    flags = [rows.new_ones(len(rows), dtype=torch.bool) for rows in boxes]
    return stack_rows(boxes, capacity), stack_rows(flags, capacity)


def unpad_detections(detections: PaddedDetections) -> list[InstanceData]:
    """Return each image's valid rows. `masks`, if present, are still grids over the boxes."""
    fields = zip(("bboxes", "scores", "labels", "masks"), detections, strict=True)
    columns = {name: values for name, values in fields if values is not None}
    return [
        InstanceData(**{name: values[image, :count] for name, values in columns.items()})
        for image, count in enumerate(detections.is_valid.sum(1).tolist())
    ]


def rescale_boxes(instances: InstanceData, sample: DetDataSample) -> None:
    """Convert `instances.bboxes` from the network input's pixels to the original image's."""
    factors = [1 / factor for factor in sample.scale_factor]
    instances.bboxes = instances.bboxes * instances.bboxes.new_tensor(factors * 2)
