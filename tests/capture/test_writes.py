"""Writes that autograd's version counter misses, to tensors that a fusion or a constant relies on."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from funcpar import Mesh, P, shard


def through_data(x):
    x.data.mul_(-1)


def through_a_view_of_data(x):
    x.data[..., :1].add_(3)


def through_detach(x):
    x.detach().mul_(-1)


def under_no_grad(x):
    with torch.no_grad():
        x[..., 1:].neg_()


def add_relu(x, w, b, write):
    z = x * 2
    write("sum", s := x + z)
    write("operand", z)
    write("result", y := F.relu(s))
    return y * 1


def add_relu_in_place(x, w, b, write):
    s = x * 2
    early = s.data
    s += x
    write("sum", early)
    s.relu_()
    write("result", early)
    return s * 1


def bias_gelu(x, w, b, write):
    b = b * 1
    write("sum", h := F.linear(x, w, b))
    write("operand", b)
    y = F.gelu(h)
    write("saved", h)
    write("result", b)
    return y


def batch_norm(x, w, b, write):
    scale = w[0] * 1
    write("sum", h := F.batch_norm(x, None, None, scale, b, training=True))
    write("operand", scale)
    write("result", y := F.relu(h))
    return y * 1


def attention(x, w, b, write):
    q, k = x.view(1, 2, 4, 4), (x * 2)[:4].view(1, 1, 4, 4)
    cached = torch.cat([x.new_empty(0), k], -2)
    write("operand", k)
    write("saved", cached)
    write("sum", repeated := cached.repeat_interleave(2, 1))
    mask = torch.zeros(4, 4, dtype=x.dtype).masked_fill(torch.ones(4, 4).triu(1) > 0, -1e30)
    write("result", mask)
    return F.scaled_dot_product_attention(q, repeated, repeated, mask)


def outcome(fn, args):
    y = fn(*args)
    return y, torch.autograd.grad(y.sin().sum(), args, allow_unused=True)


@pytest.mark.parametrize("how", [through_data, through_a_view_of_data, through_detach, under_no_grad])
@pytest.mark.parametrize("pattern", [add_relu, add_relu_in_place, bias_gelu, batch_norm, attention])
def test_a_write_at_any_point_of_a_pattern(pattern, how):
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((8, 4), (4, 4), 4)]
    for point in "sum", "operand", "saved", "result":

        def fn(*args, point=point):
            return pattern(*args, lambda name, x: how(x) if name == point else None)

        try:
            expected = outcome(fn, args)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            continue
        assert_close(
            outcome(shard(fn, Mesh(a=2)), args), expected, msg=lambda text, at=point: f"{at}: {text}"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_negated_sum_is_rectified_to_zero(dtype):
    def fn(x, z):
        s = x + z
        s.data.mul_(-1)
        return F.relu(s)

    ones = torch.ones(4, 4, dtype=dtype)
    assert not shard(fn, Mesh(a=2))(ones, ones.clone()).any()


def test_a_write_before_a_backward_pass_inside_the_function():
    def loss(x):
        y = F.relu(x + x.sin())
        y.data.sub_(1).relu_()
        return (y * 2).sum()

    x = torch.randn(8, 4)
    assert_close(shard(torch.func.grad(loss), Mesh(a=2))(x), torch.func.grad(loss)(x))


def test_an_update_through_data_after_backward_costs_no_fusion():
    def step(x, w, b):
        (gradient,) = torch.autograd.grad(loss := F.gelu(F.linear(x, w, b)).sum(), b)
        b.data.sub_(gradient)
        return loss

    args = torch.randn(8, 4), torch.randn(4, 4), torch.randn(4, requires_grad=True)
    assert shard(step, Mesh(a=2)).plan(*args).kernels == {"bias_gelu": 1}


def test_a_constant_that_is_written_is_read_anew():
    def fn(x):
        count = torch.tensor(1.0)
        count.data.add_(2)
        return x * count.item()

    assert_close(shard(fn, Mesh(a=2))(torch.ones(2)), torch.full((2,), 3.0))


def test_a_write_inside_a_nested_sharded_function_reaches_its_argument():
    inner = shard(through_data, Mesh(a=2), in_specs=P("a"))

    def fn(x):
        inner(y := x * 2)
        return y

    assert_close(shard(fn, Mesh(a=2))(torch.ones(4)), torch.full((4,), -2.0))
