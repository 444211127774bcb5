"""Checks the rules against PyTorch's own samples, and counts the core ATen ops that they cover.

    python benchmarks/opinfo.py --minutes 20

Every sample of the OpInfo database is run forward and backward, and its distinct ATen calls go through
`check_rule`. The ops take turns, each in a seeded order of its calls, so a run that is cut short has still
met every op. The next run goes on from there and tries the failures again; `--fresh` starts over.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import random
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcpar
from funcpar._torch.ops import Op, argument_values, is_composite, is_mutable, split_arguments
from funcpar.capture.rewrites import REWRITES
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.errors import CaptureError
from funcpar.ir.graph import freeze
from funcpar.rules.tables import find_rule

ROOT = Path(__file__).parent.parent
LARGEST = 20_000
"""Calls on tensors with more entries are left out."""
DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128)
"""An entry's samples are drawn in the first of these that it supports."""
PASSED, NO_RULE, REFUSED, MISMATCH = "passed", "without a rule", "refused by capture", "mismatch"


class Case(NamedTuple):
    """One ATen call, and the name of the OpInfo entry whose sample made it."""

    entry: str
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def resolve(name: str) -> Op:
    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


@functools.cache
def pure_form(op: Op) -> Op | None:
    """Returns the op that capture would put in place of an in-place one, or None if there is none."""
    if not is_mutable(op):
        return op
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((other for other in overloads if _types(other) == _types(op) and not is_mutable(other)), None)


def _types(op: Op) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


class Collector(TorchDispatchMode):
    """Keeps a copy of each call that differs from the earlier ones in more than its tensors' values."""

    def __init__(self) -> None:
        super().__init__()
        self.cases: dict[str, Case] = {}
        self.entry = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        pure = pure_form(op) if op.namespace == "aten" else None
        if pure is not None and pure is not op:  # the two may differ in their defaults
            args, kwargs = split_arguments(op, argument_values(op, args, kwargs))
        tensors = tensors_in((args, tuple(kwargs.values())))
        key = None
        if pure is not None and all(x.layout == torch.strided and x.numel() <= LARGEST for x in tensors):
            key = f"{pure}{freeze((*args, *kwargs.items()))}"
        if key is None or key in self.cases:
            return op(*args, **kwargs)
        case = Case(self.entry, str(pure), *map_tensors(lambda x: x.detach().clone(), (args, kwargs)))
        out = op(*args, **kwargs)
        results = tensors_in(out)
        if results and all(x.layout == torch.strided and x.numel() <= LARGEST for x in results):
            self.cases[key] = case
        return out


def run_sample(entry: Any, sample: Any, collector: Collector) -> None:
    with collector:
        out = entry.op(sample.input, *sample.args, **sample.kwargs)
    results = [y for y in tensors_in(out) if y.requires_grad and y.layout == torch.strided]
    leaves = tensors_in((sample.input, sample.args, tuple(sample.kwargs.values())))
    if results and (inputs := [x for x in leaves if x.requires_grad]):
        cotangents = [torch.randn_like(y) for y in results]
        with collector:
            torch.autograd.grad(results, inputs, cotangents, allow_unused=True)


def collect(seed: int, count: int | None) -> dict[str, Any]:
    """Runs the samples of `count` OpInfo entries, or of all, and returns the distinct ATen calls that they
    make."""
    # The import freezes torch.backends and takes seconds, which a resumed run can spare.
    from torch.testing._internal.common_methods_invocations import op_db

    entries = random.Random(seed).sample(op_db, count) if count else op_db
    collector, tally = Collector(), collections.Counter[str]()
    for entry in entries:
        dtype = next((each for each in DTYPES if each in entry.supported_dtypes("cpu")), None)
        if dtype is None:
            tally["entries that do not run on a CPU"] += 1
            continue
        collector.entry = entry.full_name
        torch.manual_seed(seed)
        differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
        for sample in entry.sample_inputs("cpu", dtype, requires_grad=differentiable):
            tally["samples"] += 1
            try:
                run_sample(entry, sample, collector)
            except Exception:
                tally["samples that eager PyTorch refuses"] += 1
    return {"database": {"entries": len(entries), **tally}, "cases": collector.cases}


def in_turns(cases: dict[str, Case], seed: int) -> Iterator[str]:
    """Yields the calls' keys so that the ops take turns, each with its calls in a seeded order."""
    by_op = collections.defaultdict(list)
    for key, case in cases.items():
        by_op[case.op].append(key)
    for keys in by_op.values():
        random.Random(seed).shuffle(keys)
    return filter(None, itertools.chain(*itertools.zip_longest(*by_op.values())))


