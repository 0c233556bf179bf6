"""Running a config's assigner, sampler, box coder, losses and NMS on padded batches.

Each `supports_*` function names the options that its counterpart covers. With any others, a head
runs MMDetection's own code.
"""

from typing import Any, NamedTuple

import torch
from mmdet.models.losses import CrossEntropyLoss, GIoULoss, L1Loss, SmoothL1Loss
from mmdet.models.task_modules import (
    AssignResult,
    BboxOverlaps2D,
    DeltaXYWHBBoxCoder,
    MaxIoUAssigner,
    RandomSampler,
)
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.ops.assignment import IoUThresholds, assign_max_iou, sample_assignments
from swin_det.ops.boxes import clip_boxes, decode_boxes, encode_boxes, suppress_overlaps
from swin_det.ops.losses import compute_giou_loss
from swin_det.ops.padded_rows import gather_rows, select_top_k
from swin_det.structures.padded_batch import PADDING_SCORE, PaddedDetections, PaddedTargets

_LOSS_EPS = torch.finfo(torch.float32).eps  # mmdet adds it to every `avg_factor`.


@TASK_UTILS.register_module()
class SwinMaxIoUAssigner(MaxIoUAssigner):
    """`MaxIoUAssigner` in memory linear in the priors, with no host synchronization."""

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        priors, gt_boxes = pred_instances.priors, gt_instances.bboxes
        are_boxes = all(
            isinstance(boxes, Tensor) and boxes.shape[1:] == (4,) and len(boxes)
            for boxes in (priors, gt_boxes)
        )
        if not (are_boxes and priors.dtype == gt_boxes.dtype and supports_assigner(self)):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)
        is_valid = priors.new_ones(1, len(priors), dtype=torch.bool)
        counts = priors.new_full((1,), len(gt_boxes), dtype=torch.int64)
        (assignments,), (max_ious,) = assign_max_iou(
            priors.detach()[None], is_valid, gt_boxes[None], counts, get_thresholds(self)
        )
        labels = gt_instances.labels[(assignments - 1).clamp(min=0)].where(assignments > 0, -1)
        return AssignResult(len(gt_boxes), assignments, max_ious, labels)


def supports_assigner(assigner: Any) -> bool:
    return (
        type(assigner) is SwinMaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and isinstance(assigner.neg_iou_thr, float)
        and min(assigner.pos_iou_thr, assigner.neg_iou_thr) > 0
        and assigner.gt_max_assign_all
        and assigner.perm_repeat_gt_cfg is None
        and assigner.ignore_iof_thr <= 0
    )


def get_thresholds(assigner: MaxIoUAssigner) -> IoUThresholds:
    min_positive = assigner.min_pos_iou if assigner.match_low_quality else None
    return IoUThresholds(assigner.pos_iou_thr, assigner.neg_iou_thr, min_positive)


class Samples(NamedTuple):
    """The S priors of each image that a loss is computed on. All fields are (N, S, ...)."""

    indices: Tensor  # into the priors, after the G instances if the sampler adds those
    boxes: Tensor
    gt_indices: Tensor  # 0 where `is_positive` is False
    is_positive: Tensor
    is_valid: Tensor


def supports_sampler(sampler: Any) -> bool:
    return type(sampler) is RandomSampler and get_max_positives(sampler) > 0


def get_max_positives(sampler: RandomSampler) -> int:
    return int(sampler.num * sampler.pos_fraction)


def assign_and_sample(
    assigner: MaxIoUAssigner,
    sampler: RandomSampler,
    priors: Tensor,
    is_valid: Tensor,
    targets: PaddedTargets,
) -> Samples:
    """Sample from (N or 1, P, 4) `priors` with an (N, P) validity mask. Positives come first."""
    thresholds = get_thresholds(assigner)
    assignments, _ = assign_max_iou(priors, is_valid, targets.boxes, targets.counts, thresholds)
    if sampler.add_gt_as_proposals:
        numbers = torch.arange(1, targets.boxes.shape[1] + 1, device=priors.device)
        gt_assignments = torch.where(numbers <= targets.counts[:, None], numbers, -1)
        assignments = torch.cat([gt_assignments, assignments], 1)
        priors = torch.cat([targets.boxes, priors.expand(len(is_valid), -1, -1)], 1)
    indices, is_positive, is_sampled = sample_assignments(
        assignments, sampler.num, get_max_positives(sampler), sampler.neg_pos_ub
    )
    gt_indices = (assignments.gather(1, indices) - 1).where(is_positive, 0)
    return Samples(indices, gather_rows(priors, indices), gt_indices, is_positive, is_sampled)


