"""`Options`: the keyword arguments of `shard` and `shard_module`, once they have been checked."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P
from funcpar.core.units import parse_bytes, show_bytes
from funcpar.errors import ArgumentError, ArgumentTypeError, PlanError
from funcpar.ir.gradient_sums import REDUCE_DTYPES
from funcpar.ir.graph import CAPTURE_REVISION
from funcpar.planner import check_size
from funcpar.planner.plan import Plan


class Options(NamedTuple):
    """All but the last four fields are the arguments of `shard` with the same names."""

    in_specs: Any = None
    """The specs as the user wrote them, or a function that makes such specs from a call's `Arguments`."""
    out_specs: Any = None
    memory_limit: int | None = None
    donate_argnums: tuple[int, ...] = ()
    compile: bool = False
    plan: Plan | None = None
    reduce_dtype: torch.dtype | None = None
    microbatches: int | None = None
    wants_whole: Callable[[Meta, Sequence[Meta]], bool] | None = None
    """A function that says whether to replicate a result without a spec, given all that the call returns.
    If there is one, every replicated result is a plain tensor."""
    is_module: bool = False
    """Whether the first argument is a dict of parameters, which an optimizer outside the plan may train."""
    optimizer_copies: int | None = None
    """How many tensors of each trained parameter's size the loop holds during a call, if that is known.
    Every memory limit then leaves room for them, a given one too."""
    ragged: frozenset[str] = frozenset()
    """The names of the arguments whose second dimension is known to vary. It is symbolic from the first call
    on, which saves a capture and a search."""


def checked_options(
    mesh: Mesh,
    *,
    in_specs: Any = None,
    out_specs: Any = None,
    memory_limit: int | float | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    compile: bool = False,
    plan: Plan | None = None,
    reduce_dtype: torch.dtype | None = None,
    microbatches: int | None = None,
) -> Options:
    """Raises for a fault in `shard`'s arguments that shows before the first call."""
    if not (in_specs is None or isinstance(in_specs, P | tuple | list)):
        raise ArgumentTypeError(
            f"in_specs is a {type(in_specs).__name__}, but must be a tuple with one entry for each "
            "positional argument. For one argument, write in_specs=(specs,)."
        )
    check_size(mesh.grid)
    limit = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
    _check_reduce_dtype(reduce_dtype)
    microbatches = _checked_microbatches(microbatches)
    if plan is not None:
        _check_plan(plan, mesh, limit, reduce_dtype)
        reduce_dtype = reduce_dtype or plan.saved_schedule.reduce_dtype
        microbatches = _microbatches_of(plan, microbatches)
    donated = tuple(donate_argnums) if isinstance(donate_argnums, Sequence) else (donate_argnums,)
    if not all(type(number) is int and number >= 0 for number in donated):
        raise ArgumentError(
            f"donate_argnums is {donate_argnums!r}, but takes the positions of arguments, as in (0, 1)."
        )
    if not isinstance(compile, bool):
        raise ArgumentTypeError(f"compile is {compile!r}, but must be True or False.")
    return Options(in_specs, out_specs, limit, donated, compile, plan, reduce_dtype, microbatches)


def _checked_microbatches(count: Any) -> int | None:
    if count is None:
        return None
    is_integer = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if is_integer and count >= 1:
        return int(count)
    raise (ArgumentError if is_integer else ArgumentTypeError)(
        f"microbatches is {count!r}, but must be the number of slices of the batch, 1 or more, or None to "
        "leave that to the planner."
    )


def _microbatches_of(plan: Plan, asked: int | None) -> int | None:
    """The count for a call that follows the plan, or that keeps its layouts and is searched again."""
    slicing = plan.schedule.slicing
    if asked is not None and asked != plan.microbatches:
        raise PlanError(
            f"The plan has microbatches={plan.microbatches}, but this is {asked}. Leave out microbatches, or "
            "make a new plan."
        )
    return slicing.turns if slicing and not slicing.least_bytes else asked


def _check_reduce_dtype(dtype: Any) -> None:
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in REDUCE_DTYPES):
        return
    error_type = ArgumentError if isinstance(dtype, torch.dtype) else ArgumentTypeError
    raise error_type(
        f"reduce_dtype is {dtype!r}, but must be one of {', '.join(map(str, REDUCE_DTYPES))}, or None to "
        "sum each gradient in its parameter's dtype."
    )


def _check_plan(plan: Any, mesh: Mesh, memory_limit: int | None, reduce_dtype: torch.dtype | None) -> None:
    if not isinstance(plan, Plan):
        raise ArgumentTypeError(
            f"plan= takes a Plan, but got {plan!r}. To read a file, pass funcpar.load_plan(path)."
        )
    if list(plan.axes.items()) != list(mesh.shape.items()):
        raise PlanError(
            f"The plan was made for another mesh, with the axes {dict(plan.axes)}, and this is "
            f"{mesh}. Use the same axes in the same order, or make a new plan."
        )
    if plan.saved_schedule.revision != CAPTURE_REVISION:
        return  # it may be searched again, and then has another peak and sums in any dtype
    made_with = plan.saved_schedule.reduce_dtype
    if reduce_dtype is not None and reduce_dtype != made_with:
        raise PlanError(
            f"The plan was made with reduce_dtype={made_with}, but this is {reduce_dtype}. Leave out "
            "reduce_dtype, or make a new plan."
        )
    if memory_limit is not None and plan.peak_memory > memory_limit:
        raise PlanError(
            f"The plan needs {show_bytes(plan.peak_memory)}, but memory_limit is "
            f"{show_bytes(memory_limit)}. Raise the limit, or make a new plan."
        )
