"""Keep the box geometry of stock MMDetection heads in float32 under autocast.

mmdet creates anchors, decodes boxes, casts RoIs and runs NMS in the dtype of the network's outputs.
bfloat16 has 8 significant bits, so a coordinate near 1333 would be rounded to a multiple of 8.
"""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from mmdet.models.roi_heads import BaseRoIExtractor
from mmengine.utils import apply_to
from torch import Tensor, nn

# The methods of dense, transformer, box and mask heads that take the network's outputs.
_GEOMETRY_METHODS = ("loss_by_feat", "predict_by_feat", "loss_and_target", "refine_bboxes")
# The layers that output coordinates. Some heads, such as DETR's, decode them inside `forward`.
_REGRESSION_LAYER = re.compile(r"(\w+_reg|reg_branches|reference_points_fc)(\.\d+)?")
_DEVICE_TYPES = ("cpu", "cuda", "mps")


def keep_geometry_in_float32(model: nn.Module) -> None:
    """Make anchors, decoding, RoI coordinates, losses and NMS use float32 under autocast.

    The methods are wrapped on this instance only, and the wrappers survive copying and pickling.
    They have no effect outside autocast. swin-det's own heads need none and are skipped.
    """
    for module in model.modules():
        if type(module).__module__.startswith("swin_det."):
            continue
        for name in _GEOMETRY_METHODS:
            if hasattr(type(module), name):
                _wrap_method(module, name)
        if isinstance(module, BaseRoIExtractor):
            _wrap_method(module, "forward")
        for name, layer in module.named_modules():
            if _REGRESSION_LAYER.fullmatch(name):
                _wrap_method(layer, "forward")


def _wrap_method(module: nn.Module, name: str) -> None:
    setattr(module, name, partial(_call_in_float32, module, name))


def _call_in_float32(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(module), name)
    device_types = list(filter(torch.is_autocast_enabled, _DEVICE_TYPES))
    if not device_types:
        return method(module, *args, **kwargs)
    args, kwargs = apply_to((args, kwargs), _is_half_precision, Tensor.float)
    with ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        return method(module, *args, **kwargs)


def _is_half_precision(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
