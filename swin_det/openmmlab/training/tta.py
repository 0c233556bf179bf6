"""Test-time augmentation for detectors that predict boxes, masks or both."""

import numpy as np
import torch
from mmcv.ops import batched_nms
from mmdet.models import DetTTAModel
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from swin_det.structures.mask_tensor import MaskTensor, to_rle_masks
from swin_det.structures.masks import RLEMasks


class SwinTTAModel(DetTTAModel):
    """`DetTTAModel` that also merges masks: each detection that survives NMS keeps its own."""

    def _merge_single_sample(self, data_samples: list[DetDataSample]) -> DetDataSample:
        views = [sample.pred_instances for sample in data_samples]
        boxes, scores = self.merge_aug_bboxes(
            [view.bboxes for view in views],
            [view.scores for view in views],
            [sample.metainfo for sample in data_samples],
        )
        # The first unflipped view has the metainfo and the ground truth of the original image.
        result = min(data_samples, key=lambda sample: bool(sample.flip))
        if len(boxes) == 0:
            return result
        labels = torch.cat([view.labels for view in views])
        detections, kept_indices = batched_nms(boxes, scores, labels, self.tta_cfg["nms"])
        # mmdet writes "no limit" as -1.
        max_count = self.tta_cfg["max_per_img"] if self.tta_cfg["max_per_img"] > 0 else None
        detections, kept_indices = detections[:max_count], kept_indices[:max_count]
        merged = InstanceData(
            bboxes=detections[:, :4], scores=detections[:, 4], labels=labels[kept_indices]
        )
        if "masks" in views[0]:
            masks = [_unflip_masks(sample) for sample in data_samples if len(sample.pred_instances)]
            merged.masks = MaskTensor(RLEMasks.cat(masks), boxes.device)[kept_indices]
        result.pred_instances = merged
        return result


def _unflip_masks(sample: DetDataSample) -> RLEMasks:
    """Return a view's predicted masks in the orientation of the original image."""
    masks = to_rle_masks(sample.pred_instances.masks)
    direction = sample.flip_direction if sample.flip else None
    if direction in ("horizontal", "diagonal"):
        masks = masks.resample(np.arange(masks.height), np.arange(masks.width)[::-1])
    if direction in ("vertical", "diagonal"):
        masks = masks.flip_vertical()
    return masks
