"""`check_rule`: runs every strategy of an op on simulated pieces, and compares with the whole."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcpar._torch.ops import Op, argument_values, as_op, draws
from funcpar.api.running.executable import graph_inputs
from funcpar.capture import capture
from funcpar.capture.rewrites import REWRITES
from funcpar.core.layout import Coordinate, Grid, Layout, Piece, conform, coordinates
from funcpar.core.meta import Meta
from funcpar.core.monoids import is_owned_sum, monoid_named
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.errors import RuleError
from funcpar.ir.graph import make_call
from funcpar.rules.binding import Bound, bind, replicated_bound
from funcpar.rules.interpreter import Cut, Strategy, expand, local_op, strategy_name
from funcpar.rules.tables import bind_call, find_rule
from funcpar.rules.widening import piece_dtype

_GRIDS: tuple[Grid, ...] = ((2,), (3,), (4,), (2, 2))
"""The meshes to try. Between them, they cut most sizes into even, uneven and empty pieces."""
_TOLERANCE_BY_ITEMSIZE = {8: 1e-9, 4: 1e-4}
_HALF_PRECISION_TOLERANCE = 5e-2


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
    """Checks each op that capture turns this one into, and that together they give its results."""
    tensors = tensors_in((args, tuple(kwargs.values())))

    def run(*replacements: Tensor) -> Any:
        remaining = iter(replacements)
        its_args, its_kwargs = map_tensors(lambda _: next(remaining), (args, kwargs))
        return op(*its_args, **its_kwargs)

    copies = [x.detach().clone() for x in tensors]
    captured = capture(lambda *stand_ins: tensors_in(run(*stand_ins)), copies, {})
    checker = _CheckingInterpreter(captured.program.graph_module)
    checker.extra_traceback = False
    signature = captured.graph.signature
    outputs = checker.run(*graph_inputs(signature, [*captured.closed_over, *copies], random_key=(1, 2)))
    if draws(op, args, kwargs) or "empty" in op.name():
        return  # there is nothing to compare such results with

    expected = run(*copies)
    not_comparable = bind_call(make_call(op, args, kwargs, expected)).invariant
    pairs = zip(signature.results, tensors_in(expected), strict=True)
    for index, (result, expected_result) in enumerate(pairs):
        if index not in not_comparable:
            _compare(outputs[result.position], expected_result, tensors, f"{op}, as capture takes it apart,")


class _CheckingInterpreter(fx.Interpreter):
    """Runs a graph, and checks the rule of each op on the values that the op is given."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, Op):
            return _check_call(target, args, kwargs)
        return target(*args, **kwargs)


@torch.no_grad()
def _check_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any], needs_rule: bool = True) -> Any:
    """Checks every strategy for one call of an op, and returns the op's own result."""
    result = op(*args, **kwargs)
    operands, expected = tensors_in(argument_values(op, args, kwargs)), tensors_in(result)
    call, rule = make_call(op, args, kwargs, result), find_rule(op)
    bound = bind(rule, call) if rule else replicated_bound(call)
    if bound.rule is None and expected and needs_rule:
        raise RuleError(
            f"No rule covers this call of {op}, so it runs replicated. Add one with register_rule."
        )
    for grid in _GRIDS:
        cuts = {factor: _cuts(bound.sizes[factor], strided=len(grid) == 1) for factor in bound.splittable}
        _replicated, *strategies = expand(bound, grid, [cuts] * len(grid))
        for strategy in strategies:
            _check_strategy(bound, strategy, grid, operands, expected)
    return result


def _cuts(size: int, strided: bool) -> list[Cut]:
    """The `(outer, inner)` pairs with which to split a dimension of this size."""
    divisor = next((each for each in range(2, min(size, 8)) if size % each == 0), None)
    return [(1, 1), (divisor, 1), (1, divisor)] if strided and divisor else [(1, 1)]


