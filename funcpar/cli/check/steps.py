"""Checks a few sharded training steps against eager PyTorch, on real ranks or on a simulated mesh."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.cli.check import models
from funcpar.cli.check.compare import Comparison
from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.models import Decoder, DecoderSize
from funcpar.cli.check.trainers import EagerTrainer, FunctionTrainer, ModuleTrainer, Trainer
from funcpar.core.hardware import default_hardware
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.ops import backend
from funcpar.planner.plan import Plan

_STEPS = 3
_SIMULATED_RANKS = 4
_SLOW_HARDWARE: dict[str, Any] = {
    **dict.fromkeys(("flops_16", "flops_32", "flops_64"), 1e9),
    **dict.fromkeys(("memory_bandwidth", "link_bandwidth", "network_bandwidth"), 1e9),
    **dict.fromkeys(("launch", "link_latency", "network_latency"), 1e-7),
}
"""Hardware figures under which a tiny model is split like a large one. Under the true ones, the fastest plan
would have every rank compute it all."""


@dataclasses.dataclass(frozen=True)
class Training:
    """A model, and how it is sharded and trained."""

    make_model: Callable[[], Any]
    """Makes a module that also has the method `batch(rows)`, which makes a random batch."""
    trainer: type[FunctionTrainer] | type[ModuleTrainer]
    precision: torch.dtype = torch.float32
    autocast: bool = False
    """Whether the parameters stay in float32, and autocast computes in `precision`."""
    param_spec: P | None = None
    batch_spec: P | None = models.BATCH
    has_dropout: bool = False


def own_model_checks() -> Iterator[Check]:
    """Yields the checks that train the models written in plain PyTorch."""
    pinned = functools.partial(Decoder, DecoderSize(), pinned=True)
    grouped = functools.partial(Decoder, DecoderSize(key_heads=2))
    dropping = functools.partial(Decoder, DecoderSize(heads=2, key_heads=2), dropout=0.1, pinned=True)
    split, half = P("model"), torch.bfloat16
    trainings = {
        "shard, pinned decoder, float32": Training(pinned, FunctionTrainer, param_spec=split),
        "shard_module, pinned decoder, autocast": Training(
            pinned, ModuleTrainer, half, autocast=True, param_spec=split
        ),
        "shard, dropout, autocast": Training(
            dropping, FunctionTrainer, half, autocast=True, param_spec=split, has_dropout=True
        ),
        "shard_module, dropout, float32": Training(dropping, ModuleTrainer, has_dropout=True),
        "shard, grouped heads, bfloat16": Training(grouped, FunctionTrainer, half),
        "shard_module, batch norm, float32": Training(models.ResidualNet, ModuleTrainer),
    }
    for name, training in trainings.items():
        yield Check(name, functools.partial(check_training, training))


def transformers_checks() -> Iterator[Check]:
    """Yields the checks that train transformers' models."""
    gpt2_with_dropout, half = functools.partial(models.gpt2, 0.1), torch.bfloat16
    padded_llama = functools.partial(models.llama, models.PaddedModel)
    trainings = {
        "shard, GPT-2, float32": Training(models.gpt2, FunctionTrainer),
        "shard_module, Llama, autocast": Training(
            models.llama, ModuleTrainer, half, autocast=True, param_spec=P("model")
        ),
        "shard, padded Llama, float32": Training(padded_llama, FunctionTrainer),
        "shard, padded Llama, bfloat16": Training(padded_llama, FunctionTrainer, half),
        "shard_module, GPT-2, dropout, autocast": Training(
            gpt2_with_dropout, ModuleTrainer, half, autocast=True, has_dropout=True
        ),
    }
    for name, training in trainings.items():
        yield Check(name, functools.partial(_check_with_transformers, training))


def _check_with_transformers(training: Training, device: torch.device) -> Outcome:
    try:
        training.make_model()
    except Exception as error:  # no code of funcpar's has run
        return Outcome(Status.SKIPPED, f"transformers cannot make the model: {type(error).__name__}: {error}")
    return check_training(training, device)


def training_mesh(device: torch.device) -> Mesh:
    """Returns a mesh of two axes over the worker's process group, or over simulated ranks if it has none."""
    ranks = dist.get_world_size() if dist.is_initialized() else _SIMULATED_RANKS
    # The smallest divisor above 1, if there is one.
    model = next(size for size in range(min(2, ranks), ranks + 1) if ranks % size == 0)
    hardware = dataclasses.replace(default_hardware(device), **_SLOW_HARDWARE)
    simulate = not dist.is_initialized()
    return Mesh(data=ranks // model, model=model, device=device, hardware=hardware, simulate=simulate)


def check_training(training: Training, device: torch.device) -> Outcome:
    """Trains a sharded model for a few steps, and compares it with eager in the same precision and in
    float64."""
    mesh = training_mesh(device)
    torch.manual_seed(0)
    param_dtype = torch.float32 if training.autocast else training.precision
    model = training.make_model().to(device, param_dtype)
    batches = [model.batch(mesh.size + 1).to(device) for _ in range(_STEPS)]  # so that pieces are uneven
    autocast = training.precision if training.autocast else None
    exact_model = copy.deepcopy(model).double()
    exact_batches = [batch.double() if batch.is_floating_point() else batch for batch in batches]

    specs = training.param_spec, training.batch_spec
    sharded = training.trainer(copy.deepcopy(model), autocast, mesh, batches[0], *specs)
    got = _train(sharded, batches)
    comparison = Comparison()
    if training.has_dropout:
        # Eager draws other masks. The answer is then one device's, without any Triton kernel.
        one_device = Mesh(data=1, model=1, device=device, simulate=True)
        loss_without_dropout = copy.deepcopy(exact_model).eval()(exact_batches[0])
        with backend("torch"):
            eager = _train(training.trainer(copy.deepcopy(model), autocast, one_device, batches[0]), batches)
            answer = _train(training.trainer(exact_model, None, one_device, exact_batches[0]), exact_batches)
        comparison.require(
            abs((answer["losses"][0] - loss_without_dropout).item()) > 1e-5, "dropout changed nothing"
        )
    else:
        eager = _train(EagerTrainer(model, autocast), batches)
        answer = _train(EagerTrainer(exact_model, None), exact_batches)
    comparison.close(str(mesh), got, eager, answer, training.precision)
    return comparison.outcome(**_describe(sharded.plan))


def _train(trainer: Trainer, batches: list[Tensor]) -> dict[str, Tensor]:
    torch.manual_seed(1)
    losses = torch.stack([trainer.step(batch) for batch in batches])
    return {"losses": losses} | trainer.state()


def _describe(plan: Plan) -> dict[str, Any]:
    """Says which collectives and fused ops the plan ran, so that the report shows what a pass is evidence
    for."""
    collectives = sorted({collective.kind for collective in plan.collectives})
    remark = f"Ran {', '.join([*collectives, *plan.kernels]) or 'no collective or fused op'}."
    if plan.fallbacks:
        remark += f" Replicated for want of a rule: {', '.join(plan.fallbacks)}."
    figures = {"collectives": collectives, "kernels": dict(plan.kernels), "fallbacks": list(plan.fallbacks)}
    return {"remark": remark, **figures}
