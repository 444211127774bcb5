"""Writes the manual's measured figures into its pages, from the files in `benchmarks/results/`.

    python docs/generate_figures.py

A page asks for figures with the two lines `<!-- figures: NAME -->` and `<!-- end of figures -->`. The
function `BLOCKS[NAME]` writes all that stands between them.
"""

import json
import math
import re
import statistics
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_MARKED = re.compile(
    r"^(<!-- figures: ([\w-]+) -->\n).*?^(<!-- end of figures -->)$", re.MULTILINE | re.DOTALL
)
_NOT_MEASURED = "Not measured"
_SMALL_GPT2, _LARGE_GPT2, _RESNET = "distilgpt2, 2 x 32", "distilgpt2, 8 x 128", "ResNet-18, 32 images"
_WORKLOADS = {
    _LARGE_GPT2: "distilgpt2, AdamW, 8 x 128 tokens",
    _SMALL_GPT2: "distilgpt2, AdamW, 2 x 32 tokens",
    "Llama block of 2,048, 2 x 64": "A Llama block of width 2,048, AdamW, 2 x 64 tokens",
    "Llama block of 512, 2 x 64": "A Llama block of width 512, AdamW, 2 x 64 tokens",
    _RESNET: "ResNet-18, SGD, 32 images of 224 x 224",
}
"""The pages' description of each workload of `benchmarks/step_time.py`."""
_PLANNED = {
    "distilgpt2": "distilgpt2, 8 x 128 tokens, `(2, 2)`",
    "llama-8b": "Llama-3-8B, 64 x 4,096 tokens, `(8, 8)` H100",
    "llama-70b": "Llama-3-70B, 256 x 4,096 tokens, `(4, 8, 8)` H100",
    "llama-8b-320-blocks": "Llama-3-8B with 320 blocks, `(8, 8)` H100",
    "llama-8b-320-blocks-roomy": "The same, with 10 times the memory",
}
_PINNED = {
    "experts-gpt2-xl-16": "GPT-2 XL, 16 x 1,024",
    "experts-gpt2-xl-512": "GPT-2 XL, 512 x 1,024",
    "experts-llama-8b-8": "Llama-3-8B, 8 x 4,096",
    "experts-llama-8b-64": "Llama-3-8B, 64 x 4,096",
    "experts-qwen2-7b-64": "Qwen2-7B, 64 x 4,096",
    "experts-resnet-50-64": "ResNet-50, 64",
    "experts-resnet-50-8192": "ResNet-50, 8,192",
}
"""The same for the cases of `benchmarks/planning.py`: those that are timed, and those with pinned layouts."""

Row = dict[str, Any]


def read(name: str) -> Any:
    """Returns the results in the named file."""
    return json.loads((RESULTS / f"{name}.json").read_text())["results"]


def machine(name: str) -> str:
    """Describes the machine on which the named file was written."""
    facts = json.loads((RESULTS / f"{name}.json").read_text())["machine"]
    return f"{facts['processor']} with {facts['cores']} cores, torch {facts['torch'].partition('+')[0]}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def mib(count: float) -> str:
    return f"{count / 2**20:,.0f}"


def median_and_range(row: Row) -> str:
    median, least, most = row["median"], row["least"], row["most"]
    if median < 0.1:
        return f"{median * 1e3:.0f} ms ({least * 1e3:.0f} to {most * 1e3:.0f})"
    digits = 2 if median < 1 else 1
    return f"{median:.{digits}f} s ({least:.{digits}f} to {most:.{digits}f})"


def time_ratio(row: Row, other: Row) -> str:
    """Returns one median time over another, and says so if the recorded spreads cannot tell them apart.

    A spread is the confidence interval of the median, or the whole range where none was recorded.
    """
    low = max(each.get("low", each["least"]) for each in (row, other))
    high = min(each.get("high", each["most"]) for each in (row, other))
    ratio = f"{row['median'] / other['median']:.2f}"
    return f"{ratio} (within the noise)" if low <= high else ratio


def is_comparable(*rows: Row) -> bool:
    """Says whether these contenders were all timed under the same recorded settings of the allocator."""
    settings = {row.get("allocator") for row in rows}
    return len(settings) == 1 and None not in settings


