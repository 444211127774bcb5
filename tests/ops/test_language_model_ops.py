"""The forms of the norms, `swiglu`, `rope` and `cross_entropy` that do not fit `test_fused.py`."""

import math
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

from funcpar import ops
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops import gated, layer_norm, loss, norm, operands, rotary
from tests.ops.test_fused import FIRST_ORDER, TRANSFORMS, normalised

TARGET = torch.tensor([[0, -100, 4], [2, 2, 1]])


class Case(NamedTuple):
    """Two forms of a function, each of which returns one tensor."""

    fused: Any
    eager: Any
    shapes: list

    def make(self, dtype=torch.float64, device="cpu"):
        return tuple(torch.randn(shape).to(device, dtype).requires_grad_() for shape in self.shapes)


def turned(x, cos, sin):
    """Rotates feature `i` with feature `i + width / 2`, one pair at a time."""
    half, features = cos.shape[-1] // 2, list(x.unbind(-1))
    for i in range(half):
        j = i + half
        features[i] = x[..., i] * cos[..., i] - x[..., j] * sin[..., i]
        features[j] = x[..., j] * cos[..., j] + x[..., i] * sin[..., j]
    return torch.stack(features, -1)


def as_complex_product(x, cos, sin):
    pairs = x[..., :4].unflatten(-1, (2, 2))
    real, imaginary = pairs[..., 0], pairs[..., 1]
    product = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    return torch.cat([product.flatten(-2), x[..., 4:]], -1)


def rope_case(table_shape):
    def fused(q, k, cos, sin):
        return torch.cat(ops.rope(q.transpose(1, 2), k, cos, sin), 1)

    def eager(q, k, cos, sin):
        tables = [table.unsqueeze(-3) for table in (cos, sin)]
        return torch.cat([turned(q.transpose(1, 2), *tables), turned(k, *tables)], 1)

    return Case(fused, eager, [(2, 3, 3, 4), (2, 1, 3, 4), table_shape, table_shape])


def loss_case(cap=None, **options):
    def fused(logits):
        target = TARGET.to(logits.device)
        if cap is None:
            return ops.cross_entropy(logits, target, **options)
        return loss.loss_of(logits, target, -100, "none", 0.0, cap)

    def eager(logits):
        logits = logits if cap is None else cap * (logits / cap).tanh()
        return F.cross_entropy(logits.mT, TARGET.to(logits.device), **options)

    return Case(fused, eager, [(2, 3, 5)])


