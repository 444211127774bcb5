"""Does the actions of `actions.py` to a sharded loop and to a plain one, and compares them after each."""

import collections
import random
import re
import traceback
import warnings

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import keystr, tree_flatten_with_path

import funcpar
from tests.api.state.actions import ACTIONS, DRIVERS, WEIGHTED, Loop

STEPS = st.tuples(st.sampled_from(WEIGHTED), st.integers(0, 9999))
"""An action's name, and the seed of its choices and tensors."""


class Lockstep:
    def __init__(self, driver, counts):
        """`counts` is a `Counter` of what happens."""
        self.counts, self.has_ended = counts, False
        counts["sequences"] += 1
        torch.manual_seed(0)
        self.plain = Loop(driver, None)
        torch.manual_seed(0)
        self.sharded = Loop(driver, funcpar.Mesh(devices=2))

    def do(self, name, number):
        """An error ends the sequence, since it leaves each loop somewhere in the middle of the action."""
        if self.has_ended:
            return
        self.counts["actions"] += 1
        expected, found = _outcome(self.plain, name, number), _outcome(self.sharded, name, number)
        self.has_ended = isinstance(expected, Exception) or isinstance(found, Exception)
        if isinstance(expected, Exception):
            assert isinstance(found, Exception), f"only plain PyTorch raised: {expected}"
            self.counts[f"both raised: {_cause(expected)}"] += 1
        elif isinstance(found, funcpar.Error):
            self.counts[f"refused: {_cause(found)}"] += 1
        elif isinstance(found, Exception):
            raise found
        else:
            _compare(found, expected)


def _outcome(loop, name, number):
    choices = random.Random(f"{name} {number}")
    torch.manual_seed(number)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = ACTIONS[name](loop, lambda *options: choices.choice(options))
    except Exception as error:
        return error
    return {"result": result} | loop.state()


def _cause(error):
    return re.sub(r"\d+", "N", " ".join(str(error).split()))[:160]


def _compare(found, expected):
    flags = [getattr(x, "requires_grad", None) for x in _leaves(found).values()]
    found, expected = _leaves(funcpar.gather(found)), _leaves(expected)
    assert list(found) == list(expected), f"only one loop has {sorted(found.keys() ^ expected.keys())}"
    for (name, ours), eager, flag in zip(found.items(), expected.values(), flags):
        are_tensors = torch.is_tensor(ours) and torch.is_tensor(eager)
        assert are_tensors or type(ours) is type(eager), f"{name} is {ours!r}, and should be {eager!r}"
        assert flag == getattr(eager, "requires_grad", None), f"{name}.requires_grad is {flag}"
        if eager is not None:
            ours, eager = _as_tensor(ours), _as_tensor(eager)
            is_alike = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            assert is_alike and ours.allclose(eager, 1e-6, 1e-8), f"{name} is {ours}, and should be {eager}"


def _as_tensor(value):
    return value.detach() if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64)


def _leaves(tree):
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def draw_sequences(count, length, first_seed=0):
    """Sequences as data, which every rank can replay: pairs of a driver and its steps."""
    sequences = {}

    # Hypothesis starts simple and mutates what it has tried, so each sequence is the last of its own search.
    @settings(max_examples=2, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.lists(STEPS, min_size=length, max_size=length))
    def draw(steps):
        sequences[number] = DRIVERS[number % len(DRIVERS)], [*steps, ("train", 0)]

    for number in range(first_seed, first_seed + count):
        seed(number)(draw)()
    return list(sequences.values())


def replay(sequences):
    """The counts of what happened, and for each sequence that failed, its steps so far and the error."""
    counts, failures = collections.Counter(), []
    for driver, steps in sequences:
        lockstep = Lockstep(driver, counts)
        for done, step in enumerate(steps, 1):
            try:
                lockstep.do(*step)
            except Exception:
                failures.append(((driver, steps[:done]), traceback.format_exc(-6)))
                break
    return counts, failures


def shrink(sequence):
    """A failing sequence without the steps that its failure does not need, and that failure."""
    driver, steps = sequence
    for at in reversed(range(len(steps) - 1)):
        if replay([(driver, shorter := steps[:at] + steps[at + 1 :])])[1]:
            steps = shorter
    return replay([(driver, steps)])[1][0]