def _comparable_steps(part: str, workload: str) -> dict[str, Row]:
    """Returns each contender's step times for a workload, or nothing unless they can be compared."""
    rows = read("step_time_cpu").get(part, {}).get(workload, {})
    return rows if is_comparable(*rows.values()) else {}


def headlines() -> str:
    """Returns the README's list of main figures."""
    items = [_cpu_headline(), _mock_card_headline(), _planning_headline()]
    return "\n".join(paragraph(f"- {item}", indent="  ") for item in items)


def _cpu_headline() -> str:
    memory = read("step_time_cpu")["memory"]
    workloads = (_SMALL_GPT2, _LARGE_GPT2)
    shares = [memory[name]["funcpar"]["bytes"] / memory[name]["DDP"]["bytes"] for name in workloads]
    text = (
        f"On two CPU ranks, a distilgpt2 step takes {min(shares):.0%} to {max(shares):.0%} of DDP's memory."
    )
    steps = [_comparable_steps("peers", name) for name in (*workloads, _RESNET)]
    if not all(steps):
        return text
    small, large, resnet = (time_ratio(rows["DDP"], rows["funcpar"]) for rows in steps)
    return (
        f"{text} With the same allocator settings for both, DDP's time over funcpar's is {small} at a small "
        f"batch and {large} at a large one. On ResNet-18, where only funcpar shares batch statistics, it is "
        f"{resnet}."
    )


def _mock_card_headline() -> str:
    gpt2 = read("gpu_step_mock")["gpt2"]["one card"]
    ours, eager = gpt2["funcpar.shard"], gpt2["eager"]
    waits = f"waits for the card {ours['syncs']} times" if ours["syncs"] else "never waits for the card"
    batch, long = read("gpu_memory_batch_mock"), read("gpu_memory_long_mock")
    runs = [batch["shard"], batch["shard_module"], long["shard_module"]]
    error = max(abs(run["allocated_over_planned"] - 1) for run in runs)
    return (
        f"On the [mock card](tests/mock_gpu/README.md), a GPT-2 step with dropout takes {ours['launches']} "
        f"launches where eager takes {eager['launches']}, and {waits}. Llama-3-8B trains on 8 cards within "
        f"{max(math.ceil(100 * error), 1)}% of its planned memory, also at 131,072 tokens. These are counts, "
        "not timings."
    )


def _planning_headline() -> str:
    small, large = (read("planning")[case]["seconds"] for case in ("llama-8b", "llama-70b"))
    return (
        f"Planning needs no GPU. It takes {small:.0f} s for Llama-3-8B on 64 H100s, and {large:.0f} s for "
        "Llama-3-70B on 256."
    )


def step_time() -> str:
    """Returns the table of step times against the peers, for the runs in which all had one allocator."""
    lines = []
    for part, title in (("peers", "no"), ("compiled", "yes")):
        for workload, description in _WORKLOADS.items():
            if rows := _comparable_steps(part, workload):
                ours = rows.pop("funcpar")
                peers = ", ".join(f"{name} {time_ratio(row, ours)}" for name, row in rows.items())
                lines.append([description, title, median_and_range(ours), peers])
    if not lines:
        return "No step times have been recorded with the same allocator settings for every contender."
    header = ["workload", "all compiled", "funcpar: median (range)", "each peer's time over funcpar's"]
    return f"{table(header, lines)}\n\nMachine: {machine('step_time_cpu')}."


def step_memory() -> str:
    """Returns the table of each workload's peak memory, against its prediction and the peers'."""
    lines = []
    for workload in _WORKLOADS:
        rows = read("step_time_cpu")["memory"][workload]
        free, tightest = rows["funcpar"], rows["funcpar, tightest"]
        other_peer = rows.get("DDP") or rows["DTensor"]
        lines.append(
            [
                workload,
                mib(free["bytes"]),
                f"{free['bytes'] / free['predicted']:.3f}",
                mib(tightest["bytes"]),
                f"{tightest['bytes'] / tightest['limit']:.3f}",
                mib(rows["FSDP2"]["bytes"]),
                mib(other_peer["bytes"]),
            ]
        )
    ours = ["funcpar", "over its prediction", "under the tightest limit", "over that limit"]
    return table(["workload", *ours, "FSDP2", "DDP or DTensor"], lines)


