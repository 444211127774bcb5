"""Runs a table of rewrites over a tape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.tape import Record, Recorder, map_tensors, prune
from funcpar.core.layout import conform
from funcpar.ops.uniform import uniform

Rewrite = Callable[..., Any]
"""`rewrite(rewriter, *args, **kwargs)` gives the op's results, without mutation, or NotImplemented."""


class Rewriter:
    """Copies a tape, with the table's replacement for each op that has one."""

    def __init__(
        self, table: Mapping[Op, Rewrite], recorder: Recorder, key: Tensor, streams: Iterator[int]
    ) -> None:
        self._table, self._recorder, self._key, self._streams = table, recorder, key, streams
        self._makers: dict[int, Record] = {}
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}  # holds the old value, lest its `id` be reused
        self.notes: dict[int, Any] = {}
        """What one rewrite tells a later one about a value, by the value's `id`."""
        self.out: Any = None
        """The results that the op being rewritten had: their shapes, dtypes and devices."""

    def run(self, tape: list[Record], outputs: list[Tensor]) -> tuple[list[Record], list[Tensor]]:
        self._recorder.tape = []
        with self._recorder, torch.no_grad(), torch.autocast("cpu", enabled=False), _no_cuda_autocast():
            for record in tape:
                self._recorder.stand_for(record)
                self._emit(record, ())
        outputs = [self._current(x) for x in outputs]
        return prune(self._recorder.tape, outputs), outputs

    def _current(self, x: Tensor) -> Tensor:
        return self._replaced[id(x)][1] if id(x) in self._replaced else x

    def _emit(self, record: Record, within: tuple[Op, ...]) -> None:
        """What a rewrite emits is rewritten in turn, except for the ops whose rewrites it is `within`."""
        op, tape, start = record.op, self._recorder.tape, len(self._recorder.tape)
        args, kwargs = map_tensors(self._current, (record.args, record.kwargs))
        self.out = record.out
        new = (
            self._table[op](self, *args, **kwargs)
            if op in self._table and op not in within
            else NotImplemented
        )
        if new is NotImplemented:
            tape[start:] = [record._replace(args=args, kwargs=kwargs)]
            self._makers.update((id(x), tape[-1]) for x in record.results)
            return
        pairs = [(old, _conformed(x, old)) for old, x in _paired(record.out, new)]
        emitted, tape[start:] = tape[start:], []
        for part in emitted:
            self._emit(part, (*within, op))
        for old, x in pairs:
            self._replaced[id(old)] = old, self._current(x)
            if id(old) in self.notes:
                self.notes[id(self._current(x))] = self.notes[id(old)]

    def maker(self, x: Tensor) -> Record | None:
        return self._makers.get(id(x))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Fresh counter-based numbers in [0, 1): float64 if `dtype` is, and float32 otherwise."""
        drawn = torch.float64 if dtype == torch.float64 else torch.float32
        return uniform(self._key.to(device), list(shape), drawn, next(self._streams))


def wide(x: Tensor) -> Tensor:
    """`x` in float32 at least, in which the kernels compute too."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _paired(old: Any, new: Any) -> list[tuple[Tensor, Tensor]]:
    """Each result that the op had, with its replacement. A rewrite may give one that the op did not."""
    if isinstance(old, list | tuple):
        return [pair for each in zip(old, new, strict=True) for pair in _paired(*each)]
    return [(old, new)] if isinstance(old, Tensor) else []


def _no_cuda_autocast() -> torch.autocast:
    return torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False)


def _conformed(new: Tensor, old: Tensor) -> Tensor:
    """`new` with `old`'s dtype and order in memory, which the views that follow rely on."""
    assert new.shape == old.shape, f"a rewrite gave the shape {new.shape} in place of {old.shape}"
    new = new.to(old.dtype)
    if (
        all(a == b for a, b, size in zip(new.stride(), old.stride(), old.shape) if size > 1)
        or old.numel() == 0
    ):
        return new
    return conform(new, old.stride())
