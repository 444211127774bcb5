"""The zoo on CUDA: the graph that a GPU gets has the CPU's numbers, and no op that only the CPU can split."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map

import funcpar
from funcpar import Mesh
from tests.models import zoo
from tests.models.test_zoo import FAST_LINKS, cast, error
from tests.models.training import functional, parameters


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("make", [*zoo.MODELS, zoo.translator])
def test_gradients_are_as_accurate_as_eagers(make, precision):
    model, loss, batch = make(5, **({"length": 13} if make in zoo.SEQUENCE_MODELS else {}))
    exact = torch.func.grad(functional(copy.deepcopy(model).double(), loss))
    exact = exact(cast(parameters(model), torch.float64), cast(batch, torch.float64))

    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, batch = model.to("cuda", dtype), tree_map(torch.Tensor.cuda, cast(batch, dtype))

    def mixed(params, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
            return functional(model, loss)(params, batch)

    gradients, params = torch.func.grad(mixed), parameters(model)
    sharded = funcpar.shard(gradients, Mesh(a=2, hardware=FAST_LINKS))
    ours, eager = (tree_map(torch.Tensor.cpu, fn(params, batch)) for fn in (sharded, gradients))
    assert error(ours, exact) <= 3 * error(eager, exact)
    plan = sharded.plan(params, batch)
    assert plan.fallbacks == () and plan.collectives
