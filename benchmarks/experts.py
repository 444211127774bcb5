"""Mixtures of experts, against their targets.

    python benchmarks/experts.py planning
    torchrun --nproc-per-node 2 benchmarks/experts.py peers

Each part updates its own entry in the results file. docs/experts.md has the method.
"""

import functools
import multiprocessing
import os
import tempfile
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from contenders import AXIS, OPTIMIZERS, Contender, Workload, ours, peer
from measuring import adamw_step, interleaved, run_part, share_allocator_settings
from transformers.distributed import DistributedConfig

import funcpar
from funcpar import Mesh
from funcpar.ir.graph import FORWARD, RECOMPUTE
from funcpar.ir.schedule import RunOp
from funcpar.rules.interpreter import work

Results = dict[str, Any]

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
TOKENS_PER_GPU = 4096
MESHES = [{"gpus": 16}, {"gpus": 64}, {"nodes": 2, "gpus": 8}, {"nodes": 8, "gpus": 8}]
SMALL_MIXTRAL = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
SMALL_BATCH = 8, 128


class ExpertWork(NamedTuple):
    """What a plan does with its layers of experts."""

    flops: float
    """Those of the busiest rank, recomputation included."""
    splits: Counter[str]
    """How many layers are split in each way."""
    recomputed: int


def plan_large_step(axes: dict[str, int]) -> Results:
    mesh, config = Mesh(**axes, hardware="h100"), transformers.Qwen3MoeConfig(**QWEN3_30B_A3B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        step, params, state = adamw_step(model)
        batch = torch.zeros(mesh.size, TOKENS_PER_GPU, dtype=torch.long)
    sharded = funcpar.shard(step, mesh, donate_argnums=(0, 1))
    start = time.process_time()
    plan = sharded.plan(params, state, batch)
    seconds = time.process_time() - start

    # A token meets each of its experts' weights in three multiply-adds: one in forward and two in backward.
    weights = sum(x.numel() for name, x in params.items() if ".experts." in name)
    share = 6 * TOKENS_PER_GPU * weights * config.num_experts_per_tok / config.num_experts
    flops, splits, recomputed = expert_work(plan, mesh)
    return {
        "planning seconds": seconds,
        "fallbacks": plan.fallbacks,
        "FLOPs over share": flops / share,
        "splits": splits,
        "recomputed layers": recomputed,
        "predicted GiB": plan.peak_memory / 2**30,
        "predicted seconds": plan.time,
    }


def expert_work(plan: funcpar.Plan, mesh: Mesh) -> ExpertWork:
    tasks, factors = plan.timeline.tasks, {"t": "tokens", "e": "experts", "f": "width"}
    flops, splits, recomputed = 0.0, Counter[str](), 0
    for run in (task.instruction for task in tasks.tasks if isinstance(task.instruction, RunOp)):
        node = tasks.graph.nodes[run.node]
        if not node.call.op.name().startswith("funcpar::experts"):
            continue
        turns = tasks.graph.turns if node.in_time else 1
        flops += turns * work(node.bound_rule, run.strategy, tasks.settings.grid, mesh.hardware).flops
        recomputed += node.phase == RECOMPUTE
        if node.phase == FORWARD:
            by_axis = {split.axis: factors[factor] for factor, split in run.strategy.splits}
            splits[", ".join(by_axis.get(axis, "nothing") for axis in range(len(mesh.shape)))] += 1
    return ExpertWork(flops, splits, recomputed)


def planning() -> Results:
    """Plans Qwen3-30B-A3B's whole step, in a process for each mesh."""
    results = {}
    for axes in MESHES:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results[" x ".join(map(str, axes.values()))] = pool.apply(plan_large_step, (axes,))
    return results


def expert_parallel(workload: Workload, shares_batch: bool) -> Contender:
    """Returns transformers' own expert parallelism. The other layers are split as FSDP2 does, or if the ranks
    have to share one batch, as Megatron does."""
    ranks, (batch,) = dist.get_world_size(), workload.batch
    sizes = {"tp_size" if shares_batch else "fsdp_size": ranks, "ep_size": ranks}
    with tempfile.TemporaryDirectory() as temporary:
        folder = [temporary]
        dist.broadcast_object_list(folder)
        workload.model.save_pretrained(folder[0])  # Only rank 0 writes.
        dist.barrier()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder[0], distributed_config=DistributedConfig(**sizes)
        ).train()
        dist.barrier()
    batch = batch if shares_batch else batch.chunk(ranks)[dist.get_rank()]
    by_mesh = defaultdict(list)  # A fused optimizer takes the tensors of one mesh at a time.
    for parameter in model.parameters():
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    _, optimizer_class, settings = OPTIMIZERS[workload.optimizer]
    optimizer = optimizer_class([{"params": each} for each in by_mesh.values()], fused=True, **settings)

    def step() -> torch.Tensor:
        loss = workload.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Contender(step, lambda: (list(model.parameters()), list(optimizer.state.values()), batch))


def peers() -> Results:
    """Trains a small Mixtral, beside DDP, FSDP2 and transformers' expert parallelism."""
    allocator = share_allocator_settings()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh, config = Mesh(**{AXIS: int(os.environ["WORLD_SIZE"])}), transformers.MixtralConfig(**SMALL_MIXTRAL)
    workload = Workload(
        transformers.MixtralForCausalLM(config).to(mesh.device),
        (torch.randint(config.vocab_size, SMALL_BATCH).to(mesh.device),),
        lambda run, batch: run(batch, labels=batch, use_cache=False).loss,
        "adamw",
        ("DDP", "FSDP2"),
        lambda model: model.model.layers,
    )
    contenders = {"funcpar": ours(workload, mesh)}
    contenders |= {name: peer(name, workload, mesh.device, compile=False) for name in workload.peers}
    contenders["transformers' EP with FSDP2"] = expert_parallel(workload, shares_batch=False)
    contenders["transformers' EP with TP"] = expert_parallel(workload, shares_batch=True)
    losses: dict[str, float] = {}

    def seconds_of_step(name: str) -> float:
        seconds, losses[name] = contenders[name].timed()
        return seconds

    steps = {name: functools.partial(seconds_of_step, name) for name in contenders}
    rows: Results = interleaved(steps, rounds=9, self_timed=True)
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise AssertionError(f"The contenders reached different losses: {losses}")
    for name, contender in contenders.items():
        rows[name] |= {"bytes": contender.peak(mesh.device), "allocator": allocator}
    plan = contenders["funcpar"].plan()
    rows["funcpar"] |= {"predicted": plan.peak_memory, "splits": expert_work(plan, mesh).splits}
    return rows


if __name__ == "__main__":
    run_part("experts", [planning, peers], __doc__)