def call_cost() -> str:
    """Returns the table of what a cached call costs beyond its program."""
    call = {name: row["over"] * 1e3 for name, row in read("step_time_cpu")["overhead"].items()}
    guard = {name: row["median"] * 1e3 for name, row in read("guards").items()}
    lines = [
        [
            "A cached call with 500 DTensors in and out, beyond the program that it runs",
            "3 ms",
            f"{call['kept']:.1f} ms, and {call['donated']:.1f} ms if it donates them",
            "`step_time.py overhead`",
        ],
        [
            "Checking the [guard](sharding.md#python-state) of Llama-3-8B",
            "1 ms",
            f"{guard['a whole step']:.2f} ms for a whole step, and {guard['shard_module']:.2f} ms under "
            "`shard_module`",
            "`python benchmarks/guards.py`",
        ],
    ]
    return table(["case", "target", "median", "command"], lines)


def one_device() -> str:
    """Returns the table that compares a mesh of one device with eager PyTorch."""
    lines = []
    for case, rows in read("one_device").items():
        ours = rows["funcpar"]
        for name, title in (("eager", "The same function, eagerly"), ("ordinary loop", "An ordinary loop")):
            other = rows[name]
            time = _NOT_MEASURED
            if is_comparable(ours, other):
                time = f"{median_and_range(ours)}: {time_ratio(ours, other)}"
            memory = f"{mib(ours['bytes'])} MiB: {ours['bytes'] / other['bytes']:.2f}"
            lines.append([case.removeprefix("dropout "), title, time, memory])
    return table(["dropout", "compared with", "funcpar's time: ratio", "funcpar's memory: ratio"], lines)


def cost_model() -> str:
    """Returns how the free plans compare with pinned ones, and how good the predicted times are."""
    results = read("step_time_cpu")["model"]
    lines, pinned_count = [], 0
    for workload, rows in results["plans"].items():
        free = rows.pop("free")
        quickest = min(rows, key=lambda layout: rows[layout]["median"])
        lines.append([workload, quickest, time_ratio(free, rows[quickest])])
        pinned_count += len(rows)
    hardware = results["hardware"]
    summary = (
        f"Over the {pinned_count} pinned plans, the median error of the predicted time is "
        f"{results['error']:.0%}. The predictions use what `Hardware.measure` found: "
        f"{hardware['flops_32'] / 1e9:.0f} GFLOP/s in float32 and {hardware['flops_16'] / 1e9:.0f} in "
        f"bfloat16, {hardware['memory_bandwidth'] / 1e9:.0f} GB/s of memory, a link of "
        f"{hardware['link_bandwidth'] / 1e9:.1f} GB/s and {hardware['link_latency'] * 1e3:.1f} ms, and an "
        f"overlap of {hardware['overlap']:.0%}."
    )
    header = ["workload", "quickest pinned layout", "the free plan's time over that one's"]
    return f"{table(header, lines)}\n\n{paragraph(summary)}"


def gpu_step() -> str:
    """Returns the table of a GPT-2 step's launches, syncs and host time on the mock card."""
    results, lines = read("gpu_step_mock")["gpt2"], []
    for world in ("one card", "rank 0 of 8"):
        for name, row in results[world].items():
            contender = f"`{name.removeprefix('funcpar.')}`" if "." in name else name
            host = f"{row['host_ms']:.1f}"
            if "host_ms_low" in row:
                host += f" ({row['host_ms_low']:.1f} to {row['host_ms_high']:.1f})"
            lines.append([world.capitalize(), contender, row["launches"], row["syncs"], host])
    return table(["world", "contender", "launches", "syncs", "host, ms"], lines)


def _missed_peer_targets(rows: dict[str, Any]) -> list[str]:
    targets = [
        ("the launches", "launches", "torch.compile"),
        ("the host time", "host_ms", "torch.compile"),
        ("the peak", "peak_gib", "torch.compile"),
        ("the bytes", "moved_gb", "Liger Kernel"),
    ]
    return [
        f"{target} under `{ours}`"
        for target, column, peer in targets
        for ours in ("shard", "shard_module")
        if rows[f"funcpar.{ours}"][column] > rows[peer][column]
    ]


