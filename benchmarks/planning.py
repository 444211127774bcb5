"""How long planning takes, how near to optimal it is, what a memory limit costs, and how experts compare.

    python benchmarks/planning.py [CASE ...]

The models are unmodified transformers models on the meta device, and the step is a whole AdamW step. Each
case runs in a process of its own. Planning times are measured, and include capture; step times are
predictions.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measuring import RESULTS, adamw_step, write_results

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.api.sharded import Sharded
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.core.hardware import PRESETS

Call = tuple[Callable[..., Any], tuple[Any, ...]]
CLUSTER = {"data": 8, "model": 8}


def language_model(config: Any, batch: tuple[int, int], dtype: torch.dtype = torch.bfloat16) -> Call:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        step, params, state = adamw_step(model)
        return step, (params, state, torch.zeros(batch, dtype=torch.long))


def llama(blocks: int, width: int, hidden: int, sequences: int) -> Call:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    return language_model(config, (sequences, 4096))


def qwen2_7b(sequences: int) -> Call:
    config = transformers.Qwen2Config(
        vocab_size=152064,
        num_hidden_layers=28,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
    )
    return language_model(config, (sequences, 4096))


def gpt2_xl(sequences: int) -> Call:
    return language_model(transformers.GPT2Config(n_layer=48, n_embd=1600, n_head=25), (sequences, 1024))


def resnet_50(images: int) -> Call:
    with torch.device("meta"):
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        ).bfloat16()
        step, params, state = adamw_step(
            model, lambda run, batch: F.cross_entropy(run(batch[0]).logits, batch[1])
        )
        return step, (
            params,
            state,
            (torch.zeros(images, 3, 224, 224).bfloat16(), torch.zeros(images).long()),
        )


def trace(sharded: Sharded, args: tuple[Any, ...]) -> tuple[Traced, CallInputs]:
    """Takes a call through the first stage alone."""
    return sharded._cache.trace(sharded._function.arguments(args, {}), will_run=False, on_all_ranks=False)


def planning_time(make: Callable[[], Call], mesh: dict[str, Any]) -> dict[str, Any]:
    """Times the capture and the search for one step, and returns that with the plan's predictions."""
    step, args = make()
    sharded, marks = funcpar.shard(step, Mesh(**mesh)), [(time.perf_counter(), time.process_time())]
    for stage in (
        lambda: trace(sharded, args),
        lambda: sharded.plan(*args),
    ):
        stage()
        marks.append((time.perf_counter(), time.process_time()))
    plan = sharded.plan(*args)
    return {
        "seconds": marks[2][0] - marks[0][0],
        "cpu seconds": marks[2][1] - marks[0][1],
        "search cpu seconds": marks[2][1] - marks[1][1],
        "process GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "gap": plan.gap,
        "fallbacks": plan.fallbacks,
    } | predictions(plan)


def predictions(plan: funcpar.Plan) -> dict[str, Any]:
    return {
        "predicted seconds": plan.time,
        "predicted GiB": plan.peak_memory / 2**30,
        "recomputes": plan.recomputation_time > 0,
    }


# For a parameter whose name holds the key: the dimension that Megatron splits, and how.
MEGATRON: dict[str, tuple[int, str | Strided]] = {
    "attn.c_attn": (-1, Strided("model", 3, 64)),
    "attn.c_proj.weight": (0, Strided("model", 1, 64)),
    "mlp.c_fc": (-1, "model"),
    **dict.fromkeys(["mlp.c_proj.weight", "wte", "embed_tokens", "lm_head"], (0, "model")),
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], (0, "model")),
    **dict.fromkeys(["o_proj", "down_proj"], (1, "model")),
    # A bottleneck's first convolution is split by output channel, and its second by input channel.
    ".layer.0.": (0, "model"),
    ".layer.1.convolution": (1, "model"),
}


def megatron(name: str, ndim: int, fsdp: bool) -> P:
    dims: list[Any] = [None] * ndim
    for dim, split in (value for key, value in MEGATRON.items() if key in name):
        dims[dim] = split
    if fsdp and None in dims:
        dims[dims.index(None)] = "data"
    return P(*dims)


