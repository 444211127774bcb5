"""Reaches the parts of a DTensor without importing its module, which takes a second."""

import operator
import sys
from typing import Any

from torch import Tensor

local_of = operator.attrgetter("_local_tensor")
"""Does `to_local()` without its autograd function, which costs more than a small op."""
spec_of = operator.attrgetter("_spec")
"""Returns a DTensor's mesh, placements, shape and dtype as one value."""
FORM_HOOK = -1
"""The key of funcpar's own gradient hook among a tensor's, which PyTorch numbers from 0."""


def is_local_private(x: Any) -> bool:
    """Returns whether only the DTensor holds its local tensor, which `to_local()` may have handed out."""
    return sys.getrefcount(x._local_tensor) == 2


def replace_local(x: Any, local: Tensor) -> None:
    """Gives a DTensor another local tensor, and keeps its placements."""
    x._local_tensor = local
