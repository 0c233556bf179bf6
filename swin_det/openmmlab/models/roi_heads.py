"""The RoI heads of Faster, Mask and Cascade R-CNN, and their predictions on padded batches.

The functions take a head and read its config, so they also serve MMDetection's own classes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.roi_heads import (
    BaseRoIHead,
    CascadeRoIHead,
    StandardRoIHead,
)
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor

from swin_det.openmmlab.models import task_modules
from swin_det.openmmlab.models.padding import (
    pad_proposals,
    pad_targets,
    rescale_boxes,
    stack_sizes,
    unpad_detections,
)
from swin_det.openmmlab.models.roi_losses import compute_roi_losses, supports_stage_losses
from swin_det.openmmlab.models.roi_stages import (
    get_stages,
    has_swin_stages,
    run_box_head,
    run_mask_head,
    select_class_deltas,
    supports_stages,
)
from swin_det.ops.boxes import to_rois
from swin_det.ops.padded_rows import map_valid_rows
from swin_det.ops.roi_align import FeaturePyramid
from swin_det.structures.padded_batch import PADDING_SCORE, PaddedDetections

# A sample's xyxy box in its original pixels. The caller reads no mask that is centered outside it.
MASK_REGION_KEY = "mask_region"


class _PaddedRoIHead(BaseRoIHead):
    """MMDetection's list interface to `compute_roi_losses` and `detect_objects`."""

    def loss(
        self,
        x: Sequence[Tensor],
        rpn_results_list: list[InstanceData],
        batch_data_samples: SampleList,
    ) -> dict:
        is_supported = supports_roi_loss(self)
        targets = pad_targets(batch_data_samples, self.with_mask) if is_supported else None
        if targets is None:
            return super().loss(x, rpn_results_list, batch_data_samples)
        proposals = pad_proposals(rpn_results_list)
        return compute_roi_losses(self, FeaturePyramid(x), *proposals, targets)

    def predict(
        self,
        x: Sequence[Tensor],
        rpn_results_list: list[InstanceData],
        batch_data_samples: SampleList,
        rescale: bool = False,
    ) -> list[InstanceData]:
        if not (supports_roi_prediction(self) and has_swin_parts(self)):
            return super().predict(x, rpn_results_list, batch_data_samples, rescale)
        pyramid = FeaturePyramid(x)
        image_sizes = stack_sizes([sample.img_shape for sample in batch_data_samples], x[0].device)
        detections = detect_objects(self, pyramid, *pad_proposals(rpn_results_list), image_sizes)
        detections = add_masks(
            self, pyramid, detections, _select_for_masks(detections, batch_data_samples)
        )
        return convert_detections(self, detections, batch_data_samples, rescale)


@MODELS.register_module()
class SwinRoIHead(_PaddedRoIHead, StandardRoIHead):
    """`StandardRoIHead` on padded batches."""


@MODELS.register_module()
class SwinCascadeRoIHead(_PaddedRoIHead, CascadeRoIHead):
    """`CascadeRoIHead` on padded batches."""


def _select_for_masks(detections: PaddedDetections, samples: SampleList) -> Tensor:
    """Return (N, D) flags: valid, and centered in the sample's `MASK_REGION_KEY` if it has one."""
    if not all(MASK_REGION_KEY in sample for sample in samples):
        return detections.is_valid
    boxes = detections.boxes
    regions = boxes.new_tensor([sample.get(MASK_REGION_KEY) for sample in samples])[:, None]
    scales = boxes.new_tensor([sample.scale_factor for sample in samples])[:, None]
    centers = (boxes[..., :2] + boxes[..., 2:]) / (2 * scales)
    is_inside = (centers >= regions[..., :2]) & (centers <= regions[..., 2:])
    return detections.is_valid & is_inside.all(-1)


def supports_roi_prediction(head: BaseRoIHead) -> bool:
    cfg = head.test_cfg
    return _supports_head(head) and cfg is not None and task_modules.supports_nms(cfg)


def supports_roi_loss(head: BaseRoIHead) -> bool:
    return _supports_head(head) and has_swin_parts(head) and supports_stage_losses(head)


def has_swin_parts(head: BaseRoIHead) -> bool:
    return isinstance(head, _PaddedRoIHead) and has_swin_stages(head)


def _supports_head(head: BaseRoIHead) -> bool:
    head_types = (StandardRoIHead, SwinRoIHead, CascadeRoIHead, SwinCascadeRoIHead)
    return type(head) in head_types and supports_stages(head)


def detect_objects(
    head: BaseRoIHead,
    pyramid: FeaturePyramid,
    boxes: Tensor,
    is_valid: Tensor,
    image_sizes: Tensor,
    score_threshold: Tensor | None = None,
) -> PaddedDetections:
    """Classify and refine (N, P, 4) proposals, and suppress duplicates.

    Args:
        score_threshold: replaces the config's `score_thr`.
    """
    *earlier_stages, last_stage = get_stages(head)
    stage_logits = []
    for stage in earlier_stages:
        logits, deltas = run_box_head(stage, pyramid, boxes, is_valid)
        deltas = select_class_deltas(deltas, logits[..., :-1].argmax(-1))
        boxes = task_modules.apply_deltas(stage.box_head.bbox_coder, boxes, deltas, image_sizes)
        stage_logits.append(logits)
    logits, deltas = run_box_head(last_stage, pyramid, boxes, is_valid)
    if stage_logits:
        logits = (sum(stage_logits) + logits) / head.num_stages

    scores = logits.softmax(-1)[..., :-1].mT
    threshold = head.test_cfg["score_thr"] if score_threshold is None else score_threshold
    scores = scores.where(is_valid[:, None] & (scores > threshold), PADDING_SCORE)
    coder = last_stage.box_head.bbox_coder
    boxes = task_modules.apply_deltas(coder, boxes[:, None], deltas.transpose(1, 2), image_sizes)
    return task_modules.select_detections(head.test_cfg, boxes.expand(*scores.shape, 4), scores)


def predict_masks(
    head: BaseRoIHead, pyramid: FeaturePyramid, rois: Tensor, labels: Tensor
) -> Tensor:
    """Return the (K, h, w) mask probabilities of (K, 5) RoIs, averaged over the stages."""
    grids = [run_mask_head(stage, pyramid, rois, labels).sigmoid() for stage in get_stages(head)]
    return torch.stack(grids).mean(0) if len(grids) > 1 else grids[0]


def add_masks(
    head: BaseRoIHead, pyramid: FeaturePyramid, detections: PaddedDetections, is_required: Tensor
) -> PaddedDetections:
    """Return `detections` with any masks. A mask that is not `is_required` may be empty."""
    if not head.with_mask:
        return detections
    (masks,) = map_valid_rows(
        lambda rois, labels: (predict_masks(head, pyramid, rois, labels),),
        head.mask_head,
        *(is_required.flatten(), to_rois(detections.boxes), detections.labels.flatten()),
    )
    return detections._replace(masks=masks.unflatten(0, detections.scores.shape))


def convert_detections(
    head: Any, detections: PaddedDetections, samples: SampleList, rescale: bool
) -> list[InstanceData]:
    """Return each image's detections as MMDetection does, with masks of the image's size."""
    results = unpad_detections(detections)
    if detections.masks is not None:
        grids = [instances.pop("masks")[:, None] for instances in results]
        metas = [sample.metainfo for sample in samples]
        return get_stages(head)[-1].mask_head.predict_by_feat(
            grids, results, metas, head.test_cfg, rescale, activate_map=True
        )
    if rescale:
        for instances, sample in zip(results, samples, strict=True):
            rescale_boxes(instances, sample)
    return results
