"""Turns a trace into steps: prices each op by its row, and charges backward ops to their forward ones."""

import bisect
import functools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from funcpar._torch.ops import is_mutable
from funcpar._torch.profiling import ACCUMULATES
from funcpar.capture.rewrites import REWRITES
from funcpar.core.hardware import PRESETS
from funcpar.core.meta import Meta
from funcpar.report.profiling.steps import ACTIVATION, BUFFER, PARAMETER, Block, Step
from funcpar.report.profiling.trace import Event, Trace
from funcpar.rules import conventions
from funcpar.rules.interpreter import expand, work
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call


class _Price(NamedTuple):
    flops: float
    view: bool
    known: bool


def _price(call: Call) -> _Price:
    if call.op in conventions.FLOPS:
        return _Price(conventions.FLOPS[call.op](call), False, True)
    bound = bind_call(call)
    if call.op.is_view or (bound.rule and bound.rule.view):
        return _Price(0, True, True)
    (whole,) = expand(bound, (1,))
    known = bound.rule is not None or call.op in REWRITES
    return _Price(work(bound, whole, (1,), PRESETS["cpu"]).flops, False, known)


def steps_of(trace: Trace) -> list[Step]:
    return _Ledger(trace).steps()


class _Ledger:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._price = trace, functools.cache(_price)
        self._blocks: dict[int, Block] = {}
        self._forward: list[tuple[Event, Step]] = []
        self._backward: dict[int, list[Event]] = defaultdict(list)
        for x in trace.given:
            self._block(x.stand_in).kind = PARAMETER if isinstance(x.real, nn.Parameter) else ACTIVATION
        for x in trace.hidden:
            trained = isinstance(x.real, nn.Parameter) or x.real.requires_grad
            self._block(x.stand_in).kind = PARAMETER if trained else BUFFER

    def _block(self, x: Tensor) -> Block:
        if id(x) not in self._blocks:
            self._blocks[id(x)] = Block(Meta.of(x))
        return self._blocks[id(x)]

    def _is_view(self, event: Event) -> bool:
        return self._price(event.call).view

    def steps(self) -> list[Step]:
        trace = self._trace
        for event in trace.events:
            if self._is_view(event) and event.operands:
                self._blocks.update((id(y), self._block(event.operands[0])) for y in event.results)
        for kind, tensors in ((PARAMETER, trace.scopes.parameters), (BUFFER, trace.scopes.buffers)):
            for x in tensors:
                self._block(x).kind = kind
        for event in trace.events:
            if event.backward:
                if event.node != ACCUMULATES:
                    self._backward[event.node].append(event)
            elif not self._is_counter(event):
                self._forward.append((event, self._step(event)))
        for y in trace.results:
            self._block(y).returned = True
        # A linear layer makes a matrix and returns a view of it, whose shape is the one that users know.
        for y in reversed([*trace.scopes.returned, *trace.results]):
            if (block := self._block(y)).made is not None and block.meta.numel == y.numel():
                block.meta = Meta.of(y)
        self._charge_backward()
        return [step for _, step in self._forward if step.writes or step.flops or step.backward_flops]

    def _is_counter(self, event: Event) -> bool:
        """Such as batch norm's `num_batches_tracked += 1`, which is no part of the layer's cost."""
        return all(x.ndim == 0 and not x.is_floating_point() for x in event.operands + event.results) and any(
            self._block(x).kind == BUFFER for x in event.operands
        )

    def _step(self, event: Event) -> Step:
        price, number = self._price(event.call), len(self._forward)
        step = Step(number, event.op, event.modules, [], [], price.flops)
        if price.view:
            return step
        step.reads, writes = [*map(self._block, event.operands)], [*map(self._block, event.results)]
        for block in step.reads:
            block.readers.append(number)
        for block in writes:
            block.made = block.made if block in step.reads else number
        for at in conventions.STATISTICS.get(event.op, ()):
            writes[at].statistic = True
            if event.op in conventions.PER_CHANNEL:
                writes[at].meta = replace(writes[at].meta, shape=event.call.input.shape[1:2])
        step.writes = [block for block in writes if block.meta.numel]
        step.without_rule = set() if price.known else {event.call.op}
        return step

    def _charge_backward(self) -> None:
        users: dict[Block, set[int]] = defaultdict(set)
        for node, events in self._backward.items():
            for x in (x for event in events if not self._is_view(event) for x in event.operands):
                users[self._block(x)].add(node)
        inputs = {self._block(x.stand_in) for x in (*self._trace.given, *self._trace.hidden)}
        nodes = [event.node for event, _ in self._forward]
        for node, events in self._backward.items() if nodes else ():
            # A node that autograd makes between two ops, as for a write to a view, belongs to the earlier.
            at = bisect.bisect_left(nodes, node)
            _, step = self._forward[at if nodes[at : at + 1] == [node] else max(at - 1, 0)]
            for event in events:
                if self._is_view(event):
                    continue
                if conventions.is_counted(event.op, step.op):
                    step.backward_flops += self._price(event.call).flops
                step.without_rule |= set() if self._price(event.call).known else {event.call.op}
                step.kept += [
                    b for b in map(self._block, event.operands) if b.made is not None or b in inputs
                ]
                step.scratch += [
                    block
                    for block in map(self._block, event.results)
                    if users[block] == {node} and not is_mutable(event.op) and not block.returned
                ]
        for event, step in self._forward:
            step.gradients = [self._block(x) for x in self._differentiated(event)]

    def _differentiated(self, event: Event) -> list[Tensor]:
        reached = self._trace.reached
        if event.node not in (self._backward if reached is None else reached) or self._is_view(event):
            return []
        tracked = event.tracked + (event.operands[:1] if event.op in conventions.PER_CHANNEL else [])
        if reached is not None:
            return tracked
        # Under `torch.func` no tensor says that it requires a gradient, but backward makes one of its size.
        sizes = {y.numel() for each in self._backward[event.node] for y in each.results}
        return tracked + [x for x in event.operands if x.is_floating_point() and x.numel() in sizes]
