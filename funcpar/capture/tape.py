"""The tape: the ATen ops of a trace, in order, with fake tensors as their values."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op, is_mutable, result_count
from funcpar._torch.tracing import FakeTensorMode, forget_value, in_backward, is_plain_fake, make_fake
from funcpar.capture.origins import Origins
from funcpar.errors import CaptureError
from funcpar.ir.graph import BACKWARD, FORWARD, UPDATE, Origin, leaves

MAX_OPS = 500_000


class Record(NamedTuple):
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any
    phase: str
    origin: Origin

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, tuple(self.kwargs.values())))

    @property
    def results(self) -> list[Tensor]:
        return tensors_in(self.out)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Maps over plain lists, tuples and dicts, which is all that torch functions take, and much faster
    than a pytree map."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


class _Description(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int


def _describe(x: Any) -> _Description:
    return _Description(x.shape, x.stride(), x.dtype, x.fake_device, x.storage_offset())


def _signature(value: Any) -> tuple[Any, ...] | None:
    """All that a result's shape can depend on; None if a tensor is more than its description."""
    if isinstance(value, Tensor):
        return _describe(value) if is_plain_fake(value) else None
    if not isinstance(value, tuple | list):
        return type(value), value
    items = tuple([_signature(item) for item in value])
    return None if None in items else items


class Recorder(FakeTensorMode):
    """Computes each op's result without data, and writes the op on the tape."""

    def __init__(self) -> None:
        super().__init__(allow_fallback_kernels=False)
        self.tape: list[Record] = []
        self.phase: str | None = None
        """Overrides the phase that autograd's state implies."""
        self.origins = Origins()
        self._nested = False
        self._results: dict[Any, Any] = {}
        """A deep model repeats its calls, and this is quicker than the fake mode's own cache."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._nested:
            return super().__torch_dispatch__(op, types, args, kwargs or {})
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        key = _signature((op, torch.get_default_dtype(), args, tuple((kwargs or {}).items())))
        if key in self._results:
            self.append(op, args, kwargs or {}, out := self._remade(self._results[key]))
            return out
        self._nested = True
        try:
            out = super().__torch_dispatch__(op, types, args, kwargs or {})
        finally:
            self._nested = False
        if not tensors_in(out):
            return out
        if op is torch.ops.aten.lift_fresh.default and isinstance(out, Tensor) and out.is_cuda:
            forget_value(out)  # capture computes nothing on a GPU
        if is_mutable(op):
            raise CaptureError(
                f"{op} changes a tensor in a way that cannot be captured. Use its out-of-place form."
            )
        # Values are told apart by identity, and some shape functions hand back their operand.
        operands, out = {id(x) for x in tensors_in(args)}, tuple(out) if isinstance(out, tuple) else out
        out = map_tensors(lambda x: self.like(x) if id(x) in operands else x, out)
        self.append(op, args, kwargs or {}, out)
        if key is not None and _signature(out) is not None:
            self._results[key] = map_tensors(_describe, out)
        return out

    def _remade(self, result: Any) -> Any:
        if isinstance(result, _Description):
            return make_fake(self, *result)
        return type(result)(map(self._remade, result)) if isinstance(result, tuple | list) else result

    def like(self, x: Tensor, device: torch.device | None = None) -> Tensor:
        return make_fake(self, x.shape, x.stride(), x.dtype, device or x.device)

    def append(self, op: Op, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        if len(self.tape) >= MAX_OPS:
            raise CaptureError(
                f"The function runs over {MAX_OPS:,} ops, the limit for one graph. Move its outer loop "
                "outside shard."
            )
        phase = self.phase or (BACKWARD if in_backward() else FORWARD)
        self.tape.append(Record(op, tuple(args), kwargs, out, phase, self.origins.of_next_op()))

    def stand_for(self, record: Record) -> None:
        """What is recorded from now on replaces `record`, and has its phase and origin."""
        self.phase, self.origins.fixed = record.phase, record.origin

    @contextlib.contextmanager
    def watch(self) -> Iterator[list[Record]]:
        """A list that holds, after the block, what was recorded in it."""
        start, records = len(self.tape), list[Record]()
        yield records
        records += self.tape[start:]


def prune(tape: list[Record], outputs: Iterable[Tensor]) -> list[Record]:
    """The records that the outputs depend on, and the checks, which have no results."""
    needed, kept = {id(x) for x in outputs}, []
    for record in reversed(tape):
        if result_count(record.op) == 0 or any(id(x) in needed for x in record.results):
            needed.update(map(id, record.operands))
            kept.append(record)
    return kept[::-1]


def mark_update(tape: list[Record]) -> list[Record]:
    """All that follows the last backward op is the update."""
    last = max((i for i, record in enumerate(tape) if record.phase == BACKWARD), default=len(tape))
    return [record._replace(phase=UPDATE) if i > last else record for i, record in enumerate(tape)]
