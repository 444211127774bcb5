"""The part of gpu_step.py that measures what a new length costs the host, for Llama-3-8B on 8 cards."""

import functools
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from gpu_memory import cards, llama_3_8b
from measuring import host_seconds

import funcpar
from tests.captures import counting

SEQUENCES, SHORTEST, LONGEST, LENGTHS = 8, 512, 2048, 24


def _module_step(layers: int) -> Callable[[int], None]:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(llama_3_8b(layers), dtype=torch.bfloat16)

    def batch(length: int) -> dict[str, Any]:
        tokens = torch.zeros(SEQUENCES, length, dtype=torch.int64, device="cuda")
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}

    funcpar.shard_module(model.train(), funcpar.Mesh(data=dist.get_world_size()), (), batch(LONGEST))
    model.to_empty(device="cuda")

    def step(length: int) -> None:
        model(**batch(length)).loss.backward()
        model.zero_grad()

    return step


def measure(layers: int = 32) -> dict[str, Any]:
    """Times forward and backward at each new length, and then twice more at that length."""
    with cards(), counting() as counts:
        step = _module_step(layers)
        first_seconds = [host_seconds(functools.partial(step, length)) for length in (LONGEST, 1001, 1024)]
        new, repeated = [], []
        for length in random.Random(0).sample(range(SHORTEST, LONGEST), LENGTHS):
            times = [host_seconds(functools.partial(step, length)) for _ in range(3)]
            new.append(times[0])
            repeated.append(statistics.mean(times[1:]))
    extra = [first - again for first, again in zip(new, repeated)]
    return {
        "captures": counts.captures.call_count,
        "searches": counts.searches.call_count,
        "first_calls_seconds": first_seconds,
        "repeated_ms": statistics.median(repeated) * 1e3,
        "extra_ms": statistics.median(extra) * 1e3,
        "extra_ms_most": max(extra) * 1e3,
    }
