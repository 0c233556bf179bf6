# mypy: allow-untyped-defs
"""The sum of the sigmoid focal loss, and its gradient, in one pass each."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_det.ops.backend import launch_kernel

LOGITS_PER_PROGRAM = 2048


@triton.jit(do_not_specialize=["row_count"])
def focal_loss_kernel(
    output, grad_output, logits, labels, weights, row_count, alpha, gamma,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write each program's partial sum or, given `grad_output`, the gradient of the logits."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_range = indices < row_count.to(tl.int64) * CLASSES
    rows = indices // CLASSES
    is_target = tl.load(labels + rows, in_range, 0) == indices - rows * CLASSES
    weight = tl.load(weights + rows, in_range, 0.0) * tl.where(is_target, alpha, 1.0 - alpha)
    sign = tl.where(is_target, -1.0, 1.0)
    # The logit of the wrong answer, whose softplus is the cross entropy.
    logit = tl.load(logits + indices, in_range, 0.0).to(tl.float32) * sign
    small = tl.exp(-tl.abs(logit))
    log1p = tl.where(small < 1e-2, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    entropy = tl.where(logit < 0, 0.0, logit) + log1p
    weight *= tl.exp(gamma * (tl.where(logit < 0, logit, 0.0) - log1p))
    if grad_output is None:
        tl.store(output + tl.program_id(0), tl.sum(weight * entropy, 0))
    else:
        error = tl.where(logit < 0, small, 1.0) / (1.0 + small)
        gradient = weight * sign * (gamma * (1.0 - error) * entropy + error)
        tl.store(output + indices, gradient * tl.load(grad_output), in_range)


class FocalLoss(torch.autograd.Function):
    """The Triton body of `sum_focal_loss`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float
    ) -> Tensor:
        inputs = (logits.contiguous(), labels.contiguous(), weights.float().contiguous())
        ctx.save_for_backward(*inputs)
        ctx.options = float(alpha), float(gamma)
        program_count = triton.cdiv(logits.numel(), LOGITS_PER_PROGRAM)
        partial_sums = logits.new_empty(program_count, dtype=torch.float32)
        _launch(partial_sums, None, inputs, ctx.options)
        return partial_sums.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grad_logits = torch.empty_like(inputs[0])
        _launch(grad_logits, grad_output, inputs, ctx.options)
        return grad_logits, None, None, None, None


def _launch(
    output: Tensor, grad_output: Tensor | None, inputs: tuple[Tensor, ...], options: tuple
) -> None:
    row_count, class_count = inputs[0].shape
    launch_kernel(
        focal_loss_kernel,
        (triton.cdiv(row_count * class_count, LOGITS_PER_PROGRAM),),
        *(output, grad_output, *inputs, row_count, *options),
        CLASSES=class_count,
        BLOCK=LOGITS_PER_PROGRAM,
        num_warps=8,
    )
