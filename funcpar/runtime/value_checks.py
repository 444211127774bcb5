"""Carries out the checks of values that a program makes, without waiting for a GPU.

On the CPU a failed check stops the program. A GPU copies each outcome to the host and runs on, and the host
looks at the outcomes once they have arrived. So a failure there may be raised by a later call.
"""

import atexit
import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.ops.value_check import ON_CHECK, ValueCheck

_SECONDS_AT_EXIT = 30
_LATE = " A GPU's checks come late, so that was in this call or one shortly before, which has run on past it."


class CheckFailed(Exception):
    """Stops a program at a check that has failed on the CPU. `PendingChecks` holds the error to raise."""


class _Outcome(NamedTuple):
    """One check's operands, on the host or on their way there."""

    check: ValueCheck
    passed: Tensor
    quoted: list[Tensor]


class _Run(NamedTuple):
    """The checks of one run of a program."""

    outcomes: list[_Outcome]
    arrived: torch.cuda.Event | None
    """Follows the copies from the GPU. It is None for a failure on the CPU."""


class PendingChecks:
    """Holds the checks that programs have made, until they are known to have passed or have been raised."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque()
        self._unconfirmed: _Run | None = None
        self._has_exit_hook = False

    @contextlib.contextmanager
    def collecting(self, checks: Sequence[ValueCheck], waits: bool) -> Iterator[None]:
        """Takes the outcomes of the program that runs in the block, and waits for them if told to."""
        outcomes: list[_Outcome] = []
        gpus: set[torch.device] = set()

        def on_check(passed: Tensor, quoted: Sequence[Tensor], index: int) -> None:
            if passed.is_cuda:
                gpus.add(passed.device)
                outcomes.append(_Outcome(checks[index], _to_host(passed), list(map(_to_host, quoted))))
            elif not passed:
                self._add(_Run([_Outcome(checks[index], passed, [x.cpu() for x in quoted])], None))
                self.wait()  # for any earlier checks on a GPU, which come first
                raise CheckFailed

        token = ON_CHECK.set(on_check)
        try:
            yield
        finally:
            ON_CHECK.reset(token)
        if outcomes:
            (gpu,) = gpus
            self._add(_Run(outcomes, torch.cuda.current_stream(gpu).record_event()))
            if waits:
                self.wait()

    def _add(self, run: _Run) -> None:
        self._runs.append(run)
        self._unconfirmed = run
        if not self._has_exit_hook:
            self._has_exit_hook = True
            atexit.register(self._raise_at_exit)

    def wait(self) -> None:
        """Waits for the GPU, so that `first_failure` covers every check so far."""
        for run in list(self._runs):
            if run.arrived and not run.arrived.query():
                run.arrived.synchronize()

    def first_failure(self) -> Exception | None:
        """Returns the error of the earliest failed check whose outcome has arrived. It never waits."""
        while self._runs:
            run = self._runs[0]
            if run.arrived and not run.arrived.query():
                return None
            for check, passed, quoted in run.outcomes:
                if not passed:
                    return check.error(quoted, _LATE if run.arrived else "")
            self._runs.popleft()
        return None

    def take_failure(self) -> Exception | None:
        """Waits for all checks so far, returns the first one's error if any has failed, and forgets them."""
        self.wait()
        error = self.first_failure()
        self._runs.clear()
        return error

    def raise_failure(self) -> None:
        """Raises if a check is known to have failed. Real ranks must leave that to their exchanges."""
        if self.first_failure() and (error := self.take_failure()):
            raise error from None

    def confirm(self, has_run_on_all_ranks: bool) -> None:
        """Drops the latest program's checks if a rank has failed, since they may have read its zeros."""
        if not has_run_on_all_ranks and self._runs and self._runs[-1] is self._unconfirmed:
            self._runs.pop()
        self._unconfirmed = None

    def _raise_at_exit(self) -> None:
        # A GPU may never finish if another rank has died, so this does not simply wait.
        deadline = time.monotonic() + _SECONDS_AT_EXIT
        while self._runs and time.monotonic() < deadline:
            if error := self.first_failure():
                self._runs.clear()
                raise error
            time.sleep(0.01)


def _to_host(tensor: Tensor) -> Tensor:
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return on_host.copy_(tensor, non_blocking=True)


SIMULATED_CHECKS = PendingChecks()
"""The checks of all simulated meshes. Those of real ranks belong to their `Agreement`."""
