"""Checks each fused op, forward and backward, against the unfused reference that its record names."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from funcpar.cli.check.compare import Comparison
from funcpar.cli.check.jobs import Check, Outcome, Status
from funcpar.cli.check.operands import Arrangement, Operands
from funcpar.ops import backends
from funcpar.ops.attention import ATTENTION
from funcpar.ops.batchnorm.function import BATCH_NORM
from funcpar.ops.dropout import BIAS_DROPOUT_ADD
from funcpar.ops.experts.gates import ALONE, INTERLEAVED, Gate
from funcpar.ops.experts.layer import EXPERTS
from funcpar.ops.experts.matmul import ROUTED_MATMUL
from funcpar.ops.fused_op import FusedOp
from funcpar.ops.gated import SWIGLU
from funcpar.ops.gelu import BIAS_GELU
from funcpar.ops.layer_norm import LAYER_NORM
from funcpar.ops.loss import CROSS_ENTROPY
from funcpar.ops.norm import RMS_NORM
from funcpar.ops.relu import ADD_RELU
from funcpar.ops.rotary import ROPE
from funcpar.ops.uniform import UNIFORM

PRECISIONS = (torch.bfloat16, torch.float32, torch.float16)
_CALLS = 3
"""An op's first call with a shape is plain, its second is recorded, and its third replays that record."""
_STREAM = 3
_KINK = 0.1
"""Rounding may put a ReLU's input on either side of zero if it is this near, so it gets no gradient."""
_GATES = {
    "SwiGLU": Gate(),
    "pairs": Gate("silu", INTERLEAVED, steepness=1.702, up_offset=1.0),
    "GELU": Gate("gelu", ALONE),
}

Shape = tuple[int, ...]
Arguments = dict[str, Any]
DrawArguments = Callable[..., Arguments]
"""`draw_arguments(operands, shape, arrangement, **options)` draws the keyword arguments of one call."""


@dataclass(frozen=True)
class Case:
    """One way to call an op."""

    shape: Shape
    arrangement: Arrangement
    """How the operands, and the result's gradient, lie in memory."""
    options: Arguments
    """Keyword arguments for the function that draws the op's arguments."""

    def __str__(self) -> str:
        options = "".join(f" {name}={value}" for name, value in self.options.items())
        return f"{list(self.shape)} {self.arrangement}{options}"


@dataclass(frozen=True)
class OpCases:
    """The calls with which one fused op is checked."""

    op: FusedOp
    draw_arguments: DrawArguments
    small: dict[str, list[Case]]
    """The cases of each check, by what the check's title adds to the op's name."""
    large: Case
    """A size at which tiles are tuned, and many blocks run at once and could race."""


def _gelu_arguments(
    draw: Operands, shape: Shape, arrangement: Arrangement, approximate: str = "tanh", wide: bool = False
) -> Arguments:
    bias = draw.learned(shape[-1:], arrangement, wide=wide)
    return {"x": draw.learned(shape, arrangement), "bias": bias, "approximate": approximate}


def _dropout_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    p: float = 0.1,
    bias: bool = True,
    wide: bool = False,
) -> Arguments:
    return {
        "x": draw.learned(shape, arrangement),
        "bias": draw.learned(shape[-1:], arrangement, wide=wide) if bias else None,
        "residual": draw.learned(shape, arrangement, wide=wide),
        "p": p,
        "key": draw.key(),
    }


def _relu_arguments(draw: Operands, shape: Shape, arrangement: Arrangement) -> Arguments:
    return {"x": draw.learned(shape, arrangement), "z": draw.learned(shape, arrangement)}


def _norm_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    training: bool = True,
    relu: bool = False,
    add: bool = False,
) -> Arguments:
    channels = shape[-1:]
    return {
        "x": draw.learned(shape, arrangement, mean=3.0),
        "weight": draw.learned(channels, wide=True),
        "bias": draw.learned(channels, wide=True),
        "running_mean": draw.normal(channels, mean=3.0, wide=True),
        "running_var": draw.positive(channels, wide=True),
        "training": training,
        "relu": relu,
        "residual": draw.learned(shape, arrangement) if add else None,
    }


