"""The feature pyramid network."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.necks import FPN
from mmdet.registry import MODELS
from torch import Tensor, nn

from swin_det.ops.cpu.winograd import flatten_pixels
from swin_det.ops.execution import is_traced
from swin_det.ops.linear import linear


@MODELS.register_module()
class SwinFPN(FPN):
    """`FPN` whose top-down path allocates one map for each level, where `FPN` allocates three."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps = inputs[self.start_level : self.backbone_end_level]
        if len(inputs) != self.num_ins or not self._supports_fast_path(maps):
            return super().forward(inputs)
        merged = self.lateral_convs[-1](maps[-1])
        outputs = [self.fpn_convs[-1](merged)]
        for level in reversed(range(len(maps) - 1)):
            merged = _merge_levels(self.lateral_convs[level].conv, maps[level], merged)
            outputs.insert(0, self.fpn_convs[level](merged))
        while len(outputs) < self.num_outs:
            outputs.append(
                outputs[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)
            )
        return tuple(outputs)

    def _supports_fast_path(self, maps: Sequence[Tensor]) -> bool:
        lateral = self.lateral_convs[0]
        return (
            not is_traced(maps[0])
            and not torch.is_autocast_enabled("cpu")
            and not (self.add_extra_convs or lateral.with_norm or lateral.with_activation)
            and type(lateral.conv).forward is nn.Conv2d.forward
            and self.upsample_cfg == {"mode": "nearest"}
            and all(a.shape[2:] == (2 * b.shape[2], 2 * b.shape[3]) for a, b in pairwise(maps))
        )


def _merge_levels(lateral: nn.Conv2d, fine: Tensor, coarse: Tensor) -> Tensor:
    """Return the 1×1 convolution of `fine`, plus `coarse` at twice its size."""
    batch, channels, height, width = coarse.shape
    assert lateral.bias is not None
    coarse_rows = flatten_pixels(coarse) + lateral.bias.to(coarse.dtype)
    merged = _AddUpsampled.apply(
        linear(flatten_pixels(fine), lateral.weight.flatten(1)),
        coarse_rows.view(batch * height, width, channels),
    )
    return merged.view(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


class _AddUpsampled(torch.autograd.Function):
    """Adds each pixel of an (H, W, C) map to 2×2 of a finer map's pixel rows, in place.

    Autograd would copy the finer map's gradient twice, and then sum it slowly.
    """

    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor) -> Tensor:
        height, width, channels = ctx.shape = coarse.shape
        fine.view(height, 2, width, 2, channels).add_(coarse[:, None, :, None])
        ctx.mark_dirty(fine)
        return fine

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        height, width, channels = ctx.shape
        maps = grad_output.reshape(1, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
        sums = F.avg_pool2d(maps, 2, divisor_override=1)
        return grad_output, flatten_pixels(sums).view(ctx.shape)
