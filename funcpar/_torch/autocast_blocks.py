"""Follows the `torch.autocast` blocks that are open, so that a GPU's step can be planned without a GPU.

With no GPU, `torch.autocast("cuda")` turns itself off when it is made, and keeps no record of what was
asked. Such a block may be open around a call or decorate a function long before capture starts, so importing
this module wraps the constructor to keep that record. Outside `redirecting`, every block behaves as before.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from funcpar._torch.patches import Patch, patch_permanently

Redirect = Callable[[str, torch.dtype | None], contextlib.AbstractContextManager[Any]]
"""Takes a block's device type and its dtype, or None if it disables autocast, and returns a context."""


class _OpenBlock(NamedTuple):
    """A `torch.autocast` block that has been entered and not yet left."""

    autocast: torch.autocast
    dtype: torch.dtype | None
    """The dtype that the user asked for, or None for `enabled=False`."""
    redirected: contextlib.ExitStack


class _AutocastState(threading.local):
    """One thread's open autocast blocks, outermost first, and its argument to `redirecting`."""

    def __init__(self) -> None:
        self.blocks: list[_OpenBlock] = []
        self.redirect: Redirect | None = None


_state = _AutocastState()
_turned_off: weakref.WeakSet[torch.autocast] = weakref.WeakSet()
"""The blocks for CUDA that PyTorch has turned off for want of a GPU."""


def cuda_autocast_dtype() -> torch.dtype | None:
    """Returns the dtype of CUDA's autocast, or None if it is off. It is the same with a GPU and without."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    for block in reversed(_state.blocks):
        if block.autocast.device == "cuda":
            return block.dtype
    return None


@contextlib.contextmanager
def redirecting(redirect: Redirect) -> Iterator[None]:
    """Has each autocast block that this thread opens also enter the context that `redirect` gives for it."""
    _follow_blocks()
    outer_redirect = _state.redirect
    _state.redirect = redirect
    try:
        yield
    finally:
        _state.redirect = outer_redirect


def _follow_blocks() -> None:
    """Wraps entering and leaving a block. A program that only runs on GPUs never needs this."""
    patch_permanently(Patch.AUTOCAST_EXIT, _exit)
    patch_permanently(Patch.AUTOCAST_ENTER, _enter)


def _construct(
    original: Callable[..., None],
    autocast: torch.autocast,
    device_type: str,
    dtype: Any = None,
    enabled: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(autocast, device_type, dtype, enabled, *args, **kwargs)
    if device_type == "cuda" and enabled and not autocast._enabled:
        _turned_off.add(autocast)
        _follow_blocks()


def _enter(original: Callable[..., Any], autocast: torch.autocast) -> Any:
    result = original(autocast)
    dtype = autocast.fast_dtype if autocast._enabled or autocast in _turned_off else None
    block = _OpenBlock(autocast, dtype, contextlib.ExitStack())
    _state.blocks.append(block)
    if _state.redirect:
        block.redirected.enter_context(_state.redirect(autocast.device, dtype))
    return result


def _exit(original: Callable[..., Any], autocast: torch.autocast, *error: Any) -> Any:
    if _state.blocks and _state.blocks[-1].autocast is autocast:
        _state.blocks.pop().redirected.close()
    return original(autocast, *error)


patch_permanently(Patch.AUTOCAST_INIT, _construct)
