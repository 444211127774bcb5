"""The memory that training Llama-3-8B takes on 8 cards under the default limit, beside FSDP2's.

    python -m tests.mock_gpu --no-values benchmarks/gpu_memory.py [--case batch long small] [--layers 32]
    torchrun --nproc-per-node 8 benchmarks/gpu_memory.py

Figures are rank 0's, from PyTorch's caching allocator, in bfloat16 with AdamW. On the mock card this process
stands for rank 0, and the allocator is denied the memory that a real card's context and NCCL would take.
"""

import argparse
import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from measuring import adamw_step, write_results
from torch.distributed.fsdp import fully_shard

import funcpar
from funcpar.api.planning.default_limit import allocator_memory

CARDS, STEPS, GIB = 8, 10, 2**30
ON_MOCK = "MOCK_GPU" in os.environ
OUTSIDE_THE_ALLOCATOR = 4 * GIB
"""What users report of an H100 after an all-to-all among eight: 4.3 GB, the context included."""


class Job(NamedTuple):
    """A model and the size of its batch."""

    config: Any
    """The transformers config of a causal language model."""
    sequences: int
    length: int


class Training(NamedTuple):
    """A training loop that is ready to take steps."""

    step: Callable[[], None]
    planned: Callable[[], dict[str, float]] = dict
    """Returns the plan's predictions, once a step has run."""


def llama_3_8b(layers: int = 32) -> Any:
    import transformers  # after `measuring` has mended the path

    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )


def _meta_model(job: Job) -> torch.nn.Module:
    import transformers

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(job.config, dtype=torch.bfloat16).train()


def _tokens(sequences: int, length: int) -> torch.Tensor:
    return torch.zeros(sequences, length, dtype=torch.int64, device="cuda")


def _local_bytes(tensors: Any) -> int:
    return sum(getattr(x, "to_local", lambda x=x: x)().nbytes for x in tensors)


def _plan_figures(plan: funcpar.Plan, optimizer_state: int = 0) -> dict[str, float]:
    """Returns a plan's predictions. A module's plan leaves out the optimizer's state, so that is added
    here."""
    return {
        "planned_gib": (plan.peak_memory + optimizer_state) / GIB,
        "of_which_outside_the_plan_gib": optimizer_state / GIB,
        "predicted_seconds": plan.time,
    }


def through_shard(job: Job) -> Training:
    model, mesh = _meta_model(job), funcpar.Mesh(data=dist.get_world_size())
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cuda"))
    train_step, *shapes = adamw_step(model)
    tokens = _tokens(job.sequences, job.length)
    sharded = funcpar.shard(train_step, mesh, donate_argnums=(0, 1))
    plan = sharded.plan(*shapes, tokens)

    def zeros() -> Any:
        return torch.utils._pytree.tree_map(lambda x: torch.zeros_like(x, device="cuda"), tuple(shapes))

    state = list(funcpar.shard(zeros, mesh, out_specs=plan.in_specs[:2])())

    def step() -> None:
        state[:] = sharded(*state, tokens)[:2]

    return Training(step, lambda: _plan_figures(sharded.plan(*state, tokens)))


def _ordinary_loop(model: torch.nn.Module, tokens: torch.Tensor) -> Callable[[], None]:
    """Returns a step as most scripts have it: the default AdamW, and a variable that keeps the last
    logits."""
    optimizer, outputs = torch.optim.AdamW(model.parameters()), None

    def step() -> None:
        nonlocal outputs
        outputs = model(input_ids=tokens, labels=tokens, use_cache=False)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def through_shard_module(job: Job) -> Training:
    model, mesh = _meta_model(job), funcpar.Mesh(data=dist.get_world_size())
    tokens = _tokens(job.sequences, job.length)
    funcpar.shard_module(model, mesh, (), {"input_ids": tokens, "labels": tokens})
    model.to_empty(device="cuda")
    moments = 2 * _local_bytes(model.parameters())
    return Training(_ordinary_loop(model, tokens), lambda: _plan_figures(model.forward.plan(), moments))


