"""Lists the spellings of a call that several patterns look for, and those that none has to know."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ADD = [torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__]
ADD_IN_PLACE = [Tensor.add_, Tensor.__iadd__]
RELU = [F.relu, torch.relu, Tensor.relu]
"""Of these, `F.relu` may be given `inplace=True`."""
RELU_IN_PLACE = [torch.relu_, Tensor.relu_]

_NUMPY_NAMES_OF_INPUT = frozenset({"x", "x1", "a"})


def is_rare_spelling(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Says whether a call has `out=`, one of NumPy's names for `input`, or the old form `add(x, alpha, y)`.
    Such a call runs as written, and no pattern is shown it."""
    is_old_add = len(args) > 2 and (func in ADD or func in ADD_IN_PLACE)
    return is_old_add or "out" in kwargs or not _NUMPY_NAMES_OF_INPUT.isdisjoint(kwargs)


def is_sum_of_two_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Says whether an addition's arguments are two tensors, with no factor on the second."""
    return len(args) == 2 and all(isinstance(x, Tensor) for x in args) and kwargs in ({}, {"alpha": 1})
