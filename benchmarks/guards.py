"""What it costs a cached call of Llama-3-8B to check the Python state that its trace read.

    python benchmarks/guards.py

The model is transformers' own. It is on the meta device, since a check reads no tensor's data.
"""

import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import funcpar
from benchmarks.measuring import adamw_step, interleaved, write_results
from funcpar._torch.modules import parameters_and_buffers
from funcpar.api.sharded import Sharded
from funcpar.capture.state import Mismatch

MESH = funcpar.Mesh(devices=1, hardware="h100")
TOKENS = torch.zeros(1, 128, dtype=torch.long, device="meta")


def llama_3_8b() -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        num_hidden_layers=32,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def checker(sharded: Sharded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Captures the call, and returns what each later call does to find that the trace still holds."""
    arguments = sharded._function.arguments(args, kwargs)
    traced, _ = sharded._cache.trace(arguments, will_run=False, on_all_ranks=False)
    guard = traced.captured.state.guard

    def check() -> None:
        assert not isinstance(guard.check([traced.fn, *arguments.objects], arguments.tensors), Mismatch)

    return check


def main() -> None:
    step, params, state = adamw_step(llama_3_8b())
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    forward = funcpar.shard_module(llama_3_8b(), MESH, (), batch, memory_limit="1000GiB").forward
    checks = {
        "a whole step": checker(funcpar.shard(step, MESH), (params, state, TOKENS), {}),
        "shard_module": checker(forward._sharded, parameters_and_buffers(forward._module), batch),
    }
    times = interleaved(checks, 500)
    for name, row in times.items():
        print(f"{name}: {row['median'] * 1e3:.2f} ms")
    write_results("guards", times)


if __name__ == "__main__":
    main()
