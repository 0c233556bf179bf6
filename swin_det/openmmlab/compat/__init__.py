"""Patches that OpenMMLab needs on current Python and PyTorch. No other package patches it.

Each module names the upstream versions that need it.
"""

import importlib.util
import sys
from types import SimpleNamespace

from swin_det.openmmlab.compat import extension
from swin_det.openmmlab.compat.import_hooks import call_after_import


def install_patches() -> None:
    """Schedule each patch for when its upstream module is imported. Import none of them now."""
    extension.install_stub()
    call_after_import("mmengine.config", f"{__name__}.config:patch_config")
    call_after_import("mmengine.runner.checkpoint", f"{__name__}.checkpoint_loader:patch_loader")
    call_after_import("mmdet.apis.inference", f"{__name__}.inference:patch_init_detector")
    call_after_import("mmdet.apis.det_inferencer", f"{__name__}.inference:patch_det_inferencer")
    call_after_import("mmdet.apis.det_inferencer", f"{__name__}.transforms:patch_transform_lookup")
    call_after_import("mmdet.datasets.utils", f"{__name__}.transforms:patch_get_loading_pipeline")
    call_after_import("mmdet.models.dense_heads.ssd_head", f"{__name__}.ssd_head:patch_ssd_head")
    for module_name in _FIND_LOADER_CALLERS:
        call_after_import(module_name, f"{__name__}:patch_find_loader")


_FIND_LOADER_CALLERS = ("mmengine.utils.dl_utils.misc", "mmcv.utils.ext_loader")


def patch_find_loader() -> None:
    """mmengine 0.10.7 and mmcv 2.1.0 call `pkgutil.find_loader`, which Python 3.14 removed."""
    for module in filter(None, map(sys.modules.get, _FIND_LOADER_CALLERS)):
        # They only compare the result with None.
        vars(module)["pkgutil"] = SimpleNamespace(find_loader=importlib.util.find_spec)
