"""Lets the supervising processes that `torchrun` started talk to each other through its key-value store.

They form no process group, since a group that has lost a rank or timed out cannot be used again.
"""

import datetime
import json
import os
import time
from typing import Any

import torch.distributed as dist

from funcpar.cli.check.jobs import name_ranks
from funcpar.errors import RankError

_CONNECT_TIMEOUT = datetime.timedelta(seconds=90)


class LaunchedProcess:
    """This process, as one of those that `torchrun` started. Without a launcher it is the only one."""

    def __init__(self) -> None:
        launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if launched else 1
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched else 0
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else 1
        # The store outlives a restart by torchrun, with the keys of the attempt before.
        self.prefix = f"funcpar-check/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store: dist.Store = dist.HashStore()

    def connect(self) -> None:
        """Connects to the launcher's store, if there are other processes."""
        if self.size == 1:
            return
        try:
            store, _, _ = next(dist.rendezvous("env://", timeout=_CONNECT_TIMEOUT))
        except (RuntimeError, ValueError) as error:
            raise RankError(
                f"Rank {self.rank} cannot join the other ranks: {str(error).splitlines()[0]} Check "
                "MASTER_ADDR and MASTER_PORT, and that every host was launched."
            ) from error
        self._store = dist.PrefixStore(self.prefix, store)

    def share(self, topic: str, value: Any, seconds: float) -> list[Any]:
        """Publishes a JSON value, waits up to `seconds` for the others', and returns all of them by rank.

        Every launched process must call it with the same topic, and each topic can be used only once.
        """
        deadline = time.monotonic() + seconds
        try:
            self._store.append(topic, json.dumps([self.rank, value]) + "\n")  # type: ignore[attr-defined]
            count = self._store.add(f"{topic}/count", 1)
            # A blocking wait would hold the store's one connection, which other threads need.
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                count = self._store.add(f"{topic}/count", 0)
            values = dict(json.loads(line) for line in self._store.get(topic).splitlines())
        except RuntimeError as error:
            raise RankError(f"The launcher's store was lost: {str(error).splitlines()[0]}") from error
        if missing := [rank for rank in range(self.size) if rank not in values]:
            raise RankError(
                f"There was no word from {name_ranks(missing)} for {seconds:.0f} s. See the launcher's "
                "output on that host."
            )
        return [values[rank] for rank in range(self.size)]

    def count_failures(self, topic: str, new: int) -> int:
        """Adds to the number of ranks on which a check was cut short, and returns it, without waiting."""
        try:
            return self._store.add(f"{topic}/failures", new)
        except RuntimeError:  # the next `share` reports the lost store
            return 1
