"""A detector's `train_step`, `val_step` and `test_step`, replayed from CUDA graphs.

The training graph holds preprocessing, the losses and the backward pass, and adds into persistent
gradients. The optimizer, clipping, loss scaling and the reduction across ranks stay outside it,
so accumulation, schedulers and EMA work as without graphs.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from mmdet.models.necks import FPN
from mmdet.models.utils import samplelist_boxtype2tensor
from mmengine.dist import all_reduce
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.func import functional_call

from swin_det.models import SwinBackbone
from swin_det.openmmlab.models.anchor_heads import require_valid_anchors
from swin_det.openmmlab.models.capture_checks import (
    ModelState,
    find_obstacle,
    supports_preprocessor,
)
from swin_det.openmmlab.models.neck import SwinFPN
from swin_det.openmmlab.models.packing import BatchPacker, PackedImages
from swin_det.openmmlab.models.padded_detector import PaddedDetector
from swin_det.ops.cuda_graphs import GraphCache
from swin_det.ops.execution import is_autocast_enabled
from swin_det.structures.padded_batch import PaddedDetections, PaddedTargets

logger = logging.getLogger(__name__)

TRAINING, PREDICTION = "Training", "Prediction"
_MAX_CONSECUTIVE_CHANGES = 5
_NOT_PACKED = "a batch has other than bitmap masks, horizontal boxes or (C, H, W) images"


def install_graph_steps(model: Any, cuda_graphs: bool = True) -> "GraphSteps | None":
    """Route the steps of an MMDetection `model`, or of its DDP wrapper, through `GraphSteps`.

    Args:
        cuda_graphs: if False, the same steps run eagerly on the same packed batches.

    Returns:
        The object that runs the steps, or None for a detector without swin-det's heads.
    """
    detector = model.module if is_model_wrapper(model) else model
    if not PaddedDetector(detector).has_swin_heads():
        if cuda_graphs:
            logger.info("CUDA graphs are off: this %s has stock heads.", type(detector).__name__)
        return None
    has_fpn = type(getattr(detector, "neck", None)) in (FPN, SwinFPN)
    if has_fpn and isinstance(detector.backbone, SwinBackbone):
        detector.backbone.allow_autocast_outputs()
    steps = GraphSteps(detector, cuda_graphs, model)
    model.train_step = steps.train_step
    detector.val_step = detector.test_step = steps.predict_step
    return steps


class GraphSteps:
    """Runs each step from a graph if it can, and otherwise runs the model's own code."""

    def __init__(self, model: Any, cuda_graphs: bool, wrapper: Any = None) -> None:
        self.model, self._cuda_graphs, self._wrapper = model, cuda_graphs, wrapper
        self._states: dict[str, tuple[ModelState, str | None]] = {}
        self._change_counts: Counter[str] = Counter()
        self._cache: GraphCache | None = None
        self._training_step: _LossAndGradients | None = None
        self._has_padded_losses = False

    def __reduce__(self) -> tuple:
        # EMA copies the model, and graphs cannot be copied.
        return GraphSteps, (self.model, self._cuda_graphs)

    @property
    def cache(self) -> GraphCache:
        device = next(self.model.parameters()).device
        if self._cache is None or self._cache.device != device:
            self._cache = GraphCache(device, self._cuda_graphs)
        return self._cache

    def get_packer(self) -> BatchPacker | None:
        """Return the `collate_fn` for training, or None if the model cannot use packed batches."""
        detector = PaddedDetector(self.model)
        if not (supports_preprocessor(self.model) and detector.supports_losses()):
            return None
        return self._create_packer()

    def _create_packer(self) -> BatchPacker:
        preprocessor, with_masks = (
            self.model.data_preprocessor,
            PaddedDetector(self.model).with_mask,
        )
        return BatchPacker(preprocessor.pad_size_divisor, with_masks, preprocessor.pad_mask)

    def train_step(self, data: dict[str, Any], optim_wrapper: Any) -> dict[str, Tensor]:
        """The same as mmengine's `train_step`."""
        can_capture, cache = self._can_capture(TRAINING), self.cache
        if not _supports_optim_wrapper(optim_wrapper):
            cache.log_eager(TRAINING, "the optimizer wrapper has its own update_params")
        if not (_supports_optim_wrapper(optim_wrapper) and self._has_padded_losses):
            wrapper = self.model if self._wrapper is None else self._wrapper
            return type(wrapper).train_step(wrapper, _unpack_images(data), optim_wrapper)
        step = self._training_step = self._training_step or _LossAndGradients(self.model)
        with optim_wrapper.optim_context(self.model):
            autocast_dtype = _get_autocast_dtype(cache.device)
        step.gradients.prepare(optim_wrapper)
        images = self._pack_images(TRAINING, data) if can_capture else None
        if images is None:
            with _autocast(cache.device, autocast_dtype):
                data = self.model.data_preprocessor(_unpack_images(data), True)
                loss, log_vars = self.model.parse_losses(self.model(**data, mode="loss"))
            loss.backward(step.gradients.loss_scale.to(loss.dtype))
        else:
            require_valid_anchors(PaddedDetector(self.model).anchor_head, data["data_samples"])
            function, variant = partial(step.run, autocast_dtype), _get_variant(autocast_dtype)
            (values,) = cache.run(TRAINING, function, images.tensors, variant)
            log_vars = dict(zip(step.names, values.unbind(), strict=True))
        if optim_wrapper.should_update():
            # Every rank makes this one call, whether it replayed a graph or not.
            all_reduce(step.gradients.values, "mean")
            optim_wrapper.step()
            optim_wrapper.zero_grad()
        return log_vars

    def predict_step(self, data: dict[str, Any]) -> list:
        """The same as mmengine's `val_step` and `test_step`."""
        images = None
        samples = [sample.new() for sample in data.get("data_samples") or ()]
        is_plain = samples and not any("proposals" in sample for sample in samples)
        is_inference = not (self.model.training or torch.is_grad_enabled())
        if is_plain and is_inference and self._can_capture(PREDICTION):
            images = self._pack_images(PREDICTION, dict(data, data_samples=samples))
        if images is None:
            return type(self.model).test_step(self.model, _unpack_images(data))
        detector, cache = PaddedDetector(self.model), self.cache
        autocast_dtype = _get_autocast_dtype(cache.device)

        def predict(images: Tensor, extents: Tensor, image_sizes: Tensor) -> PaddedDetections:
            with _autocast(cache.device, autocast_dtype):
                return detector.predict(detector.normalize_images(images, extents), image_sizes)

        outputs = cache.run(PREDICTION, predict, images.tensors, _get_variant(autocast_dtype))
        if self.model.data_preprocessor.boxtype2tensor:
            samplelist_boxtype2tensor(samples)
        return detector.add_to_samples(PaddedDetections(*outputs), samples)

    def _pack_images(self, name: str, data: dict[str, Any]) -> PackedImages | None:
        images = data["inputs"]
        if not (isinstance(images, PackedImages) and name == TRAINING):
            images = self._create_packer().pack(images, data["data_samples"], name == TRAINING)
        if images is None:
            self.cache.log_eager(name, _NOT_PACKED)
        return images

    def _can_capture(self, name: str) -> bool:
        """Discard the graphs if the model has changed since the last call, and log any obstacle."""
        state, obstacle = self._states.get(name, (None, None))
        has_changed = state is None or state.has_changed()
        self._change_counts[name] = self._change_counts[name] + 1 if has_changed else 0
        if self._change_counts[name] > _MAX_CONSECUTIVE_CHANGES:
            self.cache.log_eager(name, "an attribute of the model changes at every step")
        if has_changed:
            self.cache.invalidate(name)
            obstacle = find_obstacle(self.model, name == TRAINING)
            self._states[name] = ModelState(self.model), obstacle
            if name == TRAINING:
                self._training_step, self._has_padded_losses = None, self.get_packer() is not None
        if obstacle is not None:
            self.cache.log_eager(name, obstacle)
        return obstacle is None


