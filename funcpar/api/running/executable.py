"""`Executable`: a plan's programs, with the functions that get one kind of call's tensors in and out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcpar._torch.memory import without_base
from funcpar.api.planning.planned import Planned
from funcpar.api.running.lowered import SizedProgram
from funcpar.api.running.programs import Programs
from funcpar.core.meta import Meta
from funcpar.core.numbering import first_positions
from funcpar.ir.signature import GraphInput, GraphOutput, OutputRole, Signature
from funcpar.ir.sizes import Resized
from funcpar.runtime import Pieces, Ranks
from funcpar.runtime.ranks import Key

Splitter = Callable[[Tensor], Pieces]
"""Cuts one of the caller's tensors into the pieces that the programs take."""
Joiner = Callable[[Pieces], Tensor]
"""Makes a tensor for the caller from the pieces that a program returns."""


@dataclass(frozen=True, eq=False)
class Executable:
    """All that is needed to run a plan on some ranks, for tensors of given types, sizes and placements."""

    planned: Planned
    ranks: Ranks
    programs: Programs
    resized: Resized
    """The plan at the sizes of those tensors."""
    forward: SizedProgram
    splitters: tuple[Splitter, ...]
    """One for each of the graph's forward inputs."""
    direct_updates: tuple[GraphOutput, ...]
    """The updates that are written straight into their inputs."""
    node_outputs: tuple[GraphOutput, ...]
    """The outputs of the call's autograd node: the results, then the other updates. Those are copied into
    their inputs afterwards, so that autograd records it."""
    joiners: tuple[Joiner, ...]
    """One for each of `node_outputs`."""
    first_occurrences: tuple[int, ...]
    """For each of `node_outputs`, the index of the first that is to be the very same tensor."""
    gradient_joiners: tuple[Joiner, ...]
    """One for each of the graph's backward outputs."""


def make_executable(
    planned: Planned, ranks: Ranks, programs: Programs, tensors: Sequence[Tensor], resized: Resized
) -> Executable:
    """The executable for calls whose tensors are like these. Every rank must call it at the same point."""
    signature, schedule = planned.signature, planned.plan.schedule
    recorded_updates = [each for each in signature.updates if each.requires_grad and signature.has_backward]
    node_outputs = (*signature.results, *recorded_updates)
    if signature.has_backward:  # each output must be a tensor of its own, since only some get a `grad_fn`
        first_occurrences = list(range(len(node_outputs)))
    else:
        first_occurrences = first_positions([schedule.outputs[each.position] for each in node_outputs])

    boundary = _Boundary(planned, ranks, tensors, resized)
    return Executable(
        planned=planned,
        ranks=ranks,
        programs=programs,
        resized=resized,
        forward=programs.forward.at(resized),
        splitters=tuple(map(boundary.splitter, signature.forward_inputs)),
        direct_updates=tuple(each for each in signature.updates if each not in recorded_updates),
        node_outputs=node_outputs,
        joiners=tuple(map(boundary.joiner, node_outputs)),
        first_occurrences=tuple(first_occurrences),
        gradient_joiners=tuple(map(boundary.joiner_like_input, signature.backward_outputs)),
    )


def executable_at(executable: Executable, tensors: Sequence[Tensor], resized: Resized) -> Executable:
    """The executable for other values of the symbolic sizes. It keeps all that does not depend on them."""
    planned, signature, graph = executable.planned, executable.planned.signature, executable.planned.graph
    boundary = _Boundary(planned, executable.ranks, tensors, resized)

    splitters = list(executable.splitters)
    for each in signature.forward_inputs:
        if graph.values[each.position].symbolic_shape:
            splitters[each.position] = boundary.splitter(each)

    def renewed(
        joiners: Sequence[Joiner], outputs: Sequence[GraphOutput], make: Callable[[GraphOutput], Joiner]
    ) -> tuple[Joiner, ...]:
        return tuple(
            make(output) if graph.values[graph.outputs[output.position]].symbolic_shape else joiner
            for joiner, output in zip(joiners, outputs)
        )

    return replace(
        executable,
        resized=resized,
        forward=executable.programs.forward.at(resized),
        splitters=tuple(splitters),
        joiners=renewed(executable.joiners, executable.node_outputs, boundary.joiner),
        gradient_joiners=renewed(
            executable.gradient_joiners, signature.backward_outputs, boundary.joiner_like_input
        ),
    )


class _Boundary:
    """Makes the functions that take one call's tensors into a plan's programs, and out of them."""

    def __init__(self, planned: Planned, ranks: Ranks, tensors: Sequence[Tensor], resized: Resized) -> None:
        self._planned = planned
        self._schedule = planned.plan.schedule
        self._ranks = ranks
        self._resized = resized
        self._inputs = graph_inputs(planned.signature, tensors, random_key=(0, 0))

    def splitter(self, graph_input: GraphInput) -> Splitter:
        value, layout = self._schedule.inputs[graph_input.position]
        return self._ranks.splitter(self._inputs[graph_input.position], self._meta(value), layout)

    def joiner(self, output: GraphOutput) -> Joiner:
        """The joiner for an output of the call's autograd node."""
        is_update = output.role is OutputRole.UPDATE
        join = self.joiner_like_input(output) if is_update else self._result_joiner(output)
        if self._planned.signature.has_backward:
            return lambda pieces: join([x.detach() for x in pieces])
        return join

    def joiner_like_input(self, output: GraphOutput) -> Joiner:
        assert output.input
        value, layout = self._schedule.outputs[output.position]
        return self._ranks.joiner_like(self._inputs[output.input.position], self._meta(value), layout)

    def _result_joiner(self, result: GraphOutput) -> Joiner:
        """A replicated result is a plain tensor if a module returns it, or if it goes into Python state."""
        value, layout = self._schedule.outputs[result.position]
        may_be_plain = self._planned.query.function.options.wants_whole or result.role is OutputRole.STORED
        if may_be_plain and layout.is_replicated:
            return lambda pieces: without_base(pieces[0])
        return self._ranks.joiner(self._meta(value), layout, self._planned.graph.strides[value])

    def _meta(self, value: int) -> Meta:
        return self._resized.meta(self._planned.graph.values[value])


def graph_inputs(signature: Signature, tensors: Sequence[Tensor], random_key: Key) -> list[Tensor]:
    """A graph's forward inputs: a call's tensors, and its random key if the graph takes one."""
    inputs = list(tensors)
    if signature.random_key:
        inputs.insert(signature.random_key.position, torch.tensor(random_key, device="cpu"))
    return inputs
