"""Checks that a function makes the same torch calls with symbolic sizes as with plain ones.

A symbolic size cannot pass for an `int` everywhere: `type(size)` tells the two apart, and so does code in C,
with a `TypeError` that the function may catch. Such a function would take another branch than in eager.
"""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from funcpar._torch.sizes import traced_value
from funcpar.capture.explain import current_lines
from funcpar.capture.state import without_listening
from funcpar.core.nested import leaves, tensors_in

_PLAIN_VALUES = (str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Call(NamedTuple):
    """One call, with each tensor given by its number."""

    function: Any
    settings: list[Any]
    """All arguments but the tensors, with the value that each size has in the traced call."""
    operands: list[int]
    results: list[int]


class CallLog(TorchFunctionMode):
    """Notes each torch call that gives or changes a tensor.

    Args:
        expected: The log of another run of the same call, against which this one is checked.
    """

    def __init__(self, expected: "CallLog | None" = None) -> None:
        super().__init__()
        self._expected = expected
        self._calls: list[_Call] = []
        self._numbers = WeakIdKeyDictionary()
        self._tensor_count = 0
        self._counterparts: dict[int, set[int]] = {}
        """For each tensor, the tensors of the other run that have its value. There may be several, since a
        call such as `contiguous()` can return its operand in only one of the runs."""
        self.difference: str | None = None
        """The lines of code at which this run first did otherwise than the expected one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is Tensor.__setitem__ or tensors_in(result):
            function = getattr(func, "__code__", func)  # Each run makes its closures anew.
            without_listening(self.note, function, (args, list(kwargs.items())), result)
        return result

    def note(self, function: Any, arguments: Any, result: Any = None) -> None:
        """Adds a call, whose arguments and result are nested lists and tuples."""
        operands = list(map(self._number_of, tensors_in(arguments)))
        results = list(map(self._number_of, tensors_in(result)))
        call = _Call(function, list(map(_setting, leaves(arguments))), operands, results)
        if self._expected and self.difference is None and not self._is_like_next_of(self._expected, call):
            self.difference = current_lines()
        self._calls.append(call)

    def _number_of(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            self._numbers[tensor] = self._tensor_count
            self._tensor_count += 1
        return self._numbers[tensor]

    def _is_like_next_of(self, other: "CallLog", call: _Call) -> bool:
        if len(self._calls) >= len(other._calls):
            return False
        expected = other._calls[len(self._calls)]
        if (call.function, call.settings) != (expected.function, expected.settings):
            return False
        for ours, theirs in zip(call.operands, expected.operands):
            if theirs not in self._counterparts.setdefault(ours, {theirs}):
                return False
        for ours, theirs in zip(call.results, expected.results):
            self._counterparts.setdefault(ours, set()).add(theirs)
        return True


def _setting(argument: Any) -> Any:
    """Returns what two runs must agree on in one argument."""
    if isinstance(argument, Tensor):
        return Tensor
    if type(argument) is slice:
        return list(map(_setting, (argument.start, argument.stop, argument.step)))
    value = traced_value(argument)
    if isinstance(value, numbers.Complex):
        return repr(complex(value))  # NaN is not equal to itself.
    return value if isinstance(value, _PLAIN_VALUES) else type(value).__name__
