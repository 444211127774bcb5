"""Prepares the launches of each fused op in a rank's program, by recording its first call on a GPU.

The operands at one place in a program seldom change. So a later call only checks that they look like the
last ones, and replays the launches without going through PyTorch's dispatcher.
"""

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
from funcpar.ops.replay_cache import MOST_SHAPES, replay_key
from funcpar.ops.table import FUSED_OPS

KERNELS: dict[Op, Callable[..., Any]] = {each.op: each.run for fused in FUSED_OPS for each in fused.passes}
"""Every op that has a Triton kernel, with the Python function that implements it."""


class PreparedCall:
    """A call of a fused op in a rank's program, whose arguments other than tensors never change.

    `function` takes those tensors, and calls the op through the dispatcher. It serves whenever something
    watches the ops that run.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._replays: dict[Hashable, Replay | None] = {}  # None for a call that cannot be replayed
        self._last: tuple[Callable[..., bool], Replay] | None = None
        """A quick test of whether operands look like those of the last replay, and that replay."""

    def call(self, *operands: Tensor) -> Any:
        if not may_replay() or is_profiling() or in_function_mode():
            return self._function(*operands)
        if self._last:
            looks_alike, replay = self._last
            if looks_alike(*operands) and (result := replay(*operands)) is not None:
                return result
        return self._look_up_or_record(operands)

    def _look_up_or_record(self, operands: Sequence[Tensor]) -> Any:
        if not is_plain_call(operands) or torch.cuda.is_current_stream_capturing():
            return self._function(*operands)
        key = replay_key(operands)
        if key not in self._replays:
            if len(self._replays) >= MOST_SHAPES:
                self._replays.clear()
            result, self._replays[key] = record(self._function, operands, KERNELS)
        elif replay := self._replays[key]:
            result = replay(*operands)
        else:
            result = self._function(*operands)
        if replay := self._replays[key]:
            self._last = look_alike_check(operands), replay
        return result
