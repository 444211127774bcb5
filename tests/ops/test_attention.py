"""Attention with dropout on every backend, against the textbook formula in float64."""

import dataclasses
import functools
import math
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from funcpar import Mesh, random, strategies
from funcpar.core.hardware import PRESETS
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.attention import BACKWARD, FORWARD, attention, blockwise
from funcpar.ops.dropout_mask import DropoutMask, keep_mask

KEY, STREAM, SCALE = random.key(5), 3, 0.3
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    """One call. `mask` is a kind, and `mask_dims` names the dimensions along which it varies."""

    queries: int = 19
    keys: int = 19
    heads: int = 2
    key_heads: int = 2
    width: int = 16
    value_width: int = 16
    causal: bool = False
    mask: str | None = None
    mask_dims: str = "bqk"
    p: float = 0.25
    batch: int = 1
    window: int = 0
    document: int = 0
    """The length of the first sample's documents. Each further sample's are one longer."""

    def starts(self, device="cpu"):
        lengths = self.document + torch.arange(self.batch)[:, None]
        return (torch.arange(self.queries) // lengths * lengths).to(device) if self.document else None

    def make(self, dtype, device="cpu"):
        """`q`, `k` and `v` as a model has them, cut out of wider projections; the mask; and a cotangent."""
        generator = torch.Generator().manual_seed(0)

        def heads(count, length, width):
            projection = torch.randn(self.batch, length, 2, count, width, generator=generator)
            return projection.to(device, dtype)[:, :, 1].transpose(1, 2)

        q, k = heads(self.heads, self.queries, self.width), heads(self.key_heads, self.keys, self.width)
        v = heads(self.key_heads, self.keys, self.value_width)
        cotangent = heads(self.heads, self.queries, self.value_width)
        return q, k, v, self._mask(generator, dtype, device), cotangent

    def _mask(self, generator, dtype, device):
        if self.mask is None:
            return None
        sizes = dict(b=self.batch, h=self.heads, q=self.queries, k=self.keys)
        shape = [size if dim in self.mask_dims else 1 for dim, size in sizes.items()]
        noise = torch.randn(shape["bhqk".index(self.mask_dims[0]) :], generator=generator)
        # Some queries see nothing: the first ones under a causal mask, and one row of a full mask.
        noise[..., : self.keys // 2] = -1
        if "q" in self.mask_dims:
            noise[..., 1, :] = -1
        if self.mask == "bool":
            return (noise > -0.5).to(device)
        lowest = {"-inf": -math.inf, "min": torch.finfo(dtype).min}[self.mask]
        return noise.to(device, dtype).masked_fill((noise <= -0.5).to(device), lowest)


@functools.cache
def kept_weights(case):
    shape = case.batch, case.heads, case.queries, case.keys
    return keep_mask(DropoutMask(KEY, case.p, STREAM), shape).view(shape)


def textbook(q, k, v, mask, case):
    group = case.heads // case.key_heads
    shared = torch.arange(case.heads) // group
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k[:, shared]) * SCALE
    if mask is not None:
        scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask.double())
    if case.causal:
        scores = scores + (torch.arange(case.keys) <= torch.arange(case.queries)[:, None]).double().log()
    keys, queries = torch.arange(case.keys), torch.arange(case.queries)[:, None]
    if case.window:
        scores = scores + (queries - keys < case.window).double().log()
    if case.document:
        scores = scores + (keys >= case.starts()[:, None, :, None]).double().log()
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
    return torch.einsum("bhqk,bhke->bhqe", weights * kept_weights(case) / (1 - case.p), v[:, shared])


def fused(q, k, v, mask, case):
    key = KEY.to(q.device) if case.p else None
    return attention(
        q, k, v, mask, key, case.p, STREAM, case.causal, SCALE, case.window, case.starts(q.device)
    )


def result_and_gradients(function, q, k, v, mask, cotangent, case):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*inputs, mask, case)
    return out.detach(), *torch.autograd.grad(out, inputs, cotangent)


def check(case, dtype, device="cpu"):
    args = case.make(dtype, device)
    found = result_and_gradients(fused, *args, case)
    exact = [x if x is None else x.cpu().double() if x.is_floating_point() else x.cpu() for x in args]
    for name, x, wanted in zip(
        ("out", "dq", "dk", "dv"), found, result_and_gradients(textbook, *exact, case)
    ):
        assert x.dtype == dtype
        error = (x.cpu().double() - wanted).abs().max()
        assert error <= TOLERANCES[dtype] * max(wanted.abs().max(), 1), name


