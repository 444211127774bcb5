"""One call of a planned function: how its arguments get in, and its results out."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.memory import without_base
from funcpar.api.arguments import Arguments, signature_of
from funcpar.api.autograd.function import Finished
from funcpar.api.autograd.refusal import refuse_through, refusing
from funcpar.api.cache.entry import Entry
from funcpar.api.cache.traced import Traced
from funcpar.api.checks import check_has_data, check_unshared
from funcpar.errors import CaptureError
from funcpar.lower import drawing_from
from funcpar.runtime import CallHeader, Pieces, Program, Ranks, is_dtensor
from funcpar.runtime.donation import take, takeable


class _Loaded(NamedTuple):
    program: Program
    splitters: list[Callable[[Tensor], Pieces]]
    joiners: list[Callable[[Pieces], Tensor]]


class Binding:
    """A trace and its entry, with what has been checked and prepared for arguments of one signature."""

    def __init__(self, traced: Traced, entry: Entry, arguments: Arguments) -> None:
        self.traced, self.entry, self._signature = traced, entry, arguments.signature
        self._hidden = signature_of(arguments.closed_over)
        inputs = arguments.inputs
        check_has_data(list(zip(entry.input_names, inputs)))
        placements = [is_dtensor(x) and x.placements for x in inputs]  # type: ignore[attr-defined]
        self._fingerprint = hashlib.sha256((entry.fingerprint + repr(placements)).encode()).hexdigest()
        self._plain = [at for at, placed in enumerate(placements) if not placed]
        self._loaded: _Loaded | None = None

    def serves(self, arguments: Arguments) -> bool:
        """If it does, `arguments` have their state afterwards."""
        return (
            arguments.signature == self._signature
            and self.traced.check_state(arguments) is None
            and signature_of(arguments.closed_over) == self._hidden
        )

    def header(self, arguments: Arguments, rehearsal: bool) -> CallHeader:
        entry, captured = self.entry, self.entry.captured
        names, inputs = entry.input_names, arguments.inputs
        if captured.mutated:
            mutated = [at - (captured.random and at >= len(captured.hidden)) for at in captured.mutated]
            check_unshared(names, inputs, mutated)
        if arguments.enclosed and self.traced.captured.state.writes.changes_arguments:
            raise CaptureError(
                "Under a torch.func transform, a sharded function cannot change a list, a dict or another "
                "container that it is passed. Change a copy, and return it."
            )
        if captured.tracked and arguments.enclosed:
            raise CaptureError(
                "Under a torch.func transform, a sharded function cannot change an input in place with "
                "values that require gradients. Return the new value, or change the input under no_grad."
            )
        draws = captured.random and not rehearsal
        low, high = torch.randint(2**32, (2,), device="cpu").tolist() if draws else (0, 0)
        plain = [(names[at], inputs[at]) for at in self._plain]
        return CallHeader(self._fingerprint, entry.agreed, (low, high), plain, arguments.describe)

    def run(self, ranks: Ranks, arguments: Arguments, key: tuple[int, int], rehearsal: bool) -> Finished:
        """The ranks must have agreed on the plan."""
        captured = self.entry.captured
        given = arguments.inputs
        finish = functools.partial(self.traced.finish, self.traced.writes_for(arguments), given)
        refuses = captured.refusal and any(x.requires_grad for x in given)
        edges = [x if x.requires_grad else None for x in given] if refuses else []  # the rest may be donated
        with drawing_from(key):
            results = self._results(ranks, self._inputs(arguments, key), rehearsal)
        if not refuses:
            return Finished(results, finish)
        for at in () if rehearsal else captured.tracked:
            refuse_through(self._inputs(arguments, key)[captured.mutated[at]], captured.refusal)
        flags = (
            captured.differentiable
            if self.traced.traced_with_grad
            else [x.is_floating_point() for x in results]
        )
        return refusing(Finished(results, finish), flags, edges, captured.refusal)

    def _inputs(self, arguments: Arguments, key: tuple[int, int]) -> list[Tensor]:
        keys = [torch.tensor(key, device="cpu")] if self.entry.captured.random else []
        return [*arguments.closed_over, *keys, *arguments.tensors]

    def _results(self, ranks: Ranks, inputs: list[Tensor], rehearsal: bool) -> list[Tensor]:
        entry, captured = self.entry, self.entry.captured
        loaded, schedule = self._load(ranks, inputs), entry.schedule
        with torch.no_grad(), no_autocast():
            # Compiling happens within the first run, and its failure must cost the caller nothing.
            keeps = rehearsal or (entry.options.compile and loaded.program is not entry.proven)
            taken = [] if keeps else takeable(inputs, schedule.donated)
            pieces = [split(x) for split, x in zip(loaded.splitters, inputs)]
            _make_private(pieces, inputs, schedule.donated, taken)
            outputs = loaded.program(pieces, lambda: take(inputs, taken))
            entry.proven = loaded.program

            for value, (new, layout), result in zip(captured.mutated, schedule.outputs, outputs):
                if not rehearsal:
                    ranks.write(inputs[value], result, entry.graph.values[new], layout)
            del outputs[: len(captured.mutated)]
            outputs.reverse()
            results = [join(outputs.pop()) for join in loaded.joiners]  # joining may copy, so each is freed
        return [results[at] for at in entry.first_outputs]

    def _load(self, ranks: Ranks, inputs: Sequence[Tensor]) -> _Loaded:
        program = self.entry.program(ranks)
        if self._loaded is None or self._loaded.program is not program:
            self._loaded = _Loaded(program, self._splitters(ranks, inputs), self._joiners(ranks))
        return self._loaded

    def _splitters(self, ranks: Ranks, inputs: Sequence[Tensor]) -> list[Callable[[Tensor], Pieces]]:
        values, slots = self.entry.graph.values, self.entry.schedule.inputs
        return [ranks.splitter(x, values[value], layout) for x, (value, layout) in zip(inputs, slots)]

    def _joiners(self, ranks: Ranks) -> list[Callable[[Pieces], Tensor]]:
        entry = self.entry
        slots = entry.schedule.outputs[entry.captured.results]
        first_stored = len(slots) - len(entry.captured.stored)
        return [
            _first
            if (entry.options.whole or at >= first_stored) and layout.is_replicated
            else ranks.joiner(entry.graph.values[value], layout, entry.graph.strides[value])
            for at, (value, layout) in enumerate(slots)
        ]


def _first(pieces: Pieces) -> Tensor:
    return without_base(pieces[0])


def _make_private(
    pieces: list[Pieces], inputs: Sequence[Tensor], donated: Sequence[int], taken: list[int]
) -> None:
    """The program overwrites donated pieces, so it gets copies of those that are not wholly its own."""
    for at in taken:
        piece = pieces[at][0]
        if len(pieces[at]) > 1 or piece.untyped_storage().nbytes() != piece.nbytes:
            pieces[at] = [x.clone() for x in pieces[at]]
        elif piece is inputs[at]:
            pieces[at] = [piece.detach()]
    if len(taken) < len(donated):
        for at in set(donated).difference(taken):
            pieces[at] = [x.clone() for x in pieces[at]]


@contextlib.contextmanager
def no_autocast() -> Iterator[Any]:
    """The graph already holds the casts."""
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
