import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import funcpar
from funcpar import Mesh, P, gather, optim, shard
from tests.layouts import axes_of
from tests.ranks import run_on_ranks
from tests.runtime.steps import trained, training

OPTIMIZERS = {"adamw": optim.adamw(1e-2), "sgd": optim.sgd(0.1), "momentum": optim.sgd(0.1, 0.9)}
SPECS = [None, (P(), P(), P("a")), (P(), None, P("a")), (P("a"), None, P("a"))]


def same_numbers(grid, name):
    step, arguments = training(OPTIMIZERS[name])
    expected = trained(step, arguments)
    for specs in SPECS:
        sharded = shard(step, Mesh(**axes_of(grid)), in_specs=specs, donate_argnums=(0, 1))
        assert_close(trained(sharded, arguments), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("grid", "name"), [((1,), "momentum"), ((3,), "sgd"), ((2, 2), "adamw")])
def test_donation_keeps_the_numbers(grid, name):
    same_numbers(grid, name)


def local(x):
    return x.to_local() if hasattr(x, "to_local") else x


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__)
        return op(*args, **(kwargs or {}))


def in_place(ranks):
    for name, kernel in [("adamw", "_fused_adamw_.default"), ("momentum", "_foreach_add_.List")]:
        step, arguments = training(OPTIMIZERS[name])
        sharded = shard(step, Mesh(a=ranks), in_specs=SPECS[1], donate_argnums=(0, 1))
        params, state, tokens = arguments()
        params, state, _ = sharded(params, state, tokens)
        old = [x for x in tree_leaves((params, state)) if x.ndim]
        addresses = [local(x).data_ptr() for x in old]
        with Ops() as ops:
            new = sharded(params, state, tokens)[:2]
        assert [local(x).data_ptr() for x in tree_leaves(new) if x.ndim] == addresses
        assert ops.names.count(kernel) == 1 and repr(state["step"]) == "<donated tensor>"
        for use in (torch.sum, gather, lambda x: x + 1, lambda x: local(x).tolist(), torch.clone):
            with pytest.raises(funcpar.Error, match="was donated"):
                use(old[0]).sum()
        with pytest.raises(funcpar.Error, match=r"""'params\["table"\]' was donated.*donate_argnums"""):
            sharded(params, new[1], tokens)
        sharded(*new, tokens)


def test_updates_are_in_place_and_old_values_refuse_use():
    in_place(1)


def other_owners(ranks):
    """Whatever still leads to a donated tensor's memory keeps its value."""
    double = shard(lambda x, y: (x * 2, y + 1), Mesh(a=ranks), in_specs=P("a"), donate_argnums=0)
    other = torch.zeros(4)
    holders = [
        torch.Tensor.detach,
        lambda x: local(x)[1:],
        lambda x: local(x).numpy(),
        torch.no_grad()(local),
    ]
    for hold in holders[: 3 if ranks == 1 else 4]:
        x, _ = double(torch.ones(4), other)
        held = hold(x)
        assert_close(gather(double(x, other)[0]), torch.full((4,), 4.0))
        assert (local(held) == 2).all() and (gather(x) == 2).all()
    x, _ = double(torch.ones(4), other)
    assert_close(gather(double(x, x)), (torch.full((4,), 4.0), torch.full((4,), 3.0)))
    array, parameter = np.ones(4, np.float32), torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        double(torch.from_numpy(array), other)
        double(parameter, other)
    assert (array == 1).all() and (parameter == 1).all() and (other == 0).all()


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_that_something_else_sees_is_not_reused(ranks):
    if ranks == 1:
        return other_owners(1)
    x = torch.ones(4)
    view = x[1:]
    assert (shard(torch.neg, Mesh(a=2), donate_argnums=0)(x) == -1).all() and (view == 1).all()


def failures(ranks):
    step, arguments = training(batch=(64, 5))
    sharded = shard(step, Mesh(a=ranks), in_specs=SPECS[3], donate_argnums=(0, 1))
    params, state, tokens = arguments()
    params, state, _ = sharded(params, state, tokens)
    sharded.warmup(params, state, tokens)
    out_of_range = tokens.clone()
    out_of_range[-1, -1] = 11
    bad = [out_of_range, tokens.double()]
    if dist.is_initialized():
        bad += [tokens[: 2 + dist.get_rank()], tokens.roll(dist.get_rank())]
    for batch in bad:
        with pytest.raises((funcpar.Error, IndexError, RuntimeError)):
            sharded(params, state, batch)
    assert_close(gather(sharded(params, state, tokens)[:2]), trained(step, arguments, 2)[:2])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_call_that_fails_before_the_update_leaves_its_arguments(ranks):
    failures(ranks)


def on_real_ranks():
    same_numbers((2,), "adamw")
    in_place(2)
    other_owners(2)
    failures(2)
    channels_last()


def test_donation_on_real_ranks():
    run_on_ranks(2, on_real_ranks)


def test_an_input_is_overwritten_only_after_its_last_reader():
    def fn(x, y):
        transposed = x.T
        return x + y, transposed * y, y, x.sum()

    x, y = torch.randn(2, 3, 3).unbind()
    assert_close(shard(fn, Mesh(a=1), donate_argnums=(0, 1))(x.clone(), y.clone()), fn(x, y))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_python_numbers_may_stand_on_either_side_of_a_donated_tensor(shape):
    fns = [
        lambda x: torch.add(1.0, x),
        lambda x: torch.sub(1.0, x),
        lambda x: x.sub(1.0, alpha=2),
        lambda x: 1 / x,
    ]
    for fn in fns:
        assert_close(
            shard(fn, Mesh(a=1), donate_argnums=0)(torch.full(shape, 5.0)), fn(torch.full(shape, 5.0))
        )


def channels_last():
    x = torch.randn(5, 4, 3, 2).contiguous(memory_format=torch.channels_last)
    double = shard(lambda x: x * 2, Mesh(a=2), in_specs=P("a"), donate_argnums=0)
    y = double(x.clone())
    address = y.to_local().data_ptr()
    y = double(y)
    assert y.stride() == x.stride() and y.to_local().data_ptr() == address
    assert_close(
        [gather(y), y.full_tensor(), y.reshape(5, -1).full_tensor()], [4 * x, 4 * x, 4 * x.flatten(1)]
    )


def test_an_argument_that_is_changed_in_place_stays_the_callers():
    x = torch.ones(3)
    assert shard(lambda x: x.add_(1).sum(), Mesh(a=1), donate_argnums=0)(x=x) == 6 and (x == 2).all()


def test_donation_lowers_the_peak_and_a_plan_that_needs_it_says_so():
    step, arguments = training(width=64)
    kept, donated = (shard(step, Mesh(a=2), donate_argnums=d).plan(*arguments()) for d in [(), (0, 1)])
    assert donated.peak_memory < 0.75 * kept.peak_memory
    with pytest.raises(funcpar.Error, match="Pass the donate_argnums"):
        shard(step, Mesh(a=2), plan=donated, memory_limit=donated.peak_memory).plan(*arguments())
    with pytest.raises(funcpar.Error, match=r"No plan fits(.|\n)*donate_argnums"):
        shard(step, Mesh(a=2), memory_limit=1000).plan(*arguments())


@pytest.mark.parametrize("argnums", ["params", (0, -1), True, (1,)])
def test_bad_donate_argnums(argnums):
    with pytest.raises(funcpar.Error, match="donate_argnums"):
        shard(torch.neg, Mesh(a=1), donate_argnums=argnums)(torch.ones(2))