def _attention_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    keys: int | None = None,
    group: int = 1,
    causal: bool = False,
    mask: str | None = None,
    window: int = 0,
    document: int = 0,
) -> Arguments:
    """`keys` is the number of keys, if not that of queries. `group` query heads share each key head. A call
    with a `window`, or with documents of the length `document`, has no dropout."""
    batch, heads, length, width = shape
    key_shape = batch, heads // group, keys or length, width
    mask_tensor = None
    if mask == "padding":
        mask_tensor = draw.mostly_true((batch, 1, 1, key_shape[2]))
    elif mask == "boolean":
        mask_tensor = draw.mostly_true((batch, 1, length, key_shape[2]))
        mask_tensor[0, 0, 1] = False  # a query that sees nothing
    elif mask == "additive":
        mask_tensor = draw.normal((1, heads, length, key_shape[2]))
    q, k, v = (draw.learned(each, arrangement) for each in (shape, key_shape, key_shape))
    return dict(
        q=q,
        k=k,
        v=v,
        mask=mask_tensor,
        key=None if window or document else draw.key(),
        p=0.0 if window or document else 0.1,
        stream=_STREAM,
        causal=causal,
        scale=width**-0.5,
        window=window,
        starts=torch.arange(length, device=q.device)[None] // document * document if document else None,
    )


def _rms_norm_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    add: bool = False,
    weight: str | None = "learned",
    wide: bool = False,
) -> Arguments:
    """`weight` is "learned", "frozen" or None."""
    draw_weight = draw.learned if weight == "learned" else draw.normal
    return {
        "x": draw.learned(shape, arrangement),
        "weight": draw_weight(shape[-1:], arrangement, mean=1.0, wide=wide) if weight else None,
        "eps": 1e-5,
        "residual": draw.learned(shape, arrangement, wide=wide) if add else None,
    }


def _layer_norm_arguments(
    draw: Operands, shape: Shape, arrangement: Arrangement, bias: bool = True, wide: bool = True
) -> Arguments:
    """As under autocast, the parameters are float32, and so is `x` if it is `wide`, but the result is not."""
    return {
        "x": draw.learned(shape, arrangement, mean=3.0, wide=wide),
        "weight": draw.learned(shape[-1:], arrangement, mean=1.0, wide=True),
        "bias": draw.learned(shape[-1:], arrangement, wide=True) if bias else None,
        "eps": 1e-5,
        "dtype": draw.dtype,
    }


def _swiglu_arguments(
    draw: Operands, shape: Shape, arrangement: Arrangement, activation: str = "silu"
) -> Arguments:
    gate, up = (draw.learned(shape, arrangement) for _ in range(2))
    return {"gate": gate, "up": up, "activation": activation}


