"""What the notebooks share: their settings, the results files and the look of plots and tables.

Importing it makes the benchmark scripts importable.
"""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import Markdown, display

_BENCHMARKS = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(_BENCHMARKS))

QUICK = bool(os.environ.get("NOTEBOOK_QUICK"))
RESULTS = Path(os.environ.get("NOTEBOOK_RESULTS", _BENCHMARKS / "results"))
PICTURES = Path(os.environ.get("NOTEBOOK_PICTURES", _BENCHMARKS.parent / "docs"))

plt.rcParams |= {
    "figure.constrained_layout.use": True,
    "figure.dpi": 90,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def say(text: str) -> None:
    display(Markdown(text))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    say("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))


def machine(found: dict[str, Any]) -> str:
    """Describes the machine that a results file names."""
    gpu = found.get("gpu", "no GPU")
    return f"{found['processor']} with {found['cores']} cores and {gpu}, torch {found['torch']}"
