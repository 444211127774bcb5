"""Holds signals such as Ctrl-C back during a call that needs all ranks.

Python runs a signal's handler between any two bytecodes. One that raised, or saved a checkpoint, between a
message and its answer would leave the ranks out of step for good.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from funcpar.errors import RankInterrupt

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
"""The user's handlers, by signal, while `_receive` is installed in their place."""
_pending: dict[int, FrameType | None] = {}
"""The signals that are being held back, each with the frame in which it arrived."""
_is_holding = False


def _receive(number: int, frame: FrameType | None) -> None:
    handled = sys.exception()
    if number == signal.SIGINT and isinstance(handled, RankInterrupt) and not handled.has_arrived_here:
        # This Ctrl-C reached another rank first, and this rank is handling it already, perhaps with a save.
        handled.has_arrived_here = True
        return
    _pending[number] = frame
    if not _is_holding:
        _deliver()


def _deliver() -> None:
    """Calls the user's handler for each signal that was held back."""
    while _pending:
        number, frame = _pending.popitem()
        _handlers[number](number, frame)


def _gets_signals() -> bool:
    """Returns whether this is the main thread, the only one in which Python runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def holding_signals() -> Iterator[None]:
    """Holds back the signals that arrive in the block, and handles them at its end."""
    global _is_holding
    if _is_holding or not _gets_signals():
        yield
        return
    replaced = []
    try:
        _is_holding = True
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not _receive:
                _handlers[number] = handler
                replaced.append(number)
                signal.signal(number, _receive)
        yield
    finally:
        _is_holding = False
        for number in replaced:
            if signal.getsignal(number) is _receive:
                signal.signal(number, _handlers[number])
        _deliver()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets signals through again, for long work that involves no other rank, such as planning."""
    global _is_holding
    if not (_is_holding and _gets_signals()):
        yield
        return
    try:
        _is_holding = False
        _deliver()
        yield
    finally:
        _is_holding = True


def take_interrupt() -> KeyboardInterrupt | None:
    """Returns the exception for a Ctrl-C that is being held back, if any. The caller must raise it."""
    if signal.SIGINT in _pending and _handlers[signal.SIGINT] is signal.default_int_handler:
        del _pending[signal.SIGINT]
        return KeyboardInterrupt()
    return None


def is_handling_interrupt() -> bool:
    """Returns whether the caller runs in an `except` or `finally` block that a Ctrl-C led to."""
    return isinstance(sys.exception(), KeyboardInterrupt)