def check(case: Case) -> tuple[str, str]:
    """Checks one call's rule, and returns the outcome with any error's message."""
    op = resolve(case.op)
    if not find_rule(op) and op not in REWRITES:
        return NO_RULE, ""
    try:
        funcpar.check_rule(op, *case.args, **case.kwargs)
    except CaptureError as error:
        return REFUSED, str(error)
    except Exception as error:
        return NO_RULE if "No rule covers" in str(error) else MISMATCH, f"{type(error).__name__}: {error}"
    return PASSED, ""


def is_covered(op: Op) -> bool:
    """Says whether an op can be divided: by its row, by a rewrite, or because PyTorch takes it apart."""
    if rule := find_rule(op):
        return not (rule.signature == "-> ..." and rule.whole)
    gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
    return op in REWRITES or (is_composite(op) and gives_tensors)


def core_ops() -> list[Op]:
    names = (
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    )
    ops = (resolve(f"aten.{name}" if "." in name else f"aten.{name}.default") for name in names)
    return [op for op in ops if torch.Tag.core in op.tags]


def summary(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of the results file, from the calls and their outcomes so far."""
    cases, outcomes = state["cases"], state["outcomes"]
    by_op: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for key, case in cases.items():
        by_op[case.op][outcomes[key][0] if key in outcomes else "not reached"] += 1
    tried = [counts.total() - counts["not reached"] for counts in by_op.values() if counts["not reached"]]
    core = core_ops()
    uncovered = sorted(str(op) for op in core if not is_covered(op))
    return {
        "torch": torch.__version__,
        "database": state["database"],
        "largest_tensor": LARGEST,
        "cpu_seconds": round(state["seconds"]),
        "distinct_calls": len(cases),
        "calls": {MISMATCH: 0, **sum(by_op.values(), collections.Counter[str]())},
        "fewest_calls_tried_of_an_unfinished_op": min(tried, default=None),
        "core_ops": {"total": len(core), "covered": len(core) - len(uncovered), "uncovered": uncovered},
        "mismatches": [
            {"entry": cases[key].entry, "call": key, "error": message}
            for key, (outcome, message) in outcomes.items()
            if outcome == MISMATCH
        ],
        "ops": {
            op: ", ".join(f"{n} {what}" for what, n in sorted(by_op[op].items())) for op in sorted(by_op)
        },
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop checking after this long")
    parser.add_argument("--entries", type=int, help="use only this many entries, picked by the seed")
    parser.add_argument("--calls", type=int, help="stop after this many calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="forget the outcomes of earlier runs")
    parser.add_argument("--state", type=Path, default=ROOT / "build", help="the folder for the progress")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results/opinfo.json")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    folder = options.state / f"opinfo-{torch.__version__}-{options.seed}-{options.entries or 'all'}"
    folder.mkdir(parents=True, exist_ok=True)
    calls, progress = folder / "calls.pt", folder / "progress.json"
    if not calls.exists():
        # The default protocol cannot write a memory format.
        torch.save(collect(options.seed, options.entries), calls, pickle_protocol=4)
    state = torch.load(calls, weights_only=False) | {"outcomes": {}, "seconds": 0.0}
    if progress.exists() and not options.fresh:
        state |= json.loads(progress.read_text())
    cases, outcomes = state["cases"], state["outcomes"]
    waiting = [key for key in in_turns(cases, options.seed) if outcomes.get(key, [None])[0] != PASSED]
    deadline, started = time.monotonic() + 60 * options.minutes, time.process_time()
    with contextlib.suppress(KeyboardInterrupt):
        for key in waiting[: options.calls]:
            if time.monotonic() > deadline:
                break
            outcomes[key] = check(cases[key])
            if outcomes[key][0] == MISMATCH:
                print(f"{cases[key].entry}: {key}\n    {outcomes[key][1]}", flush=True)
    state["seconds"] += time.process_time() - started
    progress.write_text(json.dumps({"outcomes": outcomes, "seconds": state["seconds"]}))

    results = summary(state)
    options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{len(cases)} distinct calls: {results['calls']}")
    print("Core ops covered: {covered} of {total}".format(**results["core_ops"]))
    return 1 if results["mismatches"] else 0


if __name__ == "__main__":
    sys.exit(main())