def through_fsdp2(job: Job, recompute: bool) -> Training:
    """Trains with FSDP2. It cannot split a sequence, so each rank gets at least one."""
    model = _meta_model(job)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in model.model.layers:
        fully_shard(block)
    fully_shard(model).to_empty(device="cuda")
    tokens = _tokens(max(job.sequences // dist.get_world_size(), 1), job.length)
    return Training(_ordinary_loop(model, tokens))


CONTENDERS: dict[str, Callable[[Job], Training]] = {
    "shard": through_shard,
    "shard_module": through_shard_module,
    "FSDP2": functools.partial(through_fsdp2, recompute=False),
    "FSDP2, every block recomputed": functools.partial(through_fsdp2, recompute=True),
}


@contextlib.contextmanager
def cards(count: int = CARDS) -> Iterator[None]:
    """Sets up the process group: real cards under `torchrun`, or the mock card as rank 0 of `count`."""
    if not ON_MOCK:
        if not dist.is_initialized():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("cpu:gloo,cuda:nccl")
        yield
        return
    from tests.mock_gpu.world import as_rank_0_of

    # transformers reads the positions to see that sequences are not packed, and this card has no values.
    not_packed = mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda *_: None)
    with as_rank_0_of(count), not_packed:
        card = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(1 - OUTSIDE_THE_ALLOCATOR / card)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def measure(contender: Callable[[Job], Training], job: Job, steps: int = STEPS) -> dict[str, Any]:
    """Trains for some steps, and returns whether they fit and the allocator's peaks.

    `retries` counts the times after the second step that the allocator had to give its cache back to find
    room, each of which waits for the card.
    """
    gc.collect()
    torch.cuda.empty_cache()
    before, training = torch.cuda.memory_allocated(), contender(job)
    torch.cuda.reset_peak_memory_stats()
    for done in range(steps):
        if done <= 2:
            torch.cuda.reset_accumulated_memory_stats()
        try:
            training.step()
        except torch.OutOfMemoryError:
            return {"fits": False, "steps": done}
    figures = training.planned() | {
        "allocated_gib": (torch.cuda.max_memory_allocated() - before) / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],
    }
    if "planned_gib" in figures:
        figures["allocated_over_planned"] = figures["allocated_gib"] / figures["planned_gib"]
    return {"fits": True, "steps": steps, **figures}


def measure_batch(layers: int = 32) -> dict[str, dict[str, Any]]:
    """Measures each contender on 16 sequences of 8,192 tokens."""
    with cards():
        job = Job(llama_3_8b(layers), 16, 8192)
        return {name: measure(contender, job) for name, contender in CONTENDERS.items()}


def measure_long(layers: int = 32) -> dict[str, dict[str, Any]]:
    """Measures two contenders on one sequence of 131,072 tokens."""
    with cards():
        job = Job(llama_3_8b(layers), 1, 131072)
        names = ("shard_module", "FSDP2, every block recomputed")
        return {name: measure(CONTENDERS[name], job) for name in names}


def measure_small_cards() -> dict[str, dict[str, Any]]:
    """Measures other models and batches, with the allocator held to what a smaller card would leave it.

    Each model is cut to a few layers, and given a card that is small enough for the limit to matter.
    """
    import transformers

    def llama(layers: int, **changes: Any) -> Any:
        config = llama_3_8b(layers)
        config.update(changes)
        return config

    llama_1b = llama(6, hidden_size=2048, intermediate_size=8192, head_dim=64, tie_word_embeddings=True)
    llama_70b = llama(4, hidden_size=8192, intermediate_size=28672, num_attention_heads=64)
    cases = [
        ("GPT-2, 4 layers", "shard_module", Job(transformers.GPT2Config(n_layer=4), 48, 1024), 8),
        ("Llama-3.2-1B, 6 layers", "shard_module", Job(llama_1b, 24, 2048), 16),
        ("Llama-3-70B, 4 layers", "shard_module", Job(llama_70b, 8, 2048), 16),
        ("Llama-3-8B, 6 layers", "shard_module", Job(llama(6), 8, 8192), 24),
        ("Llama-3-8B, 6 layers, 32,000 words", "shard", Job(llama(6, vocab_size=32000), 32, 4096), 24),
        ("Llama-3-8B, 6 layers", "shard", Job(llama(6), 16, 8192), 40),
    ]
    results = {}
    with cards():
        card = torch.cuda.get_device_properties().total_memory
        for model, name, job, gib in cases:
            torch.cuda.set_per_process_memory_fraction(allocator_memory(gib * GIB, (CARDS,)) / card)
            title = f"{model}, {job.sequences} x {job.length}, {gib} GiB, {name}"
            results[title] = measure(CONTENDERS[name], job)
        torch.cuda.set_per_process_memory_fraction(1.0)
    return results


def describe(figures: dict[str, Any]) -> str:
    if not figures["fits"]:
        return f"out of memory in step {figures['steps'] + 1}"
    text = "{steps} steps, {allocated_gib:.1f} GiB allocated, {reserved_gib:.1f} reserved, {retries} retries"
    if "planned_gib" in figures:
        text += "; {allocated_over_planned:.3f} of the {planned_gib:.1f} GiB planned"
    return text.format(**figures)


def main() -> None:
    cases = {"batch": measure_batch, "long": measure_long, "small": lambda layers: measure_small_cards()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--layers", type=int, default=32, help="results are only written for the whole model")
    options = parser.parse_args()
    if not ON_MOCK and "LOCAL_RANK" not in os.environ:
        parser.error("run it on the mock card or under torchrun, as --help shows")
    results = {case: cases[case](options.layers) for case in options.case}
    if int(os.environ.get("RANK", 0)) > 0:
        return
    for case, contenders in results.items():
        for name, figures in contenders.items():
            print(f"{case:6} {name:30} {describe(figures)}")
        if options.layers == 32:
            write_results(f"gpu_memory_{case}_{'mock' if ON_MOCK else 'cuda'}", contenders)


if __name__ == "__main__":
    main()
