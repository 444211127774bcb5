"""An epoch of SmolLM2-135M on ragged text, under funcpar's Trainer and under transformers' own with DDP.

    python benchmarks/finetune.py

Each epoch is a new launch on CPU ranks with one thread each, so funcpar plans from scratch every time. The
time is that of `train()`. The contenders take turns, with the same settings of `malloc`. One more launch of
each counts the peak of tensors' bytes, from the model's creation to the end of an epoch of 4 steps.
"""

import argparse
import copy
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import RESULTS, peak_bytes, share_allocator_settings, summarise, write_results

CONTENDERS = ("funcpar", "DDP")
SHORTEST, LONGEST, COUNTED_STEPS = 16, 128, 4


def ragged_text(tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    """Passages of Python's reference manual, whose lengths are spread evenly."""
    from pydoc_data.topics import topics

    tokens = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"]
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(SHORTEST, LONGEST + 1, (count,), generator=generator).tolist()
    starts = torch.randint(len(tokens) - LONGEST, (count,), generator=generator).tolist()
    return [{"input_ids": tokens[start : start + length]} for start, length in zip(starts, lengths)]


def run_rank(options: argparse.Namespace) -> None:
    """Trains one contender for an epoch. Rank 0 writes what the slowest and the fullest rank measured."""
    allocator = share_allocator_settings()
    import transformers  # after `measuring`, which hides this folder's `kernels` from it

    from funcpar.integrations import hf

    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(options.model, dtype=torch.float32, **layers)
    samples = ragged_text(tokenizer, options.steps * options.batch * options.ranks)
    arguments = transformers.TrainingArguments(
        options.report.parent,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=options.batch,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    report: dict[str, Any] = {}

    step_ends: list[float] = []

    class StepClock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            step_ends.append(time.perf_counter())

    def epoch(model: torch.nn.Module) -> None:
        kind = hf.Trainer if options.contender == "funcpar" else transformers.Trainer
        trainer = kind(model, arguments, collator, samples)
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True  # saves DDP a copy of the gradients
        trainer.add_callback(StepClock())
        dist.barrier()
        start = time.perf_counter()
        report["loss"] = trainer.train().training_loss
        report["seconds"] = time.perf_counter() - start
        report["step_seconds"] = statistics.median(b - a for a, b in itertools.pairwise(step_ends))

    if options.count_bytes:
        # The profiler does not see the threads in which transformers loads, so it is shown a copy.
        report["bytes"] = peak_bytes(lambda: epoch(copy.deepcopy(model)))
    else:
        epoch(model)
        report["resident"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    reports: list[Any] = [None] * options.ranks
    dist.all_gather_object(reports, report)
    if dist.get_rank() == 0:
        worst = {name: max(each[name] for each in reports) for name in ("seconds", *report.keys() - {"loss"})}
        loss = sum(each["loss"] for each in reports) / options.ranks
        options.report.write_text(json.dumps(worst | {"loss": loss, "allocator": allocator}))
    dist.destroy_process_group()


def launch(options: argparse.Namespace, contender: str, *flags: str) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        script = [__file__, *sys.argv[1:], f"--contender={contender}", f"--report={report}", *flags]
        command = [*torchrun, f"--nproc-per-node={options.ranks}", *script]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(report.read_text())


def compare(options: argparse.Namespace) -> dict[str, Any]:
    reports: dict[str, dict[str, Any]] = {}

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        for name in CONTENDERS:
            reports[name] = launch(options, name)
            print(f"{name}: {reports[name]}", flush=True)
            seconds[name].append(reports[name].pop("seconds"))
    times = {name: summarise(seconds[name]) for name in CONTENDERS}
    losses = [report["loss"] for report in reports.values()]
    if max(losses) - min(losses) > 1e-3 * max(losses):
        raise AssertionError(f"The contenders reached different losses: {losses}")

    rows = {}
    for name in CONTENDERS:
        rows[name] = row = times[name] | reports[name]
        row["bytes"] = launch(options, name, "--count-bytes", f"--steps={COUNTED_STEPS}")["bytes"]
        print(
            f"{name:8}{row['median']:.1f} s ({row['least']:.1f} to {row['most']:.1f}), tensors "
            f"{row['bytes'] / 2**20:.0f} MiB, resident {row['resident'] / 2**20:.0f} MiB"
        )
    ratios = {name: rows["funcpar"][name] / rows["DDP"][name] for name in ("median", "bytes", "resident")}
    print(f"funcpar takes {ratios['median']:.2f} of DDP's time, and {ratios['bytes']:.2f} of its memory")
    workload = {name: getattr(options, name) for name in ("model", "ranks", "batch", "steps", "rounds")}
    return {"workload": workload | {"lengths": [SHORTEST, LONGEST]}, "contenders": rows, "ratios": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2, help="the rows of each rank's batch")
    parser.add_argument("--steps", type=int, default=64, help="the steps of the epoch")
    parser.add_argument("--rounds", type=int, default=3, help="the timed epochs of each")
    parser.add_argument("--layers", type=int, help="fewer layers, to check the script; writes no results")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of the results file")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--count-bytes", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        run_rank(options)
        return
    results = compare(options)
    if not options.layers:
        write_results("finetune", results, options.results)


if __name__ == "__main__":
    main()
