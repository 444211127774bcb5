"""Runs an op on the pieces if its sharding rule has a strategy for the layouts that the operands are in."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.ops import Op, argument_values, draws, split_arguments, written_parameters
from funcpar.capture.tape import map_tensors, tensors_in
from funcpar.core.layout import Grid, Piece, conform, storable
from funcpar.core.meta import Meta
from funcpar.ir.graph import freeze, make_call
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Cut, Cuts, Strategy, expand, local_op, widen
from funcpar.rules.notation import Call, replace_metas
from funcpar.rules.tables import bind_call, find_rule
from funcpar.runtime.split import on_whole, tensor
from funcpar.runtime.split.calls import Args, Kwargs, operands_of
from funcpar.runtime.split.forms import (
    Form,
    Mover,
    form_of,
    is_split,
    is_within,
    make_form,
    piece_on,
    without_gaps,
)


class _Choice(NamedTuple):
    bound: Bound
    strategy: Strategy
    operands: list[Piece]
    results: list[Form]


class _Operand(NamedTuple):
    form: Form | None
    """None for a plain tensor."""
    strides: tuple[int, ...]


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    values = argument_values(op, args, kwargs)
    operands = operands_of(tuple(values), {})
    choice = None
    if _may_run_on_pieces(op, operands) and not draws(op, args, kwargs):
        described = tuple(
            _Operand(form_of(x) if isinstance(x, DTensor) else None, x.stride()) for x in operands
        )
        choice = _choose(op, freeze(values), tuple(map(type, values)), described)
    if choice is None:
        return on_whole.run(op, args, kwargs)

    bound, strategy, mover = choice.bound, choice.strategy, Mover(op, operands)
    pieces = [mover.piece(x, piece) for x, piece in zip(operands, choice.operands)]
    is_view = bound.rule is not None and bound.rule.view
    if not is_view:
        pieces = [without_gaps(piece, x) for piece, x in zip(pieces, operands)]
    call, place = Call(op, freeze(values), bound.call.returns), choice.operands[0]
    function, its_args, its_kwargs = local_op(bound, call, strategy, place.grid, place.coordinate, pieces)
    outcomes = iter(zip(choice.results, strategy.results))

    def result(piece: Tensor) -> Tensor:
        form, layout = next(outcomes)
        if layout.partial:
            piece = mover.reshard(piece, form, layout, form.piece.layout).to(form.dtype)
        return tensor.wrap(conform(piece, form.strides), form)

    if not is_view:
        return map_tensors(result, function(*its_args, **its_kwargs))

    def view(piece: Tensor) -> Tensor:
        if not piece.numel():  # it must share the memory too, so that all ranks notice the same writes
            piece = piece.new_empty(0).set_(pieces[0].untyped_storage(), 0, piece.shape, piece.stride())
        return tensor.wrap(piece, next(outcomes)[0])

    with subclass.viewing(operands[0]):
        return map_tensors(view, function(*its_args, **its_kwargs))


def _may_run_on_pieces(op: Op, operands: list[Tensor]) -> bool:
    if written_parameters(op) or find_rule(op) is None or any(x.layout != torch.strided for x in operands):
        return False
    return any(map(is_split, operands))


@functools.lru_cache(maxsize=1 << 12)
def _choose(op: Op, values: tuple[Any, ...], _: Hashable, operands: tuple[_Operand, ...]) -> _Choice | None:
    """The strategy that moves no operand, and splits no more than they are split. None if there is none."""
    forms = [x.form for x in operands if x.form and x.form.is_split]
    mesh, grid = forms[0].mesh, forms[0].piece.grid
    if any(form.piece.grid != grid for form in forms) or (traced := _trace(op, values, operands)) is None:
        return None
    call, strides = traced
    bound = bind_call(call)
    if bound.invariant or not call.results:
        return None
    used = {axis for form in forms for axis in form.piece.layout.split_axes}
    for strategy in expand(bound, grid, _cuts(bound, operands, grid), frozenset()):
        pieces = [
            piece_on(mesh, meta.shape, layout) for meta, layout in zip(call.operands, strategy.operands)
        ]
        results = [(meta, layout.reduced()) for meta, layout in zip(call.results, strategy.results)]
        if (
            {split.axis for _, split in strategy.splits} == used
            and not any(layout.partial for layout in strategy.operands)
            and all(x.form is None or is_within(piece, x.form.piece) for piece, x in zip(pieces, operands))
            and all(storable(meta.shape, layout, grid) == layout for meta, layout in results)
        ):
            made = [
                make_form(m.shape, its, m.dtype, layout, mesh) for (m, layout), its in zip(results, strides)
            ]
            return _Choice(bound, strategy, pieces, made)
    return None


def _trace(
    op: Op, values: tuple[Any, ...], operands: tuple[_Operand, ...]
) -> tuple[Call, list[tuple[int, ...]]] | None:
    """The call with its results, and their strides. None if they depend on data, or the call is wrong."""
    metas = Call(op, values, ()).operands
    stand_ins = (
        torch.empty_strided(meta.shape, x.strides, dtype=meta.dtype, device="meta")
        for meta, x in zip(metas, operands)
    )
    args, kwargs = split_arguments(op, [replace_metas(value, stand_ins) for value in values])
    try:
        results = op(*args, **kwargs)
    except Exception:
        return None  # the op then runs on the whole, and raises there as it would on one device
    device = next(meta.device for meta, x in zip(metas, operands) if x.form)
    returns = tuple(_on_device(make_call(op, args, kwargs, results).returns, device))
    return Call(op, values, returns), [x.stride() for x in tensors_in(results)]


def _on_device(values: tuple[Any, ...], device: torch.device) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Meta):
            yield Meta(value.shape, value.dtype, device)
        else:
            yield tuple(_on_device(value, device)) if isinstance(value, tuple) else value


def _cuts(bound: Bound, operands: tuple[_Operand, ...], grid: Grid) -> list[Cuts]:
    """For each axis, the ways to cut a factor that could give the operands' splits."""
    found: list[dict[str, list[Cut]]] = [{} for _ in grid]
    for x, term in zip(operands, bound.operands):
        for splits, factors in zip(x.form.piece.layout.dims if x.form else (), term):
            sizes = [bound.sizes[factor] for factor in factors]
            for at, split in enumerate(splits):
                coarser = math.prod(
                    grid[earlier.axis] for earlier in splits[:at] if earlier.outer < split.outer
                )
                for i, factor in enumerate(factors):
                    outer, rest = divmod(split.outer * coarser, widen(sizes, i, (1, 1))[0] or 1)
                    if not rest and outer and sizes[i] % outer == 0:
                        found[split.axis].setdefault(factor, []).append((outer, 1))
    return list(found)
