"""Arguments, closed-over tensors and new tensors that start on the CPU, on a mesh of GPUs."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from tests.captures import counting
from tests.ranks import run_on_ranks


class Positioned(nn.Module):
    """Written for a CPU: it names no device, and keeps a plain tensor and running statistics."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.scale = torch.rand(4)

    def forward(self, x):
        return self.norm(self.linear(x + torch.arange(4))) * self.scale * torch.tensor([1.0, 2.0, 3.0, 4.0])


def train(transform, batch_devices):
    """The losses and the last parameters."""
    torch.manual_seed(0)
    model, optimizer = Positioned().double(), funcpar.optim.adamw(0.1, eps=1e-3)

    def train_step(params, state, x, labels):
        grads, loss = torch.func.grad_and_value(
            lambda params: F.cross_entropy(torch.func.functional_call(model, params, x), labels)
        )(params)
        return *optimizer.update(params, grads, state), loss

    model.norm.eval()
    step, params = transform(train_step), {name: p.detach().clone() for name, p in model.named_parameters()}
    state, losses = optimizer.init(params), []
    for device in batch_devices:
        x, labels = torch.randn(6, 4, dtype=torch.float64), torch.randint(4, (6,))
        params, state, loss = step(params, state, x.to(device), labels)
        losses.append(loss.item())
    return losses, {name: p.cpu() for name, p in funcpar.gather(params).items()}


def check_training(mesh, batch_devices):
    specs = None, None, P("data"), None
    with counting() as counts:
        found = train(
            lambda fn: funcpar.shard(fn, mesh, in_specs=specs, donate_argnums=(0, 1)), batch_devices
        )
    assert_close(found, train(lambda fn: fn, ["cpu"] * len(batch_devices)))
    assert counts.captures.call_count == 1


def test_a_loop_that_starts_on_the_cpu_is_captured_once():
    check_training(Mesh(data=2, device="cuda"), ["cpu", "cpu", "cuda"])


def test_a_simulated_mesh_follows_any_argument_to_the_gpu():
    check_training(Mesh(data=2), ["cuda", "cuda"])


def train_on_ranks():
    check_training(Mesh(data=2), ["cpu", "cpu", "cuda"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_loop_that_starts_on_the_cpu_is_captured_once_on_real_ranks():
    run_on_ranks(2, train_on_ranks, backend="cpu:gloo,cuda:nccl")


def accumulate(x):
    total = torch.tensor(0.0)
    total += x.sum()
    return total


def fill_on_the_cpu(x):
    filled = x.cpu().clone()
    filled[1] = x[0]
    filled += x
    return filled


WRITTEN_FOR_A_CPU = {
    "factory": lambda x: x + torch.arange(4),
    "factory that names the CPU": lambda x: x @ torch.eye(4, device="cpu"),
    "window": lambda x: x * torch.hann_window(4),
    "literal": lambda x: x[:, torch.tensor([3, 0])] * torch.tensor([1.0, 2.0]),
    "legacy constructor": lambda x: x * torch.FloatTensor([1, 2, 3, 4]),
    "numpy": lambda x: x * torch.from_numpy(np.arange(4, dtype=np.float32)),
    "stacked scalar": lambda x: torch.stack([x.sum(), torch.tensor(2.0)]),
    "number of a literal": lambda x: x * torch.tensor(4.0).sqrt().item(),
    "branch on a literal": lambda x: x * 2 if torch.tensor(1.0).exp() > 2 else x * 3,
    "accumulator": accumulate,
    "copy to the CPU": lambda x: x.to("cpu").exp() * x,
    "change on the CPU": fill_on_the_cpu,
}


@pytest.mark.parametrize("fn", WRITTEN_FOR_A_CPU.values(), ids=WRITTEN_FOR_A_CPU)
def test_tensors_that_the_function_makes_follow_its_arguments(fn):
    x = torch.randn(3, 4, requires_grad=True)
    sharded, expected = funcpar.shard(fn, Mesh(data=2, device="cuda"), in_specs=P("data")), fn(x)
    for given in (x, x.cuda()):
        found = sharded(given).cpu()
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(fn(x).sum(), x))
    assert sharded.plan(x) is sharded.plan(x.cuda())


def test_a_result_that_the_function_copies_to_the_cpu_stays_there():
    x = torch.randn(4).cuda()
    doubled, copied = funcpar.shard(lambda x: (x * 2, x.cpu()), Mesh(data=2))(x)
    assert (doubled.device, copied.device) == (x.device, torch.device("cpu"))


def test_a_literal_is_copied_to_the_gpu_once():
    sharded = funcpar.shard(lambda x: x * torch.tensor([1.0, 2.0]), Mesh(data=2))
    program = sharded.plan(torch.ones(2, device="cuda")).program
    assert [x.device.type for x in program.constants.values()] == ["cuda"]


def test_a_closed_over_module_stays_on_the_cpu_and_sees_its_updates():
    model, x = Positioned(), torch.randn(6, 4)
    eager = copy.deepcopy(model)
    sharded = funcpar.shard(lambda x: model(x).square().mean(), Mesh(data=2, device="cuda"))
    for given in (x, x.cuda()):
        sharded(given).backward()
        eager(x).square().mean().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(model.linear.weight.grad, eager.linear.weight.grad, rtol=1e-4, atol=1e-4)
