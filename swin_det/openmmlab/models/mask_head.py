"""The mask head: its logits, its targets and its predictions."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmcv.cnn import Conv2d
from mmdet.models.roi_heads import FCNMaskHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_det.openmmlab.datasets.masks import get_annotated_flags, to_compact_masks
from swin_det.ops.execution import is_eager_cpu
from swin_det.ops.linear import linear
from swin_det.ops.mask_pasting import paste_masks
from swin_det.structures.mask_tensor import MaskTensor

_ROIS_PER_CHUNK = 16  # on CPU, where their upsampled maps then stay in cache


@MODELS.register_module()
class SwinMaskHead(FCNMaskHead):
    """`FCNMaskHead` that computes one class for each RoI and never makes image-sized masks.

    Instances with a box and no segmentation add nothing to its loss.
    """

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return (K, classes, h, w) logits or, given (K,) `labels`, those classes' (K, 1, h, w)."""
        if labels is None:
            return super().forward(x)
        if self.class_agnostic:
            labels = torch.zeros_like(labels)
        if self.upsample_method != "deconv" or type(self.conv_logits) not in (Conv2d, nn.Conv2d):
            return super().forward(x).take_along_dim(labels[:, None, None, None], dim=1)
        for conv in self.convs:
            x = conv(x)
        # Its stride being its size, the transposed convolution is a linear map of each pixel.
        weight = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias = self.upsample.bias.repeat(self.scale_factor**2)
        maps = x.permute(0, 2, 3, 1)
        if not is_eager_cpu(x):
            return self._compute_logits(maps, labels, weight, bias)
        chunks = zip(maps.split(_ROIS_PER_CHUNK), labels.split(_ROIS_PER_CHUNK), strict=True)
        return torch.cat([self._compute_logits(*chunk, weight, bias) for chunk in chunks])

    def _compute_logits(self, maps: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        count, height, width, _ = maps.shape
        scale, channels = self.scale_factor, self.conv_out_channels
        hidden = linear(maps.flatten(0, 2), weight, bias).relu_()
        hidden = hidden.reshape(count, height * width * scale**2, channels)
        logits = (hidden @ self.conv_logits.weight.index_select(0, labels).flatten(2)).mT
        logits = logits.unflatten(2, (height, width, scale, scale)).transpose(3, 4)
        class_bias = self.conv_logits.bias.index_select(0, labels)
        return logits.flatten(4, 5).flatten(2, 3) + class_bias[:, None, None, None]

    def loss_and_target(
        self,
        mask_preds: Tensor,
        sampling_results: list[SamplingResult],
        batch_gt_instances: list[InstanceData],
        rcnn_train_cfg: ConfigDict,
    ) -> dict:
        gt_instances = [InstanceData(masks=to_compact_masks(gt.masks)) for gt in batch_gt_instances]
        kept = [
            _select_annotated(result, gt.masks)
            for result, gt in zip(sampling_results, gt_instances, strict=True)
        ]
        positives = [
            SimpleNamespace(
                pos_priors=result.pos_priors[keep],
                pos_assigned_gt_inds=result.pos_assigned_gt_inds[keep],
                pos_gt_labels=result.pos_gt_labels[keep],
            )
            for result, keep in zip(sampling_results, kept, strict=True)
        ]
        if not all(isinstance(keep, slice) for keep in kept):
            parts = mask_preds.split([len(result.pos_priors) for result in sampling_results])
            mask_preds = torch.cat([part[keep] for part, keep in zip(parts, kept, strict=True)])
        return super().loss_and_target(mask_preds, positives, gt_instances, rcnn_train_cfg)

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict,
        rcnn_test_cfg: ConfigDict,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        if mask_preds.shape[1] == 1:
            labels = torch.zeros_like(labels)
        threshold = rcnn_test_cfg.mask_thr_binary
        if threshold <= 0:  # soft masks
            return super()._predict_by_feat_single(
                mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
            )
        grids = mask_preds[torch.arange(len(labels), device=labels.device), labels].float()
        size, scale = np.array(img_meta["ori_shape"][:2]), img_meta["scale_factor"]
        if rescale:
            bboxes /= bboxes.new_tensor(scale).repeat(2)  # in place: these are the result's boxes
        else:
            size = (size * np.array(scale[::-1], np.float32)).round()
        runs = paste_masks(
            grids if activate_map else grids.sigmoid(),
            bboxes,
            int(size[0]),
            int(size[1]),
            threshold,
        )
        return MaskTensor(runs, bboxes.device)


def _select_annotated(result: SamplingResult, masks: Any) -> Tensor | slice:
    """Return an index of the positive RoIs whose instance has a segmentation."""
    flags, gt_indices = get_annotated_flags(masks), result.pos_assigned_gt_inds
    return slice(None) if flags.all() else torch.from_numpy(flags).to(gt_indices.device)[gt_indices]
