"""The region proposal network and RetinaNet's head, on padded batches.

The functions take a head and read its config, so they also serve MMDetection's own classes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import AnchorHead, RetinaHead, RPNHead
from mmdet.models.losses import CrossEntropyLoss, FocalLoss
from mmdet.models.task_modules import AnchorGenerator, PseudoSampler
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.openmmlab.models import task_modules
from swin_det.openmmlab.models.layers import SwinConv2d
from swin_det.openmmlab.models.padding import (
    pad_targets,
    rescale_boxes,
    stack_sizes,
    unpad_detections,
)
from swin_det.ops.assignment import assign_max_iou
from swin_det.ops.boxes import Anchors, generate_anchors, to_rois
from swin_det.ops.cpu.winograd import map_conv3x3, should_use_winograd
from swin_det.ops.execution import promote_to_float32
from swin_det.ops.linear import linear
from swin_det.ops.losses import sum_focal_loss
from swin_det.ops.padded_rows import gather_rows, get_constant, select_top_k
from swin_det.ops.roi_align import FeaturePyramid
from swin_det.structures.padded_batch import PADDING_SCORE, PaddedDetections, PaddedTargets


class _PaddedAnchorHead(AnchorHead):
    """MMDetection's list interface to `predict_from_anchors`."""

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: SampleList, rescale: bool = False
    ) -> list[InstanceData]:
        if not supports_anchor_prediction(self, self.test_cfg):
            return super().predict(x, batch_data_samples, rescale)
        image_sizes = stack_sizes([sample.img_shape for sample in batch_data_samples], x[0].device)
        anchors = build_anchors(self, x)
        results = unpad_detections(predict_from_anchors(self, x, anchors, image_sizes))
        if rescale:
            for instances, sample in zip(results, batch_data_samples, strict=True):
                rescale_boxes(instances, sample)
        return results

    # In MMDetection's code, anchors and boxes take the dtype of the head's outputs.
    def loss_by_feat(self, scores: Any, deltas: Any, *args: Any, **kwargs: Any) -> dict:
        return super().loss_by_feat(*_promote_outputs(scores, deltas), *args, **kwargs)

    def predict_by_feat(self, scores: Any, deltas: Any, *args: Any, **kwargs: Any) -> list:
        return super().predict_by_feat(*_promote_outputs(scores, deltas), *args, **kwargs)


def _promote_outputs(*outputs: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[promote_to_float32(x) for x in levels] for levels in outputs]


