"""The parts of gpu_step.py that set a language model's step beside `torch.compile`'s and Liger Kernel's."""

import copy
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from bytes_moved import bytes_by_kernel
from gpu_host import Step, compare, fused_adamw, module_loop, ordinary_loop, show, whole_step

import funcpar
from funcpar.cli.check.peers import compile_blocks_and_loss, has_liger, patch_with_liger
from tests.mock_gpu import counters

BATCH, LENGTH = 4, 2048
_LARGEST_KERNELS = 8

LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}


class Contender(NamedTuple):
    """A step that is compiled and tuned."""

    step: Step
    held_gib: float
    """The memory that it holds between steps, which is mostly parameters and optimizer state."""


def _answering(function: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    def run_and_answer(*args: Any, **kwargs: Any) -> Any:
        function(*args, **kwargs)
        return answer

    return run_and_answer


def peer_loop(model: Any, batch: torch.Tensor, optimizer: Any) -> Step:
    """Returns an ordinary loop's step, which takes the same branches on the mock card as on a real one.

    Two branches go by values, which the mock lacks, and the wrong side of each would cost the peers more:
    transformers asks whether sequences are packed, and Liger whether the loss's gradient equals 1.
    """
    from transformers import masking_utils

    step = ordinary_loop(model, batch, optimizer)
    if not counters.on_mock():
        return step
    never_packed = _answering(masking_utils.find_packed_sequence_indices, None)
    always_equal = _answering(torch.equal, True)

    def step_with_answers() -> None:
        with (
            mock.patch.object(masking_utils, "find_packed_sequence_indices", never_packed),
            mock.patch.object(torch, "equal", always_equal),
        ):
            step()

    return step_with_answers


def funcpar_steps(model: Any, batch: torch.Tensor) -> dict[str, Contender]:
    """Returns funcpar's two steps, each on weights of its own."""
    mesh = funcpar.Mesh(data=1)
    return {
        "funcpar.shard": _warmed_up(lambda: whole_step(model, mesh, batch)),
        "funcpar.shard_module": _warmed_up(lambda: module_loop(copy.deepcopy(model), mesh, batch)),
    }


def peer_steps(model: Any, batch: torch.Tensor) -> dict[str, Contender]:
    """Returns the peers' steps. They share the model's weights and one optimizer, so that all fit a card."""
    optimizer = fused_adamw(model)
    peer_loop(model, batch, optimizer)()  # makes the optimizer's state, and cuBLAS's workspaces
    state = [x for of_parameter in optimizer.state.values() for x in of_parameter.values()]
    shared_gib = sum(x.nbytes for x in (*model.parameters(), *state)) / 2**30

    def step_under(prepare: Callable[[Any], Any]) -> Contender:
        twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
        step, held_gib = _warmed_up(lambda: peer_loop(prepare(twin), batch, optimizer))
        return Contender(step, held_gib + shared_gib)

    steps = {"eager": step_under(lambda twin: twin), "torch.compile": step_under(compile_blocks_and_loss)}
    if has_liger():
        steps["Liger Kernel"] = step_under(patch_with_liger)
    else:
        print("Liger Kernel is not installed, and is left out.")
    return steps


def _warmed_up(make_step: Callable[[], Step]) -> Contender:
    before = _allocated_gib()
    step = make_step()
    for _ in range(2):
        step()
    return Contender(step, _allocated_gib() - before)


def _allocated_gib() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / 2**30


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    """Compares steps of the model that has these settings, with random weights, on one card."""
    import transformers  # after `measuring` has mended the path

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    batch = torch.randint(config.vocab_size, (BATCH, LENGTH)).cuda()

    contenders = peer_steps(model, batch) | funcpar_steps(model, batch)
    rows = compare({name: contender.step for name, contender in contenders.items()})
    largest = {}
    for name, contender in contenders.items():
        moved = bytes_by_kernel(contender.step)
        rows[name]["peak_gib"] = contender.held_gib + rows[name]["step_gib"]
        rows[name]["moved_gb"] = moved.total() / 1e9
        largest[name] = {kernel: round(size / 1e9, 2) for kernel, size in moved.most_common(_LARGEST_KERNELS)}
    show(f"{config.model_type}, {model.num_parameters():,} parameters", rows)
    return {"contenders": rows, "most_moved_gb": largest}


measure_llama = functools.partial(measure, LLAMA_3_2_1B)
measure_gemma = functools.partial(measure, GEMMA_3_1B)
