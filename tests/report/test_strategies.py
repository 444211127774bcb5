"""Figures are worked out by hand, in float32, on hardware with round numbers."""

import pytest
import torch
from torch import nn

import funcpar
from funcpar import Mesh, P

aten = torch.ops.aten
LAUNCH, LATENCY = 1e-6, 1e-5
HARDWARE = funcpar.Hardware(
    name="round",
    flops_16=1e9,
    flops_32=1e9,
    flops_64=1e9,
    memory_bandwidth=1e9,
    memory=2**30,
    launch=LAUNCH,
    node_size=8,
    link_bandwidth=1e8,
    link_latency=LATENCY,
    network_bandwidth=1e7,
    network_latency=1e-4,
)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, device="meta", dtype=dtype)


def by_name(op, mesh, *args, **kwargs):
    found = funcpar.strategies(op, mesh, *args, **kwargs)
    assert len({each.name for each in found}) == len(found)
    return {each.name: each for each in found}


def collective(sent, written, hops):
    """Its latency, its bytes on the link, and one kernel that writes the result."""
    return hops * LATENCY + sent / 1e8 + written / 1e9 + LAUNCH


def all_reduce(size, ranks):
    return collective(2 * (ranks - 1) / ranks * size, size, ranks.bit_length() - 1)


@pytest.fixture(scope="module")
def addmm():
    """8 x 16 by 16 x 32."""
    args = nn.Parameter(meta(32)), meta(8, 16), nn.Parameter(meta(16, 32))
    return by_name(aten.addmm.default, Mesh(model=2, hardware=HARDWARE), *args, beta=2, alpha=3)


def test_replicated_addmm(addmm):
    found = next(iter(addmm.values()))
    assert found.name == "RR = R x RR x RR"
    assert found.flops.forward == 2 * 8 * 16 * 32
    assert found.collectives.total == ()
    assert found.communication == (0, 0, 0)
    assert found.memory.forward == (4 * (128 + 256), 4 * (32 + 512), 0, 0)


def test_row_parallel_addmm(addmm):
    found = addmm["RR = R(P0) x RS0 x S0R"]
    assert found.in_specs == (P(), P(None, "model"), P("model"))
    assert found.out_specs == (P(),)
    assert [str(layout) for layout in found.results] == ["RR(P0)"]
    assert found.flops.forward == 8 * 16 * 32
    assert found.compute.forward == pytest.approx(4096e-9 + LAUNCH)
    assert found.collectives.forward == (("all_reduce", ("model",), 4 * 256),)
    assert found.collectives.backward == ()
    assert found.communication == pytest.approx((all_reduce(1024, 2), 0, all_reduce(1024, 2)))
    assert found.memory.forward == (4 * (64 + 256), 4 * (32 + 256), 0, 0)
    assert found.memory.backward == (4 * 64, 4 * (32 + 256), 0, 0)
    assert found.reshard_cost([P(), P(), P()]) == 0


def test_column_parallel_addmm(addmm):
    found = addmm["RS0 = S0 x RR x RS0"]
    assert found.in_specs == (P("model"), P(), P(None, "model"))
    assert found.out_specs == (P(None, "model"),)
    # Two products, alpha on each and beta on the cotangent, and the sum for the bias.
    assert found.flops == (4096, 2 * 4096 + (128 + 256 + 128) + 128, 4096 + 8832)
    assert found.collectives.forward == ()
    assert found.collectives.backward == (("all_reduce", ("model",), 4 * 128),)
    assert found.communication.backward == pytest.approx(all_reduce(512, 2))
    assert found.memory.total == (4 * (128 + 128 + 128), 2 * 4 * (16 + 256), 0, 0)
    gather = collective(sent=256, written=512, hops=1)
    assert found.reshard_cost([P(), P("model"), P()]) == pytest.approx(gather)


@pytest.mark.parametrize(
    ("in_specs", "out_specs", "kinds"),
    [
        ((P(), P(None, "model"), P("model")), P(), ["all_reduce"]),
        ((P("model"), P(), P(None, "model")), P(None, "model"), []),
        ((P("model"), P(), P(None, "model")), P(), ["all_gather"]),
    ],
)
def test_shard_runs_these_addmms_and_adds_the_input_once(in_specs, out_specs, kinds):
    def fn(bias, x, weight):
        return torch.addmm(bias, x, weight, beta=2, alpha=3)

    args = [torch.randn(shape, dtype=torch.float64) for shape in ((256,), (8, 256), (256, 256))]
    sharded = funcpar.shard(fn, Mesh(model=2, hardware=HARDWARE), in_specs=in_specs, out_specs=out_specs)
    torch.testing.assert_close(sharded(*args), fn(*args))
    assert [each.kind for each in sharded.plan(*args).collectives] == kinds


@pytest.fixture(scope="module")
def embedding():
    """64 rows of 32, and 8 x 16 indices."""
    mesh = Mesh(x=2, y=4, hardware=HARDWARE)
    return by_name(aten.embedding.default, mesh, meta(64, 32), meta(8, 16, dtype=torch.int64))


