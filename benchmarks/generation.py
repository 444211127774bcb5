"""Greedy decoding of 64 tokens on a sharded Llama: its captures, its tokens and its memory, beside eager's.

    torchrun --nproc-per-node 2 benchmarks/generation.py

The prompts are short and the batch is large, so that the cache is most of what decoding allocates. Memory is
what rank 0's allocator holds beyond the parameters. If the whole cache were copied or gathered, the
peak would be at least twice that rank's piece of it. Times are printed, and not stored.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))
import funcpar
from benchmarks.measuring import interleaved, peak_bytes, write_results
from tests.captures import counting

BATCH, PROMPT_LENGTH, NEW_TOKENS = 32, 4, 64
ROUNDS = 5
MIB = 2**20


def llama() -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def cache_mib(cache: Any) -> float:
    """What this rank holds of a cache that `generate` has returned."""
    tensors = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    return sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in tensors) / MIB


def main() -> None:
    if not dist.is_torchelastic_launched():
        sys.exit("Start this with torchrun: a simulated mesh holds all ranks' pieces in one process.")
    mesh = funcpar.Mesh.auto()
    torch.manual_seed(0)
    plain = llama().to(mesh.device)
    prompts = torch.randint(1, 512, (BATCH, PROMPT_LENGTH)).to(mesh.device)
    prompts[::2, :2] = 0  # padded on the left

    # The matrices are split as for a model that no device can hold.
    split_rows = funcpar.P(mesh.axis_names)
    specs = {name: split_rows for name, x in plain.named_parameters() if x.ndim == 2}
    sharded = funcpar.shard_module(
        copy.deepcopy(plain), mesh, (prompts,), {"labels": prompts}, param_specs=specs
    )

    def generate(model: Any, **options: Any) -> Any:
        return model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=NEW_TOKENS, **options)

    with counting() as counts:
        ours = generate(sharded, return_dict_in_generate=True)
    eagers = generate(plain, return_dict_in_generate=True)
    piece = cache_mib(ours.past_key_values)
    peak = peak_bytes(lambda: generate(sharded), mesh.device) / MIB
    results = {
        "ranks": mesh.size,
        "captures": counts.captures.call_count,
        "gives eager's tokens": torch.equal(ours.sequences, eagers.sequences),
        "MiB of the whole cache": cache_mib(eagers.past_key_values),
        "MiB of a rank's piece": piece,
        "MiB at a rank's peak": peak,
        "peak over piece": peak / piece,
        "MiB at eager's peak": peak_bytes(lambda: generate(plain), mesh.device) / MIB,
    }
    seconds = interleaved({"funcpar": lambda: generate(sharded), "eager": lambda: generate(plain)}, ROUNDS)
    if dist.get_rank() == 0:
        for name, value in results.items():
            print(f"{name}: {value}")
        for name, summary in seconds.items():
            print(f"{name}: {1e3 * summary['median'] / NEW_TOKENS:.1f} ms a token")
        write_results("generation" if mesh.device.type == "cpu" else "generation_cuda", results)


if __name__ == "__main__":
    main()
