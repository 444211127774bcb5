"""Every op knows the module and the line of the user's code that it comes from."""

import contextlib
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from funcpar.capture import capture
from funcpar.ir.passes import with_recomputation


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)

    def forward(self, x):
        hidden = self.up(x)
        hidden = self.act(hidden)
        return self.down(hidden)


def with_func(model):
    def loss_fn(params, x, labels):
        logits = torch.func.functional_call(model, params, x)
        return F.cross_entropy(logits, labels)

    def step(params, x, labels):
        grads = torch.func.grad(loss_fn)(params, x, labels)
        return {name: p - grads[name] for name, p in params.items()}

    return step


def with_autograd(model):
    def step(params, x, labels):
        logits = torch.func.functional_call(model, params, x)
        grads = torch.autograd.grad(F.cross_entropy(logits, labels), list(params.values()))
        return {name: p - grad for (name, p), grad in zip(params.items(), grads)}

    return step


def training_graph(make=with_func):
    model = nn.Sequential(Block(), Block())
    args = dict(model.named_parameters()), torch.zeros(3, 4), torch.zeros(3, dtype=torch.long)
    return capture(make(model), args, {}).graph


def places(graph, phase, op=""):
    return [
        (node.origin.module, linecache.getline(node.origin.file, node.origin.line).strip())
        for node in graph.nodes
        if node.phase == phase and op in str(node.call.op)
    ]


UP, DOWN = "hidden = self.up(x)", "return self.down(hidden)"
MATMULS = [(f"Sequential.{i}.{name}", line) for i in (0, 1) for name, line in (("up", UP), ("down", DOWN))]


@pytest.mark.parametrize("make", [with_func, with_autograd])
def test_ops_keep_their_origin_through_fusion_rewrites_and_backward(make):
    graph = training_graph(make)
    assert places(graph, "forward", "mm.") == MATMULS
    # Each matmul has two gradients, but nobody wants that of the batch.
    assert places(graph, "backward", "mm.") == [place for place in MATMULS[::-1] for _ in range(2)][:-1]
    activations = [(f"Sequential.{i}.act", "hidden = self.act(hidden)") for i in (0, 1)]
    assert places(graph, "forward", "bias_gelu") == activations
    assert places(graph, "backward", "bias_gelu") == activations[::-1]
    for phase in ("forward", "backward"):
        outside = [line for module, line in places(graph, phase) if not module]
        assert sum("F.cross_entropy" in line for line in outside) > 3
    assert all(line.startswith("return {name") for _, line in places(graph, "update", "sub"))
    assert {node.origin.type for node in graph.nodes} == {"Linear", "GELU", ""}


def test_backward_of_a_write_to_a_view():
    def loss_fn(x):
        y = x.clone()
        y[0].sin_()
        return y.exp().sum()

    graph = capture(torch.func.grad(loss_fn), (torch.zeros(2, 2),), {}).graph
    assert places(graph, "backward", "cos") == [("", "y[0].sin_()")]


def test_recomputed_ops_keep_their_origin():
    graph = training_graph()
    forward = [i for i, node in enumerate(graph.nodes) if node.origin.module and node.phase == "forward"]
    assert places(with_recomputation(graph, forward), "recompute", "mm.") == MATMULS


def test_a_fused_batch_norm_stays_in_its_own_module():
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    graph = capture(model, (torch.zeros(2, 2, 3, 3),), {}).graph
    assert [module for module, _ in places(graph, "forward", "funcpar.batch_norm.")] == ["1"]
    assert [module for module, _ in places(graph, "forward", "convolution")] == ["0", "3"]


def test_a_module_that_raised_is_left():
    class Refusing(nn.Module):
        def forward(self, x):
            raise NotImplementedError

    class Trying(nn.Module):
        def forward(self, x):
            with contextlib.suppress(NotImplementedError):
                return Refusing()(x)
            return x + 1

    graph = capture(lambda x: Trying()(x).sin(), (torch.zeros(2),), {}).graph
    assert graph.nodes[-1].origin.module == ""


def test_a_module_used_as_a_function_belongs_to_each_caller():
    shared = nn.Tanh()

    class Caller(nn.Module):
        def forward(self, x):
            return shared(x)

    graph = capture(nn.Sequential(Caller(), Caller()), (torch.zeros(2),), {}).graph
    assert [module for module, _ in places(graph, "forward")] == ["0.Tanh", "1.Tanh"]


def test_origins_are_no_part_of_the_fingerprint():
    one = capture(lambda x: x.relu(), (torch.zeros(2),), {}).graph
    other = capture(nn.Sequential(nn.ReLU()), (torch.zeros(2),), {}).graph
    assert one.nodes[0].origin != other.nodes[0].origin and one.fingerprint == other.fingerprint
