"""Steps that run in loops, against their targets.

    python benchmarks/microbatches.py planning
    python benchmarks/microbatches.py towers
    python -m tests.mock_gpu --no-values benchmarks/microbatches.py head    # or plain python, with a card
    torchrun --nproc-per-node 2 benchmarks/microbatches.py peers

Each part updates its own entry in the results file. docs/microbatches.md has the method.
"""

import functools
import multiprocessing
import os
import time
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from contenders import AXIS, gpt2, ours, peer
from measuring import adamw_step, interleaved, peak_bytes, run_part, share_allocator_settings
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import funcpar
from funcpar import Mesh

Results = dict[str, Any]

LLAMA_3_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_2_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
LENGTH = 8192
WITHOUT_LOOP, WITH_LOOP = (8, 16), (512, 5120)
"""The numbers of sequences that Llama-3-8B is planned for."""
MICROBATCHES = 8


def llama(sizes: dict[str, Any]) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def plan_large_step(sequences: int) -> Results:
    with torch.device("meta"):
        step, params, state = adamw_step(llama(LLAMA_3_8B))
        batch = torch.zeros(sequences, LENGTH, dtype=torch.long)
    microbatches = 1 if sequences in WITHOUT_LOOP else None
    sharded = funcpar.shard(
        step, Mesh(data=8, hardware="h100"), donate_argnums=(0, 1), microbatches=microbatches
    )
    start = time.process_time()
    plan = sharded.plan(params, state, batch)
    return {
        "planning seconds": time.process_time() - start,
        "microbatches": plan.microbatches,
        "recomputes": plan.recomputation_time > 0,
        "predicted GiB": plan.peak_memory / 2**30,
        "predicted tokens per second": sequences * LENGTH / plan.time,
    }


def planning() -> Results:
    """Plans Llama-3-8B's step on 8 H100s, in a process for each batch."""
    results = {}
    for sequences in (*WITHOUT_LOOP, *WITH_LOOP):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results[str(sequences)] = pool.apply(plan_large_step, (sequences,))
    return results


def head() -> Results:
    """Trains Llama-3.2-1B on one card, under a limit that its logits do not fit in."""
    with torch.device("cuda"):
        model, batch = llama(LLAMA_3_2_1B), torch.zeros(4, 2048, dtype=torch.long)
    train_step, params, state = adamw_step(model)
    for parameter in model.parameters():  # or the model would keep the first weights
        parameter.data = parameter.new_empty(0)
    step = funcpar.shard(train_step, Mesh(data=1), donate_argnums=(0, 1), memory_limit="17GiB")
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        params, state, _ = step(params, state, batch)
    plan = step.plan(params, state, batch)
    recomputed = [op.name for op in plan.events.ops if op.phase == "recompute"]
    return {
        "card": "mock" if "MOCK_GPU" in os.environ else torch.cuda.get_device_name(),
        "GiB": torch.cuda.max_memory_allocated() / 2**30,
        "planned GiB": plan.peak_memory / 2**30,
        "turns": plan.microbatches,
        "recomputed matmuls": sum(name.endswith("mm") or "attention" in name for name in recomputed),
        "recomputed ops": sorted(set(recomputed)),
    }


def peers() -> Results:
    """Trains distilgpt2 in microbatches, beside DDP and FSDP2 that reduce once in a step."""
    allocator = share_allocator_settings()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh, workload = Mesh(**{AXIS: int(os.environ["WORLD_SIZE"])}), gpt2(32, 128, quick=False)
    contenders = {"funcpar": ours(workload, mesh, microbatches=MICROBATCHES)}
    for name in ("DDP", "FSDP2"):
        contenders[name] = peer(name, workload, mesh.device, compile=False, microbatches=MICROBATCHES)
    losses: dict[str, float] = {}

    def seconds_of_step(name: str) -> float:
        seconds, losses[name] = contenders[name].timed()
        return seconds

    steps = {name: functools.partial(seconds_of_step, name) for name in contenders}
    rows: Results = interleaved(steps, rounds=3, self_timed=True)
    if max(losses.values()) > 1.001 * min(losses.values()):
        raise AssertionError(f"The contenders reached different losses: {losses}")
    for name, contender in contenders.items():
        rows[name] |= {"bytes": contender.peak(mesh.device), "allocator": allocator}
    rows["funcpar"]["predicted"] = contenders["funcpar"].plan().peak_memory
    return rows


def towers() -> Results:
    """Takes a contrastive loss's gradients over 4,096 pairs, under a quarter of eager PyTorch's peak."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True) for _ in range(2)]
    model = nn.ModuleList(nn.TransformerEncoder(layer, 2) for layer in layers)
    batches = [torch.randn(4096, 16, 64) for _ in model]

    def loss(params: list[dict[str, Tensor]], batches: list[Tensor]) -> Tensor:
        outputs = map(torch.func.functional_call, model, params, batches)
        first, second = (F.normalize(x.mean(1)) for x in outputs)
        scores, labels = 10 * first @ second.T, torch.arange(len(first))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    def by_autograd() -> tuple[Tensor, ...]:  # it needs less memory than `torch.func.grad`
        return torch.autograd.grad(loss(params, batches), list(model.parameters()))

    params = [dict(tower.named_parameters()) for tower in model]
    argument_bytes = sum(x.nbytes for x in (*model.parameters(), *batches))
    eager_bytes = argument_bytes + peak_bytes(by_autograd)
    sharded = funcpar.shard(torch.func.grad(loss), Mesh(data=1), memory_limit=eager_bytes // 4)
    found = parameters_to_vector(x for tower in sharded(params, batches) for x in tower.values())
    expected, plan = parameters_to_vector(by_autograd()), sharded.plan(params, batches)
    return {
        "eager bytes": eager_bytes,
        "bytes": argument_bytes + peak_bytes(lambda: sharded(params, batches)),
        "microbatches": plan.microbatches,
        "loops": len(plan.events.loops),
        "relative difference": ((found - expected).norm() / expected.norm()).item(),
    }


if __name__ == "__main__":
    run_part("microbatches", [planning, head, peers, towers], __doc__)
