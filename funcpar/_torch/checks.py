"""Raises the errors of `torch._check` and its kin, which have no public names."""

from typing import Any

import torch


def fail_check(error_type: type[Exception], message: Any) -> None:
    """Raises what a failed `torch._check_tensor_all_with` does."""
    torch._check_with(error_type, False, message)
