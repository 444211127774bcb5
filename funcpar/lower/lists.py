"""Merges a GPU program's runs of one op on many tensors into one call on a list, which is one launch.

Clipping gradients makes two such runs: it sums each tensor's squares, and then scales each by one number.
"""

import operator
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fx

from funcpar._torch.ops import foreach_form, foreach_norm
from funcpar.lower.program import CALL, VIEW
from funcpar.ops.operands import compute_dtype
from funcpar.ops.summaries import sum_of_squares

_multiply_each = foreach_form("mul")


def _sums_of_squares(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.stack(foreach_norm(tensors, 2, dtype=compute_dtype(tensors[0]))).square().unbind()


def _scaled(tensors: list[Tensor], scale: Tensor) -> list[Tensor]:
    """A product on a GPU also rounds a 0-dim operand to the other's dtype."""
    _multiply_each(tensors, scale.to(tensors[0].dtype))
    return tensors


def _kind(node: fx.Node) -> tuple[Callable[..., object], object] | None:
    """The function on lists that can stand for this node, and what all the nodes of its run must share."""
    call = node.meta.get(CALL)
    if call is None or not node.args or any(x.device.type != "cuda" for x in call.operands):
        return None
    if call.op is sum_of_squares:
        return _sums_of_squares, call.operands[0].dtype
    in_place = node.kwargs.get("out") is node.args[0]
    if (
        call.op is torch.ops.aten.mul.Tensor
        and in_place
        and [x.ndim > 0 for x in call.operands] == [True, False]
    ):
        return _scaled, (call.out.dtype, node.args[1])
    return None


def _runs(program: fx.Graph) -> Iterator[list[fx.Node]]:
    """Only views may stand between a run's nodes, and nothing there may read one of their results."""
    run: dict[fx.Node, None] = {}
    run_kind = None
    for node in program.nodes:
        kind = _kind(node)
        continues = kind == run_kind if kind else node.meta.get(VIEW)
        if run and not (continues and run.keys().isdisjoint(node.all_input_nodes)):
            yield list(run)
            run = {}
        if kind:
            run[node], run_kind = None, kind


def with_lists(program: fx.Graph) -> fx.Graph:
    """Changes the program in place, and returns it."""
    for run in [run for run in _runs(program) if len(run) > 1]:
        kind = _kind(run[0])
        assert kind is not None
        with program.inserting_before(run[-1]):
            merged = program.call_function(kind[0], ([node.args[0] for node in run], *run[0].args[1:]))
            for at, node in enumerate(run):
                node.replace_all_uses_with(program.call_function(operator.getitem, (merged, at)))
        for node in run:
            program.erase_node(node)
    return program
