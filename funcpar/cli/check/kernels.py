"""Checks of each fused op, forward and backward, against the same op written out in eager PyTorch."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from funcpar import ops
from funcpar.cli.check import formulas
from funcpar.cli.check.compare import Comparison
from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.operands import Memory, Operands
from funcpar.ops import backends
from funcpar.ops.attention import attention

PRECISIONS = (torch.bfloat16, torch.float32, torch.float16)
_CALLS = 3
"""An op's first call with a shape is plain, its second is recorded, and its third replays that record."""
_STREAM = 3
_KINK = 0.1
"""Rounding may put a ReLU's input on either side of zero if it is this near, so it gets no gradient."""

Shape = tuple[int, ...]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One way to call an op."""

    shape: Shape
    memory: Memory
    """Of the operands, and of the result's gradient."""
    options: Arguments
    """For the op's function that draws the arguments."""

    def __str__(self) -> str:
        options = "".join(f" {name}={value}" for name, value in self.options.items())
        return f"{list(self.shape)} {self.memory}{options}"


@dataclass(frozen=True)
class Op:
    fused: Callable[..., Any]
    formula: Callable[..., Any]
    arguments: Callable[..., Arguments]
    """Draws the keyword arguments of both, from `(operands, shape, memory, **options)`."""


def _gelu_arguments(
    draw: Operands, shape: Shape, memory: Memory, approximate: str = "tanh", wide: bool = False
) -> Arguments:
    bias = draw.learned(shape[-1:], memory, wide=wide)
    return {"x": draw.learned(shape, memory), "bias": bias, "approximate": approximate}


def _dropout_arguments(
    draw: Operands, shape: Shape, memory: Memory, p: float = 0.1, bias: bool = True, wide: bool = False
) -> Arguments:
    return {
        "x": draw.learned(shape, memory),
        "bias": draw.learned(shape[-1:], memory, wide=wide) if bias else None,
        "residual": draw.learned(shape, memory, wide=wide),
        "p": p,
        "key": draw.key(),
    }


def _relu_arguments(draw: Operands, shape: Shape, memory: Memory) -> Arguments:
    return {"x": draw.learned(shape, memory), "z": draw.learned(shape, memory)}


def _norm_arguments(
    draw: Operands, shape: Shape, memory: Memory, training: bool = True, relu: bool = False, add: bool = False
) -> Arguments:
    channels = shape[-1:]
    return {
        "x": draw.learned(shape, memory, mean=3.0),
        "weight": draw.learned(channels, wide=True),
        "bias": draw.learned(channels, wide=True),
        "running_mean": draw.normal(channels, mean=3.0, wide=True),
        "running_var": draw.positive(channels, wide=True),
        "training": training,
        "relu": relu,
        "residual": draw.learned(shape, memory) if add else None,
    }


def _attention_arguments(
    draw: Operands,
    shape: Shape,
    memory: Memory,
    keys: int | None = None,
    group: int = 1,
    causal: bool = False,
    mask: str | None = None,
) -> Arguments:
    """`keys` is their number if it is not the queries', and `group` the query heads for each of theirs."""
    batch, heads, length, width = shape
    key_shape = batch, heads // group, keys or length, width
    masks = None
    if mask == "padding":
        masks = draw.mostly_true((batch, 1, 1, key_shape[2]))
    elif mask == "boolean":
        masks = draw.mostly_true((batch, 1, length, key_shape[2]))
        masks[0, 0, 1] = False  # a query that sees nothing
    elif mask == "additive":
        masks = draw.normal((1, heads, length, key_shape[2]))
    q, k, v = (draw.learned(each, memory) for each in (shape, key_shape, key_shape))
    return dict(
        q=q, k=k, v=v, mask=masks, key=draw.key(), p=0.1, stream=_STREAM, causal=causal, scale=width**-0.5
    )


_GELU = Op(ops.bias_gelu, formulas.bias_gelu, _gelu_arguments)
_DROPOUT = Op(ops.bias_dropout_add, formulas.bias_dropout_add, _dropout_arguments)
_RELU = Op(ops.add_relu, formulas.add_relu, _relu_arguments)
_NORM = Op(ops.batch_norm, formulas.batch_norm, _norm_arguments)
_ATTENTION = Op(attention, formulas.attention, _attention_arguments)


