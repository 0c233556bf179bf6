"""The Swin Transformer V1/V2 backbone for MMDetection.

Importing this package registers it with MMDetection, if that is installed. The public classes are
imported on first use, so the import itself loads neither PyTorch nor OpenMMLab.
"""

import importlib
from typing import TYPE_CHECKING, Any

from swin_det import openmmlab
from swin_det.model_zoo import config_path
from swin_det.openmmlab.compat.versions import translate_import_errors

if TYPE_CHECKING:
    from swin_det.apis.detector import Detector
    from swin_det.apis.test import test
    from swin_det.apis.train import train
    from swin_det.models import SwinBackbone, SwinClassifier
    from swin_det.torchvision_backbone import build_torchvision_backbone

__version__ = "0.2.0"
__all__ = [
    "Detector",
    "SwinBackbone",
    "SwinClassifier",
    "build_torchvision_backbone",
    "config_path",
    "test",
    "train",
]

_LAZY_MODULES = {
    "Detector": "apis.detector",
    "SwinBackbone": "models",
    "SwinClassifier": "models",
    "build_torchvision_backbone": "torchvision_backbone",
    "test": "apis.test",
    "train": "apis.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with translate_import_errors():
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY_MODULES]


openmmlab.install_import_hooks()
