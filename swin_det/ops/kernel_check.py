"""Random inputs and gradient comparisons for the checks that `backend.verify_kernel` runs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class GradientCheck:
    """Draws inputs from a private generator, and compares two implementations on them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._leaves: list[Tensor] = []

    def draw(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a standard normal tensor that needs no gradient."""
        return torch.randn(shape, generator=self._generator, device=self._device).to(dtype)

    def draw_leaf(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a standard normal tensor whose gradient `compare` includes."""
        self._leaves.append(self.draw(*shape, dtype=dtype).requires_grad_())
        return self._leaves[-1]

    def compare(
        self, kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (kernel result, reference result) for each output and each leaf's gradient."""
        actual, expected = (_as_tuple(function(*arguments)) for function in (kernel, reference))
        yield from zip(actual, expected, strict=True)
        grad_outputs = [self.draw(*output.shape, dtype=output.dtype) for output in expected]
        actual, expected = (
            torch.autograd.grad(outputs, self._leaves, grad_outputs)
            for outputs in (actual, expected)
        )
        yield from zip(actual, expected, strict=True)


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs
