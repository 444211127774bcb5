"""`no_sync` saves the sums over ranks, and changes no gradient that anybody sees."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, gather, shard_module
from funcpar.runtime import link
from tests.ranks import run_on_ranks


class MeanSquare(nn.Module):
    def forward(self, x):
        return x.square().mean()


def models(mesh, dtype=torch.float64, specs=None, **options):
    """A plain model with a tied weight, its sharded copy, and batches so large that the plan splits them."""
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), MeanSquare()
    layers[4].weight = layers[0].weight
    plain = nn.Sequential(*layers).to(mesh.device, dtype)
    batches = list(torch.randn(4, 8192, 64).to(mesh.device, dtype))
    options |= {"param_specs": specs or P(), "in_specs": P(tuple(mesh.shape))}
    return plain, shard_module(copy.deepcopy(plain), mesh, batches[0], **options), batches


def backward(model, x, syncs=True):
    with contextlib.nullcontext() if syncs or not hasattr(model, "no_sync") else model.no_sync():
        model(x).backward()


def assert_same_gradients(model, plain, **tolerances):
    found = gather([x.grad for x in model.parameters()])
    assert_close(found, [x.grad for x in plain.parameters()], **tolerances)


def sums_in(work, *args, **kwargs):
    """The elements that this rank gives to sums over ranks meanwhile, but for the loss."""
    with mock.patch.object(link, "start_collective", side_effect=link.start_collective) as start:
        work(*args, **kwargs)
    sizes = [call.args[1].numel() for call in start.call_args_list if "reduce" in call.args[0].kind]
    return sum(size for size in sizes if size > 1)


def check_only_the_last_pass_sums(mesh):
    cases = [
        (torch.float64, P(), 1e-12),
        (torch.float32, P(tuple(mesh.shape)), 1e-6),
        (torch.bfloat16, P(), 2e-3),
    ]
    for dtype, specs, tolerance in cases:
        plain, model, batches = models(mesh, dtype, specs)
        for _ in range(2):
            sums = [sums_in(backward, model, x, syncs=x is batches[-1]) for x in batches]
            assert sums[:-1] == [0, 0, 0] and sums[-1] >= 2 * 64 * 64, (sums, str(model.forward.plan()))
            for x in batches:
                backward(plain, x)
            assert_same_gradients(model, plain, atol=tolerance, rtol=10 * tolerance)


def check_a_gradient_is_whole_whenever_it_is_used(mesh):
    plain, model, batches = models(mesh)
    for each in plain, model:
        backward(each, batches[0], syncs=False)
        each.zero_grad()
        backward(each, batches[1], syncs=False)
        each[2].weight.grad = None
        for x in batches[2:]:
            backward(each, x, syncs=False)
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_same_gradients(model, plain)
    assert_close(gather(model.state_dict()), plain.state_dict())


def check_sizes_and_modes_may_change_meanwhile(mesh):
    plain, model, batches = models(mesh)
    for each in plain, model:
        for rows in 8192, 8000, 7800, 7700:
            backward(each, batches[0][:rows], syncs=False)
        with torch.no_grad():
            each(batches[1])
        each[2].bias.requires_grad_(False)
        backward(each, batches[2])
    assert_same_gradients(model, plain)


def check_hooks_and_autograd_grad_get_each_passs_gradient(mesh):
    plain, model, batches = models(mesh)
    seen = []
    for each in plain, model:
        seen.append([])
        each[2].weight.register_hook(lambda gradient: seen[-1].append(gather(gradient).clone()))
        backward(each, batches[0], syncs=False)
        with model.no_sync():
            seen[-1].append(gather(torch.autograd.grad(each(batches[1]), each[0].weight)))
        backward(each, batches[2])
    assert_close(*seen)
    assert_same_gradients(model, plain)


def check_only_what_fits_is_put_off(mesh):
    _, model, _ = models(mesh)
    limit = model.forward.plan().peak_memory + 64 * 64 * 8 * 3 // 2
    plain, model, batches = models(mesh, memory_limit=limit)
    sums = [sums_in(backward, model, x, syncs=x is batches[-1]) for x in batches]
    assert 0 < sums[0] == sums[1] < sums[-1]
    for x in batches:
        backward(plain, x)
    assert_same_gradients(model, plain)


def check_a_plan_with_a_loop_puts_off_its_sums_too(mesh):
    plain, model, batches = models(mesh, memory_limit="4MiB")
    assert model.forward.plan().microbatches > 1
    sums = [sums_in(backward, model, x, syncs=x is batches[-1]) for x in batches]
    assert sums[0] == 0 < sums[-1]
    for x in batches:
        backward(plain, x)
    assert_same_gradients(model, plain)


def check_a_copy_has_its_own_terms(mesh):
    plain, model, batches = models(mesh)
    backward(model, batches[0], syncs=False)
    twin = copy.deepcopy(model)
    assert sums_in(backward, twin, batches[1], syncs=False) == 0
    backward(plain, batches[1])
    assert_same_gradients(twin, plain)


def check_ranks_that_disagree_are_told(mesh):
    _, model, batches = models(mesh)
    backward(model, batches[0], syncs=False)
    with pytest.raises(funcpar.Error, match="no_sync has put off"):
        model[0].weight.grad if dist.get_rank() == 0 else model(batches[1])
    with pytest.raises(funcpar.Error, match="different calls"), pytest.warns(match="were lost"):
        backward(model, batches[1], syncs=dist.get_rank() == 0)


def on_ranks(axes, names):
    for name in names:
        globals()[name](Mesh(**axes))


def test_on_two_ranks():
    run_on_ranks(2, on_ranks, {"a": 2}, [name for name in globals() if name.startswith("check_")])


def test_on_two_axes():
    run_on_ranks(4, on_ranks, {"a": 2, "b": 2}, ["check_a_gradient_is_whole_whenever_it_is_used"])


def test_a_simulated_mesh_takes_the_same_loop():
    check_a_gradient_is_whole_whenever_it_is_used(Mesh(a=2))
