"""A prepared call gives Triton's launcher the kernel, grid, stream and arguments of an ordinary one."""

import contextlib
import functools
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import funcpar
from funcpar import Mesh, P, ops
from funcpar.ops.attention import attention
from funcpar.ops.backends import use
from funcpar.ops.prepared import KERNELS, PreparedCall
from funcpar.triton_kernels import launch
from tests.lower.view_chains import random_views
from tests.mock_gpu.counters import on_mock
from tests.mock_gpu.values import without_values

fused = torch.ops.funcpar
WIDTH = 64

pytestmark = pytest.mark.filterwarnings("ignore:This mesh is simulated")


class Launches(list):
    """What Triton's C function was given. `bound` counts the launches that took the ordinary way to it."""

    bound = 0


LAUNCHES = Launches()  # One for all tests, because a replay outlives its test and holds on to the spy.


def spy(start, *args):
    def plain(x):
        is_for_hooks = isinstance(x, triton.knobs.HookChain | triton.compiler.LazyDict)
        return x.data_ptr() if isinstance(x, torch.Tensor) else None if is_for_hooks else x

    LAUNCHES.append([torch.cuda.current_device(), *map(plain, tree_leaves(args))])
    start(*args)


@pytest.fixture
def launches(counters, monkeypatch):
    """On the bare card. Each is the device, the grid, the stream, the kernel, and then its arguments."""
    launcher_of, bind = triton.compiler.CompiledKernel.run.fget, triton.JITFunction.run

    def spied_on(kernel):
        launcher = launcher_of(kernel)
        if not isinstance(launcher.launch, functools.partial):
            monkeypatch.setattr(launcher, "launch", functools.partial(spy, launcher.launch))
        return launcher

    def counted(*args, **kwargs):
        LAUNCHES.bound += 1
        return bind(*args, **kwargs)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "run", property(spied_on))
    monkeypatch.setattr(triton.JITFunction, "run", counted)
    with without_values():
        yield LAUNCHES


def observed(launches, function, args):
    """A call's launches and results, with each address that the call allocated replaced by a name."""
    launches.clear()
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    given = [x.untyped_storage() for x in args if isinstance(x, torch.Tensor)]
    scratch = []

    def name(value):
        if type(value) is not int or value < 2**40:
            return type(value), value
        if any(0 <= value - storage.data_ptr() < storage.nbytes() for storage in given):
            return value
        for at, x in enumerate(results):
            if 0 <= value - x.untyped_storage().data_ptr() < x.untyped_storage().nbytes():
                return "result", at, value - x.data_ptr()
        if value not in scratch:
            scratch.append(value)
        return "scratch", scratch.index(value)

    calls = [[*call[:6], *map(name, call[6:])] for call in launches]
    return calls, [(x.shape, x.stride(), x.dtype, x.device) for x in results]


def assert_prepared_like_ordinary(launches, op, function, args):
    with use(launch.run_on_gpu):
        op(*args)  # Tuning launches too.
        expected = observed(launches, op, args)
    assert expected[0]
    for _ in range(3):  # The last is a replay.
        bound = launches.bound
        assert observed(launches, function, args) == expected
    assert launches.bound == bound


def site_of(op, args):
    def with_constants(*operands):
        tensors = iter(operands)
        return op(*(next(tensors) if isinstance(x, torch.Tensor) else x for x in args))

    prepared = PreparedCall(with_constants)
    return lambda *given: prepared.call(*(x for x in given if isinstance(x, torch.Tensor)))


class FusedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in KERNELS:
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def empty(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16)


