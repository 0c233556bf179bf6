"""The stages of an RoI head: pooling RoIs from the pyramid, and running the box and mask heads.

A standard RoI head is a cascade of one stage.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import (
    BaseRoIHead,
    CascadeRoIHead,
    ConvFCBBoxHead,
    FCNMaskHead,
    Shared2FCBBoxHead,
    Shared4Conv1FCBBoxHead,
    SingleRoIExtractor,
)
from mmdet.registry import MODELS
from torch import Tensor

from swin_det.openmmlab.models import task_modules
from swin_det.openmmlab.models.layers import SwinShared2FCBBoxHead, SwinShared4Conv1FCBBoxHead
from swin_det.openmmlab.models.mask_head import SwinMaskHead
from swin_det.ops.boxes import to_rois
from swin_det.ops.execution import promote_to_float32
from swin_det.ops.padded_rows import map_valid_rows
from swin_det.ops.roi_align import FeaturePyramid

_STAGE_ATTRIBUTES = (
    *("bbox_roi_extractor", "bbox_head", "mask_roi_extractor", "mask_head"),
    *("bbox_assigner", "bbox_sampler", "train_cfg"),
)


_BOX_HEAD_TYPES = (
    *(ConvFCBBoxHead, Shared2FCBBoxHead, Shared4Conv1FCBBoxHead),
    *(SwinShared2FCBBoxHead, SwinShared4Conv1FCBBoxHead),
)


@MODELS.register_module()
class SwinRoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor` for channels-last maps. It never rounds RoIs to the maps' precision."""

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        if roi_scale_factor is not None or not _is_aligned_average(self):
            return super().forward([*map(promote_to_float32, feats)], rois, roi_scale_factor)
        return _pool_rois(self, FeaturePyramid(feats), rois)


class Stage(NamedTuple):
    """The parts of one stage. Those for masks or for training are None where the head has none."""

    box_extractor: Any
    box_head: Any
    mask_extractor: Any
    mask_head: Any
    assigner: Any
    sampler: Any
    train_cfg: Any


def get_stages(head: BaseRoIHead) -> list[Stage]:
    """Return the parts of each stage."""
    parts = [getattr(head, name, None) for name in _STAGE_ATTRIBUTES]
    if not isinstance(head, CascadeRoIHead):
        return [Stage(*parts)]
    return [Stage(*(part[i] if part else None for part in parts)) for i in range(head.num_stages)]


def _is_aligned_average(extractor: SingleRoIExtractor) -> bool:
    layer = extractor.roi_layers[0]
    return type(layer) is RoIAlign and layer.pool_mode == "avg" and layer.aligned


def supports_stages(head: BaseRoIHead) -> bool:
    """Return whether the functions of this module cover every stage's parts."""
    if head.with_shared_head or not head.with_bbox:
        return False
    return all(
        type(stage.box_head) in _BOX_HEAD_TYPES
        and stage.box_head.with_cls
        and stage.box_head.with_reg
        and not stage.box_head.custom_cls_channels
        and task_modules.supports_coder(stage.box_head.bbox_coder)
        and (stage.mask_head is None or type(stage.mask_head) in (FCNMaskHead, SwinMaskHead))
        and all(
            type(extractor) in (SingleRoIExtractor, SwinRoIExtractor)
            and _is_aligned_average(extractor)
            for extractor in _list_extractors(stage)
        )
        for stage in get_stages(head)
    )


def _list_extractors(stage: Stage) -> list[Any]:
    return [stage.box_extractor, *([] if stage.mask_head is None else [stage.mask_extractor])]


def has_swin_stages(head: BaseRoIHead) -> bool:
    """Return False if the config names a stock part whose code the padded path would bypass."""
    return all(
        isinstance(stage.mask_head, SwinMaskHead | None)
        and all(isinstance(extractor, SwinRoIExtractor) for extractor in _list_extractors(stage))
        for stage in get_stages(head)
    )


def _pool_rois(extractor: SingleRoIExtractor, pyramid: FeaturePyramid, rois: Tensor) -> Tensor:
    layer = extractor.roi_layers[0]
    scales = tuple(level.spatial_scale for level in extractor.roi_layers)[: len(pyramid.maps)]
    levels = extractor.map_roi_levels(rois, len(scales))
    return pyramid.roi_align(rois, levels, scales, layer.output_size, layer.sampling_ratio)


def run_box_head(
    stage: Stage, pyramid: FeaturePyramid, boxes: Tensor, is_valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (N, P, classes + 1) logits and (N, P, classes or 1, 4) deltas of (N, P, 4) boxes."""

    def run(rois: Tensor) -> tuple[Tensor, ...]:
        return stage.box_head(_pool_rois(stage.box_extractor, pyramid, rois))

    outputs = map_valid_rows(run, stage.box_head, is_valid.flatten(), to_rois(boxes))
    logits, deltas = (promote_to_float32(x).unflatten(0, is_valid.shape) for x in outputs)
    return logits, deltas.unflatten(2, (-1, 4))


def select_class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    if deltas.shape[2] == 1:
        return deltas[:, :, 0]
    return deltas.gather(2, labels[:, :, None, None].expand(-1, -1, 1, 4))[:, :, 0]


def run_mask_head(stage: Stage, pyramid: FeaturePyramid, rois: Tensor, labels: Tensor) -> Tensor:
    """Return the (K, h, w) logits of each RoI's own class."""
    head, features = stage.mask_head, _pool_rois(stage.mask_extractor, pyramid, rois)
    if isinstance(head, SwinMaskHead):
        return promote_to_float32(head(features, labels)[:, 0])
    channels = torch.zeros_like(labels) if head.class_agnostic else labels
    return head(features)[torch.arange(labels.shape[0], device=labels.device), channels]
