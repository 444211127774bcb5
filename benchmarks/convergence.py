"""Trains pretrained SmolLM2-135M on the kernels' Triton source, and compares its losses with eager's.

    torchrun --nproc-per-node 2 benchmarks/convergence.py

On CPUs the source is interpreted, which is slow, so the batches are small. The text is the README.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))
import funcpar
from benchmarks.measuring import write_results
from funcpar.ops.backends import triton_runner, use

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH = 20, 2, 24
LEARNING_RATE = 1e-4
TOLERANCE = 1e-3


def pretrained(device: torch.device) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).train()


def batches(device: torch.device) -> list[dict[str, Any]]:
    import transformers

    text = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text), device=device)
    by_step = tokens[: STEPS * BATCH * LENGTH].view(STEPS, BATCH, LENGTH)
    return [{"input_ids": each, "labels": each, "use_cache": False} for each in by_step]


def train(model: Any, data: list[dict[str, Any]]) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), []
    for batch in data:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def on_triton_source(device: torch.device) -> Iterator[collections.Counter[str]]:
    """Runs the fused ops' Triton source within the block, and counts the launches of each kernel."""
    with funcpar.ops.backend("triton" if device.type == "cuda" else "interpret"):
        run = triton_runner(device)
    launches = collections.Counter[str]()

    def count_and_run(launch: Any) -> None:
        launches[launch.kernel.__name__] += 1
        run(launch)

    with use(count_and_run):
        yield launches


def main() -> None:
    dist.init_process_group()
    mesh = funcpar.Mesh(data=dist.get_world_size())
    device = torch.device(mesh.device)
    data = batches(device)
    model = funcpar.shard_module(pretrained(device), mesh, (), data[0])
    with on_triton_source(device) as launches:
        losses = train(model, data)
    kernels, layers = dict(model.forward.plan().kernels), model.config.num_hidden_layers
    del model
    if dist.get_rank() == 0:
        eager_losses = train(pretrained(device), data)
        difference = max(abs(ours / eager - 1) for ours, eager in zip(losses, eager_losses))
        all_fused = {"rms_norm": 2 * layers + 1, "swiglu": layers, "rope": layers, "cross_entropy": 1}
        results = {
            "model": MODEL,
            "ranks": mesh.size,
            "kernels": kernels,
            "launches": dict(launches),
            "losses": losses,
            "eager_losses": eager_losses,
            "largest_difference": difference,
            "met": kernels == all_fused and difference <= TOLERANCE,
        }
        for name, value in results.items():
            print(f"{name}: {value}")
        write_results("convergence", results)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
