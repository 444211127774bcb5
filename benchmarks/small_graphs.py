"""How long planning takes for graphs of under 500 ops, on meshes of up to four axes and under tight limits.

    python benchmarks/small_graphs.py [GRAPH ...] [--meshes 2x2 ...] [--hardware cpu ...] [--shares 0.3 ...]

Each graph is planned without a limit, and then under limits that are shares of that plan's peak. Every plan
is made in a process of its own, and its CPU time includes capture. A refusal counts as an answer. The results
file is written only if no option narrows the sweep.
"""

import argparse
import importlib
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measuring import adamw_step, write_results
from torch import nn

import funcpar
from funcpar.planner.least_memory import NoPlanFitsError

Call = tuple[Callable[..., Any], tuple[Any, ...]]
MESHES = ["2x2", "2x2x2", "2x2x2x2", "3x2x2x4"]
HARDWARE = ["cpu", "h100"]
SHARES = [0.05, 0.3, 0.7]


def gradient_of(model: nn.Module, x: torch.Tensor) -> Call:
    def loss(params: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        out = torch.func.functional_call(model, params, (x,))
        return (out[0] if isinstance(out, tuple) else out).square().mean()

    return torch.func.grad(loss), ({name: p.detach() for name, p in model.named_parameters()}, x)


def encoder_layer() -> Call:
    return gradient_of(nn.TransformerEncoderLayer(32, 4, 64), torch.zeros(16, 8, 32))


def conv_net() -> Call:
    layers: list[nn.Module] = []
    for channels, wider in itertools.pairwise([3, 16, 32, 48, 64, 96]):
        layers += [
            nn.Conv2d(channels, wider, 3, padding=1),
            nn.GroupNorm(4, wider),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * 4, 10))
    step, params, state = adamw_step(model, lambda run, batch: F.cross_entropy(run(batch[0]), batch[1]))
    return step, (params, state, (torch.zeros(48, 3, 64, 64), torch.zeros(48, dtype=torch.long)))


def language_model(config: Any, batch: tuple[int, int]) -> Call:
    step, params, state = adamw_step(transformers.AutoModelForCausalLM.from_config(config))
    return step, (params, state, torch.zeros(batch, dtype=torch.long))


def llama() -> Call:
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    return language_model(config, (48, 512))


def gpt2() -> Call:
    return language_model(transformers.GPT2Config(n_layer=2, n_embd=96, n_head=6, vocab_size=1001), (12, 64))


def lstm() -> Call:
    return gradient_of(nn.LSTM(48, 96), torch.zeros(8, 96, 48))


def matmul_chain() -> Call:
    """No two of its matmuls have the same shape, so they share no tables."""

    def loss(weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            x = torch.tanh(x @ weight)
        return x.square().mean()

    widths = range(256, 256 + 8 * 64, 8)
    weights = [torch.zeros(shape) for shape in itertools.pairwise(widths)]
    return torch.func.grad(loss), (weights, torch.zeros(1536, widths[0]))


def high_rank() -> Call:
    """Its tensors have eight dimensions, each of which any axis could split."""

    def loss(weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            mixed = torch.einsum("abcdefgh,ghij->bacdijef", x, weight)
            x = mixed.sin() * mixed.mean(2, keepdim=True)
        return x.square().mean()

    weights = [torch.zeros(shape * 2) for shape in [(4, 8), (6, 4)] * 4]
    return torch.func.grad(loss), (weights, torch.zeros(12, 8, 4, 6, 6, 4, 4, 8))


GRAPHS = {
    each.__name__: each for each in (encoder_layer, conv_net, llama, gpt2, lstm, matmul_chain, high_rank)
}


def plan_once(graph: str, mesh: str, hardware: str, limit: int | None) -> dict[str, Any]:
    """Plans one case, and returns what that took and what came of it."""
    with torch.device("meta"):
        function, args = GRAPHS[graph]()
    axes = dict(zip("abcd", map(int, mesh.split("x"))))
    sharded = funcpar.shard(function, funcpar.Mesh(hardware=hardware, **axes), memory_limit=limit)
    started = time.process_time()
    try:
        plan = sharded.plan(*args)
        outcome = {"peak": plan.peak_memory, "predicted seconds": plan.time, "gap": plan.gap}
    except NoPlanFitsError as error:
        outcome = {"smallest peak": error.peak}
    return outcome | {
        "cpu seconds": time.process_time() - started,
        "process GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def sweep_limits(graph: str, mesh: str, hardware: str, shares: list[float]) -> dict[str, Any]:
    """Returns the figures without a limit, and under each share of that plan's peak."""

    def in_own_process(name: str, limit: int | None) -> dict[str, Any]:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            row = pool.apply(plan_once, (graph, mesh, hardware, limit))
        print(
            graph, mesh, hardware, name, *(f"| {key} {value:.4g}" for key, value in row.items()), flush=True
        )
        return row

    free = in_own_process("free", None)
    return {"free": free} | {f"{s:.0%}": in_own_process(f"{s:.0%}", int(s * free["peak"])) for s in shares}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("graphs", nargs="*", help=f"any of {', '.join(GRAPHS)}; by default all")
    parser.add_argument("--meshes", nargs="+", default=MESHES)
    parser.add_argument("--hardware", nargs="+", default=HARDWARE)
    parser.add_argument("--shares", nargs="*", type=float, default=SHARES)
    options = parser.parse_args()
    if unknown := set(options.graphs) - set(GRAPHS):
        parser.error(f"there is no graph {min(unknown)!r}")
    transformers.logging.set_verbosity_error()
    for module in ("torch._dynamo", "scipy.optimize", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)  # so that each case's process has it already
    results = {
        graph: {
            f"{mesh} {hardware}": sweep_limits(graph, mesh, hardware, options.shares)
            for mesh, hardware in itertools.product(options.meshes, options.hardware)
        }
        for graph in options.graphs or GRAPHS
    }
    if not sys.argv[1:]:
        write_results("small_graphs", results)


if __name__ == "__main__":
    main()