def experts(params: dict[str, torch.Tensor], batch: Any) -> dict[str, Any]:
    """Returns the layouts that are usually written by hand, each as `in_specs`."""

    def specs(of: Callable[[str, int], P], of_batch: P) -> tuple[Any, ...]:
        tree = {name: of(name, p.ndim) for name, p in params.items()}
        return tree, {"step": P(), "exp_avg": tree, "exp_avg_sq": tree}, of_batch

    everything = P(("data", "model"))
    by_sequence = P("data", "model") if isinstance(batch, torch.Tensor) else P("data")
    return {
        "data parallel": specs(lambda name, ndim: P(), everything),
        "FSDP": specs(lambda name, ndim: everything, everything),
        "Megatron, sequence parallel": specs(functools.partial(megatron, fsdp=False), by_sequence),
        "FSDP with Megatron": specs(functools.partial(megatron, fsdp=True), by_sequence),
    }


def variants(call: Call, options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the cluster's predictions under each set of `shard`'s options, from one capture."""
    step, args = call
    mesh = Mesh(hardware="h100", **CLUSTER)
    traced, inputs = trace(funcpar.shard(step, mesh), args)
    results: dict[str, Any] = {}
    for name, its_options in options.items():
        cache = funcpar.shard(step, mesh, **its_options)._cache
        try:
            plan = cache.plan(cache.query(traced, inputs)).plan
            results[name] = predictions(plan) | {"gap": plan.gap}
        except funcpar.errors.PlanError:
            results[name] = "does not fit"
    return results


def against_experts(make: Callable[[], Call]) -> dict[str, Any]:
    _, (params, _, batch) = call = make()
    layouts = {"free": None, **experts(params, batch)}
    results = variants(call, {name: {"in_specs": specs} for name, specs in layouts.items()})
    for row in results.values():
        if isinstance(row, dict):
            row["over free"] = row["predicted seconds"] / results["free"]["predicted seconds"]
    return results


def against_limits(call: Call, gibs: Sequence[float]) -> dict[str, Any]:
    """Returns the predictions under each memory limit in GiB. The step donates, as a training loop does."""
    return variants(
        call, {f"{gib:g}": {"memory_limit": gib * 2**30, "donate_argnums": (0, 1)} for gib in gibs}
    )


llama_8b = functools.partial(llama, 32, 4096, 14336)
H100 = {"hardware": "h100"}
ROOMY = {"hardware": dataclasses.replace(PRESETS["h100"], memory=10 * PRESETS["h100"].memory)}
CASES: dict[str, Callable[[], Any]] = {
    "distilgpt2": lambda: planning_time(
        lambda: language_model(transformers.GPT2Config(n_layer=6), (8, 128), torch.float32),
        {"data": 2, "model": 2},
    ),
    "llama-8b": lambda: planning_time(lambda: llama_8b(64), CLUSTER | H100),
    "llama-70b": lambda: planning_time(lambda: llama(80, 8192, 28672, 256), {"replica": 4} | CLUSTER | H100),
    "llama-8b-320-blocks": lambda: planning_time(lambda: llama(320, 4096, 14336, 64), CLUSTER | H100),
    "llama-8b-320-blocks-roomy": lambda: planning_time(lambda: llama(320, 4096, 14336, 64), CLUSTER | ROOMY),
    "limits-llama-8b": lambda: against_limits(llama_8b(64), (80, 32, 24, 16, 10)),
    "experts-gpt2-xl-16": lambda: against_experts(lambda: gpt2_xl(16)),
    "experts-gpt2-xl-512": lambda: against_experts(lambda: gpt2_xl(512)),
    "experts-llama-8b-8": lambda: against_experts(lambda: llama_8b(8)),
    "experts-llama-8b-64": lambda: against_experts(lambda: llama_8b(64)),
    "experts-qwen2-7b-64": lambda: against_experts(lambda: qwen2_7b(64)),
    "experts-resnet-50-64": lambda: against_experts(lambda: resnet_50(64)),
    "experts-resnet-50-8192": lambda: against_experts(lambda: resnet_50(8192)),
}


def run_case(name: str) -> Any:
    transformers.logging.set_verbosity_error()
    return CASES[name]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    for name in names:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            result = pool.apply(run_case, (name,))
        print(name, json.dumps(result, indent=1), flush=True)
        file = RESULTS / "planning.json"
        results = (json.loads(file.read_text())["results"] if file.exists() else {}) | {name: result}
        write_results("planning", {case: results[case] for case in CASES if case in results})
