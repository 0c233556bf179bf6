"""Norms, residual sums, GELU and linear layers, fused so that each reads a feature map once.

Each op runs a Triton kernel once that has matched its torch reference on the device. A linear
layer's bias is added by the kernel that reads its output, which then also sums the bias's gradient.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.ops.backend import KernelCheck, get_unsupported_reason, requests_triton, verify_kernel
from swin_det.ops.execution import get_matmul_dtype, is_autocast_enabled, is_traced
from swin_det.ops.kernel_check import GradientCheck
from swin_det.ops.patches import flatten_patches

MAX_NORM_CHANNELS = 8192  # A row must fit in one program's registers.
_CHECK_NUMEL = 5_000_000  # On a GPU, enough that each program's loop runs several times.
_CHECK_FEATURES = 32

Device = torch.device
DType = torch.dtype
Pairs = Iterator[tuple[Tensor, Tensor]]


class Branch(NamedTuple):
    """The output of a residual branch, before its last bias and its drop path.

    Attributes:
        output: `(N, H, W, C)`.
        bias: `(C,)`.
        noise: N uniform values; a sample is kept if `keep_prob + noise >= 1`. None keeps all.
    """

    output: Tensor
    bias: Tensor
    noise: Tensor | None
    keep_prob: float


class NormParams(NamedTuple):
    """The parameters of a layer norm. An `nn.LayerNorm` may be passed in its place."""

    weight: Tensor
    bias: Tensor
    eps: float


Norm = NormParams | nn.LayerNorm


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` over the last axis, with a Triton kernel that includes autocast's casts.

    Attributes:
        backend: "auto", "portable" or "triton".
        feeds_matmul: whether the kernel may write the autocast dtype and not float32, because
            only ops that autocast casts to that dtype read the output.
    """

    def __init__(self, channels: int, eps: float, backend: str) -> None:
        # With eps = 0, the rows of zeros that pad a CPU chunk would give NaN gradients.
        super().__init__(channels, eps or 1e-20)
        self.backend = backend
        self.feeds_matmul = False

    def forward(self, input: Tensor) -> Tensor:
        x, weight, bias = input, self.weight, self.bias
        if is_available(x, self.backend) and x.shape[-1:] == weight.shape:
            dtype = get_matmul_dtype(x.dtype, x.device) if self.feeds_matmul else _get_norm_dtype(x)
            if _verify(check_layer_norm, x, dtype):
                return _import_functions().layer_norm(x, self, dtype)
        if x.is_cpu and x.dtype.itemsize < 4 and torch.is_grad_enabled():
            # The CPU kernel would accumulate the parameters' gradients in half precision.
            output = F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), self.eps)
            return output.to(x.dtype)
        return super().forward(x)


def is_available(x: Tensor, backend: str) -> bool:
    """Return whether `backend` selects the kernels for `x`, and its device can run them."""
    if is_traced(x) or not requests_triton(x.device, backend):
        return False
    return get_unsupported_reason(x.device, get_matmul_dtype(x.dtype, x.device)) is None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the dtype of `x`, and the weight's gradient in the weight's dtype."""
    return _import_functions().linear(x, weight, bias)


def add_branch(x: Tensor, branch: Branch) -> Tensor:
    """Return `x + drop_path(branch)`, in the dtype of `x`."""
    is_verified = _verify(check_add_branch, x, branch.output.dtype)
    return (_import_functions().add_branch if is_verified else _add_branch)(x, branch)


def add_norm_linear(
    x: Tensor, branch: Branch | None, norm: Norm, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `y = x + drop_path(branch)` and `linear(norm(y))`, saving only `y` for backward."""
    dtype = get_matmul_dtype(weight.dtype, x.device)
    is_verified = _verify(check_add_norm_linear, x, dtype, branch is not None)
    function = _import_functions().add_norm_linear if is_verified else _add_norm_linear
    return function(x, branch, norm, weight, bias, dtype)


def merge_norm_linear(x: Tensor, norm: Norm | None, weight: Tensor) -> Tensor:
    """Return `linear(norm(flatten_patches(x, 2)))`, saving only `x` for backward."""
    dtype = get_matmul_dtype(weight.dtype, x.device)
    fits = 4 * x.shape[-1] <= MAX_NORM_CHANNELS
    is_verified = fits and _verify(check_merge_norm_linear, x, dtype, norm is not None)
    function = _import_functions().merge_norm_linear if is_verified else _merge_norm_linear
    return function(x, norm, weight, dtype)


def norm_add(x: Tensor, branch: Branch, norm: Norm, cast: bool) -> tuple[Tensor, Tensor]:
    """Return `y = x + drop_path(norm(branch))` twice: if `cast`, again in the branch's dtype."""
    x = x.to(_get_norm_dtype(x))
    writes_copy = cast and branch.output.dtype != x.dtype
    is_verified = _verify(check_norm_add, x, branch.output.dtype, writes_copy)
    function = _import_functions().norm_add if is_verified else _norm_add
    outputs = function(x, branch, norm, writes_copy)
    return outputs[0], outputs[-1]


