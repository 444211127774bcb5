"""`ops.batch_norm` against `F.batch_norm` in float64."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import funcpar
from funcpar import ops
from funcpar.ops import operands


class Form(NamedTuple):
    """One use of batch norm, as a function of `(x, weight, bias)` and maybe a residual."""

    training: bool
    relu: bool
    residual: bool

    def make(self, shape, dtype=torch.float64, device="cpu", batch=()):
        wide = torch.promote_types(dtype, torch.float32)
        kinds = [(shape, dtype), (shape[-1:], wide), (shape[-1:], wide), (shape, dtype)][: 3 + self.residual]
        return tuple(torch.randn(*batch, *size).to(device, kind).requires_grad_() for size, kind in kinds)

    def running(self, x, dtype):
        mean = torch.arange(x.shape[-1], device=x.device) % 8 / 8 - 0.5
        return mean.to(dtype), (mean + 1).to(dtype)

    def fused(self, x, weight, bias, residual=None):
        running = self.running(x, weight.dtype)
        return ops.batch_norm(
            x, weight, bias, *running, training=self.training, relu=self.relu, residual=residual
        )[0]

    def eager(self, x, weight, bias, residual=0):
        """Written out, since ATen's own second derivatives in forward mode are not all right."""
        rows = x.reshape(-1, x.shape[-1])
        mean, var = self.running(x, x.dtype)
        if self.training:
            mean = rows.mean(0)
            var = (rows - mean).square().mean(0)
        y = (x - mean) / (var + 1e-5).sqrt() * weight + bias + residual
        return y.relu() if self.relu else y


FORMS = {
    "plain": Form(True, False, False),
    "relu": Form(True, True, False),
    "add_relu": Form(True, True, True),
    "add": Form(True, False, True),
    "eval": Form(False, False, False),
    "eval_relu": Form(False, True, False),
    "eval_add_relu": Form(False, True, True),
}
MAIN = pytest.mark.parametrize("form", ["relu", "add_relu", "eval_relu"], indirect=True)


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


# One rounding of the result for 16-bit dtypes: more would show that they were not computed in float32.
TOLERANCE = {
    torch.float64: {"rtol": 1e-10, "atol": 1e-11},
    torch.float32: {"rtol": 2e-5, "atol": 5e-5},
    torch.float16: {"rtol": 2**-11, "atol": 2e-5},
    torch.bfloat16: {"rtol": 2**-8, "atol": 2e-5},
}


def check(form, args, cotangent=None, fused=None):
    """Compares the result and every gradient with the float64 ones, and returns the result."""
    exact = [arg.detach().double().requires_grad_() for arg in args]
    y, wanted = (fused or form.fused)(*args), form.eager(*exact)
    cotangent = torch.randn_like(y) if cotangent is None else cotangent
    found = y, *torch.autograd.grad(y, args, cotangent)
    for a, b in zip(found, (wanted, *torch.autograd.grad(wanted, exact, cotangent.double())), strict=True):
        assert_close(a.double(), b, equal_nan=True, **TOLERANCE[a.dtype])
    return y


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", ["", "w", "b", "wb"])
def test_is_pytorchs_batch_norm(device, training, affine):
    x, weight, bias = FORMS["plain"].make((3, 5, 4, 6), device=device)
    weight, bias = weight if "w" in affine else None, bias if "b" in affine else None
    running = FORMS["plain"].running(x, x.dtype)
    before, updated = [r.clone() for r in running], [r.clone() for r in running]
    y, *found = ops.batch_norm(x, weight, bias, *running, training=training, momentum=0.3, eps=0.1)
    wanted = F.batch_norm(x.movedim(-1, 1), *updated, weight, bias, training, 0.3, 0.1).movedim(1, -1)
    leaves, cotangent = [t for t in (x, weight, bias) if t is not None], torch.randn_like(x)
    assert_close((y, found), (wanted, updated), **TOLERANCE[torch.float64])
    assert_close(*(torch.autograd.grad(out, leaves, cotangent) for out in (y, wanted)))
    assert_close(running, before, rtol=0, atol=0)
    assert not any(r.requires_grad for r in found)


def test_training_needs_no_running_statistics(device):
    x = torch.randn(5, 3, device=device)
    y, *running = ops.batch_norm(x, None, None, None, None, training=True)
    assert_close(y, F.batch_norm(x, None, None, training=True))
    assert running == [None, None]


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((name, torch.bfloat16) for name in FORMS),
        *((name, dtype) for name in ("relu", "add_relu") for dtype in (torch.float16, torch.float32)),
    ],
    indirect=["form"],
    ids=str,
)
def test_dtypes(form, device, dtype):
    assert check(form, form.make((3, 50, 65), dtype, device)).dtype == dtype


