"""A whole detector as functions of fixed-shape tensors, which never read the device."""

from typing import Any

import torch
from mmdet.models.detectors import CascadeRCNN, FasterRCNN, MaskRCNN, RetinaNet
from mmdet.structures import SampleList
from torch import Tensor

from swin_det.openmmlab.models import anchor_heads, roi_heads
from swin_det.openmmlab.models.roi_losses import compute_roi_losses
from swin_det.ops.roi_align import FeaturePyramid
from swin_det.structures.padded_batch import PaddedDetections, PaddedTargets


class PaddedDetector:
    """Connects the heads of an MMDetection `model` without converting to lists between them.

    CUDA graphs capture these methods, and the export traces them.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.roi_head = getattr(model, "roi_head", None)
        self.anchor_head: Any = getattr(model, "rpn_head" if self.roi_head else "bbox_head", None)
        self.with_mask = getattr(self.roi_head, "with_mask", False)

    def _supports_detector(self) -> bool:
        detector_types = (CascadeRCNN, FasterRCNN, MaskRCNN, RetinaNet)
        return type(self.model) in detector_types and self.anchor_head is not None

    def supports_prediction(self) -> bool:
        """Return whether `predict` covers the model's types and options."""
        head = self.anchor_head
        return (
            self._supports_detector()
            and anchor_heads.supports_anchor_prediction(head, getattr(head, "test_cfg", None))
            and (self.roi_head is None or roi_heads.supports_roi_prediction(self.roi_head))
        )

    def has_swin_heads(self) -> bool:
        """Return whether the model's own `predict` runs the same code as this class."""
        head_types = (anchor_heads.SwinRPNHead, anchor_heads.SwinRetinaHead)
        return (
            self._supports_detector()
            and isinstance(self.anchor_head, head_types)
            and (self.roi_head is None or roi_heads.has_swin_parts(self.roi_head))
        )

    def supports_losses(self) -> bool:
        """Return whether `compute_losses` covers the model's types and options."""
        if not self._supports_detector():
            return False
        if self.roi_head is None:
            return anchor_heads.supports_retina_loss(self.anchor_head)
        return (
            anchor_heads.supports_rpn_loss(self.anchor_head)
            and anchor_heads.supports_anchor_prediction(self.anchor_head, self._get_proposal_cfg())
            and roi_heads.supports_roi_loss(self.roi_head)
        )

    def _get_proposal_cfg(self) -> Any:
        return self.model.train_cfg.get("rpn_proposal", self.model.test_cfg.rpn)

    def normalize_images(self, images: Tensor, extents: Tensor) -> Tensor:
        """Do `DetDataPreprocessor`'s arithmetic on a padded (N, C, H, W) batch.

        Args:
            extents: (N, 2) widths and heights, beyond which `images` is padding.
        """
        preprocessor = self.model.data_preprocessor
        if preprocessor._channel_conversion:
            images = images.flip(1)
        images = images.float()
        if preprocessor._enable_normalize:
            images = (images - preprocessor.mean) / preprocessor.std
        widths, heights = extents[:, None, None, None].unbind(-1)
        y, x = (torch.arange(size, device=images.device) for size in images.shape[2:])
        return images.where((y[:, None] < heights) & (x < widths), preprocessor.pad_value)

    def compute_losses(self, images: Tensor, targets: PaddedTargets) -> dict[str, Tensor]:
        """Return the losses of normalized (N, C, H, W) `images`, under MMDetection's names."""
        maps = self.model.extract_feat(images)
        if self.roi_head is None:
            return anchor_heads.compute_retina_losses(self.anchor_head, maps, targets)
        pyramid = FeaturePyramid(maps)
        losses, proposals = anchor_heads.compute_rpn_losses(
            self.anchor_head, pyramid, targets, self._get_proposal_cfg()
        )
        return losses | compute_roi_losses(
            self.roi_head, pyramid, proposals.boxes, proposals.is_valid, targets
        )

    def detect_boxes(
        self, images: Tensor, image_sizes: Tensor, score_threshold: Tensor | None = None
    ) -> tuple[PaddedDetections, FeaturePyramid | None]:
        """Return the detections without masks, and the pyramid of a two-stage detector."""
        head, maps = self.anchor_head, self.model.extract_feat(images)
        anchors = anchor_heads.build_anchors(head, maps)
        detections = anchor_heads.predict_from_anchors(
            head, maps, anchors, image_sizes, score_threshold=score_threshold
        )
        if self.roi_head is None:
            return detections, None
        pyramid, proposals = FeaturePyramid(maps), (detections.boxes, detections.is_valid)
        detections = roi_heads.detect_objects(
            self.roi_head, pyramid, *proposals, image_sizes, score_threshold
        )
        return detections, pyramid

    def predict(self, images: Tensor, image_sizes: Tensor) -> PaddedDetections:
        """Return the detections in normalized (N, C, H, W) `images` of (N, 2) `image_sizes`."""
        detections, pyramid = self.detect_boxes(images, image_sizes)
        if pyramid is None:
            return detections
        return roi_heads.add_masks(self.roi_head, pyramid, detections, detections.is_valid)

    def add_to_samples(self, detections: PaddedDetections, samples: SampleList) -> SampleList:
        """Set each sample's `pred_instances`, in its original image's pixels."""
        results = roi_heads.convert_detections(self.roi_head, detections, samples, rescale=True)
        return self.model.add_pred_to_datasample(samples, results)
