"""Sets the dtype in which ranks sum each parameter's gradient, which need not be the one that computes it.

A parameter is any tensor whose gradient is taken. Partial sums pass through views, casts and additions, so
the planner may complete a gradient's sum at any of several values. All of those get the same `sum_dtype`.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection

import torch

from funcpar.core.meta import Meta
from funcpar.ir.graph import BACKWARD, Graph, Node
from funcpar.rules.binding import Bound

REDUCE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

aten = torch.ops.aten
_PLAIN_SUMS = (aten.sum.default, aten.sum.dim_IntList)


def with_gradient_sums(
    graph: Graph, reduce_dtype: torch.dtype | None, of_data: Collection[int] = ()
) -> Graph:
    """The graph with a `sum_dtype` on each part of a gradient that is not summed in its own dtype.

    Without a `reduce_dtype`, that is a part which is narrower than its parameter. The gradients `of_data`, by
    their positions among the outputs, are known to be no parameter's.
    """
    parameter_dtypes = _parameter_dtypes(graph)
    excluded = {graph.outputs[at] for at in of_data}
    dtypes = {
        value: reduce_dtype or dtype for value, dtype in parameter_dtypes.items() if value not in excluded
    }
    dtypes |= _terms_of(dtypes, graph)
    dtypes |= _linear_uses_of(dtypes, graph)

    def needs_cast(meta: Meta, dtype: torch.dtype) -> bool:
        if meta.dtype == torch.float16:  # its partial sums are held in float32
            return dtype != torch.float32 and (reduce_dtype is not None or dtype.itemsize > 4)
        return dtype != meta.dtype if reduce_dtype else dtype.itemsize > meta.dtype.itemsize

    cast = {value for value, dtype in dtypes.items() if needs_cast(graph.values[value], dtype)}
    if not cast:
        return graph
    values = tuple(
        dataclasses.replace(meta, sum_dtype=dtypes[value]) if value in cast else meta
        for value, meta in enumerate(graph.values)
    )
    # A partial sum must not pass on into other values, such as a new parameter, to be completed there.
    without_passing, nodes = functools.cache(_without_passing), []
    for node in graph.nodes:
        stopped = frozenset(at for at, value in enumerate(node.operands) if value in cast)
        if stopped and node.bound.linear and not all(value in dtypes for value in node.results):
            node = node._replace(bound=without_passing(node.bound, stopped))
        nodes.append(node)
    return dataclasses.replace(graph, values=values, nodes=tuple(nodes))


def _without_passing(bound: Bound, operands: frozenset[int]) -> Bound:
    return dataclasses.replace(bound, linear=tuple(x for x in bound.linear if x.isdisjoint(operands)))


def _parameter_dtypes(graph: Graph) -> dict[int, torch.dtype]:
    """The gradients, which are the values that leave a backward pass, each with its parameter's dtype."""
    made = {value for node in graph.nodes if node.phase == BACKWARD for value in node.results}
    read = [value for node in graph.nodes if node.phase != BACKWARD for value in node.operands]
    dtypes_by_shape = defaultdict(list)
    for meta in graph.values[: graph.inputs]:
        if meta.dtype.is_floating_point:
            dtypes_by_shape[meta.shape].append(meta.dtype)
    dtypes = {}
    for value in made.intersection([*read, *graph.outputs]):
        meta = graph.values[value]
        if meta.dtype.is_floating_point:
            # If no input looks like it, the step has cast a parameter and taken the gradient of the copy.
            alike = dtypes_by_shape[meta.shape]
            dtypes[value] = meta.dtype if meta.dtype in alike else _widest([meta.dtype, *alike])
    return dtypes


def _terms_of(gradients: dict[int, torch.dtype], graph: Graph) -> dict[int, torch.dtype]:
    """The values that go into these gradients alone, back to the op that sums over the batch.

    That op's operands are activations and their gradients, which keep their dtypes.
    """
    readers = Counter(value for node in graph.nodes for value in node.operands)
    asked: dict[int, list[torch.dtype]] = defaultdict(list)
    """By each reader that is itself part of a gradient."""
    found = dict(gradients)
    for node in reversed(graph.nodes):
        if node.phase != BACKWARD:
            continue
        for value in node.results:
            if 0 < len(asked[value]) == readers[value] and graph.values[value].dtype.is_floating_point:
                found.setdefault(value, _widest(asked[value]))
        used = [value for value in node.results if readers[value] or value in found]
        if used and all(value in found for value in used) and not _contracts(node):
            for value in node.operands:
                asked[value].append(_widest([found[result] for result in used]))
    return found


def _contracts(node: Node) -> bool:
    """A plain sum does not count, for it may follow the product, as it does if a weight is broadcast."""
    return "sum" in node.bound.splittable.values() and node.call.op not in _PLAIN_SUMS


def _linear_uses_of(gradients: dict[int, torch.dtype], graph: Graph) -> dict[int, torch.dtype]:
    """What the function makes of these gradients by adding and scaling them, as when it accumulates."""
    found = dict(gradients)
    constants = {value for node in graph.nodes if not node.operands for value in node.results}
    for node in graph.nodes:
        dtypes = [found.get(value) for value in node.operands if value not in constants]
        is_linear = any(len(group) == len(node.operands) for group in node.bound.linear)
        if node.phase != BACKWARD and is_linear and dtypes and None not in dtypes:
            found.update(dict.fromkeys(node.results, _widest(list(filter(None, dtypes)))))
    return found


def _widest(dtypes: list[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize)
