"""Times the fused ops and a training step beside eager PyTorch, and measures the hardware."""

import dataclasses
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from funcpar import ops, random
from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.machine import Machine
from funcpar.cli.check.models import Decoder, DecoderSize
from funcpar.cli.check.timing import seconds_per_call, time_calls, wait_for
from funcpar.cli.check.trainers import EagerTrainer, FunctionTrainer, ModuleTrainer, Trainer
from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh
from funcpar.core.nested import tensors_in
from funcpar.core.units import show_bytes, show_flops, show_seconds
from funcpar.ops.attention import attention
from funcpar.ops.experts.layer import experts
from funcpar.ops.layer_norm import layer_norm
from funcpar.ops.rotary import ROPE

Shape = tuple[int, ...]


class Contenders(NamedTuple):
    """A fused op's call and the eager code that it replaces, on the same operands."""

    fused: Callable[[], Tensor | tuple[Tensor, ...]]
    eager: Callable[[], Tensor | tuple[Tensor, ...]]
    learned: list[Tensor]
    """The operands that get gradients."""
    least_bytes: int | None = None
    """The fewest bytes that both passes can move. If it is given, the op is also compared with a copy."""


class TimedOp(NamedTuple):
    """How one fused op is timed."""

    contenders: Callable[[Tensor], Contenders]
    """Makes the two calls from their first operand."""
    small_shape: Shape
    """A shape at which a GPU's time is the host's cost."""
    model_shape: Shape
    """The operand's shape in a model, such as GPT-2, ResNet-50 or Llama-3.2-1B."""


def _bias_gelu(x: Tensor) -> Contenders:
    bias = _learned_like(x[0, 0])
    return Contenders(lambda: ops.bias_gelu(x, bias), lambda: F.gelu(x + bias, approximate="tanh"), [x, bias])


def _bias_dropout_add(x: Tensor) -> Contenders:
    bias, residual, key = _learned_like(x[0, 0]), _learned_like(x), random.key(0).to(x.device)
    return Contenders(
        lambda: ops.bias_dropout_add(x, bias, residual, 0.1, key=key),
        lambda: residual + F.dropout(x + bias, 0.1),
        [x, bias, residual],
    )


def _add_relu(x: Tensor) -> Contenders:
    z = _learned_like(x)
    return Contenders(lambda: ops.add_relu(x, z), lambda: torch.relu(x + z), [x, z])


def _batch_norm(x: Tensor) -> Contenders:
    weight, bias = (_learned_like(x[0, 0, 0].float()) for _ in range(2))
    mean, var = torch.zeros_like(weight), torch.ones_like(weight)
    return Contenders(
        lambda: ops.batch_norm(x, weight, bias, mean, var, training=True, relu=True)[0],
        lambda: F.batch_norm(x.movedim(-1, 1), mean, var, weight, bias, True).relu().movedim(1, -1),
        [x, weight, bias],
    )


def _attention(q: Tensor) -> Contenders:
    k, v, key = _learned_like(q), _learned_like(q), random.key(0).to(q.device)
    return Contenders(
        lambda: attention(q, k, v, None, key, 0.1, 0, True, q.shape[-1] ** -0.5),
        lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True),
        [q, k, v],
    )


def _attention_in_window(q: Tensor) -> Contenders:
    k, v, length = _learned_like(q), _learned_like(q), q.shape[2]
    window = length // 4
    mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    return Contenders(
        lambda: attention(q, k, v, None, None, 0.0, 0, True, q.shape[-1] ** -0.5, window),
        lambda: F.scaled_dot_product_attention(q, k, v, mask),
        [q, k, v],
    )


def _uniform(x: Tensor) -> Contenders:
    key, shape = random.key(0).to(x.device), list(x.shape)
    return Contenders(
        lambda: torch.ops.funcpar.uniform(key, shape, torch.float32, 0),
        lambda: torch.rand(shape, device=x.device),
        [],
    )


def _rms_norm(x: Tensor) -> Contenders:
    weight = _learned_like(x[0, 0])
    return Contenders(
        lambda: ops.rms_norm(x, weight), lambda: llama_norm(x, weight), [x, weight], 5 * x.nbytes
    )


