"""The parts of a DTensor that can be reached without importing its module, which takes a second."""

import operator
import sys
from typing import Any

from torch import Tensor

local_of = operator.attrgetter("_local_tensor")
"""`to_local()` without its autograd function, which costs more than a small op."""
spec_of = operator.attrgetter("_spec")
"""The mesh, placements, shape and dtype as one value."""
FORM_HOOK = -1
"""The key of funcpar's own gradient hook among a tensor's, which PyTorch numbers from 0."""


def is_local_private(x: Any) -> bool:
    """Whether nobody else holds the local tensor, as `to_local()` under `no_grad` would let them."""
    return sys.getrefcount(x._local_tensor) == 2


def replace_local(x: Any, local: Tensor) -> None:
    x._local_tensor = local
