"""Normalizing images with any number of bands."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmdet.registry import MODELS


@MODELS.register_module()
class SwinDataPreprocessor(DetDataPreprocessor):
    """`DetDataPreprocessor`, whose `mean` and `std` can have any length instead of 1 or 3."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], **kwargs: Any) -> None:
        super().__init__(mean=[0.0], std=[1.0], **kwargs)
        self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
