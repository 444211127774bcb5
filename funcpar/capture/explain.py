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
from funcpar.capture.origins import is_users
from funcpar.errors import CaptureError

_OPTIMIZERS = os.path.dirname(torch.optim.__file__)


def _users_line(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return (
        f'\n  File "{frames[-1].filename}", line {frames[-1].lineno}\n    {frames[-1].line}' if frames else ""
    )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except DataDependentOutputException as error:
        if any(frame.filename.startswith(_OPTIMIZERS) for frame in traceback.extract_tb(error.__traceback__)):
            raise CaptureError(
                "This optimizer of torch.optim reads a number from a tensor, such as its step count, but the "
                "function is captured without data. Use funcpar.optim inside the function, or shard the "
                f"model with shard_module and call optimizer.step() outside.{_users_line(error)}"
            ) from error
        raise CaptureError(
            "The function's control flow depends on a tensor's value (a branch, `.item()`, `bool()` or "
            "`.tolist()`), but it is captured once, without data. Use `torch.where` in place of the "
            "branch, keep the value a tensor, or decide outside and pass a Python "
            f"value.{_users_line(error)}"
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
