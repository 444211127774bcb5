"""After a warm-up, Triton's own launcher asks for nothing new: with a stand-in driver, and on a GPU."""

import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import funcpar
from funcpar import Mesh, P, ops
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.backends import use
from funcpar.triton_kernels import launch


@pytest.fixture(params=["stand_in", "gpu"])
def gpu(request, monkeypatch):
    """The device, the specialisations that missed Triton's cache, and how often a tile was timed."""
    is_real = request.param == "gpu"
    if is_real != torch.cuda.is_available():
        pytest.skip("needs a GPU" if is_real else "the GPU takes the stand-in's place")
    seen = SimpleNamespace(device="cuda" if is_real else "cpu", asked=set(), timings=0)
    do_bench = triton.testing.do_bench

    def on_miss(*, fn, key, **_):
        seen.asked.add((fn.name, key))
        return not is_real  # True has Triton skip the compilation, and the launch with it.

    def timed(start, **options):
        seen.timings += 1
        return do_bench(start, **options) if is_real else start() or 1 / seen.timings

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", on_miss)
    monkeypatch.setattr(triton.testing, "do_bench", timed)
    monkeypatch.setattr(launch, "_fastest", {})
    monkeypatch.setattr(launch, "_TUNE_FROM", 2**12)
    if not is_real:
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
        monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with use(launch.run_on_gpu):
        yield seen


@contextlib.contextmanager
def nothing_new(gpu):
    asked, timings = set(gpu.asked), gpu.timings
    assert timings > 0
    yield
    assert (gpu.asked - asked, gpu.timings) == (set(), timings)


class Block(torch.nn.Module):
    def __init__(self, width, p, approximate):
        super().__init__()
        self.p, self.approximate = p, approximate
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x):
        h = ops.bias_gelu(x @ self.up.weight.T, self.up.bias, self.approximate) @ self.down.weight.T
        x = ops.bias_dropout_add(h, self.down.bias, x, self.p, training=self.training)
        return ops.bias_dropout_add(ops.add_relu(h, h), None, x, self.p, training=self.training)


@pytest.mark.parametrize(
    ("dtype", "autocast", "width"), [(torch.float32, False, 65), (torch.bfloat16, True, 64)], ids=str
)
def test_the_first_step_compiles_and_tunes_nothing(gpu, dtype, autocast, width):
    funcpar.warmup(3, width, seq_length=40, dtype=dtype)
    with nothing_new(gpu):
        for p, approximate, frozen in (0.1, "tanh", ""), (0.9, "none", "bias"), (0.0, "tanh", "weight"):
            for mixed in {False, autocast}:
                stored = torch.float32 if mixed else dtype
                model = torch.nn.Sequential(*(Block(width, p, approximate) for _ in range(2)))
                model, x = model.to(gpu.device, stored), torch.randn(3, 40, width).to(gpu.device, stored)
                for name, parameter in model.named_parameters():
                    parameter.requires_grad_(name.rpartition(".")[2] != frozen)
                with torch.autocast(gpu.device, torch.bfloat16, enabled=mixed):
                    model(x).sum().backward()
                    model(x).square().mean().backward()
                    with torch.no_grad():
                        model.eval()(x)


def test_what_was_not_warmed_up_is_noticed(gpu):
    funcpar.warmup(2, 64, seq_length=64)
    x = torch.ones(128, 257, dtype=torch.float64, device=gpu.device)
    with pytest.raises(AssertionError, match="bias_gelu_forward"), nothing_new(gpu):
        ops.bias_gelu(x, x[0])


def test_a_sharded_functions_first_step_compiles_and_tunes_nothing(gpu):
    def loss(params, x):
        h = torch.nn.functional.gelu(torch.nn.functional.linear(x, *params[:2]))
        return (x + torch.nn.functional.dropout(torch.nn.functional.linear(h, *params[2:]), 0.1)).relu().sum()

    params = [torch.randn(size, device=gpu.device) for size in ((256, 64), 256, (64, 256), 64)]
    x = torch.randn(5, 64, 64, device=gpu.device)
    step = funcpar.shard(torch.func.grad(loss), Mesh(data=2, device=gpu.device), in_specs=(None, P("data")))
    step.warmup(params, x)
    with nothing_new(gpu):
        step(params, x)


def test_memory_random_state_and_grad_mode_are_as_before(gpu):
    def tensors():
        gc.collect()
        return {id(x): x for x in gc.get_objects() if type(x) is torch.Tensor}

    def state():
        if gpu.device != "cuda":
            return torch.get_rng_state().tolist()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(), torch.cuda.get_rng_state().tolist()

    held, before = tensors(), state()  # Holding them keeps a cache from freeing an earlier test's.
    with torch.inference_mode():
        funcpar.warmup(2, 32, seq_length=64)
        assert not torch.is_grad_enabled()
    assert tensors().keys() == held.keys()
    assert state() == before
    assert gpu.device == "cuda" or any("bias_gelu_backward" in name for name, _ in gpu.asked)


@pytest.mark.parametrize("backend", ["torch", "interpret"])
def test_without_a_compiler_nothing_is_allocated(backend):
    with ops.backend(backend):
        assert funcpar.warmup(2**20, 2**20) is None  # Petabytes.


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ArgumentError, "batch_size must be at least 1, but it is 0"),
        ({"vocab_size": -1}, ArgumentError, "vocab_size"),
        ({"hidden_size": 64.0}, ArgumentTypeError, "hidden_size must be an integer"),
        ({"seq_length": True}, ArgumentTypeError, "seq_length"),
        ({"dtype": torch.int32}, ArgumentTypeError, "dtype must be torch.float16"),
        ({"dtype": "float16"}, ArgumentTypeError, "dtype"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        funcpar.warmup(**{"batch_size": 2, "hidden_size": 64, **options})
