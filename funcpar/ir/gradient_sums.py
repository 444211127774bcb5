"""Sets the dtype in which ranks sum each parameter's gradient, which need not be the one that computes it.

A parameter is any tensor whose gradient is taken. Partial sums pass through views, casts and additions, so
the planner may complete a gradient's sum at any of several values. All of those get the same `sum_dtype`.
"""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import torch

from funcpar.core.meta import Meta
from funcpar.ir.graph import BACKWARD, Graph, Node
from funcpar.rules.binding import Bound

REDUCE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

aten = torch.ops.aten
_PLAIN_SUMS = (aten.sum.default, aten.sum.dim_IntList)

Dtypes = dict[int, torch.dtype]
"""The dtype in which to sum each of some values."""


def with_gradient_sums(
    graph: Graph, reduce_dtype: torch.dtype | None, of_data: Collection[int] = ()
) -> Graph:
    """Returns the graph with a `sum_dtype` on each part of a gradient that is not summed in its own dtype.

    Args:
        reduce_dtype: The dtype of all the sums. Without one, a part that is narrower than its parameter is
            summed in the parameter's dtype.
        of_data: The positions of the outputs that are known to be gradients of data, not of parameters.
    """
    data_gradients = {graph.outputs[position] for position in of_data}
    dtypes: Dtypes = {}
    for gradient, parameter_dtype in _parameter_dtypes(graph).items():
        if gradient not in data_gradients:
            dtypes[gradient] = reduce_dtype or parameter_dtype
    dtypes = _with_linear_uses(_with_terms(dtypes, graph), graph)

    cast = {
        value
        for value, dtype in dtypes.items()
        if _needs_cast(graph.values[value], dtype, is_requested=reduce_dtype is not None)
    }
    if not cast:
        return graph
    values = list(graph.values)
    for value in cast:
        values[value] = dataclasses.replace(values[value], sum_dtype=dtypes[value])

    # The ranks must sum a gradient before it goes into any other value, such as a new parameter. Summing
    # that value instead would use the wrong dtype.
    without_linearity = functools.cache(_without_linearity)
    nodes = []
    for node in graph.nodes:
        cast_operands = frozenset(index for index, value in enumerate(node.operands) if value in cast)
        if cast_operands and node.bound_rule.linear and not all(value in dtypes for value in node.results):
            node = node._replace(bound_rule=without_linearity(node.bound_rule, cast_operands))
        nodes.append(node)
    return dataclasses.replace(graph, values=tuple(values), nodes=tuple(nodes))


def _needs_cast(meta: Meta, sum_dtype: torch.dtype, is_requested: bool) -> bool:
    """Returns whether a value is cast before it is summed. Only the caller's request can narrow a sum."""
    held_dtype = torch.float32 if meta.dtype == torch.float16 else meta.dtype  # that of its partial sums
    if is_requested:
        return sum_dtype != held_dtype
    return sum_dtype.itemsize > held_dtype.itemsize


def _without_linearity(bound: Bound, operands: frozenset[int]) -> Bound:
    """Returns the op's rule without the strategies that take a partial sum at any of these operands."""
    linear = tuple(group for group in bound.linear if group.isdisjoint(operands))
    return dataclasses.replace(bound, linear=linear)


def _parameter_dtypes(graph: Graph) -> Dtypes:
    """Returns the dtype of each gradient's parameter. A gradient is a value that leaves a backward pass."""
    made_in_backward = {value for node in graph.nodes if node.phase == BACKWARD for value in node.results}
    read_elsewhere = [value for node in graph.nodes if node.phase != BACKWARD for value in node.operands]
    dtypes_by_shape = defaultdict(list)
    for meta in graph.values[: graph.input_count]:
        if meta.dtype.is_floating_point:
            dtypes_by_shape[meta.shape].append(meta.dtype)
    dtypes = {}
    for value in made_in_backward.intersection([*read_elsewhere, *graph.outputs]):
        meta = graph.values[value]
        if not meta.dtype.is_floating_point:
            continue
        candidates = dtypes_by_shape[meta.shape]
        if meta.dtype in candidates:
            dtypes[value] = meta.dtype
        else:  # the step has cast a parameter, and taken the gradient of the copy
            dtypes[value] = _widest([meta.dtype, *candidates])
    return dtypes


def _with_terms(gradients: Dtypes, graph: Graph) -> Dtypes:
    """Also maps the values that feed only these gradients, back to the op that sums over the batch.

    That op's operands are activations and their gradients, which keep their dtypes.
    """
    reader_counts = Counter(value for node in graph.nodes for value in node.operands)
    # For each value, one dtype from each of its readers that is itself part of a gradient.
    wanted_dtypes: dict[int, list[torch.dtype]] = defaultdict(list)
    dtypes = dict(gradients)
    for node in reversed(graph.nodes):
        if node.phase != BACKWARD:
            continue
        for value in node.results:
            only_feeds_gradients = 0 < len(wanted_dtypes[value]) == reader_counts[value]
            if only_feeds_gradients and graph.values[value].dtype.is_floating_point:
                dtypes.setdefault(value, _widest(wanted_dtypes[value]))
        used = [value for value in node.results if reader_counts[value] or value in dtypes]
        if used and all(value in dtypes for value in used) and not _contracts(node):
            for value in node.operands:
                wanted_dtypes[value].append(_widest(dtypes[result] for result in used))
    return dtypes


def _contracts(node: Node) -> bool:
    """Returns whether the op sums products over a dimension, as a matmul does.

    A plain sum does not count, for it may follow the product, as it does if a weight is broadcast.
    """
    return "sum" in node.bound_rule.splittable.values() and node.call.op not in _PLAIN_SUMS


def _with_linear_uses(gradients: Dtypes, graph: Graph) -> Dtypes:
    """Adds what the function makes of these gradients by adding and scaling them, as when it accumulates."""
    dtypes = dict(gradients)
    constants = {value for node in graph.nodes if not node.operands for value in node.results}
    for node in graph.nodes:
        variables = [value for value in node.operands if value not in constants]
        if node.phase == BACKWARD or not variables or not all(value in dtypes for value in variables):
            continue
        is_linear = any(len(group) == len(node.operands) for group in node.bound_rule.linear)
        if is_linear:
            widest = _widest(dtypes[value] for value in variables)
            dtypes.update(dict.fromkeys(node.results, widest))
    return dtypes


def _widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize)