def _case(shape: Shape, memory: Memory = Memory.DENSE, **options: Any) -> Case:
    return Case(shape, memory, options)


# A misaligned case follows a dense one of its shape and strides, whose prepared launch it must not reuse.
_EVEN = [_case((2, 32, 256)), _case((2, 32, 256), Memory.MISALIGNED)]
_HEADS = 1, 2, 128, 64
_SMALL: dict[str, tuple[Op, list[Case]]] = {
    "attention, causal": (
        _ATTENTION,
        [_case(_HEADS, Memory.HEADS_INSIDE, causal=True), _case((1, 1, 131, 40), Memory.SLICED, causal=True)],
    ),
    "attention, causal and masked": (
        _ATTENTION,
        [_case((2, 1, 77, 64), Memory.HEADS_INSIDE, causal=True, mask="padding")],
    ),
    "attention, grouped heads": (
        _ATTENTION,
        [_case((1, 4, 65, 128), Memory.HEADS_INSIDE, group=2, causal=True), _case((1, 3, 9, 16), group=3)],
    ),
    "attention, masked": (
        _ATTENTION,
        [_case((2, 2, 37, 32), keys=133, mask="boolean"), _case((1, 2, 33, 24), keys=19, mask="additive")],
    ),
    "attention, unmasked": (_ATTENTION, [_case((1, 2, 64, 32)), _case((1, 2, 64, 32), Memory.MISALIGNED)]),
    "batch_norm": (
        _NORM,
        [
            *_EVEN,
            _case((3, 7, 11, 67), relu=True, add=True),
            _case((37, 19), Memory.SLICED, relu=True),
            _case((5, 9, 33), Memory.TRANSPOSED, training=False),
        ],
    ),
    "bias_dropout_add": (
        _DROPOUT,
        [
            *_EVEN,
            _case((3, 37, 131), wide=True),
            _case((5, 1031), Memory.SLICED, p=0.7, bias=False),
            _case((67, 9), Memory.TRANSPOSED, p=0.0),
        ],
    ),
    "bias_gelu": (
        _GELU,
        [
            *_EVEN,
            _case((3, 37, 131), approximate="none", wide=True),
            _case((5, 1031), Memory.SLICED, approximate="none"),
            _case((67, 9), Memory.TRANSPOSED),
        ],
    ),
    "add_relu": (
        _RELU,
        [*_EVEN, _case((3, 37, 131)), _case((5, 1032), Memory.SLICED), _case((3, 67, 9), Memory.TRANSPOSED)],
    ),
}
_LARGE: dict[str, tuple[Op, list[Case]]] = {
    "attention": (_ATTENTION, [_case((2, 6, 1024, 64), Memory.HEADS_INSIDE, causal=True)]),
    "batch_norm": (_NORM, [_case((32, 28, 28, 256), relu=True, add=True)]),
    "bias_dropout_add": (_DROPOUT, [_case((8, 1024, 768))]),
    "bias_gelu": (_GELU, [_case((4, 1024, 3072))]),
    "add_relu": (_RELU, [_case((32, 28, 28, 256))]),
}
"""Sizes at which tiles are tuned, and many blocks run at once and could race."""


def small_checks() -> Iterator[Check]:
    """The most used precision comes first, in case time runs out."""
    yield Check("PyTorch's own matmul", check_matmul)
    yield Check("uniform", check_uniform)
    for precision in PRECISIONS:
        for name, (op, cases) in _SMALL.items():
            yield Check(f"{name}, {dtype_name(precision)}", functools.partial(check_op, op, cases, precision))


def large_checks() -> Iterator[Check]:
    for name, (op, cases) in _LARGE.items():
        yield Check(f"{name}, large, bfloat16", functools.partial(check_op, op, cases, torch.bfloat16))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_op(op: Op, cases: list[Case], precision: torch.dtype, device: torch.device) -> Outcome:
    comparison = Comparison()
    rehearsals: list[Callable[[], object]] = []
    for case in cases:
        earlier = []  # kept alive, or a replay with stale addresses would find the new tensors at them
        for call in range(_CALLS):
            draws = [Operands(call, device, precision, exact) for exact in (False, False, True)]
            ours, eagers, exact = (op.arguments(x, case.shape, case.memory, **case.options) for x in draws)
            near_kink = _near_kink(op, exact)
            got = _both_passes(op.fused, ours, draws[0], case.memory, near_kink)
            earlier.append((ours, got))
            comparison.close(
                f"{case}, call {call + 1}",
                got,
                eager=_both_passes(op.formula, eagers, draws[1], case.memory, near_kink),
                answer=_both_passes(op.formula, exact, draws[2], case.memory, near_kink),
                precision=precision,
            )
        rehearsals.append(functools.partial(_both_passes, op.fused, ours, draws[0], case.memory, None))
    return _with_kernel_names(comparison.outcome(), rehearsals, device)


