"""Turns the ways in which tracing fails into errors that point at the user's line."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import torch

from funcpar._torch.tracing import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from funcpar.capture.state.frameworks import is_framework_file
from funcpar.errors import CaptureError, Error

_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)
_SIGNS_OF_NO_DATA = ("data is not allocated yet", "Cannot access data pointer")
REFUSALS = (
    CaptureError,
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
"""The errors that a function may be given during capture, but never in eager PyTorch."""


def _passed_through(error: BaseException, folder: str) -> bool:
    return any(frame.filename.startswith(folder) for frame in traceback.extract_tb(error.__traceback__))


def _users_line(error: BaseException) -> str:
    """Quotes the innermost line of the user's code in the error's traceback, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not is_framework_file(frame.filename):
            return f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'
    return ""


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Turns the block's tracing errors into a `CaptureError` that says what to change, and in which line."""
    try:
        yield
    except DataDependentOutputException as error:
        if _passed_through(error, _OPTIMIZERS):
            raise CaptureError(
                "This optimizer of torch.optim reads a number from a tensor, such as its step count, but the "
                "function is captured without data. Use funcpar.optim inside the function, or shard the "
                f"model with shard_module and call optimizer.step() outside.{_users_line(error)}"
            ) from error
        if _passed_through(error, _DISTRIBUTIONS):
            raise CaptureError(
                "torch.distributions checks its arguments' values, but the function is captured without "
                f"data. Pass validate_args=False.{_users_line(error)}"
            ) from error
        raise CaptureError(
            "The function's control flow depends on a tensor's value (a branch, `.item()`, `bool()` or "
            "`.tolist()`, also within PyTorch, as in one_hot without num_classes or under detect_anomaly), "
            "but it is captured without data. Use `torch.where` in place of the branch, keep the value a "
            f"tensor, or decide outside and pass a Python value.{_users_line(error)}"
        ) from error
    except DynamicOutputShapeException as error:
        raise CaptureError(
            f"The shape of {error.func}'s result depends on data, but a plan needs fixed shapes. Keep every "
            f"entry and mask the unwanted ones with `torch.where`.{_users_line(error)}"
        ) from error
    except UnsupportedOperatorException as error:
        raise CaptureError(
            f"{error.func} cannot say the shape of its result without running. Give it a function for that "
            f"with `torch.library.register_fake`.{_users_line(error)}"
        ) from error
    except CaptureError as error:
        error.args = (f"{error}{_users_line(error)}",)
        raise
    except RuntimeError as error:
        if isinstance(error, Error) or not any(sign in str(error) for sign in _SIGNS_OF_NO_DATA):
            raise
        raise CaptureError(
            "The function reads a tensor's memory, which does not exist during capture. Write torch.stack "
            f"for torch.tensor of a list of tensors, and clone() for copy.deepcopy.{_users_line(error)}"
        ) from error