def test_every_fused_op_of_a_training_step(launches):
    x, bias = empty(4, 16, WIDTH).requires_grad_(), empty(WIDTH).requires_grad_()
    norm, key = funcpar.nn.BatchNorm2d_NHWC(WIDTH).cuda(), funcpar.random.key(0).cuda()
    with FusedCalls() as mode:
        y = ops.bias_dropout_add(ops.bias_gelu(x, bias), bias, x, 0.1)
        heads = y.view(4, 16, 2, 32).transpose(1, 2)
        y = attention(heads, heads, heads, None, key, 0.1, 3, True, 0.125).transpose(1, 2).flatten(2)
        fused.uniform(key, [16, WIDTH], torch.float32, 4)
        norm(ops.add_relu(y, x)[None]).backward(empty(1, 4, 16, WIDTH))
    assert len({op for op, _ in mode.calls}) == 14
    with torch.no_grad():
        for op, args in mode.calls:
            assert_prepared_like_ordinary(launches, op, op, args)
            assert_prepared_like_ordinary(launches, op, site_of(op, args), args)


@pytest.mark.parametrize("in_plan", [False, True])
def test_operands_may_change_between_calls(launches, in_plan):
    op, whole, bias = fused.bias_gelu.default, empty(64 * WIDTH * 2 + 8), empty(WIDTH)
    function = site_of(op, (whole, bias, "tanh")) if in_plan else op
    dense, misaligned, moved = (whole[start : start + 64 * WIDTH].view(64, WIDTH) for start in (0, 1, 8))
    with_gaps = whole[: 128 * WIDTH].view(64, 2 * WIDTH)[:, WIDTH:]
    for x in (dense, misaligned, moved, with_gaps, dense[:32], dense):
        assert_prepared_like_ordinary(launches, op, function, (x, bias, "tanh"))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert_prepared_like_ordinary(launches, op, function, (dense, bias, "tanh"))
    assert launches[0][4] == stream.cuda_stream != torch.cuda.current_stream().cuda_stream
    assert_prepared_like_ordinary(launches, op, function, (dense.to("cuda:1"), bias.to("cuda:1"), "tanh"))
    assert launches[0][0] == 1 != torch.cuda.current_device()


def test_one_tensor_as_two_operands_does_not_tie_them(launches):
    op, x, z = fused.add_relu.default, empty(64, WIDTH), empty(64, WIDTH)
    site = site_of(op, (x, x))
    for args in ((x, x), (x, z), (z, x)):
        assert_prepared_like_ordinary(launches, op, site, args)


def test_a_call_that_copies_an_operand_is_not_replayed(launches, counters):
    op, args = fused.bias_gelu.default, (empty(64, WIDTH), empty(2 * WIDTH)[::2], "tanh")
    for function in (op, site_of(op, args)):
        for _ in range(3):
            before = counters.read()
            function(*args)
            assert (counters.read() - before).launches == 2


def sharded_block(size, **options):
    key = funcpar.random.key(0)

    def block(x, bias):
        return ops.bias_dropout_add(ops.bias_gelu(x, bias), bias, x, 0.1, key=key)

    function = funcpar.shard(
        block, Mesh(data=size), in_specs=(P("data"), P()), out_specs=P("data"), **options
    )
    return functools.partial(function, empty(64, WIDTH), empty(WIDTH))


def test_a_plan_replays_pieces_at_their_global_rows(launches):
    step = sharded_block(2)
    step()
    found = []
    for context in (contextlib.nullcontext(), use(launch.run_on_gpu)):
        launches.clear()
        launches.bound = 0
        with context:
            step()
        global_rows = [dropout[-9] for dropout in launches[1::2]]
        found.append((launches.bound, global_rows))
    assert len(set(global_rows)) == 2
    assert found == [(0, global_rows), (4, global_rows)]


def between_random_views(seed):
    before, between, *after = (random_views(seed * 5 + number) for number in range(5))

    def function(x):
        y = ops.rms_norm(before(x * 2), None)
        normalised, total = ops.rms_norm(between(y), None, residual=between(y))
        return tuple(views(each) for views, each in zip(after, (normalised, total, y)))

    return function


@pytest.mark.parametrize("seed", range(6))
def test_views_around_a_fused_op_keep_their_values(seed):
    function, x = between_random_views(seed), torch.randn(2, 4, 8, device="cuda")
    sharded = funcpar.shard(function, Mesh(data=1))
    for _ in range(2):
        torch.testing.assert_close(sharded(x), function(x))


