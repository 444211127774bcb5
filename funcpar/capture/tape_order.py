"""Describes the order of a tape's ops, and gives that order to another tape that computes the same.

Each process loops over a `set` of strings in an order of its own. Ranks then record the same ops in different
orders, and must all run one program. So they take rank 0's order, and with it all that follows from an order:
how the terms of a sum are grouped, and which stream each random op draws from.

A walk back from the outputs matches two tapes' ops, since it meets them in the same sequence whatever order
they were recorded in. Nothing here depends on a size, so one order serves a function at every size.
"""

import functools
import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op, parameters_of
from funcpar._torch.sizes import identity_of
from funcpar.capture.tape import Record

_ADD = torch.ops.aten.add.Tensor


class _Step(NamedTuple):
    """One record of a tape, in the numbers that the walk gives to records and values."""

    record: int
    addends: tuple[int, ...]
    """The two operands, if it is an addition that may be regrouped."""
    stream: int | None
    """The number of its random stream, if it draws from the call's key."""


@dataclass(frozen=True)
class TapeOrder:
    """The order of one tape, in terms that hold for every tape with the same `outline`."""

    op_counts: str
    """A hash of how often each op occurs. If two tapes differ in it, no order makes them equal."""
    outline: str
    """A hash of the ops and of what each reads, but not of their order or of any size."""
    closed_over: tuple[str, ...]
    """The names of the tensors that the function closes over, in the order of the inputs."""
    steps: tuple[_Step, ...]

    @functools.cached_property
    def digest(self) -> str:
        """A short text that is equal for equal orders, in any process."""
        return _digest((self.outline, self.closed_over, self.steps))


class TapeEnds(NamedTuple):
    """The values that go into a tape and come out of it. Their positions do not depend on its order."""

    key: Tensor
    """The input from which random ops draw."""
    inputs: Sequence[Tensor]
    closed_over: tuple[str, ...]
    """The names of those inputs that the function closes over."""
    outputs: Sequence[Tensor]


def reordered(tape: list[Record], ends: TapeEnds, wanted: TapeOrder | None) -> tuple[list[Record], TapeOrder]:
    """Returns the tape in the wanted order, or as it is if that is the order of another computation. The
    second result is the order that the returned tape has."""
    walk = _Walk(tape, ends)
    op_counts = _digest(sorted(Counter(_name_of(record.op) for record in tape).items()))
    outline = walk.outline()
    if wanted is not None and wanted.outline == outline:
        tape, steps = list(map(walk.record_for, wanted.steps)), wanted.steps
    else:
        steps = tuple(map(walk.step_of, tape))
    return tape, TapeOrder(op_counts, outline, ends.closed_over, steps)


class _Sums:
    """Finds the sums on a tape. A sum is a tree of additions whose inner results nothing else reads.

    Autograd adds up a tensor's gradients in the order in which they come, so the trees differ with the order.
    """

    def __init__(self, tape: list[Record], outputs: Sequence[Tensor]) -> None:
        uses = Counter(id(value) for record in tape for value in record.operands)
        uses.update(map(id, outputs))
        self.terms: dict[int, list[Tensor]] = {}
        """Each sum's terms, by the `id` of its result."""
        self.additions: dict[int, list[Record]] = {}
        """Each sum's additions, by the `id` of its result. The last one makes that."""
        for record in filter(_is_plain_addition, tape):
            terms: list[Tensor] = []
            additions: list[Record] = []
            for operand in record.args:
                earlier = self.additions.get(id(operand))
                if earlier and uses[id(operand)] == 1 and earlier[-1].phase == record.phase:
                    terms += self.terms.pop(id(operand))
                    additions += self.additions.pop(id(operand))
                else:
                    terms.append(operand)
            self.terms[id(record.out)] = terms
            self.additions[id(record.out)] = [*additions, record]


def _is_plain_addition(record: Record) -> bool:
    """Returns whether the record adds two tensors that are just like its result, strides included."""
    if record.op is not _ADD or record.kwargs or len(record.args) != 2:
        return False
    return all(isinstance(x, Tensor) and _form_of(x) == _form_of(record.out) for x in record.args)


