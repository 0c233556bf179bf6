"""The ops of a chunk of tokens: Numba kernels where they apply, and otherwise torch ops.

A linear layer saves the input of the norm or GELU before it, and recomputes that in backward.
Implementations are selected once for each call of a block, so that recomputation uses the same.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.ops import numba, portable_attention
from swin_det.ops.cpu.autograd import Gradients, apply_with_backward
from swin_det.ops.execution import (
    checkpoint_activations,
    get_matmul_dtype,
    has_dropout,
    promote_to_float32,
)
from swin_det.ops.linear import compute_linear_gradients, linear
from swin_det.ops.portable_attention import KERNEL_HEAD_DIM, AttentionParams, ChunkAttention


def norm_linear(x: Tensor, norm: nn.LayerNorm, weight: Tensor) -> Tensor:
    """Return `linear(norm(x), weight)` of a `(T, C)` matrix."""

    def run_forward(x: Tensor, gamma: Tensor, beta: Tensor, weight: Tensor) -> Tensor:
        return linear(F.layer_norm(x, gamma.shape, gamma, beta, norm.eps), weight)

    def run_backward(grad_output: Tensor, needs_grad: Sequence[bool], *inputs: Tensor) -> Gradients:
        # In half precision, torch would also accumulate the norm's gradients in that.
        x, gamma, beta = map(promote_to_float32, inputs[:3])
        normalized, *statistics = torch.native_layer_norm(x, gamma.shape, gamma, beta, norm.eps)
        grad, grad_weight, _ = compute_linear_gradients(
            grad_output, (True, needs_grad[3], False), normalized, inputs[3]
        )
        assert grad is not None
        arguments = grad.to(x.dtype), x, gamma.shape, *statistics, gamma, beta, needs_grad[:3]
        return *torch.ops.aten.native_layer_norm_backward.default(*arguments), grad_weight

    inputs, dtype = (x, norm.weight, norm.bias, weight), get_matmul_dtype(x.dtype, x.device)
    return apply_with_backward(run_forward, run_backward, weight.shape[0], dtype, *inputs)


def bind_ffn_tail(ffn: Any, dtype: torch.dtype, backend: str) -> Callable[[Tensor], Tensor]:
    """Return a function that finishes `ffn`, given its first layer's output without the bias.

    The function may overwrite its argument.
    """
    (fc1, gelu, dropout), fc2, output_dropout = ffn.layers
    is_random = has_dropout(ffn)
    is_covered = gelu.approximate == "none" and fc1.weight.shape[0] % numba.LANES == 0
    if is_covered and not is_random and _has_kernels(dtype, backend):
        from swin_det.ops.numba.gelu import gelu_linear

        return partial(gelu_linear, x_bias=fc1.bias, weight=fc2.weight, bias=fc2.bias)

    def project(x: Tensor) -> Tensor:
        return fc2(dropout(gelu(x + fc1.bias.to(x.dtype))))

    return lambda x: output_dropout(checkpoint_activations(project, x, random=is_random))


def bind_attention(
    params: AttentionParams, window: tuple[int, int], dtype: torch.dtype, backend: str
) -> ChunkAttention:
    """Return a function that attends within a chunk, given its `(T, 3C)` tokens without bias."""
    head_dim = params.qkv_bias.shape[0] // (3 * params.bias_table.shape[1])
    if head_dim == KERNEL_HEAD_DIM and not params.dropout_p and _has_kernels(dtype, backend):
        from swin_det.ops.numba.attention import attend_chunk

        return partial(attend_chunk, params, window)
    return portable_attention.bind_attention(params, window)


def _has_kernels(dtype: torch.dtype, backend: str) -> bool:
    is_covered = dtype in (torch.float32, torch.bfloat16)
    return is_covered and backend != "portable" and numba.is_available()
