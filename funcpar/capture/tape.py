"""Defines the tape, which lists the ATen ops of a trace in order, and the mode that records it.

The tape's values are fake tensors, and are told apart by identity.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op, is_mutable, result_count
from funcpar._torch.sizes import SYMBOLIC_NUMBERS, identity_of
from funcpar._torch.tracing import FakeTensorMode, forget_value, in_backward, is_plain_fake, make_fake
from funcpar.capture.norm_dtypes import real_dtypes
from funcpar.capture.origins import Origins
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.errors import CaptureError
from funcpar.ir.graph import BACKWARD, FORWARD, UPDATE, Origin

MAX_OPS = 500_000

LITERALS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
"""The ops that `torch.tensor([...])` becomes. Their operand is a real tensor."""


class Record(NamedTuple):
    """One op on the tape, with its arguments and what it returned."""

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


class _FakeLayout(NamedTuple):
    """All that `make_fake` needs in order to make a fake tensor again."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int


def _layout_of(fake: Any) -> _FakeLayout:
    return _FakeLayout(fake.shape, fake.stride(), fake.dtype, fake.fake_device, fake.storage_offset())


def _cache_key(value: Any) -> tuple[Any, ...] | None:
    """Returns all that a result's shape can depend on in an argument, or None if it holds a tensor that is
    more than its layout."""
    if isinstance(value, Tensor):
        if not is_plain_fake(value):
            return None
        sizes = identity_of((*value.shape, *value.stride(), value.storage_offset()))
        return sizes, value.dtype, value.fake_device  # type: ignore[attr-defined]
    if type(value) in SYMBOLIC_NUMBERS:
        return type(value), identity_of([value])
    if not isinstance(value, tuple | list):
        return type(value), value
    keys = tuple([_cache_key(item) for item in value])
    return None if None in keys else keys


class Recorder(FakeTensorMode):
    """Computes each op's result without data, and writes the op on the tape."""

    def __init__(self, symbols: Any = None) -> None:
        """Starts an empty tape. If any size is to be symbolic, it needs the trace's `Symbols`."""
        super().__init__(allow_fallback_kernels=False, shape_env=symbols, static_shapes=True)
        self.tape: list[Record] = []
        self.origins = Origins()
        self._phase_override: str | None = None
        self._is_inside_op = False
        self._result_layouts: dict[Any, Any] = {}
        """A deep model repeats its calls, and this cache is quicker than the fake mode's own."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside_op:  # The fake mode works out some ops by running others.
            return super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if op is torch.ops.aten._has_same_storage_numel.default:
            # Forward mode asks this of a view and its tangent, but a value's storage tells nothing.
            return True
        key = _cache_key((op, torch.get_default_dtype(), args, tuple(kwargs.items())))
        if key in self._result_layouts:
            out = self._from_layouts(self._result_layouts[key])
            self.append(op, args, kwargs, out)
            return out

        self._is_inside_op = True
        try:
            out = super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._is_inside_op = False
        if not tensors_in(out):
            return out
        if op is torch.ops.aten.lift_fresh.default and isinstance(out, Tensor) and out.is_cuda:
            forget_value(out)  # Capture computes nothing on a GPU.
        if is_mutable(op):
            raise CaptureError(
                f"{op} changes a tensor in a way that cannot be captured. Use its out-of-place form."
            )
        operands = tensors_in(args)
        if dtypes := real_dtypes(op, operands):
            pairs = zip(out, dtypes, strict=True)
            out = tuple(None if result is None else self.like(result, dtype=dtype) for result, dtype in pairs)
        out = self._as_new_values(out, operands)
        self.append(op, args, kwargs, out)
        if key is not None and _cache_key(out) is not None:
            self._result_layouts[key] = map_tensors(_layout_of, out)
        return out

    def _as_new_values(self, out: Any, operands: list[Tensor]) -> Any:
        """Replaces each result that is an operand itself, as some shape functions give, with a new value."""
        if isinstance(out, tuple):
            out = tuple(out)  # `map_tensors` would skip a named tuple.
        operand_ids = {id(operand) for operand in operands}
        return map_tensors(lambda result: self.like(result) if id(result) in operand_ids else result, out)

    def _from_layouts(self, cached: Any) -> Any:
        if isinstance(cached, _FakeLayout):
            return make_fake(self, *cached)
        if isinstance(cached, tuple | list):
            return type(cached)(map(self._from_layouts, cached))
        return cached

    def like(
        self, tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Makes a new value like the tensor, but for any device or dtype given. It records nothing."""
        return make_fake(self, tensor.shape, tensor.stride(), dtype or tensor.dtype, device or tensor.device)

    def append(self, op: Op, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        """Writes an op on the tape, with the current phase and origin."""
        if len(self.tape) >= MAX_OPS:
            raise CaptureError(
                f"The function runs over {MAX_OPS:,} ops, the limit for one graph. Move its outer loop "
                "outside shard."
            )
        phase = self._phase_override or (BACKWARD if in_backward() else FORWARD)
        self.tape.append(Record(op, tuple(args), kwargs, out, phase, self.origins.of_next_op()))

    def stand_for(self, record: Record) -> None:
        """Gives all later records the phase and origin of `record`, which they replace."""
        self._phase_override = record.phase
        self.origins.override = record.origin

    @contextlib.contextmanager
    def watch(self) -> Iterator[list[Record]]:
        """Yields a list that holds, once the block has ended, what was recorded in it."""
        start = len(self.tape)
        records: list[Record] = []
        yield records
        records += self.tape[start:]


def prune(tape: list[Record], outputs: Iterable[Tensor]) -> list[Record]:
    """Keeps the records that the outputs depend on, and the assertions, which have no results."""
    needed = {id(output) for output in outputs}
    kept = []
    for record in reversed(tape):
        if result_count(record.op) == 0 or any(id(result) in needed for result in record.results):
            needed.update(map(id, record.operands))
            kept.append(record)
    return kept[::-1]


def mark_update(tape: list[Record]) -> list[Record]:
    """Gives the phase UPDATE to all records after the last one of a backward pass."""
    backward_positions = [position for position, record in enumerate(tape) if record.phase == BACKWARD]
    if not backward_positions:
        return list(tape)
    end = backward_positions[-1] + 1
    return tape[:end] + [record._replace(phase=UPDATE) for record in tape[end:]]
