"""Times calls that may only queue their work on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_ROUNDS, _MOST_REPEATS = 5, 200


def seconds_per_call(
    calls: Sequence[Callable[[], object]], device: torch.device, budget: float
) -> list[float]:
    """Returns each call's median time, from about `budget` seconds of running it.

    The calls take turns, so that a change of clock speed affects them alike.
    """
    repeats = []
    for call in calls:
        time_calls(call, 2, device)  # compiles, tunes, and prepares the launches
        seconds = time_calls(call, 1, device)
        per_round = budget / _ROUNDS
        affordable = int(per_round / max(seconds, per_round / _MOST_REPEATS))
        repeats.append(max(affordable, 1))
    rounds = [
        [time_calls(call, count, device) for call, count in zip(calls, repeats)] for _ in range(_ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds)]


def time_calls(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Returns the mean seconds of `count` calls in a row, until the device has finished them."""
    wait_for(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait_for(device)
    return (time.perf_counter() - start) / count


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
