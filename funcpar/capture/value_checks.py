"""Turns checks of tensors' values into ops of the graph, which raise when the program runs.

A check is a call such as `torch._check_tensor_all`, or a branch that can only raise. The trace makes it fail
once, on the side, to learn its error, and then goes on as if it had passed.
"""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from funcpar._torch.checks import fail_check
from funcpar._torch.ops import Op
from funcpar._torch.patches import Patch
from funcpar._torch.tracing import FunctionalTensor, from_functional, really, unobserved, untransformed
from funcpar.capture.constants import Constants
from funcpar.capture.explain import current_lines, error_at_current_lines
from funcpar.capture.facts import TraceFacts
from funcpar.capture.plain_numbers import quoting_sizes
from funcpar.capture.raising_branch import RaisingBranch, may_catch, raising_branch
from funcpar.capture.state.frameworks import is_framework_file
from funcpar.capture.tape import Record, Recorder
from funcpar.errors import CaptureError
from funcpar.ops.value_check import Quote, ValueCheck, check_op, copy_of, replace_in_message

_NO_MESSAGE = "A check of a tensor's values has failed. Its own message cannot be made without the data."
_FORMATS = (
    "The function prints or formats a tensor, which has no values during capture. Return or store it, and "
    "print it outside."
)


class _Formatted(NamedTuple):
    """A tensor that a placeholder stands for in some text."""

    quote: Quote
    value: Tensor
    """Its value on the tape."""


class _QuotedNumber:
    """What `item()` gives while a check's message is made. It can be turned into text, and nothing else."""

    def __init__(self, tensor: Tensor, placeholder: Callable[[Tensor, Callable[[Tensor], str]], str]) -> None:
        self._tensor = tensor
        self._placeholder = placeholder

    def __format__(self, spec: str) -> str:
        return self._placeholder(self._tensor, lambda value: format(value.item(), spec))

    def __repr__(self) -> str:
        return format(self)

    def __bool__(self) -> bool:
        raise CaptureError("The message depends on a tensor's value.")


