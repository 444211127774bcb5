"""Runs the random ops that have no counter-based form, from a generator state that the call's key sets.

A generator is seeded on the host. So these ops take the key from there, where it was drawn: reading the
program's own copy back would wait for the GPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from funcpar.random import fold_in_words

_key: ContextVar[tuple[int, int]] = ContextVar("key")


@contextlib.contextmanager
def drawing_from(key: tuple[int, int]) -> Iterator[None]:
    """Gives the two words of a call's key to the programs that run inside the block."""
    token = _key.set(key)
    try:
        yield
    finally:
        _key.reset(token)


def seeded(op: Callable[..., Any], number: int, device: torch.device) -> Callable[..., Any]:
    """Wraps `op` to draw the same on every rank. `number` tells it from the graph's other random ops."""

    def seeded_op(*args: Any, **kwargs: Any) -> Any:
        low, high = fold_in_words(_key.get(), number)
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        state = generator.get_state()
        generator.manual_seed(high << 32 | low)
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(state)

    return seeded_op