def _form_of(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, identity_of(x.shape), identity_of(x.stride())


class _Walk:
    """Numbers a tape's records and values as a walk back from the outputs meets them."""

    def __init__(self, tape: list[Record], ends: TapeEnds) -> None:
        self._ends = ends
        self._makers = {id(result): record for record in tape for result in record.results}
        self._sums = _Sums(tape, ends.outputs)
        self._hashes = {id(value): position for position, value in enumerate(ends.inputs)}
        """For each value's `id`, a hash of how it is computed. It ranks what has no order of its own."""
        for record in tape:
            computation = self._hash_of(record)
            for index, result in enumerate(record.results):
                self._hashes[id(result)] = hash((computation, index))

        self._records: list[Record] = []
        self._record_numbers: dict[int, int] = {}
        self._values: list[Tensor] = []
        self._value_numbers: dict[int, int] = {}
        self._number_values(ends.inputs)
        self._walk_from(ends.outputs)
        checks = [record for record in tape if not record.results]
        for check in sorted(checks, key=self._hash_of):
            self._number_record(check)
            self._walk_from(check.operands)

    def outline(self) -> str:
        """Returns a hash that two tapes share if their numbers stand for the same ops and values."""
        sums_and_ops = [
            (_name_of(record.op), record.phase, self._numbers_of(self._read_by(record)))
            for record in self._records
            if not _is_plain_addition(record) or id(record.out) in self._sums.terms
        ]
        draws = [self._stream_position(record) is not None for record in self._records]
        return _digest((sums_and_ops, draws, self._numbers_of(self._ends.outputs)))

    def step_of(self, record: Record) -> _Step:
        addends = self._numbers_of(record.args) if _is_plain_addition(record) else ()
        position = self._stream_position(record)
        stream = None if position is None else record.args[position]
        return _Step(self._record_numbers[id(record)], addends, stream)

    def record_for(self, step: _Step) -> Record:
        """Returns this tape's record for a step of another tape with the same outline."""
        record = self._records[step.record]
        args: list[Any] = [self._values[number] for number in step.addends] or list(record.args)
        position = self._stream_position(record)
        if position is not None:
            args[position] = step.stream
        return record._replace(args=tuple(args))

    def _walk_from(self, values: Sequence[Tensor]) -> None:
        pending = list(values)  # a chain of ops can be too long for recursion
        while pending:
            value = pending.pop()
            if id(value) in self._value_numbers:
                continue
            maker = self._makers.get(id(value))
            if maker is None:  # the data of a literal
                self._number_values([value])
                continue
            for record in self._sums.additions.get(id(value), [maker]):
                self._number_record(record)
            pending += self._read_by(maker)

    def _read_by(self, record: Record) -> list[Tensor]:
        """Returns a record's operands. For the last addition of a sum, it returns all terms, by rank."""
        terms = self._sums.terms.get(id(record.out))
        return record.operands if terms is None else sorted(terms, key=self._hash_of_value)

    def _hash_of(self, record: Record) -> int:
        """Hashes what a record computes. An integer may be a size, so of the numbers only floats count."""
        floats = [value for value in record.args if type(value) is float and not math.isnan(value)]
        operands = map(self._hash_of_value, self._read_by(record))
        return hash((zlib.crc32(_name_of(record.op).encode()), *floats, *operands))

    def _hash_of_value(self, value: Tensor) -> int:
        return self._hashes.get(id(value), -1)

    def _stream_position(self, record: Record) -> int | None:
        """Returns where the record's arguments have a stream, if it draws from the call's own key."""
        names = _parameter_names(record.op)
        if "stream" not in names or "key" not in names:
            return None
        key = record.args[names.index("key")]
        while (maker := self._makers.get(id(key))) and len(maker.operands) == 1:  # such as a copy to a GPU
            (key,) = maker.operands
        return names.index("stream") if key is self._ends.key else None

    def _number_record(self, record: Record) -> None:
        self._record_numbers[id(record)] = len(self._records)
        self._records.append(record)
        self._number_values(record.results)

    def _number_values(self, values: Iterable[Tensor]) -> None:
        for value in values:
            self._value_numbers[id(value)] = len(self._values)
            self._values.append(value)

    def _numbers_of(self, values: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(self._value_numbers[id(value)] for value in values)


@functools.cache
def _name_of(op: Op) -> str:
    return str(op)


@functools.cache
def _parameter_names(op: Op) -> list[str]:
    return [parameter.name for parameter in parameters_of(op)]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
