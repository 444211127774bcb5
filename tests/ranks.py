"""Runs a test's function on real gloo ranks.

Ranks are forked from a server that has already imported torch, so a launch takes well under a second.
"""

import datetime
import importlib.util
import inspect
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.ranks", "tests.preload"])


def _rank(rank, world_size, folder, path, name, args, backend, lost, patience):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    try:
        spec = importlib.util.spec_from_file_location("ranks_under_test", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        timeout = datetime.timedelta(seconds=patience)
        store = f"file://{folder}/store"
        if "nccl" in backend:
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, store, timeout, world_size, rank)
        outcome = True, getattr(module, name)(*args)
        if lost is None:
            dist.barrier()
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"{rank}.tmp").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.tmp").rename(Path(folder, str(rank)))
    os._exit(0 if outcome[0] else 1)


def run_on_ranks(world_size, function, *args, backend="gloo", timeout=400, lost=None, patience=300):
    """Each rank's result of a module-level `function(*args)`. Fails if a rank raises, dies or hangs,
    unless it is the rank that the test has `lost` on purpose. `patience` is the group's timeout."""
    with tempfile.TemporaryDirectory() as folder:
        job = world_size, folder, inspect.getfile(function), function.__name__, args, backend, lost, patience
        ranks = [_context.Process(target=_rank, args=(rank, *job)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        watched = [process for rank, process in enumerate(ranks) if rank != lost]
        while any(p.is_alive() for p in watched) and not any(p.exitcode for p in watched):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        for process in ranks:
            process.kill()
            process.join()
        files = [Path(folder, str(rank)) for rank in range(world_size) if rank != lost]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    failures = [f"rank {rank}: {each[1]}" for rank, each in enumerate(outcomes) if each and not each[0]]
    assert not failures, "\n".join(failures)
    assert all(outcomes), f"ranks hung or died, with exit codes {[p.exitcode for p in ranks]}"
    return [value for _, value in outcomes]
