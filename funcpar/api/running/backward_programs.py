"""Runs the backward half of a plan, with a program for each set of cotangents and gradients that occurs."""

import enum
import functools
import hashlib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.transforms import is_legacy_batch
from funcpar._torch.wrappers import local_of
from funcpar.api.planning.planned import Planned
from funcpar.api.running.lowered import Lowered
from funcpar.api.running.modes import checking_values
from funcpar.errors import CaptureError
from funcpar.ir.graph import Graph
from funcpar.ir.schedule import Schedule, Slot
from funcpar.ir.sizes import Resized
from funcpar.ir.timeline import Timeline, TimelineSettings, arrange
from funcpar.lower.halves import Pass, cut, specialised
from funcpar.lower.reductions import (
    Reduction,
    adding_earlier_terms,
    only_reducing,
    reductions_of,
    returning_terms,
)
from funcpar.ops.value_check import ValueCheck
from funcpar.rules.reshard import local_bytes
from funcpar.rules.widening import piece_dtype
from funcpar.runtime import CallHeader, Pieces, Ranks, is_dtensor
from funcpar.runtime.origins import mark_memory
from funcpar.runtime.ranks import nothing


class Stage(enum.Enum):
    """What a pass does with the terms of the gradients whose sum over ranks is put off."""

    FIRST = enum.auto()
    """It returns its terms."""
    MIDDLE = enum.auto()
    """It adds the earlier passes' terms to its own, and returns those."""
    LAST = enum.auto()
    """It adds the earlier passes' terms to its own, and sums them."""
    ALONE = enum.auto()
    """It does nothing but sum the earlier passes' terms."""


class Variant(NamedTuple):
    """Which of a graph's cotangents a backward pass has, and which of its gradients are asked for."""

    has_cotangent: tuple[bool, ...]
    wanted: tuple[int, ...]
    """Indices in `Signature.backward_outputs`."""
    put_off: tuple[int, ...] = ()
    """Those of `wanted` to which `stage` applies."""
    stage: Stage | None = None


