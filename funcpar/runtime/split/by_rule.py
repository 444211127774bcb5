"""Runs an op on the pieces if its sharding rule has a strategy for the layouts that the operands are in."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.ops import Op, argument_values, draws, split_arguments, written_parameters
from funcpar.core.layout import Grid, Piece, Split, conform, storable
from funcpar.core.meta import Meta
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.ir.graph import freeze, make_call
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Cut, Cuts, Strategy, expand, local_op, widen
from funcpar.rules.notation import Call, replace_metas
from funcpar.rules.tables import bind_call, find_rule
from funcpar.runtime.split import on_whole
from funcpar.runtime.split.calls import SplitCall, tensors_among
from funcpar.runtime.split.info import DTensorInfo, info_of, is_split, make_info, piece_on
from funcpar.runtime.split.resharder import Resharder, is_within
from funcpar.runtime.split.strides import without_gaps


class _OperandKey(NamedTuple):
    """What the choice of a strategy needs to know of an operand, beyond its shape and dtype."""

    info: DTensorInfo | None
    """The DTensor's metadata, or None for a plain tensor."""
    strides: tuple[int, ...]


class _ChosenStrategy(NamedTuple):
    """A strategy of an op's rule, with the pieces that it takes and gives on this rank."""

    bound: Bound
    strategy: Strategy
    operands: list[Piece]
    results: list[DTensorInfo]


def run(call: SplitCall) -> Any:
    """Runs the op by its rule, or on whole operands if no strategy suits their layouts."""
    op = call.op
    values = argument_values(op, call.args, call.kwargs)
    operands = tensors_among(values)
    if not _may_run_on_pieces(op, operands) or draws(op, call.args, call.kwargs):
        return on_whole.run(call)
    keys = tuple(_OperandKey(info_of(x) if isinstance(x, DTensor) else None, x.stride()) for x in operands)
    frozen_values = freeze(values)
    chosen = _choose_strategy(op, frozen_values, tuple(map(type, values)), keys)
    if chosen is None:
        return on_whole.run(call)

    bound, strategy = chosen.bound, chosen.strategy
    is_view = bound.rule is not None and bound.rule.view
    resharder = Resharder(op, operands)
    pieces = [resharder.piece(x, wanted) for x, wanted in zip(operands, chosen.operands)]
    if not is_view:
        pieces = [without_gaps(piece, x) for piece, x in zip(pieces, operands)]
    rule_call = Call(op, frozen_values, bound.call.returns)
    grid, coordinate = chosen.operands[0].grid, chosen.operands[0].coordinate
    function, local_args, local_kwargs = local_op(bound, rule_call, strategy, grid, coordinate, pieces)
    expected_results = iter(zip(chosen.results, strategy.results))

    def wrap_result(piece: Tensor) -> Tensor:
        info, layout = next(expected_results)
        if layout.partial:
            piece = resharder.reshard(piece, info, layout, info.piece.layout).to(info.dtype)
        return call.wrap(conform(piece, info.strides), info)

    def wrap_view(piece: Tensor) -> Tensor:
        info, _ = next(expected_results)
        if piece.numel() == 0:  # it must share the storage too, so that all ranks notice the same writes
            piece = piece.new_empty(0).set_(pieces[0].untyped_storage(), 0, piece.shape, piece.stride())
        return call.wrap(piece, info)

    if is_view:
        with subclass.viewing(operands[0]):
            return map_tensors(wrap_view, function(*local_args, **local_kwargs))
    return map_tensors(wrap_result, function(*local_args, **local_kwargs))


def _may_run_on_pieces(op: Op, operands: list[Tensor]) -> bool:
    if written_parameters(op) or find_rule(op) is None or any(x.layout != torch.strided for x in operands):
        return False
    return any(map(is_split, operands))


