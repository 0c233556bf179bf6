"""Convolution and box heads whose layers run on the CPU's fastest routines."""

from typing import Any

from mmdet.models.roi_heads import ConvFCBBoxHead, Shared2FCBBoxHead, Shared4Conv1FCBBoxHead
from mmdet.registry import MODELS
from mmengine.registry import MODELS as ROOT_MODELS
from torch import Tensor, nn

from swin_det.ops.cpu.half_precision import emulate, should_emulate
from swin_det.ops.cpu.winograd import should_use_winograd, winograd_conv3x3
from swin_det.ops.execution import get_matmul_dtype, promote_to_float32
from swin_det.ops.linear import Linear


@ROOT_MODELS.register_module()  # mmcv looks for layers in the root registry, under any scope.
class SwinConv2d(nn.Conv2d):
    """`nn.Conv2d` for any `conv_cfg`, by Winograd's algorithm where that is faster."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if should_emulate(input, dtype := get_matmul_dtype(input.dtype, input.device)):
            return emulate(self._conv_forward, dtype, input, weight, bias)
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.groups
        is_3x3 = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and self.padding_mode == "zeros"
        if is_3x3 and should_use_winograd(input, weight):
            return winograd_conv3x3(input, weight, bias)
        return super()._conv_forward(input, weight, bias)


class _LinearOpMixin(ConvFCBBoxHead):
    def forward(self, x: Tensor) -> tuple:
        """Return the logits and deltas in at least float32, in which boxes are decoded."""
        return tuple(y if y is None else promote_to_float32(y) for y in super().forward(x))

    def _add_conv_fc_branch(self, *args: Any, **kwargs: Any) -> tuple:
        convs, fcs, channels = super()._add_conv_fc_branch(*args, **kwargs)
        for index, stock in enumerate(fcs):
            fcs[index] = Linear(stock.in_features, stock.out_features, device="meta")
            fcs[index].weight, fcs[index].bias = stock.weight, stock.bias
        return convs, fcs, channels


@MODELS.register_module()
class SwinShared2FCBBoxHead(_LinearOpMixin, Shared2FCBBoxHead):
    """`Shared2FCBBoxHead` on the CPU's fastest matrix multiplication."""


@MODELS.register_module()
class SwinShared4Conv1FCBBoxHead(_LinearOpMixin, Shared4Conv1FCBBoxHead):
    """`Shared4Conv1FCBBoxHead` on the CPU's fastest matrix multiplication."""
