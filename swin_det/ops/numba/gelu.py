"""A linear layer's bias and the GELU after it, in one pass over the matrix."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.autograd import Gradients, apply_with_backward, differentiate_reference
from swin_det.ops.cpu.memory import empty_rows
from swin_det.ops.linear import compute_linear_gradients, linear
from swin_det.ops.numba import LANES
from swin_det.ops.numba.runtime import check_shapes, launch_kernel
from swin_det.ops.numba.simd import (
    LOG2_E,
    Pointer,
    Vector,
    accumulate,
    evaluate_polynomial,
    exp2,
    inline,
    jit,
    load,
    maximum,
    select_if_less,
    store,
)

_ROWS_PER_TASK = 32
# A minimax fit of (log2(cdf(-x)) + 1) / x on [0, 6], which gives GELU an absolute error of 3e-7.
_TAIL_COEFFICIENTS = (
    3.02256463e-5,
    -7.32671705e-4,
    7.9279092e-3,
    -0.0531353987,
    -0.458996308,
    -1.15112751,
)
_TAIL_END = 6.0
_MAX_DENSITY = 1 / math.sqrt(2 * math.pi)


def gelu_linear(x: Tensor, x_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `linear(gelu(x + x_bias), weight, bias)`. Without autograd, `x` is overwritten."""
    inputs = x.contiguous(), x_bias.float().contiguous(), weight, bias
    check_shapes("FFN", [x_bias], [x.shape[1:]])
    run_forward = partial(_run_forward, not torch.is_grad_enabled())
    return apply_with_backward(run_forward, _run_backward, weight.shape[0], x.dtype, *inputs)


def _run_reference(x: Tensor, x_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(F.gelu(x + x_bias).to(x.dtype), weight.to(x.dtype), bias.to(x.dtype))


def _run_forward(in_place: bool, x: Tensor, x_bias: Tensor, *parameters: Tensor) -> Tensor:
    activation, task_count = (
        x if in_place else empty_rows(x.shape[0], x.shape[1], x),
        math.ceil(x.shape[0] / _ROWS_PER_TASK),
    )
    launch_kernel(gelu_forward, task_count, x, x_bias, activation, *x.shape)
    return linear(activation, *parameters)


def _run_backward(grad_output: Tensor, needs_grad: Sequence[bool], *inputs: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return differentiate_reference(_run_reference, inputs, grad_output)
    x, x_bias, weight = (tensor.contiguous() for tensor in inputs[:3])
    activation, task_count = (
        empty_rows(x.shape[0], x.shape[1], x),
        math.ceil(x.shape[0] / _ROWS_PER_TASK),
    )
    partial_sums = x_bias.new_zeros(task_count, x.shape[1])
    backpropagate = partial(compute_linear_gradients, grad_output, x=activation, weight=weight)
    grad, _, _ = backpropagate((True, False, False))  # This does not read `activation`.
    assert grad is not None
    launch_kernel(gelu_backward, task_count, x, x_bias, grad, activation, partial_sums, *x.shape)
    return grad, partial_sums.sum(0), *backpropagate((False, *needs_grad[2:]))[1:]


@inline
def _compute_normal_cdf(x: Vector) -> Vector:
    distance = maximum(x, 0 - x)
    tail = exp2(evaluate_polynomial(_TAIL_COEFFICIENTS, distance) * distance - 1)
    tail = select_if_less(distance, _TAIL_END, tail, 0)
    return select_if_less(x, 0, tail, 1 - tail)


@jit
def gelu_forward(
    task: int, _: Pointer, x: Pointer, bias: Pointer, output: Pointer, rows: int, columns: int
) -> None:
    for row in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for column in range(0, columns, LANES):
            offset = row * columns + column
            value = load(x + offset) + load(bias + column)
            store(output + offset, value * _compute_normal_cdf(value))


@jit
def gelu_backward(
    task: int,
    _: Pointer,
    x: Pointer,
    bias: Pointer,
    grad: Pointer,
    output: Pointer,
    partial_sums: Pointer,
    rows: int,
    columns: int,
) -> None:
    for row in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
        for column in range(0, columns, LANES):
            offset = row * columns + column
            value = load(x + offset) + load(bias + column)
            density = exp2(value * value * (-LOG2_E / 2)) * _MAX_DENSITY
            cdf = _compute_normal_cdf(value)
            grad_input = load(grad + offset) * (cdf + value * density)
            store(output + offset, value * cdf)
            store(grad + offset, grad_input)
            accumulate(partial_sums + (task * columns + column), grad_input)
