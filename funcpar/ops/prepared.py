"""Prepares a fused op's launches once for each shape, by recording one call and replaying it after that.

`prepared` serves every call of an op, and finds the replay by the arguments. A `CallSite` serves one place
in a plan, where the arguments seldom change, and so also skips that search and PyTorch's dispatcher.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autograd import is_plain_call
from funcpar._torch.cuda import dispatch_mode_count, in_function_mode, is_profiling, look_alike_check
from funcpar._torch.ops import Op
from funcpar.ops.backends import may_replay
from funcpar.ops.recording import record
from funcpar.ops.replay import ALIGNMENT, Replay

_MOST_SHAPES = 4096
"""How many shapes of one op are remembered. A program with ever new ones then starts afresh."""

KERNELS: dict[Op, Callable[..., Any]] = {}
"""The Python function behind each op that `define` has made."""


def prepared(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, which replays a call on a GPU once it has met the same shapes and constants twice.

    All that `kernel` does must follow from its tensors' shapes, strides, dtypes and device, and from its
    other arguments.
    """
    met_once: set[Hashable] = set()
    replays: dict[Hashable, Replay | None] = {}

    @functools.wraps(kernel)
    def call(*args: Any) -> Any:
        on_gpu = isinstance(args[0], Tensor) and args[0].is_cuda
        if not on_gpu or not may_replay() or dispatch_mode_count():  # A mode must see the ops inside, too.
            return kernel(*args)
        signature = _signature(args)
        if replay := replays.get(signature):
            return replay(*[x for x in args if isinstance(x, Tensor)])
        if signature in replays or torch.cuda.is_current_stream_capturing():  # Capture forbids tuning.
            return kernel(*args)
        if signature not in met_once:  # Recording costs several calls, and this shape may never come again.
            if len(met_once) >= _MOST_SHAPES:
                met_once.clear()
                replays.clear()
            met_once.add(signature)
            return kernel(*args)
        result, replays[signature] = record(kernel, args, KERNELS)
        return result

    return call


class CallSite:
    """One call of a fused op in a rank's program, whose arguments other than tensors never change.

    `function` calls the op through the dispatcher. It serves whenever something watches the ops that run.
    """

    def __init__(self, op: Op, function: Callable[..., Any], operand_positions: Sequence[int]) -> None:
        self.op, self._function = op, function
        first, *others = operand_positions
        self._operands_of = operator.itemgetter(*operand_positions if others else [slice(first, first + 1)])
        self._replays: dict[Hashable, Replay | None] = {}
        self._last: tuple[Callable[..., bool], Replay] | None = None

    def call(self, *args: Any) -> Any:
        if not may_replay() or is_profiling() or in_function_mode():
            return self._function(*args)
        operands = self._operands_of(args)
        if self._last:
            looks_alike, replay = self._last
            if looks_alike(*operands) and (result := replay(*operands)) is not None:
                return result
        return self._prepare(args, operands)

    def _prepare(self, args: Sequence[Any], operands: Sequence[Tensor]) -> Any:
        if not is_plain_call(operands) or torch.cuda.is_current_stream_capturing():
            return self._function(*args)
        signature = _signature(operands)
        if signature not in self._replays:
            result, self._replays[signature] = record(self._function, args, KERNELS)
        elif replay := self._replays[signature]:
            result = replay(*operands)
        else:
            result = self._function(*args)
        if replay := self._replays[signature]:
            self._last = look_alike_check(operands), replay
        return result


def _signature(args: Sequence[Any]) -> Hashable:
    """All that a call's launches depend on. Constants go by their text, in which 0.0 is not -0.0."""
    described = [
        (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % ALIGNMENT)
        if isinstance(x, Tensor)
        else repr(x)
        for x in args
    ]
    return tuple(described)
