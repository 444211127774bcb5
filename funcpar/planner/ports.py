"""How a value gets from the node that makes it to the nodes that use it.

A value with several users gets one more node of the problem, its hub: the value goes to the hub's layout
once, and each user is served from there. So an all-reduce that three ops need is paid for, and run, once.

Where memory is short, the users of each phase get a hub of their own below that. The upper hub is then the
layout that is kept between phases: a weight's is gathered under ZeRO, and still split under FSDP.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from funcpar.core.layout import Layout
from funcpar.ir.graph import BACKWARD, RECOMPUTE, UPDATE

Layouts = tuple[Layout, ...]


class Port(NamedTuple):
    """Where a value meets a node of the problem: the value's layout in each of that node's states."""

    node: int
    layouts: Layouts


class Branch(NamedTuple):
    """A user or a hub, the times at which it needs the value, and what a hub serves."""

    port: Port
    start: int
    end: int
    branches: tuple["Branch", ...] = ()


def stage(phase: str) -> str:
    return BACKWARD if phase == RECOMPUTE else phase


def grow(
    users: Sequence[tuple[str, Branch]],
    make_hub: Callable[[Sequence[Branch]], Port],
    by_phase: bool,
    is_input: bool,
) -> list[Branch]:
    """The branches at a value's source, for its users and their phases."""

    def joined(branches: Sequence[Branch]) -> list[Branch]:
        if len(branches) < 2:
            return list(branches)
        span = min(branch.start for branch in branches), max(branch.end for branch in branches)
        return [Branch(make_hub(branches), *span, tuple(branches))]

    if not by_phase or len(users) < 2:
        return joined([user for _, user in users])
    groups: dict[str, list[Branch]] = {}
    for phase, user in users:
        groups.setdefault(stage(phase), []).append(user)
    # The caller keeps an input anyway, so the update reads it directly.
    direct = joined(groups.pop(UPDATE, [])) if is_input else []
    return joined([branch for group in groups.values() for branch in joined(group)]) + direct


def legs(source: Port, branches: Sequence[Branch]) -> Iterator[tuple[Port, Port]]:
    for branch in branches:
        yield source, branch.port
        yield from legs(branch.port, branch.branches)


def paths(
    branches: Sequence[Branch], above: tuple[Port, ...] = ()
) -> Iterator[tuple[Port, tuple[Port, ...]]]:
    """Each user, with the hubs on the way to it."""
    for branch in branches:
        yield from (
            paths(branch.branches, (*above, branch.port)) if branch.branches else [(branch.port, above)]
        )