def bias_gelu_linear(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    """Return `linear(gelu(x + bias))`, saving only `x` for backward."""
    is_verified = verify_kernel(check_bias_gelu_linear, x.device, x.dtype)
    function = _import_functions().bias_gelu_linear if is_verified else _bias_gelu_linear
    return function(x, bias, weight)


def _import_functions() -> Any:
    from swin_det.ops.triton import functions

    return functions


def _verify(check: KernelCheck, x: Tensor, dtype: torch.dtype, *flags: bool) -> bool:
    """Verify a kernel for `x`, with `dtype` as the dtype of its other feature maps."""
    channels = x.shape[-1]
    # The lower precision sets the tolerance.
    lowest = dtype if x.dtype == torch.float32 else x.dtype
    return channels <= MAX_NORM_CHANNELS and verify_kernel(
        check, x.device, lowest, x.dtype, dtype, channels, *flags
    )


def _get_norm_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a layer norm's output, which CUDA's autocast makes float32."""
    return torch.float32 if is_autocast_enabled(x.device) else x.dtype


# The torch references.


def _layer_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    weight, bias = norm.weight.float(), norm.bias.float()
    return F.layer_norm(x.float(), weight.shape, weight, bias, norm.eps).to(dtype)


def _drop_path(values: Tensor, branch: Branch) -> Tensor:
    if branch.noise is None:
        return values
    return values * ((branch.keep_prob + branch.noise).floor() / branch.keep_prob)


def _add_branch(x: Tensor, branch: Branch) -> Tensor:
    return (x + _drop_path(branch.output + branch.bias, branch)).to(x.dtype)


def _add_norm_linear(
    x: Tensor,
    branch: Branch | None,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    x = x if branch is None else _add_branch(x, branch)
    bias = None if bias is None else bias.to(dtype)
    return x, F.linear(_layer_norm(x, norm, dtype), weight.to(dtype), bias)


def _merge_norm_linear(x: Tensor, norm: Norm | None, weight: Tensor, dtype: torch.dtype) -> Tensor:
    x = flatten_patches(x, 2)
    return F.linear(x.to(dtype) if norm is None else _layer_norm(x, norm, dtype), weight.to(dtype))


def _norm_add(x: Tensor, branch: Branch, norm: Norm, writes_copy: bool) -> tuple[Tensor, ...]:
    normalized = _layer_norm(branch.output + branch.bias, norm, torch.float32)
    x = (x + _drop_path(normalized, branch)).to(x.dtype)
    return (x, x.to(branch.output.dtype)) if writes_copy else (x,)


def _bias_gelu_linear(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return F.linear(F.gelu(x + bias).to(x.dtype), weight.to(x.dtype))


# The checks, which `verify_kernel` calls with the arguments that `_verify` passes.


def _get_check_shape(device: Device, channels: int) -> tuple[int, ...]:
    batch = _CHECK_NUMEL // (5 * 7 * channels) if device.type == "cuda" else 3
    return batch, 5, 7, channels


class _NormCheck(GradientCheck):
    """Draws a feature map `x`, and on request a branch, a norm and a weight that match it."""

    def __init__(self, device: torch.device, x_dtype: torch.dtype, channels: int) -> None:
        super().__init__(device)
        self.x = self.draw_leaf(*_get_check_shape(device, channels), dtype=x_dtype)

    def draw_branch(self, dtype: torch.dtype) -> Branch:
        noise = torch.linspace(0.1, 0.9, len(self.x), device=self.x.device).view(-1, 1, 1, 1)
        output, bias = self.draw_leaf(*self.x.shape, dtype=dtype), self.draw_leaf(self.x.shape[-1])
        return Branch(output, bias, noise, keep_prob=0.7)

    def draw_norm(self, channels: int) -> NormParams:
        return NormParams(self.draw_leaf(channels), self.draw_leaf(channels), 1e-5)


def check_layer_norm(
    device: Device, _: DType, x_dtype: DType, dtype: DType, channels: int
) -> Pairs:
    check = _NormCheck(device, x_dtype, channels)
    arguments = check.x, check.draw_norm(channels), dtype
    return check.compare(_import_functions().layer_norm, _layer_norm, *arguments)


def check_add_branch(
    device: Device, _: DType, x_dtype: DType, dtype: DType, channels: int
) -> Pairs:
    check = _NormCheck(device, x_dtype, channels)
    arguments = check.x, check.draw_branch(dtype)
    return check.compare(_import_functions().add_branch, _add_branch, *arguments)


def check_add_norm_linear(
    device: Device, _: DType, x_dtype: DType, dtype: DType, channels: int, has_branch: bool
) -> Pairs:
    check = _NormCheck(device, x_dtype, channels)
    branch, norm = check.draw_branch(dtype) if has_branch else None, check.draw_norm(channels)
    weight, bias = check.draw_leaf(_CHECK_FEATURES, channels), check.draw_leaf(_CHECK_FEATURES)
    arguments = check.x, branch, norm, weight, bias, dtype
    return check.compare(_import_functions().add_norm_linear, _add_norm_linear, *arguments)


def check_merge_norm_linear(
    device: Device, _: DType, x_dtype: DType, dtype: DType, channels: int, has_norm: bool
) -> Pairs:
    check = _NormCheck(device, x_dtype, channels)
    norm = check.draw_norm(4 * channels) if has_norm else None
    arguments = check.x, norm, check.draw_leaf(_CHECK_FEATURES, 4 * channels), dtype
    return check.compare(_import_functions().merge_norm_linear, _merge_norm_linear, *arguments)


def check_norm_add(
    device: Device, _: DType, x_dtype: DType, dtype: DType, channels: int, writes_copy: bool
) -> Pairs:
    check = _NormCheck(device, x_dtype, channels)
    arguments = check.x, check.draw_branch(dtype), check.draw_norm(channels), writes_copy
    return check.compare(_import_functions().norm_add, _norm_add, *arguments)


def check_bias_gelu_linear(device: Device, dtype: DType) -> Pairs:
    check, channels = GradientCheck(device), 208  # One whole tile of columns, and a partial one.
    x, bias = (
        check.draw_leaf(*_get_check_shape(device, channels), dtype=dtype),
        check.draw_leaf(channels),
    )
    arguments = x, bias, check.draw_leaf(_CHECK_FEATURES, channels)
    return check.compare(_import_functions().bias_gelu_linear, _bias_gelu_linear, *arguments)
