"""Compiling kernels, and running their tasks on torch's threads."""

import ctypes
import functools
import hashlib
import logging
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from torch import Tensor

from swin_det.ops.numba.simd import BFLOAT16_POINTER, FLOAT32_POINTER, Pointer, inline, intrinsic
from swin_det.ops.torch_private import get_openmp_launcher

logger = logging.getLogger(__name__)

# Several tasks for each thread even out the threads' speeds.
TASKS_PER_THREAD = 4

_INT64_POINTER = types.CPointer(types.int64)
_ARGUMENT_TYPES: dict[Hashable, Any] = {
    torch.float32: FLOAT32_POINTER,
    torch.bfloat16: BFLOAT16_POINTER,
    torch.int64: _INT64_POINTER,
    int: types.int64,
    bool: types.int64,
    float: types.float64,
}

_local = threading.local()


def launch_kernel(
    kernel: Callable[..., None], task_count: int, *arguments: Any, scratch_numel: int = 0
) -> None:
    """Call `kernel(task, scratch, *arguments)` for each task, in parallel and in any order.

    Args:
        arguments: tensors, which are passed as pointers; numbers; named tuples of integers.
        scratch_numel: the number of float32 values at `scratch`, which the thread owns.
    """
    argument_types: list[Any] = []
    values = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            if not (argument.is_cpu and argument.is_contiguous()):
                raise ValueError(f"{kernel.__name__} takes contiguous CPU tensors.")
            argument_types.append(argument.dtype)
            values.append(argument.data_ptr())
        else:
            argument_types.append(type(argument))
            values += argument if isinstance(argument, tuple) else [argument]
    entry, layout = _compile_kernel(kernel, tuple(argument_types))
    thread_count = max(1, min(task_count, torch.get_num_threads()))
    counters = (ctypes.c_int64 * 2)()  # The next task and the next thread.
    scratch = _get_scratch(thread_count * scratch_numel)
    block = layout.pack(
        ctypes.addressof(counters), task_count, scratch.data_ptr(), scratch_numel, *values
    )
    # Numba's own threads would compete with torch's, which spin between operators.
    if launch := get_openmp_launcher():
        launch(entry.address, block, torch.get_num_threads(), 0)
    else:
        run_tasks = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address)
        with ThreadPoolExecutor(thread_count) as threads:
            list(threads.map(run_tasks, [block] * thread_count))


def check_shapes(layer: str, tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> None:
    """Raise unless each tensor has its shape. A kernel does not check its indices."""
    for tensor, shape in zip(tensors, shapes, strict=False):
        if tensor.shape != shape:
            raise RuntimeError(
                f"The {layer} layer expected a tensor of shape {tuple(shape)}, got "
                f"{tuple(tensor.shape)}. If a parameter was replaced, give it its original shape."
            )


@inline
def get_share(count: int, index: int, share_count: int) -> range:
    """Return one of `share_count` consecutive, nearly equal parts of `range(count)`."""
    return range(count * index // share_count, count * (index + 1) // share_count)


def _get_scratch(numel: int) -> Tensor:
    """Return at least `numel` values. They are reused, so that they stay in their cores' caches."""
    if not hasattr(_local, "scratch") or _local.scratch.numel() < numel:
        _local.scratch = torch.empty(numel, dtype=torch.float32, device="cpu")
    return _local.scratch


@intrinsic
def _fetch_and_increment(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw("add", arguments[0], one, "monotonic")

    return types.int64(counter), generate


@functools.cache
def _compile_kernel(
    kernel: Callable[..., None], argument_types: tuple[Any, ...]
) -> tuple[Any, struct.Struct]:
    """Return the function that each thread runs, and the layout of its block of arguments."""

    def run_tasks(block: Pointer) -> None:
        counters, task_count, scratch, scratch_numel, arguments = block[0]
        task = _fetch_and_increment(counters)
        if task < task_count:
            scratch = scratch + _fetch_and_increment(counters + 1) * scratch_numel
        while task < task_count:
            kernel(task, scratch, *arguments)
            task = _fetch_and_increment(counters)

    # Numba names its cache's files after the function, and would notice changes to this file only.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(sources + repr(argument_types).encode()).hexdigest()
    run_tasks.__qualname__ = f"{kernel.__name__}_{digest[:16]}"
    fields = [
        _ARGUMENT_TYPES.get(key) or types.NamedUniTuple(types.int64, len(key._fields), key)
        for key in argument_types
    ]
    codes = [
        "d" if field == types.float64 else f"{getattr(field, 'count', 1)}q" for field in fields
    ]
    arguments, layout = types.Tuple(fields), struct.Struct("4q" + "".join(codes))
    block = types.Tuple([_INT64_POINTER, types.int64, FLOAT32_POINTER, types.int64, arguments])
    signature = types.void(types.CPointer(block))
    try:
        return numba.cfunc(signature, cache=True)(run_tasks), layout
    except Exception as error:  # No cache directory is writable, or a file in it is damaged.
        logger.warning(
            "Each process will compile %s again, as Numba's cache is unusable (%s). "
            "Set NUMBA_CACHE_DIR to a new, writable directory.",
            kernel.__name__,
            error,
        )
        return numba.cfunc(signature)(run_tasks), layout
