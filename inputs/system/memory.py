"""Settings for glibc's allocator. By default it returns each large block, which the next use must fault in again."""

import ctypes
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@cache
def reuse_freed_memory() -> None:
    """Keep all of it in the process, as suits training, whose steps need the same again and again."""
    reuse_small_blocks()  # so that a later call of that undoes nothing
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


@cache
def reuse_small_blocks() -> None:
    """Keep those of a chunk's size, up to a bound."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
