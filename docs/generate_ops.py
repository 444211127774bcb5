"""Writes `ops.md` from the tables of rules and rewrites, and from the results of `benchmarks/opinfo.py`.

python docs/generate_ops.py
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from funcpar._torch.ops import Op
from funcpar.capture import rewrites
from funcpar.rules import tables
from funcpar.rules.notation import Rule

PAGE = Path(__file__).with_name("ops.md")
RESULTS = Path(__file__).parent.parent / "benchmarks/results/opinfo.json"

INTRODUCTION = """\
# Supported ops

<!-- Written by `python docs/generate_ops.py`. Edit that script or the tables, not this page. -->

These are the ATen ops that funcpar can divide. A function such as `F.linear`, `einsum` or `F.interpolate`
reaches the planner as some of them. Any other op still gives the right numbers: it runs whole on every
rank, and is listed in `plan.fallbacks`. So does a call that its op's rule does not cover. An op whose
result's shape depends on data, such as `nonzero`, cannot be captured. [Rules](rules.md) explains the
notation, and how to add an op of your own.

Every op that PyTorch tags as pointwise can be split along any dimension, whether or not it is listed here.

## What is checked

`python benchmarks/opinfo.py` runs PyTorch's OpInfo samples forward and backward, in float64 where the op has
it, and gives each distinct ATen call to `check_rule`. That tries every strategy on meshes of 2, 3, 4 and
2 x 2 ranks, with even, uneven and empty pieces and partial operands. Calls on tensors of more than
{largest_tensor:,} entries are left out. With torch {torch}, on a CPU:

| | |
| --- | --- |
| OpInfo entries | {database[entries]:,} |
| Samples | {database[samples]:,} |
| Distinct calls | {distinct_calls:,} |
{outcomes}
| Core ATen ops that can be divided | {core_ops[covered]} of {core_ops[total]} |

The other core ops are {uncovered}.

On a CPU, the kernels that need CUDA (flash, efficient and cuDNN attention, and the backward of the fused RMS
norm) are checked only for their pieces' shapes. Their values are checked
[on the mock card](evidence.md#cuda).
"""


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def names(ops: Iterable[Op]) -> str:
    """Lists the ops' names without their overloads, which say little and differ between versions of
    PyTorch."""
    return code(sorted({op.name().removeprefix("aten::").partition(".")[0] for op in ops}))


def heading(family: ModuleType) -> str:
    title = family.__name__.rpartition(".")[2].replace("_", " ").capitalize()
    return f"### {title}\n\n{family.__doc__}".rstrip() + "\n"


def cells(rule: Rule) -> tuple[str, ...]:
    varies = "by the call"
    return (
        f"`{rule.signature}`" if isinstance(rule.signature, str) else varies,
        varies if callable(rule.reduce) else ", ".join(f"`{f}` by {m}" for f, m in rule.reduce.items()),
        varies if callable(rule.whole) else code(rule.whole),
        varies if callable(rule.linear) else code(rule.linear),
    )


def sections() -> Iterator[str]:
    """Yields a table of rules for each family of ops, and then the ops that capture rewrites."""
    yield "## Rows\n\nEach row is the rule of the ops that it lists.\n"
    for family in tables.FAMILIES:
        alike = defaultdict(list)
        for op, rule in family.TABLE.items():
            alike[cells(rule)].append(op)
        yield heading(family)
        yield "| ops | signature | reduced | whole | linear in |\n| --- | --- | --- | --- | --- |"
        yield "".join(f"| {' | '.join((names(ops), *row))} |\n" for row, ops in alike.items())
    yield "## Rewrites\n\nCapture replaces these ops with others that have rows.\n"
    for family in rewrites.FAMILIES:
        yield f"{heading(family)}\n{names(family.TABLE)}\n"


def page() -> str:
    results: dict[str, Any] = json.loads(RESULTS.read_text())
    outcomes = "\n".join(f"| Calls: {what} | {count:,} |" for what, count in results["calls"].items())
    if fewest := results["fewest_calls_tried_of_an_unfinished_op"]:
        outcomes += f"\n| Fewest calls tried of an op that has some not reached | {fewest:,} |"
    uncovered = code(
        op.removeprefix("aten.").removesuffix(".default") for op in results["core_ops"]["uncovered"]
    )
    return "\n".join([INTRODUCTION.format(outcomes=outcomes, uncovered=uncovered, **results), *sections()])


if __name__ == "__main__":
    PAGE.write_text(page())
