"""Ops whose forward and backward are two plain functions, and which save only their inputs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


def apply_with_backward(
    forward: Callable[..., Tensor],
    backward: Callable[..., Gradients],
    columns: int,
    dtype: torch.dtype,
    *inputs: Tensor | None,
) -> Tensor:
    """Return `forward(*inputs)`: a matrix of `dtype`, with the rows of the first input.

    Args:
        backward: maps `(grad_output, needs_grad, *inputs)` to a gradient for each input.
    """
    if not torch.is_grad_enabled():
        return forward(*inputs)
    # The inputs are saved first, so that a checkpoint's recomputation can stop before `forward`.
    output = _Node.apply(backward, columns, dtype, *inputs)
    with torch.no_grad():
        output.data = forward(*inputs)
    return output


def differentiate_reference(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> Gradients:
    """Return the gradients of `reference(*inputs)` with a graph, which a kernel's do not have."""
    # With aliases, an input that was computed from another is not differentiated through.
    aliases = [x.view_as(x) for x in inputs]
    output, leaves = reference(*aliases), [x for x in aliases if x.requires_grad]
    grads = iter(
        torch.autograd.grad(output, leaves, grad_output, create_graph=True, allow_unused=True)
    )
    return tuple(next(grads) if x.requires_grad else None for x in aliases)


class _Node(torch.autograd.Function):
    """The autograd node of `apply_with_backward`, which assigns the output's values."""

    @staticmethod
    def forward(ctx: Any, backward: Any, columns: int, dtype: torch.dtype, *inputs: Any) -> Tensor:
        ctx.compute_gradients = backward
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty_strided((inputs[0].shape[0], columns), (0, 0), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        arguments = grad_output.contiguous(), ctx.needs_input_grad[3:], *ctx.saved_tensors
        # The gradients keep the forward pass's dtypes, even if `backward` is called under autocast.
        is_autocast = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_autocast else nullcontext():
            return None, None, None, *ctx.compute_gradients(*arguments)
