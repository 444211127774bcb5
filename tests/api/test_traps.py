"""Faults that other systems have shipped. The right value is always the unsharded code's."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, constrain, gather
from tests.ranks import run_on_ranks

SPLIT = P("a")


def run(fn, *args, specs=SPLIT, ranks=2):
    return gather(funcpar.shard(fn, Mesh(a=ranks), in_specs=specs)(*args))


def a_constant_is_added_once():
    assert run(lambda x: x.sum() + 1, torch.tensor([1.0, 2, 3, 4])) == 11
    assert run(lambda x: 1 - x.sum() * 2 + torch.ones(()), torch.tensor([1.0, 2, 3, 4])) == -18


def a_nonlinear_op_waits_for_the_sum():
    assert run(lambda x: x.sum().long(), torch.tensor([0.6, 0.6])) == 1
    assert run(lambda x: x.sum() / 2, torch.tensor([1, 2])) == 1.5


def partial_sums_make_no_nan():
    x = torch.tensor([3.0, -1.0]).repeat_interleave(50_000)
    for fn in (lambda x, z: x.sum() / z + (x * x).sum(), lambda x, z: x.sum() * (1 / z) + (x * x).sum()):
        assert run(fn, x, torch.zeros(()), specs=(SPLIT, P())) == math.inf
    assert run(torch.sum, (x.sign() * 4).half()) == 0


def a_mean_weighs_unequal_pieces():
    assert run(lambda x: x.mean(), torch.tensor([1.0, 2, 6])) == 3


def collectives_keep_nan():
    for values in ([1, math.nan], [math.nan, 1]):
        for reduce in (torch.max, torch.min, torch.amax, torch.sum):
            assert run(reduce, torch.tensor(values).repeat_interleave(4096)).isnan()
            assert run(reduce, torch.tensor(values)).isnan()


def a_rank_may_hold_nothing(rows=1, ranks=2):
    def fn(x, w):
        return x.sum(0), x.mean(), x.max(), constrain(x @ w, SPLIT), x.t() @ x

    x, w = -torch.rand(rows, 3), torch.randn(3, 2)
    assert_close(run(fn, x, w, specs=(SPLIT, P()), ranks=ranks), fn(x, w))


def a_new_scalar_makes_a_new_plan():
    scale, x = funcpar.shard(lambda x, c: x * c, Mesh(a=2), in_specs=(SPLIT, None)), torch.arange(4)
    for c in (2, 3, 2.0, True, 0.0, -0.0):
        assert_close(y := gather(scale(x, c)), x * c)
        assert torch.equal(y.signbit(), (x * c).signbit())


def a_new_mode_makes_a_new_plan():
    class Model(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, self.training)

    x = torch.ones(64)
    for model in (nn.Sequential(nn.Dropout(0.5)), Model()):
        sharded = funcpar.shard(lambda x, model=model: model.forward(x), Mesh(a=2), in_specs=SPLIT)
        assert set(gather(sharded(x)).tolist()) == {0, 2}
        model.eval()
        assert torch.equal(gather(sharded(x)), x)


def the_loss_is_divided_by_the_global_count():
    fn = torch.func.grad_and_value(lambda x, y: F.cross_entropy(x, y, torch.tensor([1.0, 9.0])))
    for labels in ([0, 1, -100, -100], [0, 0, 1, 1]):
        args = torch.randn(4, 2), torch.tensor(labels)
        assert_close(run(fn, *args), fn(*args))


def padding_idx_is_a_global_row():
    fn = torch.func.grad(lambda w, tokens: F.embedding(tokens, constrain(w, SPLIT), padding_idx=1).sum())
    grad = run(fn, torch.randn(4, 512), torch.tensor([3, 1]), specs=(SPLIT, P()))
    assert grad[:, 0].tolist() == [0, 0, 0, 1]


def tied_weights_stay_one_tensor():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    twin, tokens, optimizer = copy.deepcopy(model), torch.tensor([1, 5, 6, 0]), funcpar.optim.sgd(0.5)

    def step(params, state):
        loss = torch.func.grad(
            lambda p: F.cross_entropy(torch.func.functional_call(model, p, tokens), tokens)
        )
        return optimizer.update(params, loss(params), state)

    params = dict(model.named_parameters())
    state, sharded = optimizer.init(params), funcpar.shard(step, Mesh(a=2), in_specs=(SPLIT, None))
    reference = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(3):
        params, state = sharded(params, state)
        reference.zero_grad()
        F.cross_entropy(twin(tokens), tokens).backward()
        reference.step()
    assert_close(gather(params), dict(twin.named_parameters()))


def one_seed_gives_one_mask():
    masks = []
    for spec in (P("a"), P(None, "a"), P()):
        torch.manual_seed(5 + (dist.get_rank() if dist.is_initialized() else 0))
        masks.append(run(lambda x: F.dropout(x, 0.5), torch.ones(16, 64), specs=spec))
    assert torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])
    assert not torch.equal(masks[0][:8], masks[0][8:]) and not torch.equal(masks[0][:, :32], masks[0][:, 32:])
    return masks[2]


def the_clipping_norm_is_global():
    grads, norm = run(lambda g: funcpar.optim.clip_by_global_norm({"g": g}, 1.0), torch.tensor([3.0, 4.0]))
    assert norm == 5
    assert_close(grads["g"], torch.tensor([0.6, 0.8]))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


def a_custom_backward_is_kept():
    assert run(torch.func.grad(lambda x: Reverse.apply(x).sum()), torch.ones(4)).tolist() == [-1] * 4


TRAPS = [
    a_constant_is_added_once,
    a_nonlinear_op_waits_for_the_sum,
    partial_sums_make_no_nan,
    a_mean_weighs_unequal_pieces,
    collectives_keep_nan,
    a_rank_may_hold_nothing,
    a_new_scalar_makes_a_new_plan,
    a_new_mode_makes_a_new_plan,
    the_loss_is_divided_by_the_global_count,
    padding_idx_is_a_global_row,
    tied_weights_stay_one_tensor,
    one_seed_gives_one_mask,
    the_clipping_norm_is_global,
    a_custom_backward_is_kept,
]


@pytest.mark.parametrize("trap", TRAPS)
def test_on_a_simulated_mesh(trap):
    trap()


def every_trap():
    for trap in TRAPS:
        torch.manual_seed(0)
        trap()
    return one_seed_gives_one_mask()


def test_on_real_ranks():
    assert_close(run_on_ranks(2, every_trap), [one_seed_gives_one_mask()] * 2, rtol=0, atol=0)


def five_rows_on_four_ranks():
    torch.manual_seed(0)
    a_rank_may_hold_nothing(5, 4)


def test_five_rows_on_four_ranks():
    five_rows_on_four_ranks()
    run_on_ranks(4, five_rows_on_four_ranks)


def axes_of_size_one(grids):
    torch.manual_seed(0)
    x = torch.randn(4, 6)
    for grid in grids:
        axes = dict(zip("ab", grid))
        sharded = funcpar.shard(lambda x: x.t() @ x, Mesh(**axes), in_specs=P(*axes), out_specs=P())
        assert_close(gather(sharded(x)), x.t() @ x)
        used = {axis for collective in sharded.plan(x).collectives for axis in collective.axes}
        assert used == {axis for axis, size in axes.items() if size > 1}


def test_axes_of_size_one():
    axes_of_size_one([(1,), (1, 2), (2, 1)])
    run_on_ranks(1, axes_of_size_one, [(1,), (1, 1)])
    run_on_ranks(2, axes_of_size_one, [(1, 2), (2, 1)])


SCRIPT = """
import torch, funcpar
torch.manual_seed(0)
params = {name: torch.randn(256, 256) / 16 for name in sorted({"wte", "head", "mlp", "gate"})}
def loss(params, x):
    for w in params.values():
        x = torch.tanh(x @ w)
    return x.square().mean()
mesh, x = funcpar.Mesh(data=2), torch.randn(512, 256)
step = funcpar.shard(torch.func.grad(loss), mesh)
torch.testing.assert_close(funcpar.gather(step(params, x)), torch.func.grad(loss)(params, x))
assert step.plan(params, x).collectives
print(step.plan(params, x))
"""


def test_ranks_with_different_hash_seeds_share_one_plan(tmp_path):
    launcher = 'export PYTHONHASHSEED=$((RANK + 1)); exec "$0" -c "$1" > "$2/$RANK"'
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command += ["--no-python", "sh", "-c", launcher, sys.executable, SCRIPT, str(tmp_path)]
    subprocess.run(command, check=True, timeout=400, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "Collectives" in (tmp_path / "0").read_text() == (tmp_path / "1").read_text()
