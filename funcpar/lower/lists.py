"""Merges a GPU program's runs of one op on many tensors into one call on a list, which is one launch.

Clipping gradients makes two such runs: it sums each tensor's squares, and then scales each by one number.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from funcpar._torch.ops import foreach_form, foreach_norm
from funcpar.lower.marks import CALL, VIEW
from funcpar.ops.operands import compute_dtype
from funcpar.ops.summaries import sum_of_squares

_multiply_each = foreach_form("mul")


def _sums_of_squares(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.stack(foreach_norm(tensors, 2, dtype=compute_dtype(tensors[0]))).square().unbind()


def _scaled(tensors: list[Tensor], scale: Tensor) -> list[Tensor]:
    """Scales the tensors in place. The scale is rounded to their dtype, as a product on a GPU would do."""
    _multiply_each(tensors, scale.to(tensors[0].dtype))
    return tensors


class _ListForm(NamedTuple):
    """The function on lists that can stand for a node, and what all the nodes of one call must share."""

    function: Callable[..., object]
    dtype: torch.dtype
    scale: object = None


def _list_form(node: fx.Node) -> _ListForm | None:
    call = node.meta.get(CALL)
    if call is None or not node.args or any(meta.device.type != "cuda" for meta in call.operands):
        return None
    if call.op is sum_of_squares:
        return _ListForm(_sums_of_squares, call.operands[0].dtype)
    if call.op is torch.ops.aten.mul.Tensor and len(call.operands) == 2:
        tensor, scale = call.operands
        is_in_place = node.kwargs.get("out") is node.args[0]
        if is_in_place and tensor.ndim > 0 and scale.ndim == 0:
            return _ListForm(_scaled, call.out.dtype, node.args[1])
    return None


def _runs(program: fx.Graph) -> Iterator[tuple[_ListForm, list[fx.Node]]]:
    """Yields the runs of nodes that have one list form.

    Only views may stand between a run's nodes, and nothing there may read one of their results.
    """
    run: dict[fx.Node, None] = {}  # an ordered set
    form_of_run = None
    for node in program.nodes:
        form = _list_form(node)
        fits_run = form == form_of_run if form else node.meta.get(VIEW)
        if form_of_run and not (fits_run and run.keys().isdisjoint(node.all_input_nodes)):
            yield form_of_run, list(run)
            run, form_of_run = {}, None
        if form:
            run[node] = None
            form_of_run = form


def with_lists(program: fx.Graph) -> fx.Graph:
    """Replaces each run by one call on a list. It changes the program in place, and returns it."""
    for form, run in list(_runs(program)):
        if len(run) < 2:
            continue
        with program.inserting_before(run[-1]):
            tensors = [node.args[0] for node in run]
            merged = program.call_function(form.function, (tensors, *run[0].args[1:]))
            for index, node in enumerate(run):
                node.replace_all_uses_with(program.call_function(operator.getitem, (merged, index)))
        for node in run:
            program.erase_node(node)
    return program
