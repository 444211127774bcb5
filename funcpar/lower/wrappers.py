"""Wraps the functions that a rank's program calls, where a plain call would be unsafe or slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.memory import share_memory
from funcpar.core.layout import dense_in_order
from funcpar.core.nested import tensors_in
from funcpar.core.transfer import to_device

Function = Callable[..., Any]


def named(function: Function, name: str) -> Function:
    """Returns a plain function that calls `function`, and that has this name in the program's code."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = call.__qualname__ = name
    return call


def call_entry(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that the program has read from its table of sizes."""
    return function(*args, **kwargs)


def with_fresh_results(function: Function) -> Function:
    """Wraps a function so that no result shares memory with an operand or with another result.

    The program may overwrite results, and only ATen's ops are trusted to say when they return a view.
    """

    def made_fresh(result: Any, earlier: list[Tensor]) -> Any:
        if isinstance(result, tuple | list):
            return tuple(made_fresh(item, earlier) for item in result)
        if isinstance(result, Tensor):
            if any(share_memory(result, other) for other in earlier):
                result = result.clone()
            earlier.append(result)
        return result

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = tensors_in((args, tuple(kwargs.values())))
        return made_fresh(function(*args, **kwargs), operands)

    call.__name__ = call.__qualname__ = function.__name__.replace(".", "_").strip("<>") + "_"
    return call


def with_strides(piece: Tensor, order: list[int], dense_strides: tuple[int, ...]) -> Tensor:
    """Does `dense_in_order`, quickly for a piece that has the strides which that would give it."""
    return piece if piece.stride() == dense_strides else dense_in_order(piece, order)


def upload(tensor: Tensor, *, device: torch.device, **options: Any) -> Tensor:
    """Does `aten._to_copy` from the host to a GPU, without waiting for the GPU."""
    return to_device(torch.ops.aten._to_copy.default(tensor, **options), device)
