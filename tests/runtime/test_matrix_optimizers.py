"""Adafactor and Muon, which mix a matrix's elements, on split parameters against plain PyTorch."""

import copy
import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import funcpar
from funcpar import Mesh, P
from funcpar.runtime import link
from tests.ranks import run_on_ranks
from tests.runtime.split_tensors import assert_same, failures_of, split, split_at_random

MESH = Mesh(a=2, b=2)


def transformers_adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, 0.1, relative_step=False, weight_decay=0.1)


ADAFACTOR = functools.partial(torch.optim.Adafactor, lr=0.1, weight_decay=0.1)
ADAFACTORS = [ADAFACTOR, functools.partial(ADAFACTOR, foreach=True)]


def adafactor_takes_one_devices_steps_in_any_layout(makers=ADAFACTORS, mesh=MESH):
    shapes = [(), (3,), (1, 5), (5, 1), (6, 4), (5, 7), (3, 4, 6), (2, 3, 1, 4)]
    cases = itertools.product(makers, [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
    for seed, (make, (dtype, tolerance)) in enumerate(cases):
        torch.manual_seed(seed)

        def with_split_twins(dtype=dtype, seed=seed):
            plain, rng = [torch.randn(shape).to(dtype) for shape in shapes], random.Random(seed)
            return plain, [split_at_random(x, mesh, rng) for x in plain]

        plain, ours = with_split_twins()
        optimizers = make(plain), make(ours)
        for _ in range(2):
            for parameters, grads, optimizer in zip((plain, ours), with_split_twins(), optimizers):
                for parameter, grad in zip(parameters, grads):
                    parameter.grad = grad
                optimizer.step()
        assert_same(ours, plain, rtol=tolerance, atol=tolerance)


def adafactor_gathers_no_matrix_also_after_loading_plain_state():
    for foreach, spec in (False, P("a", "b")), (True, P(None, ("a", "b"))):
        w = funcpar.shard_module(
            nn.Linear(32, 32), MESH, (torch.ones(32),), param_specs={"weight": spec}
        ).weight
        w.grad = torch.ones_like(w)
        optimizer = ADAFACTOR([w], foreach=foreach)
        for _ in range(2):
            with mock.patch.object(link, "start_collective", wraps=link.start_collective) as start:
                optimizer.step()
            assert 0 < max(call.args[1].numel() for call in start.call_args_list) <= 32
            optimizer.load_state_dict(funcpar.gather(optimizer.state_dict()))


def norms_along_split_dimensions_and_new_factors():
    torch.manual_seed(0)
    for dtype, scale in (torch.float32, 1), (torch.float16, 300):  # whose square float16 cannot hold
        plain = (torch.randn(5, 3, 1) * scale).to(dtype)
        x = split(plain, MESH, P("a", None, "b"))
        for options in {"dim": 0}, {"dim": (-3, 1), "keepdim": True}, {"dim": 2, "dtype": torch.float64}:
            assert_same(*(torch.linalg.vector_norm(each, **options) for each in (x, plain)))
    x = split(torch.ones(5, 3), MESH, P("a", "b"))
    assert x.new_ones(5, 1).placements == (Shard(0), Replicate())
    assert x.new_ones(5, 2).placements == x.new_ones(5).placements == (Replicate(), Replicate())
    assert_same(x.new_full((1, 3), 2), torch.full((1, 3), 2.0))


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(width, 2 * width, bias=False), nn.Tanh(), nn.Linear(2 * width, width, bias=False)
    )


def batch(rows, width):
    return torch.randn(2, rows, width, generator=torch.Generator().manual_seed(1)).unbind()


def train(model, optimizer, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()


def adafactor_trains_a_module_and_resumes(folder, makers=ADAFACTORS, mesh=MESH):
    (x, y), specs = batch(4, 3), {"0.weight": P(None, "a"), "2.weight": P(mesh.axis_names)}
    plain = network(3)
    model = funcpar.shard_module(copy.deepcopy(plain), mesh, (x,), param_specs=specs)
    for make in makers:
        train(plain, make(plain.parameters()), x, y, steps=2)
        first, second = make(model.parameters()), make(model.parameters())
        train(model, first, x, y, steps=1)
        funcpar.save(first, folder)
        second.load_state_dict(funcpar.load(folder, like=second))
        train(model, second, x, y, steps=1)
        assert_same(dict(model.state_dict()), dict(plain.state_dict()))


def muon_drifts(rows, width, steps):
    """Returns distances between the weights of several runs, as shares of how far the weights move.

    The "wide" runs do Muon's iteration in float32. The "reordered" run is one device's with the batch and the
    hidden units in reverse, which changes only the order of sums.
    """
    (x, y), start = batch(rows, width), network(width).state_dict()

    def flipped(state):
        return {"0.weight": state["0.weight"].flip(0), "2.weight": state["2.weight"].flip(1)}

    def run(model, start, x, y):
        model.load_state_dict(start)
        train(model, torch.optim.Muon(model.parameters(), 0.02, weight_decay=0), x, y, steps)
        return copy.deepcopy(funcpar.gather(dict(model.state_dict())))

    def distance(first, second):
        return torch.cat([(first[name] - second[name]).flatten() for name in start]).norm().item()

    model = funcpar.shard_module(network(width), MESH, (x,), param_specs=P(("a", "b")))
    one, sharded = run(network(width), start, x, y), run(model, start, x, y)
    reordered = flipped(run(network(width), flipped(start), x.flip(0), y.flip(0)))
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.clone()):
        wide_one, wide_sharded = run(network(width), start, x, y), run(model, start, x, y)
    pairs = {
        "sharded, one": (sharded, one),
        "reordered, one": (reordered, one),
        "one, wide": (one, wide_one),
        "sharded, wide": (sharded, wide_one),
        "wide sharded, wide": (wide_sharded, wide_one),
    }
    return {name: distance(*pair) / distance(one, start) for name, pair in pairs.items()}


def muons_drift_is_bfloat16s_rounding():
    drifts = muon_drifts(rows=16, width=32, steps=2)
    assert drifts["wide sharded, wide"] < 1e-4
    assert drifts["sharded, one"] < drifts["one, wide"]
    assert drifts["sharded, wide"] < 1.2 * drifts["one, wide"]


CASES = [
    adafactor_takes_one_devices_steps_in_any_layout,
    adafactor_gathers_no_matrix_also_after_loading_plain_state,
    norms_along_split_dimensions_and_new_factors,
    adafactor_trains_a_module_and_resumes,
    muons_drift_is_bfloat16s_rounding,
]


def every_case(folder):
    cases = {case.__name__: case for case in CASES}
    resumes = adafactor_trains_a_module_and_resumes
    cases[resumes.__name__] = functools.partial(resumes, folder)
    return failures_of(cases.items())


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """One launch of ranks serves all the cases."""
    return run_on_ranks(4, every_case, tmp_path_factory.mktemp("optimizers") / "state")


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_four_ranks(name, failures):
    for each_ranks in failures:
        assert name not in each_ranks, each_ranks[name]


def with_transformers_adafactor(folder):
    adafactor_takes_one_devices_steps_in_any_layout([transformers_adafactor], Mesh(a=2))
    adafactor_trains_a_module_and_resumes(folder, [transformers_adafactor], Mesh(a=2))


def test_transformers_adafactor(tmp_path):
    run_on_ranks(2, with_transformers_adafactor, tmp_path / "state")
