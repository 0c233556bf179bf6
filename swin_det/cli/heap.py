"""The allocator setting for commands that own their process."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def disable_heap_trimming() -> None:
    """Make glibc reuse freed memory, which spares every large CPU tensor its page faults.

    The setting is process-wide and lasting, so a library import must never make it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
