"""Unmodified ResNets through `shard`, against the ordinary training loop in float64."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.models.resnet import Bottleneck, ResNet
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, ops
from tests.ranks import run_on_ranks

aten = torch.ops.aten
EXACT = {"rtol": 1e-9, "atol": 1e-9}
LR = 0.01


def pretrained():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).double()


def batch(number, samples=4, size=40):
    generator = torch.Generator().manual_seed(number)
    images = torch.randn(samples, 3, size, size, dtype=torch.float64, generator=generator)
    return images, torch.randint(10, (samples,), generator=generator)


def gradients_of(model):
    """The model's buffers are closed over, and updated in place."""

    def gradients(params, images, labels):
        params = {name: p.detach().requires_grad_() for name, p in params.items()}
        loss = F.cross_entropy(torch.func.functional_call(model, params, images), labels)
        return dict(zip(params, torch.autograd.grad(loss, list(params.values())))), loss.detach()

    return gradients


def check_training(model, mesh, batches, params_spec=None):
    """Compares each step's loss, gradients and running statistics, and returns the plan."""
    eager = copy.deepcopy(model)
    optimizer = torch.optim.SGD(eager.parameters(), LR)
    step = funcpar.shard(gradients_of(model), mesh, in_specs=(params_spec, P("data"), P("data")))
    params = {name: p.detach() for name, p in model.named_parameters()}
    for images, labels in batches:
        grads, loss = funcpar.gather(step(params, images, labels))
        params = {name: p - LR * grads[name] for name, p in params.items()}
        optimizer.zero_grad()
        wanted = F.cross_entropy(eager(images), labels)
        wanted.backward()
        optimizer.step()
        assert_close((loss, grads), (wanted, {name: p.grad for name, p in eager.named_parameters()}), **EXACT)
        assert_close(dict(model.named_buffers()), dict(eager.named_buffers()), **EXACT)
    plan = step.plan(params, images, labels)
    assert plan.fallbacks == ()
    return plan


def copied_activations(plan, samples):
    clones = plan.program.graph.find_nodes(op="call_function", target=aten.clone.default)
    shapes = (node.meta["val"].shape for node in clones)
    return [tuple(shape) for shape in shapes if len(shape) == 4 and shape[0] == samples]


def pretrained_trains(mesh, params_spec):
    plan = check_training(pretrained(), mesh, [batch(0), batch(1)], params_spec)
    assert plan.kernels == {"batch_norm": 20, "cross_entropy": 1}
    # The images going in, and the pooling's broadcast gradient coming back.
    assert copied_activations(plan, 4) == [(4, 40, 40, 3), (4, 2, 2, 512)]


def unequal_shares_give_the_statistics_of_all_samples(mesh):
    layer = torch.nn.BatchNorm2d(3).double().requires_grad_(False)
    eager, step = copy.deepcopy(layer), funcpar.shard(lambda x: layer(x), mesh)
    for first in 3, 4:
        images = batch(first, size=2)[0]
        mine = images.tensor_split([first])[mesh.coordinate["data"]]
        assert_close(funcpar.gather(step(funcpar.from_local(mine, mesh, P("data")))), eager(images), **EXACT)
        assert_close(layer.state_dict(), eager.state_dict(), **EXACT)


def on_two_ranks():
    mesh = Mesh(data=2)
    unequal_shares_give_the_statistics_of_all_samples(mesh)
    pretrained_trains(mesh, P())


def test_unequal_shares_and_pretrained_on_two_real_ranks():
    pretrained()  # Downloads once, before there are ranks to do it twice.
    run_on_ranks(2, on_two_ranks)


def test_pretrained_on_a_simulated_grid_with_its_channels_split():
    specs = {name: P("model") for name, _ in pretrained().named_parameters()}
    pretrained_trains(Mesh(data=2, model=2), specs)


def test_torchvisions_in_channels_last_copies_nothing():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)
    # Its last two stages add time, and no kind of layer.
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 10)
    model.to(torch.float64, memory_format=torch.channels_last)
    images, labels = batch(0, size=16)
    plan = check_training(model, Mesh(data=2), [(images.to(memory_format=torch.channels_last), labels)], P())
    assert plan.kernels == {"batch_norm": 6, "cross_entropy": 1}
    assert copied_activations(plan, 4) == []


def test_a_small_one_on_the_triton_source():
    pytest.importorskip("triton")
    model = ResNet(
        Bottleneck, (1, 1, 1, 1), num_classes=10, channels=(4, 4, 4, 4), zero_init_last=False
    ).double()
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    with ops.backend("interpret"):
        plan = check_training(model, Mesh(data=2), [batch(0, samples=3, size=12)], P())
    assert plan.kernels == {"batch_norm": 5, "cross_entropy": 1}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resnet_18_on_a_gpu():
    batches = [tuple(t.cuda() for t in batch(number)) for number in range(2)]
    model = torchvision.models.resnet18().to("cuda", torch.float64)
    assert check_training(model, Mesh(data=2, simulate=True), batches, P()).kernels == {
        "batch_norm": 20,
        "cross_entropy": 1,
    }
