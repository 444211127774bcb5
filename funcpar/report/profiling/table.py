"""Lays a profile's figures out as a table for a terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from funcpar.core.units import show_bytes, show_flops


class ProfileFigures(NamedTuple):
    """The columns of the table: two of FLOPs, and four of bytes."""

    forward: int
    backward: int
    activation: int
    parameter: int
    buffer: int
    saved: int

    def as_text(self) -> list[str]:
        flops = [self.forward, self.backward]
        sizes = [self.activation, self.parameter, self.buffer, self.saved]
        return [*map(show_flops, flops), *map(show_bytes, sizes)]


class ProfileRow(NamedTuple):
    """One line of the table: the name of a module or an op, and its costs."""

    label: str
    figures: ProfileFigures

    def indented(self) -> "ProfileRow":
        return self._replace(label=f"  {self.label}")


def tabulate(whole: ProfileRow, parts: Sequence[ProfileRow], ops_without_rule: Sequence[str]) -> str:
    """Returns a table with the whole in its first row, and the parts indented below it."""
    rows = [whole, *(part.indented() for part in parts)]
    table = [["", *ProfileFigures._fields]] + [[row.label, *row.figures.as_text()] for row in rows]
    label_width, *figure_widths = [max(map(len, column)) for column in zip(*table)]
    lines = []
    for label, *figures in table:
        cells = [figure.rjust(width) for figure, width in zip(figures, figure_widths)]
        lines.append("  ".join([label.ljust(label_width), *cells]))
    if ops_without_rule:
        lines += ["", f"No rule, so counted as one FLOP for each element: {', '.join(ops_without_rule)}"]
    return "\n".join(lines)


class _EqualLayers(NamedTuple):
    """Neighbouring modules that are shown once, since they cost the same in every part."""

    names: list[str]
    row: ProfileRow
    """The row of each of them, whose label is what follows the name."""
    parts: list[ProfileRow]

    def is_followed_by(self, name: str) -> bool:
        last = self.names[-1]
        return last.isdigit() and name == str(int(last) + 1)


def module_rows(root: str, modules: Mapping[str, ProfileRow]) -> list[ProfileRow]:
    """Returns the rows of the tree of modules below the path `root`. Equal numbered layers share their rows.

    Args:
        modules: A row for each module, by its path, with the name of its class as the label.
    """
    children: dict[str, list[str]] = defaultdict(list)
    for path in modules:
        parent, _, _ = path.rpartition(".")
        children[parent].append(path)

    def rows_below(parent: str) -> list[ProfileRow]:
        groups: list[_EqualLayers] = []
        for path in children[parent]:
            _, _, name = path.rpartition(".")
            class_name, figures = modules[path]
            row = ProfileRow("" if name == class_name else f" ({class_name})", figures)
            parts = rows_below(path)
            if (
                groups
                and groups[-1].is_followed_by(name)
                and (groups[-1].row, groups[-1].parts) == (row, parts)
            ):
                groups[-1].names.append(name)
            else:
                groups.append(_EqualLayers([name], row, parts))
        rows = []
        for names, row, parts in groups:
            title = names[0] if len(names) == 1 else f"{names[0]}..{names[-1]}, each"
            rows.append(row._replace(label=title + row.label))
            rows += [part.indented() for part in parts]
        return rows

    return rows_below(root)
