"""Layers for which PyTorch picks other ops on a GPU than on a CPU: they have rules, and the CPU's numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import funcpar
from funcpar import Mesh, P
from tests.rules.samples.matmuls import cuda_samples


@pytest.fixture(autouse=True)
def _with_cudnn():
    """Users have cuDNN on. The layers are made on the CPU, since the mock card cannot run it."""
    with torch.backends.cudnn.flags(enabled=True):
        yield


class Resample(nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.eye(2, 3) * 0.8 + 0.03)

    def forward(self, images):
        grid = F.affine_grid(self.theta.expand(len(images), 2, 3), images.shape, align_corners=True)
        return F.grid_sample(images, grid, align_corners=True)


LAYERS = {
    "lstm": (lambda: nn.LSTM(5, 6, batch_first=True), (3, 2, 5)),
    "projected lstm": (lambda: nn.LSTM(5, 6, bias=False, proj_size=3), (2, 3, 5)),
    "gru": (lambda: nn.GRU(5, 6, bidirectional=True), (2, 4, 5)),
    "unbatched rnn": (lambda: nn.RNN(5, 6, 2), (2, 5)),
    "lstm cell": (lambda: nn.LSTMCell(5, 6), (3, 5)),
    "gru cell": (lambda: nn.GRUCell(5, 6, bias=False), (3, 5)),
    "rnn cell": (lambda: nn.RNNCell(5, 6), (3, 5)),
    "grid sample": (Resample, (3, 2, 4, 5)),
}


def results_and_gradients(layer):
    def loss(params, x):
        results = tree_leaves(torch.func.functional_call(layer, params, x))
        return sum(y.float().sin().mean() * (i + 1) for i, y in enumerate(results)), results

    return torch.func.grad(loss, (0, 1), has_aux=True)


CASES = [(name, precision) for name in LAYERS for precision in ("float32", "autocast")]
CASES += [(name, "bfloat16") for name in ("lstm", "gru cell", "grid sample")]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_a_layer_is_split_and_has_the_cpus_values(name, precision):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    layer, x = make().to(dtype), torch.randn(shape, dtype=dtype)
    step, given = results_and_gradients(layer), ({n: p.detach() for n, p in layer.named_parameters()}, x)
    expected = step(*tree_map(torch.Tensor.double, given))

    sharded = funcpar.shard(step, Mesh(data=2), in_specs=(P(), P("data")))
    given = tree_map(torch.Tensor.cuda, given)
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        found = sharded(*given)
        assert sharded.plan(*given).fallbacks == ()
    tolerance = 1e-5 if precision == "float32" else 4e-2
    assert_close(tree_map(lambda y: y.cpu().double(), found), expected, rtol=tolerance, atol=tolerance)
    if precision == "autocast" and name != "grid sample":
        assert {y.dtype for y in found[1]} == {torch.bfloat16}


def test_a_sharded_recurrent_module_takes_a_first_state():
    torch.manual_seed(0)
    eager, x, state = nn.LSTM(5, 6, 2, bidirectional=True), torch.randn(2, 3, 5), torch.randn(2, 4, 3, 6)
    sharded = funcpar.shard_module(copy.deepcopy(eager), Mesh(data=2, device="cuda"), (x, tuple(state)))
    results = [tree_leaves(layer(x, tuple(state))) for layer in (sharded, eager)]
    assert_close(*results, check_device=False)
    for each in results:
        sum(y.square().sum() for y in each).backward()
    assert_close(*([p.grad.cpu() for p in layer.parameters()] for layer in (sharded, eager)))


def test_dropout_falls_between_recurrent_layers_and_is_the_same_on_every_mesh():
    layer, x = nn.RNN(64, 64, 2, nonlinearity="relu", bias=False, dropout=0.25), torch.ones(2, 8, 64)
    with torch.no_grad():
        for name, weight in layer.named_parameters():
            weight.copy_(torch.eye(64) * ("ih" in name))

        def run(devices):
            torch.manual_seed(0)
            return funcpar.shard(layer, Mesh(data=devices), in_specs=P(None, "data"))(x.cuda())

        output, last = (y.cpu() for y in run(2))
        assert_close(output.unique(), torch.tensor([0, 4 / 3]))
        assert 0.2 < (output == 0).float().mean() < 0.3
        assert_close(last[0], x[0])
        assert_close(run(1)[0].cpu(), output)
        layer.eval()
        assert_close(run(2)[0].cpu(), x)


def test_products_with_a_wider_result_have_rules():
    for op, args in cuda_samples("cuda"):
        funcpar.check_rule(op, *args)


def test_a_cell_refuses_a_state_for_another_batch():
    sharded = funcpar.shard(nn.GRUCell(5, 6), Mesh(data=2, device="cuda"))
    with pytest.raises(funcpar.Error, match=r"state has the shape \[1, 6\].*\[3, 6\]"):
        sharded(torch.ones(3, 5), torch.ones(1, 6))
