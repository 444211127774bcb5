"""Turns the ways in which tracing fails into errors that point at the user's line."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator, Sequence

import torch

from funcpar._torch.dynamo import is_installed
from funcpar._torch.tracing import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from funcpar.capture.state import without_listening
from funcpar.capture.state.frameworks import is_framework_file
from funcpar.errors import CaptureError, Error

_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_MODEL_CODE = (
    os.path.dirname(torch.distributions.__file__),
    os.path.dirname(torch.nn.utils.__file__),
    torch.nn.functional.__file__,
)
"""The parts of PyTorch in which a line can tell the user what needs data."""
_OPTIONS = {
    r"(constraint|support)\.check\(|_is_all_true\(valid": "To avoid this, pass validate_args=False.",
    r"layerdrop|skip_the_layer": "To avoid this, set each layerdrop in the model's config to 0.",
    r"_compute_mask_indices\(": "To avoid this, set apply_spec_augment=False in the model's config.",
    r"torch\.is(inf|nan|finite)\(hidden_states\)": "To avoid this, use bfloat16 or autocast for float16.",
    r"seq_len > .*(max_seq_len|max_position_embeddings)": "To avoid this, use a static rope_type.",
}
"""For a pattern in libraries' lines of code that need data, the option with which they are not run."""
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


def _lines(frames: Sequence[traceback.FrameSummary]) -> str:
    """Quotes the innermost line of the user's own code. If that has called a library, or one of PyTorch's
    Python functions, it also quotes the innermost line there."""
    frames = [
        each
        for each in frames
        if each.filename.startswith(_MODEL_CODE) or not is_framework_file(each.filename)
    ]
    own = [frame for frame in frames if not is_installed(frame.filename)]
    quoted = own[-1:] if own[-1:] == frames[-1:] else own[-1:] + frames[-1:]
    return "".join(f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in quoted)


def _lines_and_advice(error: BaseException) -> str:
    """Quotes the lines that led to the error, and names any library's option that avoids them."""
    frames = traceback.extract_tb(error.__traceback__)
    library_code = " ".join(frame.line or "" for frame in frames if is_installed(frame.filename))
    advice = [f"\n{option}" for sign, option in _OPTIONS.items() if re.search(sign, library_code)]
    return _lines(frames) + "".join(advice)


def lines_of(error: BaseException) -> str:
    """Quotes the lines of the traced function that have raised the error."""
    return _lines(traceback.extract_tb(error.__traceback__))


def current_lines() -> str:
    """Quotes the lines of the traced function that are running."""
    return without_listening(lambda: _lines(traceback.extract_stack()))


class _LocatedError(CaptureError):
    """An error that is raised later than its cause, and quotes the lines of that."""


def error_at_current_lines(message: str) -> CaptureError:
    """Returns an error about the running lines, to be raised later if need be."""
    return _LocatedError(message + current_lines())


def depends_on_data(subject: str) -> str:
    """Returns the message for a result whose shape depends on data."""
    return (
        f"The shape of {subject} depends on data, but a plan needs fixed shapes. Keep every entry and mask "
        "the unwanted ones with `torch.where`."
    )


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
                f"model with shard_module and call optimizer.step() outside.{_lines_and_advice(error)}"
            ) from error
        raise CaptureError(
            "The function's control flow depends on a tensor's value (a branch, `.item()`, `bool()` or "
            "`.tolist()`, also within PyTorch, as in one_hot without num_classes or under detect_anomaly), "
            "but it is captured without data. Use `torch.where` in place of the branch, keep the value a "
            f"tensor, or decide outside and pass a Python value.{_lines_and_advice(error)}"
        ) from error
    except DynamicOutputShapeException as error:
        raise CaptureError(depends_on_data(f"{error.func}'s result") + _lines_and_advice(error)) from error
    except UnsupportedOperatorException as error:
        raise CaptureError(
            f"{error.func} cannot say the shape of its result without running. Give it a function for that "
            f"with `torch.library.register_fake`.{_lines_and_advice(error)}"
        ) from error
    except _LocatedError as error:
        raise CaptureError(*error.args) from error
    except CaptureError as error:
        error.args = (f"{error}{_lines_and_advice(error)}",)
        raise
    except RuntimeError as error:
        if isinstance(error, Error) or not any(sign in str(error) for sign in _SIGNS_OF_NO_DATA):
            raise
        raise CaptureError(
            "The function reads a tensor's memory, which does not exist during capture. Write torch.stack "
            f"for torch.tensor of a list of tensors, and clone() for copy.deepcopy.{_lines_and_advice(error)}"
        ) from error
