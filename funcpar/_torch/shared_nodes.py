"""Makes arithmetic on symbolic sizes quick, by working out each distinct operation once.

For every tensor of a trace, PyTorch multiplies and compares its sizes and strides. Each such operation goes
through SymPy and makes a new private `SymNode`, though a model has only a few distinct sizes.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch.fx.experimental.sym_node import SymNode


def _remembered(name: str) -> Callable[..., "SharedNode"]:
    """Returns the method `name` of `SymNode`, with each node keeping its results."""
    work_out = getattr(SymNode, name)

    def method(self: "SharedNode", *operands: Any) -> "SharedNode":
        key = name, operands  # Nodes are compared by identity.
        result = self.results.get(key)
        if result is None:
            result = self.results[key] = shared(work_out(self, *operands), self.all_nodes)
        return result

    return method


class SharedNode(SymNode):
    """The one node for its expression in a trace. `make_fx` tells nodes apart by identity, so must see none.

    A result stays right when a symbol is fixed later, since a node substitutes that when it is read.
    """

    all_nodes: dict[Hashable, "SharedNode"]
    """The nodes of the same trace, by expression."""
    results: dict[Hashable, "SharedNode"]

    wrap_int = _remembered("wrap_int")
    add = _remembered("add")
    sub = _remembered("sub")
    mul = _remembered("mul")
    int_floordiv = _remembered("int_floordiv")
    mod = _remembered("mod")
    sym_min = _remembered("sym_min")
    sym_max = _remembered("sym_max")
    eq = _remembered("eq")
    ne = _remembered("ne")
    lt = _remembered("lt")
    le = _remembered("le")
    gt = _remembered("gt")
    ge = _remembered("ge")
    and_ = _remembered("and_")
    or_ = _remembered("or_")
    sym_not = _remembered("sym_not")


def shared(node: Any, all_nodes: dict[Hashable, SharedNode]) -> SharedNode:
    """Returns the node in `all_nodes` with the expression of this new one, which joins them if none has."""
    key = node._expr, node.pytype, node.constant
    if key not in all_nodes:
        node.__class__ = SharedNode
        node.all_nodes, node.results = all_nodes, {}
        all_nodes[key] = node
    return all_nodes[key]
