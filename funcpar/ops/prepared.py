"""Prepares the launches of each fused op in a rank's program, by recording its first call on a GPU.

The arguments at one place in a program seldom change. So a later call only checks that they look like the
last ones, and replays the launches without going through PyTorch's dispatcher.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autograd import is_plain_call
from funcpar._torch.cuda import in_function_mode, is_profiling, look_alike_check
from funcpar._torch.ops import Op
from funcpar.ops.backends import may_replay
from funcpar.ops.recording import record
from funcpar.ops.replay import Replay
from funcpar.ops.replay_cache import replay_key
from funcpar.ops.table import FUSED_OPS

KERNELS: dict[Op, Callable[..., Any]] = {each.op: each.run for fused in FUSED_OPS for each in fused.passes}
"""Every op that has a Triton kernel, with the Python function that implements it."""


class CallSite:
    """One call of a fused op in a rank's program, whose arguments other than tensors never change.

    `function` calls the op through the dispatcher. It serves whenever something watches the ops that run.
    """

    def __init__(self, op: Op, function: Callable[..., Any], operand_positions: Sequence[int]) -> None:
        self.op, self._function = op, function
        self._operands_of: Callable[[Sequence[Any]], Any]
        if len(operand_positions) == 1:  # With one index, `itemgetter` would not give a tuple.
            (position,) = operand_positions
            self._operands_of = operator.itemgetter(slice(position, position + 1))
        else:
            self._operands_of = operator.itemgetter(*operand_positions)
        self._replays: dict[Hashable, Replay | None] = {}  # None for a call that cannot be replayed
        self._last: tuple[Callable[..., bool], Replay] | None = None
        """A quick test of whether operands look like those of the last replay, and that replay."""

    def call(self, *args: Any) -> Any:
        if not may_replay() or is_profiling() or in_function_mode():
            return self._function(*args)
        operands = self._operands_of(args)
        if self._last:
            looks_alike, replay = self._last
            if looks_alike(*operands) and (result := replay(*operands)) is not None:
                return result
        return self._look_up_or_record(args, operands)

    def _look_up_or_record(self, args: Sequence[Any], operands: Sequence[Tensor]) -> Any:
        if not is_plain_call(operands) or torch.cuda.is_current_stream_capturing():
            return self._function(*args)
        key = replay_key(operands)
        if key not in self._replays:
            result, self._replays[key] = record(self._function, args, KERNELS)
        elif replay := self._replays[key]:
            result = replay(*operands)
        else:
            result = self._function(*args)
        if replay := self._replays[key]:
            self._last = look_alike_check(operands), replay
        return result
