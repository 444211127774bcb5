"""Lists the strategies that a rule allows for a call on a mesh, their costs, and the op that each rank runs.

On one axis an op may be replicated, have one factor split, or pass partial sums through. A strategy is
one such option for each axis.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from funcpar._torch.ops import Op, parameters_of, split_arguments
from funcpar.core.hardware import Hardware
from funcpar.core.kernel_time import copy_time, kernel_time
from funcpar.core.layout import (
    Coordinate,
    Grid,
    Layout,
    Piece,
    Shape,
    Split,
    fits,
    local_shape,
    make_layout,
    nest,
    replicated,
)
from funcpar.core.meta import Meta
from funcpar.core.monoids import identity, owned_sum
from funcpar.core.turns import time_axis
from funcpar.rules.binding import Bound
from funcpar.rules.counted_flops import counted_flops
from funcpar.rules.notation import Call, Rule, Site, Sizes, metas_in, replace_metas
from funcpar.rules.widening import piece_dtype, widened_op, widening

Cut = tuple[int, int]
"""The `outer` and `inner` of a split: a size is viewed as `(outer, n, inner)`, and `n` is divided."""
Cuts = Mapping[str, Sequence[Cut]]
"""The ways in which each factor may be split."""
AxisOption = tuple[str, Split] | frozenset[int] | None
"""What an op does on one axis: it splits a factor, takes these operands as partial sums, or is replicated."""
AxisGroups = tuple[tuple[int, ...], ...]
"""A division of a mesh's axes into groups."""


class Strategy(NamedTuple):
    """One way to run an op without communicating: the layouts of its operands and of its results."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    splits: tuple[tuple[str, Split], ...] = ()
    """The factor that each splitting axis divides, in the order in which the axes nest."""


class OpCost(NamedTuple):
    """The arithmetic, memory traffic and predicted seconds of one op, on the rank with the largest pieces."""

    flops: float
    bytes: float
    time: float


def expand(
    bound: Bound,
    grid: Grid,
    cuts: Sequence[Cuts] | None = None,
    partial: frozenset[int] | None = None,
    fixed: Mapping[int, AxisOption] | None = None,
    tied: AxisGroups = (),
) -> list[Strategy]:
    """Returns every strategy for the call on a mesh with these sizes, the replicated one first.

    Args:
        cuts: For each axis, how it may split each factor. By default, into contiguous chunks.
        partial: The positions of the operands that can arrive as partial sums. By default, all.
        fixed: The one option of each axis that has no choice.
        tied: Groups of axes that each take the option of their first axis, and nest in the group's order.
    """
    followers = {axis for group in tied for axis in group[1:]}
    axes = [axis for axis, size in enumerate(grid) if size > 1 and axis not in followers]
    group_of = {axis: (axis,) for axis in axes} | {group[0]: group for group in tied}
    linear_groups = [group for group in bound.linear if partial is None or group & partial]
    options: list[list[AxisOption]] = []
    for axis in axes:
        if fixed and axis in fixed:
            options.append([fixed[axis]])
            continue
        allowed = cuts[axis] if cuts else dict.fromkeys(bound.splittable, ((1, 1),))
        splits = [(f, Split(axis, *cut)) for f in bound.splittable for cut in allowed.get(f, ())]
        options.append([None, *splits, *linear_groups])

    found: dict[tuple[tuple[Layout, ...], tuple[Layout, ...]], Strategy] = {}
    for chosen in itertools.product(*options):
        partial_by_axis = {
            axis: each
            for first, each in zip(axes, chosen)
            if isinstance(each, frozenset)
            for axis in group_of[first]
        }
        for ordered in _nesting_orders([each for each in chosen if isinstance(each, tuple)]):
            if followers:
                ordered = tuple(
                    (factor, Split(axis, outer, inner))
                    for factor, (first, outer, inner) in ordered
                    for axis in group_of[first]
                )
            if strategy := _make_strategy(bound, grid, ordered, partial_by_axis):
                found.setdefault((strategy.operands, strategy.results), strategy)
    return list(found.values())


def strategy_like(bound: Bound, other: Strategy, grid: Grid) -> Strategy | None:
    """Returns the op's strategy that has the same layouts as `other`, if its rule gives one."""
    return with_layouts_of(other, expand(bound, grid, cuts_like(bound, other, grid)))


