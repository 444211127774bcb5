"""Keeps gloo's network threads from stalling a rank whose cores are all in use.

Such a thread wakes for each message, and takes the core from the thread that is sending. It then spins on a
lock which that thread holds, until its time slice ends some milliseconds later. Under Linux's batch policy a
thread gets the same share of a core, but does not take one on waking.
"""

import contextlib
import os
from pathlib import Path


def stop_preempting() -> None:
    """Gives the batch policy to the threads of the gloo groups that exist. Off Linux it does nothing."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            is_gloo_thread = (thread / "comm").read_text().startswith("gloo_tcp_loop")
            if is_gloo_thread and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
