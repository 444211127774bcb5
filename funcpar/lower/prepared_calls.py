"""Makes each fused op in a GPU's program a `PreparedCall`, together with the views that only it needs.

A replay of such a call works on addresses and allocates results in their final shapes, so those views then
cost nothing. Places that make the same call, as a model's blocks do, share what is recorded.
"""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, fx

from funcpar.lower.marks import CALL, KERNEL
from funcpar.lower.views import WHOLE_VIEWS, without_unused_views
from funcpar.lower.wrappers import Function, named
from funcpar.ops.prepared import PreparedCall


class _View(NamedTuple):
    """A view's op, and its arguments after the tensor."""

    op: Any
    args: tuple[Any, ...]


class _Operand(NamedTuple):
    """Stands among an op's arguments for the next tensor that the call is given, after these views."""

    views: list[_View]


def with_prepared_calls(program: fx.Graph) -> fx.Graph:
    """Replaces the calls of fused ops. It changes the program in place, and returns it."""
    shared: dict[Hashable, Function] = {}
    for node in [node for node in program.nodes if KERNEL in node.meta]:
        function: Any = node.target
        args, operands = _take_operand_views(node)
        result_views = _take_result_views(node)
        kind = node.meta[KERNEL], node.meta[CALL].operands, repr((args, result_views))
        if kind not in shared:
            prepared = PreparedCall(_between_views(function, args, result_views))
            shared[kind] = named(prepared.call, function.__name__)  # fx cannot name a bound method
        node.target, node.args = shared[kind], tuple(operands)
    return without_unused_views(program)


def _is_constant_view(node: fx.Node) -> bool:
    """Says whether a node is a view that takes no size from the table of symbolic ones."""
    return node.target in WHOLE_VIEWS and len(node.all_input_nodes) == 1


def _take_operand_views(node: fx.Node) -> tuple[list[Any], list[fx.Node]]:
    """Returns an op's arguments with an `_Operand` for each tensor, and the tensors that those start from."""
    args, operands = [], []
    for arg in node.args:
        if not isinstance(arg, fx.Node):
            args.append(arg)
            continue
        views: list[_View] = []
        while _is_constant_view(arg):
            views.insert(0, _View(arg.target, arg.args[1:]))
            (arg,) = arg.all_input_nodes
        args.append(_Operand(views))
        operands.append(arg)
    return args, operands


def _take_result_views(node: fx.Node) -> list[list[_View]]:
    """Removes the views through which all uses of an op's results go, and returns them for each result."""
    count = len(node.meta[CALL].results)
    results = {0: node}
    if count > 1:
        results = {user.args[1]: user for user in node.users if user.target is operator.getitem}  # type: ignore[misc]
    views: list[list[_View]] = [[] for _ in range(count)]
    for index, result in results.items():
        while len(result.users) == 1 and _is_constant_view(view := next(iter(result.users))):
            views[index].append(_View(view.target, view.args[1:]))
            view.replace_all_uses_with(result)
            node.graph.erase_node(view)
    return views


def _between_views(function: Function, args: list[Any], result_views: list[list[_View]]) -> Function:
    """Returns a function of the operands alone, which views them, calls `function` and views its results."""

    def call(*operands: Tensor) -> Any:
        tensors = iter(operands)
        results = function(*(_viewed(next(tensors), x.views) if type(x) is _Operand else x for x in args))
        if isinstance(results, Tensor):
            return _viewed(results, result_views[0])
        return tuple(map(_viewed, results, result_views))

    return call


def _viewed(x: Tensor, views: list[_View]) -> Tensor:
    for op, args in views:
        x = op(x, *args)
    return x