def _rope_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    group: int = 1,
    width: int | None = None,
    wide: bool = False,
) -> Arguments:
    """`group` query heads share each key head. `width` features are rotated, if not all of them."""
    batch, heads, length, depth = shape
    q, k = (draw.learned((batch, count, length, depth), arrangement) for count in (heads, heads // group))
    cos, sin = (draw.normal((batch, length, width or depth), wide=wide) for _ in range(2))
    return {"q": q, "k": k, "cos": cos, "sin": sin}


def _cross_entropy_arguments(
    draw: Operands, shape: Shape, arrangement: Arrangement, reduction: str = "none", smoothing: float = 0.0
) -> Arguments:
    target = draw.classes(shape[:-1], shape[-1])
    target.view(-1)[1::5] = -100  # rows that are ignored
    logits = draw.learned(shape, arrangement)
    return {"logits": logits, "target": target, "reduction": reduction, "label_smoothing": smoothing}


def _experts_arguments(
    draw: Operands,
    shape: Shape,
    arrangement: Arrangement,
    count: int,
    width: int,
    choices: int = 2,
    chosen: int | None = None,
    biased: bool = False,
    gate: str = "SwiGLU",
) -> Arguments:
    """The ids are below `chosen`. So some of the `count` experts get no token, or some ids name no expert.
    `biased` experts are stored transposed."""
    (tokens, depth), parts = shape, _GATES[gate].parts
    order = 1 if biased else -1

    def matrices(inputs: int, outputs: int) -> Tensor:
        # A power of two scales every dtype alike, and keeps float16's sums in range.
        scale = 2.0 ** -(inputs.bit_length() // 2)
        return (
            draw.normal((count, *(inputs, outputs)[::order]), arrangement)
            .mul_(scale)
            .detach()
            .requires_grad_()
        )

    return {
        "x": draw.learned(shape, arrangement),
        "ids": draw.classes((tokens, choices), chosen or count),
        "weights": draw.learned((tokens, choices), arrangement, wide=True),
        "up": matrices(depth, parts * width),
        "down": matrices(width, depth),
        "up_bias": draw.learned((count, parts * width), arrangement) if biased else None,
        "transposed": biased,
        "gate": _GATES[gate],
    }


def _routed_arguments(
    draw: Operands, shape: Shape, arrangement: Arrangement, count: int, width: int
) -> Arguments:
    tokens, _, depth = shape
    return {
        "x": draw.learned(shape, arrangement),
        "ids": draw.classes((tokens, 2), count + 1),
        "matrices": draw.learned((count, width, depth), arrangement),
    }


def _case(shape: Shape, arrangement: Arrangement = Arrangement.DENSE, **options: Any) -> Case:
    return Case(shape, arrangement, options)


# A misaligned case follows a dense one of its shape and strides, whose prepared launch it must not reuse.
_DENSE_THEN_MISALIGNED = [_case((2, 32, 256)), _case((2, 32, 256), Arrangement.MISALIGNED)]
OP_CASES = [
    OpCases(
        ATTENTION,
        _attention_arguments,
        small={
            ", causal": [
                _case((1, 2, 128, 64), Arrangement.HEADS_INSIDE, causal=True),
                _case((1, 1, 131, 40), Arrangement.SLICED, causal=True),
            ],
            ", causal and masked": [
                _case((2, 1, 77, 64), Arrangement.HEADS_INSIDE, causal=True, mask="padding")
            ],
            ", in a window or documents": [
                _case((1, 2, 200, 64), Arrangement.HEADS_INSIDE, causal=True, window=37),
                _case((2, 1, 200, 32), causal=True, mask="padding", window=90, document=75),
            ],
            ", grouped heads": [
                _case((1, 4, 65, 128), Arrangement.HEADS_INSIDE, group=2, causal=True),
                _case((1, 3, 9, 16), group=3),
            ],
            ", masked": [
                _case((2, 2, 37, 32), keys=133, mask="boolean"),
                _case((1, 2, 33, 24), keys=19, mask="additive"),
            ],
            ", unmasked": [_case((1, 2, 64, 32)), _case((1, 2, 64, 32), Arrangement.MISALIGNED)],
        },
        large=_case((2, 6, 1024, 64), Arrangement.HEADS_INSIDE, causal=True),
    ),
    OpCases(
        BATCH_NORM,
        _norm_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 7, 11, 67), relu=True, add=True),
                _case((37, 19), Arrangement.SLICED, relu=True),
                _case((5, 9, 33), Arrangement.TRANSPOSED, training=False),
            ]
        },
        large=_case((32, 28, 28, 256), relu=True, add=True),
    ),
    OpCases(
        BIAS_DROPOUT_ADD,
        _dropout_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 37, 131), wide=True),
                _case((5, 1031), Arrangement.SLICED, p=0.7, bias=False),
                _case((67, 9), Arrangement.TRANSPOSED, p=0.0),
            ]
        },
        large=_case((8, 1024, 768)),
    ),
    OpCases(
        BIAS_GELU,
        _gelu_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 37, 131), approximate="none", wide=True),
                _case((5, 1031), Arrangement.SLICED, approximate="none"),
                _case((67, 9), Arrangement.TRANSPOSED),
            ]
        },
        large=_case((4, 1024, 3072)),
    ),
    OpCases(
        ADD_RELU,
        _relu_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 37, 131)),
                _case((5, 1032), Arrangement.SLICED),
                _case((3, 67, 9), Arrangement.TRANSPOSED),
            ]
        },
        large=_case((32, 28, 28, 256)),
    ),
    OpCases(
        RMS_NORM,
        _rms_norm_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 37, 131), wide=True),
                _case((5, 4099), Arrangement.SLICED, weight="frozen"),
                _case((67, 9), Arrangement.TRANSPOSED, weight=None),
            ],
            ", with a residual": [
                _case((2, 32, 256), add=True),
                _case((2, 32, 256), Arrangement.MISALIGNED, add=True),
                _case((3, 37, 131), Arrangement.SLICED, add=True, wide=True),
            ],
        },
        large=_case((2, 2048, 2048), add=True),
    ),
    OpCases(
        LAYER_NORM,
        _layer_norm_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((3, 37, 131), Arrangement.SLICED, wide=False),
                _case((67, 9), Arrangement.TRANSPOSED, bias=False),
            ]
        },
        large=_case((8, 1024, 768)),
    ),
    OpCases(
        SWIGLU,
        _swiglu_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((5, 1031), Arrangement.SLICED, activation="gelu_tanh"),
                _case((67, 9), Arrangement.TRANSPOSED, activation="gelu"),
            ]
        },
        large=_case((1, 1024, 8192)),
    ),
    OpCases(
        ROPE,
        _rope_arguments,
        small={
            "": [
                _case((2, 4, 16, 64)),
                _case((2, 4, 16, 64), Arrangement.MISALIGNED),
                _case((2, 12, 19, 128), Arrangement.HEADS_INSIDE, group=4, wide=True),
                _case((1, 3, 37, 40), Arrangement.SLICED, group=3, width=26),
            ]
        },
        large=_case((2, 32, 2048, 64), Arrangement.HEADS_INSIDE, group=4),
    ),
    OpCases(
        CROSS_ENTROPY,
        _cross_entropy_arguments,
        small={
            "": [
                *_DENSE_THEN_MISALIGNED,
                _case((5, 8209), Arrangement.SLICED, reduction="mean", smoothing=0.1),
                _case((67, 9), Arrangement.TRANSPOSED, reduction="sum"),
            ]
        },
        large=_case((128, 128256)),
    ),
    OpCases(
        EXPERTS,
        _experts_arguments,
        small={
            "": [
                _case((80, 64), count=2, width=32, chosen=1),
                _case((80, 64), Arrangement.MISALIGNED, count=2, width=32, chosen=1),
            ],
            ", other gates": [
                _case((37, 19), Arrangement.SLICED, count=3, width=21, chosen=4, biased=True, gate="pairs"),
                _case((9, 33), Arrangement.TRANSPOSED, count=2, width=5, choices=1, gate="GELU"),
            ],
        },
        large=_case((4096, 1024), count=32, width=384, choices=4),
    ),
    OpCases(
        ROUTED_MATMUL,
        _routed_arguments,
        small={"": [_case((37, 2, 19), Arrangement.SLICED, count=3, width=21)]},
        large=_case((2048, 1, 1024), count=8, width=512),
    ),
]
"""Every fused op but `uniform`, which has no gradient and must match bit for bit: see `check_uniform`."""


