"""The Swin models, in plain PyTorch."""

from swin_det.models.swin_transformer import SwinBackbone, SwinClassifier

__all__ = ["SwinBackbone", "SwinClassifier"]