def cuts_like(bound: Bound, other: Strategy, grid: Grid) -> list[Cuts]:
    """Returns the cuts with which each axis could split the op as `other` does.

    Factors' names may change between releases and between sizes, so they are not read of `other`.
    """
    cuts: list[Cuts] = [{} for _ in grid]
    for _, (axis, outer, inner) in other.splits:
        cuts[axis] = {
            factor: [(outer, inner)]
            for factor in bound.splittable
            if fits(bound.sizes[factor], (Split(axis, outer, inner),), grid)
        }
    return cuts


def with_layouts_of(other: Strategy, strategies: Iterable[Strategy]) -> Strategy | None:
    """Returns the strategy among these whose operands and results have the layouts of `other`'s, if any."""
    layouts = other.operands, other.results
    return next((each for each in strategies if (each.operands, each.results) == layouts), None)


def _nesting_orders(splits: list[tuple[str, Split]]) -> Iterator[tuple[tuple[str, Split], ...]]:
    """Yields the orders in which to apply the splits. It matters only if two cut a factor in the same
    place."""
    shared = len({(factor, split.outer) for factor, split in splits}) < len(splits)
    return itertools.permutations(splits) if shared else iter([tuple(splits)])


def _make_strategy(
    bound: Bound,
    grid: Grid,
    splits: tuple[tuple[str, Split], ...],
    partial_by_axis: dict[int, frozenset[int]],
) -> Strategy | None:
    """Returns the strategy with these splits and partial operands, or None if no layouts can state it."""
    reductions = []
    for factor, split in splits:
        if monoid := bound.splittable[factor]:
            reductions.append((split.axis, factor, monoid))
    layouts: list[Layout] = []
    count = len(bound.operands)
    owned_by = bound.rule.owned_by if bound.rule else {}
    for i, (shape, places) in enumerate(_factor_places(bound)):
        # These axes split a factor that this tensor lacks.
        reducing = {axis: monoid for axis, factor, monoid in reductions if factor not in places}
        # `partial` gives the monoid of each axis over which this tensor is partial.
        if i < count:
            partial = {axis: "sum" for axis, group in partial_by_axis.items() if i in group}
            if i in bound.addends:
                partial |= dict.fromkeys(reducing, "sum")
        elif i - count in bound.invariant:
            partial = {}
        else:
            partial = dict.fromkeys(partial_by_axis, "sum") | reducing
        if owner := owned_by.get(i) or owned_by.get(i - count - len(bound.results)):
            owners = [split for factor, split in splits if factor == owner]
            partial |= dict.fromkeys((split.axis for split in owners), owned_sum(owners))
        monoids = set(partial.values())
        placed = [(places[factor], split) for factor, split in splits if factor in places]
        layout = _split_layout(shape, tuple(placed), grid)
        if layout is None or len(monoids) > 1:
            return None
        layouts.append(layout.with_partial(partial, monoids.pop()) if monoids else layout)
    return Strategy(tuple(layouts[:count]), tuple(layouts[count:]), splits)


class _FactorPlace(NamedTuple):
    """Where a factor lies in a tensor: its dimension is `(outer, factor, inner)`."""

    dim: int
    outer: int
    inner: int


@functools.lru_cache(maxsize=16)
def _factor_places(bound: Bound) -> list[tuple[Shape, dict[str, _FactorPlace]]]:
    """Returns, for each operand and then each result, its shape and the place of each of its factors."""
    tensors = []
    for meta, term in zip(bound.call.operands + bound.call.results, bound.operands + bound.results):
        places = {}
        for dim, factors in enumerate(term):
            sizes = [bound.sizes[factor] for factor in factors]
            for i, factor in enumerate(factors):
                places[factor] = _FactorPlace(dim, *widen(sizes, i, (1, 1)))
        tensors.append((meta.shape, places))
    return tensors


@functools.lru_cache(maxsize=1 << 16)
def _split_layout(shape: Shape, placed: tuple[tuple[_FactorPlace, Split], ...], grid: Grid) -> Layout | None:
    """Returns the layout of a tensor whose factors at these places have these splits, if there is one."""
    dims = []
    for dim, size in enumerate(shape):
        splits = tuple(
            Split(split.axis, split.outer * place.outer, split.inner * place.inner)
            for place, split in placed
            if place.dim == dim
        )
        nested = _nest(size, splits, grid) if splits and size else ()
        if nested is None:
            return None
        dims.append(nested)
    return make_layout(shape, dims, grid)


