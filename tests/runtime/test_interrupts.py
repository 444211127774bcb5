"""Ctrl-C at any point of a training loop, and then `save` in the handler."""

import copy
import itertools
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, gather, shard, shard_module
from funcpar.runtime.connections import Connections
from tests.checkpoint.samples import error_of
from tests.ranks import run_on_ranks
from tests.runtime.test_agreement import actions, probe, wait_for


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupt():
    raise KeyboardInterrupt


def at_message(count, action):
    """Does this just before the rank's next message of that number."""
    send, sent = dist.ProcessGroup.send, itertools.count()

    def patched(*args):
        if next(sent) == count:
            action()
        return send(*args)

    return mock.patch.object(dist.ProcessGroup, "send", patched)


def saved_after(loop, tree, path):
    """Whether the handler's save worked. Every rank must get there, or raise funcpar's error."""
    try:
        loop()
    except KeyboardInterrupt:
        try:
            funcpar.save(tree(), path)
        except funcpar.Error:
            return False
        return True
    except funcpar.Error:
        return False
    raise AssertionError("the Ctrl-C was lost")


def on_all(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    assert len(set(values)) == 1
    return value


def interrupted(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank, mesh, path = dist.get_rank(), Mesh(a=3), folder / "saved"

    one = torch.ones(())

    def train(w, x):
        return w + probe((x * probe(one, "first")).sum(0), "forward").mean()

    step, x = shard(train, mesh, in_specs=(P("a"), P("a")), out_specs=P("a")), torch.full((4, 2), 0.25)
    state = {"w": step(torch.zeros(6), x), "steps": 1}

    def loop(between=lambda: None):
        for _ in range(3):
            state.update(w=step(state["w"], x), steps=state["steps"] + 1)
            between()

    def check(is_saved):
        if on_all(is_saved):
            saved = funcpar.load(path)
            assert saved["w"].tolist() == [saved["steps"]] * 6
        state.update(w=step(torch.zeros(6), x), steps=1)
        return is_saved

    # Within a call, one rank's Ctrl-C brings all to the handler.
    for culprit, label, action in itertools.product((0, 1), ("first", "forward"), (ctrl_c, interrupt)):
        if rank == culprit:
            actions[label] = action
        assert check(saved_after(loop, lambda: state, path))

    # The same Ctrl-C reaches the others only once they are saving.
    if rank == 0:
        actions["forward"] = ctrl_c
    with at_message(5, ctrl_c if rank else lambda: None):
        assert check(saved_after(loop, lambda: state, path))

    # At each message of a step and a half. The last of a call comes too late to stop the others.
    outcomes = set()
    for count in range(10):
        with at_message(count, ctrl_c if rank == 1 else lambda: None):
            outcomes.add(check(saved_after(loop, lambda: state, path)))
    assert outcomes == {True, False}

    # Rank 0 is between two calls, and the others are in the next one, or already waiting for it.
    for count in (None, 0):
        with at_message(count, ctrl_c if rank else lambda: None):
            if rank and count is None:
                actions["first"] = ctrl_c
            assert check(saved_after(loop if rank else ctrl_c, lambda: state, path))

    # Rank 0 has not taken the step's result, and the others have.
    def drop_result():
        step(state["w"], x)
        ctrl_c()

    assert not check(saved_after((lambda: loop(ctrl_c)) if rank else drop_result, lambda: state, path))

    # A program's own handler runs between calls, where it may save.
    signal.signal(signal.SIGTERM, lambda *_: funcpar.save(state, path))
    actions["forward"] = lambda: signal.raise_signal(signal.SIGTERM)
    loop()
    assert check(True) and funcpar.load(path)["steps"] == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    torch.manual_seed(0)
    plain = nn.Linear(2, 6)
    model = shard_module(copy.deepcopy(plain), mesh, x, param_specs=P("a"))
    with at_message(0, ctrl_c if rank == 2 else lambda: None):
        assert on_all(saved_after(lambda: model(x).sum().backward(), lambda: model, path))
    for foreach in (False, True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=foreach)
        model(x).sum().backward()
        # Only rank 0 gets through the update before the Ctrl-C, or through the ops that count no change.
        with mock.patch.object(torch, "_foreach_add_", lambda *_, **__: ctrl_c()):

            def step_and_ctrl_c(optimizer=optimizer, foreach=foreach):
                if foreach or rank == 0:
                    optimizer.step()
                ctrl_c()

            assert not on_all(saved_after(step_and_ctrl_c, lambda: model, path))
    assert_close(funcpar.load(path), plain.state_dict())
    assert gather(step(torch.zeros(6), x)).tolist() == [1] * 6


def test_a_save_after_ctrl_c_works_or_is_an_error_on_all(tmp_path):
    run_on_ranks(3, interrupted, tmp_path, patience=60)


def torn_exchange(folder):
    """An exception that no signal handler raised cannot be held back."""
    rank = dist.get_rank()
    connections = Connections(dist.group.WORLD)
    action, kind = (interrupt, KeyboardInterrupt) if rank == 1 else (lambda: None, funcpar.Error)
    with at_message(1, action), pytest.raises(kind):
        for _ in range(2):
            connections.union({rank})
    assert "lost contact" in error_of(connections.union, {rank})
    Path(folder, str(rank)).touch()
    wait_for(*(Path(folder, str(other)) for other in range(3)))


def test_an_exchange_that_is_cut_short_ends_the_connections(tmp_path):
    run_on_ranks(3, torn_exchange, tmp_path, lost=1, patience=60)