@pytest.mark.parametrize(
    ("name", "rows", "columns", "ranks", "width"),
    [("RRS1 = RR x S0S1", "x", "y", 2, 8), ("RRS0 = RR x S1S0", "y", "x", 4, 16)],
)
def test_embedding_with_a_split_weight(embedding, name, rows, columns, ranks, width):
    found, weight, result = embedding[name], 4 * 64 * 32 // 8, 4 * 128 * width
    assert found.in_specs == (P(rows, columns), P())
    assert found.out_specs == (P(None, None, columns),)
    assert found.flops == (128 * width, 128 * width, 256 * width)
    assert found.compute.forward == pytest.approx((2 * result + 8 * 128) / 1e9 + LAUNCH)
    assert found.compute.backward == pytest.approx((result + 8 * 128 + weight) / 1e9 + LAUNCH)
    assert found.collectives.total == found.collectives.forward == (("all_reduce", (rows,), result),)
    assert found.communication.forward == pytest.approx(all_reduce(result, ranks))
    assert found.memory.forward == (8 * 128 + result, weight, 0, 0)
    assert found.memory.backward == (0, weight, 0, 0)
    assert found.reshard_cost([P(), P()]) == found.reshard_cost(found.in_specs) == 0
    gather = collective(sent=512, written=1024, hops=1)
    assert found.reshard_cost([P(rows, columns), P("x")]) == pytest.approx(gather)


@pytest.mark.parametrize(("name", "axes"), [("S0S1R = S0S1 x RR", "xy"), ("S1S0R = S1S0 x RR", "yx")])
def test_embedding_with_split_indices(embedding, name, axes):
    found, weight = embedding[name], 4 * 64 * 32
    assert found.in_specs == (P(), P(*axes))
    assert found.flops == (16 * 32, 16 * 32, 1024)
    assert found.collectives.total == found.collectives.backward == (("all_reduce", ("x", "y"), weight),)
    assert found.communication == pytest.approx((0, all_reduce(weight, 8), all_reduce(weight, 8)))
    assert found.memory.forward == (8 * 16 + 4 * 16 * 32, weight, 0, 0)
    assert found.memory.backward == (0, weight, 0, 0)
    gather = collective(sent=weight * 3 / 4, written=weight, hops=2)
    assert found.reshard_cost([P("y"), P()]) == pytest.approx(gather)


def test_uneven_pieces_are_priced_on_the_fullest_rank():
    found = by_name(aten.mm, Mesh(x=3), meta(7, 4), meta(4, 5))["S0R = S0R x RR"]
    assert found.flops.forward == 2 * 3 * 4 * 5
    assert found.memory.forward.activation == 4 * (12 + 20 + 15)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.argmax.default, (meta(4, 6), 1)),
        (aten.add.Tensor, (meta(4, 6, dtype=torch.int64), 1)),
        (aten.full.default, ([4, 6], 1.0)),
        (aten.floor_divide.default, (meta(4, 6), meta(4, 6))),
    ],
)
def test_an_op_without_a_gradient_has_no_backward(op, args):
    found = funcpar.strategies(op, Mesh(x=2), *args)
    assert len(found) > 1
    for each in found:
        assert each.compute.backward == each.communication.backward == 0
        assert each.memory.backward == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.native_layer_norm.default, (meta(4, 6), [6], meta(6), meta(6), 1e-5)),
        (aten.cat.default, ([meta(4, 6), meta(4, 2)], 1)),
        (aten.split.Tensor, (meta(4, 6), 2, 1)),
        (aten._log_softmax.default, (meta(4, 6), 1, False)),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, tuple(meta(2, 2, 4, 8) for _ in "qkv")),
        (aten.convolution.default, (meta(4, 2, 6), meta(4, 2, 3), meta(4), [1], [0], [1], False, [0], 1)),
    ],
)
def test_a_split_batch_halves_the_work_both_ways(op, args):
    whole, *others = funcpar.strategies(op, Mesh(x=2), *args)
    split = next(each for each in others if each.in_specs[0] == P("x"))
    assert split.flops.forward == whole.flops.forward / 2
    assert split.flops.backward == pytest.approx(whole.flops.backward / 2, rel=0.1)
    assert {each.kind for each in split.collectives.total} <= {"all_reduce"}
    assert all(each.compute.total >= 0 for each in others)


def test_an_operand_without_a_derivative_leaves_the_others_theirs():
    op, q = aten._scaled_dot_product_flash_attention_for_cpu.default, meta(2, 2, 4, 8)
    whole, *_ = funcpar.strategies(op, Mesh(x=2), q, q, q, attn_mask=meta(4, 4))
    assert whole.flops.backward == 5 * 2 * (2 * 2 * 4 * 4 * 8)
    assert whole.memory.backward.activation == 3 * q.nbytes


def test_an_op_without_a_rule_is_only_replicated():
    assert list(by_name(aten.linalg_matrix_exp.default, Mesh(x=2), meta(4, 4))) == ["RR = RR"]


def test_errors(addmm):
    with pytest.raises(funcpar.Error, match="out-of-place"):
        funcpar.strategies(aten.relu_.default, Mesh(x=2), meta(4))
    with pytest.raises(funcpar.Error, match=r"one of torch\.ops"):
        funcpar.strategies(torch.mm, Mesh(x=2), meta(4, 4), meta(4, 4))
    with pytest.raises(funcpar.Error, match=r"taken apart into aten\.t\.default and aten\.mm\.default"):
        funcpar.strategies(aten.linear.default, Mesh(x=2), meta(4, 4), meta(4, 4))
    for specs in (P(), [P()], [P(), P(), "model"], None):
        with pytest.raises(funcpar.Error, match="3 specs"):
            addmm["RR = R x RR x RR"].reshard_cost(specs)
    with pytest.raises(funcpar.Error, match="names the axis 'data'"):
        addmm["RR = R x RR x RR"].reshard_cost([P(), P("data"), P()])
