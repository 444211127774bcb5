"""Hypothesis interleaves what loops do. After each action a sharded and a plain model must agree, or funcpar
must have raised its own error. `benchmarks/state_sequences.py` runs many more sequences."""

import collections

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.api.state.actions import DRIVERS
from tests.api.state.lockstep import STEPS, Lockstep, draw_sequences, replay
from tests.ranks import run_on_ranks


def assert_most_ran_to_their_end(counts):
    """An error ends a sequence, so a funcpar that refused everything would agree everywhere."""
    refused = sum(count for what, count in counts.items() if what.startswith("refused"))
    assert refused <= counts["sequences"] / 4, counts


def test_on_a_simulated_mesh():
    counts = collections.Counter()

    class Machine(RuleBasedStateMachine):
        @initialize(driver=st.sampled_from(DRIVERS))
        def start(self, driver):
            self.lockstep = Lockstep(driver, counts)

        @rule(step=STEPS)
        def act(self, step):
            self.lockstep.do(*step)

    options = settings(
        max_examples=10,
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(Machine), settings=options)
    assert counts["actions"] > 60
    assert_most_ran_to_their_end(counts)


def test_on_real_ranks():
    for counts, failures in run_on_ranks(2, replay, draw_sequences(9, length=10), patience=60):
        assert not failures, failures[0]
        assert_most_ran_to_their_end(counts)
