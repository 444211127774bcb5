"""Keeps all that depends on symbolic sizes out of a rank's program, in a table that each call brings.

The program's order of ops, its buckets and its writes in place hold at every size. It reads from the table
each size that an op is passed, and each function that was built for the shapes of this rank's pieces.
A loop's program has a table for each turn, with the functions that depend on where the turn's slice lies.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from funcpar._torch.ops import Op, argument_values, parameters_of, split_arguments
from funcpar.core.layout import Coordinate, Grid, Layout
from funcpar.core.meta import Meta
from funcpar.core.symbols import Expression
from funcpar.ir.graph import Node
from funcpar.ir.sizes import Resized
from funcpar.lower.buckets import Member, Packing, packing
from funcpar.rules.interpreter import LocalOp, Strategy, local_op
from funcpar.rules.reshard import ReshardStep

TABLE = "size_table"
"""The name of the program's parameter for the table."""

Maker = Callable[[Resized, Coordinate], Any]
"""Works out one entry, for a call's sizes and for a rank's coordinate in one turn."""


class SizeTable:
    """Lists the entries that one rank's program reads, and works them out for any size.

    Args:
        resized: The sizes at which the program is written. It serves all at which the same pieces are empty.
        coordinate: The rank's, with the turn for which a loop's program is written.
    """

    def __init__(self, resized: Resized, grid: Grid, coordinate: Coordinate) -> None:
        self._resized = resized
        self._grid = grid
        self._coordinate = coordinate
        self._makers: list[Maker] = []
        self._nodes: dict[Hashable, fx.Node] = {}
        self._last_node: fx.Node | None = None

    def at(self, resized: Resized, coordinate: Coordinate) -> list[Any]:
        """Returns the table for a call with these sizes, in the turn that ends the coordinate, if any."""
        return [make(resized, coordinate) for make in self._makers]

    def add_to(self, program: fx.Graph) -> None:
        """Makes the table the next parameter of a program that is being written."""
        self._table = self._last_node = program.placeholder(TABLE)

    def op(self, node: Node, strategy: Strategy, operands: Sequence[fx.Node]) -> LocalOp:
        """Returns the rank's call for a node. Its function is the node of an entry unless it is an op."""
        call = self._local_op(node, strategy, operands, self._resized, self._coordinate)
        if not isinstance(call.function, Op):
            unused = [None] * len(operands)
            function = self._entry(
                (node.bound_rule, repr(node.call.values), strategy),
                lambda *where: self._local_op(node, strategy, unused, *where).function,
            )
            call = call._replace(function=function)  # type: ignore[arg-type]
            if call.args in ((), tuple(operands)) and not call.kwargs:  # the function has all the rest
                return call
        values = argument_values(node.call.op, call.args, call.kwargs)
        for position, template in enumerate(node.call.symbolic_values or ()):
            values[position] = self._with_entries(template, values[position])
        rule = node.bound_rule.rule
        if rule and rule.size:
            position = [parameter.name for parameter in parameters_of(node.call.op)].index(rule.size)
            values[position] = self.piece_shape(node.call.out, strategy.results[0])
        args, kwargs = split_arguments(node.call.op, values)
        return call._replace(args=args, kwargs=kwargs)

    def for_step(self, build: Callable[..., Any], meta: Meta, step: ReshardStep) -> fx.Node:
        """Returns the entry for `build(step, meta, grid, coordinate)`, such as a local reshard's function."""

        def make(resized: Resized, coordinate: Coordinate) -> Any:
            return build(resized.step(meta, step), resized.meta(meta), self._grid, coordinate)

        return self._entry((build, meta, step), make)

    def bucket(self, members: Sequence[Member], may_overwrite: bool) -> fx.Node:
        """Returns the entry for a bucket's `Packing`."""

        def make(resized: Resized, coordinate: Coordinate) -> Packing:
            resized_members = [
                Member(resized.step(meta, step), resized.meta(meta), strides)
                for step, meta, strides in members
            ]
            return packing(resized_members, self._grid, coordinate, may_overwrite)

        return self._entry((tuple(members), may_overwrite), make)

    def _local_op(
        self,
        node: Node,
        strategy: Strategy,
        operands: Sequence[Any],
        resized: Resized,
        coordinate: Coordinate,
    ) -> LocalOp:
        bound = resized.bound(node.bound_rule)
        call = bound.call if node.call is node.bound_rule.call else resized.call(node.call)
        strategy = resized.strategy(node.bound_rule, strategy)
        return local_op(bound, call, strategy, self._grid, coordinate, operands)

    def _with_entries(self, template: Any, value: Any) -> Any:
        """Returns an argument with an entry in the place of each expression in its template."""
        if type(template) is Expression:
            return self._entry(template, lambda resized, _: resized.values[template])
        if type(template) is tuple:
            return [self._with_entries(*pair) for pair in zip(template, value)]
        return value

    def piece_shape(self, meta: Meta, layout: Layout) -> list[Any]:
        """Returns the shape of this rank's piece, with an entry for each size that is symbolic."""
        shape: list[Any] = list(self._resized.piece_shape(meta, layout, self._coordinate))
        for dim, size in enumerate(meta.template):
            if isinstance(size, Expression):
                make = functools.partial(self._piece_size, meta, layout, dim)
                shape[dim] = self._entry((size, layout.dims[dim]), make)
        return shape

    def _piece_size(
        self, meta: Meta, layout: Layout, dim: int, resized: Resized, coordinate: Coordinate
    ) -> int:
        return resized.piece_shape(meta, layout, coordinate)[dim]

    def _entry(self, key: Hashable, make: Maker) -> fx.Node:
        """Returns the node that reads an entry. All such nodes stand first, so that they part no ops."""
        if key not in self._nodes:
            program = self._table.graph
            with program.inserting_after(self._last_node):
                self._last_node = program.call_function(operator.getitem, (self._table, len(self._makers)))
            self._nodes[key] = self._last_node
            self._makers.append(make)
        return self._nodes[key]