def convergence() -> str:
    """Returns the sentences on a pretrained model's training on the Triton source."""
    found = read("convergence")
    kernels = ", ".join(f"{count} `{name}`" for name, count in found["kernels"].items())
    return paragraph(
        f"`{found['model']}` trains for {len(found['losses'])} steps of AdamW in float32 on {found['ranks']} "
        f"ranks, with {kernels} in its plan. The largest relative difference from eager's loss in any step "
        f"is {found['largest_difference']:.1e}."
    )


def gpu_peers() -> str:
    """Returns the table of Llama's and Gemma's steps beside the peers' on the mock card, and the verdicts."""
    results, lines, verdicts = read("gpu_step_mock"), [], []
    for part, model in (("llama-1b", "Llama-3.2-1B"), ("gemma-1b", "Gemma 3 1B")):
        for name, row in results[part]["contenders"].items():
            contender = f"`{name.removeprefix('funcpar.')}`" if "." in name else name
            host = "{host_ms:.1f} ({host_ms_low:.1f} to {host_ms_high:.1f})".format(**row)
            sizes = [f"{row['peak_gib']:.2f}", f"{row['moved_gb']:.1f}"]
            lines.append([model, contender, row["launches"], row["syncs"], host, *sizes])
        missed = _missed_peer_targets(results[part]["contenders"])
        verdicts.append(f"{model} misses {' and '.join(missed)}." if missed else f"{model} meets them all.")
    header = ["model", "contender", "launches", "syncs", "host, ms", "peak, GiB", "moved, GB"]
    targets = (
        "The targets, for both `shard` and `shard_module`, are no more launches and no more host time than "
        "`torch.compile`, a lower peak than its, and no more bytes moved than Liger Kernel."
    )
    return f"{table(header, lines)}\n\n{paragraph(' '.join([targets, *verdicts]))}"


def fused_calls() -> str:
    """Returns the table of each fused op's host time on the mock card."""
    results = read("gpu_step_mock")["fused-call"]
    rows = {op: row for op, row in sorted(results.items()) if isinstance(row, dict)}
    lines = []
    for op, row in rows.items():
        in_plan = f"{row['in_plan_us']:.0f}"
        if row["in_plan_us"] > 20:
            in_plan += ", over the target"
        times = [in_plan, f"{row['unprepared_us']:.0f}", f"{row['torch_add_us']:.0f}"]
        lines.append([f"`{op}`", row["launches"], *times])
    return table(["op", "launches", "in a plan, us", "unprepared, us", "one `torch.add`, us"], lines)


def agreement() -> str:
    """Returns the table of what the ranks' checks with each other cost in a step."""
    results, lines = read("gpu_step_mock")["agreement"], []
    for ranks in ("4", "32"):
        row = results[ranks]
        times = [f"{row['busiest_rank_cpu_ms']:.1f}", f"{row['calling_thread_cpu_ms']:.1f}"]
        lines.append([ranks, row["messages_per_rank"], *times])
    return table(["ranks", "messages from each", "busiest rank, ms", "mean calling thread, ms"], lines)


_GPU_MEMORY_COLUMNS = ["through", "planned", "allocated", "reserved", "retries"]


def _gpu_memory_cells(contender: str, row: Row) -> list[Any]:
    name = f"`{contender}`" if contender.startswith("shard") else contender
    if not row["fits"]:
        return [name, "", "out of memory", "", ""]
    planned = f"{row['planned_gib']:.1f}" if "planned_gib" in row else ""
    return [name, planned, f"{row['allocated_gib']:.1f}", f"{row['reserved_gib']:.1f}", row["retries"]]


def gpu_memory() -> str:
    """Returns the table of Llama-3-8B's memory on the mock card."""
    lines = []
    for case, batch in (("batch", "16 x 8,192 tokens"), ("long", "1 x 131,072 tokens")):
        for contender, row in read(f"gpu_memory_{case}_mock").items():
            lines.append([batch, *_gpu_memory_cells(contender, row)])
    return table(["Llama-3-8B", *_GPU_MEMORY_COLUMNS], lines)


def small_cards() -> str:
    """Returns the table of smaller models' memory under smaller cards' limits."""
    lines = []
    for title, row in read("gpu_memory_small_mock").items():
        model, batch, card, contender = title.rsplit(", ", 3)
        lines.append([model, batch, card, *_gpu_memory_cells(contender, row)])
    return table(["model, cut to a few layers", "batch", "card", *_GPU_MEMORY_COLUMNS], lines)


