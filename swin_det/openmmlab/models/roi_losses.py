"""The losses of an RoI head, on padded batches."""

import torch
import torch.nn.functional as F
from mmdet.models.losses import CrossEntropyLoss
from mmdet.models.roi_heads import (
    BaseRoIHead,
    CascadeRoIHead,
)
from torch import Tensor
from torch.nn.modules.utils import _pair

from swin_det.openmmlab.models import task_modules
from swin_det.openmmlab.models.roi_stages import (
    Stage,
    get_stages,
    run_box_head,
    run_mask_head,
    select_class_deltas,
)
from swin_det.openmmlab.models.task_modules import Samples
from swin_det.ops.boxes import clip_boxes, to_rois
from swin_det.ops.mask_pasting import compute_mask_targets
from swin_det.ops.padded_rows import gather_rows, map_valid_rows
from swin_det.ops.roi_align import FeaturePyramid
from swin_det.structures.padded_batch import PaddedTargets


def supports_stage_losses(head: BaseRoIHead) -> bool:
    """Return whether `compute_roi_losses` covers the options of every stage."""
    return all(
        task_modules.supports_assigner(stage.assigner)
        and task_modules.supports_sampler(stage.sampler)
        and task_modules.supports_box_loss(stage.box_head)
        and task_modules.supports_cross_entropy(stage.box_head.loss_cls)
        and not (stage.box_head.loss_cls.use_sigmoid or stage.box_head.loss_cls.use_mask)
        and (stage.mask_head is None or _supports_mask_loss(stage.mask_head.loss_mask))
        for stage in get_stages(head)
    )


def _supports_mask_loss(loss: CrossEntropyLoss) -> bool:
    return task_modules.supports_cross_entropy(loss) and loss.use_mask


def compute_roi_losses(
    head: BaseRoIHead,
    pyramid: FeaturePyramid,
    boxes: Tensor,
    is_valid: Tensor,
    targets: PaddedTargets,
) -> dict[str, Tensor]:
    """Return the losses of every stage on (N, P, 4) proposals, under MMDetection's names."""
    stages, losses = get_stages(head), {}
    for index, stage in enumerate(stages):
        samples = task_modules.assign_and_sample(
            stage.assigner, stage.sampler, boxes, is_valid, targets
        )
        labels = targets.labels.gather(1, samples.gt_indices)
        logits, deltas = run_box_head(stage, pyramid, samples.boxes, samples.is_valid)
        stage_losses = _compute_box_head_losses(stage, samples, labels, logits, deltas, targets)
        if stage.mask_head is not None:
            stage_losses["loss_mask"] = _compute_mask_loss(stage, pyramid, samples, labels, targets)
        if not isinstance(head, CascadeRoIHead):
            return stage_losses
        for name, value in stage_losses.items():
            weight = head.stage_loss_weights[index] if "loss" in name else 1
            losses[f"s{index}.{name}"] = value * weight
        if index + 1 < len(stages):
            labels = labels.where(samples.is_positive, logits[..., :-1].argmax(-1))
            deltas, coder = select_class_deltas(deltas.detach(), labels), stage.box_head.bbox_coder
            boxes = task_modules.apply_deltas(coder, samples.boxes, deltas, targets.image_sizes)
            is_valid = samples.is_valid
            if stage.sampler.add_gt_as_proposals:
                is_valid = is_valid & (samples.indices >= targets.boxes.shape[1])
    return losses


def _compute_box_head_losses(
    stage: Stage,
    samples: Samples,
    gt_labels: Tensor,
    logits: Tensor,
    deltas: Tensor,
    targets: PaddedTargets,
) -> dict[str, Tensor]:
    head, is_positive, is_valid = stage.box_head, samples.is_positive, samples.is_valid
    labels = gt_labels.where(is_positive, head.num_classes)
    weights = task_modules.get_label_weights(is_positive, is_valid, stage.train_cfg)
    count = is_valid.sum().clamp(min=1)
    deltas = select_class_deltas(deltas, gt_labels)
    gt_boxes = gather_rows(targets.boxes, samples.gt_indices)
    return {
        "loss_cls": head.loss_cls(logits.flatten(0, 1), labels.flatten(), weights.flatten(), count),
        "acc": ((logits.argmax(-1) == labels) & is_valid).sum() * 100 / count,
        "loss_bbox": task_modules.compute_box_loss(
            head, samples.boxes, deltas, gt_boxes, is_positive, count
        ),
    }


def _compute_mask_loss(
    stage: Stage,
    pyramid: FeaturePyramid,
    samples: Samples,
    labels: Tensor,
    targets: PaddedTargets,
) -> Tensor:
    """The mean over the positives whose instance has a segmentation, `max_mask_rois` at most."""
    has_mask, mask_sizes, runs, offsets = targets[-4:]
    assert has_mask is not None and mask_sizes is not None
    assert runs is not None and offsets is not None
    columns = slice(task_modules.get_max_positives(stage.sampler))
    gt_indices, boxes, labels = (x[:, columns] for x in (samples.gt_indices, samples.boxes, labels))
    is_used = samples.is_positive[:, columns] & has_mask.gather(1, gt_indices)
    if 0 < (max_count := stage.train_cfg.get("max_mask_rois") or 0) < is_used.shape[1]:
        rows = torch.rand(is_used.shape, device=boxes.device).where(is_used, -1).topk(max_count)[1]
        gt_indices, labels, is_used = (x.gather(1, rows) for x in (gt_indices, labels, is_used))
        boxes = gather_rows(boxes, rows)
    boxes = boxes.where(is_used[..., None], 0)  # An empty box reads no pixel.
    first_instances = torch.arange(0, has_mask.numel(), has_mask.shape[1], device=boxes.device)

    def compute_row_losses(
        rois: Tensor, labels: Tensor, crops: Tensor, instances: Tensor, sizes: Tensor
    ) -> tuple[Tensor]:
        logits = run_mask_head(stage, pyramid, rois, labels)
        size = _pair(stage.train_cfg["mask_size"])
        expected = compute_mask_targets(runs, offsets, crops, instances, sizes, size)
        if not stage.train_cfg.get("soft_mask_target", False):
            expected = expected >= 0.5
        losses = F.binary_cross_entropy_with_logits(logits, expected.to(logits), reduction="none")
        return (losses.mean((1, 2)),)

    (losses,) = map_valid_rows(
        compute_row_losses,
        stage.mask_head,
        *(is_used.flatten(), to_rois(boxes), labels.flatten()),
        clip_boxes(boxes, mask_sizes).flatten(0, 1),
        (gt_indices + first_instances[:, None]).flatten(),
        mask_sizes[:, None].expand(-1, boxes.shape[1], -1).flatten(0, 1),
    )
    total = losses.where(is_used.flatten(), 0).sum()
    return stage.mask_head.loss_mask.loss_weight * total / is_used.sum().clamp(min=1)
