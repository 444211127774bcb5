"""Split tensors on cards, outside a call."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import funcpar
from funcpar import Mesh, P
from tests.mock_gpu import counters
from tests.ranks import run_on_ranks
from tests.runtime.split_tensors import assert_same, split


def reads_writes_and_draws(mesh):
    plain = torch.arange(15.0, device=mesh.device).view(5, 3)
    w = split(plain, mesh, P("a"))
    outcomes = []
    for x, seed in (w, dist.get_rank()), (plain, 0):
        torch.manual_seed(seed)
        x[4] = 1
        x[:, 0] += nn.init.normal_(torch.empty_like(x))[:, 1]
        outcomes.append([x, x.norm().item(), x.cpu().numpy().tolist(), x.cpu().sum(0), x.half().mean()])
    assert_same(*outcomes, rtol=1e-3, atol=1e-3)


def a_step_never_waits(mesh):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 1)).to(mesh.device)
    x, labels = torch.randn(8, 6, device=mesh.device), torch.arange(8, device=mesh.device) % 6
    model = funcpar.shard_module(copy.deepcopy(plain), mesh, (x,), param_specs=P("a"))
    for options in {"foreach": True}, {"fused": True}:
        for each, logits in (model, split(x, mesh, P("a"))), (plain, x):
            optimizer = torch.optim.AdamW(each.parameters(), **options)
            for step in range(3):
                before = counters.on_mock() and counters.read()
                penalty = sum(p.square().sum() for p in each.parameters())
                (each(x).sum() + F.cross_entropy(logits * penalty, labels)).backward()
                nn.utils.clip_grad_norm_(each.parameters(), 1.0, torch.inf)
                optimizer.step()
                optimizer.zero_grad()
                if before and step == 2:
                    assert (counters.read() - before).syncs == 0
        assert_same(list(model.parameters()), list(plain.parameters()), rtol=1e-3, atol=1e-4)


def everything():
    reads_writes_and_draws(Mesh(a=2))
    a_step_never_waits(Mesh(a=2))


def test_they_behave_as_whole_ones_on_nccl():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a GPU for each rank")
    run_on_ranks(2, everything, backend="nccl")
