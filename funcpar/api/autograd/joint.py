"""A call that autograd may go back through: forward keeps what backward will need."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.memory import without_base
from funcpar._torch.transforms import keeps_graph
from funcpar.api.arguments import Arguments
from funcpar.api.autograd.function import Finished, Gradients
from funcpar.api.autograd.passes import Passes
from funcpar.api.call import Binding, no_autocast
from funcpar.api.out_of_memory import explained, is_out_of_memory
from funcpar.capture.state import CallWrites
from funcpar.ir.schedule import Slot
from funcpar.lower import drawing_from
from funcpar.report.plan import Plan
from funcpar.runtime import Pieces, Ranks
from funcpar.runtime.simulated import SimulatedRanks

Joiner = Callable[[Pieces], Tensor]


class _Prepared(NamedTuple):
    passes: Passes
    splitters: list[Callable[[Tensor], Pieces]]
    joiners: list[Joiner]
    """For the changes in place that autograd records, then for the results."""
    seeds: list[int]
    """The positions, among those outputs, of the ones that take cotangents."""
    gradients: list[tuple[int, Joiner]]
    """Each gradient's input, counted back from the last, and what makes it look like that input."""
    stored: range
    """Which of the gradients are tensors that hooks store."""
    plan: Plan


class JointBinding(Binding):
    _prepared: _Prepared | None = None

    def run(self, ranks: Ranks, arguments: Arguments, key: tuple[int, int], rehearsal: bool) -> Finished:
        entry, captured = self.entry, self.entry.captured
        inputs = self._inputs(arguments, key)
        prepared = self._prepare(ranks, inputs)
        halves, mutated, tracked = prepared.passes.halves, captured.mutated, captured.tracked
        with torch.no_grad(), no_autocast(), drawing_from(key):
            pieces = prepared.passes.forward([split(x) for split, x in zip(prepared.splitters, inputs)])
            kept = pieces[captured.results.stop :]
            for at in halves.copied:
                kept[at] = [x.clone() for x in kept[at]]
            for at, (value, (new, layout)) in enumerate(zip(mutated, entry.schedule.outputs)):
                if not rehearsal and at not in tracked:
                    ranks.write(inputs[value], pieces[at], entry.graph.values[new], layout)
            # Each output must be a tensor of its own, since only some may get a `grad_fn`.
            returned = [*(pieces[at] for at in tracked), *pieces[captured.results]]
            outputs = [join([x.detach() for x in each]) for join, each in zip(prepared.joiners, returned)]
            saved = [without_base(x) for each in kept for x in each]
        # A DTensor counts its changes apart from its piece, and autograd only checks what is saved.
        saved += [inputs[at] for at in halves.read_inputs]
        saved += [outputs[len(tracked) + at] for at in halves.read_results]

        given = arguments.inputs
        edges: list[Tensor | None] = [None] * len(given)
        for at, _ in prepared.gradients:
            edges[at] = given[at]

        writes = self.traced.writes_for(arguments)

        def rebuild(outputs: Sequence[Tensor]) -> Any:
            for at, new in zip(tracked, outputs):
                inputs[mutated[at]].copy_(new)
            return self.traced.finish(writes, given, outputs[len(tracked) :])

        call = next(prepared.passes.calls)
        pull = functools.partial(
            _pull, prepared, len(ranks.coordinates), call, key, None if rehearsal else writes
        )
        if not rehearsal:  # autograd gives no edge to a tensor that does not require gradients yet
            self.traced.set_grad_flags(given, to=True)
        return Finished(
            outputs, rebuild, pull, edges, (*[True] * len(tracked), *captured.differentiable), saved
        )

    def _prepare(self, ranks: Ranks, inputs: Sequence[Tensor]) -> _Prepared:
        entry, captured, passes = self.entry, self.entry.captured, self.entry.passes(ranks)
        if self._prepared is None or self._prepared.passes is not passes:
            slots, last, wrt = entry.schedule.outputs, len(inputs), captured.pullback.wrt
            returned = [*captured.tracked, *range(len(slots))[captured.results]]
            changed = [self._like(inputs[captured.mutated[at]], ranks, slots[at]) for at in captured.tracked]
            self._prepared = _Prepared(
                passes,
                self._splitters(ranks, inputs),
                changed + self._joiners(ranks),
                list(map(returned.index, captured.pullback.seeds)),
                [
                    (
                        at - last + (captured.random and at < len(captured.hidden)),
                        self._like(inputs[at], ranks, slot),
                    )
                    for at, slot in zip(wrt, slots[captured.results.stop :])
                ],
                range(len(wrt) - captured.state.stored_in_backward, len(wrt)),
                entry.plan,
            )
        return self._prepared

    def _like(self, x: Tensor, ranks: Any, slot: Slot) -> Joiner:
        meta, device = self.entry.graph.values[slot.value], x.device
        if isinstance(ranks, SimulatedRanks):
            join = ranks.joiner(meta, slot.layout)
            return join if device == meta.device else lambda pieces: join(pieces).to(device)
        # These import DTensor.
        from funcpar.runtime.parameters.optimizers import watch_optimizers
        from funcpar.runtime.redistribute import joiner_like

        watch_optimizers()
        return joiner_like(x, ranks, meta, slot.layout)


def _pull(
    prepared: _Prepared,
    ranks: int,
    call: int,
    key: tuple[int, int],
    writes: CallWrites | None,
    saved: list[Tensor],
    cotangents: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Gradients:
    if writes:
        writes.before_backward()
    pieces = [saved[at : at + ranks] for at in range(0, prepared.passes.halves.saved * ranks, ranks)]
    saved.clear()
    flags = (-at <= len(wanted) and wanted[at] for at, _ in prepared.gradients)
    chosen = tuple(itertools.compress(itertools.count(), flags)) + tuple(prepared.stored)
    gradients: Gradients = [None] * len(wanted)
    try:
        with torch.no_grad(), no_autocast(), drawing_from(key):
            found = prepared.passes.backward(call, pieces, [cotangents[at] for at in prepared.seeds], chosen)
            for number in list(found):
                at, join = prepared.gradients[number]
                gradients[at] = join(found.pop(number))  # joining may copy
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise explained(error, prepared.plan, simulated=ranks > 1) from None
        raise
    places = [prepared.gradients[number][0] for number in prepared.stored]
    if writes and places:
        prepared.passes.settle()
        writes.backward([gradients[at] for at in places], not keeps_graph())
    for at in places:
        gradients[at] = None
    return gradients
