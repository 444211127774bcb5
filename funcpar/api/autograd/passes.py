"""Runs the two halves of a plan that has a backward pass."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.transforms import is_legacy_batch
from funcpar._torch.wrappers import local_of
from funcpar.capture import Captured
from funcpar.core.layout import local_shape
from funcpar.errors import CaptureError
from funcpar.ir.schedule import Schedule, Slot
from funcpar.ir.timeline import Setting, Timeline, arrange
from funcpar.lower.halves import Pass, cut, specialised
from funcpar.rules.reshard import local_bytes
from funcpar.rules.widening import piece_dtype
from funcpar.runtime import CallHeader, Pieces, Program, Ranks, is_dtensor
from funcpar.runtime.origins import mark_memory
from funcpar.runtime.ranks import nothing


class Passes:
    """Forward's program, and a backward program for each choice of cotangents and gradients so far."""

    def __init__(
        self,
        ranks: Ranks,
        captured: Captured,
        schedule: Schedule,
        timeline: Timeline,
        load: Callable[[Ranks, Timeline], Program],
    ) -> None:
        self._ranks, self._load, self._pullback = ranks, load, captured.pullback
        self._graph = timeline.tasks.graph
        self._setting = timeline.tasks.setting._replace(pauses=False, forward_only=frozenset())
        self.halves = cut(schedule, self._graph, captured)
        self._arguments_and_results = {
            *schedule.inputs[: captured.arguments.stop],
            *schedule.outputs[: captured.results.stop],
        }
        # A loop still holds the last call's results, which take as much as their cotangents will.
        setting = self._with_room_for(schedule.inputs[captured.arguments.stop :])
        self.forward = load(ranks, arrange(self.halves.forward, self._graph, setting))
        self._backward: dict[tuple[tuple[bool, ...], tuple[int, ...]], tuple[Program, Pass]] = {}
        self.calls = iter(lambda: ranks.call_number, None)
        """Gives the number of the forward call that is running."""

    def backward(
        self, call: int, saved: list[Pieces], cotangents: Sequence[Tensor | None], wanted: tuple[int, ...]
    ) -> dict[int, Pieces]:
        """Takes a cotangent or None for each seed, and empties `saved`. A gradient of zero is left out."""
        given = tuple(x is not None for x in cotangents)
        present = [x for x in cotangents if x is not None]
        header = self._greeting(call, given, present, wanted)
        # There is neither a key nor a plan to take from rank 0, so the pass never has to start over.
        no_plan: Any = nothing
        return self._ranks.call(header, no_plan, lambda *_: self._run(saved, given, present, wanted))

    def _run(
        self, saved: list[Pieces], given: tuple[bool, ...], present: list[Tensor], wanted: tuple[int, ...]
    ) -> dict[int, Pieces]:
        if (given, wanted) not in self._backward:
            found = specialised(self.halves, self._graph, given, wanted)
            inputs = enumerate(found.schedule.inputs)
            released = frozenset(at for at, slot in inputs if slot not in self.halves.held)
            unread = self._arguments_and_results.difference(found.schedule.inputs)
            setting = self._with_room_for(unread)._replace(released=released)
            program = self._load(self._ranks, arrange(found.schedule, found.graph, setting))
            self._backward[given, wanted] = program, found
        program, (graph, schedule, zeros, gradients, shared) = self._backward[given, wanted]

        for x, (value, layout) in zip(present, schedule.inputs[self.halves.saved :]):
            saved.append(self._ranks.splitter(x, graph.values[value], layout)(x))
        saved += map(self._zeros, zeros)
        outputs = program(saved)
        for at in shared:  # optimizers and clipping change a gradient in place
            outputs[at] = [x.clone() for x in outputs[at]]
        if len(self._ranks.coordinates) < math.prod(self._setting.grid):
            for number, (piece,) in zip(gradients, outputs):
                mark_memory(piece, f"gradient {number} of a backward pass")
        return dict(zip(gradients, outputs))

    def settle(self) -> None:
        """Raises if the pass failed on another rank."""
        self._ranks.settle()

    def _with_room_for(self, slots: Iterable[Slot]) -> Setting:
        """The setting for a half that runs while the caller holds these tensors, which it does not read."""
        held = sum(local_bytes(self._graph.values[x], layout, self._setting.grid) for x, layout in slots)
        return self._setting._replace(memory_limit=self._setting.memory_limit - held)

    def _zeros(self, slot: Slot) -> Pieces:
        meta, grid = self._graph.values[slot.value], self._setting.grid
        zero = torch.zeros((), dtype=piece_dtype(meta, slot.layout), device=meta.device)
        return [zero.expand(local_shape(meta.shape, slot.layout, grid, at)) for at in self._ranks.coordinates]

    def _greeting(
        self, call: int, given: tuple[bool, ...], present: list[Tensor], wanted: tuple[int, ...]
    ) -> CallHeader:
        """Each rank has worked out its cotangents alone, so they are compared like arguments."""
        seeds = list(itertools.compress(self._pullback.seeds, given))
        if any(map(is_legacy_batch, present)):
            raise CaptureError(
                "is_grads_batched=True and vectorize=True cannot go through a sharded function. Use "
                "torch.func.jacrev, or torch.vmap around torch.autograd.grad."
            )
        if any(each.isdisjoint(seeds) for each in self._pullback.needed):
            raise CaptureError(
                "A custom backward in the sharded function returns a gradient that no cotangent goes into, "
                "and this backward pass does not reach it. Detach the results that you do not differentiate."
            )
        placements = [is_dtensor(x) and x.placements for x in present]  # type: ignore[attr-defined]
        text = repr((self._graph.fingerprint, call, given, wanted, placements))
        whole = [
            (f"The cotangent of output {at}, of shape {list(x.shape)},", local_of(x) if placed else x)
            for at, x, placed in zip(seeds, present, placements)
            if not placed or all(placement.is_replicate() for placement in placed)
        ]
        return CallHeader(
            hashlib.sha256(text.encode()).hexdigest(),
            int((given, wanted) in self._backward),
            (0, 0),
            whole,
            lambda: [f"a backward pass from the outputs {seeds} of call {call}"],
        )