@MODELS.register_module()
class SwinRPNHead(_PaddedAnchorHead, RPNHead):
    """`RPNHead` on padded batches. Its loss runs the convolutions at the sampled anchors only."""

    def _init_layers(self) -> None:
        super()._init_layers()
        if self.num_convs == 1:
            self.rpn_conv = SwinConv2d(self.in_channels, self.feat_channels, 3, padding=1)

    def forward_single(self, x: Tensor) -> tuple[Tensor, ...]:
        conv = self.rpn_conv
        if self.num_convs != 1 or torch.is_grad_enabled():
            return super().forward_single(x)
        if should_use_winograd(x, conv.weight):
            outputs = map_conv3x3(x, conv.weight, conv.bias, self.predict_from_hidden)
        else:
            outputs = self.predict_from_hidden(conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return outputs.tensor_split([self.rpn_cls.out_channels], dim=1)

    def predict_from_hidden(self, hidden: Tensor) -> Tensor:
        """Map (..., C) outputs of the 3×3 convolution to the anchors' logits, then their deltas."""
        layers = self.rpn_cls, self.rpn_reg
        weight = torch.cat([layer.weight.flatten(1) for layer in layers])
        return linear(hidden.relu_(), weight, torch.cat([layer.bias for layer in layers]))

    def loss_and_predict(
        self,
        x: Sequence[Tensor],
        batch_data_samples: SampleList,
        proposal_cfg: ConfigDict | None = None,
    ) -> tuple[dict, list[InstanceData]]:
        cfg = self.test_cfg if proposal_cfg is None else proposal_cfg
        is_supported = supports_rpn_loss(self) and supports_anchor_prediction(self, cfg)
        targets = pad_targets(batch_data_samples) if is_supported else None
        if targets is None:
            return super().loss_and_predict(x, batch_data_samples, proposal_cfg)
        require_valid_anchors(self, batch_data_samples)
        losses, proposals = compute_rpn_losses(self, FeaturePyramid(x), targets, cfg)
        return losses, unpad_detections(proposals)


@MODELS.register_module()
class SwinRetinaHead(_PaddedAnchorHead, RetinaHead):
    """`RetinaHead` on padded batches, with a `SwinConv2d` classifier, which `conv_cfg` misses."""

    def _init_layers(self) -> None:
        super()._init_layers()
        self.retina_cls: SwinConv2d = SwinConv2d(
            self.retina_cls.in_channels, self.retina_cls.out_channels, 3, padding=1
        )

    def loss(self, x: Sequence[Tensor], batch_data_samples: SampleList) -> dict:
        targets = pad_targets(batch_data_samples) if supports_retina_loss(self) else None
        if targets is None:
            return super().loss(x, batch_data_samples)
        require_valid_anchors(self, batch_data_samples)
        return compute_retina_losses(self, x, targets)


def build_anchors(head: AnchorHead, maps: Sequence[Tensor]) -> Anchors:
    """Return the anchors of the head's generator for (N, C, H, W) `maps`."""
    return generate_anchors(maps, head.prior_generator.strides, _get_base_anchors(head))


def _get_base_anchors(head: AnchorHead) -> list[tuple]:
    return [tuple(map(tuple, boxes.tolist())) for boxes in head.prior_generator.base_anchors]


def _supports_anchors(head: AnchorHead) -> bool:
    generator = head.prior_generator
    return (
        type(head) in (RPNHead, SwinRPNHead, RetinaHead, SwinRetinaHead)
        and type(generator) is AnchorGenerator
        and not generator.use_box_type
        and type(head.loss_cls) in (CrossEntropyLoss, FocalLoss)
        and head.use_sigmoid_cls
        and task_modules.supports_coder(head.bbox_coder)
    )


def _flatten_levels(maps: Sequence[Tensor], channels: int) -> Tensor:
    """Concatenate (N, A * channels, H, W) outputs into (N, anchors, channels)."""
    return torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, channels) for x in maps], 1)


def supports_anchor_prediction(head: AnchorHead, cfg: Any) -> bool:
    """Return whether `predict_from_anchors` covers the head and its test or proposal config."""
    return (
        _supports_anchors(head)
        and cfg is not None
        and task_modules.supports_nms(cfg)
        and cfg.get("nms_pre", -1) > 0
        # RetinaNet measures boxes after rescaling them to the original image.
        and (isinstance(head, RPNHead) or cfg.get("min_bbox_size", -1) <= 0)
    )


@torch.no_grad()
def predict_from_anchors(
    head: AnchorHead,
    maps: Sequence[Tensor],
    anchors: Anchors,
    image_sizes: Tensor,
    cfg: Any = None,
    score_threshold: Tensor | None = None,
) -> PaddedDetections:
    """Return an RPN's proposals or RetinaNet's detections.

    Args:
        cfg: by default the head's `test_cfg`.
        score_threshold: replaces the config's `score_thr`.
    """
    cfg = head.test_cfg if cfg is None else cfg
    level_logits, level_deltas = head(maps)
    top_logits, top_indices, start = [], [], 0
    for logits in level_logits:
        logits = logits.permute(0, 2, 3, 1).flatten(1)
        values, indices = select_top_k(logits, cfg["nms_pre"], -math.inf)
        top_logits.append(values)
        top_indices.append(indices + start)
        start += logits.shape[1]
    logits, indices = promote_to_float32(torch.cat(top_logits, 1)), torch.cat(top_indices, 1)
    rows = indices // head.cls_out_channels
    deltas = gather_rows(_flatten_levels(level_deltas, 4), rows)
    boxes = task_modules.apply_deltas(head.bbox_coder, anchors.boxes[rows], deltas, image_sizes)

    scores, is_rpn = logits.sigmoid(), isinstance(head, RPNHead)
    is_valid = logits > -math.inf
    if not is_rpn:
        is_valid &= scores > (
            cfg.get("score_thr", 0) if score_threshold is None else score_threshold
        )
    if cfg.get("min_bbox_size", -1) >= 0:
        is_valid &= (boxes[..., 2:] - boxes[..., :2] > cfg["min_bbox_size"]).all(-1)
    scores = scores.where(is_valid, PADDING_SCORE)
    if not is_rpn:
        labels = indices - rows * head.cls_out_channels
        return task_modules.select_detections(cfg, boxes[:, None], scores[:, None], labels[:, None])
    by_level = (len(maps), cfg["nms_pre"])
    proposals = task_modules.select_detections(
        cfg, boxes.unflatten(1, by_level), scores.unflatten(1, by_level)
    )
    return proposals._replace(labels=torch.zeros_like(proposals.labels))


