"""Returning freed memory to the operating system."""

import ctypes
import platform


def release_free_memory() -> None:
    """Release the pages that glibc keeps after `free`, which only the same thread would reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
