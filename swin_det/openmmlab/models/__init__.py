"""The backbone and subclasses of MMDetection's detector parts, with the same parameters."""

from swin_det.openmmlab.models.anchor_heads import SwinRetinaHead, SwinRPNHead
from swin_det.openmmlab.models.backbone import SwinBackbone
from swin_det.openmmlab.models.layers import (
    SwinConv2d,
    SwinShared2FCBBoxHead,
    SwinShared4Conv1FCBBoxHead,
)
from swin_det.openmmlab.models.mask_head import SwinMaskHead
from swin_det.openmmlab.models.neck import SwinFPN
from swin_det.openmmlab.models.roi_heads import SwinCascadeRoIHead, SwinRoIHead
from swin_det.openmmlab.models.roi_stages import SwinRoIExtractor
from swin_det.openmmlab.models.task_modules import SwinMaxIoUAssigner

__all__ = [
    "SwinBackbone",
    "SwinCascadeRoIHead",
    "SwinConv2d",
    "SwinFPN",
    "SwinMaskHead",
    "SwinMaxIoUAssigner",
    "SwinRPNHead",
    "SwinRetinaHead",
    "SwinRoIExtractor",
    "SwinRoIHead",
    "SwinShared2FCBBoxHead",
    "SwinShared4Conv1FCBBoxHead",
]
