"""Muon and the schedules on a card: PyTorch's numbers, and no waiting for it."""

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, optim
from tests.mock_gpu.values import without_values
from tests.mock_gpu.world import as_rank_0_of

pytestmark = pytest.mark.filterwarnings("ignore:This mesh is simulated")


def tensors():
    return {"w": torch.randn(24, 8, device="cuda"), "b": torch.randn(8, device="cuda")}


def test_muon_moves_as_pytorchs():
    params, optimizer = tensors(), optim.muon(optim.warmup_linear(0.1, 0, 10**9))
    twins = {name: p.clone() for name, p in params.items()}
    references = torch.optim.Muon([twins["w"]], 0.1), torch.optim.AdamW([twins["b"]], 0.1)
    state = optimizer.init(params)
    update = funcpar.shard(optimizer.update, Mesh(a=2), in_specs=(P("a"), None, None))
    for _ in range(2):
        grads = tensors()
        params, state = update(params, grads, state)
        twins["w"].grad, twins["b"].grad = grads["w"], grads["b"]
        for reference in references:
            reference.step()
    assert_close(params["w"], twins["w"], rtol=0, atol=5e-3)
    assert_close(params["b"], twins["b"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("schedule", [optim.warmup_cosine, optim.warmup_linear])
def test_an_update_never_waits(schedule, sharded, counters):
    optimizer = optim.muon(schedule(0.1, 2, 10))
    with as_rank_0_of(2) if sharded else without_values():
        params, grads, update = tensors(), tensors(), optimizer.update
        state = optimizer.init(params)
        if sharded:
            mesh = Mesh(a=2, device="cuda")
            update = funcpar.shard(update, mesh, in_specs=(P("a"), None, None), donate_argnums=(0, 2))
        for _ in range(3):
            before = counters.read()
            params, state = update(params, grads, state)
        counted = counters.read() - before
    assert counted.launches > 0 and counted.syncs == counted.pageable_copies == 0