def planning_time() -> str:
    """Returns the table of the time and the memory that planning takes."""
    results, lines = read("planning"), []
    for case, description in _PLANNED.items():
        row = results[case]
        times = [f"{row[key]:.3g} s" for key in ("seconds", "cpu seconds", "search cpu seconds")]
        gap = f"{row['gap']:.2%}" if row["gap"] >= 1e-4 else "under 0.01%"
        peak = f"{row['predicted GiB']:.3g} GiB{', recomputing' if row['recomputes'] else ''}"
        lines.append([description, *times, f"{row['process GiB']:.1f} GiB", gap, peak])
    header = ["case", "wall time", "CPU time", "of which search", "process memory", "gap", "predicted peak"]
    return f"{table(header, lines)}\n\nMeasured on {machine('planning')}."


def pinned_layouts() -> str:
    """Returns the table of well-known layouts' predicted times over the free plan's."""
    results, lines = read("planning"), []
    for case, description in _PINNED.items():
        pinned = results[case]
        free = pinned.pop("free")
        cells = [row if isinstance(row, str) else f"{row['over free']:.3f}" for row in pinned.values()]
        lines.append([description, f"{free['predicted seconds'] * 1e3:.3g} ms", *cells])
    return table(["model, batch", "free plan", *pinned], lines)


def single_ops() -> str:
    """Returns the table of the cost model's errors on the timings that it was not fitted to."""
    titles = {
        "matmuls": "Matmuls with every side from 256",
        "thin matmuls": "Matmuls of up to 16 rows, which memory limits",
        "attention": "Causal attention from 1,024 tokens",
        "collectives": "NCCL's four collectives on 2, 4 and 8 cards",
    }
    results, lines = read("cost_model"), []
    for name, title in titles.items():
        row = results[name]
        lines.append(
            [title, f"{row['rows left out']:,}", f"{row['median error']:.1%}", f"{row['ninth decile']:.0%}"]
        )
    return table(["on H100s", "timings", "median error", "nine in ten are within"], lines)


def training_runs() -> str:
    """Returns the table of predicted over published throughput."""
    columns, lines = ("funcpar's kernels", "their kernels"), []
    errors: dict[str, list[float]] = {column: [] for column in columns}
    for row in read("training_runs").values():
        for column in columns:
            errors[column].append(row[column]["tokens per second"] / row["published"] - 1)
        layout = " x ".join(f"{size} {axis}" for axis, size in row["layout"].items())
        setting = f"{row['recomputation'].replace('_', ' ')}{', compiled' if row['compile'] else ''}"
        cells = [f"{errors[column][-1]:+.0%}" for column in columns]
        lines.append([row["model"], row["hardware"], layout, setting, f"{row['published']:,.0f}", *cells])
    for title, summary in (("Median", statistics.median), ("Largest", max)):
        cells = [f"**{summary(map(abs, errors[column])):.0%}**" for column in columns]
        lines.append([f"**{title} error**", "", "", "", "", *cells])
    header = ["model", "card", "layout", "recomputation", "published tokens/s per card"]
    return table([*header, *(f"predicted with {column}" for column in columns)], lines)


def small_graphs() -> str:
    """Returns the table of the longest time and the most memory that any small graph's planning takes."""
    by_mesh: dict[str, list[Row]] = {}
    for cases in read("small_graphs").values():
        for case, rows in cases.items():
            by_mesh.setdefault(case.split()[0], []).extend(rows.values())
    lines = []
    for mesh, rows in by_mesh.items():
        seconds = [row["cpu seconds"] for row in rows]
        memory = f"{max(row['process GiB'] for row in rows):.1f} GiB"
        lines.append(
            [mesh, len(rows), f"{statistics.median(seconds):.1f} s", f"{max(seconds):.1f} s", memory]
        )
    return table(["mesh", "cases", "median CPU time", "longest", "most process memory"], lines)


def plan_command() -> str:
    """Returns what `funcpar plan` prints for Llama-3-8B, and how long it takes."""
    row = read("plan_command")["llama-8b"]
    shown = "\n".join(["```text", f"$ {row['command']}", *row["printed"], "```"])
    took = (
        f"That takes {row['seconds']:.0f} s (`python benchmarks/plan_command.py`; {machine('plan_command')})."
    )
    return f"{shown}\n\n{paragraph(took)}"


