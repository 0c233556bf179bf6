"""The size thresholds of the CPU implementations. They affect speed and memory, not results."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@dataclasses.dataclass(frozen=True)
class CpuPolicy:
    """When the CPU executor splits feature maps, recomputes activations and selects routines.

    Attributes:
        enabled: whether the executor runs at all. If not, each module runs its own `forward`.
        uses_kernels: whether ops may run as Numba kernels.
        chunk_numel: the target number of values in a chunk, to fit in the cache.
        min_chunk_tokens: with fewer, rereading the weights costs more than the cache saves.
        min_recompute_numel: smaller inputs of patch embedding and merging save every activation.
        min_convolution_rows: a linear layer with fewer rows never runs as a 1×1 convolution.
        min_convolution_rows_per_channel: nor does one with fewer rows per channel than this,
            because a convolution first reorders its weights.
        min_huge_page_bytes: matrices of at least this size are allocated in huge pages.
    """

    enabled: bool = True
    uses_kernels: bool = True
    chunk_numel: int = 300_000
    min_chunk_tokens: int = 2048
    min_recompute_numel: int = 2_000_000
    min_convolution_rows: int = 512
    min_convolution_rows_per_channel: int = 2
    min_huge_page_bytes: int = 4 << 20


_policy = CpuPolicy()


def get_policy() -> CpuPolicy:
    """Return the current policy."""
    return _policy


@contextmanager
def override_policy(**changes: Any) -> Iterator[None]:
    """Replace fields of the policy, process-wide, for the duration of the context."""
    global _policy
    previous, _policy = _policy, dataclasses.replace(_policy, **changes)
    try:
        yield
    finally:
        _policy = previous
