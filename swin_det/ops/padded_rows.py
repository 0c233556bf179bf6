"""Working on tensors whose rows are padded to a fixed count, without reading them on the host."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_det.ops.backend import requests_triton
from swin_det.ops.execution import is_eager_cpu, is_traced, promote_to_float32


def get_constant(values: tuple, like: Tensor) -> Tensor:
    """Return `values` in the dtype and on the device of `like`.

    The tensor is copied from the host once and never freed, so a CUDA graph may read it. `values`
    must therefore come from the config, and not from an image size.
    """
    if is_traced(like):
        return torch.tensor(values, dtype=like.dtype, device=like.device)
    return _create_constant(values, like.dtype, like.device)


@functools.cache
@torch.inference_mode(False)
def _create_constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select (N, K, C) rows of (N or 1, P, C) `values` by (N, K) `indices`."""
    values = values.expand(indices.shape[0], -1, -1)
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def select_top_k(values: Tensor, count: int, padding: float) -> tuple[Tensor, Tensor]:
    """`values.topk(count)` for any row length. Missing entries are `padding`, at a valid index."""
    length = values.shape[-1]
    if not is_traced(values) and length >= count:
        return values.topk(count)
    top_values, indices = F.pad(values, (0, count), value=padding).topk(count)
    return top_values, torch.where(indices < length, indices, 0)


def should_drop_padding(is_valid: Tensor) -> bool:
    """Return whether padding rows are removed before a network runs, as is free on a CPU."""
    return is_eager_cpu(is_valid) and not requests_triton(is_valid.device)


def uses_sync_batch_norm(module: nn.Module) -> bool:
    """Return whether a forward pass of `module` exchanges statistics with other ranks."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return is_distributed and any(
        isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in module.modules()
    )


def map_valid_rows(
    function: Callable[..., tuple[Tensor, ...]],
    module: nn.Module,
    is_valid: Tensor,
    *inputs: Tensor,
) -> tuple[Tensor, ...]:
    """Apply `function` to the K rows of `inputs`, so that padding rows affect no valid row.

    Args:
        function: maps tensors of K rows to a tuple of tensors of K rows.
        module: the network that `function` runs. Its batch norms see the valid rows only.
        is_valid: (K,) bool.

    Returns:
        The outputs, whose padding rows hold arbitrary finite values.
    """
    if not (should_drop_padding(is_valid) or uses_sync_batch_norm(module)):
        with _mask_batch_norms(module, is_valid):
            return function(*inputs)
    rows = is_valid.nonzero()[:, 0]
    outputs = function(*(x[rows] for x in inputs))
    return tuple(x.new_zeros(len(is_valid), *x.shape[1:]).index_copy(0, rows, x) for x in outputs)


@contextmanager
def _mask_batch_norms(module: nn.Module, is_valid: Tensor) -> Iterator[None]:
    norms = [
        layer
        for layer in module.modules()
        if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats)
    ]
    for norm in norms:
        vars(norm)["forward"] = functools.partial(_normalize_valid_rows, norm, is_valid)
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]


def _normalize_valid_rows(norm: _BatchNorm, is_valid: Tensor, x: Tensor) -> Tensor:
    """Batch normalization of (K, C, H, W) with the statistics of the valid rows."""
    values = promote_to_float32(x)
    count = is_valid.sum() * (x.shape[2] * x.shape[3])
    row_weights = is_valid[:, None].to(values.dtype) / count.clamp(min=1)
    mean = (values.sum((2, 3)) * row_weights).sum(0)
    centered = values - mean[:, None, None]
    variance = (centered.square().sum((2, 3)) * row_weights).sum(0)
    if norm.training and norm.track_running_stats:
        _update_running_stats(norm, mean, variance, count)
    scale = (variance + norm.eps).rsqrt()
    if not norm.affine:
        return (centered * scale[:, None, None]).to(x.dtype)
    scale = (scale * norm.weight)[:, None, None]
    return norm.bias[:, None, None].addcmul(centered, scale).to(x.dtype)


@torch.no_grad()
def _update_running_stats(norm: _BatchNorm, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None
    batch_count = norm.num_batches_tracked.add_(1)
    momentum = 1 / batch_count if norm.momentum is None else norm.momentum
    weight = (mean.new_ones(()) * momentum).where(count > 0, 0)
    norm.running_mean.lerp_(mean, weight)
    norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), weight)
