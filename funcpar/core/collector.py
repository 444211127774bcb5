"""Pauses Python's garbage collector while funcpar traces or plans.

Those stages make millions of small objects, nearly all of which are still needed or are freed by their
reference counts. The collector would go through all of them again and again, for a third of the time.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator


class _Pauses:
    """Counts the pauses of all threads, since they share the one collector."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._was_enabled = False

    def begin(self) -> None:
        with self._lock:
            if self._count == 0:
                self._was_enabled = gc.isenabled()
            gc.disable()
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count -= 1
            if self._count == 0 and self._was_enabled:
                gc.enable()


_PAUSES = _Pauses()


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Keeps the collector from running, in any thread, until the last such block has ended."""
    _PAUSES.begin()
    try:
        yield
    finally:
        _PAUSES.end()
