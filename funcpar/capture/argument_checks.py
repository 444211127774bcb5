"""Repeats the checks that PyTorch's kernels make of their operands, for ops that a graph spells otherwise.

In a graph `one_hot` is a comparison, and a random op is arithmetic on uniform numbers. Those take any value.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.checks import check_all
from funcpar._torch.transforms import batch_dims


def check_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Adds to the running trace the checks that a call of this torch function would make, if any."""
    if check := _CHECKS.get(func):
        check(*args, **kwargs)


def _one_hot(input: Any = None, num_classes: int = -1, **others: Any) -> None:
    # Under `vmap` PyTorch compares too, and checks nothing.
    if isinstance(input, Tensor) and num_classes >= 0 and not batch_dims(input):
        is_class = (input >= 0) & (input < num_classes)
        check_all(is_class, f"one_hot takes classes from 0 to {num_classes - 1}.")


def _bernoulli(input: Any = None, p: Any = None, **others: Any) -> None:
    # `bernoulli(input)` draws with the probabilities in `input`, and `bernoulli(input, p)` takes its shape.
    _check_probabilities(input if p is None else p)


def _bernoulli_in_place(input: Any = None, p: Any = None, **others: Any) -> None:
    _check_probabilities(p)


def _check_probabilities(p: Any) -> None:
    if isinstance(p, Tensor):
        check_all((p >= 0) & (p <= 1), "bernoulli takes probabilities from 0 to 1.")


def _normal(mean: Any = None, std: Any = None, *size: Any, **others: Any) -> None:
    if isinstance(std, Tensor) and not std.is_complex():
        check_all(std >= 0, "normal takes a std that is not negative, and not NaN.")


_CHECKS: dict[Any, Callable[..., None]] = {
    F.one_hot: _one_hot,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_in_place,
    torch.normal: _normal,
}
