"""`reduce_dtype`: the dtype in which ranks sum parameters' gradients."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, load_plan, shard, shard_module
from funcpar.core.hardware import PRESETS
from funcpar.runtime.collectives import COLLECTIVES

SLOW_LINKS = dataclasses.replace(PRESETS["h100"], link_bandwidth=1e6)
"""Over these, summing small gradients always beats moving the batch."""
MESH = Mesh(data=4, hardware=SLOW_LINKS)
ROWS, WIDTH = 1 << 10, 8


@pytest.fixture
def sent(monkeypatch):
    """The kind, dtype and bytes of each collective that really runs, with the larger of its two buffers."""
    found = []
    for kind, code in list(COLLECTIVES.items()):

        def spy(calls, flats, kind=kind, run=code.simulated):
            results = run(calls, flats)
            found.append((kind, flats[0].dtype, max(flats[0].nbytes, results[0].nbytes)))
            return results

        monkeypatch.setitem(COLLECTIVES, kind, code._replace(simulated=spy))
    return found


def summed_in(sent):
    return {dtype for kind, dtype, _ in sent if kind in ("all_reduce", "reduce_scatter")}


def arguments(dtype=float32):
    """Each rank has one row that counts. Their gradients are 256, 1, 1 and 1, and bfloat16 has no 259."""
    params = {"weight": torch.eye(WIDTH, dtype=dtype), "bias": torch.zeros(WIDTH, dtype=dtype)}
    scale = torch.zeros(ROWS, 1, dtype=dtype)
    scale[:: ROWS // 4, 0] = torch.tensor([256.0, 1, 1, 1])
    return params, torch.ones(ROWS, WIDTH, dtype=dtype), scale


def plain(params, x, scale):
    return F.linear(x, params["weight"], params["bias"]) * scale


def under_autocast(params, x, scale):
    with torch.autocast("cpu", bfloat16):
        return plain(params, x, scale)


def cast_by_hand(params, x, scale):
    return plain({name: p.bfloat16() for name, p in params.items()}, x.bfloat16(), scale)


def by_func_grad(forward):
    return torch.func.grad(lambda *args: forward(*args).sum())


def by_autograd_grad(forward):
    def gradients(params, *batch):
        params = {name: p.detach().requires_grad_() for name, p in params.items()}
        return dict(zip(params, torch.autograd.grad(forward(params, *batch).sum(), list(params.values()))))

    return gradients


def by_backward(forward):
    def gradients(params, *batch):
        params = {name: p.detach().requires_grad_() for name, p in params.items()}
        forward(params, *batch).sum().backward()
        return {name: p.grad for name, p in params.items()}

    return gradients


def sharded(fn, spec=P("data"), **options):  # noqa: B008
    return shard(fn, MESH, in_specs=(spec, P("data"), P("data")), **options)


def everywhere(value, params):
    return {name: torch.full_like(p, value) for name, p in params.items()}


@pytest.mark.parametrize("spec", [P("data"), P(), None], ids=["fsdp", "data parallel", "free"])
@pytest.mark.parametrize("forward", [under_autocast, cast_by_hand])
def test_float32_parameters_have_their_gradients_summed_in_float32(forward, spec, sent):
    args = arguments()
    for gradient in sharded(by_func_grad(forward), spec)(*args).values():
        # The whole sum may be rounded to bfloat16, as it is on one device. Summed in bfloat16, it is 256.
        assert funcpar.gather(gradient).unique().tolist() in ([259], [260])
    assert summed_in(sent) == {float32}


@pytest.mark.parametrize(
    ("dtype", "forward", "reduce_dtype", "expected"),
    [
        (float32, under_autocast, None, 259),
        (float32, under_autocast, bfloat16, 256),
        (float32, plain, bfloat16, 256),
        (float32, plain, float64, 259),
        (bfloat16, plain, None, 256),
        (bfloat16, plain, float32, 260),
        (float16, plain, float16, 259),
    ],
)
@pytest.mark.parametrize("how", [by_func_grad, by_autograd_grad, by_backward, "around"])
def test_reduce_dtype_holds_however_gradients_are_taken(how, dtype, forward, reduce_dtype, expected, sent):
    args = arguments(dtype)
    if how == "around":
        found = by_backward(sharded(forward, reduce_dtype=reduce_dtype))(*args)
    else:
        found = sharded(how(forward), reduce_dtype=reduce_dtype)(*args)
    assert_close(found, everywhere(expected, args[0]), rtol=0, atol=0)
    assert summed_in(sent) == {reduce_dtype or dtype}


@pytest.mark.parametrize("reduce_dtype", [None, bfloat16])
def test_a_module_with_tied_weights_sums_in_the_reduce_dtype(reduce_dtype, sent):
    class Twice(torch.nn.Linear):
        def forward(self, x, scale):
            with torch.autocast("cpu", bfloat16):
                return super().forward(super().forward(x)) * scale

    (params, *batch), module = arguments(), Twice(WIDTH, WIDTH)
    module.load_state_dict(params)
    specs = {"param_specs": P("data"), "in_specs": P("data"), "out_specs": P("data")}
    shard_module(module, MESH, batch, reduce_dtype=reduce_dtype, **specs)(*batch).sum().backward()
    expected = 512 if reduce_dtype else 518
    assert_close({name: p.grad for name, p in module.named_parameters()}, everywhere(expected, params))
    assert summed_in(sent) == {reduce_dtype or float32}


@pytest.mark.parametrize(("dtype", "reduce_dtype"), [(bfloat16, float32), (float32, bfloat16)])
def test_a_sum_is_not_put_off_until_it_is_part_of_the_new_parameter(dtype, reduce_dtype, sent):
    def step(params, *batch):
        grads = by_func_grad(plain)(params, *batch)
        return {name: p - grads[name] / 4 for name, p in params.items()}

    params, *batch = arguments(dtype)
    params["bias"] += 2**-10
    gradient = 260 if reduce_dtype is float32 else 256
    expected = {name: p - gradient / 4 for name, p in params.items()}
    for spec in (P(), P("data")):
        assert_close(sharded(step, spec, reduce_dtype=reduce_dtype)(params, *batch), expected, rtol=0, atol=0)
    assert summed_in(sent) == {reduce_dtype}


def test_gradients_of_16_bit_copies_are_summed_as_their_float32_originals(sent):
    def gradients(params, x, scale):
        return by_func_grad(plain)({name: p.bfloat16() for name, p in params.items()}, x.bfloat16(), scale)

    assert set(sharded(gradients)(*arguments())["weight"].flatten().tolist()) == {260}
    assert summed_in(sent) == {float32}


def test_activations_and_their_gradients_are_still_summed_in_their_own_dtype(sent):
    def loss(weights, x):
        for up, down in weights:
            x = torch.relu(x @ up) @ down
        return x.square().sum()

    weights, x = [(torch.randn(32, 256), torch.randn(256, 32)) for _ in range(2)], torch.randn(4, 32)
    specs, mesh = ([(P(None, "model"), P("model"))] * 2, P()), Mesh(model=2, hardware=SLOW_LINKS)
    gradients = shard(torch.func.grad(loss), mesh, in_specs=specs, reduce_dtype=bfloat16)
    assert_close(gradients(weights, x), torch.func.grad(loss)(weights, x), rtol=1e-3, atol=100)
    phases = {exchange.phase for exchange in gradients.plan(weights, x).events.collectives}
    assert summed_in(sent) == {float32} and "backward" in phases


def test_the_gradient_of_a_modules_input_is_no_parameters(sent):
    layer, x = torch.nn.Linear(32, 256, bias=False), torch.randn(4, 32, requires_grad=True)
    specs = {"param_specs": P("data"), "out_specs": P(None, "data")}
    shard_module(layer, MESH, (x,), reduce_dtype=bfloat16, **specs)(x).sum().backward()
    assert_close(x.grad, layer.weight.sum(0).expand(4, 32))
    assert summed_in(sent) == {float32}


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_parameters_own_dtype_adds_nothing(dtype):
    args = arguments(dtype)
    default, named = (sharded(by_func_grad(plain), reduce_dtype=x).plan(*args) for x in (None, dtype))
    assert not any(meta.sum_dtype for meta in default.timeline.tasks.graph.values)
    assert named.schedule == default.schedule and named.time == default.time


def test_the_plan_says_what_is_sent_and_a_saved_one_keeps_its_reduce_dtype(sent, tmp_path):
    args, fn = arguments(bfloat16), by_func_grad(plain)
    sharded(fn, reduce_dtype=float32).plan(*args).save(tmp_path / "plan.json")
    plan = load_plan(tmp_path / "plan.json")
    shard(fn, MESH, plan=plan)(*args)
    assert summed_in(sent) == {float32}
    assert sorted((c.kind, c.bytes) for c in plan.collectives) == sorted((kind, n) for kind, _, n in sent)
    with pytest.raises(funcpar.Error, match=r"made with reduce_dtype=torch\.float32, but this is"):
        shard(fn, MESH, plan=plan, reduce_dtype=bfloat16)


@pytest.mark.parametrize("bad", ["float32", torch.int32, torch.complex64, torch.float8_e4m3fn, float, [], 0])
def test_a_bad_reduce_dtype_is_a_clear_error(bad):
    with pytest.raises(funcpar.Error, match=r"reduce_dtype is .*must be one of torch\.float16"):
        shard(plain, MESH, reduce_dtype=bad)
    with pytest.raises(funcpar.Error, match="reduce_dtype is"):
        shard_module(torch.nn.Linear(2, 2), MESH, (torch.ones(2),), reduce_dtype=bad)