CASES = {
    "residual": Case(
        lambda x, r, w: torch.stack(ops.rms_norm(x, w, 0.1, residual=r)),
        lambda x, r, w: torch.stack([normalised(x + r) * w, x + r]),
        [(2, 3), (2, 3), (3,)],
    ),
    "offset_on_heads": Case(
        lambda x, w: norm.normalise(x.transpose(0, 1), w, 0.1, 1.0, x.dtype),
        lambda x, w: normalised(x.transpose(0, 1)) * (1 + w),
        [(2, 2, 3), (3,)],
    ),
    "layer_norm": Case(
        lambda x, w, b: layer_norm.layer_norm(x, w, b, 0.1, x.dtype),
        lambda x, w, b: normalised(x - x.mean(-1, keepdim=True)) * w + b,
        [(2, 2, 3), (3,), (3,)],
    ),
    "halves": Case(
        lambda x: gated.of_halves(x, "gelu", False), lambda x: x[:, :3] * F.gelu(x[:, 3:]), [(2, 6)]
    ),
    "rope": rope_case((2, 3, 4)),
    "partial_rope": rope_case((3, 2)),
    "interleaved_rope": Case(
        lambda x, cos, sin: rotary.SINGLE(x, cos, sin, 4, True, False, True, x.dtype),
        as_complex_product,
        [(2, 2, 3, 5), (1, 1, 3, 2), (1, 1, 3, 2)],
    ),
    "mean_loss": loss_case(),
    "smoothed_loss": loss_case(label_smoothing=0.3, reduction="sum"),
    "capped_loss": loss_case(cap=1.5, reduction="none"),
}
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def check(case, args, tolerance=1e-12):
    """Compares the result and every gradient with eager's in float64."""
    exact = [arg.detach().double().requires_grad_(arg.requires_grad) for arg in args]
    y, wanted = case.fused(*args), case.eager(*exact)
    cotangent = torch.randn_like(y)
    found = y, *torch.autograd.grad(y, [x for x in args if x.requires_grad], cotangent)
    expected = wanted, *torch.autograd.grad(wanted, [x for x in exact if x.requires_grad], cotangent.double())
    assert_close([x.double() for x in found], list(expected), rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes(case, device, dtype):
    check(case, case.make(dtype, device), TOLERANCE[dtype])


def test_any_strides_and_only_one_gradient(case, device, monkeypatch):
    monkeypatch.setattr(operands, "_CPU_BLOCK", 1)
    with_gaps = [torch.stack([x, x], -1)[..., 0].detach() for x in case.make(device=device)]
    check(case, [with_gaps[0].requires_grad_(), *with_gaps[1:]])


def test_gradcheck_of_every_mode_and_order(case):
    args, options = case.make(), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(case.fused, args, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(case.fused, args, check_fwd_over_rev=True, **options)


def test_transforms(case):
    args = case.make()
    transforms = (
        FIRST_ORDER["grad"],
        FIRST_ORDER["jvp"],
        TRANSFORMS["hessian"],
        TRANSFORMS["third_derivative"],
    )
    for transform in transforms:
        assert_close(transform(case.fused, args), transform(case.eager, args))
    batch = [torch.stack([x, x.cos()]) for x in args]
    per_sample = [vmap(grad(lambda *xs, f=f: f(*xs).sin().sum()))(*batch) for f in (case.fused, case.eager)]
    assert_close(*per_sample)


@pytest.mark.parametrize("name", ["residual", "rope", "smoothed_loss"])
def test_compile(name):
    torch.compiler.reset()
    case = CASES[name]
    args = case.make()
    if name == "rope":
        args = *args[:2], *(table.detach() for table in args[2:])
    check(case._replace(fused=torch.compile(case.fused, fullgraph=True, backend="aot_eager")), args)


def test_a_vocabulary_of_several_tiles_with_masked_classes_and_nan(device):
    logits = torch.randn(20, 1100, dtype=torch.float64) * 30 + 1e4
    logits[0, :1024], logits[1], logits[2, 7], logits[3, 1099] = -math.inf, -math.inf, math.nan, math.inf
    target = torch.randint(1024, 1099, (20,), device=device)
    case = Case(
        lambda x: ops.cross_entropy(x, target, reduction="none"),
        lambda x: F.cross_entropy(x, target, reduction="none"),
        [],
    )
    check(case, [logits.to(device).requires_grad_()], 1e-10)


def test_rows_of_several_strips_with_nan_and_no_eps(device):
    x = torch.randn(150, 5, dtype=torch.float64, device=device)
    case = Case(lambda x, w: ops.rms_norm(x, w, 0), lambda x, w: F.rms_norm(x, (5,), w, 0), [])
    check(case, [x.requires_grad_(), x[0].detach().clone().requires_grad_()])
    with_nan = x.detach().index_fill(0, torch.tensor([3], device=device), math.nan)
    check(case, [with_nan.requires_grad_(), x[0].detach()])


def test_results_keep_the_order_of_transposed_heads_and_rope_keeps_only_its_tables():
    q, table = torch.randn(2, 5, 3, 8, requires_grad=True).transpose(1, 2), torch.randn(5, 8)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        rotated, _ = ops.rope(q, q, table, table)
    assert kept == [40, 40]
    (gradient,) = torch.autograd.grad(rotated, q, torch.ones(q.shape))
    assert rotated.stride() == gradient.stride() == ops.rms_norm(q, None).stride() == q.stride()


def test_16_bit_logits_give_a_float32_loss_and_are_left_as_they_were():
    logits = torch.randn(2, 3, 5).bfloat16().requires_grad_()
    before, value = logits.detach().clone(), ops.cross_entropy(logits, TARGET)
    value.backward()
    assert_close(value, F.cross_entropy(before.float().mT, TARGET))
    assert torch.equal(logits, before)
    assert ops.cross_entropy(logits, TARGET * 0 - 100).isnan()


X = torch.ones(2, 3, 5)
HEADS = torch.ones(2, 2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.rms_norm(X, torch.ones(3)), ArgumentError, r"weight must have shape \(5,\)"),
        (lambda: ops.rms_norm(X, None, residual=X[0]), ArgumentError, "residual must have shape"),
        (lambda: ops.rms_norm(X, None, -1), ArgumentError, "eps must be"),
        (lambda: ops.swiglu(X, X[0]), ArgumentError, "gate has shape .* up must have"),
        (lambda: ops.swiglu(X, X.half()), ArgumentTypeError, "Cast one"),
        (lambda: ops.swiglu(X, X, "relu"), ArgumentError, "activation must be"),
        (lambda: ops.rope(X, X, X, X), ArgumentError, r"\[batch, heads, length, depth\]"),
        (lambda: ops.rope(HEADS, HEADS, X, X), ArgumentError, "even width of at most 4"),
        (lambda: ops.rope(HEADS.long(), HEADS, X, X), ArgumentTypeError, "q must be float16"),
        (lambda: ops.cross_entropy(X, TARGET.float()), ArgumentTypeError, "int64 classes"),
        (lambda: ops.cross_entropy(X.mT, TARGET), ArgumentError, "classes last"),
        (lambda: ops.cross_entropy(X, TARGET, reduction="avg"), ArgumentError, "reduction must be"),
        (lambda: ops.rms_norm(X, None, X), ArgumentTypeError, "it is a tensor. Did you mean residual="),
        (lambda: ops.cross_entropy(X, TARGET, label_smoothing=2), ArgumentError, "from 0 to 1"),
        (
            lambda: ops.cross_entropy(X, TARGET + 1),
            IndexError,
            "is out of bounds. The logits have 5",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
