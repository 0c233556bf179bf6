"""The entry point of window attention, which selects the Triton or the portable implementation."""

import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from swin_det.ops import backend as backends
from swin_det.ops.execution import is_traced
from swin_det.ops.kernel_check import GradientCheck
from swin_det.ops.portable_attention import (
    KERNEL_HEAD_DIM,
    AttentionParams,
    portable_window_attention,
)
from swin_det.ops.torch_private import is_exporting
from swin_det.ops.windows import WindowGrid

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "portable", "triton")
TRITON_MAX_WINDOW = 32


def window_attention(
    qkv: Tensor, params: AttentionParams, grid: WindowGrid, backend: str = "auto"
) -> Tensor:
    """Attend within the padded, shifted windows of a feature map.

    Args:
        qkv: `(N, H, W, 3C)` projected tokens, the last axis ordered (3, heads, head_dim).
        backend: one of `BACKENDS`.

    Returns:
        `(N, H, W, C)`, in the dtype of `qkv`.
    """
    if should_use_triton_attention(qkv, qkv.dtype, params, grid, backend):
        return triton_window_attention(qkv, params, grid)
    return portable_window_attention(qkv, params, grid)


def triton_window_attention(
    qkv: Tensor, params: AttentionParams, grid: WindowGrid, full_bias_grad: bool = False
) -> Tensor:
    """Run the Triton kernels. See `ops.triton.attention.fused_window_attention`."""
    from swin_det.ops.triton.attention import fused_window_attention

    qkv_bias, table, logit_scale, scale, window, _ = params
    return fused_window_attention(
        qkv, qkv_bias, table, logit_scale, scale, window, grid.shift[0], full_bias_grad
    )


def should_use_triton_attention(
    x: Tensor, dtype: torch.dtype, params: AttentionParams, grid: WindowGrid, backend: str
) -> bool:
    """Return whether the Triton kernels run for the feature map `x`, projected to `dtype`."""
    if is_exporting() or (is_traced(x) and not torch.compiler.is_compiling()):
        return False
    window, is_cosine = params.table_window, params.logit_scale is not None
    head_dim = params.qkv_bias.shape[0] // (3 * params.bias_table.shape[1])
    return (
        grid.window == (window, window)
        and grid.shift[0] == grid.shift[1]
        and selects_triton(backend, x.device, dtype, head_dim, window, params.dropout_p > 0)
        and _verify_kernels(x.device, dtype, window, is_cosine)
    )


@torch.compiler.assume_constant_result
def selects_triton(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    window: int,
    has_dropout: bool,
) -> bool:
    """Return whether `backend` requests the kernels and they cover the case. If not, log why."""
    if not backends.requests_triton(device, backend):
        return False
    reason = get_unsupported_reason(device, dtype, head_dim, window)
    if reason is None and has_dropout:
        reason = "it has no dropout"
    if reason is not None:
        _warn_once(reason)
    return reason is None


def get_unsupported_reason(
    device: torch.device, dtype: torch.dtype, head_dim: int, window: int
) -> str | None:
    """Return why the attention kernels cannot run this case, or None."""
    if head_dim != KERNEL_HEAD_DIM:
        return f"the kernels take heads of {KERNEL_HEAD_DIM} channels, not {head_dim}"
    if window > TRITON_MAX_WINDOW:
        return f"the kernels take windows of at most {TRITON_MAX_WINDOW}, not {window}"
    return backends.get_unsupported_reason(device, dtype)


def check_window_attention(
    device: torch.device, dtype: torch.dtype, window: int, is_cosine: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Compare the kernels with the float32 reference on a padded, shifted map."""
    # On a GPU, enough windows that each program runs its pipelined loop several times.
    heads, batch = (8, max(1, 2000 // window**2)) if device.type == "cuda" else (2, 1)
    check, channels = GradientCheck(device), heads * KERNEL_HEAD_DIM
    grid = WindowGrid(batch, window + 2, window + 3, (window,) * 2, (window // 2,) * 2)
    qkv = check.draw_leaf(*grid[:3], 3 * channels, dtype=dtype)
    # The softmax over a window of one token is constant, so these gradients would be zero.
    draw = check.draw_leaf if window > 1 else check.draw
    qkv_bias, table = draw(3 * channels), draw((2 * window - 1) ** 2, heads)
    logit_scale, scale = None, KERNEL_HEAD_DIM**-0.5
    if is_cosine:
        logit_scale, scale = draw(heads), 1.0
        logit_scale.detach().add_(5)
        qkv_bias.detach()[channels : 2 * channels] = 0

    def run_reference(qkv: Tensor, params: AttentionParams, grid: WindowGrid) -> Tensor:
        return portable_window_attention(qkv.float(), params, grid).to(dtype)

    params = AttentionParams(qkv_bias, table, logit_scale, scale, window)
    return check.compare(triton_window_attention, run_reference, qkv, params, grid)


@torch.compiler.assume_constant_result
def _verify_kernels(device: torch.device, dtype: torch.dtype, window: int, is_cosine: bool) -> bool:
    return backends.verify_kernel(check_window_attention, device, dtype, window, is_cosine)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("The portable attention runs, not the Triton kernel: %s.", reason)
