"""Calls `torch._check` and its kin, which have no public names."""

from typing import Any

import torch
from torch import Tensor


def check_all(condition: Tensor, message: str) -> None:
    """Raises unless all of a boolean tensor is true. In a trace, that happens when the program runs."""
    torch._check_tensor_all(condition, lambda: message)


def fail_check(error_type: type[Exception], message: Any) -> None:
    """Raises what a failed `torch._check_tensor_all_with` does."""
    torch._check_with(error_type, False, message)
