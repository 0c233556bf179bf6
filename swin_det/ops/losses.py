"""The losses whose MMDetection versions read the device or copy to it."""

from collections.abc import Iterator

import torch
import torchvision.ops
from torch import Tensor

from swin_det.ops.backend import should_use_triton
from swin_det.ops.execution import promote_to_float32


def compute_giou_loss(boxes: Tensor, targets: Tensor, eps: float) -> Tensor:
    """Return 1 - GIoU of each pair of (..., 4) boxes."""
    (starts, ends), (target_starts, target_ends) = boxes.split(2, -1), targets.split(2, -1)
    overlap = _multiply_sides(
        (ends.minimum(target_ends) - starts.maximum(target_starts)).clamp(min=0)
    )
    union = _multiply_sides(ends - starts) + _multiply_sides(target_ends - target_starts) - overlap
    hull = _multiply_sides((ends.maximum(target_ends) - starts.minimum(target_starts)).clamp(min=0))
    union, hull = union.clamp(min=eps), hull.clamp(min=eps)
    return 1 - (overlap / union - (hull - union) / hull)


def _multiply_sides(sizes: Tensor) -> Tensor:
    widths, heights = sizes.unbind(-1)  # The gradient of `prod` reads its input on the host.
    return widths * heights


def sum_focal_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float
) -> Tensor:
    """Return the weighted sum of the sigmoid focal loss, in at least float32.

    Args:
        logits: (K, C).
        labels: (K,) class indices, with C for background.
        weights: (K,).
    """
    if should_use_triton(check_focal_loss, logits, logits.shape[1]):
        from swin_det.ops.triton.focal_loss import FocalLoss

        return FocalLoss.apply(logits, labels, weights, alpha, gamma)
    return _sum_with_torchvision(logits, labels, weights, alpha, gamma)


def _sum_with_torchvision(
    logits: Tensor, labels: Tensor, weights: Tensor, alpha: float, gamma: float
) -> Tensor:
    logits = promote_to_float32(logits)
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    return (losses.sum(1) * weights).sum()


def check_focal_loss(
    device: torch.device, dtype: torch.dtype, class_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel's loss and gradient, each with torchvision's."""
    from swin_det.ops.triton.focal_loss import FocalLoss

    generator = torch.Generator(device).manual_seed(0)
    logits = 3 * torch.randn(300, class_count, generator=generator, device=device, dtype=dtype)
    labels = torch.randint(class_count + 1, (300,), generator=generator, device=device)
    weights = torch.rand(300, generator=generator, device=device)
    arguments = (logits.requires_grad_(), labels, weights, 0.25, 2.0)
    actual, expected = FocalLoss.apply(*arguments), _sum_with_torchvision(*arguments)
    yield actual, expected
    yield torch.autograd.grad(actual, logits)[0], torch.autograd.grad(expected, logits)[0]
