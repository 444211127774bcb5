"""What `shard` costs on one device: a distilgpt2 AdamW step on a mesh of one, against eager PyTorch.

Targets, against the same function run eagerly: at most 1.05 times its time, and no more memory. The ordinary
loop, which updates in place with fused AdamW, is there for scale. All have the same settings of `malloc`.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from measuring import adamw_step, interleaved, peak_bytes, share_allocator_settings, write_results

import funcpar


def measure(dropout: bool, rounds: int, allocator: str) -> dict[str, Any]:
    """Times the three contenders, and measures their memory. `allocator` describes their shared settings."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(dropout)
    batch = torch.randint(model.config.vocab_size, (8, 128), generator=torch.Generator().manual_seed(0))
    step, params, state = adamw_step(model)
    sharded, twin = funcpar.shard(step, funcpar.Mesh(data=1)), copy.deepcopy(model)
    optimizer = torch.optim.AdamW(twin.parameters(), 1e-4, fused=True)

    def ordinary_loop() -> None:
        twin(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    contenders: dict[str, Callable[[], Any]] = {
        "funcpar": lambda: sharded(params, state, batch)[2],
        "eager": lambda: step(params, state, batch)[2],
        "ordinary loop": ordinary_loop,
    }
    if not dropout:
        torch.testing.assert_close(contenders["funcpar"](), contenders["eager"](), rtol=1e-4, atol=0)
    times = interleaved(contenders, rounds)
    state_bytes = 3 * sum(p.nbytes for p in params.values())  # the parameters and AdamW's two moments
    results: dict[str, Any] = {
        name: times[name] | {"bytes": state_bytes + peak_bytes(run), "allocator": allocator}
        for name, run in contenders.items()
    }
    plan = sharded.plan(params, state, batch)
    print(
        f"dropout {'on' if dropout else 'off'}; predicted {plan.time:.2f} s and "
        f"{plan.peak_memory / 2**20:.0f} MiB"
    )
    for name, row in results.items():
        time, memory = (results["funcpar"][key] / row[key] for key in ("median", "bytes"))
        print(
            f"  {name:14} {row['median']:.2f} s ({row['least']:.2f} to {row['most']:.2f})  "
            f"{row['bytes'] / 2**20:.0f} MiB  funcpar takes {time:.2f} of its time and {memory:.2f} of its "
            "memory"
        )
    return results | {"predicted": {"time": plan.time, "bytes": plan.peak_memory}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    allocator = share_allocator_settings()
    results = {
        "dropout off": measure(False, rounds, allocator),
        "dropout on": measure(True, rounds, allocator),
    }
    write_results("one_device", results)
