"""Follows the `torch.autocast` blocks that are open, so that a GPU's step can be planned without a GPU.

With no GPU, `torch.autocast("cuda")` turns itself off when it is made, and keeps no record of what was
asked. Such a block may be open around a call or decorate a function long before capture starts, so importing
this module wraps the constructor to keep that record. Outside `redirecting`, every block behaves as before.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Redirect = Callable[[str, torch.dtype | None], contextlib.AbstractContextManager[Any]]
"""Takes a block's device type and its dtype, or None if it disables autocast, and gives a context."""


class _Block(NamedTuple):
    autocast: torch.autocast
    dtype: torch.dtype | None
    """What the user asked for; None for `enabled=False`."""
    redirected: contextlib.ExitStack


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.redirect: Redirect | None = None


_state = _ThreadState()
_turned_off: weakref.WeakSet[torch.autocast] = weakref.WeakSet()


def cuda_autocast_dtype() -> torch.dtype | None:
    """The dtype of CUDA's autocast, or None if it is off. It gives the same with a GPU and without."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return next((block.dtype for block in reversed(_state.blocks) if block.autocast.device == "cuda"), None)


@contextlib.contextmanager
def redirecting(redirect: Redirect) -> Iterator[None]:
    """Has each autocast block that this thread opens also enter the context that `redirect` gives for it."""
    _follow_blocks()
    before, _state.redirect = _state.redirect, redirect
    try:
        yield
    finally:
        _state.redirect = before


@functools.cache
def _follow_blocks() -> None:
    """Wraps entering and leaving a block. A program that only runs on GPUs never needs this."""
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    @functools.wraps(enter)
    def enter_and_note(self: torch.autocast) -> Any:
        result = enter(self)
        dtype = self.fast_dtype if self._enabled or self in _turned_off else None
        _state.blocks.append(block := _Block(self, dtype, contextlib.ExitStack()))
        if _state.redirect:
            block.redirected.enter_context(_state.redirect(self.device, dtype))
        return result

    @functools.wraps(leave)
    def forget_and_leave(self: torch.autocast, *error: Any) -> Any:
        if _state.blocks and _state.blocks[-1].autocast is self:
            _state.blocks.pop().redirected.close()
        return leave(self, *error)

    torch.autocast.__enter__ = enter_and_note  # type: ignore[method-assign]
    torch.autocast.__exit__ = forget_and_leave  # type: ignore[method-assign, assignment]


def _note_blocks_turned_off() -> None:
    construct = torch.autocast.__init__

    @functools.wraps(construct)
    def construct_and_note(
        self: torch.autocast,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *rest: Any,
        **more: Any,
    ) -> None:
        construct(self, device_type, dtype, enabled, *rest, **more)
        if device_type == "cuda" and enabled and not self._enabled:
            _turned_off.add(self)
            _follow_blocks()

    torch.autocast.__init__ = construct_and_note  # type: ignore[method-assign, assignment]


_note_blocks_turned_off()
