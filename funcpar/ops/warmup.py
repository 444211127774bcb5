"""Compiles and tunes the kernels that a transformer's training meets, before its first step."""

import itertools
import numbers

import torch

from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.backends import compiles
from funcpar.ops.fused_op import WarmupCall
from funcpar.ops.operands import DTYPES
from funcpar.ops.table import FUSED_OPS


def warmup(
    batch_size: int,
    hidden_size: int,
    seq_length: int = 512,
    vocab_size: int = 32768,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Compiles and tunes the fused ops for a transformer of this size, on the current GPU.

    It runs `bias_gelu` and `swiglu` at a width of `4 * hidden_size`, and the other ops at `hidden_size`, with
    and without gradients for each input. `dtype` is the activations'; for 16 bits it also covers autocast's
    float32 biases and residuals. No kernel depends on `vocab_size`.

    The memory is freed and no random state changes. Where nothing is compiled, as on a CPU, nothing runs.
    A sharded function has kernels of its own sizes: call its `warmup` method instead.
    """
    sizes = dict(batch_size=batch_size, hidden_size=hidden_size, seq_length=seq_length, vocab_size=vocab_size)
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or isinstance(size, bool):
            raise ArgumentTypeError(f"warmup: {name} must be an integer, but it is {size!r}.")
        if size < 1:
            raise ArgumentError(f"warmup: {name} must be at least 1, but it is {size}.")
    if dtype not in DTYPES:
        raise ArgumentTypeError(
            f"warmup: dtype must be torch.float16, bfloat16, float32 or float64, but it is {dtype!r}."
        )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not compiles(device):
        return
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for fused in FUSED_OPS:
                for call in fused.warmup_calls(int(batch_size * seq_length), int(hidden_size), dtype):
                    _run_both_passes(call, device)
    finally:
        torch.cuda.empty_cache()


def _run_both_passes(call: WarmupCall, device: torch.device) -> None:
    """Runs forward and backward, for each choice of the inputs that need gradients."""
    # Tiles are timed on random numbers, because a GPU can move constant data faster.
    generator = torch.Generator(device).manual_seed(0)
    args: list[torch.Tensor | None] = []
    for operand in call.operands:
        if operand is None:
            args.append(None)
        else:
            args.append(torch.randn(operand.shape, dtype=operand.dtype, device=device, generator=generator))
    tensors = [arg for arg in args if arg is not None]
    for choice in itertools.product((False, True), repeat=len(tensors)):
        for x, requires_grad in zip(tensors, choice):
            x.requires_grad_(requires_grad)
        y = call.function(*args)
        if learned := [x for x in tensors if x.requires_grad]:
            # The gradient of `y.sum()` has strides of zero, for which Triton compiles a kernel again.
            for grad in (y.detach(), y.new_ones(()).expand_as(y)):
                torch.autograd.grad(y, learned, grad, retain_graph=True)
