"""A profile as a table for a terminal: by submodule, or by op where there are none."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from funcpar.core.units import show_bytes, show_flops

if TYPE_CHECKING:
    from funcpar.report.profiling.sums import Profile

_HEADINGS = ["", "forward", "backward", "activation", "parameter", "buffer", "saved"]
_Row = tuple[str, tuple[float, ...]]


def tabulate(profile: "Profile") -> str:
    children: dict[str, list[Profile]] = defaultdict(list)
    for path, module in profile.modules.items():
        children[path.rpartition(".")[0]].append(module)
    rows = [(profile.name or profile._kind, _figures(profile)), *_rows(profile.name, children)]
    if not children and len(profile.ops) > 1:
        rows += [(f"  {op.name}", _figures(op)) for op in profile.ops]
    cells = [_HEADINGS] + [
        [label, *map(show_flops, row[:2]), *map(show_bytes, row[2:])] for label, row in rows
    ]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    lines = ["  ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in cells]
    if profile._without_rule:
        lines += ["", f"No rule, so counted as one FLOP for each element: {', '.join(profile._without_rule)}"]
    return "\n".join(lines)


def _rows(parent: str, children: dict[str, list["Profile"]]) -> Iterator[_Row]:
    """Numbered layers that follow each other and cost the same in every part are shown once."""
    runs: list[tuple[list[str], list[_Row]]] = []
    for module in children.get(parent, ()):
        name = module.name.rpartition(".")[2]
        rows = [
            ("" if name == module._kind else f" ({module._kind})", _figures(module)),
            *_rows(module.name, children),
        ]
        last = runs[-1][0][-1] if runs else ""
        if last.isdigit() and name == str(int(last) + 1) and runs[-1][1] == rows:
            runs[-1][0].append(name)
        else:
            runs.append(([name], rows))
    for names, ((kind, figures), *below) in runs:
        yield f"  {names[0] if len(names) == 1 else f'{names[0]}..{names[-1]}, each'}{kind}", figures
        yield from ((f"  {label}", row) for label, row in below)


def _figures(profile: "Profile") -> tuple[float, ...]:
    memory, saved = profile.memory.forward, sum(x.nbytes for tensors in profile.saved for x in tensors)
    return (
        profile.flops.forward,
        profile.flops.backward,
        memory.activation,
        memory.parameter,
        memory.buffer,
        saved,
    )