_nest = functools.lru_cache(maxsize=1 << 16)(nest)


def widen(sizes: Sequence[int], position: int, cut: Cut) -> Cut:
    """Restates a cut of one factor as a cut of the dimension that merges factors of these sizes."""
    outer, inner = cut
    return math.prod(sizes[:position]) * outer, inner * math.prod(sizes[position + 1 :])


def strategy_name(bound: Bound, strategy: Strategy) -> str:
    """Returns a name such as `RRS1 = RR x S0S1`: the results' layouts, and then the operands'.

    A partial result is named by its layout once it is reduced.
    """
    operand_names = [name for name, value in bound.call.arguments.items() for _ in metas_in(value)]
    order = list(bound.rule.listed if bound.rule else ()) + operand_names
    operands = sorted(zip(operand_names, strategy.operands), key=lambda pair: order.index(pair[0]))
    results = ", ".join(str(layout.reduced()) for layout in strategy.results)
    return f"{results} = {' x '.join(str(layout) for _, layout in operands)}".rstrip(" =")


def _local_sizes(bound: Bound, strategy: Strategy, grid: Grid, coordinate: Coordinate | None = None) -> Sizes:
    """Returns each factor's size on one rank. The default is rank 0, which has the largest pieces."""
    sizes = Sizes(bound.sizes, bound.call)
    for factor in {factor for factor, _ in strategy.splits}:
        splits = _nest(sizes[factor], tuple(s for f, s in strategy.splits if f == factor), grid)
        (sizes[factor],) = local_shape((sizes[factor],), Layout((splits or (),)), grid, coordinate)
        on_mesh = [split for split in splits or () if split.axis != time_axis(grid)]
        if on_mesh:
            stripes = min(split.outer for split in on_mesh)
            sizes.parts[factor] = (
                stripes,
                math.prod(grid[each.axis] for each in on_mesh if each.outer == stripes),
            )
    return sizes


def work(bound: Bound, strategy: Strategy, grid: Grid, hardware: Hardware) -> OpCost:
    """Returns what the op costs under a strategy, on the rank with the largest pieces."""
    rule, metas = bound.rule or Rule(None), bound.call.operands + bound.call.results
    if not metas or rule.view:
        return OpCost(0, 0, 0)
    layouts, sizes = strategy.operands + strategy.results, _local_sizes(bound, strategy, grid)
    counts = [math.prod(local_shape(meta.shape, layout, grid)) for meta, layout in zip(metas, layouts)]
    flops = rule.flops(sizes) if callable(rule.flops) else rule.flops * max(counts)
    if bound.rule is None:
        flops = counted_flops(bound.call) or flops
    moved: float = sum(
        count * piece_dtype(meta, layout).itemsize for count, meta, layout in zip(counts, metas, layouts)
    )
    if rule.picks:  # the first operand counts with as many elements as the result has
        moved += (counts[-1] - counts[0]) * metas[0].dtype.itemsize
    if rule.bytes is not None:
        moved = rule.bytes(sizes) if callable(rule.bytes) else rule.bytes * max(counts)
    dtype = next((meta.dtype for meta in metas if meta.dtype.is_floating_point), torch.float32)
    executed_flops = rule.executed(sizes) if rule.executed else flops
    widened = widening(bound, strategy.operands, strategy.results)
    if widened and widened.in_float32:
        dtype = torch.float32
    # A cast reads one dtype and writes the other, and the op then moves float32 in place of float16.
    copies = _float32_copies(bound, strategy, grid) if widened else []
    casting = sum(copy_time(hardware, 2 * size) for size in copies)
    shape = rule.shape(sizes) if rule.shape else None
    seconds = kernel_time(hardware, executed_flops, moved, dtype, shape) + casting
    if rule.local_launches and rule.needs_local(factor for factor, _ in strategy.splits):
        seconds += rule.local_launches(sizes) * hardware.launch
    return OpCost(flops, moved + 2 * sum(copies), seconds)


def whole_work(bound: Bound, hardware: Hardware) -> OpCost:
    """Returns what the op costs on one device."""
    operands = tuple(replicated(meta.ndim) for meta in bound.call.operands)
    results = tuple(replicated(meta.ndim) for meta in bound.call.results)
    return work(bound, Strategy(operands, results), (1,), hardware)


