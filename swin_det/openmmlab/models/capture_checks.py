"""Deciding whether a model can be captured in a CUDA graph, and whether its graphs are stale."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from mmdet.models import DetDataPreprocessor
from torch import Tensor, nn

from swin_det.openmmlab.datasets import SwinDataPreprocessor
from swin_det.openmmlab.models.padded_detector import PaddedDetector
from swin_det.ops.padded_rows import uses_sync_batch_norm

# A graph would freeze whatever other packages' modules decide in Python.
_KNOWN_PACKAGES = ("torch", "torchvision", "timm", "mmcv", "mmdet", "mmengine", "swin_det")
_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def supports_preprocessor(model: Any) -> bool:
    preprocessor = model.data_preprocessor
    return (
        type(preprocessor) in (DetDataPreprocessor, SwinDataPreprocessor)
        and preprocessor.batch_augments is None
        and preprocessor.mask_pad_value == 0
    )


def find_obstacle(model: Any, is_training: bool) -> str | None:
    """Return why the training or the prediction step cannot be captured, or None."""
    detector = PaddedDetector(model)
    if not (detector.supports_losses() if is_training else detector.supports_prediction()):
        return f"the fixed-shape heads do not cover the options of this {type(model).__name__}"
    if not supports_preprocessor(model):
        return "the data preprocessor is not a plain DetDataPreprocessor"
    if uses_sync_batch_norm(model):
        return "SyncBN exchanges statistics between ranks"
    for path, module in model.named_modules():
        if type(module).__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            return f"{path} is a custom module, {type(module).__name__}"
        if "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOK_DICTS):
            return f"{path or 'the model'} has a hook"
    if any(_has_hooks(parameter) for parameter in model.parameters()):
        return "a parameter has a hook"
    return None


def _has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


class ModelState:
    """Everything of a model that a graph freezes: attributes, configs, hooks and addresses."""

    def __init__(self, model: nn.Module) -> None:
        self._containers: dict[int, Iterable[Any]] = {}
        self._add_containers(model)
        self._tensors = [*model.parameters(), *model.buffers()]
        self._values, self._tensor_states = self._list_values(), self._list_tensor_states()

    def _add_containers(self, value: Any) -> None:
        if isinstance(value, nn.Module) or type(value).__module__.startswith(("mmdet", "swin_det")):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list) and id(value) not in self._containers:
            items = self._containers[id(value)] = (
                dict.values(value) if isinstance(value, dict) else value
            )
            for item in items:
                self._add_containers(item)

    def _list_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._containers.values()))

    def _list_tensor_states(self) -> list[tuple]:
        return [(x.data_ptr(), x.requires_grad, _has_hooks(x)) for x in self._tensors]

    def has_changed(self) -> bool:
        values = self._list_values()
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return True
        return self._list_tensor_states() != self._tensor_states