def test_vectors_may_be_16_bits_too(device):
    form = FORMS["relu"]
    args = [arg.detach().bfloat16().requires_grad_() for arg in form.make((40, 9), device=device)]
    check(form, args)
    running = form.running(args[0], torch.bfloat16)
    _, mean, var = ops.batch_norm(*args, *running, training=True, momentum=1.0)
    assert_close((var, mean), [t.bfloat16() for t in torch.var_mean(args[0].double(), 0)])


@pytest.mark.parametrize(
    ("form", "shape"),
    [("add_relu", (1, 100, 100, 65)), ("relu", (700, 1)), ("add_relu", (2, 2, 2, 3)), ("relu", (2, 1100))],
    indirect=["form"],
    ids=str,
)
def test_any_channel_count(form, device, shape):
    check(form, form.make(shape, device=device))


@MAIN
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (2, 0, 3)], ids=str)
def test_empty(form, device, shape):
    x, weight, bias, *residual = args = form.make(shape, device=device)
    running = form.running(x, x.dtype)
    options = {"training": form.training, "relu": form.relu, "residual": residual[0] if residual else None}
    y, *updated = ops.batch_norm(x, weight, bias, *running, **options)
    assert y.shape == shape
    assert_close(updated, running, rtol=0, atol=0)
    assert_close(torch.autograd.grad(y.sum(), args), [torch.zeros_like(arg) for arg in args])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_of_the_pytorch_path_cover_every_row(form, dtype, monkeypatch):
    monkeypatch.setattr(operands, "_CPU_BLOCK", 160 // torch.get_num_threads() + 1)
    check(form, form.make((33, 13), dtype))


def test_a_large_mean_costs_no_precision(device):
    x = torch.randn(20_000, 2, device=device) + 10_001.3
    x[0, 1] = 0  # A shift by the first row alone would lose this channel.
    zeros = torch.zeros(2, device=device)
    y, mean, var = ops.batch_norm(x, None, None, zeros, zeros, training=True, momentum=1.0)
    assert_close(var.double(), x.double().var(0), rtol=1e-3, atol=0)
    assert_close(mean.double(), x.double().mean(0), rtol=0, atol=3e-3)
    assert_close(y.double(), F.batch_norm(x.double(), None, None, training=True), rtol=1e-3, atol=5e-3)


def fused_norm(x, weight, bias):
    return ops.batch_norm(x, weight, bias, None, None, training=True)[0]


def mapped_norm(x, weight, bias):
    return vmap(fused_norm, (0, None, None))(x[None], weight, bias)[0]


def atens_norm(x, weight, bias):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]


@pytest.mark.parametrize(
    ("norm", "is_sharded"), [(mapped_norm, False), (atens_norm, True)], ids=["formula", "rewrite"]
)
def test_a_constant_channel_gives_its_bias_and_no_gradient_to_its_weight(norm, is_sharded):
    def step(x, weight, bias, cotangent):
        y, pullback = vjp(norm, x, weight, bias)
        return y, pullback(cotangent)[1]

    if is_sharded:
        step = funcpar.shard(step, funcpar.Mesh(data=2))
    x, weight, bias = torch.full((64, 3), 100.0), torch.rand(3) + 0.5, torch.randn(3)
    y, dweight = step(x, weight, bias, torch.randn(64, 3) + 1)
    assert_close(y, bias.expand(64, 3))
    assert_close(dweight, torch.zeros(3))


@MAIN
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[0, :6, :10].T,
        lambda t: t[:, 1:8:2, 3:22:3],
        lambda t: t.transpose(0, 1),
        lambda t: t[0, :, :1].expand(-1, 5),
    ],
    ids=["transposed", "sliced", "permuted", "expanded"],
)
def test_strides(form, device, view):
    def matrix():
        return view(torch.randn(2, 8, 24, dtype=torch.float64, device=device))

    def vector():
        return torch.randn(2 * matrix().shape[-1], dtype=torch.float64, device=device)[::2]

    args = [matrix(), vector(), vector(), matrix()][: 3 + form.residual]
    check(form, [arg.requires_grad_() for arg in args], matrix())


