"""Gives a graph's values and calls the shapes that they have in one call of the function."""

import dataclasses
from typing import Any

from funcpar.core.meta import Meta
from funcpar.core.symbols import Expression, SymbolValues
from funcpar.ir.graph import Graph
from funcpar.rules.binding import Bound, bind, replicated_bound
from funcpar.rules.notation import Call


class Shapes:
    """Restates the parts of a graph for these values of its symbols. What has no symbol stays as it is."""

    def __init__(self, values: SymbolValues) -> None:
        self.values = values
        self._metas: dict[Meta, Meta] = {}
        self._bounds: dict[Bound, Bound] = {}

    def meta(self, meta: Meta) -> Meta:
        if meta.symbolic_shape is None:
            return meta
        resized = self._metas.get(meta)
        if resized is None:
            shape = self.values.fill(meta.symbolic_shape)
            resized = self._metas[meta] = Meta(
                shape, meta.dtype, meta.device, meta.sum_dtype, meta.symbolic_shape
            )
        return resized

    def call(self, call: Call) -> Call:
        if not call.is_symbolic:
            return call
        values = self._filled(call.symbolic_values or call.values)
        return Call(call.op, values, self._filled(call.returns), call.symbolic_values)

    def bound(self, bound: Bound) -> Bound:
        """Returns the op's rule, applied to its call at these sizes."""
        if not bound.call.is_symbolic:
            return bound
        if bound not in self._bounds:
            call = self.call(bound.call)
            rebound = bind(bound.rule, call) if bound.rule else replicated_bound(call)
            # A pass may have taken away some of the linearity that the rule gives.
            self._bounds[bound] = dataclasses.replace(rebound, linear=bound.linear if rebound.rule else ())
        return self._bounds[bound]

    def graph(self, graph: Graph) -> Graph:
        nodes = [
            node._replace(bound_rule=self.bound(node.bound_rule), call=self.call(node.call))
            for node in graph.nodes
        ]
        return dataclasses.replace(graph, values=tuple(map(self.meta, graph.values)), nodes=tuple(nodes))

    def _filled(self, template: tuple[Any, ...]) -> tuple[Any, ...]:
        filled = []
        for item in template:
            if type(item) is Meta:
                item = self.meta(item)
            elif type(item) is Expression:
                item = self.values[item]
            elif type(item) is tuple:
                item = self._filled(item)
            filled.append(item)
        return tuple(filled)
