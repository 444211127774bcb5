"""Times a step of transformers' Llama on one GPU, beside eager PyTorch, `torch.compile` and Liger Kernel."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar.cli.check import peers
from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.machine import Machine
from funcpar.cli.check.models import DecoderSize, llama_of_size
from funcpar.cli.check.speed import fast_dtype, measure_steps
from funcpar.cli.check.trainers import EagerTrainer, FunctionTrainer, ModuleTrainer, Trainer
from funcpar.core.mesh import Mesh
from funcpar.core.units import show_bytes, show_seconds

# A quarter of Llama-3.2-1B's layers and of its vocabulary, so that the loss keeps its share of a step.
_FULL = DecoderSize(layers=4, width=2048, heads=32, key_heads=8, vocabulary=32064, length=2048)
_TINY = DecoderSize(heads=2, key_heads=1)
_ROWS = 4

Prepare = Callable[[Any], Any]
"""Changes one of transformers' models in place, as a peer does."""


def checks(machine: Machine) -> Iterator[Check]:
    """Yields one check for each peer, so that a slow compiler cannot cost the others' figures."""
    size = _FULL if machine.full_size else _TINY
    preparations: dict[str, Prepare | None] = {
        "eager": None,
        "Liger Kernel": peers.patch_with_liger,
        "torch.compile": peers.compile_blocks_and_loss,
    }
    for peer, prepare in preparations.items():
        title = f"Llama of {size.layers} x {size.width}, {_ROWS} x {size.length} tokens, beside {peer}"
        if not (machine.device_type == "cuda" and machine.uses_triton):
            yield Check(title, None, "It needs a GPU with Triton.")
        elif not machine.versions["transformers"]:
            yield Check(title, None, "transformers is not installed.")
        elif prepare is peers.patch_with_liger and not peers.has_liger():
            yield Check(title, None, "Liger Kernel is not installed.")
        else:
            yield Check(title, functools.partial(time_beside, peer, prepare, size))


def time_beside(peer: str, prepare: Prepare | None, size: DecoderSize, device: torch.device) -> Outcome:
    """Times a peer's step with AdamW, and compares those of `shard` and `shard_module` with it."""
    try:
        model, batch = _model_and_batch(size, device)
        if prepare:
            prepare(model.model)
        theirs = measure_steps(EagerTrainer(model, None, fused=True), batch, device)
    except Exception as error:  # no kernel or plan of funcpar's has run
        return Outcome(Status.SKIPPED, f"The step fails under {peer}: {type(error).__name__}: {error}")
    del model  # it must not count towards funcpar's peak

    figures = {f"peer_{name}": value for name, value in theirs.items()}
    notes = [f"{peer}: {_time_and_peak(theirs)}."]
    for way in ("shard", "shard_module"):
        ours = _measure_funcpar(way, size, device)
        speedup = theirs["seconds"] / ours["seconds"]
        figures |= {f"{way}_{name}": value for name, value in ours.items()} | {f"{way}_speedup": speedup}
        notes.append(f"{way}: {_time_and_peak(ours)}, {speedup:.2f} times as fast.")
    return Outcome(Status.MEASURED, " ".join(notes), figures)


@functools.cache
def _measure_funcpar(way: str, size: DecoderSize, device: torch.device) -> dict[str, float]:
    """Times funcpar's step once in a worker, since planning it takes longer than timing it."""
    model, batch = _model_and_batch(size, device)
    mesh = Mesh(ranks=1, device=device, simulate=True)
    trainer: Trainer
    if way == "shard":
        trainer = FunctionTrainer(model, None, mesh, batch)
    else:
        trainer = ModuleTrainer(model, None, mesh, batch, fused=True)
    return measure_steps(trainer, batch, device)


def _model_and_batch(size: DecoderSize, device: torch.device) -> tuple[Any, Tensor]:
    gc.collect()  # An earlier contender's tensors may be held by cycles, and would count towards this peak.
    with device:
        model = llama_of_size(size).to(fast_dtype(device))
        return model, model.batch(_ROWS)


def _time_and_peak(figures: dict[str, float]) -> str:
    return f"{show_seconds(figures['seconds'])} in {show_bytes(figures['peak_bytes'])}"
