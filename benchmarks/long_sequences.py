"""Attention that is split along the sequence, against its targets.

    python benchmarks/long_sequences.py planning
    torchrun --nproc-per-node 2 benchmarks/long_sequences.py one_head

Each part updates its own entry in the results file. docs/attention.md has the method.
"""

import collections
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measuring import adamw_step, interleaved, run_part, share_allocator_settings

import funcpar
from funcpar import Mesh
from funcpar.core.layout import Piece, coordinates
from funcpar.ir.schedule import RunOp

Results = dict[str, Any]
MILLION, LENGTH = 1 << 20, 8192
LLAMA_3_8B = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def scores_by_rank(plan: funcpar.Plan, mesh: Mesh) -> list[int]:
    """Counts the scores that each rank's causal attention needs, from the queries that it is given."""
    nodes, query_layouts = plan.timeline.tasks.graph.nodes, collections.Counter[Any]()
    for each in plan.schedule.instructions:
        if isinstance(each, RunOp) and "attention" in (call := nodes[each.node].call).op.name():
            assert call.is_causal
            query_layouts[call.query.shape, each.strategy.results[0]] += 1
    counts = []
    for coordinate in coordinates(mesh.grid):
        pieces = [(Piece(*key, mesh.grid, coordinate), calls) for key, calls in query_layouts.items()]
        counts.append(
            sum(calls * x.shape[0] * x.shape[1] * int((x.indices(2) + 1).sum()) for x, calls in pieces)
        )
    return counts


def planning() -> Results:
    """Plans Llama-3-8B's step on one sequence of a million tokens, for 64 H100s."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16)
        step, params, state = adamw_step(model)
        batch = torch.zeros(1, MILLION, dtype=torch.long)
    mesh, start = Mesh(node=8, gpu=8, hardware="h100"), time.process_time()
    plan = funcpar.shard(step, mesh, donate_argnums=(0, 1)).plan(params, state, batch)
    seconds, scores = time.process_time() - start, scores_by_rank(plan, mesh)
    return {
        "planning seconds": seconds,
        "predicted GiB": plan.peak_memory / 2**30,
        "predicted seconds": plan.time,
        "busiest over mean": max(scores) / statistics.mean(scores),
    }


def one_head() -> Results:
    """Trains a model with one head on one sequence, on all ranks and on rank 0 alone."""
    allocator = share_allocator_settings()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = Mesh(sequence=int(os.environ["WORLD_SIZE"]))
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **sizes)).to(mesh.device)
    batch, (step, *first_state) = torch.randint(1024, (1, LENGTH), device=mesh.device), adamw_step(model)
    alone = Mesh(sequence=1, simulate=True, device=mesh.device)
    steps = {"all ranks": funcpar.shard(step, mesh), "one rank": funcpar.shard(step, alone), "eager": step}
    states, losses = dict.fromkeys(steps, first_state), {}

    def seconds_of(name: str) -> float:
        dist.barrier()
        start = time.perf_counter()
        if name == "all ranks" or dist.get_rank() == 0:
            *states[name], loss = steps[name](*states[name], batch)
            losses[name] = loss.item()
        return time.perf_counter() - start

    rows: Results = interleaved(
        {name: lambda name=name: seconds_of(name) for name in steps}, 9, self_timed=True
    )
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise AssertionError(f"The contenders reached different losses: {losses}")
    return {"steps": rows, "ranks": mesh.size, "allocator": allocator}


if __name__ == "__main__":
    run_part("long_sequences", [planning, one_head], __doc__)