CASES = {
    "plain": Case(batch=2),
    "causal, grouped": Case(causal=True, heads=4, key_heads=2),
    "causal, more keys": Case(queries=5, causal=True, key_heads=1),
    "causal, more queries": Case(keys=5, causal=True, width=5, value_width=24),
    "causal with padding": Case(causal=True, mask="bool", mask_dims="bk", batch=2),
    "a mask for each head": Case(mask="bool", mask_dims="hqk", key_heads=1),
    "additive": Case(mask="-inf", mask_dims="qk"),
    "a row of the lowest number": Case(mask="min"),
    "one of everything": Case(1, 1, 1, 1, 1, 1, causal=True, p=0.01),
    "no dropout": Case(p=0, mask="bool"),
    "a window": Case(causal=True, window=5, p=0, heads=4),
    "a window of one, with dropout": Case(causal=True, window=1),
    "documents": Case(causal=True, document=4, p=0, batch=2, value_width=8),
    "everything hides": Case(causal=True, window=6, document=7, p=0, batch=2, mask="bool", mask_dims="bk"),
    "too wide for the kernel": Case(3, 3, width=264),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, device):
    check(CASES[name], torch.float32, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(dtype, device):
    check(Case(causal=True, key_heads=1, mask="-inf", width=24), dtype, device)


@pytest.mark.parametrize("scores", [1, 800])
def test_the_pytorch_paths_blocks_of_grouped_heads(scores, monkeypatch):
    monkeypatch.setitem(blockwise._SCORES, "cpu", scores)
    check(Case(batch=2, heads=6, key_heads=3, mask="bool", mask_dims="bhqk"), torch.float64)


@pytest.mark.parametrize(
    ("window", "document", "p"), [(0, 0, 0.25), (70, 0, 0), (0, 200, 0), (90, 280, 0.25)]
)
def test_stripes_of_a_long_sequence(window, document, p, device):
    """These lengths make several tiles on every path, of which some are skipped."""
    case = Case(530, 530, heads=1, key_heads=1, causal=True, p=p, window=window, document=document)
    q, k, v, _, grad = case.make(torch.float32, device)
    exact = [x.cpu().double() for x in (q, k, v)]
    for own in torch.arange(530), torch.cat([torch.arange(20, 290), torch.arange(500, 520)]):
        cotangent = torch.zeros_like(exact[0]).index_copy(2, own, grad.cpu().double()[:, :, own])
        out, dq, dk, dv = result_and_gradients(textbook, *exact, None, cotangent, case)
        at, key = own.to(device), KEY.to(device) if p else None
        starts = case.starts(device)[:, at] if document else None
        positions = at if len(own) < 530 else None
        args = q[:, :, at], k, v, None, key, p, STREAM, True, SCALE, at, window, starts, positions
        results = FORWARD.op(*args)
        found = [x.cpu().double() for x in (results[0], *BACKWARD.op(grad[:, :, at], *results, *args))]
        assert_close(found, [out[:, :, own], dq[:, :, own], dk, dv], rtol=1e-4, atol=1e-4)


def test_a_piece_has_the_mask_of_its_rows(device):
    case = Case(heads=4, causal=True)
    q, k, v, _, grad = case.make(torch.float32, device)
    rows = torch.arange(4 * 19, device=device).view(1, 4, 19) + 2**33

    def run(at, shared):
        args = q[at], k[shared], v[shared], None, KEY.to(device), 0.5, STREAM, True, SCALE, rows[at].flatten()
        out, stats = FORWARD.op(*args)
        return out, stats, *BACKWARD.op(grad[at], out, stats, *args)

    at, shared = (slice(None), slice(2, 4)), (slice(None), slice(1, 2))
    out, stats, dq, dk, dv = run(..., ...)
    assert_close(run(at, shared), (out[at], stats[at], dq[at], dk[shared], dv[shared]))
    kept = keep_mask(DropoutMask(KEY, 0.5, STREAM, rows.cpu().flatten()), (4 * 19, 19)).view(1, 4, 19, 19)
    assert torch.equal(out[:, :, 0, 0].cpu() != 0, kept[:, :, 0, 0] == 1)


def test_stats_are_the_highest_score_and_weight(device):
    q, k, v, mask, _ = Case(mask="-inf").make(torch.float32, device)
    _, stats = FORWARD.op(q, k, v, mask, KEY.to(device), 0.5, STREAM, False, SCALE, None)
    scores = q @ k.mT * SCALE + mask
    wanted = torch.stack([scores.amax(-1), scores.softmax(-1).amax(-1)], 2)
    assert_close(stats, wanted.nan_to_num(nan=0, neginf=0))


def test_results_lie_in_memory_as_their_operands_do():
    case = Case(key_heads=2, heads=4, batch=2)
    q, k, v, _, cotangent = case.make(torch.float32)
    assert all(
        x.transpose(1, 2).is_contiguous() for x in result_and_gradients(fused, q, k, v, None, cotangent, case)
    )
    dense = [x.contiguous() for x in (q, k, v)]
    assert all(x.is_contiguous() for x in result_and_gradients(fused, *dense, None, cotangent, case))


def test_any_strides(device):
    case = Case(mask="bool")
    q, k, v, mask, cotangent = case.make(torch.float32, device)
    k, cotangent = k[:, :1].expand_as(k), cotangent[:1, :1, :1, :1].expand_as(cotangent)
    args = q.mT.contiguous().mT, k, v.repeat_interleave(2, 3)[..., ::2], mask.mT.contiguous().mT, cotangent
    wanted = result_and_gradients(fused, *(x.contiguous() for x in args), case)
    assert_close(result_and_gradients(fused, *args, case), wanted)


@pytest.mark.parametrize("case", [Case(batch=0), Case(queries=0), Case(keys=0), Case(p=1.0)])
def test_nothing_to_attend_to_gives_zeros(case, device):
    q, k, v, _, cotangent = args = case.make(torch.float32, device)
    wanted = [torch.zeros_like(x) for x in (cotangent, q, k, v)]
    assert_close(list(result_and_gradients(fused, *args, case)), wanted, rtol=0, atol=0)


def test_nan_stays_in_its_query(device):
    case = Case(causal=True)
    q, k, v, _, _ = case.make(torch.float32, device)
    q[0, 1, 7, 3] = math.nan
    spoiled = fused(q, k, v, None, case).isnan()
    assert spoiled[0, 1, 7].all() and spoiled.sum() == case.value_width


def _second_derivative(f, q, k, v, mask):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    first = torch.autograd.grad(f(*inputs, mask).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def _loss(f):
    return lambda *args: f(*args).square().sum()


TRANSFORMS = {
    "double backward": _second_derivative,
    "grad of the mask": lambda f, *args: torch.func.grad(_loss(f), (0, 3))(*args),
    "jvp": lambda f, q, k, v, mask: torch.func.jvp(lambda k: f(q, k, v, mask), (k.clone(),), (k.cos(),)),
    "jacrev": lambda f, *args: torch.func.jacrev(f, 1)(*args),
    "hessian": lambda f, *args: torch.func.hessian(_loss(f))(*args),
    "vmap of grad": lambda f, q, *args: torch.vmap(lambda q: torch.func.grad(_loss(f), 2)(q, *args))(
        torch.stack([q, -q])
    ),
    "grad of vmap": lambda f, q, *args: torch.func.grad(_loss(torch.vmap(lambda q: f(q, *args))))(
        torch.stack([q, -q])
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    case = Case(3, 4, heads=4, width=2, value_width=3, causal=True, mask="-inf", mask_dims="bk", batch=2)
    args = case.make(torch.float64)[:4]
    kept_weights(case)  # It is drawn with NumPy, which cannot run under a transform.
    found, wanted = (TRANSFORMS[name](lambda *xs, f=f: f(*xs, case), *args) for f in (fused, textbook))
    assert_close(found, wanted)


def test_heads_that_form_no_groups_are_refused():
    case = Case(heads=3)
    with pytest.raises(ArgumentError, match="3 query heads, which 2 key or value heads do not divide"):
        fused(*case.make(torch.float32)[:4], case)


def test_a_mask_of_integers_is_refused():
    q, k, v, mask, _ = Case(mask="bool").make(torch.float32)
    with pytest.raises(ArgumentTypeError, match="boolean or floating-point"):
        fused(q, k, v, mask.long(), Case())


@pytest.mark.parametrize(("keys", "share"), [(8192, 1 / 2), (4096, 3 / 4), (16384, 1 / 4)])
def test_a_causal_call_is_priced_by_the_scores_below_the_diagonal(keys, share):
    q, k = (torch.empty(8, 8, length, 64, device="meta") for length in (8192, keys))

    def seconds(causal):
        args = q, k, k, None, KEY.to("meta"), 0.1, STREAM, causal, SCALE, None
        hardware = dataclasses.replace(PRESETS["h100"], attention_ramp=0)
        return strategies(FORWARD.op, Mesh(a=1, hardware=hardware), *args)[0].compute.forward

    assert seconds(True) / seconds(False) == pytest.approx(share, rel=0.02)


def test_opcheck():
    q, k, v, mask, grad = Case(3, 4, heads=4, mask="bool", batch=2).make(torch.float32)
    args = q.requires_grad_(), k, v, mask, KEY, 0.25, STREAM, True, SCALE, None
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(FORWARD.op, args, test_utils=checks)
    results = [x.detach() for x in FORWARD.op(*args)]
    torch.library.opcheck(BACKWARD.op, (grad, *results, *args), test_utils=checks)
