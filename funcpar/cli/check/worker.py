"""Runs inside a worker process: joins its process group, and then does the checks that it is sent."""

import datetime
import faulthandler
import multiprocessing
import os
import signal
import socket
import textwrap
import threading
import traceback
import warnings
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.errors import RankError

_GROUP_TIMEOUT = datetime.timedelta(minutes=5)


@dataclass(frozen=True)
class Group:
    """A worker's place in a process group."""

    backend: str
    rank: int
    size: int
    store_file: Path | None
    """The file through which one supervisor's workers meet. With None they use the launcher's store."""
    store_prefix: str


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told when it starts."""

    log: Path
    local_rank: int
    group: Group | None
    one_thread: bool


def serve(connection: Connection, assignment: Assignment) -> None:
    """Answers each `(check, seconds)` from the supervisor with an outcome, until it is killed."""
    _send_output_to(assignment.log)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    device = None
    while True:
        check, seconds = connection.recv()
        print(f"--- {check.name}", flush=True)
        # The alarm ends this process even if the supervisor is gone and the check holds Python's lock.
        signal.alarm(int(seconds) + 10)
        try:
            device = device or _set_up(assignment)
            outcome = _run(check, device)
        except Exception as error:
            traceback.print_exc()
            message = textwrap.shorten(str(error).strip().partition("\n")[0], 300)
            outcome = Outcome(
                Status.CRASHED,
                f"{type(error).__name__}: {message}",
                details=traceback.format_exc(),
                # After an error the ranks of a group may be at different collectives.
                needs_new_workers=assignment.group is not None or device is None or not _works(device),
            )
        signal.alarm(0)
        connection.send(outcome)


def _send_output_to(log: Path) -> None:
    """Redirects the process's output to the log. A crash, or SIGUSR1, writes Python's stack there too."""
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(file, 1)
    os.dup2(file, 2)
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, file)


def _exit_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


def _set_up(assignment: Assignment) -> torch.device:
    """Picks this worker's device, joins its process group if it has one, and returns the device."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    if assignment.one_thread:
        torch.set_num_threads(1)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # A launcher may show each rank only its own card.
        cards = torch.cuda.device_count()
        if 1 < cards <= assignment.local_rank:
            raise RankError(
                f"This rank needs GPU {assignment.local_rank}, but the host has {cards}. Launch one rank "
                "for each GPU."
            )
        device = torch.device("cuda", assignment.local_rank % cards)
        torch.cuda.set_device(device)
        # With TF32, eager's own error in float32 would be too large to judge by.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    if assignment.group:
        _join(assignment.group)
    return device


def _join(group: Group) -> None:
    """Joins this worker to its process group."""
    store: dist.Store
    if group.store_file:
        # These ranks share a host, whose name may not resolve and whose network is not being checked.
        if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(str(group.store_file), group.size)
    else:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, is_master=False, timeout=_GROUP_TIMEOUT)
    store = dist.PrefixStore(group.store_prefix, store)
    dist.init_process_group(
        group.backend, store=store, rank=group.rank, world_size=group.size, timeout=_GROUP_TIMEOUT
    )


def _run(check: Check, device: torch.device) -> Outcome:
    """Runs a check, and adds any warnings that it gave to its outcome's details."""
    assert check.run is not None
    with warnings.catch_warnings(record=True) as caught:
        outcome = check.run(device)
        if device.type == "cuda":  # a kernel's fault shows only at a later call, which must be this check's
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    messages = dict.fromkeys(f"{warning.category.__name__}: {warning.message}" for warning in caught)
    return replace(outcome, details="\n".join([outcome.details, *messages]).strip())


def _works(device: torch.device) -> bool:
    """Says whether the device still computes. After an illegal access, every CUDA call in the process
    fails."""
    try:
        return torch.ones(3, device=device).sum().item() == 3
    except RuntimeError:
        return False
