"""Hands the stretches of a rank's program between its collectives to Inductor.

Collectives and in-place updates stay as they are, so every rank keeps the plan's order whatever the compiler
makes of its shapes. Custom ops are opaque to Inductor, which calls their kernels unchanged.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from funcpar._torch.inductor import compile_boxed
from funcpar.errors import BackendError
from funcpar.lower.marks import EAGER, SECOND_RUN, VALUE, VIEW
from funcpar.lower.size_table import TABLE
from funcpar.lower.sized_stretch import Code, SizedStretch


def compiled(program: fx.Graph) -> fx.Graph:
    """Returns a copy of the program in which each stretch of local ops is one call of compiled code."""
    result = fx.Graph()
    is_symbolic = bool(program.find_nodes(op="placeholder", target=TABLE))
    nodes: dict[fx.Node, fx.Node] = {}  # from the program's to the copy's
    for is_eager, stretch in _stretches(program):
        if is_eager or all(node.meta.get(VIEW) or node.target is operator.getitem for node in stretch):
            for node in stretch:
                nodes[node] = result.node_copy(node, nodes.__getitem__)
            continue
        inside = set(stretch)
        operands = [operand for node in stretch for operand in node.all_input_nodes]
        reads = [operand for operand in dict.fromkeys(operands) if operand not in inside]
        writes = [node for node in stretch if not inside.issuperset(node.users)]
        # The operands are put in a list by a call of its own, so that no frame holds them while the
        # compiled code frees them.
        box = result.call_function(_boxed, tuple(nodes[operand] for operand in reads))
        module = _module(stretch, reads, writes)
        code_for: Callable[[list[Any]], Code]
        if is_symbolic:
            code_for = SizedStretch(module.forward, [operand.meta.get(VALUE) for operand in reads]).code_for
        else:
            code_for = _once(module.forward)
        call = result.call_function(_compiling(code_for), (box,))
        for index, node in enumerate(writes):
            nodes[node] = result.call_function(operator.getitem, (call, index))
    return result


def _stretches(program: fx.Graph) -> list[tuple[bool, list[fx.Node]]]:
    """Cuts the program into stretches, and says of each whether it must not be compiled.

    A checkpointed block's second run starts a new one. Inductor would merge it with the first, and keep that.
    """
    stretches: list[tuple[bool, list[fx.Node]]] = []
    was_second_run = False
    for node in program.nodes:
        is_eager = _is_eager(node)
        is_second_run = was_second_run if node.meta.get(VIEW) else node.meta.get(SECOND_RUN, was_second_run)
        if not stretches or stretches[-1][0] != is_eager or (is_second_run and not was_second_run):
            stretches.append((is_eager, []))
        stretches[-1][1].append(node)
        was_second_run = is_second_run
    return stretches


def _is_eager(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_eager(node.all_input_nodes[0])
    return node.op != "call_function" or node.meta.get(EAGER, False)


def _boxed(*operands: Tensor) -> list[Tensor]:
    return list(operands)


def _module(stretch: list[fx.Node], reads: list[fx.Node], writes: list[fx.Node]) -> fx.GraphModule:
    """Returns a module that runs these nodes, from the values that they read to those that others need."""
    graph = fx.Graph()
    nodes = {operand: graph.placeholder(f"operand_{index}") for index, operand in enumerate(reads)}
    for node in stretch:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
    graph.output([nodes[node] for node in writes])
    return fx.GraphModule(torch.nn.Module(), graph)


def _once(function: Callable[..., Any]) -> Callable[[list[Any]], Code]:
    """Returns what gives the function's code. It compiles at its first call, when the strides are known."""
    code: Code | None = None

    def code_for(operands: list[Any]) -> Code:
        nonlocal code
        code = code or compile_boxed(function, operands)
        return code

    return code_for


def _compiling(code_for: Callable[[list[Any]], Code]) -> Code:
    """Returns a function that gets the code for its operands, and runs that."""

    def stretch(operands: list[Any]) -> Any:
        try:
            code = code_for(operands)
        except Exception as error:
            raise BackendError(
                f"Inductor could not compile the function. Leave out compile=True to run it. {error}"
            ) from error
        return code(operands)

    return stretch
