"""Fits the H100's preset to NVIDIA's timings of single ops, and reports its error on those left out.

    python benchmarks/cost_model.py FOLDER

FOLDER has `h100-matmul.csv.gz`, `h100-attention.csv.gz` and `h100-nccl.csv.gz`, from the repository
ai-dynamo/aiconfigurator. A seeded half of each file's shapes is fitted. The other half is predicted with the
preset as it stands in `funcpar/core/presets.py`, whose figures are the fitted ones, rounded.
"""

import argparse
import csv
import gzip
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from measuring import write_results
from scipy.optimize import least_squares

import funcpar
from funcpar import Hardware, Mesh
from funcpar.core.hardware import PRESETS
from funcpar.core.kernel_time import AttentionShape, MatmulShape, kernel_time
from funcpar.rules.reshard.costs import time_without_casts

Row = dict[str, Any]
_BYTES = torch.bfloat16.itemsize
_MOST_FITTED, _PLOTTED, _PLANNED = 3000, 250, 25


def matmul_seconds(hardware: Hardware, row: Row) -> float:
    m, n, k = row["m"], row["n"], row["k"]
    moved = _BYTES * (m * k + n * k + m * n)
    return kernel_time(hardware, 2 * m * n * k, moved, torch.bfloat16, MatmulShape(m, n, k))


def attention_seconds(hardware: Hardware, row: Row) -> float:
    heads, length, width = row["batch"] * row["heads"], row["sequence"], row["head_dim"]
    shape = AttentionShape(heads, length, length / 2, width, is_backward=False, is_portable=False)
    moved = _BYTES * 2 * row["batch"] * (row["heads"] + row["kv_heads"]) * length * width
    return kernel_time(hardware, 2 * heads * length**2 * width, moved, torch.bfloat16, shape)


def collective_seconds(hardware: Hardware, row: Row) -> float:
    kind, ranks, size = row["op"].replace("alltoall", "all_to_all"), row["gpus"], row["bytes"]
    written = size // ranks if kind == "reduce_scatter" else size
    return time_without_casts(kind, (0,), size, written, (ranks,), hardware)


def planned_matmul(row: Row) -> float:
    return _planned(F.linear, (row["m"], row["k"]), (row["n"], row["k"]))


def planned_attention(row: Row) -> float:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    heads = row["heads"], row["kv_heads"], row["kv_heads"]
    return _planned(attend, *((row["batch"], each, row["sequence"], row["head_dim"]) for each in heads))


def _planned(function: Callable[..., Any], *shapes: tuple[int, ...]) -> float:
    arguments = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return funcpar.shard(function, Mesh(devices=1, hardware="h100")).plan(*arguments).time


class Part(NamedTuple):
    """Some rows of one file, and the fields that are fitted to them."""

    file: str
    selects: Callable[[Row], bool]
    seconds: Callable[[Hardware, Row], float]
    fields: tuple[str, ...]
    planned: Callable[[Row], float] | None = None
    """The time of a row's whole plan, to check that `seconds` gives what users see."""


PARTS = {
    "thin matmuls": Part(
        "matmul", lambda row: row["m"] <= 16, matmul_seconds, ("launch", "memory_efficiency")
    ),
    "matmuls": Part(
        "matmul",
        lambda row: min(row["m"], row["n"], row["k"]) >= 256,
        matmul_seconds,
        ("matmul_efficiency", "matmul_ramp"),
        planned_matmul,
    ),
    "attention": Part(
        "attention",
        lambda row: row["sequence"] >= 1024,
        attention_seconds,
        ("attention_efficiency", "attention_ramp", "attention_least_width"),
        planned_attention,
    ),
    "collectives": Part(
        "nccl",
        lambda row: True,
        collective_seconds,
        ("link_efficiency", "link_latency", "ring_latency", "link_ramp", "reduce_scatter_speed"),
    ),
}


def halves(path: Path) -> tuple[list[Row], list[Row]]:
    """Returns the rows to fit and those to test on. All timings of one shape fall in the same half."""
    with gzip.open(path, "rt") as file:
        rows = [
            {name: int(text) if text.isdigit() else text for name, text in row.items()}
            for row in csv.DictReader(file)
        ]
    fitted, left_out = [], []
    for row in rows:
        seconds = float(row.pop("microseconds")) / 1e6
        half = fitted if random.Random(str(row)).random() < 0.5 else left_out
        half.append(row | {"seconds": seconds})
    return fitted, left_out


def ratios(part: Part, hardware: Hardware, rows: Sequence[Row]) -> np.ndarray:
    return np.array([part.seconds(hardware, row) / row["seconds"] for row in rows])


def fit(part: Part, hardware: Hardware, rows: Sequence[Row]) -> Hardware:
    """Returns the hardware with the part's fields fitted, by a loss that outliers hardly move."""

    def with_fields(logarithms: np.ndarray) -> Hardware:
        return replace(hardware, **dict(zip(part.fields, np.exp(logarithms).tolist())))

    answer = least_squares(
        lambda logarithms: np.log(ratios(part, with_fields(logarithms), rows)),
        np.log([0.9 * getattr(hardware, field) for field in part.fields]),
        bounds=(-np.inf, [0 if field.endswith("efficiency") else np.inf for field in part.fields]),
        loss="soft_l1",
        f_scale=0.05,
    )
    return with_fields(answer.x)


def sample(rows: list[Row], count: int) -> list[Row]:
    return random.Random(0).sample(rows, min(count, len(rows)))


def report(part: Part, fitted: Hardware, rows: list[Row]) -> dict[str, Any]:
    preset = PRESETS["h100"]
    errors = np.abs(ratios(part, preset, rows) - 1)
    found = {
        "fitted": {field: float(f"{getattr(fitted, field):.3g}") for field in part.fields},
        "rows left out": len(rows),
        "median error": float(np.median(errors)),
        "ninth decile": float(np.quantile(errors, 0.9)),
    }
    if part.planned:
        differences = [part.planned(row) / part.seconds(preset, row) - 1 for row in sample(rows, _PLANNED)]
        found["largest difference of a whole plan"] = max(map(abs, differences))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    hardware, results = PRESETS["h100"], {}
    for name, part in PARTS.items():
        to_fit, left_out = (
            list(filter(part.selects, half)) for half in halves(folder / f"h100-{part.file}.csv.gz")
        )
        hardware = fit(part, hardware, sample(to_fit, _MOST_FITTED))
        results[name] = report(part, hardware, left_out)
        print(name, results[name], flush=True)
        points = [(row["seconds"], part.seconds(PRESETS["h100"], row)) for row in sample(left_out, _PLOTTED)]
        results[name]["published and predicted seconds"] = [f"{a:.3g} {b:.3g}" for a, b in points]
    write_results("cost_model", results)


if __name__ == "__main__":
    main()
