"""Finds out what the machine has, which decides the checks that run on it and their sizes."""

import collections
import importlib.metadata
import os
import platform
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from funcpar.cli.check.jobs import Outcome, Status, name_ranks
from funcpar.cli.check.timing import seconds_per_call
from funcpar.core.units import show_bytes
from funcpar.errors import RankError
from funcpar.ops.backends import compiles

_MOST_JOBS_AT_ONCE = 10
_BYTES_PER_JOB = 4 << 30
"""The memory that each running job is assumed to take, on the host and on the GPU."""
_FULL_SIZE_FLOPS, _FULL_SIZE_BYTES = 5e11, 14 << 30
"""The float32 speed and the free memory that a GPU needs for the large sizes to end in time."""


@dataclass(frozen=True)
class Machine:
    """The capabilities that all the launched ranks have in common."""

    device_type: str
    device_name: str
    cards: int
    """The number of GPUs that rank 0 sees."""
    ranks: int
    hosts: int
    uses_triton: bool
    has_nccl: bool
    card_can_be_shared: bool
    """Whether two processes can use one GPU, which they cannot in the driver's exclusive mode."""
    full_size: bool
    """Whether it is a GPU that is fast and large enough for a real model's sizes."""
    jobs_at_once: int
    versions: dict[str, str | None]

    def facts(self) -> dict[str, Any]:
        """Returns the facts that head the report."""
        return {
            "device": self.device_name,
            "gpus_on_host": self.cards,
            "launched_ranks": self.ranks,
            "hosts": self.hosts,
            "kernel_path": "Triton" if self.uses_triton else "PyTorch",
            "sizes": "full" if self.full_size else "small",
            "jobs_at_once": self.jobs_at_once,
            **self.versions,
        }


def probe(device: torch.device) -> Outcome:
    """Finds out one rank's facts. It runs in a worker, because even asking a broken driver can hang."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    jobs = min(cores, host_bytes // _BYTES_PER_JOB) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    versions = {name: _version_of(name) for name in ("funcpar", "triton", "transformers")}
    facts: dict[str, Any] = {
        "device_type": device.type,
        "device_name": f"CPU ({platform.machine()}, {cores} cores)",
        # torchrun numbers its launchers, which also tells containers with one host name apart.
        "host": os.environ.get("GROUP_RANK") or socket.gethostname(),
        "card": None,
        "cards": 0,
        "uses_triton": compiles(device),
        "has_nccl": False,
        "card_can_be_shared": True,
        "full_size": False,
        "jobs_at_once": jobs,
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), **versions},
    }
    if device.type == "cuda":
        _add_card(facts, device)
    return Outcome(Status.MEASURED, facts["device_name"], facts)


def _add_card(facts: dict[str, Any], device: torch.device) -> None:
    """Adds the GPU's facts to a rank's."""
    card = torch.cuda.get_device_properties(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    x = torch.ones(1024, 1024, device=device)
    (seconds,) = seconds_per_call([lambda: x @ x], device, budget=0.1)
    driver, compute_modes = _ask_driver()
    shareable = not any("exclusive" in mode.lower() for mode in compute_modes)
    facts.update(
        device_name=f"{card.name}, {show_bytes(card.total_memory)}, sm_{card.major}{card.minor}",
        card=[os.environ.get("CUDA_VISIBLE_DEVICES"), device.index, str(card.uuid)],
        cards=torch.cuda.device_count(),
        has_nccl=dist.is_nccl_available(),
        card_can_be_shared=shareable,
        full_size=seconds <= 2 * 1024**3 / _FULL_SIZE_FLOPS and free_bytes >= _FULL_SIZE_BYTES,
        jobs_at_once=min(facts["jobs_at_once"], free_bytes // _BYTES_PER_JOB) if shareable else 1,
    )
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if facts["has_nccl"] else None
    facts["versions"].update(cuda=torch.version.cuda, nccl=nccl, driver=driver)


def _ask_driver() -> tuple[str | None, list[str]]:
    """Returns the driver's version and each card's compute mode, which PyTorch does not give."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_mode", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None, []
    rows = [line.partition(",") for line in answer.splitlines()]
    return (rows[0][0] if rows else None), [mode for _, _, mode in rows]


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def of_ranks(ranks: Sequence[dict[str, Any]]) -> Machine:
    """Combines the ranks' facts into one machine, or raises if the ranks cannot work together."""
    first = ranks[0]
    _require_equal("device", [rank["device_type"] for rank in ranks])
    for package in ("torch", "funcpar"):
        _require_equal(f"version of {package}", [rank["versions"][package] for rank in ranks])
    if first["device_type"] == "cuda":
        ranks_by_card = collections.defaultdict(list)
        for number, rank in enumerate(ranks):
            ranks_by_card[rank["host"], *rank["card"]].append(number)
        sharing = max(ranks_by_card.values(), key=len)
        if len(sharing) > 1:
            raise RankError(
                f"One GPU was given to {name_ranks(sharing)}, which NCCL refuses. Launch one rank for each "
                "GPU. With one GPU, run `funcpar check` without torchrun."
            )
    versions = first["versions"]
    if not all(rank["versions"]["transformers"] for rank in ranks):
        versions = versions | {"transformers": None}
    return Machine(
        device_type=first["device_type"],
        device_name=" and ".join(dict.fromkeys(rank["device_name"] for rank in ranks)),
        cards=first["cards"],
        ranks=len(ranks),
        hosts=len({rank["host"] for rank in ranks}),
        uses_triton=all(rank["uses_triton"] for rank in ranks),
        has_nccl=all(rank["has_nccl"] for rank in ranks),
        card_can_be_shared=all(rank["card_can_be_shared"] for rank in ranks),
        full_size=all(rank["full_size"] for rank in ranks),
        jobs_at_once=max(min(_MOST_JOBS_AT_ONCE, *(rank["jobs_at_once"] for rank in ranks)), 1),
        versions=versions,
    )


def _require_equal(what: str, values: Sequence[Any]) -> None:
    if others := [rank for rank, value in enumerate(values) if value != values[0]]:
        raise RankError(
            f"The {what} is {values[0]} on rank 0, but {values[others[0]]} on rank {others[0]}. Set up every "
            "host alike."
        )
