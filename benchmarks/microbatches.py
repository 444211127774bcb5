"""Plans Llama-3-8B's step on 8 H100s for batches that need a loop, and for those that do not.

    python benchmarks/microbatches.py

The model is on the meta device, and no option is given but `donate_argnums`. Planning times are measured, in
a process for each batch, and include capture. All other figures are the planner's predictions.
"""

import multiprocessing
import time
from typing import Any

import torch
import transformers
from measuring import adamw_step, write_results

import funcpar

LENGTH = 8192
WITHOUT_LOOP, WITH_LOOP = (8, 16, 32), (512, 5120)
"""The numbers of sequences."""
CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=LENGTH,
)


def whole_step(sequences: int) -> tuple[Any, tuple[Any, ...]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        step, params, state = adamw_step(model)
        return step, (params, state, torch.zeros(sequences, LENGTH, dtype=torch.long))


def measure(sequences: int) -> dict[str, Any]:
    step, args = whole_step(sequences)
    mesh = funcpar.Mesh(data=8, hardware="h100")
    microbatches = 1 if sequences in WITHOUT_LOOP else None
    start = time.process_time()
    plan = funcpar.shard(step, mesh, donate_argnums=(0, 1), microbatches=microbatches).plan(*args)
    return {
        "planning seconds": time.process_time() - start,
        "microbatches": plan.microbatches,
        "recomputes": plan.recomputation_time > 0,
        "predicted GiB": plan.peak_memory / 2**30,
        "predicted tokens per second": sequences * LENGTH / plan.time,
    }


def main() -> None:
    results = {}
    for sequences in (*WITHOUT_LOOP, *WITH_LOOP):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[str(sequences)] = pool.apply(measure, (sequences,))
        print(sequences, results[str(sequences)], flush=True)
    write_results("microbatches", results)


if __name__ == "__main__":
    main()
