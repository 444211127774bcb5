"""`check_rule`: runs every strategy of an op on simulated pieces, and compares with the whole."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcpar._torch.ops import Op, argument_values, as_op, draws
from funcpar.capture import capture
from funcpar.capture.rewrites import REWRITES
from funcpar.capture.tape import map_tensors, tensors_in
from funcpar.core.layout import Coordinate, Grid, Layout, Piece, conform, coordinates
from funcpar.core.meta import Meta
from funcpar.core.monoids import MONOIDS
from funcpar.errors import RuleError
from funcpar.ir.graph import make_call
from funcpar.rules.binding import Bound, bind, replicated_bound
from funcpar.rules.interpreter import Cut, Strategy, expand, local_op, strategy_name
from funcpar.rules.tables import bind_call, find_rule
from funcpar.rules.widening import piece_dtype

_GRIDS: tuple[Grid, ...] = ((2,), (3,), (4,), (2, 2))
"""Between them, most sizes give even, uneven and empty pieces."""
_TOLERANCE = {8: 1e-9, 4: 1e-4}


def check_rule(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raises a `funcpar.Error` if a strategy differs from `op(*args, **kwargs)`, or if `op` has no rule.

    Meshes of one and two axes are tried, with strided splits and partial operands. An op that capture takes
    apart is checked part by part. Use small tensors with distinct entries; of meta tensors only the
    shapes are checked.
    """
    op = as_op(op)
    if op in REWRITES or not find_rule(op):
        _check_parts(op, args, kwargs)
    if find_rule(op):
        _check_call(op, args, kwargs, needs_rule=op not in REWRITES)


def _check_parts(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensors = tensors_in((args, tuple(kwargs.values())))

    def run(*stand_ins: Tensor) -> Any:
        given = iter(stand_ins)
        its_args, its_kwargs = map_tensors(lambda _: next(given), (args, kwargs))
        return op(*its_args, **its_kwargs)

    class Checker(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            is_op = isinstance(target, Op)
            return _check_call(target, args, kwargs) if is_op else target(*args, **kwargs)

    copies = [x.detach().clone() for x in tensors]
    captured = capture(lambda *stand_ins: tensors_in(run(*stand_ins)), copies, {})
    checker = Checker(captured.program.graph_module)
    checker.extra_traceback = False
    found = checker.run(*captured.hidden, *[torch.tensor([1, 2])] * captured.random, *copies)
    if not draws(op, args, kwargs) and "empty" not in op.name():  # nothing to compare those with
        whole = run(*copies)
        pairs = zip(found[len(captured.mutated) :], tensors_in(whole), strict=True)
        bookkeeping = bind_call(make_call(op, args, kwargs, whole)).invariant
        for at, (actual, expected) in enumerate(pairs):
            if at not in bookkeeping:
                _compare(actual, expected, tensors, f"{op}, as capture takes it apart,")


@torch.no_grad()
def _check_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any], needs_rule: bool = True) -> Any:
    whole = op(*args, **kwargs)
    operands, expected = tensors_in(argument_values(op, args, kwargs)), tensors_in(whole)
    call, rule = make_call(op, args, kwargs, whole), find_rule(op)
    bound = bind(rule, call) if rule else replicated_bound(call)
    if bound.rule is None and expected and needs_rule:
        raise RuleError(
            f"No rule covers this call of {op}, so it runs replicated. Add one with register_rule."
        )
    for grid in _GRIDS:
        cuts = {factor: _cuts(bound.sizes[factor], len(grid) == 1) for factor in bound.splittable}
        for strategy in expand(bound, grid, [cuts] * len(grid))[1:]:
            _check_strategy(bound, strategy, grid, operands, expected)
    return whole


def _cuts(size: int, strided: bool) -> list[Cut]:
    divisor = next((d for d in range(2, min(size, 8)) if size % d == 0), None)
    return [(1, 1), (divisor, 1), (1, divisor)] if strided and divisor else [(1, 1)]


