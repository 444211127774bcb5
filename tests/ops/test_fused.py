"""What every fused op owes, against unfused eager PyTorch in float64. A new op joins by a row in `CASES`."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

from funcpar import ops, random
from funcpar.ops import dropout, operands

KEY, P = random.key(7), 0.3


def factors(x):
    """Dropout's factors on the PyTorch path; `test_dropout.py` checks that they are the right ones."""
    with ops.backend("torch"):
        ones = torch.ones(x.shape, dtype=torch.float64)
        return torch.ops.funcpar.bias_dropout_add(ones, None, None, KEY, P, 0).to(x.device)


def normalised(x):
    return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()


class Case(NamedTuple):
    fused: Callable
    eager: Callable
    operands: str  # "x" for one shaped like the activation, "c" for a vector.

    def make(self, shape, dtype=torch.float64, device="cpu", batch=()):
        shapes = [(*batch, *(shape if kind == "x" else shape[-1:])) for kind in self.operands]
        return tuple(torch.randn(size).to(device, dtype).requires_grad_() for size in shapes)


CASES = {
    "gelu_tanh": Case(ops.bias_gelu, lambda x, b: F.gelu(x + b, approximate="tanh"), "xc"),
    "gelu_exact": Case(lambda x, b: ops.bias_gelu(x, b, "none"), lambda x, b: F.gelu(x + b), "xc"),
    "bias_dropout_add": Case(
        lambda x, b, r: ops.bias_dropout_add(x, b, r, P, key=KEY),
        lambda x, b, r: r + (x + b) * factors(x),
        "xcx",
    ),
    "dropout_add": Case(
        lambda x, r: ops.bias_dropout_add(x, None, r, P, key=KEY), lambda x, r: r + x * factors(x), "xx"
    ),
    "add_relu": Case(ops.add_relu, lambda x, z: torch.relu(x + z), "xx"),
    "dropout": Case(
        lambda x: dropout.apply(x, None, None, KEY.to(x.device), P, 0), lambda x: x * factors(x), "x"
    ),
    "rms_norm": Case(lambda x, w: ops.rms_norm(x, w, 0.1), lambda x, w: normalised(x) * w, "xc"),
    "rms_norm_unscaled": Case(lambda x: ops.rms_norm(x, None, 0.1), normalised, "x"),
    "swiglu": Case(ops.swiglu, lambda gate, up: gate * gate.sigmoid() * up, "xx"),
    "geglu": Case(
        lambda gate, up: ops.swiglu(gate, up, "gelu_tanh"),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        "xx",
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


# One rounding of the result for 16-bit dtypes: more would show that they were not computed in float32.
TOLERANCE = {
    torch.float64: {"rtol": 1e-12, "atol": 1e-12},
    torch.float32: {"rtol": 1e-5, "atol": 2e-5},
    torch.float16: {"rtol": 2**-11, "atol": 2e-5},
    torch.bfloat16: {"rtol": 2**-8, "atol": 2e-5},
}


def check(case, args, cotangent=None):
    """Compares the result and every gradient with eager's in float64, and returns the result."""
    exact = [arg.detach().double().requires_grad_() for arg in args]
    y, wanted = case.fused(*args), case.eager(*exact)
    cotangent = torch.randn_like(y) if cotangent is None else cotangent
    found = y, *torch.autograd.grad(y, args, cotangent)
    for a, b in zip(found, (wanted, *torch.autograd.grad(wanted, exact, cotangent.double())), strict=True):
        assert_close(a.double(), b, equal_nan=True, **TOLERANCE[a.dtype])
    return y


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dtypes(case, device, dtype):
    assert check(case, case.make((3, 50, 65), dtype, device)).dtype == dtype


@pytest.mark.parametrize("shape", [(1,), (19,), (5, 1), (2, 2, 2, 3), (0, 4), (4, 0), (2, 0, 3)], ids=str)
def test_shapes(case, device, shape):
    check(case, case.make(shape, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_of_the_pytorch_path_cover_every_row(case, dtype, monkeypatch):
    monkeypatch.setattr(operands, "_CPU_BLOCK", 64 // torch.get_num_threads() + 1)
    check(case, case.make((31, 13), dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[0, :6, :10].T,
        lambda t: t[:, 1:8:2, 3:22:3],
        lambda t: t.transpose(0, 1),
        lambda t: t[0, :1].expand(5, -1),
    ],
    ids=["transposed", "sliced", "permuted", "expanded"],
)
def test_strides(case, device, view):
    def matrix():
        return view(torch.randn(2, 8, 24, dtype=torch.float64, device=device))

    vector = torch.randn(2 * matrix().shape[-1], dtype=torch.float64, device=device)[::2]
    check(case, [(matrix() if kind == "x" else vector).requires_grad_() for kind in case.operands], matrix())


def test_cotangent_of_a_sum_has_stride_zero(case, device):
    check(
        case,
        case.make((4, 9), device=device),
        torch.ones((), dtype=torch.float64, device=device).expand(4, 9),
    )


def test_backward_overwrites_nothing(case, device):
    args = case.make((4, 9), torch.float32, device)
    cotangent = torch.randn_like(args[0])
    before = [t.detach().clone() for t in (*args, cotangent)]
    y = case.fused(*args)
    first = [g.clone() for g in torch.autograd.grad(y, args, cotangent, retain_graph=True)]
    assert_close(torch.autograd.grad(y, args, cotangent), first, rtol=0, atol=0)
    both = torch.autograd.grad(case.fused(*args) + case.fused(*args), args, cotangent)
    assert_close(both, [2 * g for g in first], rtol=0, atol=0)
    assert_close((*args, cotangent), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("rms_norm")])
def test_nan_and_large_values(name, device, dtype):
    case = CASES[name]
    args = case.make((8, 4), dtype, device)
    with torch.no_grad():
        args[0][:, :3] = torch.tensor([torch.nan, 1e4, -1e4])
    y = check(case, args)
    assert y[:, 0].isnan().all()
    assert y[:, 1:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("rms_norm")])
def test_nan_stays_in_its_row_of_a_norm_and_squares_do_not_overflow(name, device, dtype):
    case = CASES[name]
    args = case.make((8, 4), dtype, device)
    with torch.no_grad():
        args[0][0, 0] = torch.nan
        args[0][1:, :2] = torch.tensor([1e4, -1e4])
    y = check(case, args)
    assert y[0].isnan().all()
    assert y[1:].isfinite().all()


@pytest.mark.parametrize(
    ("name", "dtypes", "result"),
    [
        ("gelu_tanh", (torch.bfloat16, torch.float32), torch.bfloat16),
        ("gelu_exact", (torch.float16, torch.float64), torch.float16),
        ("bias_dropout_add", (torch.bfloat16, torch.float32, torch.bfloat16), torch.bfloat16),
        ("bias_dropout_add", (torch.bfloat16, torch.float32, torch.float32), torch.float32),
        ("bias_dropout_add", (torch.float64, torch.bfloat16, torch.float16), torch.float64),
        ("dropout_add", (torch.bfloat16, torch.float16), torch.float32),
        ("rms_norm", (torch.bfloat16, torch.float32), torch.bfloat16),
        ("swiglu", (torch.float16, torch.float16), torch.float16),
        ("add_relu", (torch.bfloat16, torch.bfloat16), torch.bfloat16),
        ("add_relu", (torch.bfloat16, torch.float32), torch.float32),
        ("add_relu", (torch.float16, torch.bfloat16), torch.float32),
    ],
)
def test_mixed_dtypes_under_autocast(device, name, dtypes, result):
    case = CASES[name]
    args = tuple(
        a.detach().to(dtype).requires_grad_() for a, dtype in zip(case.make((9, 20), device=device), dtypes)
    )
    with torch.autocast(device.type, torch.bfloat16):
        assert check(case, args).dtype == result
        y, tangent = jvp(case.fused, args, args)
        assert y.dtype == tangent.dtype == vmap(case.fused)(*(a[None] for a in args)).dtype == result


def test_only_some_arguments_need_gradients(case):
    args = case.make((3, 5))
    for arg in args:
        others = [a if a is arg else a.detach() for a in args]
        assert_close(*(torch.autograd.grad(f(*others).square().sum(), arg) for f in (case.fused, case.eager)))


def test_gradcheck(case, device):
    args = case.make((2, 3), device=device)
    assert torch.autograd.gradcheck(case.fused, args, fast_mode=True)


def test_gradcheck_of_every_mode_and_order(case):
    args = case.make((2, 3))
    assert torch.autograd.gradcheck(case.fused, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(case.fused, args, check_fwd_over_rev=True, check_batched_grad=True)


def loss(f):
    return lambda *args: f(*args).sin().sum()


def every(args):
    return tuple(range(len(args)))


def dual(f, args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(a, a.cos()) for a in args))).tangent


def jvp_of_jvp(f, args):
    return jvp(lambda *a: jvp(loss(f), a, a)[1], args, args)


def third_derivative(f, args):
    return grad(lambda *a: grad(loss(grad(loss(f))))(*a).square().sum(), every(args))(*args)


FIRST_ORDER = {
    "grad": lambda f, args: grad(loss(f), every(args))(*args),
    "vjp": lambda f, args: vjp(f, *args)[1](args[0].cos()),
    "jvp": lambda f, args: jvp(f, args, tuple(a.cos() for a in args)),
}
TRANSFORMS = {
    "jvp_of_last": lambda f, args: jvp(lambda a: f(*args[:-1], a), args[-1:], args[-1:]),
    "dual": dual,
    "jacrev": lambda f, args: jacrev(f, every(args))(*args),
    "jacfwd": lambda f, args: jacfwd(f, every(args))(*args),
    "hessian": lambda f, args: hessian(loss(f), every(args))(*args),
    "jacrev_of_jacrev": lambda f, args: jacrev(jacrev(loss(f)), every(args))(*args),
    "jacrev_of_jacfwd": lambda f, args: jacrev(jacfwd(loss(f)), every(args))(*args),
    "jvp_of_jvp": jvp_of_jvp,
    "third_derivative": third_derivative,
}


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_transforms(case, device, name):
    args = case.make((2, 3), device=device)
    assert_close(FIRST_ORDER[name](case.fused, args), FIRST_ORDER[name](case.eager, args))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_transforms(case, name):
    args = case.make((2, 3))
    assert_close(TRANSFORMS[name](case.fused, args), TRANSFORMS[name](case.eager, args))


@pytest.mark.parametrize("shape", [(5,), (2, 5)], ids=str)
def test_vmap_over_each_argument(case, shape):
    single, batched = case.make(shape), [a.movedim(0, -1) for a in case.make(shape, batch=(3,))]
    for mapped in [*({i} for i in every(single)), set(every(single))]:
        args = [(batched if i in mapped else single)[i] for i in every(single)]
        dims = tuple(-1 if i in mapped else None for i in every(args))
        for transform in (
            lambda f, dims=dims: vmap(f, dims),
            lambda f, dims=dims: vmap(grad(loss(f), every(dims)), dims),
            lambda f, dims=dims: grad(loss(vmap(f, dims)), every(dims)),
        ):
            assert_close(transform(case.fused)(*args), transform(case.eager)(*args))


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def test_compile(case):
    torch.compiler.reset()
    compiled = torch.compile(case.fused, fullgraph=True, backend="aot_eager")
    for shape in (3, 5), (4, 9):  # The second is traced with symbolic sizes.
        check(case._replace(fused=compiled), case.make(shape))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_one_differentiable_op(case, strict):
    program = torch.export.export(Module(case.fused), case.make((3, 5)), strict=strict).run_decompositions({})
    assert sum(str(node.target).startswith("funcpar.") for node in program.graph.nodes) == 1
    check(case._replace(fused=program.module()), case.make((3, 5)))


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("gelu_tanh", [(6, 8), (8,)]),
        ("bias_dropout_add", [(2,)]),
        ("add_relu", [(6, 1)]),
        ("rms_norm", [(6, 8), (8,)]),
        ("swiglu", [(6, 8), (6, 8)]),
    ],
)
def test_what_is_kept_for_backward(name, kept):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        CASES[name].fused(*CASES[name].make((6, 8)))
    assert shapes == kept


def test_opcheck():
    x, bias, residual = CASES["bias_dropout_add"].make((3, 4), torch.float32)
    x, rows, cols = x.detach().T.contiguous().T.requires_grad_(), torch.tensor([5, 1, 9]), torch.arange(6, 10)
    for op, args in [
        (torch.ops.funcpar.bias_gelu, (x, bias, "tanh")),
        (torch.ops.funcpar.bias_gelu_backward, (residual, x, bias, "none")),
        (torch.ops.funcpar.bias_dropout_add, (x, bias, residual, KEY, P, 1, rows, cols)),
        (torch.ops.funcpar.bias_dropout_add, (x, None, None, KEY, 0.0, 1)),
        (torch.ops.funcpar.bias_dropout_add_backward, (x, KEY, P, 1, torch.float32, torch.float64, rows)),
        (torch.ops.funcpar.add_relu, (x, residual)),
        (torch.ops.funcpar.add_relu_backward, (x, torch.tensor([[5], [0], [14]], dtype=torch.uint8))),
        (torch.ops.funcpar.uniform, (KEY, [3, 4], torch.float64, 1, None, cols)),
        (torch.ops.funcpar.derive_key, (KEY, rows, 2**31)),
    ]:
        torch.library.opcheck(op.default, args)