def plan_command_in_brief() -> str:
    """Returns the command for GPT-2 with its table alone."""
    row = read("plan_command")["gpt2"]
    _, rows, *_ = "\n".join(row["printed"]).split("\n\n")
    return "\n".join(["```text", f"$ {row['command']}", rows, "```"])


def accumulation() -> str:
    """Returns the table of predicted peaks by the number of microbatches."""
    lines = []
    for turns, row in read("accumulation").items():
        lines.append([turns, f"{row['GiB with room']:.2f} GiB", f"{row['smallest GiB']:.2f} GiB"])
    return table(["microbatches", "peak with room to spare", "smallest peak found"], lines)


def microbatches() -> str:
    """Returns the figures of steps that run in loops."""
    results = read("microbatches")
    planned = [
        [
            f"{int(sequences):,}",
            row["microbatches"],
            "yes" if row["recomputes"] else "no",
            f"{row['planning seconds']:.0f} s",
            f"{row['predicted GiB']:.1f} GiB",
            f"{row['predicted tokens per second']:,.0f}",
        ]
        for sequences, row in results["planning"].items()
    ]
    header = ["sequences", "microbatches", "recomputes", "planning", "predicted peak", "predicted tokens/s"]
    peers, head, towers = results["peers"], results["head"], results["towers"]
    trained = [[name, median_and_range(row), mib(row["bytes"])] for name, row in peers.items()]
    over_plan = peers["funcpar"]["bytes"] / peers["funcpar"]["predicted"]
    others = (
        f"funcpar's peak there is {over_plan:.3f} of its plan's. Under `head`, on the {head['card']} card, "
        f"the step takes {head['GiB']:.1f} GiB, with the logits in {head['turns']} slices and "
        f"{head['recomputed matmuls']} matmuls recomputed. Under `towers` it takes {mib(towers['bytes'])} "
        f"MiB where eager takes {mib(towers['eager bytes'])}, in {towers['loops']} loops of "
        f"{towers['microbatches']} turns. The gradients differ by {towers['relative difference']:.0e} of "
        f"their norm. Measured on {machine('microbatches')}."
    )
    tables = table(header, planned), table(["`peers`", "step", "peak, MiB"], trained)
    return "\n\n".join([*tables, paragraph(others)])


def long_sequences() -> str:
    """Returns the figures of attention that is split along the sequence."""
    results = read("long_sequences")
    planned, steps = results["planning"], results["one_head"]["steps"]
    speedup = steps["one rank"]["median"] / steps["all ranks"]["median"]
    times = table(["`one_head`", "step"], [[name, median_and_range(row)] for name, row in steps.items()])
    text = (
        f"So {results['one_head']['ranks']} ranks are {speedup:.2f} times as fast as one. The million tokens "
        f"are planned in {planned['planning seconds']:.0f} s, and the busiest rank has "
        f"{planned['busiest over mean']:.3f} times the mean of the scores. **Predicted:** a peak of "
        f"{planned['predicted GiB']:.1f} GiB, and {planned['predicted seconds']:.1f} s for a step. "
        f"Measured on {machine('long_sequences')}."
    )
    return "\n\n".join([times, paragraph(text)])


def experts() -> str:
    """Returns the figures of mixtures of experts."""
    results = read("experts")
    planned = [
        [
            mesh,
            "; ".join(f"{count} by {factors}" for factors, count in row["splits"].items()),
            f"{row['FLOPs over share']:.2f}",
            row["recomputed layers"],
            len(row["fallbacks"]),
            f"{row['planning seconds']:.0f} s",
            f"{row['predicted GiB']:.1f} GiB",
            f"{row['predicted seconds']:.2f} s",
        ]
        for mesh, row in results["planning"].items()
    ]
    header = ["mesh", "layers' splits, by axis", "FLOPs over the share", "layers recomputed", "fallbacks"]
    header += ["planning", "predicted peak", "predicted step"]
    peers = results["peers"]
    trained = [
        [
            name,
            median_and_range(row),
            time_ratio(row, peers["funcpar"]) if name != "funcpar" else "",
            mib(row["bytes"]),
        ]
        for name, row in peers.items()
    ]
    tables = table(header, planned), table(["`peers`", "step", "over funcpar's", "peak, MiB"], trained)
    over_plan = peers["funcpar"]["bytes"] / peers["funcpar"]["predicted"]
    summary = f"funcpar's peak there is {over_plan:.2f} of its plan's. Measured on {machine('experts')}."
    return "\n\n".join([*tables, paragraph(summary)])


