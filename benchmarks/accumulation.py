"""The predicted memory and time of a step that accumulates gradients over microbatches, under FSDP's layout.

    python benchmarks/accumulation.py

The model is a Llama with 4 blocks on the meta device, and the mesh has 8 H100s. Nothing runs: all figures are
the planner's predictions. Each step is planned with room to spare, and under the smallest limit that it fits.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from measuring import write_results

import funcpar
from funcpar import Mesh, P
from funcpar.planner.least_memory import NoPlanFitsError

MESH = Mesh(data=8, hardware="h100")
CONFIG = transformers.LlamaConfig(
    vocab_size=8192, num_hidden_layers=4, hidden_size=4096, intermediate_size=14336, num_attention_heads=32
)
BATCH = (8, 2048)


def accumulating_step(model: torch.nn.Module) -> Callable[..., Any]:
    def loss(params: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        arguments = {"labels": tokens, "use_cache": False}
        return torch.func.functional_call(model, params, tokens, arguments).loss

    def step(params: dict[str, torch.Tensor], batches: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        total = torch.func.grad(loss)(params, batches[0])
        for tokens in batches[1:]:
            for name, gradient in torch.func.grad(loss)(params, tokens).items():
                total[name] = total[name] + gradient
        return {name: param - 0.1 * total[name] for name, param in params.items()}

    return step


def predictions(model: torch.nn.Module, microbatches: int) -> dict[str, float]:
    params = {name: param.detach() for name, param in model.named_parameters()}
    batches = [torch.zeros(BATCH, dtype=torch.long, device="meta") for _ in range(microbatches)]

    def plan_under(limit: int | None) -> funcpar.Plan:
        options: dict[str, Any] = {"in_specs": P("data"), "donate_argnums": 0, "memory_limit": limit}
        return funcpar.shard(accumulating_step(model), MESH, microbatches=1, **options).plan(params, batches)

    roomy = plan_under(None)
    try:
        plan_under(1)
    except NoPlanFitsError as error:
        smallest_peak = error.peak
    return {
        "GiB with room": roomy.peak_memory / 2**30,
        "seconds with room": roomy.time,
        "smallest GiB": smallest_peak / 2**30,
    }


def main() -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    results = {}
    for microbatches in (1, 2, 3, 4):
        results[str(microbatches)] = predictions(model, microbatches)
        print(microbatches, results[str(microbatches)], flush=True)
    write_results("accumulation", results)


if __name__ == "__main__":
    main()