def small_checks() -> Iterator[Check]:
    """Yields the checks on small tensors. The most used precision comes first, in case time runs out."""
    yield Check("PyTorch's own matmul", check_matmul)
    yield Check(UNIFORM.name, check_uniform)
    for precision in PRECISIONS:
        for each in OP_CASES:
            for title_suffix, cases in each.small.items():
                run = functools.partial(check_op, each.op, each.draw_arguments, cases, precision)
                yield Check(f"{each.op.name}{title_suffix}, {dtype_name(precision)}", run)


def large_checks() -> Iterator[Check]:
    """Yields one check of each op at a real model's size."""
    for each in OP_CASES:
        run = functools.partial(check_op, each.op, each.draw_arguments, [each.large], torch.bfloat16)
        yield Check(f"{each.op.name}, large, bfloat16", run)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_op(
    op: FusedOp,
    draw_arguments: DrawArguments,
    cases: list[Case],
    precision: torch.dtype,
    device: torch.device,
) -> Outcome:
    """Compares the op with its reference in float64. The tolerance goes by eager's own error."""
    comparison = Comparison()
    last_calls: list[Callable[[], object]] = []
    for case in cases:
        # These stay alive, or a replay with stale addresses would find the new tensors at them.
        earlier_tensors = []
        for seed in range(_CALLS):
            # All three draw the same values.
            fused_draw, eager_draw = Operands(seed, device, precision), Operands(seed, device, precision)
            exact_draw = Operands(seed, device, precision, exact=True)
            fused_arguments, eager_arguments, exact_arguments = (
                draw_arguments(draw, case.shape, case.arrangement, **case.options)
                for draw in (fused_draw, eager_draw, exact_draw)
            )
            ignored = _near_kink(op, exact_arguments)
            fused = _both_passes(op.function, fused_arguments, fused_draw, case, ignored)
            eager = _both_passes(op.reference, eager_arguments, eager_draw, case, ignored)
            exact = _both_passes(op.reference, exact_arguments, exact_draw, case, ignored)
            earlier_tensors.append((fused_arguments, fused))
            comparison.close(
                f"{case}, call {seed + 1}", fused, eager=eager, answer=exact, precision=precision
            )
        last_calls.append(
            functools.partial(_both_passes, op.function, fused_arguments, fused_draw, case, None)
        )
    return _with_kernel_names(comparison.outcome(), last_calls, device)