class BackwardPrograms:
    """Cuts a plan into its two halves, and loads each variant of the backward half on its first use."""

    def __init__(self, planned: Planned, ranks: Ranks) -> None:
        self._planned = planned
        self._ranks = ranks
        self._settings = planned.timeline.tasks.settings._replace(
            pauses_after_forward=False, forward_only=frozenset()
        )
        self._loaded: dict[Variant, tuple[Lowered, Pass]] = {}
        self.halves = halves = cut(planned.plan.schedule, planned.graph)
        self._plain_pass = functools.cache(
            lambda has_cotangent, wanted: specialised(halves, planned.graph, has_cotangent, wanted)
        )
        self._term_sizes: dict[Variant, dict[int, int]] = {}

    def lowered_forward(self) -> Lowered:
        """The forward half."""
        # A loop still holds the last call's results, which take as much memory as their cotangents will.
        planned, schedule = self._planned, self._planned.plan.schedule
        cotangents = [schedule.inputs[each.position] for each in planned.signature.cotangents]
        timeline = self._arranged(self.halves.forward, planned.graph, self._settings, cotangents)
        planned.size_range.watch(timeline, cotangents)
        return Lowered(planned, self._ranks, timeline)

    def term_sizes(self, variant: Variant) -> dict[int, int]:
        """The bytes of a rank's term of each gradient whose sum over ranks can be put off."""
        plain = Variant(variant.has_cotangent, variant.wanted)
        if plain not in self._term_sizes:
            backward, grid = self._plain_pass(plain.has_cotangent, plain.wanted), self._settings.grid
            self._term_sizes[plain] = {
                gradient: local_bytes(backward.graph.values[term.value], term.layout, grid)
                for gradient, term, _ in reductions_of(backward)
            }
        return self._term_sizes[plain]

    def run(
        self,
        call_number: int,
        resized: Resized,
        variant: Variant,
        saved: list[Pieces],
        cotangents: list[Tensor],
        terms: list[Pieces],
        checks: Sequence[ValueCheck],
    ) -> dict[int, Pieces]:
        """Runs one backward pass on all ranks, and returns the wanted outputs that are not zero, by index.

        Args:
            call_number: Tells the forward pass that this belongs to from all others.
            resized: The plan at that pass's sizes.
            saved: What that pass saved. The list is emptied, so that each value is freed after its last use.
            cotangents: Those that the variant has.
            terms: Earlier passes' terms, if the variant's stage takes any. This list is emptied too.
            checks: The checks of values in the forward pass's trace, some of which this pass may make.
        """

        def run(*_: Any) -> dict[int, Pieces]:
            lowered, backward = self._load(variant)
            program, inputs = lowered.at(resized), saved
            for x, (value, layout) in zip(cotangents, backward.schedule.inputs[self.halves.saved :]):
                split = self._ranks.splitter(x, resized.meta(backward.graph.values[value]), layout)
                inputs.append(split(x))
            inputs += [self._zeros(slot, resized) for slot in backward.zeros] + terms
            terms.clear()
            with checking_values(checks, self._ranks):
                outputs = program(inputs)
            return self._by_gradient(backward, outputs)

        # There is neither a key nor a plan to take from rank 0, so the pass never has to start over.
        no_search: Any = nothing
        return self._ranks.call(self._header(call_number, variant, cotangents), no_search, run)

    def reduce(self, variant: Variant, resized: Resized, terms: list[Pieces]) -> dict[int, Pieces]:
        """Runs a variant of the stage `ALONE`. The ranks must have agreed to."""
        lowered, backward = self._load(variant)
        return self._by_gradient(backward, lowered.at(resized)(terms))

    def _by_gradient(self, backward: Pass, outputs: list[Pieces]) -> dict[int, Pieces]:
        for index in backward.shared:  # optimizers and clipping change a gradient in place
            outputs[index] = [x.clone() for x in outputs[index]]
        has_other_processes = len(self._ranks.coordinates) < self._planned.query.function.mesh.size
        if has_other_processes:
            for number, (piece,) in zip(backward.gradients, outputs):
                mark_memory(piece, f"gradient {number} of a backward pass")
        return dict(zip(backward.gradients, outputs))

    def _load(self, variant: Variant) -> tuple[Lowered, Pass]:
        if variant in self._loaded:
            return self._loaded[variant]
        schedule, signature = self._planned.plan.schedule, self._planned.signature
        backward = _at_stage(self._plain_pass(variant.has_cotangent, variant.wanted), variant)
        inputs = backward.schedule.inputs
        released = frozenset(index for index, slot in enumerate(inputs) if slot not in self.halves.held)

        callers_slots = {schedule.inputs[each.position] for each in signature.forward_inputs}
        callers_slots |= {schedule.outputs[each.position] for each in signature.forward_outputs}
        held = callers_slots.difference(inputs)
        timeline = self._arranged(
            backward.schedule, backward.graph, self._settings._replace(released=released), held
        )
        if variant.stage is None:  # terms are held only at the sizes at which they fit
            self._planned.size_range.watch(timeline, held)
        self._loaded[variant] = Lowered(self._planned, self._ranks, timeline), backward
        return self._loaded[variant]

    def _arranged(
        self, half: Schedule, graph: Graph, settings: TimelineSettings, held: Collection[Slot]
    ) -> Timeline:
        """Orders a half that runs while the caller holds some tensors which it does not read."""
        held_bytes = sum(local_bytes(graph.values[value], layout, settings.grid) for value, layout in held)
        return arrange(half, graph, settings._replace(memory_limit=settings.memory_limit - held_bytes))

    def _zeros(self, slot: Slot, resized: Resized) -> Pieces:
        meta = self._planned.graph.values[slot.value]
        zero = torch.zeros((), dtype=piece_dtype(meta, slot.layout), device=meta.device)
        # In a loop, the first turn's slice is the largest, and the others are cut from it.
        shapes = [resized.piece_shape(meta, slot.layout, (*each, 0)) for each in self._ranks.coordinates]
        return [zero.expand(shape) for shape in shapes]

    def _header(self, call_number: int, variant: Variant, cotangents: list[Tensor]) -> CallHeader:
        """Each rank has worked out its cotangents alone, so they are compared as a call's arguments are."""
        given = itertools.compress(self._planned.signature.cotangents, variant.has_cotangent)
        outputs = [each.cotangent_of for each in given]
        _check_cotangents(cotangents, outputs, self._planned.query.traced.captured.needed_cotangents)

        placements: list[Any] = []
        replicated = []
        for output, x in zip(outputs, cotangents):
            subject = f"The cotangent of output {output}, of shape {list(x.shape)},"
            if not is_dtensor(x):
                placements.append(None)
                replicated.append((subject, x))
                continue
            placements.append(x.placements)  # type: ignore[attr-defined]
            if all(placement.is_replicate() for placement in x.placements):  # type: ignore[attr-defined]
                replicated.append((subject, local_of(x)))

        text = repr((self._planned.graph.fingerprint, call_number, variant, placements))
        return CallHeader(
            fingerprint=hashlib.sha256(text.encode()).hexdigest(),
            agreed=1 if variant in self._loaded else 0,
            key=(0, 0),
            plain=replicated,
            shapes=lambda: [f"a backward pass from the outputs {outputs} of call {call_number}"],
            is_backward=True,
        )


def _at_stage(backward: Pass, variant: Variant) -> Pass:
    def reductions(backward: Pass) -> list[Reduction]:
        return [each for each in reductions_of(backward) if each.gradient in variant.put_off]

    if variant.stage is Stage.ALONE:
        return only_reducing(backward, reductions(backward))
    if variant.stage in (Stage.MIDDLE, Stage.LAST):
        backward = adding_earlier_terms(backward, reductions(backward))
    if variant.stage in (Stage.FIRST, Stage.MIDDLE):
        backward = returning_terms(backward, reductions(backward))
    return backward


def _check_cotangents(
    cotangents: Sequence[Tensor], outputs: Sequence[int | None], needed: Iterable[frozenset[int]]
) -> None:
    """Raises unless the cotangents of these outputs include one of each set that is `needed`."""
    if any(map(is_legacy_batch, cotangents)):
        raise CaptureError(
            "is_grads_batched=True and vectorize=True cannot go through a sharded function. Use "
            "torch.func.jacrev, or torch.vmap around torch.autograd.grad."
        )
    if any(each.isdisjoint(outputs) for each in needed):
        raise CaptureError(
            "A custom backward in the sharded function returns a gradient that no cotangent goes into, "
            "and this backward pass does not reach it. Detach the results that you do not differentiate."
        )
