"""A steady step launches no more than eager's, and never waits for the card."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from funcpar.triton_kernels import launch
from tests.mock_gpu.values import without_values
from tests.mock_gpu.world import as_rank_0_of

pytestmark = pytest.mark.filterwarnings("ignore:This mesh is simulated")


@pytest.fixture(params=["simulated", "rank 0 of 2"])
def mesh(request, counters):
    """On the bare card."""
    with without_values() if request.param == "simulated" else as_rank_0_of(2):
        yield Mesh(data=1 if request.param == "simulated" else 2, device="cuda")


def steady_counts(counters, step):
    for _ in range(2):
        step()
    before = counters.read()
    step()
    return counters.read() - before


def ordinary_loop(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_gpt2_launches_no_more_than_eager_and_every_kernel_is_prepared(counters, monkeypatch):
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, n_positions=16, vocab_size=96)
    batch, optimizer = torch.zeros(4, 16, dtype=torch.int64, device="cuda"), funcpar.optim.adamw()

    def loss(model):
        return model(batch, labels=batch, use_cache=False).loss

    def train_step(params, state):
        def of_params(params):
            return loss(lambda *args, **kwargs: torch.func.functional_call(model, params, args, kwargs))

        return optimizer.update(params, torch.func.grad(of_params)(params), state)

    def whole_step():
        held[:] = sharded(*held)

    with without_values():
        model = transformers.GPT2LMHeadModel(config).to("cuda", torch.bfloat16)
        params = {name: x.detach().clone() for name, x in model.named_parameters()}
        held = [params, optimizer.init(params)]
        sharded = funcpar.shard(train_step, Mesh(data=1), donate_argnums=(0, 1))
        module = funcpar.shard_module(copy.deepcopy(model), Mesh(data=1), (batch,), {"labels": batch})
        eager = steady_counts(counters, ordinary_loop(model, loss))
        for step in (whole_step, ordinary_loop(module, loss)):
            counted = steady_counts(counters, step)
            assert 0 < counted.launches <= eager.launches
            assert counted.syncs == counted.pageable_copies == 0
            with monkeypatch.context() as patches:
                patches.setattr(launch, "start_on_gpu", lambda launch: pytest.fail(f"{launch.kernel}"))
                step()


TABLE, NUMBER = torch.linspace(0, 1, 8), torch.tensor(2.0)


def with_host_values(x):
    """Each way in which a number on the host reaches an op on the card."""
    y = x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=x.device) + TABLE.to(x.device) * NUMBER
    y = y + torch.arange(8, device="cpu").to(x.device, x.dtype)
    y = y.masked_fill(x > 1, NUMBER).masked_fill(x < -1, torch.tensor(-3))
    y = y.index_fill(-1, torch.tensor([-1, 2], device=x.device), NUMBER)
    y[x.abs() < 0.2] = 5.0
    y[:, x[0] > 0.5] = NUMBER
    y[x[:, 0] > 1] = 7.0
    y[0, 1] = 3.0
    y[:, [3, 4]] = 4.0
    return y


def test_numbers_from_the_host_have_eagers_values():
    x = torch.randn(8, 8).cuda()
    for function in (with_host_values, torch.func.grad(lambda x: with_host_values(x).square().sum())):
        assert_close(funcpar.shard(function, Mesh(data=2), in_specs=P("data"))(x), function(x))


def test_a_whole_step_never_waits(counters, mesh):
    def train_step(params, state, x, lr):
        def loss(params):
            y = torch.nn.functional.rrelu(with_host_values(x @ params["w"]), training=True)
            return y[torch.randperm(8, device=y.device)].square().mean()

        optimizer = funcpar.optim.adamw(lambda step: lr * torch.tensor(0.5) ** step)
        grads, _ = funcpar.optim.clip_by_global_norm(torch.func.grad(loss)(params), 1.0)
        return optimizer.update(params, grads, state)

    def step():
        batch = funcpar.from_local(torch.randn(8 // mesh.size, 8), mesh, P("data"))
        held[:] = sharded(*held, batch, torch.tensor(0.1))

    params = {"w": torch.randn(8, 8)}
    held = [params, funcpar.optim.adamw().init(params)]
    sharded = funcpar.shard(train_step, mesh, donate_argnums=(0, 1))
    counted = steady_counts(counters, step)
    assert counted.launches > 0
    assert counted.syncs == counted.pageable_copies == 0


def test_comparing_batches_on_the_card_never_waits(counters, mesh):
    total, batch = funcpar.shard(torch.sum, mesh), torch.ones(1024, 1024, device="cuda")
    counted = steady_counts(counters, lambda: total(batch + 1))
    assert counted.launches > 0
    assert counted.syncs == counted.pageable_copies == 0


def test_a_modules_step_never_waits(counters, mesh):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.RReLU()).cuda()
    model = funcpar.shard_module(model, mesh, torch.randn(8, 8))
    counted = steady_counts(counters, ordinary_loop(model, lambda model: model(torch.randn(8, 8)).sum()))
    assert counted.launches > 0
    assert counted.syncs == counted.pageable_copies == 0


@pytest.mark.parametrize("pinned", [False, True])
def test_the_card_never_reads_the_callers_memory(pinned):
    """So a loader may refill its buffer as soon as the call returns."""
    sources = []

    class Uploads(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy) and result.is_cuda:
                sources.append(args[0])
            return result

    weight, batch = torch.ones(8, device="cuda"), torch.arange(8.0)
    batch = batch.pin_memory() if pinned else batch
    scaled = funcpar.shard(torch.mul, Mesh(data=1))
    for context in (contextlib.nullcontext(), Uploads()):
        with context:
            result = scaled(weight, batch)
    batch.zero_()
    assert [(x.is_pinned(), x.data_ptr() == batch.data_ptr()) for x in sources] == [(True, False)]
    assert_close(result.cpu(), torch.arange(8.0))


def clipped(grads):
    return funcpar.optim.clip_by_global_norm([g + 1 for g in grads], 1.0)


def test_clipping_takes_no_launch_for_each_tensor(counters, mesh):
    def launches(count):
        grads, sharded = (
            [torch.ones(8, 8).bfloat16().cuda() for _ in range(count)],
            funcpar.shard(clipped, mesh),
        )
        return steady_counts(counters, lambda: sharded(grads)).launches

    assert launches(13) - launches(3) == 10  # each tensor's `+ 1`


@pytest.mark.parametrize("spec", [P(), P("a")])
def test_clipping_on_lists_has_eagers_numbers(spec):
    dtypes = [torch.bfloat16] * 2 + [torch.float32] * 3
    grads = [torch.randn(3, rows).to("cuda", dtype).T for rows, dtype in enumerate(dtypes, 1)]
    sharded = funcpar.shard(clipped, Mesh(a=2), in_specs=spec)
    (found, norm), (expected, its_norm) = sharded(grads), clipped(grads)
    assert_close([x.cpu() for x in (*found, norm)], [x.cpu() for x in (*expected, its_norm)])


def test_a_module_moves_to_a_simulated_meshs_gpu(counters, mesh):
    x = torch.ones(4, 8, device="cuda")
    module = funcpar.shard_module(torch.nn.Linear(8, 8), mesh, (x,))
    assert steady_counts(counters, lambda: module(x).sum().backward()).syncs == 0 and module.weight.is_cuda
