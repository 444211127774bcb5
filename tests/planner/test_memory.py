import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard
from funcpar.core.units import parse_bytes
from tests.models.test_gpt2 import exact_loss, small, tokens
from tests.models.training import make_step, parameters, train
from tests.ranks import run_on_ranks

ADAMW = funcpar.optim.adamw()


def residual_step(params, state, x):
    def loss(params):
        h = x
        for up, down in params:
            h = h + F.gelu(F.layer_norm(h, h.shape[-1:]) @ up) @ down
        return h.square().mean()

    grads, value = torch.func.grad_and_value(loss)(params)
    return *ADAMW.update(params, grads, state), value


def residual_arguments(layers, width, rows, device="meta"):
    shapes = (width, 4 * width), (4 * width, width)
    params = [[torch.randn(shape, device=device) / width for shape in shapes] for _ in range(layers)]
    return params, ADAMW.init(params), torch.randn(rows, width, device=device)


def smallest_peak(fn, mesh, *args, **options):
    with pytest.raises(funcpar.Error, match="No plan fits") as error:
        shard(fn, mesh, memory_limit=1, microbatches=1, **options).plan(*args)
    return int(re.search(r"\((\d+) bytes\)", str(error.value))[1])


def test_a_falling_limit_goes_from_replicated_weights_to_split_ones_to_recomputation():
    mesh, args = Mesh(data=8, hardware="a100"), residual_arguments(12, 1024, 8 * 2048)
    free = shard(residual_step, mesh).plan(*args)
    least = smallest_peak(residual_step, mesh, *args)
    limits = [round(free.peak_memory * (least / free.peak_memory) ** (i / 4)) for i in range(5)]
    plans = [shard(residual_step, mesh, memory_limit=limit, microbatches=1).plan(*args) for limit in limits]
    assert all(plan.peak_memory <= limit for plan, limit in zip(plans, limits))
    assert all(tight.time >= 0.99 * loose.time for loose, tight in itertools.pairwise(plans))
    assert plans[0].time == pytest.approx(free.time, rel=0.01) and least < free.peak_memory / 2
    assert "recomputation" not in str(free) and "recomputation" in str(plans[-1])
    assert all(spec != P() for pair in plans[-1].in_specs[0] for spec in pair)


def test_a_gathered_weight_is_kept_for_backward_or_gathered_again():
    def gathers(limit):
        plan = shard(residual_step, mesh, in_specs=pins, memory_limit=limit).plan(*args)
        return plan, [e.phase for e in plan.events.collectives if e.kind == "all_gather" for _ in e.causes]

    mesh, args, pins = (
        Mesh(data=16, hardware="a100"),
        residual_arguments(12, 1024, 16 * 1024),
        (P("data"), None, P("data")),
    )
    loose, kept = gathers(None)
    tight, again = gathers(loose.peak_memory * 0.5)
    assert kept.count("forward") == 24 and len(kept) == 24
    assert again.count("forward") == 24 and len(again) > 30 and tight.time > loose.time


def test_the_error_names_the_largest_tensors():
    def total(params):
        return params["table"].exp().sum() + params["small"]

    params = {"small": torch.empty(8, device="meta"), "table": torch.empty(4096, 1024, device="meta")}
    with pytest.raises(funcpar.Error) as error:
        shard(total, Mesh(a=4), memory_limit="1MiB", microbatches=1).plan(params)
    lines = [" ".join(line.split()) for line in str(error.value).splitlines()]
    assert "smallest peak found is 8 MiB" in lines[0] and "Raise memory_limit" in lines[-1]
    assert set(lines[1:3]) == {
        '4 MiB params["table"], float32[4096, 1024]',
        "4 MiB the result of aten.exp.default in forward, float32[4096, 1024]",
    }


def tight_and_loose(axes):
    model, batches, mesh = small(3, 32).train(), tokens(2, 12, 64), Mesh(**axes)
    (step, init), params = make_step(model, exact_loss, 1e-3), parameters(model)
    runs = []
    for limit in (None, smallest_peak(step, mesh, params, init(params), batches[0])):
        torch.manual_seed(1)
        runs.append(train(model, exact_loss, batches, mesh, memory_limit=limit, microbatches=1))
    (*loose, free), (*tight, limited) = runs
    assert_close(tight, loose, rtol=1e-9, atol=1e-9)
    assert limited.recomputation_time > 0 and limited.peak_memory < 0.7 * free.peak_memory
    assert limited.kernels == free.kernels == {"bias_gelu": 3, "bias_dropout_add": 6, "cross_entropy": 1}


@pytest.mark.parametrize("axes", [{"a": 1}, {"a": 3}])
def test_recomputation_keeps_the_numbers_and_the_dropout_masks(axes):
    tight_and_loose(axes)


def test_recomputation_on_real_ranks():
    run_on_ranks(2, tight_and_loose, {"a": 2})


def measured_over_predicted(ranks):
    torch.manual_seed(0)
    mesh, args, ratios = Mesh(data=ranks), residual_arguments(6, 128, 2048, "cpu"), []
    for limit in (None, smallest_peak(residual_step, mesh, *args)):
        step = shard(residual_step, mesh, memory_limit=limit)
        params, state, _ = step(*args)
        x = funcpar.from_local(args[2].chunk(ranks)[mesh.coordinate["data"]].clone(), mesh, P("data"))
        step(params, state, x)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step(params, state, x)
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        allocated = (
            torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
        )
        given = torch.utils._pytree.tree_leaves((params, state, x))
        held = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in given)
        ratios.append((held + allocated.item()) / step.plan(params, state, x).peak_memory)
    return ratios


def test_the_predicted_peak_is_what_the_allocator_sees():
    ratios = measured_over_predicted(1) + run_on_ranks(2, measured_over_predicted, 2)[0]
    assert ratios == pytest.approx([1] * 4, abs=0.1)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("80GB", 80 * 10**9),
        ("80 GiB", 80 << 30),
        ("80gib", 80 << 30),
        ("80G", 80 * 10**9),
        ("80Gi", 80 << 30),
        ("3k", 3000),
        ("3 Mi", 3 << 20),
        ("1Ti", 1 << 40),
        (" 1.5 MiB\n", 3 << 19),
        ("0.1kb", 100),
        ("2TB", 2 * 10**12),
        ("4096", 4096),
        ("8e9 B", 8 * 10**9),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes_are_read_by_their_own_unit(size, count):
    assert parse_bytes(size, "memory_limit") == count


@pytest.mark.parametrize(
    "size", ["80i", "80 gigs", "1,5GB", "", "-1GB", "0GB", "nan", 0, -5, 0.8, True, float("nan"), [1]]
)
def test_an_unreadable_limit_is_named(size):
    with pytest.raises(funcpar.Error, match=re.escape(f"memory_limit is {size!r}")):
        shard(torch.sin, Mesh(a=2), memory_limit=size)