def test_cotangent_of_a_sum_has_stride_zero(form, device):
    ones = torch.ones((), dtype=torch.float64, device=device).expand(4, 9)
    check(form, form.make((4, 9), device=device), ones)


@MAIN
def test_backward_overwrites_nothing(form, device):
    args = form.make((4, 9), torch.float32, device)
    cotangent = torch.randn_like(args[0])
    before = [t.detach().clone() for t in (*args, cotangent)]
    y = form.fused(*args)
    first = [g.clone() for g in torch.autograd.grad(y, args, cotangent, retain_graph=True)]
    assert_close(torch.autograd.grad(y, args, cotangent), first, rtol=0, atol=0)
    both = torch.autograd.grad(form.fused(*args) + form.fused(*args), args, cotangent)
    assert_close(both, [2 * g for g in first], rtol=0, atol=0)
    assert_close((*args, cotangent), before, rtol=0, atol=0)


def test_the_result_may_be_changed_in_place(form):
    args = form.make((4, 9))
    check(form, args, fused=lambda *args: form.fused(*args).mul_(2).div_(2))


@MAIN
@pytest.mark.parametrize(("argument", "place"), [(0, (3, 1)), (1, 1)], ids=["x", "weight"])
def test_nan_reaches_its_own_channel_only(form, device, argument, place):
    args = form.make((8, 4), torch.float16, device)
    with torch.no_grad():
        args[argument][place] = -torch.nan
    y = check(form, args)
    assert y[3, 1].isnan()
    assert y[:, [0, 2, 3]].isfinite().all()


@pytest.mark.parametrize("residual", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_changes_no_dtype(device, residual):
    form = FORMS["add_relu"]
    *args, z = form.make((9, 20), torch.bfloat16, device)
    args = (*args, z.detach().to(residual).requires_grad_())
    with torch.autocast(device.type, torch.bfloat16):
        assert check(form, args).dtype == residual
        y, tangent = jvp(form.fused, args, args)
        assert y.dtype == tangent.dtype == vmap(form.fused)(*(a[None] for a in args)).dtype == residual


def test_only_some_arguments_need_gradients(form):
    args = form.make((3, 5))
    for arg in args:
        others = [a if a is arg else a.detach() for a in args]
        assert_close(*(torch.autograd.grad(f(*others).sin().sum(), arg) for f in (form.fused, form.eager)))


def test_evaluation_differentiates_the_running_statistics():
    x, weight, bias = FORMS["eval"].make((3, 4))
    running = [r.requires_grad_() for r in FORMS["eval"].running(x, x.dtype)]

    def evaluate(*args):
        return ops.batch_norm(*args, training=False, relu=True)[0]

    assert torch.autograd.gradcheck(evaluate, (x, weight, bias, *running))
    assert torch.autograd.gradgradcheck(evaluate, (x, weight, bias, *running), fast_mode=True)


def test_gradcheck_of_every_mode_and_order(form):
    args = form.make((4, 2))
    assert torch.autograd.gradcheck(form.fused, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(form.fused, args, check_fwd_over_rev=True, check_batched_grad=True)


def loss(f):
    return lambda *args: f(*args).sin().sum()


def every(args):
    return tuple(range(len(args)))


def dual(f, args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(a, a.cos()) for a in args))).tangent


TRANSFORMS = {
    "grad": lambda f, args: grad(loss(f), every(args))(*args),
    "vjp": lambda f, args: vjp(f, *args)[1](args[0].cos()),
    "jvp": lambda f, args: jvp(f, args, tuple(a.cos() for a in args)),
    "dual": dual,
    "jacrev": lambda f, args: jacrev(f, every(args))(*args),
    "jacfwd": lambda f, args: jacfwd(f, every(args))(*args),
    "hessian": lambda f, args: hessian(loss(f), every(args))(*args),
    "jacrev_of_jacrev": lambda f, args: jacrev(jacrev(loss(f)), every(args))(*args),
    "jvp_of_jvp": lambda f, args: jvp(lambda *a: jvp(loss(f), a, a)[1], args, args),
    "third_derivative": lambda f, args: grad(loss(grad(loss(grad(loss(f))))), every(args))(*args),
}


@MAIN
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(form, name):
    args = form.make((4, 3))
    assert_close(TRANSFORMS[name](form.fused, args), TRANSFORMS[name](form.eager, args))


@MAIN
def test_grad_runs_on_every_backend(form, device):
    args = form.make((4, 3), device=device)
    assert_close(TRANSFORMS["grad"](form.fused, args), TRANSFORMS["grad"](form.eager, args))


