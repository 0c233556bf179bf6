"""Choosing between an op's Triton kernel and its torch reference, and launching kernels.

A kernel runs on a device only after it has matched its reference there.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from swin_det.ops.execution import is_traced

logger = logging.getLogger(__name__)

# Called as `check(device, dtype, *variant)`; yields (kernel result, reference result) pairs.
# It draws its inputs from its own `torch.Generator`, and calls both implementations directly.
KernelCheck = Callable[..., Iterable[tuple[Tensor, Tensor]]]

MIN_CAPABILITY = (8, 0)
# Relative to the reference's norm. The float32 tolerance admits TF32 products.
_TOLERANCES = {torch.float32: 4e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}

_forced_backend: str | None = None


@contextmanager
def force_backend(backend: str) -> Iterator[None]:
    """Select "triton" or "portable" for every op whose own setting is "auto", process-wide.

    "triton" also applies to CPU tensors in Triton's interpreter and to the `meta` device.
    """
    global _forced_backend
    previous, _forced_backend = _forced_backend, backend
    try:
        yield
    finally:
        _forced_backend = previous


def requests_triton(device: torch.device, backend: str = "auto") -> bool:
    """Return whether `backend` ("auto", "portable" or "triton") selects Triton on `device`."""
    if backend == "auto":
        backend = _forced_backend or ("triton" if device.type == "cuda" else "portable")
    return backend == "triton"


def should_use_triton(
    check: KernelCheck, x: Tensor, *variant: Hashable, backend: str = "auto"
) -> bool:
    """Return whether the kernel that `check` tests runs eagerly on `x`'s device and dtype.

    Args:
        check: compares the kernel with its reference, once per device, dtype and `variant`.
        variant: the compile-time constants that select another binary.
    """
    if not requests_triton(x.device, backend) or is_traced(x):
        return False
    return verify_kernel(check, x.device, x.dtype, *variant)


@functools.cache
def verify_kernel(
    check: KernelCheck, device: torch.device, dtype: torch.dtype, *variant: Hashable
) -> bool:
    """Return whether the kernel builds and matches its reference. If not, log the reason."""
    reason = get_unsupported_reason(device, dtype)
    if reason is None and device.type == "cuda":
        # A new thread has none of the caller's grad, autocast, dispatch or saved-tensor modes.
        with ThreadPoolExecutor(1) as thread:
            reason = thread.submit(_run_check, check, device, dtype, variant).result()
    if reason is not None:
        name = check.__name__.removeprefix("check_")
        logger.warning("%s runs its torch implementation, not its Triton kernel: %s.", name, reason)
    return reason is None


def get_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why no Triton kernel can run on `device` in `dtype`, or None."""
    if dtype not in _TOLERANCES:
        return f"the kernels take float16, bfloat16 or float32, not {dtype}"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "meta":
        return None

    from triton import knobs

    if knobs.runtime.interpret:
        return "Triton's interpreter has no bfloat16" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return "the kernels need an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_CAPABILITY:
        return f"the kernels need compute capability 8.0 or later, and this GPU has {major}.{minor}"
    return None


def _run_check(
    check: KernelCheck, device: torch.device, dtype: torch.dtype, variant: tuple[Hashable, ...]
) -> str | None:
    try:
        with torch.cuda.device(device):
            for actual, expected in check(device, dtype, *variant):
                error = (actual.double() - expected.double()).norm() / expected.double().norm()
                if not error <= (_TOLERANCES[dtype] if expected.is_floating_point() else 0):
                    return f"its result differs from the reference by {error:.1e} on {device}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton needs a C compiler, Python's headers and a writable cache.
        return f"it cannot be built for {device} ({type(error).__name__}: {error})"
    return None


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a Triton kernel on the device of its first argument, which is a tensor."""
    if arguments[0].is_meta:
        _record_launch(arguments[0])
    elif all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants)


@torch.library.custom_op("swin_det::launch_kernel", mutates_args=())
def _record_launch(tensor: Tensor) -> None:
    """Stand for a launch on the `meta` device, so that operator counts include it."""


_record_launch.register_fake(lambda tensor: None)
