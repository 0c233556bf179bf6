"""A custom neck: an FPN with a learned gate on each input channel."""

from typing import Any

import torch
from torch import Tensor, nn

import swin_det  # noqa: F401  Without compiled mmcv, mmdet.models cannot be imported before it.

# isort: split
from mmdet.models import FPN
from mmdet.registry import MODELS


@MODELS.register_module()
class GatedFPN(FPN):
    def __init__(self, in_channels: list[int], **kwargs: Any) -> None:
        super().__init__(in_channels, **kwargs)
        self.gates = nn.ParameterList(torch.ones(count, 1, 1) for count in in_channels)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return super().forward([x * gate for x, gate in zip(inputs, self.gates, strict=True)])
