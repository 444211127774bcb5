"""Makes glibc reuse a step's large CPU buffers, as CUDA's allocator reuses those on a GPU.

By default each goes back to the operating system when it is freed, and the next one is faulted in page by
page, which takes ten times as long as writing it.
"""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_DEFAULT_MMAP_MAX = 65536
_LARGEST_THRESHOLD = 32 << 20
"""Left alone, glibc learns to take buffers of up to this size from the heap, and keeps twice that free."""
_NEVER_TRIM = -1

_kept_bytes = 0
"""The largest peak that the heap has been told to keep room for."""


@functools.cache
def _mallopt() -> Callable[[int, int], int] | None:
    """Returns glibc's `mallopt`, or None if there is no glibc or the user has tuned it."""
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    if any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ):
        return None
    library, _ = platform.libc_ver()
    return ctypes.CDLL(None).mallopt if library == "glibc" else None


@contextlib.contextmanager
def reusing_buffers(peak: int) -> Iterator[None]:
    """Takes all of the block's buffers from the heap, which from now on keeps room for `peak` bytes."""
    global _kept_bytes
    if peak < _LARGEST_THRESHOLD or (mallopt := _mallopt()) is None:
        yield
        return
    if peak > _kept_bytes:
        _kept_bytes = peak
        mallopt(_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
        mallopt(_TRIM_THRESHOLD, 2 * peak if 2 * peak < 1 << 31 else _NEVER_TRIM)  # it takes a C int
    mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
