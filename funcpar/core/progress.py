"""Shows a line on the terminal that says what a long planning run is doing."""

import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 2.0
_stage: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("stage", default=None)


def report(stage: str) -> None:
    """Says what is being done now, for the line that an enclosing `showing_progress` shows."""
    if (current := _stage.get()) is not None:
        current[0] = stage


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator[None]:
    """Shows the last stage that was reported, once the block has run for a while.

    Only rank 0 shows it, and only on a terminal. A block within another shows nothing of its own.
    """
    stream = sys.stderr
    if _stage.get() is not None or os.environ.get("RANK", "0") != "0" or not (stream and stream.isatty()):
        yield
        return
    current = [""]  # a list, so that the thread below sees what `report` writes
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        while not done.is_set():
            print(
                f"\r\x1b[Kfuncpar: {title}: {current[0]} ({time.monotonic() - start:.0f} s)",
                end="",
                file=stream,
                flush=True,
            )
            done.wait(0.2)
        print("\r\x1b[K", end="", file=stream, flush=True)

    token = _stage.set(current)
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _stage.reset(token)