def get_label_weights(is_positive: Tensor, is_valid: Tensor, train_cfg: Any) -> Tensor:
    """Return the float32 weight of each prior in the classification loss."""
    weights = is_valid.float()
    if train_cfg["pos_weight"] > 0:
        return weights.masked_fill(is_positive, train_cfg["pos_weight"])
    return weights


def supports_coder(coder: Any) -> bool:
    return type(coder) is DeltaXYWHBBoxCoder and not (coder.add_ctr_clamp or coder.use_box_type)


def apply_deltas(
    coder: DeltaXYWHBBoxCoder, priors: Tensor, deltas: Tensor, image_sizes: Tensor | None = None
) -> Tensor:
    """Decode (N, ..., 4) deltas and, given the (N, 2) `image_sizes`, clip as the coder does."""
    boxes = decode_boxes(priors, deltas, tuple(coder.means), tuple(coder.stds))
    if image_sizes is None or not coder.clip_border:
        return boxes
    return clip_boxes(boxes, image_sizes)


def supports_cross_entropy(loss: Any) -> bool:
    return (
        type(loss) is CrossEntropyLoss
        and loss.reduction == "mean"
        and loss.class_weight is None
        and loss.ignore_index is None
    )


def supports_box_loss(head: Any) -> bool:
    loss = head.loss_bbox
    is_known = type(loss) in (L1Loss, SmoothL1Loss, GIoULoss) and loss.reduction == "mean"
    return is_known and supports_coder(head.bbox_coder)


def compute_box_loss(
    head: Any, priors: Tensor, deltas: Tensor, gt_boxes: Tensor, is_positive: Tensor, count: Tensor
) -> Tensor:
    """Return the head's `loss_bbox`, summed over the positives and divided by `count`.

    `priors`, `deltas` and `gt_boxes` are (N, S, 4), and `is_positive` is (N, S).
    """
    coder, loss, is_positive = head.bbox_coder, head.loss_bbox, is_positive[..., None]
    if head.reg_decoded_bbox:
        predictions, expected = apply_deltas(coder, priors, deltas), gt_boxes
    else:
        predictions = deltas
        expected = encode_boxes(priors, gt_boxes, tuple(coder.means), tuple(coder.stds))
    # Other rows may have no area, and a NaN would survive a weight of zero in the gradient.
    predictions, expected = predictions.where(is_positive, 0), expected.where(is_positive, 0)
    if type(loss) is not GIoULoss:
        return loss(predictions, expected, avg_factor=count)
    losses = compute_giou_loss(predictions, expected, loss.eps).where(is_positive[..., 0], 0)
    return average_loss(losses.sum(), count, loss.loss_weight)


def average_loss(total: Tensor, count: Tensor, loss_weight: float) -> Tensor:
    return loss_weight * total / (count + _LOSS_EPS)


def supports_nms(cfg: Any) -> bool:
    nms = cfg.get("nms") or {}
    return (
        {"iou_threshold"} <= set(nms) <= {"type", "iou_threshold", "class_agnostic"}
        and nms.get("type", "nms") == "nms"
        and (cfg.get("max_per_img") or 0) > 0
    )


def select_detections(
    cfg: Any, boxes: Tensor, scores: Tensor, labels: Tensor | None = None
) -> PaddedDetections:
    """Run the config's NMS, and keep each image's `max_per_img` highest scores.

    Args:
        boxes: (N, G, P, 4). Without `labels`, each of the G groups is a class or a level.
        scores: (N, G, P) probabilities, or `PADDING_SCORE`.
        labels: (N, 1, P), for one group that mixes the classes.
    """
    batch_size, _, group_size = scores.shape
    threshold = cfg["nms"]["iou_threshold"]
    if cfg["nms"].get("class_agnostic"):
        scores = suppress_overlaps(boxes.flatten(1, 2), scores.flatten(1), threshold)
    else:
        group_labels = None if labels is None else labels[:, 0]
        scores = suppress_overlaps(
            boxes.flatten(0, 1), scores.flatten(0, 1), threshold, group_labels
        )
    scores, indices = select_top_k(scores.view(batch_size, -1), cfg["max_per_img"], PADDING_SCORE)
    labels = indices // group_size if labels is None else labels[:, 0].gather(1, indices)
    boxes = gather_rows(boxes.flatten(1, 2), indices).where(scores[..., None] >= 0, 0)
    return PaddedDetections(boxes, scores, labels)
