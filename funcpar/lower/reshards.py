"""Writes the steps of reshards into a program. `program.py` says what its link does."""

import operator
from collections.abc import Callable, Sequence

from torch import fx

from funcpar.core.layout import Coordinate, Grid
from funcpar.core.meta import Meta
from funcpar.lower.buckets import Member, Packing, packing
from funcpar.lower.marks import write_eager_call
from funcpar.lower.wrappers import Function
from funcpar.rules.reshard import ReshardStep, row_of, step_code


def lower_route(steps: Sequence[ReshardStep], meta: Meta, grid: Grid, coordinate: Coordinate) -> fx.Graph:
    """Returns the program with which the rank at `coordinate` reshards one tensor by these steps."""
    program = fx.Graph()
    link = program.placeholder("link")
    piece = program.call_method("pop", (program.placeholder("inputs"),))
    for step in steps:
        if row_of(step).collective:
            write_wait = write_start(link, packing([Member(step, meta)], grid, coordinate, False), [piece])
            (piece,) = write_wait()
        else:
            piece = write_eager_call(program, local_function(step, meta, grid, coordinate), step.kind, piece)
    program.output([piece])
    return program


def local_function(step: ReshardStep, meta: Meta, grid: Grid, coordinate: Coordinate) -> Function:
    """Returns the function that takes a step without a collective."""
    return step_code(step, meta, grid, coordinate).before


def write_start(
    link: fx.Node, code: Packing, pieces: Sequence[fx.Node], entry: fx.Node | None = None
) -> Callable[[], list[fx.Node]]:
    """Writes the start of a bucket. Returns a function that writes its wait and gives its results.

    If the bucket has an `entry` in the table of sizes, each call takes its `Packing` from there.
    """
    program = link.graph

    def write_call(name: str, *args: fx.Node) -> fx.Node:
        if entry is None:
            return write_eager_call(program, getattr(code, name), name, *args)
        return write_eager_call(program, lambda sized, *args: getattr(sized, name)(*args), name, entry, *args)

    packed = write_call("pack", *pieces)
    if entry is None:
        started = program.call_method("start", (link, tuple(code.transfer), packed))
    else:
        transfer = write_eager_call(program, operator.attrgetter("transfer"), "transfer", entry)
        started = program.call_method("start", (link, transfer, packed))
        started.meta["entry"] = entry.args[1]
    started.meta.update(transfer=code.transfer, sent=code.sent)

    def write_wait() -> list[fx.Node]:
        results = write_call("unpack", program.call_method("wait", (link, started)))
        return [program.call_function(operator.getitem, (results, index)) for index in range(len(pieces))]

    return write_wait