def require_valid_anchors(head: AnchorHead, samples: SampleList) -> None:
    """Raise if `allowed_border` excludes every anchor of an image. Reads no device tensor."""
    border = head.train_cfg["allowed_border"]
    if border < 0:
        return
    # The smallest image size that contains some copy of each base anchor.
    min_sizes = [
        [
            box[axis + 2] + max(math.ceil((-border - box[axis]) / stride[axis]), 0) * stride[axis]
            for axis in (0, 1)
        ]
        for boxes, stride in zip(_get_base_anchors(head), head.prior_generator.strides, strict=True)
        for box in boxes
    ]
    for height, width in (sample.img_shape[:2] for sample in samples):
        if not any(x < width + border and y < height + border for x, y in min_sizes):
            raise ValueError(  # as MMDetection does
                f"There is no valid anchor inside an image of {width}×{height} with "
                f"allowed_border={border}. Enlarge the image, or set allowed_border=-1."
            )


def _find_valid_anchors(head: AnchorHead, anchors: Anchors, targets: PaddedTargets) -> Tensor:
    """Return (N, anchors) flags: within `pad_shape`, and within `allowed_border` of the image."""
    is_valid = (anchors.origins[:, :2] < targets.padded_sizes[:, None]).all(-1)
    is_valid = is_valid[..., None].expand(-1, -1, head.num_base_priors).flatten(1)
    border = head.train_cfg["allowed_border"]
    if border < 0:
        return is_valid
    starts, ends = anchors.boxes.float().split(2, -1)
    is_inside = (starts >= -border) & (ends < targets.image_sizes[:, None] + border)
    return is_valid & is_inside.all(-1)


def _supports_anchor_loss(head: AnchorHead) -> bool:
    return (
        _supports_anchors(head)
        and head.train_cfg is not None
        and task_modules.supports_assigner(head.assigner)
        and task_modules.supports_box_loss(head)
    )


def supports_rpn_loss(head: AnchorHead) -> bool:
    """Return whether the loss is a sum over a few anchors, each computed from one 3×3 patch."""
    return (
        type(head) is SwinRPNHead
        and _supports_anchor_loss(head)
        and head.num_convs == 1
        and all(x_stride == y_stride for x_stride, y_stride in head.prior_generator.strides)
        and task_modules.supports_sampler(head.sampler)
        and task_modules.supports_cross_entropy(head.loss_cls)
        and not head.sampler.add_gt_as_proposals
    )


def compute_rpn_losses(
    head: SwinRPNHead, pyramid: FeaturePyramid, targets: PaddedTargets, proposal_cfg: Any
) -> tuple[dict[str, Tensor], PaddedDetections]:
    """Return the RPN's losses, and its proposals for the RoI head."""
    anchors = build_anchors(head, pyramid.maps)
    is_valid = _find_valid_anchors(head, anchors, targets)
    priors = anchors.boxes.float()[None]
    samples = task_modules.assign_and_sample(head.assigner, head.sampler, priors, is_valid, targets)
    logits, deltas = _predict_at_anchors(head, pyramid, anchors, samples.indices)

    positive_counts = samples.is_positive.sum(1)
    negative_counts = samples.is_valid.sum(1) - positive_counts
    count = (positive_counts.clamp(min=1) + negative_counts.clamp(min=1)).sum()
    weights = task_modules.get_label_weights(samples.is_positive, samples.is_valid, head.train_cfg)
    entropies = F.binary_cross_entropy_with_logits(
        logits, samples.is_positive.to(logits.dtype), weights.to(logits.dtype), reduction="sum"
    )
    gt_boxes = gather_rows(targets.boxes, samples.gt_indices)
    losses = {
        "loss_rpn_cls": task_modules.average_loss(entropies, count, head.loss_cls.loss_weight),
        "loss_rpn_bbox": task_modules.compute_box_loss(
            head, samples.boxes, deltas, gt_boxes, samples.is_positive, count
        ),
    }
    image_sizes = targets.image_sizes
    return losses, predict_from_anchors(head, pyramid.maps, anchors, image_sizes, proposal_cfg)


