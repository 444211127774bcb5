"""Buckets, joined axes and overlap: that they happen, and that they change neither numbers nor the limit."""

import dataclasses
import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from funcpar import Mesh, P, constrain, gather, shard
from funcpar.core.hardware import PRESETS
from funcpar.ir.timeline import RUN, START, WAIT
from funcpar.rules.in_place import IN_PLACE
from tests.layouts import as_spec, axes_of, everywhere, random_dims
from tests.ranks import run_on_ranks
from tests.runtime.steps import trained, training

aten = torch.ops.aten
DATA_PARALLEL, FSDP = (P(), P(), P("a")), (P("a"), None, P("a"))


def large(specs, **options):
    """A plan whose collectives are too large for buckets."""
    with torch.device("meta"):
        step, _ = training()
        block = {"scale": torch.empty(2048), "up": torch.empty(2048, 8192), "down": torch.empty(8192, 2048)}
        params = {
            "table": torch.empty(16, 2048),
            "blocks": [{k: x.clone() for k, x in block.items()} for _ in range(6)],
        }
        state = {"step": torch.zeros((), dtype=torch.long), "exp_avg": params, "exp_avg_sq": params}
        state = torch.utils._pytree.tree_map(torch.clone, state)
        tokens = torch.zeros(64, 1024, dtype=torch.long)
    mesh = Mesh(a=8, hardware=options.pop("hardware", "h100"))
    return shard(step, mesh, in_specs=specs, donate_argnums=(0, 1), **options).plan(params, state, tokens)


def matmuls_behind(plan, kind):
    """For each large collective of this kind, the number of matmuls that run while it does."""
    tasks, running, counts = plan.timeline.tasks, {}, []
    for act, *_ in plan.timeline.events:
        if act.kind == START and act.tasks[0].step.kind == kind and len(act.tasks) == 1:
            running[act.tasks] = 0
        elif act.kind == WAIT and act.tasks in running:
            counts.append(running.pop(act.tasks))
        elif act.kind == RUN and hasattr(run := act.tasks[0].instruction, "node"):
            running = {
                k: n + (tasks.graph.nodes[run.node].call.op is aten.mm.default) for k, n in running.items()
            }
    return counts


def test_small_gradients_share_one_all_reduce():
    step, arguments = training(blocks=4, batch=(512, 64))
    plan = shard(step, Mesh(a=2), in_specs=DATA_PARALLEL).plan(*arguments())
    gradients = sum(x.nbytes for x in torch.utils._pytree.tree_leaves(arguments()[0]))
    assert len(plan.collectives) <= 3 and 0 <= max(c.bytes for c in plan.collectives) - gradients <= 8


def test_gradients_are_reduced_behind_backward_and_the_prediction_knows():
    plan = large(DATA_PARALLEL)
    assert sum(count > 0 for count in matmuls_behind(plan, "all_reduce")) >= 11
    serial = large(DATA_PARALLEL, hardware=dataclasses.replace(PRESETS["h100"], overlap=0))
    talking = sum(exchange.time for exchange in serial.events.collectives)
    assert serial.time - plan.time == pytest.approx(0.8 * talking, rel=0.15)


def test_gathers_are_prefetched_as_far_as_memory_allows():
    loose = large(FSDP)
    assert sum(count > 0 for count in matmuls_behind(loose, "all_gather")) >= 11
    for share in (0.99, 0.9, 0.6):
        tight = large(FSDP, memory_limit=(limit := int(share * loose.peak_memory)))
        assert tight.peak_memory <= limit and any(matmuls_behind(tight, "all_gather"))


def test_prefetches_do_not_queue_ahead_of_a_collective_that_is_needed_sooner():
    def fn(x, weights):
        x = x / x.sum()
        for w in weights:
            x = x @ constrain(w, P())
        return x

    with torch.device("meta"):
        x, weights = torch.empty(1 << 15, 8192).half(), [torch.empty(8192, 8192).half() for _ in range(4)]
    plan = shard(fn, Mesh(a=16, hardware="h100"), in_specs=P("a")).plan(x, weights)
    assert [c.kind for c in plan.collectives] == ["all_reduce", *["all_gather"] * 4]


def test_two_gathers_become_one_unless_it_would_send_more_over_a_slow_link():
    def gathers(spec, a):
        mesh = Mesh(a=a, b=4, hardware=dataclasses.replace(Mesh(a=1, hardware="h100").hardware, adapters=1))
        return shard(torch.clone, mesh, in_specs=spec, out_specs=P()).plan(x).collectives

    x = torch.empty(1 << 14, 1 << 12, device="meta")
    assert gathers(P(("a", "b")), 2) == (("all_gather", ("a", "b"), x.nbytes),)
    assert [each.axes for each in gathers(P(("b", "a")), 16)] == [("a",), ("b",)]


