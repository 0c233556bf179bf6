"""A linear layer that selects the fastest matrix multiplication routine of the CPU."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.ops import numba
from swin_det.ops.cpu.autograd import Gradients, apply_with_backward
from swin_det.ops.cpu.half_precision import emulate, should_emulate
from swin_det.ops.cpu.memory import empty_rows, transpose_matrix
from swin_det.ops.cpu.policy import get_policy
from swin_det.ops.execution import get_matmul_dtype, is_eager_cpu
from swin_det.ops.torch_private import onednn_linear, view_untracked

Routine = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Dilation changes no value of a 1×1 convolution, but without it one thread would run it in MKL.
_DILATION = (2, 1)
_CPU = torch.device("cpu")
_MIN_KERNEL_ROWS = 6  # One tile.
_MAX_KERNEL_FEATURES = 4096  # With more inputs, a panel of weights does not stay in the cache.


@cache
def is_mkl_on_amd() -> bool:
    """Return whether torch multiplies through MKL on an AMD CPU, for which MKL is not tuned."""
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in cpu_name and torch.backends.mkl.is_available()


@cache
def onednn_is_faster() -> bool:
    """Return whether oneDNN beats MKL in float32: MKL does not use an AMD CPU's AVX-512.

    With AVX2 only, oneDNN is about a quarter slower on weight gradients.
    """
    has_avx512 = torch.cpu.get_capabilities().get("avx512_f", False)
    return is_mkl_on_amd() and has_avx512 and torch.backends.mkldnn.is_available()


def repacks_weights() -> bool:
    """Return whether each call of `linear` first casts or reorders its weights."""
    return onednn_is_faster() or torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(x, weight, bias)`."""
    is_supported = is_eager_cpu(x) and weight.is_cpu and x.shape[-1:] == weight.shape[1:]
    has_vector_bias = bias is None or bias.shape == weight.shape[:1]
    if not (is_supported and has_vector_bias and x.numel() and weight.numel()):
        return F.linear(x, weight, bias)
    dtypes = {operand.dtype for operand in (x, weight, bias) if operand is not None}
    dtype, *other_dtypes = {get_matmul_dtype(dtype, _CPU) for dtype in dtypes}
    if other_dtypes:
        return F.linear(x, weight, bias)
    if x.ndim == 2:
        return _apply_routine(_select_routine(x, weight, dtype), x, weight, bias)
    output = linear(x.reshape(-1, x.shape[-1]), weight, bias)
    return view_untracked(output, (*x.shape[:-1], -1))


def compute_linear_gradients(
    grad_output: Tensor, needs_grad: Sequence[bool], x: Tensor, weight: Tensor, _: Any = None
) -> Gradients:
    """Return the gradients of `linear`'s matrix `x`, weight and bias that `needs_grad` selects."""
    dtype = grad_output.dtype
    x, weight = (tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in (x, weight))
    routine = _select_routine(x, weight, dtype)
    if routine is _linear_as_convolution:
        return _compute_convolution_gradients(grad_output, needs_grad, x, weight)
    grad_input = grad_weight = None
    if needs_grad[0]:
        transposed = weight.T
        grad_input = _apply_routine(
            _select_routine(grad_output, transposed, dtype), grad_output, transposed
        )
    if needs_grad[1]:
        compute = (
            _compute_grad_weight_in_onednn if routine is onednn_linear else _compute_grad_weight
        )
        grad_weight = compute(x, grad_output)
    return grad_input, grad_weight, grad_output.sum(0) if needs_grad[2] else None


class Linear(nn.Linear):
    """`nn.Linear`, computed by `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _select_routine(rows: Tensor, weight: Tensor, dtype: torch.dtype) -> Routine:
    if dtype == torch.float32 and not onednn_is_faster():
        return _linear_in_kernel if _should_use_kernel(rows.shape[0], weight) else _linear_in_mkl
    if should_emulate(rows, dtype):
        return partial(emulate, linear, dtype)
    policy = get_policy()
    min_rows = policy.min_convolution_rows_per_channel * min(weight.shape)
    is_large = len(rows) >= max(policy.min_convolution_rows, min_rows)
    if dtype in (torch.float32, torch.bfloat16) and is_large:
        return _linear_as_convolution
    return onednn_linear if dtype == torch.float32 else F.linear


def _apply_routine(
    routine: Routine, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if routine not in (onednn_linear, _linear_in_kernel):
        return routine(x, weight, bias)
    backward = compute_linear_gradients
    return apply_with_backward(routine, backward, weight.shape[0], x.dtype, x, weight, bias)


def _should_use_kernel(row_count: int, weight: Tensor) -> bool:
    out_features, in_features = weight.shape
    has_whole_vectors = not (out_features % numba.LANES or in_features % numba.LANES)
    fits = row_count >= _MIN_KERNEL_ROWS and in_features <= _MAX_KERNEL_FEATURES
    return has_whole_vectors and fits and is_mkl_on_amd()


def _linear_in_mkl(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Given a bias, `F.linear` would first fill the output with it, and then read that back.
    output = F.linear(x, weight)
    return output if bias is None else output.add_(bias)


def _linear_in_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Checked only here: the autograd graph must be the same when a checkpoint rebuilds it.
    if not numba.is_available():
        return _linear_in_mkl(x, weight, bias)
    from swin_det.ops.numba.linear import compute_linear

    return compute_linear(x, weight, bias)


def _linear_as_convolution(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 1×1 convolution to `rows`, viewed as one line of channels-last pixels."""
    output = F.conv2d(_view_as_pixels(rows), _view_as_kernel(weight), bias, dilation=_DILATION)
    return view_untracked(output.permute(0, 2, 3, 1).contiguous(), (len(rows), -1))


def _compute_convolution_gradients(
    grad_output: Tensor, needs_grad: Sequence[bool], x: Tensor, weight: Tensor
) -> Gradients:
    tensors = _view_as_pixels(grad_output), _view_as_pixels(x), _view_as_kernel(weight)
    options = (1, 1), (0, 0), _DILATION, False, (0, 0), 1  # From the stride to the groups.
    *grads, grad_bias = torch.ops.aten.convolution_backward(
        *tensors, (len(weight),), *options, needs_grad
    )
    return *(
        grad.permute(0, 2, 3, 1).flatten(0, 2) if is_needed else None
        for grad, is_needed in zip(grads, needs_grad, strict=False)
    ), grad_bias if needs_grad[2] else None


def _view_as_pixels(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, 1, *rows.shape).permute(0, 3, 1, 2)


def _view_as_kernel(weight: Tensor) -> Tensor:
    return weight.contiguous().view(len(weight), 1, 1, -1).permute(0, 3, 1, 2)


def _compute_grad_weight(x: Tensor, grad_output: Tensor) -> Tensor:
    if should_emulate(x, x.dtype):
        return emulate(torch.mm, x.dtype, grad_output.T, x)
    output = None if torch.is_grad_enabled() else empty_rows(grad_output.shape[1], x.shape[1], x)
    return torch.mm(grad_output.T, x, out=output)


def _compute_grad_weight_in_onednn(x: Tensor, grad_output: Tensor) -> Tensor:
    """oneDNN needs a row-major first operand, so use the form that transposes fewer values."""
    (row_count, in_features), out_features = x.shape, grad_output.shape[1]
    if row_count * out_features <= (row_count + out_features) * in_features:
        return _apply_routine(onednn_linear, transpose_matrix(grad_output), x.T)
    return transpose_matrix(
        _apply_routine(onednn_linear, transpose_matrix(x.contiguous()), grad_output.T)
    )