def _add_rms_norm(x: Tensor) -> Contenders:
    weight, residual = _learned_like(x[0, 0]), _learned_like(x)

    def eager() -> tuple[Tensor, Tensor]:
        total = x + residual
        return llama_norm(total, weight), total

    return Contenders(
        lambda: ops.rms_norm(x, weight, residual=residual), eager, [x, weight, residual], 8 * x.nbytes
    )


def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    """The norm as transformers' Llama has it, with `ops.rms_norm`'s default `eps`."""
    h = x.float()
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _layer_norm(narrow: Tensor) -> Contenders:
    """As under autocast, the operands are float32, and a matmul wants the result in the dtype of `narrow`."""
    x, weight, bias = (_learned_like(each.float()) for each in (narrow, narrow[0, 0], narrow[0, 0]))
    return Contenders(
        lambda: layer_norm(x, weight, bias, 1e-5, narrow.dtype),
        lambda: F.layer_norm(x, weight.shape, weight, bias).to(narrow.dtype),
        [x, weight, bias],
    )


def _swiglu(gate: Tensor) -> Contenders:
    up = _learned_like(gate)
    return Contenders(lambda: ops.swiglu(gate, up), lambda: F.silu(gate) * up, [gate, up], 8 * gate.nbytes)


def _rope(x: Tensor) -> Contenders:
    """`x` has the queries as `[batch, length, heads, depth]`. Four of its heads share each key head."""
    q, k = (_learned_like(each).transpose(1, 2) for each in (x, x[:, :, ::4]))
    cos, sin = (torch.randn_like(x[0, :, 0]) for _ in range(2))
    return Contenders(
        lambda: ops.rope(q, k, cos, sin),
        lambda: ROPE.reference(q, k, cos, sin),
        [q, k],
        4 * (q.nbytes + k.nbytes),
    )


def _cross_entropy(logits: Tensor) -> Contenders:
    target = torch.randint(logits.shape[-1], logits.shape[:-1], device=logits.device)
    return Contenders(
        lambda: ops.cross_entropy(logits, target),
        lambda: F.cross_entropy(logits.float().flatten(0, 1), target.flatten()),
        [logits],
        3 * logits.nbytes,
    )


