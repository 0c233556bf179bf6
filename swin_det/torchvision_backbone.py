"""Swin with a feature pyramid, as a backbone for torchvision's detectors."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import (
    ExtraFPNBlock,
    FeaturePyramidNetwork,
    LastLevelMaxPool,
    LastLevelP6P7,
)

from swin_det.models import SwinBackbone


class SwinWithFPN(nn.Module):
    """A `SwinBackbone` and torchvision's FPN, with the interface of its `BackboneWithFPN`."""

    def __init__(self, body: SwinBackbone, out_channels: int, extra_blocks: ExtraFPNBlock) -> None:
        super().__init__()
        self.body = body
        self.fpn = FeaturePyramidNetwork(list(body.channels), out_channels, extra_blocks)
        self.out_channels = out_channels
        body.allow_autocast_outputs()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map `(N, 3, H, W)` images to `(N, out_channels, h, w)` levels "0", "1", and so on."""
        features = enumerate(self.body(images))
        return self.fpn(OrderedDict((str(level), x) for level, x in features))


def build_torchvision_backbone(
    arch: str = "swin_t",
    *,
    out_channels: int = 256,
    extra_blocks: ExtraFPNBlock | None = None,
    **options: Any,
) -> SwinWithFPN:
    """Return a backbone for torchvision's `MaskRCNN`, `FasterRCNN` or `RetinaNet`.

    Args:
        out_channels: the channel count of every pyramid level.
        extra_blocks: adds the coarsest levels. By default, `out_indices=(1, 2, 3)` gets
            RetinaNet's P6 and P7, and anything else gets the max-pooled level of the R-CNNs.
        arch, **options: as for `SwinBackbone`, for example `pretrained="imagenet"`.
    """
    body = SwinBackbone(arch, **options)
    if extra_blocks is None and body.out_indices == (1, 2, 3):
        extra_blocks = LastLevelP6P7(out_channels, out_channels)
    return SwinWithFPN(body, out_channels, extra_blocks or LastLevelMaxPool())