def _unpack_images(data: dict[str, Any]) -> dict[str, Any]:
    if isinstance(data["inputs"], PackedImages):
        return dict(data, inputs=list(data["inputs"]))
    return data


def _get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if is_autocast_enabled(device) else None


def _autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    if dtype is None:
        return nullcontext()
    # A cached cast of a weight would be missing from the graph.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def _get_variant(autocast_dtype: torch.dtype | None) -> tuple:
    """The process-wide settings that select other kernels."""
    backends = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return autocast_dtype, precisions, torch.are_deterministic_algorithms_enabled()


def _supports_optim_wrapper(optim_wrapper: Any) -> bool:
    return type(optim_wrapper).update_params is OptimWrapper.update_params


class _LossAndGradients(nn.Module):
    """From a packed batch to the logged values. It accumulates the gradients on the way."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.gradients = model, GradientBuffer(model)
        self.names: list[str] = []

    def run(self, autocast_dtype: torch.dtype | None, *inputs: Any) -> tuple[Tensor]:
        # New leaves: a parameter's own gradient node may belong to a stream outside the capture.
        leaves = {
            f"model.{name}": parameter.detach().requires_grad_()
            for name, parameter in self.gradients.parameters.items()
        }
        return functional_call(self, leaves, (list(leaves.values()), autocast_dtype, *inputs))

    def forward(
        self,
        leaves: list[Tensor],
        autocast_dtype: torch.dtype | None,
        images: Tensor,
        extents: Tensor,
        *targets: Any,
    ) -> tuple[Tensor]:
        detector = PaddedDetector(self.model)
        with _autocast(images.device, autocast_dtype):
            images = detector.normalize_images(images, extents)
            losses = detector.compute_losses(images, PaddedTargets(*targets))
        loss, log_vars = self.model.parse_losses(losses)
        scale = self.gradients.loss_scale.to(loss.dtype)
        self.gradients.accumulate(torch.autograd.grad(loss, leaves, scale, allow_unused=True))
        self.names = list(log_vars)
        return (torch.stack([value.detach().float() for value in log_vars.values()]),)


class GradientBuffer:
    """The trainable parameters' gradients, as views of one tensor at a fixed address."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        parameters = list(self.parameters.values())
        # Multiples of 16 bytes keep the optimizer's kernels vectorized.
        sizes = [-(-p.numel() // 8) * 8 for p in parameters]
        self.values = parameters[0].new_zeros(sum(sizes))
        self.loss_scale = self.values.new_ones(())
        self.views = [
            part.as_strided(p.shape, p.stride())
            for part, p in zip(self.values.split(sizes), parameters, strict=True)
        ]

    def prepare(self, optim_wrapper: OptimWrapper) -> None:
        """Make each `.grad` a view of the buffer, and set the factor that the loss gets."""
        parameters = self.parameters.values()
        is_reset = all(p.grad is None for p in parameters)
        if is_reset:
            self.values.zero_()
        for parameter, view in zip(parameters, self.views, strict=True):
            if is_reset:
                parameter.grad = view
            elif parameter.grad is not view:
                parameter.grad = (
                    view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
                )
        # The wrapper counts this step, and scales the probe for accumulation and float16.
        probe = self.values.new_zeros(()).requires_grad_()
        optim_wrapper.backward(optim_wrapper.scale_loss(probe))
        assert probe.grad is not None
        self.loss_scale.copy_(probe.grad)

    def accumulate(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = [
            # A single tensor with other strides would make `_foreach_add_` launch one kernel each.
            (view, x if x.stride() == view.stride() else torch.empty_like(view).copy_(x))
            for view, x in zip(self.views, gradients, strict=True)
            if x is not None
        ]
        torch._foreach_add_([view for view, _ in pairs], [x for _, x in pairs])
