"""The parts of gpu_step.py that measure the host: a GPT-2 step, and one call of each fused op."""

import contextlib
import copy
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from measuring import adamw_step, host_seconds, interleaved, peak_bytes
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import funcpar
from funcpar import P, ops
from funcpar.ops.backends import use
from funcpar.ops.prepared import KERNELS, PreparedCall
from funcpar.triton_kernels.launch import run_on_gpu
from tests.mock_gpu import counters
from tests.mock_gpu.world import as_rank_0_of

Step = Callable[[], Any]

BATCH, LENGTH = 8, 1024
ROUNDS = 30


def card_seconds(step: Step) -> float:
    """Returns the mean time of several steps in a row, until the card has finished them."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(5):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 5


def counts(step: Step) -> dict[str, int]:
    """Counts the step's kernel launches, and the times that the host waits for the card."""
    if counters.on_mock():
        before = counters.read()
        step()
        counted = counters.read() - before
        return {"launches": counted.launches, "syncs": counted.syncs, "collectives": counted.collectives}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    launches = sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("always")
        caught.clear()
        step()
        torch.cuda.set_sync_debug_mode("default")
    return {"launches": launches, "syncs": sum("synchronizing" in str(each.message) for each in caught)}


def compare(steps: dict[str, Step]) -> dict[str, dict[str, float]]:
    """Returns each step's counts, memory and median times, with the confidence interval of each median."""
    for step in [*steps.values()] * 3:
        step()
    rows: dict[str, dict[str, float]] = {name: {**counts(step)} for name, step in steps.items()}
    for name, step in steps.items():
        rows[name]["step_gib"] = peak_bytes(step, torch.device("cuda")) / 2**30
    clocks = {"host_ms": host_seconds} | ({} if counters.on_mock() else {"step_ms": card_seconds})
    for column, clock in clocks.items():
        timed = {name: functools.partial(clock, step) for name, step in steps.items()}
        for name, seconds in interleaved(timed, ROUNDS, self_timed=True).items():
            rows[name][column] = seconds["median"] * 1e3
            rows[name][f"{column}_low"] = seconds["low"] * 1e3
            rows[name][f"{column}_high"] = seconds["high"] * 1e3
    return rows


def show(title: str, rows: dict[str, dict[str, float]]) -> None:
    print(f"\n{title:44}", *(f"{column:>14}" for column in next(iter(rows.values()))))
    for name, row in rows.items():
        print(f"  {name:42}", *(f"{round(value, 1):14}" for value in row.values()), flush=True)


def fused_adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def ordinary_loop(model: Any, batch: torch.Tensor, optimizer: Any = None) -> Step:
    optimizer = optimizer or fused_adamw(model)

    def step() -> None:
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def whole_step(model: Any, mesh: funcpar.Mesh, batch: torch.Tensor) -> Step:
    train_step, params, state = adamw_step(model)
    params = {name: x.clone() for name, x in params.items()}
    sharded = funcpar.shard(train_step, mesh, donate_argnums=(0, 1))

    def step() -> None:
        nonlocal params, state
        params, state, _ = sharded(params, state, batch)

    return step


def module_loop(model: Any, mesh: funcpar.Mesh, batch: torch.Tensor) -> Step:
    return ordinary_loop(funcpar.shard_module(model, mesh, (batch,), {"labels": batch}), batch)


def compiled_by_block(model: Any) -> Any:
    for block in model.transformer.h:
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


def under_fsdp2(model: Any) -> Any:
    for block in model.transformer.h:
        fully_shard(block)
    return fully_shard(model)


@contextlib.contextmanager
def world() -> Iterator[int]:
    """Starts a process group, and yields its size: 8 on the mock card, as rank 0, and 1 on a real card."""
    if counters.on_mock():
        with as_rank_0_of(8):
            yield 8
        return
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield 1
    finally:
        dist.destroy_process_group()


