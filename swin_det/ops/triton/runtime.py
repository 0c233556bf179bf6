"""Host-side helpers that the backbone's kernels share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16


@functools.cache
def count_multiprocessors(device: torch.device) -> int:
    """Return the number of streaming multiprocessors, which is 1 for the interpreter."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def make_aligned(tensor: Tensor) -> Tensor:
    """Return `tensor` contiguous and aligned for vector loads, which a view may not be."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT_BYTES else tensor


def forbid_double_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Raise under `create_graph=True`, where `once_differentiable` can silently omit a term."""

    @functools.wraps(backward)
    def checked_backward(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The Triton kernels have no second derivative, which create_graph=True requires. "
                'Build the backbone with attention="portable".'
            )
        return backward(*arguments)

    return checked_backward
