"""Replays a fused op's launches on a GPU, after two calls with the same shapes and constants."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.cuda import dispatch_mode_count
from funcpar.ops.backends import may_replay
from funcpar.ops.recording import record
from funcpar.ops.replay import ALIGNMENT, Replay

MOST_SHAPES = 4096
"""How many shapes of one op are remembered. A program with ever new ones then starts afresh."""


def with_replays(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an op's implementation, so that the second call of a kind is recorded and later ones replay it.

    All that `run` does must follow from its tensors' shapes, strides, dtypes and device, and from its other
    arguments.
    """
    seen: set[Hashable] = set()
    replays: dict[Hashable, Replay | None] = {}  # None for a call that was recorded but cannot be replayed

    @functools.wraps(run)
    def call(*args: Any) -> Any:
        on_gpu = isinstance(args[0], Tensor) and args[0].is_cuda
        if not on_gpu or not may_replay() or dispatch_mode_count():  # A mode must see the ops inside, too.
            return run(*args)
        key = replay_key(args)
        if replay := replays.get(key):
            return replay(*[x for x in args if isinstance(x, Tensor)])
        if key in replays or torch.cuda.is_current_stream_capturing():  # A CUDA graph forbids tuning.
            return run(*args)
        if key not in seen:  # Recording costs several calls, and this shape may never come again.
            if len(seen) >= MOST_SHAPES:
                seen.clear()
                replays.clear()
            seen.add(key)
            return run(*args)
        result, replays[key] = record(run, args, implementations={})
        return result

    return call


def replay_key(args: Sequence[Any]) -> Hashable:
    """Describes all that a call's launches depend on. Constants go by their text, where 0.0 is not -0.0."""
    described = [
        (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % ALIGNMENT)
        if isinstance(x, Tensor)
        else repr(x)
        for x in args
    ]
    return tuple(described)
