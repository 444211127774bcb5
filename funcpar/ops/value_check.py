"""Defines `funcpar::check`, the op that stands in a graph for a library's check of a tensor's values.

The op takes whether the check has passed, the numbers that its message quotes, and the check's index. The
message and the error's type stay outside the graph, in a `ValueCheck`, so a plan does not depend on them.
"""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.core.symbols import Expression, SymbolValues
from funcpar.ops.autograd import define

_SIZE_PLACEHOLDER = re.compile(r"<size (.*?) of the call>")


class Quote(NamedTuple):
    """A place in a check's message for the value of a tensor with one element."""

    placeholder: str
    as_text: Callable[[Tensor], str]


class ValueCheck(NamedTuple):
    """Says what to raise if one check fails."""

    template: Exception
    """The error, with placeholders in its message."""
    quotes: tuple[Quote, ...]
    lines: str
    """The lines of code that made the check, as a traceback shows them."""
    sizes: SymbolValues = SymbolValues()
    """The values of the symbolic sizes in the call that makes the check, which its message may quote."""

    def error(self, quoted: Sequence[Tensor], remark: str = "") -> Exception:
        """Returns the error, given a value for each of the `quotes`."""
        error = copy_of(self.template)
        for quote, value in zip(self.quotes, quoted, strict=True):
            replace_in_message(error, quote.placeholder, quote.as_text(value))
        for expression in _SIZE_PLACEHOLDER.findall(repr(error.args)):
            replace_in_message(error, size_placeholder(expression), str(self.sizes[Expression(expression)]))
        error.add_note(f"A sharded function made this check.{remark}{self.lines}")
        return error


def size_placeholder(size: Any) -> str:
    """Returns the text that stands for the template of a size in a check's message."""
    return f"<size {size} of the call>" if isinstance(size, str) else str(size)


def copy_of(error: Exception) -> Exception:
    """Copies an error without its traceback. It skips the constructor, which need not take `args`."""
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy


def replace_in_message(error: Exception, old: str, new: str) -> None:
    error.args = tuple(each.replace(old, new) if isinstance(each, str) else each for each in error.args)


def _raise_if_failed(passed: Tensor, quoted: Sequence[Tensor], index: int) -> None:
    if not passed:
        raise RuntimeError(f"The function's check of values number {index} has failed.")


ON_CHECK = ContextVar[Callable[[Tensor, Sequence[Tensor], int], None]]("on check", default=_raise_if_failed)
"""What the op does. A sharded call sets it, and the default serves a captured program that is run alone."""

check_op = define(
    "check(Tensor passed, Tensor[] quoted, int index) -> ()",
    lambda passed, quoted, index: ON_CHECK.get()(passed, quoted, index),
    lambda passed, quoted, index: None,
)
