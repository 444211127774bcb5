"""Tells the user why rank 0 waits, if it alone makes a call that takes all ranks."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

from funcpar.runtime.connections import Connections

_PATIENCE_SECONDS = 30.0


@contextlib.contextmanager
def warning_of_long_wait(connections: Connections, fix: str) -> Iterator[None]:
    """Has rank 0 warn, and name the `fix`, if the block's exchange takes long.

    `if rank == 0: ...` is often followed by `dist.barrier()`, where the others hear nothing. Rank 0 cannot
    tell them from ranks that are only slow, whose call must not be lost. So it goes on waiting until the
    process group's timeout.
    """
    if connections.rank != 0 or connections.size == 1:
        yield
        return
    message = f"Rank 0 has waited {_PATIENCE_SECONDS:.0f} seconds for the other ranks. {fix}"
    reminder = threading.Timer(_PATIENCE_SECONDS, warnings.warn, [message])
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()