def _predict_at_anchors(
    head: SwinRPNHead, pyramid: FeaturePyramid, anchors: Anchors, indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, S) logits and (N, S, 4) deltas of the anchors with these (N, S) indices."""
    anchor_count, device = head.num_base_priors, indices.device
    locations = indices.flatten() // anchor_count
    levels = torch.cat(
        [
            torch.full((x.shape[2] * x.shape[3],), level, device=device)
            for level, x in enumerate(pyramid.maps)
        ]
    )[locations]
    # RoIAlign of a box of 3×3 pixels, with one sample at each pixel's center, is that patch.
    strides = [stride for stride, _ in head.prior_generator.strides]
    extents = get_constant(tuple((-s, -s, 2 * s, 2 * s) for s in strides), anchors.origins)
    rois = to_rois((anchors.origins[locations] + extents[levels]).view(*indices.shape, 4))
    patches = pyramid.roi_align(rois, levels, tuple(1 / s for s in strides), (3, 3), 1, margin=0.5)
    weight = head.rpn_conv.weight.flatten(1)
    outputs = head.predict_from_hidden(linear(patches.flatten(1), weight, head.rpn_conv.bias))
    logits, deltas = promote_to_float32(outputs).tensor_split([anchor_count], dim=1)
    base_indices = indices.reshape(-1, 1) % anchor_count
    deltas = gather_rows(deltas.unflatten(1, (anchor_count, 4)), base_indices)
    return logits.gather(1, base_indices).view(indices.shape), deltas.view(*indices.shape, 4)


def supports_retina_loss(head: AnchorHead) -> bool:
    return (
        type(head) is SwinRetinaHead
        and _supports_anchor_loss(head)
        and type(head.sampler) is PseudoSampler
        and type(head.loss_cls) is FocalLoss
        and head.loss_cls.reduction == "mean"
        and not head.loss_cls.activated
    )


def compute_retina_losses(
    head: SwinRetinaHead, maps: Sequence[Tensor], targets: PaddedTargets
) -> dict[str, Tensor]:
    """Return RetinaNet's losses over all anchors."""
    anchors = build_anchors(head, maps)
    priors, thresholds = anchors.boxes.float()[None], task_modules.get_thresholds(head.assigner)
    is_valid = _find_valid_anchors(head, anchors, targets)
    assignments, _ = assign_max_iou(priors, is_valid, targets.boxes, targets.counts, thresholds)
    is_positive, gt_indices = assignments > 0, (assignments - 1).clamp(min=0)
    labels = targets.labels.gather(1, gt_indices).where(is_positive, head.num_classes)
    weights = task_modules.get_label_weights(is_positive, assignments >= 0, head.train_cfg)
    count = is_positive.sum(1).clamp(min=1).sum()

    level_logits, level_deltas = head(maps)
    logits, loss = _flatten_levels(level_logits, head.num_classes).flatten(0, 1), head.loss_cls
    total = sum_focal_loss(logits, labels.flatten(), weights.flatten(), loss.alpha, loss.gamma)
    deltas = promote_to_float32(_flatten_levels(level_deltas, 4))
    gt_boxes = gather_rows(targets.boxes, gt_indices)
    return {
        "loss_cls": task_modules.average_loss(total, count, loss.loss_weight),
        "loss_bbox": task_modules.compute_box_loss(
            head, priors.to(deltas.dtype), deltas, gt_boxes, is_positive, count
        ),
    }
