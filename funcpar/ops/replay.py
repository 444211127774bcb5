"""A recorded call of a fused op, and the straight-line function that repeats it on other operands.

For `bias_gelu` that function reads, in short:

    def replay(buffer0, buffer1):
        address0 = buffer0.data_ptr()
        if address0 % 16 != 0: return None
        ...
        buffer2 = empty(*constant0)
        address2 = buffer2.data_ptr()
        stream = current_raw_stream(0)
        constant1(constant2, ..., stream, ..., address0, constant9, ..., address1, address2, ...)
        return buffer2

Loops over the same data would take a third longer, and a step makes hundreds of these calls.
"""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from funcpar._torch.cuda import current_device, current_raw_stream, empty_on_current_device

ALIGNMENT = 16
"""Triton compiles a kernel anew for each pointer that is or is not a multiple of this."""

STREAM = object()
"""Stands for the current stream among a launch's arguments."""

Replay = Callable[..., Any]
"""Takes operands of the recorded shapes, strides, dtypes and device. It gives the call's results, or None if
an operand is aligned otherwise than the kernels assume."""


class Pointer(NamedTuple):
    """An address within one of a call's buffers, which are its operands and then its allocations."""

    buffer: int
    offset_bytes: int


class RecordedLaunch(NamedTuple):
    """One launch of a kernel. `start(*arguments)` repeats it, once `STREAM` and pointers are filled in."""

    start: Callable[..., None]
    arguments: list[Any]


class RecordedCall(NamedTuple):
    """All that one call of a fused op allocated, launched and returned."""

    device: int
    misalignments: list[int]
    """Each operand's address, modulo `ALIGNMENT`."""
    allocations: list[tuple[Sequence[int], Sequence[int], torch.dtype]]
    """The shape, strides and dtype of each buffer that follows the operands."""
    launches: list[RecordedLaunch]
    results: int | tuple[int, ...]
    """The buffers that the call returns."""
    keep_alive: list[Any]
    """The compiled kernels, and the cached tensors whose addresses are among the launches' arguments."""


def replay_of(call: RecordedCall) -> Replay:
    """Writes the function that repeats the call."""
    constants: dict[str, Any] = {}

    def source(value: Any) -> str:
        """Returns a value's expression. Constants go by name, so that other sizes give the same text."""
        if isinstance(value, Pointer):
            return f"address{value.buffer}" + (f" + {value.offset_bytes}" if value.offset_bytes else "")
        if value is STREAM:
            return "stream"
        if type(value) is tuple and any(isinstance(item, Pointer) for item in value):
            return f"({', '.join(map(source, value))},)"
        name = f"constant{len(constants)}"
        constants[name] = value
        return name

    operands = ", ".join(f"buffer{index}" for index in range(len(call.misalignments)))
    lines = [
        f"if current_device() != {call.device}:",
        f"    with on_device({call.device}): return replay({operands})",
    ]
    for index, misalignment in enumerate(call.misalignments):
        lines.append(f"address{index} = buffer{index}.data_ptr()")
        lines.append(f"if address{index} % {ALIGNMENT} != {misalignment}: return None")
    for index, allocation in enumerate(call.allocations, len(call.misalignments)):
        lines.append(f"buffer{index} = empty(*{source(allocation)})")
        lines.append(f"address{index} = buffer{index}.data_ptr()")
    lines.append(f"stream = current_raw_stream({call.device})")
    for start, arguments in call.launches:
        lines.append(f"{source(start)}({', '.join(map(source, arguments))})")
    if isinstance(call.results, int):
        lines.append(f"return buffer{call.results}")
    else:
        lines.append("return " + "".join(f"buffer{index}, " for index in call.results))

    names: dict[str, Any] = {
        **constants,
        "current_device": current_device,
        "current_raw_stream": current_raw_stream,
        "empty": empty_on_current_device,
        "on_device": torch.cuda.device,
        "keep_alive": call.keep_alive,
    }
    exec(_compiled("\n    ".join([f"def replay({operands}):", *lines])), names)
    return names["replay"]


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    """Compiling takes a third of a recording's time, and every new length records each op again."""
    return compile(source, "<funcpar replay>", "exec")
