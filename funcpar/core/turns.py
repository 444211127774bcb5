"""Gives a mesh one more axis, in time, whose coordinates are the turns of a loop.

A layout that splits this axis gives each turn a slice, and one that is partial over it gives each turn a term
of a total. So the rules that divide an op among ranks also divide it among turns. The axis always comes last.
"""


class Turns(int):
    """The size of the axis in time. Its type tells it from the mesh's own axes."""


def with_turns(grid: tuple[int, ...], turns: int) -> tuple[int, ...]:
    """Returns the mesh's grid, with an axis in time if there are several turns."""
    return (*without_turns(grid), Turns(turns)) if turns > 1 else without_turns(grid)


def without_turns(grid: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the sizes of the axes along which there are devices."""
    return grid[: time_axis(grid)]


def time_axis(grid: tuple[int, ...]) -> int | None:
    return len(grid) - 1 if grid and type(grid[-1]) is Turns else None
