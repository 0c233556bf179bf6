"""The module that the ONNX export traces: a `PaddedDetector` for one image, without padding."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.errors import ConfigError
from swin_det.openmmlab.models.padded_detector import PaddedDetector
from swin_det.openmmlab.models.roi_heads import predict_masks


class DetectorGraph(nn.Module):
    """Maps one preprocessed image to boxes, scores, labels and each box's mask probabilities."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.detector = model, PaddedDetector(model)
        if not self.detector.supports_prediction():
            raise ConfigError(
                "export writes Mask R-CNN, Faster R-CNN, Cascade R-CNN and RetinaNet with their "
                f"standard heads, RoIAlign and NMS, which this {type(model).__name__} is not. "
                "--backbone-only exports its backbone."
            )
        self.output_names = ["boxes", "scores", "labels"]
        if self.detector.with_mask:
            self.output_names.append("masks")

    def forward(
        self, batch: Tensor, size: Tensor, scale: Tensor, score_threshold: Tensor
    ) -> tuple[Tensor, ...]:
        """Detect in a (1, C, H, W) `batch` of (2,) `size`, which is `scale` times the original."""
        detections, pyramid = self.detector.detect_boxes(batch, size[None], score_threshold)
        rows = detections.is_valid[0].nonzero()[:, 0]
        boxes, scores, labels = (x[0, rows] for x in detections[:3])  # type: ignore[index]
        outputs = boxes / scale.repeat(2), scores, labels
        if pyramid is None or not self.detector.with_mask:
            return outputs
        # One extra RoI, dropped afterwards, so that no layer sees an empty batch.
        rois, labels = F.pad(boxes, (1, 0, 1, 0)), F.pad(labels, (1, 0))
        return *outputs, predict_masks(self.detector.roi_head, pyramid, rois, labels)[1:]
