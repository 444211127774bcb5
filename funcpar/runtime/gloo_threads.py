"""Keeps gloo's network threads from stalling a rank whose cores are all in use.

Such a thread wakes for each message, and takes the core from the thread that is sending. It then spins on a
lock which that thread holds, until its time slice ends some milliseconds later. Under Linux's batch policy a
thread gets the same share of a core, but does not take one on waking.
"""

import contextlib
import os
from pathlib import Path


def stop_preempting() -> None:
    """For the process groups that exist by now. Off Linux there is no such folder."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            is_gloos = (task / "comm").read_text().startswith("gloo_tcp_loop")
            if is_gloos and os.sched_getscheduler(int(task.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
