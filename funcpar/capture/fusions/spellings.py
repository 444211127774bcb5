"""The torch functions that spell an addition or a ReLU, which several patterns look for."""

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


def is_sum_of_two_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Says whether an addition's arguments are two tensors, with no factor on the second."""
    return len(args) == 2 and all(isinstance(x, Tensor) for x in args) and kwargs in ({}, {"alpha": 1})
