"""Results that feed each other, or that share memory with each other or with an argument."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard, shard_module
from tests.ranks import run_on_ranks


class Model(nn.Linear):
    """`y` is computed from `h`, and `apart` from neither."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        h = super().forward(x).tanh()
        return h, (h * self.bias).square().sum(), self.weight.sin()


def retained(h, loss, weight):
    h.retain_grad()
    loss().backward()
    return h.grad


def hooked(h, loss, weight):
    seen = []
    h.register_hook(lambda gradient: seen.append(gradient * 1) or gradient * 2)
    loss().backward()
    return seen, weight.grad


def by_grad(h, loss, weight):
    return torch.autograd.grad(loss(), h)


def by_grad_beside_a_weight(h, loss, weight):
    return torch.autograd.grad(loss(), [weight, get_gradient_edge(h)])


def by_inputs(h, loss, weight):
    loss().backward(inputs=[h])
    return h.grad


LOOKS = [retained, hooked, by_grad, by_grad_beside_a_weight, by_inputs]


def pair(mesh):
    torch.manual_seed(0)
    plain, x = Model(), torch.randn(6, 4)
    return shard_module(copy.deepcopy(plain), mesh, (x,), param_specs=P("a")), plain, x


def _looks_at_gradients(mesh):
    model, plain, x = pair(mesh)

    def outcome(module, look, uses_y):
        module.zero_grad()
        h, y, apart = module(x)
        return look(h, lambda: h.sum() + apart.sum() + (y if uses_y else 0), module.weight)

    for look in LOOKS:
        with pytest.raises(funcpar.Error, match=r"gradient of result\[0\] is asked for.*result\[1\] was"):
            outcome(model, look, uses_y=True)
        assert_close(funcpar.gather(outcome(model, look, False)), outcome(plain, look, False))

    def weight_only(h, loss, weight):
        return torch.autograd.grad(loss(), weight)

    assert_close(funcpar.gather(outcome(model, weight_only, True)), outcome(plain, weight_only, True))


def test_a_gradient_that_would_lack_a_share_is_refused_and_no_other():
    _looks_at_gradients(Mesh(a=2))


def test_a_hook_counts_until_it_is_removed_even_if_its_tensor_is_gone():
    model, _, x = pair(Mesh(a=2))
    h, y, _ = model(x)
    handle = h.register_hook(print)
    del h
    with pytest.raises(funcpar.Error, match="by a hook"):
        y.backward(retain_graph=True)
    handle.remove()
    y.backward()


def test_a_hook_on_a_result_that_backward_does_not_reach_is_not_run():
    model, _, x = pair(Mesh(a=2))
    _, y, apart = model(x)
    apart.register_hook(lambda gradient: pytest.fail("the hook ran"))
    y.backward()


def test_a_result_that_was_changed_in_place_is_another_one():
    def outcome(fn):
        h, y = fn(x)
        h.mul_(2).retain_grad()
        h.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(h.sum() + y, x), h.grad

    def fn(x):
        return (h := x * 2), h.sum()

    x = torch.randn(4, requires_grad=True)
    assert_close(outcome(shard(fn, Mesh(a=2))), outcome(fn))


def test_results_are_freed_without_the_collector():
    model, _, x = pair(Mesh(a=2))
    model(x)
    gc.disable()
    try:
        references = [weakref.ref(each) for result in model(x) for each in (result, result.grad_fn)]
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_retain_grad_inside_the_function():
    def fn(x):
        (h := x.sin()).retain_grad()
        return h, h.square().sum()

    sharded, x = shard(fn, Mesh(a=2)), torch.randn(4, requires_grad=True)
    h, _ = sharded(x)
    (h * 3).sum().backward()
    assert_close(h.grad, torch.full((4,), 3.0))
    h, y = sharded(x)
    with pytest.raises(funcpar.Error, match="retain_grad"):
        y.backward()


def test_a_stored_tensor_feeds_the_result():
    model, features = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}
    model[0].register_forward_hook(lambda module, args, output: features.update(h=output))
    y = shard_module(model, Mesh(a=2), (torch.randn(2, 4),))(torch.randn(2, 4))
    features["h"].retain_grad()
    with pytest.raises(funcpar.Error, match=r"gradient of .*h.* is asked for"):
        y.sum().backward()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


ALIASING = {
    "the argument": lambda x: (x, x * 2),
    "a view of the argument": lambda x: (x[1:].T, x * 2),
    "the argument, detached": lambda x: (x.detach(), x * 2),
    "twice": lambda x: (h := x * 2, h),
    "a view": lambda x: ((h := x * 2)[:, 1], h),
    "a view of a transposed result": lambda x: (h := (x.T * 2), h[1:]),
    "detached": lambda x: (h := x * 2, h.detach()),
    "two views": lambda x: ((h := x * 2).view(-1), h[0]),
    "a copy": lambda x: (h := x * 2, h.clone()),
    "a copy of the argument": lambda x: (x.clone(), x + 0),
}


class Applying(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.forward = fn


def _writes(mesh):
    def outcome(fn, written, requires_grad):
        leaf = torch.arange(12.0).view(4, 3).requires_grad_(requires_grad)
        x = leaf * 1
        tensors = [*fn(x), x]
        tensors[written].add_(1).mul_(3)
        loss = sum((at + 1) * each.sum() for at, each in enumerate(tensors))
        return tensors, tensors[0] is tensors[1], requires_grad and torch.autograd.grad(loss, leaf)

    for name, fn in ALIASING.items():
        module = shard_module(Applying(fn), mesh, (torch.ones(4, 3),), in_specs=P("a"))
        for case in [(written, flag) for written in range(3) for flag in (False, True)]:
            assert_close(outcome(module, *case), outcome(fn, *case), msg=f"{name}, {case}")


def test_a_write_reaches_what_shares_the_memory():
    _writes(Mesh(a=2))


def test_a_view_with_a_gradient_of_its_own_keeps_it():
    def hooked_view(x):
        (view := x[1:]).register_hook(torch.neg)
        return view[1:]

    x = torch.randn(4, requires_grad=True)
    for fn in Reversed.apply, lambda x: Reversed.apply(x)[1:], hooked_view:
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (shard(fn, Mesh(a=2)), fn)))


def test_gradients_of_views_and_repeats():
    def fn(x):
        h = x.sin()
        return h, h, (view := h[1:]), view.square().sum()

    def outcome(fn):
        h, again, view, _ = fn(x)
        return torch.autograd.grad(again.sum() + 2 * view.sum(), [h, view, x])

    sharded, x = shard(fn, Mesh(a=2)), torch.randn(4, requires_grad=True)
    assert_close(outcome(sharded), outcome(fn))
    for at in 0, 2:
        results = sharded(x)
        with pytest.raises(funcpar.Error, match=r"autograd\.grad"):
            torch.autograd.grad(results[3], results[at])
    assert_close(*(torch.autograd.grad(each(x)[3], x) for each in (sharded, fn)))


def _on_ranks():
    mesh = Mesh(a=2)
    _looks_at_gradients(mesh)
    _writes(mesh)
    x = torch.ones(4, 2, requires_grad=True)
    h, again, y = shard(lambda x: (h := x * 2, h, h * 3), mesh, out_specs=P("a"))(x)
    assert h is again
    h.retain_grad()
    with pytest.raises(funcpar.Error, match="retain_grad"):
        y.sum().backward()


def test_on_real_ranks():
    run_on_ranks(2, _on_ranks)