def scratch_bytes(bound: Bound, strategy: Strategy, grid: Grid) -> int:
    """Returns the bytes of the temporaries that rank 0 needs only because of this strategy."""
    size, rule = sum(_float32_copies(bound, strategy, grid)), bound.rule
    if rule and rule.local_scratch and rule.needs_local(factor for factor, _ in strategy.splits):
        size += int(rule.local_scratch(_local_sizes(bound, strategy, grid)))
    return size


def _float32_copies(bound: Bound, strategy: Strategy, grid: Grid) -> list[int]:
    """Returns the bytes of each temporary that a float16 op needs on rank 0 to give float32 partial sums."""
    widened = widening(bound, strategy.operands, strategy.results)
    if widened is None:
        return []
    tensors = [(bound.call.operands[i], strategy.operands[i]) for i in widened.copied]
    tensors += [(bound.call.results[i], strategy.results[i]) for i in widened.rounded]
    return [
        math.prod(local_shape(meta.shape, layout, grid)) * torch.float32.itemsize for meta, layout in tensors
    ]


class LocalOp(NamedTuple):
    """The function that one rank calls in place of an op, with its arguments. It returns what the op
    would."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# A piece's strides need not be those that the op met when it was captured.
_FOR_ANY_STRIDES: dict[Op, Op] = {
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten._unsafe_view.default: torch.ops.aten.reshape.default,
}


def local_op(
    bound: Bound, call: Call, strategy: Strategy, grid: Grid, coordinate: Coordinate, operands: Sequence[Any]
) -> LocalOp:
    """Returns the call with which one rank computes its pieces of the results from its operands' pieces.

    `call` equals `bound.call`. It is passed too because equal calls can differ in a scalar's type or in the
    sign of a zero.
    """
    rule = bound.rule
    site = Site(
        tuple(
            Piece(meta.shape, layout, grid, coordinate)
            for meta, layout in zip(call.operands, strategy.operands)
        ),
        tuple(
            Piece(meta.shape, layout, grid, coordinate)
            for meta, layout in zip(call.results, strategy.results)
        ),
        call,
        _local_sizes(bound, strategy, grid, coordinate),
    )
    # Many ops refuse empty tensors. So a rank that holds none of a factor skips the op, unless it may have
    # to add a bias to a reduced result.
    for factor, _ in strategy.splits:
        adds_to_reduction = bound.splittable[factor] and bound.addends
        if site.sizes[factor] == 0 and not adds_to_reduction:
            return LocalOp(_with_site(_identity_results, site), (), {})
    values = list(call.values)
    if rule and rule.size:
        names = [parameter.name for parameter in parameters_of(call.op)]
        values[names.index(rule.size)] = tuple(site.out.shape)
    function: Callable[..., Any] = _FOR_ANY_STRIDES.get(call.op, call.op)
    if rule and rule.local and rule.needs_local(factor for factor, _ in strategy.splits):
        function = _with_site(rule.local, site)
    widened = widening(bound, strategy.operands, strategy.results)
    if widened and widened.changes_the_call:
        if widened.function:
            function = _with_site(widened.function, site)
        return LocalOp(widened_op(widened, site, function, values), tuple(operands), {})
    items = iter(operands)
    return LocalOp(function, *split_arguments(call.op, [replace_metas(value, items) for value in values]))


def _identity_results(site: Site) -> Any:
    """Returns the results of a rank with nothing to compute: empty pieces, or a reduction's identity."""

    def filled(piece: Piece, meta: Meta) -> torch.Tensor:
        value = identity(piece.layout.monoid, meta.dtype)
        return torch.full(piece.shape, value, dtype=piece_dtype(meta, piece.layout), device=meta.device)

    results = map(filled, site.results, site.call.results)
    returns = [replace_metas(value, results) for value in site.call.returns]
    return returns[0] if len(returns) == 1 else tuple(returns)


def _with_site(local: Callable[..., Any], site: Site) -> Callable[..., Any]:
    """Returns `local` with `site` as its first argument, named after the op so that programs print well."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return local(site, *args, **kwargs)

    function.__name__ = function.__qualname__ = f"local_{site.call.op.overloadpacket.__name__}"
    return function
