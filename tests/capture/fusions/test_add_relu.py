"""`add_relu` under `shard`: its rows, and the pattern that puts it into plain PyTorch code."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, ops
from funcpar.ops import bitmask

fused = torch.ops.funcpar


def draw(*shape, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for _ in range(2)]


def with_gradients(fn):
    def loss(x, z):
        y = fn(x * 2, z * 3).sin()
        return y.sum(), y

    return lambda x, z: torch.func.grad(loss, (0, 1), has_aux=True)(x, z)


def plan_of(fn, *args, mesh=None, **options):
    """The plan, once the results have been compared with eager's."""
    sharded = funcpar.shard(fn, mesh or Mesh(a=2), **options)
    assert_close(sharded(*args), fn(*args))
    plan = sharded.plan(*args)
    assert not plan.fallbacks
    return plan


@pytest.mark.parametrize("shape", [(3, 8), (40,)], ids=str)
def test_rows_of_one_byte_and_of_one_dimension(shape):
    x, z = draw(*shape)
    funcpar.check_rule(fused.add_relu.default, x, z)
    funcpar.check_rule(fused.add_relu_backward.default, x, bitmask.pack(z > 0))


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((5, 3, 7), P("a", "b")), ((3, 32), P("a", "b")), ((3, 64), P(None, ("a", "b")))],
    ids=str,
)
def test_splits_need_no_collective(shape, spec):
    step = with_gradients(ops.add_relu)
    plan = plan_of(step, *draw(*shape), mesh=Mesh(a=2, b=2), in_specs=(spec, spec), out_specs=spec)
    assert (plan.kernels["add_relu"], len(plan.collectives)) == (1, 0)


@pytest.mark.parametrize("n_cols", [7, 24])
def test_columns_pinned_in_the_middle_of_a_byte(n_cols):
    plan_of(with_gradients(ops.add_relu), *draw(3, n_cols), in_specs=(P(None, "a"),) * 2)


def both_in_place(x, z):
    x += z
    x.relu_()
    return x


def sum_used_again(x, z):
    total = x + z
    return total.relu() + total


def view_of_the_sum(x, z):
    view = x[:2]
    x += z
    x.relu_()
    return x + view.sum()


def operand_changed(x, z):
    total = x + z
    x.mul_(2)
    return total.relu() * x


def sum_changed(x, z):
    total = x + z
    total -= 1
    return total.relu()


def result_changed(x, z):
    x += z
    first, second = x.relu(), x.relu()
    return first + torch.ones_like(second).mul_(second)


def hooked(x, z):
    total = x + z
    total.register_hook(lambda grad: grad * 5)
    return total.relu()


def sum_without_gradient(x, z):
    with torch.no_grad():
        total = x + z
    return total.relu() * x * z


@pytest.mark.parametrize(
    ("fn", "uses"),
    [
        (lambda x, z: F.relu(x + z), 1),
        (lambda x, z: torch.relu_(torch.add(x, z)), 1),
        (lambda x, z: x.add_(z).relu(), 1),
        (lambda x, z: x.add_(x).relu() * z, 1),
        (lambda x, z: torch.nn.ReLU(inplace=True)(x + z), 1),
        (lambda x, z: (torch.relu(x + z) + z).relu(), 2),
        (both_in_place, 1),
        (lambda x, z: x.add_(z) * 2, 0),
        (lambda x, z: torch.add(x, z, alpha=2).relu(), 0),
        (lambda x, z: (x + z[0]).relu(), 0),
        (lambda x, z: (x + z.long()).relu(), 0),
        (lambda x, z: x.float().add_(z).relu().double(), 0),
        (sum_used_again, 0),
        (view_of_the_sum, 0),
        (operand_changed, 0),
        (sum_changed, 0),
        (result_changed, 0),
        (hooked, 0),
        (sum_without_gradient, 0),
    ],
)
def test_the_pattern_changes_no_result(fn, uses):
    plan = plan_of(with_gradients(fn), *draw(4, 9), in_specs=(P("a"), P("a")))
    assert plan.kernels.get("add_relu", 0) == uses


def test_an_argument_that_is_changed_in_place_reaches_the_caller():
    x, z = draw(4, 8)
    wanted = x + z
    assert_close(funcpar.shard(lambda x, z: x.add_(z).relu(), Mesh(a=2))(x, z), wanted.relu())
    assert_close(x, wanted)


def test_channels_last_is_kept_without_a_copy():
    def fn(x, z):
        return both_in_place(x * 2, z).permute(0, 2, 3, 1).view(-1, 16)

    plan = plan_of(fn, *(x.permute(0, 3, 1, 2) for x in draw(2, 3, 3, 16)))
    names = {str(node.target) for node in plan.program.graph.nodes}
    assert "funcpar.add_relu.default" in names
    assert not any("clone" in name or "_to_copy" in name for name in names)


def test_a_spoiled_site_leaves_later_ones_alone():
    def fn(x, z):
        dropped = F.dropout(F.linear(x, z, z[0]), 1e-12)
        first = (dropped + z).tanh() * dropped  # The second use undoes bias_dropout_add, and frees the add.
        return sum_used_again(F.relu(first + x), z)

    assert dict(plan_of(fn, *draw(4, 4)).kernels) == {"add_relu": 1}
