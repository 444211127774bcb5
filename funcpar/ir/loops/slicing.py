"""Follows a cut of one dimension through a graph, and finds each op's strategy on the axis in time alone."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from funcpar.core.layout import Layout, Split
from funcpar.ir.dimensions import DimensionClasses, PinnedCut
from funcpar.ir.graph import UPDATE, Graph, Node
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import AxisOption, Cut, Strategy, expand


class Slicing(NamedTuple):
    """Says which dimensions a graph's loops go along. All that those flow into are sliced with them."""

    turns: int
    dims: tuple[tuple[int, int], ...]
    """Each is a value, and one of its dimensions."""
    outer: int = 1
    """The dimension has so many equal parts, and each turn takes a slice of every part. With a part for each
    rank, a rank finds its slices in its own piece."""
    least_bytes: int = 0
    """If not 0, only the ops around the sliced values of this size or more run in a loop."""


def strategies_in_time(graph: Graph, slicing: Slicing) -> list[Strategy | None]:
    """Returns each node's strategy on a grid of the turns alone, or None for a node that is not sliced."""
    classes = DimensionClasses(graph, (slicing.turns,))
    pinned = [PinnedCut(value, dim, (slicing.outer, 1)) for value, dim in slicing.dims]
    cuts = classes.cuts(pinned, with_plain_splits=False)
    allowed = _around_large_values(graph, classes, cuts, slicing.least_bytes) if slicing.least_bytes else None
    reader_counts = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.operands)])
    layouts: dict[int, Layout] = {}

    @functools.cache
    def strategy_for(bound: Bound, option: AxisOption) -> Strategy | None:
        return next(iter(expand(bound, (slicing.turns,), fixed={0: option})), None)

    def options_of(number: int, node: Node) -> Iterator[AxisOption]:
        # An owned sum could not pass from one loop to another.
        owners = node.bound_rule.rule.owned_by.values() if node.bound_rule.rule else ()
        sliced = {
            factor: cuts[root]
            for factor, root in zip(node.bound_rule.splittable, classes.of_factors(number))
            if root in cuts and factor not in owners
        }
        # An op with two such factors relates every sample to every other.
        if len(sliced) == 1 and (allowed is None or number in allowed):
            ((factor, its_cuts),) = sliced.items()
            yield from ((factor, Split(0, *cut)) for cut in its_cuts)
        # Terms that are added up within a turn, as a tied weight's two gradients are, need only one total.
        are_terms = [
            value in layouts and layouts[value].monoid == "sum" and reader_counts[value] == 1
            for value in node.operands
        ]
        every_operand = frozenset(range(len(node.operands)))
        if all(are_terms) and every_operand in node.bound_rule.linear and node.phase != UPDATE:
            yield every_operand

    def agreement(strategy: Strategy, node: Node) -> int:
        return sum(layouts.get(value) == layout for value, layout in zip(node.operands, strategy.operands))

    strategies: list[Strategy | None] = []
    for number, node in enumerate(graph.nodes):
        found = filter(None, (strategy_for(node.bound_rule, each) for each in options_of(number, node)))
        strategy = max(found, key=functools.partial(agreement, node=node), default=None)
        strategies.append(strategy)
        if strategy:
            layouts.update(zip(node.results, strategy.results))
    return strategies


def _around_large_values(
    graph: Graph, classes: DimensionClasses, cuts: Mapping[int, tuple[Cut, ...]], least_bytes: int
) -> set[int]:
    """Returns the nodes that read or make a large value with a cut, and those that lie between them."""
    large = {
        value
        for value, meta in enumerate(graph.values)
        if meta.nbytes >= least_bytes and any(root in cuts for root in classes.of_dims(value))
    }
    core = {
        number
        for number, node in enumerate(graph.nodes)
        if not large.isdisjoint(node.operands + node.results)
    }

    after_core, reached = set(), set[int]()
    for number, node in enumerate(graph.nodes):
        if number in core or not reached.isdisjoint(node.operands):
            after_core.add(number)
            reached.update(node.results)
    before_core, needed = set(), set[int]()
    for number, node in reversed(list(enumerate(graph.nodes))):
        if number in core or not needed.isdisjoint(node.results):
            before_core.add(number)
            needed.update(node.operands)
    return after_core & before_core
