"""Lets a loop of forward take in its part of a backward pass that would only come later.

A loop saves no memory if all its slices must be kept for backward. But if backward starts from one number,
the loss's gradient, and is linear in it, it can start from 1 before that number is known. What it has made by
the end of the loop is multiplied by the number later.
"""

import dataclasses
import functools
from collections.abc import Collection

import torch

from funcpar._torch.ops import argument_values
from funcpar.core.meta import Meta
from funcpar.ir.graph import BACKWARD, FORWARD, Graph, Node
from funcpar.ir.loops.placement import is_loop, place_nodes
from funcpar.ir.loops.slicing import Slicing
from funcpar.ir.passes import GraphBuilder, reading
from funcpar.rules.binding import Bound, bind
from funcpar.rules.notation import Call, Rule
from funcpar.rules.proportions import proportional_groups
from funcpar.rules.tables import bind_call

aten = torch.ops.aten

_SCALING = Rule("... -> ...", linear=["self"])
"""A rank may scale its own term of a gradient, which leaves the sum to backward, and so to `no_sync`."""


def starts_from_one_number(graph: Graph) -> bool:
    """Returns whether the graph has a later backward pass, whose only cotangent is a scalar."""
    cotangents = graph.signature.cotangents
    return len(cotangents) == 1 and graph.values[cotangents[0].position].ndim == 0


def early_nodes(graph: Graph, slicing: Slicing) -> frozenset[int]:
    """Returns the nodes of backward that run by the end of forward's last loop, or none if they cannot."""
    if not starts_from_one_number(graph):
        return frozenset()
    depths = place_nodes(graph, slicing, pauses=False).depths
    of_forward = [depth for node, depth in zip(graph.nodes, depths) if node.phase == FORWARD]
    last_loop = min(filter(is_loop, of_forward), default=None)
    if last_loop is None:
        return frozenset()
    early = [
        number
        for number, (node, depth) in enumerate(zip(graph.nodes, depths))
        if node.phase != FORWARD and depth >= last_loop
    ]
    return frozenset(early if _can_be_scaled_later(graph, early) else ())


def with_early_backward(graph: Graph, slicing: Slicing) -> Graph:
    """Returns the graph in which `early_nodes` are a part of forward."""
    early = early_nodes(graph, slicing)
    if not early:
        return graph
    builder = GraphBuilder(graph)
    cotangent = graph.signature.cotangents[0].position
    number_meta, one = graph.values[cotangent], builder.add_value_like(cotangent)
    builder.nodes += [node for node in graph.nodes if node.phase == FORWARD]
    builder.nodes.append(Node(_one(number_meta), _one(number_meta).call, (), (one,), FORWARD))

    unscaled: dict[int, Node] = {}  # each value that comes from the 1, with the node that makes it
    for number in sorted(early):
        node = graph.nodes[number]
        builder.nodes.append(reading(node, {cotangent: one})._replace(phase=FORWARD))
        if any(value == cotangent or value in unscaled for value in node.operands):
            unscaled.update(dict.fromkeys(node.results, node))

    scaled: dict[int, int] = {}

    def add_scaling(values: Collection[int]) -> None:
        for value in values:
            if value in unscaled and value not in scaled:
                bound, origin = _scaling(graph.values[value], number_meta), unscaled[value].origin
                scaled[value] = builder.add_value_like(value)
                builder.nodes.append(
                    Node(bound, bound.call, (value, cotangent), (scaled[value],), BACKWARD, origin)
                )

    for number, node in enumerate(graph.nodes):
        if node.phase != FORWARD and number not in early:
            add_scaling(node.operands)
            builder.nodes.append(reading(node, scaled))
    add_scaling(graph.outputs)
    return builder.finish([scaled.get(value, value) for value in graph.outputs])


def _can_be_scaled_later(graph: Graph, numbers: Collection[int]) -> bool:
    """Returns whether all that these nodes make of the cotangent is proportional to it."""
    cotangent = graph.signature.cotangents[0].position
    proportional = {cotangent}
    zeros: set[int] = set()
    for node in graph.nodes:
        if _makes_zeros(node) or (node.is_view and node.operands[0] in zeros):
            zeros.update(node.results)
    for node in map(graph.nodes.__getitem__, numbers):
        varying = {index for index, value in enumerate(node.operands) if value in proportional}
        if not varying:
            continue
        either = varying | {index for index, value in enumerate(node.operands) if value in zeros}
        is_linear = any(varying <= group <= either for group in proportional_groups(node.bound_rule))
        if not (is_linear or node.is_view):
            return False
        proportional.update(node.results)

    def can_be_scaled(meta: Meta) -> bool:
        # A loss is scaled up just so that its float16 gradients do not underflow.
        if meta.dtype == torch.float16 or not meta.dtype.is_floating_point:
            return False
        return meta.ndim > 0 or meta.dtype.itemsize >= graph.values[cotangent].dtype.itemsize

    return all(can_be_scaled(graph.values[value]) for value in proportional)


def _makes_zeros(node: Node) -> bool:
    if node.call.op is aten.scalar_tensor.default:
        return bool(node.call.s == 0)
    if node.call.op is aten.full.default:
        return bool(node.call.fill_value == 0)
    return node.call.op is aten.zeros.default


@functools.lru_cache(maxsize=64)
def _one(meta: Meta) -> Bound:
    values = argument_values(aten.ones.default, [()], {"dtype": meta.dtype, "device": meta.device})
    return bind_call(Call(aten.ones.default, tuple(values), (meta,)))


@functools.lru_cache(maxsize=1024)
def _scaling(meta: Meta, number: Meta) -> Bound:
    operand = dataclasses.replace(meta, sum_dtype=None)
    return bind(_SCALING, Call(aten.mul.Tensor, (operand, number), (operand,)))
