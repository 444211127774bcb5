"""The dtypes in which NCCL sums gradients and float16's partial sums, and a released plan on a card."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, load_plan, shard, shard_module
from tests import released_plans
from tests.ir.test_gradient_sums import SLOW_LINKS
from tests.ranks import run_on_ranks
from tests.rules.test_widening import calls, check_shares

WIDTH = 2048


def step_on_8(counters, dtype, computes_in, **options):
    """The plan and the counts of a steady step of two layers under FSDP's pins."""
    from tests.mock_gpu.world import as_rank_0_of

    def loss(params, x):
        with torch.autocast("cuda", computes_in, enabled=computes_in is not None):
            for weight, bias in params:
                x = F.linear(x, weight, bias).relu()
        return (x * x).sum()

    def step(params, x):
        grads = torch.func.grad(loss)(params, x)
        return [[p - g for p, g in zip(*layer)] for layer in zip(params, grads)]

    with as_rank_0_of(8), torch.device("cuda"):
        mesh = Mesh(data=8)
        params = [[torch.empty(WIDTH, WIDTH, dtype=dtype), torch.empty(WIDTH, dtype=dtype)] for _ in range(2)]
        x = funcpar.from_local(torch.empty(8192, WIDTH, dtype=dtype), mesh, P("data"))
        sharded = shard(step, mesh, in_specs=(P("data"), P("data")), **options)
        params = sharded(sharded(params, x), x)
        before = counters.read()
        sharded(params, x)
        return sharded.plan(params, x), counters.read() - before


@pytest.mark.parametrize(
    ("dtype", "computes_in", "reduce_dtype", "sums_in"),
    [
        (float32, bfloat16, None, float32),
        (float32, bfloat16, bfloat16, bfloat16),
        (float32, float16, None, float32),
        (bfloat16, None, None, bfloat16),
        (bfloat16, None, float32, float32),
        (float16, None, None, float32),
    ],
)
def test_nccl_sums_in_the_reduce_dtype_and_gathers_in_16_bits(
    counters, dtype, computes_in, reduce_dtype, sums_in
):
    plan, counted = step_on_8(counters, dtype, computes_in, reduce_dtype=reduce_dtype)
    shares = 2 * (WIDTH * WIDTH + WIDTH) // 8
    sums = {key: count for key, count in counted.elements.items() if key[0] != "all_gather"}
    assert sums == {("reduce_scatter", sums_in): shares}
    assert (
        sum(c.bytes for c in plan.collectives if c.kind == "reduce_scatter") == 8 * shares * sums_in.itemsize
    )
    # Gathers move bytes. The biases may go in float32.
    assert counted.elements["all_gather", torch.uint8] == pytest.approx(2 * shares, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "reduce_dtype"), [(bfloat16, float32), (float32, bfloat16), (float16, None)]
)
@pytest.mark.parametrize("width", [1024, 4096], ids=["in a bucket", "alone"])
def test_the_plan_counts_the_buffers_of_the_casts(counters, width, dtype, reduce_dtype):
    from tests.mock_gpu.world import as_rank_0_of

    def loss(weights, x):
        for weight in weights:
            x = (x @ weight).relu()
        return (x * x).sum()

    with as_rank_0_of(8), torch.device("cuda"):
        mesh = Mesh(data=8)
        weights = [torch.empty(width, width, dtype=dtype) for _ in range(4)]
        x = funcpar.from_local(torch.empty(width, width, dtype=dtype), mesh, P("data"))
        step = shard(torch.func.grad(loss), mesh, in_specs=(P(), P("data")), reduce_dtype=reduce_dtype)
        step(weights, x)
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - x.to_local().nbytes - 4 * weights[0].nbytes
        step(weights, x)
        peak, plan = torch.cuda.max_memory_allocated() - others, step.plan(weights, x)
    assert {collective.kind for collective in plan.collectives} == {"all_reduce"}
    assert 0.9 * plan.peak_memory <= peak <= 1.01 * plan.peak_memory


def test_a_float16_product_gives_its_float32_share_in_one_launch(counters):
    from tests.mock_gpu.world import as_rank_0_of

    launches = {}
    with as_rank_0_of(8):
        mesh = Mesh(model=8)
        for dtype in (bfloat16, float16):
            x = funcpar.from_local(torch.empty(64, 4096, dtype=dtype, device="cuda"), mesh, P(None, "model"))
            weight = funcpar.from_local(torch.empty(4096, 64, dtype=dtype, device="cuda"), mesh, P("model"))
            product = shard(torch.mm, mesh, out_specs=P())
            product(x, weight)
            before = counters.read()
            product(x, weight)
            launches[dtype] = (counters.read() - before).launches
    assert launches[float16] == launches[bfloat16] + 1  # which rounds the whole sum


def test_no_ops_share_overflows():
    for call in calls("cuda"):
        # CUDA compiles prod's kernel when it is first called, which the mock card cannot run.
        if call[0].namespace != "test_widening" and call[0] is not torch.ops.aten.prod.default:
            check_shares(*call)


def sums_on_two_ranks():
    mesh = Mesh(data=2, hardware=SLOW_LINKS)
    x = torch.tensor([40.0, -40.0], device="cuda").repeat_interleave(2048).half()[None]
    split = shard(torch.mm, mesh, in_specs=(P(None, "data"), P("data")), out_specs=P())
    product = funcpar.gather(split(x, torch.ones(4096, 1, device="cuda").half()))

    # The ranks' gradients are 256 and 1, and bfloat16 has no 257.
    x, gradients = torch.zeros(256, 16, device="cuda"), []
    x[0], x[-1] = 256, 1
    specs = {"param_specs": P("data"), "in_specs": P("data"), "out_specs": P("data")}
    for reduce_dtype in (None, bfloat16):
        layer = torch.nn.Linear(16, 16, bias=False, device="cuda")
        with torch.autocast("cuda", bfloat16):
            y = shard_module(layer, mesh, (x,), reduce_dtype=reduce_dtype, **specs)(x)
        y.sum().backward()
        gradients.append(set(layer.weight.grad.to_local().flatten().tolist()))
    return product.item(), gradients


def test_nccl_gives_the_right_sums():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert run_on_ranks(2, sums_on_two_ranks, backend="cpu:gloo,cuda:nccl") == [(0, [{257}, {256}])] * 2


def test_a_plan_that_the_first_release_made_on_a_card_keeps_its_layouts():
    fn, args = released_plans.masked_attention_on_cuda()
    released = load_plan(released_plans.FOLDER / "masked_attention_on_cuda.json")
    following = shard(fn, released_plans.MESH, plan=released)
    plan = following.plan(*args)
    assert (plan.in_specs, plan.out_specs) == (released.in_specs, released.out_specs)
    assert_close(following(*args), fn(*args), rtol=0.05, atol=0.05)