def checkpoint_memory() -> str:
    """Returns the table of a rank's peak memory while a model is initialised, loaded and saved."""
    stages, lines = ("init", "load safetensors", "load", "save"), []
    for ranks, row in read("large_model")["bytes_by_ranks"].items():
        peaks = [f"{mib(row[f'{stage}: tensors'])} ({mib(row[f'{stage}: resident'])})" for stage in stages]
        lines.append([ranks, mib(row["pieces"]), *peaks])
    return table(
        ["ranks", "its pieces", "initialise", "load safetensors", "load a checkpoint", "save"], lines
    )


def page_size() -> str:
    """Returns the paragraph on the size and speed of a large plan's page."""
    row = read("plan_page")["llama-70b"]
    return paragraph(
        f"For a training step of Llama-70B on 256 devices, the page has {row['bytes'] / 1e6:.1f} MB. It "
        f"takes {row['cpu seconds to write']:.1f} s to write, and {row['median seconds to load']:.1f} s to "
        f"load in headless Chromium (`python benchmarks/plan_page.py`; {machine('plan_page')})."
    )


def random_runs() -> str:
    """Returns the table of the long runs of random programs and sequences."""
    lines = []
    for name, options in (("random_programs", ""), ("random_sizes", " --sizes")):
        count, failed = read(name)["programs"], read(name)["failed seeds"]
        lines.append(
            [f"`random_programs.py --programs {count}{options}`", f"{count:,} programs", len(failed)]
        )
    for name, options in (("state_sequences", ""), ("state_sequences_on_ranks", " --ranks")):
        results = read(name)
        sequences, actions = results["counts"]["sequences"], results["counts"]["actions"]
        command = f"`state_sequences.py --sequences {sequences}{options}`"
        lines.append([command, f"{sequences:,} sequences, {actions:,} actions", len(results["failed"])])
    return table(["command, in `benchmarks/`", "what ran", "differed from eager"], lines)


def contest() -> str:
    """Returns the table of the solver's answers to the contest's problems."""
    lines = []
    for name, row in read("iopddl").items():
        limit = "none" if row["limit"] is None else f"{row['limit']:,}"
        costs = [f"{row['cost']:,}", f"{math.floor(row['bound']):,}"]
        lines.append([name, f"{row['nodes']:,}", *costs, f"{row['peak']:,}", limit])
    return table(["problem", "nodes", "cost found", "lower bound", "peak of memory", "limit"], lines)


def contest_limits() -> str:
    """Returns the table of the solver's answers under other limits, beside HiGHS's."""
    lines = []
    for factor, row in read("iopddl_limits").items():
        ours, peer = row["funcpar"], row["HiGHS"]
        costs = [f"{cost:,.0f}" for cost in (ours["cost"], ours["bound"], peer["cost"])]
        lines.append([factor, *costs, f"{ours['cpu seconds']:.1f} s"])
    header = [
        "limit over the smallest peak",
        "cost found",
        "lower bound",
        "HiGHS's cost",
        "the solver's time",
    ]
    return table(header, lines)


def muon_drift() -> str:
    """Returns the table of distances between Muon's runs, by the size of the batch."""
    titles = {
        "sharded, one": "Four ranks and one device",
        "reordered, one": "One device and itself, with the sums in another order",
        "one, wide": "One device and an iteration in float32",
        "sharded, wide": "Four ranks and that iteration",
        "wide sharded, wide": "Four ranks and one device, both iterating in float32",
    }
    results, lines = read("muon_drift"), []
    for pair, title in titles.items():
        shares = [drifts[pair] for drifts in results.values()]
        lines.append([title, *(f"{share:.2%}" if share >= 1e-4 else "under 0.01%" for share in shares)])
    return table(["between", *(f"batch of {rows}" for rows in results)], lines)