def _experts(batch: Tensor) -> Contenders:
    """Each token takes 2 of 8 experts. Eager sorts the tokens for PyTorch's grouped matmul."""
    x, depth = _learned_like(batch.flatten(0, 1)), batch.shape[-1]
    up, down = (_learned_like(x.new_empty(8, depth, width)) for width in (depth, depth // 2))
    chosen = torch.rand(len(x), 8, device=x.device).topk(2)
    ids, weights = chosen.indices, chosen.values.to(x.dtype)

    def eager() -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, torch.arange(8, device=x.device), right=True, out_int32=True)
        gate, factor = F.grouped_mm(x[order // 2], up.mT, offs=ends).chunk(2, 1)
        rows = F.grouped_mm(F.silu(gate) * factor, down.mT, offs=ends)
        in_order = torch.empty_like(rows).index_copy_(0, order, rows)
        return (in_order.view(len(x), 2, depth) * weights.unsqueeze(2)).sum(1)

    return Contenders(lambda: experts(x, ids, weights, up, down), eager, [x, up, down])


def _learned_like(x: Tensor) -> Tensor:
    return torch.randn_like(x).requires_grad_()


_OPS = {
    "attention, causal with dropout": TimedOp(_attention, (1, 1, 64, 64), (8, 12, 1024, 64)),
    "attention in a window": TimedOp(_attention_in_window, (1, 1, 64, 64), (4, 8, 4096, 128)),
    "bias_gelu": TimedOp(_bias_gelu, (2, 32, 256), (8, 1024, 3072)),
    "bias_dropout_add": TimedOp(_bias_dropout_add, (2, 32, 256), (8, 1024, 768)),
    "add_relu": TimedOp(_add_relu, (2, 32, 256), (64, 56, 56, 256)),
    "batch_norm with relu": TimedOp(_batch_norm, (2, 4, 8, 256), (64, 56, 56, 256)),
    "uniform": TimedOp(_uniform, (2, 32, 256), (8, 1024, 3072)),
    "rms_norm": TimedOp(_rms_norm, (2, 32, 256), (16, 1024, 2048)),
    "rms_norm with a residual": TimedOp(_add_rms_norm, (2, 32, 256), (16, 1024, 2048)),
    "layer_norm under autocast": TimedOp(_layer_norm, (2, 32, 256), (8, 1024, 768)),
    "swiglu": TimedOp(_swiglu, (2, 32, 256), (16, 512, 8192)),
    "rope": TimedOp(_rope, (2, 32, 4, 64), (16, 1024, 32, 64)),
    "cross_entropy": TimedOp(_cross_entropy, (2, 32, 256), (32, 64, 128256)),
    "experts": TimedOp(_experts, (2, 32, 256), (512, 64, 1024)),
}
_FULL_DECODER = DecoderSize(layers=6, width=768, heads=12, key_heads=12, vocabulary=50304, length=1024)
_TINY_DECODER = DecoderSize(heads=1, key_heads=1)
_CPU_DECODER = DecoderSize(layers=1, width=256, vocabulary=1024, length=64)
_ROWS_PER_RANK = 8
_BANDWIDTH_FROM = 32e6
"""The size in bytes from which an operand's time says something about bandwidth."""


def op_checks(machine: Machine) -> Iterator[Check]:
    """Yields a timing of each fused op, at the shapes that suit the machine."""
    for name, op in _OPS.items():
        if machine.device_type == "cpu":
            shapes = [(1, *op.model_shape[1:])]
        elif machine.full_size:
            shapes = [op.model_shape, op.small_shape]
        else:
            shapes = [op.small_shape]
        for shape in shapes:
            yield Check(f"{name}, {list(shape)}", functools.partial(time_op, op.contenders, shape))


def step_checks(machine: Machine) -> Iterator[Check]:
    """Yields a timing of a decoder's training step under `shard`, and one under `shard_module`."""
    size = _FULL_DECODER if machine.full_size else _TINY_DECODER
    if machine.device_type == "cpu":
        size = _CPU_DECODER
    for name, trainer in (("shard", FunctionTrainer), ("shard_module", ModuleTrainer)):
        title = (
            f"{name}, decoder of {size.layers} x {size.width}, {_ROWS_PER_RANK} x {size.length} tokens a rank"
        )
        yield Check(title, functools.partial(time_step, trainer, size))


def fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def time_op(make_contenders: Callable[[Tensor], Contenders], shape: Shape, device: torch.device) -> Outcome:
    """Times an op's forward and backward together, beside eager PyTorch's."""
    x = torch.randn(shape, dtype=fast_dtype(device), device=device, requires_grad=True)
    contenders = make_contenders(x)
    with torch.no_grad():
        grads = [torch.randn_like(result) for result in tensors_in(contenders.fused())]

    def both_passes(forward: Any) -> None:
        result = forward()
        if contenders.learned:
            torch.autograd.grad(result, contenders.learned, grads)

    calls = [functools.partial(both_passes, forward) for forward in (contenders.fused, contenders.eager)]
    seconds, eager_seconds = seconds_per_call(calls, device, budget=0.25)
    figures = {"funcpar_seconds": seconds, "eager_seconds": eager_seconds}
    note = _compare_times(seconds, eager_seconds)
    if contenders.least_bytes and device.type == "cuda" and x.nbytes >= _BANDWIDTH_FROM:
        copy = functools.partial(torch.empty_like(x).copy_, x.detach())
        (copy_seconds,) = seconds_per_call([copy], device, budget=0.1)
        figures["share_of_copy"] = (contenders.least_bytes / seconds) / (2 * x.nbytes / copy_seconds)
        note += f" {figures['share_of_copy']:.0%} of a copy's bandwidth."
    return Outcome(Status.MEASURED, note, figures)


def time_step(trainer: Any, size: DecoderSize, device: torch.device) -> Outcome:
    """Times a step with dropout and AdamW. Eager takes one rank's share of the batch, and sends nothing."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    mesh = Mesh(ranks=ranks, device=device, simulate=not dist.is_initialized())
    torch.manual_seed(0)

    def new_model() -> Decoder:
        return Decoder(size, dropout=0.1).to(device, fast_dtype(device))

    model = new_model()
    batch = model.batch(_ROWS_PER_RANK * ranks).to(device)
    eager = measure_steps(EagerTrainer(model, None, fused=True), batch[:_ROWS_PER_RANK], device)
    del model  # it must not count towards funcpar's peak
    options = {"fused": True} if trainer is ModuleTrainer else {}
    sharded = trainer(new_model(), None, mesh, batch, **options)
    ours = measure_steps(sharded, batch, device)

    figures = {f"funcpar_{name}": value for name, value in ours.items()}
    figures |= {f"eager_{name}": value for name, value in eager.items()}
    figures |= {"planned_seconds": sharded.plan.time, "planned_peak_bytes": sharded.plan.peak_memory}
    note = _compare_times(ours["seconds"], eager["seconds"])
    if device.type == "cuda":
        note += (
            f" Host: {show_seconds(ours['host_seconds'])}, eager {show_seconds(eager['host_seconds'])}."
            f" Peak: {show_bytes(ours['peak_bytes'])}, eager {show_bytes(eager['peak_bytes'])}."
            f" Syncs: {ours['syncs']}, eager {eager['syncs']}."
        )
    return Outcome(Status.MEASURED, note, figures)


def measure_steps(trainer: Trainer, batch: Tensor, device: torch.device) -> dict[str, float]:
    """Times a trainer's steps. Their number is fixed, because every rank must take as many."""
    step = functools.partial(trainer.step, batch)
    time_calls(step, 2, device)
    figures = {"seconds": statistics.median(time_calls(step, 3, device) for _ in range(3))}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        figures["host_seconds"] = statistics.median(_host_seconds(step, device) for _ in range(3))
        figures["peak_bytes"] = torch.cuda.max_memory_allocated(device)
        figures["syncs"] = _count_syncs(step)
    return figures


def _host_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Measures how long the host takes to queue a step on an idle device."""
    wait_for(device)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _count_syncs(step: Callable[[], object]) -> int:
    """Counts the times that a step makes the host wait for the device, as far as PyTorch notices them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return len([warning for warning in caught if "called a synchronizing" in str(warning.message)])


def _compare_times(seconds: float, eager_seconds: float) -> str:
    ratio = f": {seconds / eager_seconds:.2f} of eager's time" if eager_seconds > 0 else ""
    return f"{show_seconds(seconds)}, eager {show_seconds(eager_seconds)}{ratio}."


def measure_hardware(path: Path, hosts: int, device: torch.device) -> Outcome:
    """Writes the hardware file, on rank 0. Links are measured only if the worker has a process group."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    axes: dict[str, Any] = {"devices": ranks}
    if ranks % hosts == 0:
        axes = {"hosts": hosts, "devices": ranks // hosts}
    hardware = Hardware.measure(Mesh(**axes, device=device, simulate=not dist.is_initialized()))
    if ranks == 1 or dist.get_rank() == 0:
        hardware.save(path)
    speeds = [
        f"{show_flops(hardware.flops_16)}/s in 16 bits",
        f"{show_flops(hardware.flops_32)}/s in 32",
        f"memory {show_bytes(hardware.memory_bandwidth)}/s",
    ]
    if ranks > hosts:
        speeds.append(f"link {show_bytes(hardware.link_bandwidth)}/s")
    if hosts > 1:
        speeds.append(f"network {show_bytes(hardware.network_bandwidth)}/s")
    links = " The links' figures are the preset's." if ranks == 1 else ""
    note = f"{', '.join(speeds)}.{links} Written to {path.name}."
    return Outcome(Status.MEASURED, note, dataclasses.asdict(hardware))