def measure_gpt2() -> dict[str, Any]:
    """Compares steps of GPT-2 (124M) with random weights. Each card's 8 sequences are already on it."""
    transformers.logging.set_verbosity_error()
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).bfloat16().train()
    twin = functools.partial(copy.deepcopy, model)
    batch = torch.randint(model.config.vocab_size, (BATCH, LENGTH)).cuda()
    mesh = funcpar.Mesh(data=1)
    alone = compare(
        {
            "eager": ordinary_loop(twin(), batch),
            "torch.compile": ordinary_loop(compiled_by_block(twin()), batch),
            "funcpar.shard": whole_step(model, mesh, batch),
            "funcpar.shard_module": module_loop(twin(), mesh, batch),
        }
    )
    show("GPT-2 on one card", alone)
    with world() as size:
        mesh = funcpar.Mesh(data=size)
        whole_batch = batch.repeat(size, 1)
        in_world = compare(
            {
                "FSDP2": ordinary_loop(under_fsdp2(twin()), batch),
                "funcpar.shard": whole_step(model, mesh, whole_batch),
                "funcpar.shard_module": module_loop(twin(), mesh, whole_batch),
            }
        )
    show(f"GPT-2 as rank 0 of {size}", in_world)
    return {"one card": alone, f"rank 0 of {size}": in_world}


class FusedOpSpy(TorchDispatchMode):
    """Notes the name of the fused op that runs."""

    name = ""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in KERNELS:
            self.name = op.name().removeprefix("funcpar::")
        return op(*args, **(kwargs or {}))


def fused_calls() -> dict[str, tuple[PreparedCall, tuple[Any, ...]]]:
    """Collects one call of each fused op, as rank 0's program for a split batch makes it."""
    norm = funcpar.nn.BatchNorm2d_NHWC(768).cuda()

    def loss(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        q, k, v = ((x * factor).view(BATCH, -1, 12, 64).transpose(1, 2) for factor in (1, 2, 3))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        y = ops.bias_dropout_add(ops.bias_gelu(y.transpose(1, 2).flatten(2), bias), bias, x, 0.1)
        y = norm(ops.add_relu(y, x)[:, None])[:, 0]
        y = ops.swiglu(*ops.rms_norm(ops.rms_norm(y, bias), bias, residual=x))
        table = x.detach()[:, :, :64]
        q, k = ops.rope(*(each.view(BATCH, -1, 12, 64).transpose(1, 2) for each in (y, x)), table, table)
        logits = (q * k).transpose(1, 2).flatten(2)
        return ops.cross_entropy(logits, logits.new_zeros(logits.shape[:-1], dtype=torch.int64))

    def step(x: torch.Tensor, bias: torch.Tensor) -> Any:
        x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
        return torch.autograd.grad(loss(x, bias), (x, bias)), torch.rand(x.shape, device=x.device)

    calls: dict[str, tuple[PreparedCall, tuple[Any, ...]]] = {}
    call = PreparedCall.call

    def noted(site: PreparedCall, *args: Any) -> Any:
        with FusedOpSpy() as spy:
            result = call(site, *args)
        calls.setdefault(spy.name, (site, args))
        return result

    # Short sequences, so that a real card keeps up and the host never waits for room in the queue.
    x = torch.randn(BATCH, 128, 768, device="cuda", dtype=torch.bfloat16)
    with mock.patch.object(PreparedCall, "call", noted):
        funcpar.shard(step, funcpar.Mesh(data=2), in_specs=(P("data"), P()))(x, x[0, 0])
    return calls


def call_microseconds(call: Step, is_prepared: bool = True) -> float:
    """Returns the host's time for one call, with its prepared launch or through Triton's usual path."""
    repeats = 50 if is_prepared else 2  # About equally long, so that other processes disturb both alike.

    def call_repeatedly() -> None:
        for _ in range(repeats):
            call()

    with contextlib.nullcontext() if is_prepared else use(run_on_gpu):
        call()
        return host_seconds(call_repeatedly) / repeats * 1e6


def measure_fused_calls() -> dict[str, Any]:
    """Times the host's part of each fused op that launches Triton kernels, with and without preparing.

    One `torch.add` is timed beside each, which shows how fast the machine was at that moment.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This mesh is simulated")
        calls = fused_calls()
    x, rows = torch.ones(8, device="cuda"), {}
    for name, (site, args) in calls.items():
        call = functools.partial(site.call, *args)
        launches = []
        with torch.no_grad(), use(launches.append):
            call()
        if not launches:
            continue
        ways = {
            "in_plan_us": functools.partial(call_microseconds, call),
            "unprepared_us": functools.partial(call_microseconds, call, is_prepared=False),
            "torch_add_us": functools.partial(call_microseconds, functools.partial(torch.add, x, x)),
        }
        with torch.no_grad():
            times = interleaved(ways, ROUNDS, self_timed=True)
        rows[name] = {"launches": len(launches)} | {way: times[way]["median"] for way in ways}
    show("One call of a fused op", rows)
    return rows
