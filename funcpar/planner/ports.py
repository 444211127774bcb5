"""Builds the tree along which a value gets from the op that makes it to the ops that read it.

The tree's vertices are nodes of the solver's problem, and each of its edges costs a reshard. A value with
several readers gets an extra node, a hub: the value goes to the hub's layout once, and each reader is served
from there. So an all-reduce that three ops need is paid for, and run, once.

Where memory is short, the readers in each region get a hub of their own below that. The upper hub's layout is
then the one that is kept between regions: a weight is gathered there under ZeRO, and still split under FSDP.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from funcpar.core.layout import Layout
from funcpar.ir.graph import UPDATE
from funcpar.ir.regions import Region

Layouts = tuple[Layout, ...]


class Port(NamedTuple):
    """A node of the solver's problem, with the layout that one value has in each of that node's states."""

    node: int
    layouts: Layouts


class Branch(NamedTuple):
    """A reader or a hub in a value's tree. It needs the value from the op `start` to the op `end - 1`."""

    port: Port
    start: int
    end: int
    branches: tuple["Branch", ...] = ()
    """What a hub serves. A reader has none."""


class Reader(NamedTuple):
    """An op or an output that needs a value, and the region in which it does."""

    region: Region
    branch: Branch


def build_tree(
    readers: Sequence[Reader], add_hub: Callable[[Sequence[Branch]], Port], by_region: bool, is_input: bool
) -> list[Branch]:
    """Returns the branches that leave a value's source. `add_hub` adds a node that serves some branches."""

    def under_one_hub(branches: Sequence[Branch]) -> list[Branch]:
        if len(branches) < 2:
            return list(branches)
        start = min(branch.start for branch in branches)
        end = max(branch.end for branch in branches)
        return [Branch(add_hub(branches), start, end, tuple(branches))]

    if not by_region or len(readers) < 2:
        return under_one_hub([reader.branch for reader in readers])
    groups: dict[Region, list[Branch]] = defaultdict(list)
    for region, branch in readers:
        groups[region].append(branch)
    from_source: list[Branch] = []
    if is_input:  # the caller keeps it anyway, so an update reads it directly
        for region in [region for region in groups if region.kind == UPDATE]:
            from_source += under_one_hub(groups.pop(region))
    from_kept_copy: list[Branch] = []
    for branches in groups.values():
        from_kept_copy += under_one_hub(branches)
    return under_one_hub(from_kept_copy) + from_source


def tree_edges(source: Port, branches: Sequence[Branch]) -> Iterator[tuple[Port, Port]]:
    """Yields each edge of a value's tree, as the ports at its two ends."""
    for branch in branches:
        yield source, branch.port
        yield from tree_edges(branch.port, branch.branches)


def tree_paths(
    branches: Sequence[Branch], hubs: tuple[Port, ...] = ()
) -> Iterator[tuple[Port, tuple[Port, ...]]]:
    """Yields each reader in a value's tree, with the hubs on the way to it."""
    for branch in branches:
        if branch.branches:
            yield from tree_paths(branch.branches, (*hubs, branch.port))
        else:
            yield branch.port, hubs