def _with_kernel_names(outcome: Outcome, calls: list[Callable[[], object]], device: torch.device) -> Outcome:
    """Adds the Triton kernels that the calls launch. An op may take its PyTorch path although Triton is
    there, as attention does on an old card, and that must not pass for a check of its kernel."""
    if not backends.compiles(device):
        return outcome
    names = set()
    for call in calls:
        launches: list[Any] = []
        with backends.use(launches.append):
            call()
        names |= {launch.kernel.fn.__name__ for launch in launches}
        if not launches and outcome.status is Status.PASSED:
            note = f"The op took its PyTorch path here, which passed: {outcome.note}"
            outcome = replace(outcome, status=Status.SKIPPED, note=note)
    return replace(outcome, figures=outcome.figures | {"triton_kernels": sorted(names)})


def _near_kink(op: Op, arguments: Arguments) -> Tensor | None:
    if not arguments.get("relu"):
        return None
    with torch.no_grad():
        return op.formula(**arguments | {"relu": False})[0].abs() < _KINK


def _both_passes(
    function: Callable[..., Any], arguments: Arguments, draw: Operands, memory: Memory, ignored: Tensor | None
) -> dict[str, Tensor]:
    """The function's results, and its gradients for a random gradient of the first that is zero where
    `ignored`."""
    results = function(**arguments)
    first, *others = results if isinstance(results, tuple) else (results,)
    incoming = draw.normal(first.shape, memory).to(first.dtype)
    if ignored is not None:
        incoming.masked_fill_(ignored, 0)
    learned = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    gradients = torch.autograd.grad(first, list(learned.values()), incoming)
    found = {"result": first} | {f"result {index}": x for index, x in enumerate(others, 2)}
    return found | {f"gradient of {name}": gradient for name, gradient in zip(learned, gradients)}


def check_uniform(device: torch.device) -> Outcome:
    """Whole tensors, and a rank's piece of one with over 2**32 rows, must have the defined bits."""
    comparison = Comparison()
    piece_rows = torch.tensor([3, 4, 2**31 + 1, 2**32 + 5, 2**40], device=device)
    piece_cols = torch.cat([torch.arange(5, 42), torch.arange(90, 101)]).to(device)
    for dtype in (torch.float32, torch.float64):
        keys = [Operands(call, device, dtype).key() for call in range(_CALLS)]
        for call, key in enumerate(keys, 1):
            case = f"{dtype_name(dtype)}, call {call}"
            for n_rows, n_cols in ((64, 256), (37, 131)):
                got = torch.ops.funcpar.uniform(key, [n_rows, n_cols], dtype, _STREAM)
                answer = formulas.uniform(key, _STREAM, torch.arange(n_rows, device=device), n_cols, dtype)
                comparison.equal(f"[{n_rows}, {n_cols}], {case}", got, answer)
            size = [len(piece_rows), len(piece_cols)]
            got = torch.ops.funcpar.uniform(key, size, dtype, _STREAM, piece_rows, piece_cols)
            answer = formulas.uniform(key, _STREAM, piece_rows, 101, dtype)[:, piece_cols]
            comparison.equal(f"a piece, {case}", got, answer)
    rehearsal = functools.partial(torch.ops.funcpar.uniform, key, size, torch.float32, _STREAM)
    return _with_kernel_names(comparison.outcome(), [rehearsal], device)


def check_matmul(device: torch.device) -> Outcome:
    """Tells a faulty device or library from a fault of funcpar's. Small integers multiply exactly."""
    comparison = Comparison()
    a, b = torch.randint(-1, 2, (2, 256, 256), generator=torch.Generator().manual_seed(0))
    for dtype in (*PRECISIONS, torch.float64):
        comparison.equal(dtype_name(dtype), a.to(device, dtype) @ b.to(device, dtype), (a @ b).to(dtype))
    return comparison.outcome()
