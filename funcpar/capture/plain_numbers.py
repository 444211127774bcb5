"""Makes a symbolic size act as a plain number towards the user's code, which would otherwise branch on the
difference. PyTorch and funcpar still see it as it is."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from funcpar._torch import patches
from funcpar._torch.patches import Patch, patched
from funcpar._torch.sizes import SYMBOLIC_NUMBERS, template_of
from funcpar.capture.state import without_listening
from funcpar.capture.state.frameworks import is_framework_file, is_torch_or_funcpar_file
from funcpar.ops.value_check import size_placeholder

_is_quoting = ContextVar("is quoting sizes", default=False)
_OWN_FILES = (__file__, patches.__file__)


@contextlib.contextmanager
def sizes_as_plain_numbers() -> Iterator[None]:
    with (
        patched(Patch.CLASS_OF_SIZE, _class_of),
        patched(Patch.PRINT_SIZE, _as_text),
        patched(Patch.COMPARE_SIZE, _compared),
        patched(Patch.DIVMOD_OF_SIZE, lambda size, other: (size // other, size % other)),
    ):
        yield


@contextlib.contextmanager
def quoting_sizes() -> Iterator[None]:
    """Has a symbolic size print as a placeholder, for the message of a check that later calls make."""
    token = _is_quoting.set(True)
    try:
        yield
    finally:
        _is_quoting.reset(token)


def _is_asked_by_user() -> bool:
    """Returns whether the user's code has called the patched method, be it through Python's or NumPy's."""
    frame = inspect.currentframe()
    while frame:
        filename = frame.f_code.co_filename
        if not is_framework_file(filename):
            return True
        if is_torch_or_funcpar_file(filename) and filename not in _OWN_FILES:
            return False
        frame = frame.f_back
    return False


def _class_of(size: Any) -> type:
    return size.node.pytype if _is_asked_by_user() else type(size)


def _as_text(original: Callable[..., str], size: Any, *spec: str) -> str:
    """Fixes a size that the user's code turns into text, since that text may decide what the code does."""
    if _is_quoting.get():
        return size_placeholder(template_of(size))
    if not _is_asked_by_user():
        return original(size, *spec)
    return format(without_listening(size.node.pytype, size), *spec)


def _compared(original: Callable[[Any, Any], Any], size: Any, other: Any) -> Any:
    outcome = original(size, other)
    if type(outcome) in SYMBOLIC_NUMBERS and _is_asked_by_user():
        return without_listening(bool, outcome)
    return outcome
