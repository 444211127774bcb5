"""Checks that go wrong on purpose, and a way to run a part of `funcpar check`. Workers import this file."""

import ctypes
import dataclasses
import json
import os
import signal
from unittest import mock

import torch
import torch.distributed as dist

from funcpar.cli.check import worker
from funcpar.cli.check.command import check
from funcpar.cli.check.jobs import Outcome, Status
from funcpar.cli.check.suite import Suite, suite_for
from funcpar.cli.check.supervisor import Budget
from funcpar.ops import backends
from tests.ranks import _context as forkserver


def run(folder, choose_suite, budget=Budget(), context=forkserver):  # noqa: B008
    """The exit code, and the report's checks by name."""
    code = check(folder, choose_suite, budget, context)
    return code, checks_in(folder)


def checks_in(folder):
    return {entry["name"]: entry for entry in json.loads((folder / "report.json").read_text())["checks"]}


def only(*titles):
    """The machine's own suite, cut down to the checks with these titles, as in "section: name"."""

    def kept(jobs):
        for job in jobs:
            checks = [each for each in job.checks if f"{job.section}: {each.name}" in titles]
            yield dataclasses.replace(job, checks=checks)

    def choose_suite(machine, folder):
        suite = suite_for(machine, folder)
        return Suite(list(kept(suite.correctness)), list(kept(suite.speed)))

    return choose_suite


def these(*jobs):
    return lambda machine, folder: Suite(list(jobs), [])


def with_a_wrong_kernel(run_check, device):
    """Runs the Triton source, but as if each launch had left its last element one off."""
    from funcpar.triton_kernels.interpreter import interpret

    def faulty(launch):
        before = {name: x.clone() for name, x in launch.tensors.items()}
        interpret(launch)
        for name, x in launch.tensors.items():
            if not torch.equal(x.nan_to_num(), before[name].nan_to_num()):
                x[(-1,) * x.ndim] += 1

    with backends.use(faulty):
        return run_check(device)


def gives_its_process(device):
    if dist.is_initialized():
        dist.barrier()
    return Outcome(Status.PASSED, "", {"process": os.getpid()})


def raises(device):
    raise ValueError("no such tile\nand more")


def breaks_the_device(device):
    mock.patch.object(worker.torch, "ones", side_effect=RuntimeError("illegal memory access")).start()
    raise RuntimeError("illegal memory access")


def is_killed(device):
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs_holding_the_lock(device):
    while True:
        ctypes.PyDLL(None).sleep(1000)


def loses_rank_1(device):
    """Rank 0 waits for good, as it would in NCCL."""
    return is_killed(device) if dist.get_rank() == 1 else hangs_holding_the_lock(device)


def is_wrong_on_rank_1(device):
    return Outcome(Status.WRONG, "2 + 2 = 5") if dist.get_rank() == 1 else Outcome(Status.PASSED, "")


def copies_the_report(folder, device):
    return Outcome(Status.PASSED, "", json.loads((folder / "report.json").read_text()))
