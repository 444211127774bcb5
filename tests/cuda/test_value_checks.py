"""Checks of values on a GPU, which runs on while their outcomes travel to the host."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard, shard_module
from funcpar.runtime.value_checks import SIMULATED_CHECKS
from tests.mock_gpu import counters as mock_counters
from tests.models.checking import IMAGE_TOKEN, image_batch, llava
from tests.ranks import run_on_ranks

OUT_OF_SUPPORT = "to be within the support"


def log_likelihood(logits, classes):
    torch._assert_async(logits.isfinite().all(), "not finite")
    return D.Categorical(logits=logits).log_prob(classes).sum()


def batches():
    logits, classes = torch.linspace(-1, 1, 12).view(4, 3).cuda(), torch.tensor([0, 2, 1, 2]).cuda()
    return (logits, classes), (logits, classes + torch.tensor([0, 0, 0, 9]).cuda())


@contextlib.contextmanager
def lagging_card():
    """No event is reached until the host waits for it."""
    with (
        mock.patch.object(torch.cuda.Event, "query", lambda event: hasattr(event, "was_awaited")),
        mock.patch.object(torch.cuda.Event, "synchronize", lambda event: setattr(event, "was_awaited", 1)),
    ):
        yield


def fails_late_but_always(mesh, folder):
    step = torch.func.grad(log_likelihood)
    sharded, (good, bad) = shard(step, mesh, in_specs=(P("data"), P("data"))), batches()
    with lagging_card(), pytest.raises(ValueError, match=OUT_OF_SUPPORT):  # a first call waits
        sharded(*bad)
    with pytest.raises(RuntimeError, match="not finite"):
        sharded(good[0] / 0, good[1])
        torch.cuda.synchronize()
        sharded(*good)
    assert_close(funcpar.gather(sharded(*good)), step(*good))
    if not mock_counters.on_mock():
        return

    with lagging_card():
        sharded(*bad)  # the mock card would raise for an index out of range
        sharded(*good)
    with pytest.raises(ValueError, match=OUT_OF_SUPPORT):
        sharded(*good)
    with lagging_card():
        result = sharded(*bad)
        with pytest.raises(ValueError, match=OUT_OF_SUPPORT):
            funcpar.save({"result": result}, folder)

    before = mock_counters.read()
    sharded(*good)
    counted = mock_counters.read() - before
    assert (counted.syncs, counted.pageable_copies) == (0, 0)


def test_a_failure_on_a_simulated_mesh(tmp_path):
    fails_late_but_always(Mesh(data=2, device="cuda", simulate=True), tmp_path / "saved")


def _on_ranks(folder):
    fails_late_but_always(Mesh(data=2, device="cuda"), folder)

    # Only one rank's host has heard of the failure.
    sharded, (good, bad) = shard(log_likelihood, Mesh(data=2, device="cuda")), batches()
    sharded(*good)
    lag = lagging_card() if torch.distributed.get_rank() else contextlib.nullcontext()
    with lag, pytest.raises(ValueError, match=OUT_OF_SUPPORT):
        sharded(*bad)


@pytest.mark.usefixtures("counters")
def test_a_failure_on_real_ranks(tmp_path):
    run_on_ranks(2, _on_ranks, tmp_path / "saved", backend="nccl")


@pytest.mark.usefixtures("counters")
def test_a_failure_in_the_last_call_is_shown_at_exit(monkeypatch):
    sharded, (good, bad) = shard(log_likelihood, Mesh(data=1, device="cuda")), batches()
    sharded(*good)
    monkeypatch.setattr(SIMULATED_CHECKS, "_has_exit_hook", False)
    with lagging_card(), mock.patch("atexit.register") as register:
        sharded(*bad)
    (at_exit,) = register.call_args.args
    with pytest.raises(ValueError, match=OUT_OF_SUPPORT):
        at_exit()


def test_llava_runs_past_too_many_image_tokens_and_never_waits(counters):
    model, on_cpu = llava(), image_batch(torch.float32)
    batch = {name: x.cuda() for name, x in on_cpu.items()}
    sharded = shard_module(copy.deepcopy(model).cuda(), Mesh(data=2, device="cuda"), (), batch)
    sharded(**batch).loss.backward()
    model(**on_cpu).loss.backward()
    gradients = [[x.grad for x in each.parameters()] for each in (sharded, model)]
    assert_close(*gradients, rtol=1e-3, atol=1e-5, check_device=False)
    before = counters.read()
    sharded(**batch).loss.backward()
    assert (counters.read() - before).syncs == 0
    with pytest.raises(ValueError, match="tokens: 27, features: "):
        sharded(**batch | {"input_ids": torch.full_like(batch["input_ids"], IMAGE_TOKEN)})


def test_ctc_loss():
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(-1), targets, (6, 5), (3, 2))

    x, targets = torch.randn(6, 2, 5, requires_grad=True), torch.randint(1, 5, (5,))
    actual, expected = shard(loss, Mesh(data=2, device="cuda"))(x, targets).cpu(), loss(x, targets)
    assert_close((actual, torch.autograd.grad(actual, x)), (expected, torch.autograd.grad(expected, x)))
