"""Chooses the checks for a machine, and names those that it cannot run."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from funcpar.cli.check import collectives, kernels, llama_speed, speed, steps
from funcpar.cli.check.jobs import Check, Job
from funcpar.cli.check.machine import Machine

_NCCL = "cpu:gloo,cuda:nccl"
_JOBS_FOR_STEPS = 4
"""Of the jobs that run at once, this many are kept for the training steps."""


@dataclass(frozen=True)
class Suite:
    """The jobs of one run."""

    correctness: list[Job]
    """Jobs that check numbers. Several run at a time, since compiling and planning use the host, not the
    device."""
    speed: list[Job]
    """Jobs that time things. They run afterwards, one at a time."""


def suite_for(machine: Machine, folder: Path) -> Suite:
    """Returns the jobs for a machine. `folder` is where the hardware file goes."""
    plain_models = list(steps.own_model_checks())
    transformers_models = list(steps.transformers_checks())
    if not machine.versions["transformers"]:
        transformers_models = _skipped(transformers_models, "transformers is not installed.")
    simulated = "Steps on a simulated mesh"
    correctness = [
        *_kernel_jobs(machine),
        *_rank_jobs(machine, plain_models, transformers_models),
        Job(simulated, plain_models),
        Job(simulated, transformers_models),
    ]
    return Suite(correctness, list(_speed_jobs(machine, folder)))


def _skipped(checks: Iterable[Check], reason: str) -> list[Check]:
    return [Check(check.name, None, reason) for check in checks]


def _kernel_jobs(machine: Machine) -> Iterator[Job]:
    """Yields the jobs that check the fused ops, spread over the workers that the machine has room for."""
    section = "Triton kernels" if machine.uses_triton else "Fused ops on the PyTorch path"
    checks = list(kernels.small_checks())
    if machine.full_size:
        checks += kernels.large_checks()
    elif machine.device_type == "cuda":
        checks.append(Check("large sizes", None, "The GPU is too slow or has too little free memory."))
    if not machine.uses_triton:
        no_gpu = machine.device_type == "cpu"
        reason = "PyTorch sees no GPU." if no_gpu else "Triton, or the C compiler that it needs, is missing."
        yield Job(
            "Triton kernels", [Check("all", None, f"{reason} The ops' PyTorch path is checked instead.")]
        )
    count = max(machine.jobs_at_once - _JOBS_FOR_STEPS, 1) if machine.uses_triton else 1
    for first in range(count):
        yield Job(section, checks[first::count])


def _rank_jobs(
    machine: Machine, plain_models: list[Check], transformers_models: list[Check]
) -> Iterator[Job]:
    """Yields the jobs that run collectives and training steps on real ranks."""
    backend_alone = Check("torch.distributed alone", collectives.check_backend)
    checks = [backend_alone, Check("the four collectives", collectives.check_collectives), *plain_models]
    if machine.ranks > 1:
        backend, name = (_NCCL, "NCCL") if machine.device_type == "cuda" else ("gloo", "gloo")
        yield Job(f"Steps on {machine.ranks} {name} ranks", checks + transformers_models, backend)
        return
    if machine.device_type == "cpu":
        yield Job("Steps on 2 gloo ranks", checks + transformers_models, "gloo", processes=2)
        return
    checks += transformers_models
    if not machine.card_can_be_shared:
        checks = _skipped(checks, "The GPU's compute mode allows only one process.")
    yield Job("Steps on 2 gloo ranks that share the GPU", checks, "gloo", processes=2)

    on_one_rank = [backend_alone, *plain_models[:2]]
    if not machine.has_nccl:
        on_one_rank = _skipped(on_one_rank, "This PyTorch was built without NCCL.")
    yield Job("Steps on 1 NCCL rank", on_one_rank, _NCCL)
    reason = "There is one GPU."
    if machine.cards > 1:
        reason = f"Launch with `torchrun --nproc-per-node {machine.cards} -m funcpar check`."
    yield Job("Steps on several GPUs", [Check("NCCL between GPUs", None, reason)])


def _speed_jobs(machine: Machine, folder: Path) -> Iterator[Job]:
    measure = functools.partial(speed.measure_hardware, folder / "hardware.json", machine.hosts)
    with_ranks = [Check("hardware file", measure), *speed.step_checks(machine)]
    # Llama's come last, because compiling may use up the time that is left.
    on_each_device = [*speed.op_checks(machine), *llama_speed.checks(machine)]
    if machine.ranks == 1:
        yield Job("Speed", with_ranks + on_each_device)
    else:
        yield Job("Speed", with_ranks, _NCCL if machine.device_type == "cuda" else "gloo")
        yield Job("Speed", on_each_device)
