"""What runs in each contender's process: the timed step, and the checks beside it."""

import ctypes
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import peers
from .cases import Case
from .harness import timed

_kept_bytes = 0


class Entry(NamedTuple):
    """One row of the table: a library's model and the way it is run."""

    library: str
    options: dict[str, Any]
    runner: str = "eager"  # Or "compile", or "onnx".


def make_step(entry: Entry, case: Case, device: str) -> Callable[[], list[Tensor]]:
    """One pass, forward or forward and backward, over the case's next inputs."""
    model = peers.build(entry.library, case.arch, case.window, case.size, **entry.options)
    model.to(device).train(case.train)
    if case.train:
        # Every optimizer imports it, and so do the peers. Its 150 MB are no part of a step.
        importlib.import_module("torch._dynamo")
    shapes = case.shapes()
    numel = 2 * max(map(math.prod, next(case.shapes())))
    pixels = torch.randn(numel, generator=torch.Generator(device).manual_seed(0), device=device)

    def get_images(shape: tuple[int, ...]) -> Tensor:
        return pixels[: math.prod(shape)].view(shape)

    call: Callable[[Tensor], Any] = model
    if entry.runner == "compile":
        torch.compiler.reset()
        call = torch.compile(model, dynamic=case.size is None)
    elif entry.runner == "onnx":
        call = peers.wrap_in_onnx_runtime(model, get_images(next(case.shapes())[0]))

    def step() -> list[Tensor]:
        global _kept_bytes
        for shape in next(shapes):
            before = _get_allocated_bytes(device)
            with torch.inference_mode(not case.train), _autocast(case.precision, device):
                maps = call(get_images(shape))
            if case.train:
                _kept_bytes = _get_allocated_bytes(device) - before - sum(x.nbytes for x in maps)
                torch.autograd.backward(maps, [x.detach() for x in maps])
                model.zero_grad()
        return [x[:1].detach() for x in maps]

    return step


def get_kept_bytes() -> int:
    """Return what the last forward pass left allocated for its backward pass, outputs aside."""
    return _kept_bytes


def normalize_features(maps: list[Tensor]) -> list[Tensor]:
    """Apply the output norms, which some peers omit. Ours have their initial parameters."""
    return [F.layer_norm(x.movedim(1, -1).float(), x.shape[1:2]).cpu() for x in maps]


@torch.inference_mode()
def compute_sample(
    entry: Entry, case: Case, device: str, precision: str | None = None
) -> list[Tensor]:
    """Return features at the smallest size where libraries agree: two whole windows each way.

    They differ by design on maps that need padding or are no larger than a window.
    """
    side = 64 * case.window
    with torch.inference_mode(False):
        model = peers.build(entry.library, case.arch, case.window, (side, side), **entry.options)
    images = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    with _autocast(precision, device):
        return normalize_features(model.to(device).eval()(images.to(device)))


def measure_matmul_rate(case: Case, device: str) -> float:
    """Return the best FLOP/s of a matrix multiplication, direct or as a 1×1 convolution."""
    rows, inner, columns = (2048, 384, 1536) if device == "cpu" else (8192, 8192, 8192)
    dtype = getattr(torch, case.precision or "float32")
    x, weight = (torch.randn(n, inner, device=device, dtype=dtype) for n in (rows, columns))
    pixels = x.view(1, rows, 1, inner).permute(0, 3, 1, 2)
    matmuls: list[Callable[[], Tensor]] = [lambda: F.linear(x, weight)]
    if device == "cpu":
        matmuls.append(lambda: F.conv2d(pixels, weight[:, :, None, None]))
    return 2 * rows * inner * columns / min(timed(f) for f in matmuls for _ in range(20))


def _autocast(precision: str | None, device: str) -> torch.autocast:
    dtype = getattr(torch, precision or "bfloat16")
    return torch.autocast(torch.device(device).type, dtype, enabled=precision is not None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def _get_allocated_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.memory_allocated()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    fields = mallinfo2().fields
    return fields[4] + fields[7]  # glibc's hblkhd and uordblks: mapped, and in use on the heap.