@pytest.mark.parametrize("seed", range(6))
def test_views_around_a_fused_op_are_replayed_with_it(launches, seed):
    sharded, args = funcpar.shard(between_random_views(seed), Mesh(data=1)), (empty(2, 4, 8),)

    def shapes_and_launches():
        calls, results = observed(launches, sharded, args)
        return [[x for x in call if not (type(x) is tuple and x[0] == "scratch")] for call in calls], results

    with use(launch.run_on_gpu):
        expected = shapes_and_launches()
    for _ in range(3):
        assert shapes_and_launches() == expected


def test_blocks_share_a_recording_at_every_length(launches):
    def blocks(x, weight):
        for _ in range(4):
            x = ops.rms_norm(x, weight)
        return x

    sharded, ordinary_launches = funcpar.shard(blocks, Mesh(data=1)), []
    for length in 8, 9, 10, 10:
        launches.clear()
        launches.bound = 0
        sharded(empty(length, WIDTH), empty(WIDTH))
        ordinary_launches.append((launches.bound, len(launches)))
    assert ordinary_launches == [(1, 4), (1, 4), (1, 4), (0, 4)]


def test_compiled_code_calls_prepared_launches(launches):
    step = sharded_block(1, compile=True)
    for _ in range(3):
        launches.clear()
        bound = launches.bound
        step()
    assert (len(launches), launches.bound) == (2, bound)


def test_whatever_watches_a_plan_still_sees_its_ops(launches):
    step = sharded_block(1)
    for _ in range(2):
        step()
    launches.clear()
    with ops.backend("torch"):
        step()
    with use((described := []).append):
        step()
    assert (len(launches), len(described)) == (0, 2)

    with FusedCalls() as mode:
        step()
    assert [op for op, _ in mode.calls] == [fused.bias_gelu.default, fused.bias_dropout_add.default]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step()
    assert Counter(event.name for event in profiler.events())["funcpar::bias_gelu"] == 1

    hook = (heard := []).append
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        step()
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert len(heard) == 2


@pytest.mark.skipif(on_mock(), reason="the mock's values come from the interpreter, which is never replayed")
def test_replays_have_the_bits_of_ordinary_launches():
    def loss(x, bias):
        heads = ops.bias_gelu(x, bias).view(4, 16, 2, 32).transpose(1, 2)
        y = attention(heads, heads, heads, None, key, 0.1, 3, True, 0.125).transpose(1, 2).flatten(2)
        return ops.add_relu(ops.bias_dropout_add(y, bias, x, 0.1, key=key), x).sum()

    key = funcpar.random.key(0).cuda()
    step = funcpar.shard(torch.func.grad(loss, (0, 1)), Mesh(data=2), in_specs=(P("data"), P()))
    for _ in range(3):
        x, bias = empty(4, 16, WIDTH).normal_(), empty(WIDTH).normal_()
        with use(launch.run_on_gpu):
            expected = step(x, bias)
        torch.testing.assert_close(step(x, bias), expected, rtol=0, atol=0)


WITHOUT_COMPILER = """
import warnings, torch, funcpar
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).cuda(), torch.randn(4, 8).cuda()
sharded = funcpar.shard(model, funcpar.Mesh(data=1))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(sharded(x), model(x))
assert sharded.plan(x).kernels["bias_gelu"] == 1
assert ["needs a C compiler" in str(warning.message) for warning in caught] == [True], caught
try:
    with funcpar.ops.backend("triton"):
        sharded(x)
except funcpar.Error as error:
    print(error)
"""


def test_without_a_c_compiler_the_pytorch_path_serves_with_one_warning(tmp_path):
    environment = os.environ | {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER], env=environment, capture_output=True, text=True, timeout=300
    )
    assert ran.returncode == 0, ran.stderr
    assert "The backend 'triton' cannot run here" in ran.stdout