@functools.lru_cache(maxsize=1 << 12)
def _choose_strategy(
    op: Op, values: tuple[Any, ...], value_types: Hashable, operands: tuple[_OperandKey, ...]
) -> _ChosenStrategy | None:
    """Returns a strategy that splits along the same axes as the operands and moves none, if there is one.

    `value_types` is part of the cache's key, since 1, 1.0 and True are equal but give different dtypes.
    """
    split_operands = [operand.info for operand in operands if operand.info and operand.info.is_split]
    mesh, grid = split_operands[0].mesh, split_operands[0].piece.grid
    if any(info.piece.grid != grid for info in split_operands):
        return None
    traced = _run_on_meta_tensors(op, values, operands)
    if traced is None:
        return None
    call, result_strides = traced
    bound = bind_call(call)
    if bound.invariant or not call.results:
        return None

    split_axes = {axis for info in split_operands for axis in info.piece.layout.split_axes}
    for strategy in expand(bound, grid, _candidate_cuts(bound, operands, grid), frozenset()):
        if {split.axis for _, split in strategy.splits} != split_axes:
            continue
        if any(layout.partial for layout in strategy.operands):
            continue
        pieces = [
            piece_on(mesh, meta.shape, layout) for meta, layout in zip(call.operands, strategy.operands)
        ]
        if not all(x.info is None or is_within(piece, x.info.piece) for piece, x in zip(pieces, operands)):
            continue
        layouts = [layout.reduced() for layout in strategy.results]
        if any(storable(meta.shape, layout, grid) != layout for meta, layout in zip(call.results, layouts)):
            continue
        results = [
            make_info(meta.shape, strides, meta.dtype, layout, mesh)
            for meta, strides, layout in zip(call.results, result_strides, layouts)
        ]
        return _ChosenStrategy(bound, strategy, pieces, results)
    return None


def _run_on_meta_tensors(
    op: Op, values: tuple[Any, ...], operands: tuple[_OperandKey, ...]
) -> tuple[Call, list[tuple[int, ...]]] | None:
    """Returns the call with its results' shapes, and their strides.

    It returns None if those depend on the data, or if the call is wrong.
    """
    metas = Call(op, values, ()).operands
    stand_ins = (
        torch.empty_strided(meta.shape, operand.strides, dtype=meta.dtype, device="meta")
        for meta, operand in zip(metas, operands)
    )
    args, kwargs = split_arguments(op, [replace_metas(value, stand_ins) for value in values])
    try:
        results = op(*args, **kwargs)
    except Exception:
        return None  # the op then runs on the whole, and raises there as it would on one device
    device = next(meta.device for meta, operand in zip(metas, operands) if operand.info)
    returns = _on_device(make_call(op, args, kwargs, results).returns, device)
    return Call(op, values, returns), [result.stride() for result in tensors_in(results)]


def _on_device(value: Any, device: torch.device) -> Any:
    """Replaces the device of each `Meta` in a nest of tuples."""
    if isinstance(value, Meta):
        return Meta(value.shape, value.dtype, device)
    if isinstance(value, tuple):
        return tuple(_on_device(item, device) for item in value)
    return value


def _candidate_cuts(bound: Bound, operands: tuple[_OperandKey, ...], grid: Grid) -> list[Cuts]:
    """Returns, for each mesh axis, the cuts of the rule's factors that could give the operands' splits."""
    cuts_by_axis: list[dict[str, list[Cut]]] = [{} for _ in grid]
    for operand, factors_by_dim in zip(operands, bound.operands):
        if operand.info is None:
            continue
        for splits, factors in zip(operand.info.piece.layout.dims, factors_by_dim):
            sizes = [bound.sizes[factor] for factor in factors]
            for position, split in enumerate(splits):
                blocks = _blocks_in_whole_dim(split, splits[:position], grid)
                # A dimension is the product of its factors. Those before the one that is cut account for
                # some of the blocks, and the cut's own `outer` for the rest.
                for number, factor in enumerate(factors):
                    blocks_before, _ = widen(sizes, number, (1, 1))
                    outer, remainder = divmod(blocks, blocks_before or 1)
                    if remainder == 0 and outer > 0 and sizes[number] % outer == 0:
                        cuts_by_axis[split.axis].setdefault(factor, []).append((outer, 1))
    return list(cuts_by_axis)


def _blocks_in_whole_dim(split: Split, earlier_splits: tuple[Split, ...], grid: Grid) -> int:
    """Returns a split's `outer` counted in the whole dimension, and not in what the earlier splits left."""
    coarser_ways = math.prod(grid[earlier.axis] for earlier in earlier_splits if earlier.outer < split.outer)
    return split.outer * coarser_ways