def _check_strategy(
    bound: Bound, strategy: Strategy, grid: Grid, operands: list[Tensor], expected: list[Tensor]
) -> None:
    subject = f"The strategy {strategy_name(bound, strategy)} of {bound.call.op} on a mesh of {grid}"
    pieces = [dict(_pieces(x, layout, grid)) for x, layout in zip(operands, strategy.operands)]
    results, cancels = {}, any(layout.partial for layout in strategy.operands)
    for at in coordinates(grid):
        function, args, kwargs = local_op(
            bound, bound.call, strategy, grid, at, [each[at] for each in pieces]
        )
        try:
            results[at] = tensors_in(function(*args, **kwargs))
        except Exception as error:
            raise RuleError(f"{subject} fails on the rank at {at}: {error}") from error
    for i, (whole, layout) in enumerate(zip(expected, strategy.results)):
        if i in bound.invariant:
            continue
        wanted = {at: Piece(tuple(whole.shape), layout, grid, at).take(whole) for at in results}
        for at, piece in wanted.items():
            if (shape := results[at][i].shape) != piece.shape:
                raise RuleError(f"{subject} gives a piece of shape {list(shape)}, not {list(piece.shape)}.")
            if (dtype := results[at][i].dtype) != (held := piece_dtype(Meta.of(whole), layout)):
                raise RuleError(f"{subject} gives a piece of {dtype}, not {held}.")
        for at, piece in wanted.items():
            if any(at[axis] for axis in layout.partial):
                continue  # folded with the first rank of its group
            others = (range(size) if axis in layout.partial else [at[axis]] for axis, size in enumerate(grid))
            parts = [results[other][i] for other in itertools.product(*others)]
            actual = MONOIDS[layout.monoid].fold(torch.stack(parts)) if layout.monoid else parts[0]
            _compare(actual.to(piece.dtype), piece, operands, subject, cancels)


def _pieces(x: Tensor, layout: Layout, grid: Grid) -> Iterator[tuple[Coordinate, Tensor]]:
    """Partial sums have terms of both signs, so that no op that is merely homogeneous passes for linear."""
    generator = torch.Generator().manual_seed(0)
    x, shares = x.to(piece_dtype(Meta.of(x), layout)), {}
    for axis in layout.partial:
        rest = -torch.rand(grid[axis] - 1, *x.shape, generator=generator).to(x.device) * x.isfinite()
        rest = rest if x.is_floating_point() else rest.round()
        shares[axis] = torch.cat([1 - rest.double().sum(0, keepdim=True), rest.double()])
    for at in coordinates(grid):
        term = x
        for axis, share in shares.items():
            term = torch.where(share[at[axis]] == 0, 0, term * share[at[axis]]).to(x.dtype)
        yield at, conform(Piece(tuple(x.shape), layout, grid, at).take(term), x.stride())


def _plainly_close(actual: Tensor, expected: Tensor) -> bool:
    """Settles most comparisons, at a tenth of the cost of the full one."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape) or actual.dtype == torch.complex32:
        return False
    return torch.equal(actual, expected) or (
        expected.dtype == torch.float64 and torch.allclose(actual, expected, rtol=_TOLERANCE[8], atol=0)
    )


def _compare(
    actual: Tensor, expected: Tensor, operands: Sequence[Tensor], subject: str, cancels: bool = False
) -> None:
    """Floats may differ by rounding, in proportion to the largest entry. Huge entries, such as a mask's,
    count in full only where partial sums may cancel."""
    if expected.is_meta or _plainly_close(actual, expected):
        return
    tolerance = scale = 0.0
    if expected.is_floating_point() or expected.is_complex():
        floats = [x for x in (expected, *operands) if x.is_floating_point() or x.is_complex()]
        tolerance = _TOLERANCE.get(min(x.real.itemsize for x in floats), 5e-2)
        scale = max((float(x.detach().abs().nan_to_num(0, 0).max()) for x in floats if x.numel()), default=0)
        scale = scale if cancels else min(scale, 1e3)
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        raise RuleError(f"{subject} differs from the whole op. {error}") from None