def _check_strategy(
    bound: Bound, strategy: Strategy, grid: Grid, operands: list[Tensor], expected: list[Tensor]
) -> None:
    """Runs the strategy on every rank's pieces, and compares each rank's results with its expected pieces."""
    subject = f"The strategy {strategy_name(bound, strategy)} of {bound.call.op} on a mesh of {grid}"
    pieces = [dict(_pieces(x, layout, grid)) for x, layout in zip(operands, strategy.operands)]
    results = {}
    for rank in coordinates(grid):
        its_operands = [by_rank[rank] for by_rank in pieces]
        function, args, kwargs = local_op(bound, bound.call, strategy, grid, rank, its_operands)
        try:
            results[rank] = tensors_in(function(*args, **kwargs))
        except Exception as error:
            raise RuleError(f"{subject} fails on the rank at {rank}: {error}") from error

    has_partial_operands = any(layout.partial for layout in strategy.operands)
    for index, (whole, layout) in enumerate(zip(expected, strategy.results)):
        if index in bound.invariant:
            continue
        actual = {rank: its_results[index] for rank, its_results in results.items()}
        wanted = {rank: Piece(tuple(whole.shape), layout, grid, rank).take(whole) for rank in results}
        for rank, piece in wanted.items():
            _check_form(actual[rank], piece.shape, piece_dtype(Meta.of(whole), layout), subject)
        for rank, piece in wanted.items():
            is_first_of_its_group = not any(rank[axis] for axis in layout.partial)
            if is_first_of_its_group:
                combined = _combined(actual, rank, layout, grid).to(piece.dtype)
                _compare(combined, piece, operands, subject, may_cancel=has_partial_operands)


def _check_form(piece: Tensor, shape: torch.Size, dtype: torch.dtype, subject: str) -> None:
    if piece.shape != shape:
        raise RuleError(f"{subject} gives a piece of shape {list(piece.shape)}, not {list(shape)}.")
    if piece.dtype != dtype:
        raise RuleError(f"{subject} gives a piece of {piece.dtype}, not {dtype}.")


def _combined(pieces: dict[Coordinate, Tensor], rank: Coordinate, layout: Layout, grid: Grid) -> Tensor:
    """The rank's piece, combined with those of all ranks that hold other partial values of it."""
    if not layout.monoid:
        return pieces[rank]
    choices = [range(size) if axis in layout.partial else [rank[axis]] for axis, size in enumerate(grid)]
    terms = [pieces[other] for other in itertools.product(*choices)]
    return monoid_named(layout.monoid).fold(torch.stack(terms))


def _pieces(x: Tensor, layout: Layout, grid: Grid) -> Iterator[tuple[Coordinate, Tensor]]:
    """Yields each rank with its piece of `x`. Partial sums get terms of both signs, so that an op such as
    `relu`, which commutes with positive factors alone, does not pass for linear.

    Of an owned sum every rank gets all entries, since only the op knows which are its own.
    """
    generator = torch.Generator().manual_seed(0)
    x = x.to(piece_dtype(Meta.of(x), layout))
    shares = {}
    for axis in () if is_owned_sum(layout.monoid) else layout.partial:
        negative = -torch.rand(grid[axis] - 1, *x.shape, generator=generator).to(x.device)
        negative = torch.where(x.isfinite(), negative, 0)
        if not x.is_floating_point():
            negative = negative.round()
        shares[axis] = torch.cat([1 - negative.double().sum(0, keepdim=True), negative.double()])
    for rank in coordinates(grid):
        term = x
        for axis, its_shares in shares.items():
            share = its_shares[rank[axis]]
            term = torch.where(share == 0, 0, term * share).to(x.dtype)
        yield rank, conform(Piece(tuple(x.shape), layout, grid, rank).take(term), x.stride())


def _is_plainly_close(actual: Tensor, expected: Tensor) -> bool:
    """A quick test that settles most comparisons, at a tenth of the cost of the full one."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape) or actual.dtype == torch.complex32:
        return False
    if torch.equal(actual, expected):
        return True
    is_double = expected.dtype == torch.float64
    return is_double and torch.allclose(actual, expected, rtol=_TOLERANCE_BY_ITEMSIZE[8], atol=0)


def _compare(
    actual: Tensor, expected: Tensor, operands: Sequence[Tensor], subject: str, may_cancel: bool = False
) -> None:
    """Raises if the tensors differ by more than rounding, in proportion to the largest entry of the result
    and the operands. Huge entries, such as a mask's, count in full only if partial sums `may_cancel`."""
    if expected.is_meta or _is_plainly_close(actual, expected):
        return
    tolerance = scale = 0.0
    if expected.is_floating_point() or expected.is_complex():
        floats = [x for x in (expected, *operands) if x.is_floating_point() or x.is_complex()]
        itemsize = min(x.real.itemsize for x in floats)
        tolerance = _TOLERANCE_BY_ITEMSIZE.get(itemsize, _HALF_PRECISION_TOLERANCE)
        scale = max((float(x.detach().abs().nan_to_num(0, 0).max()) for x in floats if x.numel()), default=0)
        if not may_cancel:
            scale = min(scale, 1e3)
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        raise RuleError(f"{subject} differs from the whole op. {error}") from None