def _with_kernel_names(outcome: Outcome, calls: list[Callable[[], object]], device: torch.device) -> Outcome:
    """Adds to the outcome the names of the Triton kernels that the calls launch.

    An op may take its PyTorch path although Triton is there, as attention does on an old card. That must not
    pass for a check of its kernel, so it counts as skipped.
    """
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


def _near_kink(op: FusedOp, arguments: Arguments) -> Tensor | None:
    """Marks the elements whose input to batch norm's ReLU is near zero. Returns None without such a ReLU."""
    if not arguments.get("relu"):
        return None
    with torch.no_grad():
        before_relu, *_ = op.reference(**arguments | {"relu": False})
    return before_relu.abs() < _KINK


def _both_passes(
    function: Callable[..., Any], arguments: Arguments, draw: Operands, case: Case, ignored: Tensor | None
) -> dict[str, Tensor]:
    """Runs forward and backward, and returns all results and gradients by name.

    Each result gets a random gradient, except statistics, which have fewer dimensions than the first. The
    first's is zero where `ignored` is true.
    """
    results = function(**arguments)
    first, *others = results if isinstance(results, tuple) else (results,)
    activations = [result for result in (first, *others) if result.ndim == first.ndim]
    arrangement = case.arrangement if first.ndim else Arrangement.DENSE
    grads = [draw.normal(result.shape, arrangement).to(result.dtype) for result in activations]
    if ignored is not None:
        grads[0].masked_fill_(ignored, 0)
    learned = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    named = {"result": first}
    for number, result in enumerate(others, 2):
        named[f"result {number}"] = result
    for name, gradient in zip(learned, torch.autograd.grad(activations, list(learned.values()), grads)):
        named[f"gradient of {name}"] = gradient
    return named


def check_uniform(device: torch.device) -> Outcome:
    """Checks that whole tensors, and a rank's piece of one with over 2**32 rows, have the defined bits."""
    comparison = Comparison()
    piece_rows = torch.tensor([3, 4, 2**31 + 1, 2**32 + 5, 2**40], device=device)
    piece_cols = torch.cat([torch.arange(5, 42), torch.arange(90, 101)]).to(device)
    piece_size = [len(piece_rows), len(piece_cols)]
    for dtype in (torch.float32, torch.float64):
        keys = [Operands(seed, device, dtype).key() for seed in range(_CALLS)]
        for number, key in enumerate(keys, 1):
            calls = {
                "[64, 256]": (key, [64, 256], dtype, _STREAM),
                "[37, 131]": (key, [37, 131], dtype, _STREAM),
                "a piece": (key, piece_size, dtype, _STREAM, piece_rows, piece_cols),
            }
            for name, args in calls.items():
                title = f"{name}, {dtype_name(dtype)}, call {number}"
                comparison.equal(title, UNIFORM.function(*args), UNIFORM.reference(*args))
    last_call = functools.partial(UNIFORM.function, key, piece_size, torch.float32, _STREAM)
    return _with_kernel_names(comparison.outcome(), [last_call], device)


def check_matmul(device: torch.device) -> Outcome:
    """Checks PyTorch's own matmul, which tells a faulty device or library from a fault of funcpar's."""
    comparison = Comparison()
    # Small integers multiply exactly in every dtype.
    a, b = torch.randint(-1, 2, (2, 256, 256), generator=torch.Generator().manual_seed(0))
    for dtype in (*PRECISIONS, torch.float64):
        comparison.equal(dtype_name(dtype), a.to(device, dtype) @ b.to(device, dtype), (a @ b).to(dtype))
    return comparison.outcome()