def generation() -> str:
    """Returns the table of what greedy decoding captures and allocates."""
    results = read("generation")
    figures = [
        str(results["captures"]),
        "Yes" if results["gives eager's tokens"] else "No",
        *(
            f"{results[f'MiB {name}']:.1f} MiB"
            for name in ("of a rank's piece", "at a rank's peak", "at eager's peak")
        ),
    ]
    titles = ["captures", "eager's tokens", "a rank's piece of the cache", "a rank's peak", "eager's peak"]
    return table(["ranks", *titles], [[str(results["ranks"]), *figures]])


def sizes() -> str:
    """Returns the table of what batches of changing sizes cost, and the same for Llama-3-8B's host."""
    titles = {"llama": "Llama", "gpt2": "GPT-2", "bert": "BERT", "t5": "T5"}
    lines = []
    for name, row in read("sizes")["models"].items():
        ratio = "{median:.2f} ({low:.2f} to {high:.2f})".format(**row["new_over_repeated"])
        lines.append(
            [titles[name], row["captures"], row["searches"], f"{row['step_seconds'] * 1e3:.0f}", ratio]
        )
    large = read("gpu_step_mock")["llama-lengths"]
    extra, repeated, (_, second_call, _) = (
        large["extra_ms"],
        large["repeated_ms"],
        large["first_calls_seconds"],
    )
    summary = (
        f"For Llama-3-8B a new length adds {extra:.0f} ms to the host's {repeated:.0f}. The call that makes "
        f"the length symbolic takes {second_call:.0f} s."
    )
    header = ["model", "captures", "searches", "a step, ms", "a new shape over a repeated one"]
    return f"{table(header, lines)}\n\n{paragraph(summary)}"


def finetune() -> str:
    """Returns the table of an epoch under each trainer."""
    lines = []
    for name, row in read("finetune")["contenders"].items():
        memory = [f"{row[column] / 2**20:,.0f}" for column in ("bytes", "resident")]
        lines.append([name, f"{row['median']:.0f}", f"{row['step_seconds']:.2f}", *memory])
    return table(["trainer", "epoch, s", "median step, s", "tensors' peak, MiB", "resident peak, MiB"], lines)


BLOCKS: dict[str, Callable[[], str]] = {
    "headlines": headlines,
    "step-time": step_time,
    "step-memory": step_memory,
    "call-cost": call_cost,
    "one-device": one_device,
    "cost-model": cost_model,
    "gpu-step": gpu_step,
    "gpu-peers": gpu_peers,
    "fused-calls": fused_calls,
    "agreement": agreement,
    "gpu-memory": gpu_memory,
    "small-cards": small_cards,
    "page-size": page_size,
    "random-runs": random_runs,
    "contest": contest,
    "checkpoint-memory": checkpoint_memory,
    "planning-time": planning_time,
    "pinned-layouts": pinned_layouts,
    "single-ops": single_ops,
    "training-runs": training_runs,
    "small-graphs": small_graphs,
    "plan-command": plan_command,
    "plan-command-in-brief": plan_command_in_brief,
    "contest-limits": contest_limits,
    "accumulation": accumulation,
    "microbatches": microbatches,
    "long_sequences": long_sequences,
    "experts": experts,
    "muon-drift": muon_drift,
    "convergence": convergence,
    "generation": generation,
    "sizes": sizes,
    "finetune": finetune,
}


def with_figures(text: str) -> str:
    """Returns a page's text with each marked block written afresh."""

    def rewritten(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in BLOCKS:
            raise ValueError(f"There are no figures called {name!r}. Use one of {', '.join(BLOCKS)}.")
        # Without the blank line, Markdown would read the closing marker as a part of the block.
        return f"{opening}{BLOCKS[name]()}\n\n{closing}"

    # A block without its end would otherwise swallow the text up to the next block's end.
    if text.count("<!-- figures:") != len(_MARKED.findall(text)):
        raise ValueError(
            "Each `<!-- figures: NAME -->` needs a line of its own, and `<!-- end of figures -->`."
        )
    return _MARKED.sub(rewritten, text)


if __name__ == "__main__":
    for page in PAGES:
        before = page.read_text(encoding="utf-8")
        after = with_figures(before)
        if after != before:
            page.write_text(after, encoding="utf-8")
            print(f"Wrote {page.relative_to(ROOT)}")
