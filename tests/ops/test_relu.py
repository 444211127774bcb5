"""What is particular to `add_relu`. `test_fused.py` has its transforms."""

import pytest
import torch
from torch.testing import assert_close

from funcpar import ops
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops import operands
from funcpar.ops.backends import use


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fn(*(arg.requires_grad_() for arg in args))
    return [(t.dtype, t.untyped_storage().nbytes()) for t in saved]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(), (100, 1), (2, 5, 7, 7), (3, 65), (4, 16)], ids=str)
def test_one_bit_is_kept_for_each_element(shape, compiled):
    torch.compiler.reset()
    fn = torch.compile(ops.add_relu, fullgraph=True, backend="aot_eager") if compiled else ops.add_relu
    x = torch.randn(shape)
    assert saved_by(fn, x, torch.randn(shape)) == [(torch.uint8, -(-x.numel() // 8))]


@pytest.mark.parametrize("dtype", operands.DTYPES, ids=str)
@pytest.mark.parametrize("extremes", [[torch.nan, -torch.nan, torch.inf], []], ids=["nan", "no_nan"])
def test_special_values_have_eagers_results_and_gradients(device, dtype, extremes):
    least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    values = [*extremes, -torch.inf, 0.0, -0.0, 1.0, -1.0, least, -least]
    triples = torch.cartesian_prod(*[torch.tensor(values, dtype=torch.float64)] * 3)
    x, z, cotangent = (column.contiguous().to(device, dtype).requires_grad_() for column in triples.T)
    found, wanted = (
        (y, *torch.autograd.grad(y, (x, z), cotangent)) for y in (ops.add_relu(x, z), torch.relu(x + z))
    )
    assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [16, 5])
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (2, 0, 3, 1)], ids=["channels_last", "other"])
def test_dense_layouts_are_neither_copied_nor_changed(order, channels):
    interpreter = pytest.importorskip("funcpar.triton_kernels.interpreter")
    x, z, cotangent = (torch.randn(2, 3, 4, channels).permute(order).requires_grad_() for _ in range(3))
    addresses = {}

    def run(launch):
        addresses.update({name: tensor.data_ptr() for name, tensor in launch.tensors.items()})
        interpreter.interpret(launch)

    with use(run):
        y = ops.add_relu(x, z)
        (dx,) = torch.autograd.grad(y, x, cotangent)
    tensors = {"x": x, "z": z, "out": y, "grad": cotangent, "dx": dx}
    assert {name: addresses[name] for name in tensors} == {name: t.data_ptr() for name, t in tensors.items()}
    assert y.stride() == dx.stride() == x.stride()
    assert_close((y, dx), (torch.relu(x + z), cotangent * (x + z > 0)))


@pytest.mark.parametrize("n_cols", [16, 13])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "sliced"])
@pytest.mark.parametrize("threads", [1, 4])
def test_blocks_of_the_pytorch_path_cover_every_bit(n_cols, step, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(operands, "_CPU_BLOCK", 50)
    x, z, cotangent = (torch.randn(31 * step, n_cols)[::step].requires_grad_() for _ in range(3))
    y = torch.ops.funcpar.add_relu(x, z)[0]
    assert torch.equal(y, torch.relu(x + z))
    assert torch.equal(torch.autograd.grad(y, x, cotangent)[0], cotangent * (y > 0))


def test_operands_in_different_layouts(device):
    x, z = torch.randn(2, 8, 3, 3, device=device), torch.randn(2, 3, 3, 8, device=device).permute(0, 3, 1, 2)
    for pair in (x, z), (z, x), (z[:1].expand_as(z), z):
        y, wanted = ops.add_relu(*pair), torch.relu(pair[0] + pair[1])
        assert torch.equal(y, wanted)
        assert y.stride() == wanted.stride()


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("shape", [(8, 8), (3, 5)], ids=str)
def test_the_result_may_be_changed_in_place(shape, grad_mode):
    x, weight = (torch.randn(shape).T.requires_grad_() for _ in range(2))
    with torch.set_grad_enabled(grad_mode):
        y = ops.add_relu(x, x)
    y.mul_(weight).sum().backward()
    assert_close(weight.grad, torch.relu(2 * x))


def test_export_with_a_dynamic_last_dimension():
    class Module(torch.nn.Module):
        def forward(self, x, z):
            return ops.add_relu(x, z)

    dims = {1: torch.export.Dim("n", min=3)}
    program = torch.export.export(
        Module(), (torch.ones(3, 16), torch.ones(3, 16)), dynamic_shapes=(dims, dims)
    )
    x, z = torch.randn(2, 3, 13)
    assert torch.equal(program.module()(x, z), torch.relu(x + z))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.add_relu(X, X[0]), ArgumentError, r"z must have shape \(2, 3\), but it has \(3,\)"),
        (lambda: ops.add_relu(X, 1.0), ArgumentTypeError, "z must be a tensor"),
        (lambda: ops.add_relu(X.int(), X), ArgumentTypeError, "x must be float16.*int32"),
        (lambda: ops.add_relu(X, X.to("meta")), ArgumentError, "x is on cpu, but z is on meta"),
        (lambda: torch.ops.funcpar.add_relu(X, X[:1]), ArgumentError, "one shape"),
        (lambda: torch.ops.funcpar.add_relu_backward(X, X.to(torch.uint8)), ArgumentError, "not the mask"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