def many_reshards(grid, count):
    """Several values at once, so that buckets and joined collectives meet uneven and strided pieces."""
    rng, mesh, seen = random.Random(0), Mesh(**axes_of(grid)), set()
    for case in range(count):
        shapes = [(rng.choice([1, 5, 12]), rng.choice([2, 6, 7])) for _ in range(3)] + [(13, 7)]
        pairs = [(torch.randn(m, 12).double(), torch.randn(12, n).double()) for m, n in shapes]
        summed, inner = case % 2, tuple(mesh.shape)
        ins = [
            (P(None, inner), P(inner))
            if summed
            else tuple(as_spec(random_dims(rng, x.shape, grid)) for x in pair)
            for pair in pairs
        ]
        outs = [as_spec(random_dims(rng, shape, grid)) for shape in shapes]
        outs[-1] = [P(inner), P(inner[::-1]), P(*inner)][case % 3]

        def fn(pairs):
            return [a @ b for a, b in pairs], [a.neg() for a, _ in pairs]

        # With slow arithmetic the products stay split, and with a quick link nothing is worth a bucket.
        hardware = dataclasses.replace(
            PRESETS["cpu"], flops_64=10.0, link_latency=[1e-4, 1e-12][case // 2 % 2]
        )
        sharded = shard(fn, Mesh(**axes_of(grid), hardware=hardware), in_specs=(ins,), out_specs=(outs, P()))
        assert_close(gather(sharded(pairs)), fn(pairs))
        for act, *_ in sharded.plan(pairs).timeline.events:
            if act.kind == START:
                step = act.tasks[0].step
                seen |= {("bucket", step.kind)} if len(act.tasks) > 1 else set()
                seen |= {("joined", step.kind)} if len(step.axes) > 1 else set()
    return seen


EVERY_KIND = {
    ("bucket", "all_to_all"),
    *itertools.product(["bucket", "joined"], ["all_gather", "reduce_scatter"]),
}


def with_each_backends_code(grid):
    from funcpar.runtime.collectives import COLLECTIVES

    torch.manual_seed(0)
    assert many_reshards(grid, 12) >= EVERY_KIND
    for kind, code in COLLECTIVES.items():
        COLLECTIVES[kind] = code._replace(gloo=code.nccl)  # gloo can run NCCL's code too
    many_reshards(grid, 12)
    step, arguments = training()
    assert_close(trained(shard(step, Mesh(a=2, b=2), in_specs=FSDP), arguments), trained(step, arguments))


def test_buckets_and_joined_axes_keep_the_numbers():
    assert many_reshards((3, 2), 12) >= EVERY_KIND
    run_on_ranks(len(everywhere((2, 2))), with_each_backends_code, (2, 2))


SAMPLES = {
    aten.addcmul.default: (3, {"value": 2}),
    aten.addcdiv.default: (3, {"value": 2}),
    aten.add.Tensor: (2, {"alpha": 3}),
    aten.sub.Tensor: (2, {"alpha": 3}),
    aten.mul.Tensor: (2, {}),
    aten.div.Tensor: (2, {}),
    aten.lerp.Scalar: (2, {"weight": 0.3}),
    aten.threshold_backward.default: (2, {"threshold": 0.5}),
}


@pytest.mark.parametrize("op", [op for op, row in IN_PLACE.items() if row.into and not row.targets], ids=str)
def test_an_op_may_overwrite_any_of_its_operands(op):
    count, options = SAMPLES.get(op, (1, {}))
    for donated in range(count):
        operands = [torch.rand(5, 37) + 0.1 for _ in range(count)]
        expected, address = op(*operands, **options), operands[donated].data_ptr()
        result = shard(lambda *xs: op(*xs, **options), Mesh(a=1), donate_argnums=donated)(*operands)
        assert_close(result, expected)
        assert result.data_ptr() == address


@pytest.mark.parametrize(("spec", "copies"), [(P(), 1), (P("a"), 1), (P(None, "a"), 2)], ids=str)
def test_index_copy_is_in_place_unless_the_indexed_dimension_is_split(spec, copies):
    def write(table, index, rows):
        return constrain(constrain(table, spec).index_copy(1, index, rows), spec)

    table, index, rows = torch.rand(6, 1000), torch.tensor([3, 700]), torch.rand(6, 2)
    sharded = shard(write, Mesh(a=2), in_specs=(spec, P(), None), donate_argnums=0)
    piece_bytes = table.nbytes // (2 if spec else 1)
    assert sharded.plan(table, index, rows).peak_memory // piece_bytes == copies
    expected = write(table, index, rows)
    assert_close(sharded(table, index, rows), expected)


def test_a_custom_op_that_returns_its_operand_is_not_overwritten():
    library = torch.library.Library("timeline_test", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", lambda x: x, "CPU")
    torch.library.register_fake("timeline_test::same", torch.empty_like, lib=library)
    x = torch.ones(3)
    assert (shard(lambda x: torch.ops.timeline_test.same(x) + 1, Mesh(a=1))(x) == 2).all() and (x == 1).all()
