"""What batches of ever new sizes cost under `shard_module`: captures, searches, and each new length's time.

    torchrun --nproc-per-node 2 benchmarks/sizes.py [--models llama gpt2 bert t5] [--width 256]

Each model takes 200 batches, of 150 lengths and 3 batch sizes, with padding. Each batch is run twice in a
row, forward and backward. The ratio is a never seen shape's first time over its second.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import RESULTS, share_allocator_settings, summarise, write_results

import funcpar

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.captures import counting

BATCHES, LENGTHS, BATCH_SIZES, LAYERS, VOCABULARY = 200, range(20, 170), (8, 8, 6, 5), 4, 4096
MODELS = ("llama", "gpt2", "bert", "t5")


def make_model(name: str, width: int) -> Any:
    import transformers  # after `measuring` has mended the path

    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "num_hidden_layers": LAYERS}
    sizes["num_attention_heads"] = 4
    if name == "t5":
        config = transformers.T5Config(
            vocab_size=VOCABULARY, d_model=width, d_kv=width // 4, d_ff=2 * width, num_heads=4
        )
        config.update(
            {"num_layers": LAYERS // 2, "num_decoder_layers": LAYERS // 2, "decoder_start_token_id": 0}
        )
        return transformers.T5ForConditionalGeneration(config)
    if name != "gpt2":
        sizes["intermediate_size"] = 4 * width
    config = transformers.AutoConfig.for_model(name, **sizes)
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(config).train()


def make_batch(name: str, size: int, length: int, rng: random.Random) -> dict[str, torch.Tensor]:
    tokens = torch.randint(1, VOCABULARY, (size, length))
    is_real = torch.arange(length) < torch.tensor([[rng.randint(length // 2, length)] for _ in range(size)])
    labels = tokens.masked_fill(~is_real, -100)
    if name == "t5":  # its targets have a length of their own
        labels = torch.randint(1, VOCABULARY, (size, rng.randint(8, 40)))
    return {"input_ids": tokens, "attention_mask": is_real.long(), "labels": labels}


def measure(name: str, width: int, mesh: funcpar.Mesh) -> dict[str, Any]:
    torch.manual_seed(0)
    rng = random.Random(0)
    lengths = [*LENGTHS, *rng.choices(LENGTHS, k=BATCHES - len(LENGTHS))]
    rng.shuffle(lengths)
    batches = [make_batch(name, rng.choice(BATCH_SIZES), length, rng) for length in lengths]

    def seconds(batch: dict[str, torch.Tensor]) -> float:
        start = time.perf_counter()
        model(**batch).loss.backward()
        model.zero_grad()
        return time.perf_counter() - start

    seen, ratios, repeated, planning = set(), [], [], 0.0
    with counting() as counts:
        model = funcpar.shard_module(make_model(name, width), mesh, (), batches[0])
        for batch in batches:
            work_before = counts.captures.call_count + counts.searches.call_count
            first, second = seconds(batch), seconds(batch)
            repeated.append(second)
            shapes = tuple(x.shape for x in batch.values())
            if counts.captures.call_count + counts.searches.call_count > work_before:
                planning += first - second
            elif shapes not in seen:
                ratios.append(first / second)
            seen.add(shapes)
    return {
        "captures": counts.captures.call_count,
        "searches": counts.searches.call_count,
        "seconds_in_later_captures_and_searches": planning,
        "step_seconds": statistics.median(repeated),
        "new_over_repeated": summarise(ratios),
    }


def earlier_results(setup: dict[str, int]) -> dict[str, Any]:
    """The stored results of each model, if they are for the same setup."""
    path = RESULTS / "sizes.json"
    stored = json.loads(path.read_text())["results"] if path.exists() else {}
    return stored["models"] if setup.items() <= stored.items() else {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args()
    share_allocator_settings()
    torch.set_num_threads(1)
    mesh = funcpar.Mesh.auto()
    results = {name: measure(name, options.width, mesh) for name in options.models}
    if not dist.is_initialized() or dist.get_rank() == 0:
        for name, row in results.items():
            ratio = row["new_over_repeated"]
            print(
                f"{name}: {row['captures']} captures, {row['searches']} searches; a new shape takes "
                f"{ratio['median']:.3f} ({ratio['low']:.3f} to {ratio['high']:.3f}) times a repeated one's "
                f"{row['step_seconds'] * 1e3:.0f} ms"
            )
        setup = {"ranks": mesh.size, "width": options.width}
        write_results("sizes", setup | {"models": earlier_results(setup) | results})
