"""Copies a tape, and replaces each op that has a row in a table of rewrites."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar._torch.sizes import traced_value
from funcpar.capture.devices import without_autocast
from funcpar.capture.tape import Record, Recorder, prune
from funcpar.core.layout import conform
from funcpar.core.nested import map_tensors
from funcpar.ops.uniform import uniform

Rewrite = Callable[..., Any]
"""`rewrite(rewriter, *args, **kwargs)` takes an op's arguments, and computes its results with other ops and
without mutation. It returns NotImplemented to keep the op."""


class _ReplacedValue(NamedTuple):
    """A value on the old tape, and the one that takes its place on the new."""

    old: Tensor
    """The replaced value, which is kept alive so that its `id` is not reused."""
    new: Tensor


class Rewriter:
    """Runs the rewrites over one tape. Each rewrite gets it as its first argument."""

    def __init__(
        self, table: Mapping[Op, Rewrite], recorder: Recorder, key: Tensor, streams: Iterator[int]
    ) -> None:
        """Prepares a table's rewrites. Random ops draw from `key`, each with the next number of `streams`."""
        self._table = table
        self._recorder = recorder
        self._key = key
        self._streams = streams
        self._makers: dict[int, Record] = {}
        self._replacements: dict[int, _ReplacedValue] = {}
        self.notes: dict[int, Any] = {}
        """What one rewrite tells a later one about a value, by the value's `id`."""
        self.out: Any = None
        """The original results of the op that is being rewritten, for their shapes, dtypes and devices."""

    def run(self, tape: list[Record], outputs: list[Tensor]) -> tuple[list[Record], list[Tensor]]:
        """Returns the new tape, and the values on it that correspond to `outputs`."""
        self._recorder.tape = []
        with self._recorder, torch.no_grad(), without_autocast():
            for record in tape:
                self._recorder.stand_for(record)
                self._emit(record, ())
        outputs = [self._current(output) for output in outputs]
        return prune(self._recorder.tape, outputs), outputs

    def _current(self, value: Tensor) -> Tensor:
        replacement = self._replacements.get(id(value))
        return value if replacement is None else replacement.new

    def _emit(self, record: Record, enclosing_ops: tuple[Op, ...]) -> None:
        """Puts the record or its rewrite on the new tape. What a rewrite emits is rewritten in turn, except
        for the `enclosing_ops`, whose rewrites are under way."""
        tape = self._recorder.tape
        start = len(tape)
        args, kwargs = map_tensors(self._current, (record.args, record.kwargs))
        self.out = record.out
        results: Any = NotImplemented
        if record.op in self._table and record.op not in enclosing_ops:
            results = self._table[record.op](self, *args, **kwargs)
        if results is NotImplemented:
            del tape[start:]  # The rewrite may have recorded ops before it declined.
            kept = record._replace(args=args, kwargs=kwargs)
            tape.append(kept)
            self._makers.update((id(result), kept) for result in kept.results)
            return

        pairs = [(old, _conformed(new, old)) for old, new in _paired(record.out, results)]
        emitted = tape[start:]
        del tape[start:]
        for part in emitted:
            self._emit(part, (*enclosing_ops, record.op))
        for old, new in pairs:
            self._replacements[id(old)] = _ReplacedValue(old, self._current(new))
            if id(old) in self.notes:
                self.notes[id(self._current(new))] = self.notes[id(old)]

    def maker(self, value: Tensor) -> Record | None:
        """Returns the record on the new tape that has this result, or None for an input."""
        return self._makers.get(id(value))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Draws counter-based numbers in [0, 1). They are float64 if `dtype` is, and float32 otherwise."""
        drawn_dtype = torch.float64 if dtype == torch.float64 else torch.float32
        return uniform(self._key.to(device), list(shape), drawn_dtype, next(self._streams))


def wide(x: Tensor) -> Tensor:
    """Casts `x` to float32 if it is narrower, since PyTorch's kernels compute in that too."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def same_order(x: Tensor, y: Tensor) -> bool:
    """Says whether two tensors of one shape have the same stride in every dimension longer than 1."""
    sizes, ours, theirs = traced_value((x.shape, x.stride(), y.stride()))
    return all(size < 2 or a == b for size, a, b in zip(sizes, ours, theirs))


def _paired(old: Any, new: Any) -> list[tuple[Tensor, Tensor]]:
    """Pairs each tensor that an op returned with its replacement. Where the op returned None, a rewrite may
    return a tensor, which is dropped."""
    if isinstance(old, Tensor):
        return [(old, new)]
    pairs = []
    if isinstance(old, list | tuple):
        for old_item, new_item in zip(old, new, strict=True):
            pairs += _paired(old_item, new_item)
    return pairs


def _conformed(new: Tensor, old: Tensor) -> Tensor:
    """Gives `new` the dtype and the order in memory of `old`, which the views that follow rely on."""
    assert new.shape == old.shape, f"a rewrite gave the shape {new.shape} in place of {old.shape}"
    new = new.to(old.dtype)
    if old.numel() == 0 or same_order(new, old):
        return new
    return conform(new, old.stride())
