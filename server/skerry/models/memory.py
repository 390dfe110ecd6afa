"""Limits the freed memory that glibc's allocator retains."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def release_free_memory() -> None:
    """Collect garbage, and trim the heap."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Return free heap pages to the operating system. glibc would retain blocks of a weight's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_malloc_arenas() -> None:
    """Make all threads of this process allocate from one malloc arena. Call it before they start.

    glibc creates up to eight arenas per core, and each retains freed memory for its own threads. Calls run in
    many threads, so eventually every arena would retain the peak memory of the largest call.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