@MAIN
def test_vmap_over_each_argument(form):
    single, batched = form.make((4, 5)), [a.movedim(0, -1) for a in form.make((4, 5), batch=(3,))]
    for mapped in [*({i} for i in every(single)), set(every(single))]:
        args = [(batched if i in mapped else single)[i] for i in every(single)]
        dims = tuple(-1 if i in mapped else None for i in every(args))
        for transform in (
            lambda f, dims=dims: vmap(f, dims),
            lambda f, dims=dims: vmap(grad(loss(f), every(dims)), dims),
            lambda f, dims=dims: grad(loss(vmap(f, dims)), every(dims)),
        ):
            assert_close(transform(form.fused)(*args), transform(form.eager)(*args))


def test_vmap_gives_each_sample_its_own_running_statistics():
    x, zeros = torch.randn(3, 6, 4), torch.zeros(4)
    _, mean, var = vmap(lambda x: ops.batch_norm(x, None, None, zeros, zeros, training=True, momentum=1.0))(x)
    assert_close((var, mean), torch.var_mean(x, 1))


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


@pytest.mark.parametrize("form", ["add_relu", "eval_relu"], indirect=True)
def test_compile(form):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: form.fused(*args), fullgraph=True, backend="aot_eager")
    for shape in (3, 5), (4, 9):  # The second is traced with symbolic sizes.
        check(form, form.make(shape), fused=compiled)


@MAIN
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_one_differentiable_op(form, strict):
    module = Module(lambda *args: form.fused(*args))
    program = torch.export.export(module, form.make((3, 5)), strict=strict).run_decompositions({})
    assert sum(node.target is torch.ops.funcpar.batch_norm.default for node in program.graph.nodes) == 1
    check(form, form.make((3, 5)), fused=program.module())


@pytest.mark.parametrize(("name", "mask"), [("plain", 0), ("relu", 0), ("add", 0), ("add_relu", 6 * 2)])
def test_backward_keeps_x_and_one_bit_for_a_residual(name, mask):
    args, kept = FORMS[name].make((6, 16)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        FORMS[name].fused(*args)
    assert sum(t.nbytes for t in kept if t.ndim > 1) == args[0].nbytes + mask


def test_opcheck():
    fused, (x, weight, bias, z) = torch.ops.funcpar, FORMS["add_relu"].make((5, 3), torch.float32)
    x = x.detach().T.contiguous().T.requires_grad_()
    moments = fused.batch_norm_statistics(x.detach(), 2, 12)
    count, mean, squares = moments
    norm = mean, squares, count, weight, bias, 1e-5
    mask = fused.batch_norm(x, z, *norm, True, None, 2, 12)[1]
    for op, args in [
        (fused.batch_norm_statistics, (x, 2, 12)),
        (fused.batch_norm_update, (moments, weight, bias, 0.1)),
        (fused.batch_norm, (x, z, *norm, True, None, 2, 12)),
        (fused.batch_norm, (x, None, mean, squares, None, None, None, 1e-5, False, None, 2, 12)),
        (fused.batch_norm_backward_sums, (z, x, mask, *norm, False, None, 2, 12)),
        (fused.batch_norm_backward, (z, x, moments[1:], *norm, True, None)),
    ]:
        torch.library.opcheck(op.default, args)


X, C = torch.zeros(2, 3), torch.ones(3)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": X.long()}, TypeError, "x must be float16"),
        ({"x": X[0, 0]}, ValueError, "at least one dimension"),
        ({"x": X[:1]}, ValueError, "more than one value"),
        ({"weight": C[:2]}, ValueError, r"weight must have shape \(3,\)"),
        ({"running_var": C.to("meta")}, ValueError, "running_var is on meta"),
        ({"residual": X.T}, ValueError, r"residual must have shape \(2, 3\)"),
        ({"running_mean": None}, ValueError, "both running_mean and running_var"),
        ({"running_mean": None, "running_var": None, "training": False}, ValueError, "Only in training"),
        ({"momentum": None}, TypeError, "momentum must be a number"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
        ({"group": 2}, TypeError, "must be a process group"),
    ],
)
def test_errors(changes, kind, message):
    call = functools.partial(
        ops.batch_norm, x=X, weight=C, bias=C, running_mean=C, running_var=C, training=True
    )
    with pytest.raises(kind, match=message) as caught:
        call(**changes)
    assert isinstance(caught.value, funcpar.Error)
