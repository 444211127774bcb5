"""`Executable`: a plan's programs, with the functions that get one kind of call's tensors in and out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from funcpar._torch.memory import without_base
from funcpar.api.planning.planned import Planned
from funcpar.api.running.programs import Programs
from funcpar.core.numbering import first_positions
from funcpar.ir.signature import GraphOutput, OutputRole, Signature
from funcpar.runtime import Pieces, Ranks
from funcpar.runtime.ranks import Key

Splitter = Callable[[Tensor], Pieces]
"""Cuts one of the caller's tensors into the pieces that the programs take."""
Joiner = Callable[[Pieces], Tensor]
"""Makes a tensor for the caller from the pieces that a program returns."""


@dataclass(frozen=True, eq=False)
class Executable:
    """All that is needed to run a plan on some ranks, for tensors of given types and placements."""

    planned: Planned
    ranks: Ranks
    programs: Programs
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
    planned: Planned, ranks: Ranks, programs: Programs, tensors: Sequence[Tensor]
) -> Executable:
    """The executable for calls whose tensors are like these. Every rank must call it at the same point."""
    signature, schedule, graph = planned.signature, planned.plan.schedule, planned.graph
    inputs = graph_inputs(signature, tensors, random_key=(0, 0))
    splitters = [
        ranks.splitter(x, graph.values[value], layout) for x, (value, layout) in zip(inputs, schedule.inputs)
    ]

    def joiner_like_input(output: GraphOutput) -> Joiner:
        assert output.input
        value, layout = schedule.outputs[output.position]
        return ranks.joiner_like(inputs[output.input.position], graph.values[value], layout)

    recorded_updates = [each for each in signature.updates if each.requires_grad and signature.has_backward]
    node_outputs = (*signature.results, *recorded_updates)
    joiners = [_result_joiner(result, planned, ranks) for result in signature.results]
    joiners += map(joiner_like_input, recorded_updates)

    if signature.has_backward:  # each output must be a tensor of its own, since only some get a `grad_fn`
        joiners = list(map(_detaching, joiners))
        first_occurrences = list(range(len(node_outputs)))
    else:
        first_occurrences = first_positions([schedule.outputs[each.position] for each in node_outputs])
    return Executable(
        planned=planned,
        ranks=ranks,
        programs=programs,
        splitters=tuple(splitters),
        direct_updates=tuple(each for each in signature.updates if each not in recorded_updates),
        node_outputs=node_outputs,
        joiners=tuple(joiners),
        first_occurrences=tuple(first_occurrences),
        gradient_joiners=tuple(map(joiner_like_input, signature.backward_outputs)),
    )


def graph_inputs(signature: Signature, tensors: Sequence[Tensor], random_key: Key) -> list[Tensor]:
    """A graph's forward inputs: a call's tensors, and its random key if the graph takes one."""
    inputs = list(tensors)
    if signature.random_key:
        inputs.insert(signature.random_key.position, torch.tensor(random_key, device="cpu"))
    return inputs


def _result_joiner(result: GraphOutput, planned: Planned, ranks: Ranks) -> Joiner:
    """A replicated result is a plain tensor if a module returns it, or if it goes into Python state."""
    value, layout = planned.plan.schedule.outputs[result.position]
    may_be_plain = planned.query.function.options.wants_whole or result.role is OutputRole.STORED
    if may_be_plain and layout.is_replicated:
        return lambda pieces: without_base(pieces[0])
    return ranks.joiner(planned.graph.values[value], layout, planned.graph.strides[value])


def _detaching(join: Joiner) -> Joiner:
    return lambda pieces: join([x.detach() for x in pieces])
