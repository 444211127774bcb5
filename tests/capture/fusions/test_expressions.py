"""The patterns that read a tensor's expression: norms, gates, rotations and losses, in many spellings."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P

MESH = Mesh(a=2)
TARGET = torch.tensor([0, 3, -100, 7, 7, 1])


def operands(dtype=torch.float64):
    """Heads as attention takes them, a weight, and two tables."""
    x = torch.randn(2, 3, 2, 8).transpose(1, 2)
    return [each.to(dtype) for each in (x, torch.randn(8), torch.randn(3, 8), torch.randn(3, 8))]


def kernels_of(fn, dtype=torch.float64, tolerance=1e-10):
    """The plan's fused ops, once the results and the gradients have been compared with eager's."""

    def step(x, w, cos, sin):
        def loss(x, w):
            y = fn(x * 1.5, w, cos, sin)
            return y.double().sin().sum(), y

        return torch.func.grad(loss, (0, 1), has_aux=True)(x, w)

    args, sharded = operands(dtype), funcpar.shard(step, MESH, in_specs=(P("a"), None, None, None))
    assert_close(sharded(*args), step(*args), rtol=tolerance, atol=tolerance)
    plan = sharded.plan(*args)
    assert not plan.fallbacks
    return dict(plan.kernels)


def variance(x):
    return x.pow(2).mean(-1, keepdim=True) + 1e-3


def half_turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rope_by_halves(x, w, cos, sin):
    first, second, cos, sin = x[..., :4], x[..., 4:], cos[:, :4], sin[:, :4]
    return torch.cat([cos * first - sin * second, first * sin + second * cos], -1)


def rope_by_neighbours(x, w, cos, sin):
    pairs, angles = x.transpose(1, 2).unflatten(-1, (4, 2)), cos.view(3, 1, 4, 2)
    even = pairs[..., 0] * angles[..., 0] - pairs[..., 1] * angles[..., 1]
    odd = pairs[..., 1] * angles[..., 0] + pairs[..., 0] * angles[..., 1]
    return torch.stack([even, odd], -1).flatten(3)


def rope_as_complex(x, w, cos, sin):
    turns = torch.complex(cos[:, :4], sin[:, :4])
    return torch.view_as_real(torch.view_as_complex(x.reshape(2, 2, 3, 4, 2)) * turns).flatten(-2)


def partial_rope(x, w, cos, sin):
    head, rest = x.split([6, 2], -1)
    return torch.cat([head * cos[:, :6] + half_turn(head) * sin[:, :6], rest], -1)


def written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gate_of_halves(x, w, cos, sin):
    up, gate = (x @ w.outer(w)).chunk(2, -1)
    return up * F.silu(gate)


def logits(x, w):
    return (x[0] * w).reshape(6, 8)


def dense(x):
    return x.contiguous()


FUSED = {
    "rms_norm": [
        lambda x, w, *_: w * (x * torch.rsqrt(variance(x))),
        lambda x, w, *_: x / variance(x).sqrt(),
        lambda x, w, *_: (x * w) * (1e-3 + (x * x).sum(3, keepdim=True) / 8) ** -0.5,
        lambda x, w, *_: (1 / torch.sqrt(x.square().mean(-1, True))) * (1 + w) * x,
        lambda x, w, *_: F.rms_norm(dense(x), (8,), w),
        lambda x, w, *_: x * (x.pow(2).mean(-1) + 1e-3).rsqrt()[..., None] * w,
        lambda x, w, *_: x / (x.pow(2).mean(-1) + 1e-3).unsqueeze(3).sqrt(),
        lambda x, w, *_: x * (x.pow(2).mean(-1)[..., None] + 1e-3).rsqrt(),
    ],
    "swiglu": [
        lambda x, w, *_: F.silu(dense(x)) * dense(x + w),
        lambda x, w, *_: (gate := dense(x)) * dense(x + w) * torch.sigmoid(gate),
        lambda x, w, *_: dense(x + w) * written_gelu(dense(x)),
        lambda x, w, *_: F.gelu(dense(x)).mul(dense(x + w)),
        gate_of_halves,
    ],
    "rope": [
        lambda x, w, cos, sin: x * cos + half_turn(x) * sin,
        lambda x, w, cos, sin: sin * half_turn(head := x[0]) + cos * head,
        rope_by_halves,
        rope_by_neighbours,
        rope_as_complex,
        partial_rope,
        lambda x, w, cos, sin: x * cos - half_turn(x) * sin,
        lambda x, w, cos, sin: x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin,
    ],
    "cross_entropy": [
        lambda x, w, *_: F.cross_entropy(logits(x, w), TARGET, label_smoothing=0.2),
        lambda x, w, *_: F.cross_entropy(
            ((x[0] * w) / 2).tanh().mul(2).reshape(6, 8), TARGET, reduction="none"
        ),
        lambda x, w, *_: F.nll_loss(logits(x, w).log_softmax(-1), TARGET, reduction="sum"),
        lambda x, w, *_: F.cross_entropy(logits(x, w).view(2, 3, 8).mT, TARGET.view(2, 3)),
    ],
}


@pytest.mark.parametrize(("name", "number"), [(name, i) for name in FUSED for i in range(len(FUSED[name]))])
def test_spellings(name, number):
    assert kernels_of(FUSED[name][number]) == {name: 1}


def without_gradient_of_the_variance(x, *_):
    with torch.no_grad():
        scale = variance(x).rsqrt()
    return x * scale


def changed_between(x, *_):
    x = x.clone()
    scale = variance(x + 0).rsqrt()
    return x.add_(1) * scale


def reads_the_scale(x, *_):
    scale = variance(x).rsqrt()
    return x * scale + scale


def hooked(x, w, *_):
    activated = F.silu(dense(x))
    activated.register_hook(lambda gradient: gradient * 2)
    return activated * dense(x + w)


def hooked_afterwards(x, w, cos, sin):
    turned = half_turn(x)
    y = x * cos + turned * sin
    turned.register_hook(lambda gradient: gradient * 2)
    return y


NEAR_MISSES = [
    lambda x, *_: x * variance(x).rsqrt().detach(),
    lambda x, *_: x * (x.pow(2).mean(-2, keepdim=True) + 1e-3).rsqrt(),
    lambda x, *_: x * (x.pow(2).sum(-1, keepdim=True) + 1e-3).rsqrt(),
    lambda x, *_: x * variance(x + 1).rsqrt(),
    lambda x, *_: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3),
    lambda x, *_: x * variance(x).sqrt(),
    lambda x, w, *_: (square := w.outer(w)) * (square.pow(2).mean(-1) + 1e-3).rsqrt(),
    lambda x, w, *_: (square := w.outer(w)) * (square.pow(2).mean(-1) + 1e-3).rsqrt().unsqueeze(0),
    without_gradient_of_the_variance,
    changed_between,
    reads_the_scale,
    lambda x, w, *_: F.silu(x) * w,
    lambda x, w, *_: dense(x) * torch.sigmoid(dense(x * 1.7)) * dense(x + w),
    hooked,
    lambda x, w, cos, sin: x * cos + half_turn(x + 1) * sin,
    lambda x, w, cos, sin: x * cos + torch.cat([x[..., 4:], x[..., :4]], -1) * sin,
    lambda x, w, cos, sin: x * cos + half_turn(x) * (sin * w),
    hooked_afterwards,
    lambda x, w, *_: F.cross_entropy(logits(x, w), TARGET, weight=w.detach().abs()),
]


@pytest.mark.parametrize("number", range(len(NEAR_MISSES)))
def test_a_near_miss_is_left_alone(number):
    assert kernels_of(NEAR_MISSES[number]) == {}


def llamas_norm(x, w, *_):
    wide = x.float()
    return w * (wide * variance(wide).rsqrt()).to(x.dtype)


def keeps_the_wide_copy(x, w, *_):
    wide = x.float()
    return ((wide * variance(wide).rsqrt()) * w + wide).to(x.dtype)


def writes_the_input_afterwards(x, w, *_):
    return x.add_(llamas_norm(x, w))


def test_casts():
    assert kernels_of(llamas_norm, torch.bfloat16, 0.1) == {"rms_norm": 1}
    assert kernels_of(keeps_the_wide_copy, torch.bfloat16, 0.1) == {"rms_norm": 1}
    kernels_of(writes_the_input_afterwards, torch.bfloat16, 0.1)
    assert kernels_of(llamas_norm) == {}  # Only the same ops give float32's rounding errors again.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_split_vocabulary_is_neither_gathered_nor_copied(dtype):
    def loss(logits):
        return F.cross_entropy((3 * torch.tanh(logits / 3)).float().view(6, 8), TARGET, label_smoothing=0.1)

    step, x = torch.func.grad_and_value(loss), torch.randn(2, 3, 8).to(dtype)
    sharded = funcpar.shard(step, Mesh(a=3), in_specs=(P(None, None, "a"),))
    assert_close(sharded(x), step(x), rtol=0.02 if dtype == torch.bfloat16 else 1e-5, atol=1e-3)
    graph = sharded.plan(x).timeline.tasks.graph
    large = [node for node in graph.nodes if not node.is_view and node.call.out.numel == x.numel()]
    assert [node.call.op for node in large] == [torch.ops.funcpar.logit_summary_backward.default]
    with pytest.raises(IndexError, match="Target 8 is out of bounds"):
        funcpar.shard(F.cross_entropy, MESH, in_specs=(P(None, "a"), None))(x[0], torch.tensor([0, 8, 1]))


@pytest.mark.parametrize("weight", [None, torch.arange(8.0)])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_classes_may_be_bytes(loss, weight):
    step = torch.func.grad_and_value(lambda x, classes: loss(x, classes, weight))
    args = torch.randn(6, 8), TARGET.clamp(min=0).byte()
    assert_close(funcpar.shard(step, MESH)(*args), step(*args))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, cos, sin: x[..., 2:6].tanh(),
        lambda x, cos, sin: x * cos + half_turn(x) * sin,
        lambda x, cos, sin: funcpar.ops.rope(x, x, cos, sin)[0],
        lambda x, cos, sin: funcpar.ops.swiglu(*(x * 2).chunk(2, -1)),
        lambda x, cos, sin: F.cross_entropy(x[0].reshape(6, 8), TARGET),
        lambda x, cos, sin: torch.func.grad(F.cross_entropy)(x[0].reshape(6, 8), TARGET),
    ],
)
def test_forward_mode_goes_through_slices(fn):
    def step(x, w, cos, sin):
        return torch.func.jvp(lambda x: fn(x, cos, sin), (x,), (x.cos(),))

    args = operands()
    assert_close(funcpar.shard(step, MESH)(*args), step(*args))


def test_a_returned_intermediate_is_not_cut_off_from_the_loss():
    def model(x):
        capped = 3 * torch.tanh(x / 3)
        return F.cross_entropy(capped.float(), TARGET), capped

    sharded, x = funcpar.shard(model, MESH), torch.randn(6, 8).requires_grad_()
    assert dict(sharded.plan(x).kernels) == {"cross_entropy": 1}
    with pytest.raises(funcpar.Error, match="computed from it inside"):
        torch.autograd.grad(*sharded(x))


@pytest.mark.parametrize("mesh", [Mesh(a=1), MESH])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "edit",
    [lambda x: x.div_(2), lambda x: x.data.mul_(5), lambda x: x.detach().view(torch.uint8).numpy().fill(0)],
)
def test_returned_logits_may_be_changed_before_backward(mesh, dtype, edit):
    def model(x):
        logits = x * 2
        return F.cross_entropy(logits.float(), TARGET), logits

    x, found = torch.randn(6, 8).to(dtype).requires_grad_(), []
    for function in funcpar.shard(model, mesh), model:
        loss, logits = function(x)
        edit(logits)
        found.append((torch.autograd.grad(loss, x), logits.detach()))
    assert_close(*found)


@pytest.mark.parametrize("mesh", [Mesh(a=1), MESH])
@pytest.mark.parametrize("from_numpy", [False, True])
@pytest.mark.parametrize("edit", [lambda x: x.detach().div_(2), lambda x: x.data.mul_(5)])
@pytest.mark.parametrize(
    "fn",
    [lambda x: F.cross_entropy(x, TARGET), lambda x: llamas_norm(x, x.new_ones(8)).float().sin().sum()],
    ids=["loss", "norm"],
)
def test_an_argument_that_eager_does_not_save_may_be_changed_before_backward(mesh, from_numpy, edit, fn):
    values, found = torch.randn(6, 8).half(), []
    for function in funcpar.shard(fn, mesh), fn:
        x = torch.from_numpy(values.numpy().copy()) if from_numpy else values.clone()
        loss = function(x.requires_grad_())
        edit(x)
        found.append((torch.autograd.grad(loss, x), x.detach()))
    assert_close(*found, rtol=0.01, atol=0.01)


def test_a_norms_weight_must_not_be_changed_before_backward():
    norm, x = torch.nn.RMSNorm(8), torch.randn(6, 8).requires_grad_()
    loss = funcpar.shard(norm, MESH)(x).sum()
    norm.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_backward_reads_returned_logits_without_a_copy(monkeypatch):
    def model(x):
        logits = x * 2
        return F.cross_entropy(logits, TARGET), logits

    def note_address(out, logits, *others):
        addresses.append(logits.data_ptr())

    addresses = []
    monkeypatch.setattr(funcpar.ops.loss.BACKWARD, "_blockwise", note_address)
    loss, logits = funcpar.shard(model, Mesh(a=1))(torch.randn(6, 8).requires_grad_())
    loss.backward()
    assert addresses == [logits.data_ptr()]


@pytest.mark.parametrize(
    ("dtype", "fn"),
    [
        (torch.float32, lambda x, w, *_: (x * variance(x).rsqrt()).bfloat16().float() * w),
        (torch.float32, lambda x, w, *_: F.silu(x.contiguous()).bfloat16().float() * x.contiguous()),
        (torch.float64, lambda x, w, *_: F.rms_norm(x.contiguous().float(), (8,)).double() * w),
    ],
)
def test_a_rounding_that_the_model_asks_for_stays(dtype, fn):
    args = operands(dtype)
    assert_close(funcpar.shard(fn, MESH)(*args), fn(*args), rtol=1e-12, atol=1e-6 * (dtype == torch.float32))


def test_a_result_without_a_cotangent_gives_no_gradient_through_a_merged_op():
    def model(x, w, cos, sin, k):
        total = x * 2 + x
        return total, llamas_norm(total, w), *(each * cos + half_turn(each) * sin for each in (x, k))

    x, w, cos, sin = operands(torch.float32)
    leaves = [each.contiguous().requires_grad_() for each in (x, w, x * 2)]
    args = *leaves[:2], cos, sin, leaves[2]
    for position in range(4):
        losses = [each(*args)[position].square().sum() for each in (funcpar.shard(model, MESH), model)]
        assert_close(*(torch.autograd.grad(loss, leaves, allow_unused=True) for loss in losses))
