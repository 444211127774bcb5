"""Batch norm under `shard`, against the same code in eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from funcpar.capture import capture

aten, fused = torch.ops.aten, torch.ops.funcpar
EXACT = {"rtol": 1e-9, "atol": 1e-10}


class Net(nn.ModuleList):
    """`function(x, *layers)`, with parameters and statistics that are not the initial ones."""

    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function
        self.double()
        for tensor in self.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.function(x, *self)


def bn(n=8, **options):
    return nn.BatchNorm2d(n, **options)


def images(*shape, channels_last=False):
    x = torch.randn(shape or (4, 8, 3, 2), dtype=torch.float64)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def step_of(net):
    def step(x):
        x = x.detach().requires_grad_()
        y = net(x)
        return y.detach(), torch.autograd.grad(y.sin().sum(), [x, *net.parameters()])

    return step


def check(net, x, spec=None, mesh=None, calls=1):
    """Compares results, gradients and buffers, and returns the plan."""
    eager = copy.deepcopy(net)
    sharded = funcpar.shard(step_of(net), mesh or Mesh(data=2), in_specs=(spec or P("data"),))
    for call in range(calls):
        assert_close(sharded(x * (call + 1)), step_of(eager)(x * (call + 1)), **EXACT)
    assert_close(net.state_dict(), eager.state_dict(), **EXACT)
    plan = sharded.plan(x)
    assert plan.fallbacks == ()
    return plan


def forms(program):
    """Whether each forward op has a residual, and a ReLU."""
    nodes = program.graph.find_nodes(op="call_function", target=fused.batch_norm.default)
    return sorted((node.args[1] is not None, node.args[8]) for node in nodes)


PLAIN, RELU, ADD_RELU = (False, False), (False, True), (True, True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(5), (6, 5)),
        (nn.BatchNorm1d(5, affine=False), (4, 5, 3)),
        (nn.BatchNorm2d(5, track_running_stats=False), (3, 5, 2, 2)),
        (nn.BatchNorm2d(5, momentum=None), (4, 5, 1, 1)),
        (nn.BatchNorm2d(5).eval(), (4, 5, 2, 2)),
        (nn.BatchNorm3d(5, momentum=0.3, eps=0.1), (2, 5, 2, 1, 3)),
    ],
    ids=["1d", "no affine", "untracked", "cumulative", "evaluation", "3d"],
)
def test_every_kind_of_module(layer, shape):
    plan = check(Net(lambda x, layer: layer(x), copy.deepcopy(layer)), images(*shape), calls=3)
    assert plan.kernels == {"batch_norm": 1}


def test_the_function_in_the_torch_namespace():
    def function(x, a):
        return torch.batch_norm(x, a.weight, a.bias, a.running_mean, a.running_var, True, 0.2, 1e-3, False)

    assert check(Net(function, bn()), images()).kernels == {"batch_norm": 1}


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_are_weighed_by_their_samples(ranks):
    """Four samples on three ranks leave the last with none."""
    check(Net(lambda x, a: a(x), bn()), images(3 if ranks == 2 else 4, 8, 3, 2), mesh=Mesh(data=ranks))


def pinned(spec):
    def function(x, a):
        x = funcpar.constrain(x, spec)
        return funcpar.constrain((a(x) + x).relu(), spec)

    return function


@pytest.mark.parametrize("spec", [P("a"), P(None, None, "a"), P(None, "a")], ids=str)
def test_only_a_split_of_the_samples_needs_collectives(spec):
    def step(x, weight, bias):
        def loss(x, weight, bias):
            x = funcpar.constrain(x, spec).permute(0, 2, 3, 1)
            y = funcpar.ops.batch_norm(x, weight, bias, None, None, training=True, relu=True, residual=x)[0]
            return y.sin().sum()

        return torch.func.grad(loss, (0, 1, 2))(x, weight, bias)

    vectors = P("a") if spec == P(None, "a") else P()
    sharded = funcpar.shard(step, Mesh(a=2, hardware="h100"), in_specs=(spec, vectors, vectors))
    plan = sharded.plan(torch.empty(64, 16, 256, 256, device="meta"), torch.ones(16), torch.zeros(16))
    # The three moments and the two sums of each channel, in float32.
    assert [each.bytes for each in plan.collectives] == ([] if vectors else [3 * 16 * 4, 2 * 16 * 4])
    check(Net(pinned(spec), bn(16)), images(3, 16, 3, 2), spec, Mesh(a=2))


def torchvision_block(x, a, b):
    out = a(x)
    out += b(x * 2)
    return F.relu(out, inplace=True)


def result_discarded(x, a, b):
    out = a(x)
    out.add_(b(x * 2)).relu_()
    return out


def added_to_the_shortcut(x, a, b):
    shortcut = x * 2
    shortcut += a(x)
    return torch.relu_(shortcut) + b(x)


def used_twice(x, a, b):
    y, total = a(x), b(x) + x
    return y.relu() * y + total.relu() * total


def seen_through_a_view(x, a, b):
    y = a(x)
    first = y[:, :1]
    return y.relu_() * first + b(x)


def input_changed_before_the_relu(x, a, b):
    x = x * 2
    with torch.no_grad():
        y = a(x)
        x += 1
        y = y.relu()
    return b(x) * y * a.weight[:, None, None] * a.bias[:, None, None]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x, a, b: b(F.relu(a(x), inplace=True)).relu(), [RELU, RELU]),
        (lambda x, a, b: (x + a(x)).relu() + b(x), [PLAIN, ADD_RELU]),
        (torchvision_block, [PLAIN, ADD_RELU]),
        (result_discarded, [PLAIN, ADD_RELU]),
        (added_to_the_shortcut, [PLAIN, ADD_RELU]),
        (lambda x, a, b: F.silu(a(x), inplace=True) + (b(x) + x[:1]).relu(), [PLAIN, PLAIN]),
        (lambda x, a, b: a(a(x).relu()) * b(x), [PLAIN, PLAIN, RELU]),
        (used_twice, [PLAIN, PLAIN]),
        (seen_through_a_view, [PLAIN, PLAIN]),
        (input_changed_before_the_relu, [PLAIN, PLAIN]),
    ],
)
def test_what_fuses(function, wanted, channels_last):
    net, x = Net(function, bn(), bn()), images(channels_last=channels_last)
    assert forms(check(net, x, P(), Mesh(data=1)).program) == wanted


def test_statistics_are_updated_when_the_result_is_unused():
    layer = bn().double()
    eager, x = copy.deepcopy(layer), images()
    funcpar.shard(lambda x: (layer(x), x + 1)[1], Mesh(data=2))(x)
    eager(x)
    assert_close(layer.state_dict(), eager.state_dict(), **EXACT)


def test_statistics_that_torch_func_grad_closes_over_are_updated():
    def gradient(x, mean, var):
        return torch.func.grad(lambda x: F.batch_norm(x, mean, var, training=True).relu().sin().sum())(x)

    x, ours, theirs = images(), *(torch.ones(2, 8, dtype=torch.float64) for _ in range(2))
    mean, var = ours[0].clone(), ours[1].clone()
    assert_close(funcpar.shard(gradient, Mesh(data=2))(x, mean, var), gradient(x, *theirs), **EXACT)
    assert_close(torch.stack([mean, var]), theirs, **EXACT)


def test_a_gradient_penalty_differentiates_twice():
    def penalty(x, a):
        y = a(x).relu()
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    net, x = Net(penalty, bn()), images()
    assert_close(funcpar.shard(step_of(net), Mesh(data=1))(x), step_of(net)(x), **EXACT)


def test_autocast_keeps_the_statistics_in_float32():
    net = nn.Sequential(nn.Conv2d(8, 8, 1), bn(), nn.ReLU())
    eager, x = copy.deepcopy(net), images().float()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        found, wanted = funcpar.shard(lambda x: net(x), Mesh(data=2), in_specs=(P("data"),))(x), eager(x)
    assert_close(found, wanted, rtol=2**-6, atol=2**-6)
    assert_close(net.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)


def test_a_wrong_call_gets_pytorchs_error():
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        capture(bn().double(), (images(1, 8, 1, 1),), {})


def viewed(x, first, a, second, b):
    y = b(second(F.max_pool2d(a(first(x)).relu(), 2)))
    y.flatten(1).mul_(2)  # Eager's result is contiguous, so this changes `y`.
    return y.view(len(y), -1)


def test_code_sees_eagers_strides():
    net = Net(viewed, nn.Conv2d(8, 4, 1), bn(4), nn.Conv2d(4, 4, 1), bn(4))
    check(net, images(4, 8, 4, 4))
    y, gradients = funcpar.shard(step_of(Net(lambda x, a: a(x), bn())), Mesh(data=1))(images())
    assert y.is_contiguous()
    assert gradients[0].is_contiguous()


def test_an_op_that_trusts_strides_gets_those_it_was_traced_with():
    net = Net(lambda x, a, b: b(a(x)), bn(), nn.GroupNorm(2, 8))
    program = capture(net, (images(),), {}).program
    (node,) = program.graph.find_nodes(op="call_function", target=aten.native_group_norm.default)
    assert node.args[0].meta["val"].is_contiguous()