class ValueChecks:
    """Collects the checks of one trace."""

    def __init__(self, recorder: Recorder, constants: Constants, facts: TraceFacts) -> None:
        self._recorder = recorder
        self._constants = constants
        self._facts = facts
        self._formatted: list[_Formatted] = []
        self._is_testing_matrices = False
        self._is_making_message = False
        self.found: list[ValueCheck] = []
        """The checks so far. An op on the tape names its check by the index here."""

    def replacements(self) -> dict[Patch, Callable[..., Any]]:
        """Returns what the tracing thread runs in place of PyTorch's functions that check values."""

        def check_all(original: Any, error_type: type[Exception], cond: Any, message: Any = None) -> None:
            if isinstance(cond, Tensor) and cond.dtype == torch.bool:
                self._add(cond, error_type, lambda: fail_check(error_type, message))
            else:
                original(error_type, cond, message)

        def check_one(original: Any, error_type: type[Exception], cond: Any, message: Any = None) -> None:
            self._check(cond, error_type, lambda truth: original(error_type, truth, message))

        def assert_one(original: Any, condition: Any, message: Any) -> None:
            self._check(condition, AssertionError, lambda truth: original(truth, message))

        return {
            Patch.CHECK_TENSOR: check_all,
            Patch.CHECK_CONDITION: check_one,
            Patch.ASSERT: assert_one,
            Patch.MATRIX_CONSTRAINT: self._test_matrices,
            Patch.PRINT_TRACED_TENSOR: lambda original, tensor, **options: self._placeholder(tensor, repr),
        }

    def renumbered(self, tape: list[Record]) -> list[Record]:
        """Numbers the checks in the order that they have on this tape, both there and in `found`."""
        new_tape = []
        found: list[ValueCheck] = []
        for record in tape:
            if record.op is check_op:
                passed, quoted, index = record.args
                record = record._replace(args=(passed, quoted, len(found)))
                found.append(self.found[index])
            new_tape.append(record)
        self.found = found
        return new_tape

    def _check(self, condition: Any, error_type: type[Exception], check: Callable[[Any], None]) -> None:
        """Does what `check(condition)` does, for a condition that may be a tensor with one element."""
        if isinstance(condition, Tensor) and condition.numel() == 1:
            self._add(condition.bool(), error_type, lambda: check(False))
            return
        if self._facts.unused_placeholders and not self._is_making_message:  # They may be for this message.
            self._claim_placeholders(self._error_of(lambda: check(False), error_type))
        check(bool(condition) if isinstance(condition, Tensor) else condition)

    def add_assertion(self, op: Op, condition: Tensor, *message: str) -> None:
        """Records `torch._assert_async`, whose own kernel would break the CUDA context if it failed."""

        def fail() -> None:
            with really():
                op(torch.tensor(False, device="cpu"), *message)

        with unobserved():
            self._add(condition.bool(), RuntimeError, fail)

    def answer(self, func: Any, args: Any, mode: TorchFunctionMode) -> Any:
        """Answers a call that needs a tensor's value, if that may be for a check. Otherwise it gives None.

        `mode` has got the call. It is entered again while a message is made, to see the calls for that.
        """
        if func is Tensor.__repr__:
            return self._placeholder(args[0], repr)
        if func is Tensor.__format__:
            return self._placeholder(args[0], lambda value: format(value, args[1]))
        if func not in (Tensor.item, Tensor.__bool__) or args[0].numel() != 1:
            return None
        tensor = args[0]
        if self._is_making_message:
            return _QuotedNumber(tensor, self._placeholder) if func is Tensor.item else None
        if self._is_testing_matrices:
            return True
        branch = _running_check(is_item=func is Tensor.item)
        if branch is None:
            return None
        passed = tensor.logical_not() if branch.is_taken_if else tensor.bool()
        with mode:
            self._add(passed, branch.error_type, branch.run)
        return not branch.is_taken_if

    def _test_matrices(self, original: Any, constraint: Any, value: Tensor) -> Tensor:
        """Tests a constraint that returns early unless all matrices are square and symmetric. It is told that
        they are, and `where` takes the place of that branch."""
        if value.shape[-2] != value.shape[-1]:
            return value.new_zeros(value.shape[:-2], dtype=torch.bool)
        was_testing, self._is_testing_matrices = self._is_testing_matrices, True
        try:
            is_valid = original(constraint, value)
        finally:
            self._is_testing_matrices = was_testing
        if constraint is constraints.symmetric:
            return is_valid
        is_symmetric = constraints.symmetric.check(value)
        return torch.where(is_symmetric.all(), is_valid, is_symmetric)

    def _add(self, condition: Tensor, error_type: type[Exception], fail: Callable[[], None]) -> None:
        """Records a check that all of a boolean tensor is true, given a function that raises its error."""
        passed = untransformed(condition.all())
        passed = self._value_on_tape(passed.all() if passed.ndim else passed)  # It has dimensions under vmap.
        with unobserved():
            constant = self._constants.value(passed)
        error = self._error_of(fail, error_type)
        quoted = self._claim_placeholders(error)
        with really():
            if constant is not None and constant:
                return
        arguments = passed, [each.value for each in quoted], len(self.found)
        self._recorder.append(check_op, arguments, {}, None)
        self.found.append(ValueCheck(error, tuple(each.quote for each in quoted), current_lines()))

    def _error_of(self, fail: Callable[[], None], error_type: type[Exception]) -> Exception:
        """Returns the error that `fail` raises. If making that needs data, it gets a general message."""
        facts = self._facts
        before = facts.first_refusal, dict(facts.unused_placeholders), self._is_making_message
        self._is_making_message = True
        error = error_type.__new__(error_type)
        error.args = (_NO_MESSAGE,)
        try:
            with quoting_sizes():
                fail()
        except Exception as raised:
            if type(raised) is error_type:
                error = copy_of(raised)
                replace_in_message(error, FunctionalTensor.__name__, "Tensor")
        finally:
            facts.first_refusal, facts.unused_placeholders, self._is_making_message = before
        return error

    def _placeholder(self, tensor: Tensor, as_text: Callable[[Tensor], str]) -> str:
        """Returns the text for a formatted tensor. The trace is refused in the end, unless the text has gone
        into a check's message."""
        text = f"<traced tensor {len(self._formatted)}>"
        self._formatted.append(_Formatted(Quote(text, as_text), self._value_on_tape(tensor.detach().clone())))
        self._facts.unused_placeholders[text] = error_at_current_lines(_FORMATS)
        return text

    def _claim_placeholders(self, error: Exception) -> list[_Formatted]:
        """Allows the placeholders in an error's message, and returns those for single numbers. A larger
        tensor's is replaced by its shape, so that it need not be gathered."""
        message = " ".join(each for each in error.args if isinstance(each, str))
        numbers = []
        for formatted in self._formatted:
            placeholder = formatted.quote.placeholder
            if placeholder not in message:
                continue
            self._facts.unused_placeholders.pop(placeholder, None)
            with unobserved():
                shape = formatted.value.shape
            if shape.numel() == 1:
                numbers.append(formatted)
            else:
                with quoting_sizes():
                    replace_in_message(error, placeholder, f"<a tensor of shape {list(shape)}>")
        return numbers

    def _value_on_tape(self, fresh: Tensor) -> Tensor:
        with unobserved():
            return from_functional(untransformed(fresh))


def _running_check(is_item: bool) -> RaisingBranch | None:
    """Returns the raising side of the test that is asking for a tensor's truth, if nothing can catch that."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != "Tracer.call":
        if not frame.f_globals.get("__name__", "").startswith("funcpar."):
            frames.append(frame)
        frame = frame.f_back
    if any(may_catch(each) for each in frames if not is_framework_file(each.f_code.co_filename)):
        return None
    asking = [each for each in frames if each.f_code.co_name != "__torch_function__"]
    if asking and asking[0].f_code.co_name == "__bool__" and is_framework_file(asking[0].f_code.co_filename):
        return raising_branch(asking[1], is_calling=False)  # A traced tensor's `__bool__` calls `item`.
    return raising_branch(asking[0], is_calling=is_item) if asking else None
