"""Queries about the execution mode (tracing, autocast, graph capture), and checkpointing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from swin_det.ops.torch_private import is_exporting, is_func_transform_active, list_modules


def is_traced(x: Tensor) -> bool:
    """Return whether `x` is symbolic or wrapped, so that only plain torch ops may process it."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(x) is not Tensor
        or is_func_transform_active()
    )


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether `x` is a CPU tensor that is not traced."""
    return x.is_cpu and not is_traced(x)


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured on the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_autocast_enabled(device: torch.device) -> bool:
    """Return whether autocast is enabled on `device`, which may be `meta`."""
    return (device_type := device.type) != "meta" and torch.is_autocast_enabled(device_type)


def get_matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which a matrix multiplication reads an operand of `dtype`."""
    is_cast = dtype.is_floating_point and dtype != torch.float64 and is_autocast_enabled(device)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def has_dropout(module: nn.Module) -> bool:
    """Return whether `module` contains a dropout layer that is active."""
    return any(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in list_modules(module))


def promote_to_float32(x: Tensor) -> Tensor:
    """Return `x` in float32, or unchanged if it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def checkpoint_activations(
    function: Callable[..., Tensor], *inputs: Any, random: bool = False
) -> Tensor:
    """Call `function(*inputs)`, saving only its inputs for backward.

    Recomputation stops once the last op has its operands, so a matrix multiplication at the end
    of `function` is not repeated.

    Args:
        random: whether `function` draws random numbers, which recomputation must reproduce.
    """
    if not torch.is_grad_enabled() or is_exporting():
        return function(*inputs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    options: dict[str, Any] = {"preserve_rng_state": random}
    if random and is_capturing():
        # A CUDA graph cannot rewind the generator, so the random results are saved.
        contexts = functools.partial(create_selective_checkpoint_contexts, _save_random_ops)
        options = {"preserve_rng_state": False, "context_fn": contexts}
    return checkpoint(function, *inputs, use_reentrant=False, determinism_check="none", **options)


def _save_random_ops(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return CheckpointPolicy.MUST_SAVE if is_random else CheckpointPolicy.PREFER_RECOMPUTE
