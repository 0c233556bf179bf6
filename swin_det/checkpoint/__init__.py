"""Locate, read and strictly load Swin checkpoints written by any library."""

from swin_det.checkpoint.backbone import load_pretrained
from swin_det.checkpoint.detector import get_checkpoint_classes, load_detector
from swin_det.checkpoint.serialization import FORMAT_VERSION, Checkpoint
from swin_det.checkpoint.sources import (
    CheckpointSource,
    find_checkpoint,
    get_zoo_detector,
    read_checkpoint,
)

__all__ = [
    "FORMAT_VERSION",
    "Checkpoint",
    "CheckpointSource",
    "find_checkpoint",
    "get_checkpoint_classes",
    "get_zoo_detector",
    "load_detector",
    "load_pretrained",
    "read_checkpoint",
]
