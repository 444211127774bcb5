"""The fused op `rope`, which rotates pairs of features by their token's angles.

A pass takes one tensor `[batch, heads, length, depth]`, or queries and keys together, then the tables `cos`
and `sin`, and then a `Rotation`. It is linear in those tensors, so backward is the same pass, transposed, and
keeps only the tables.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.sizes import traced_value
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.fused_op import FusedOp, FusedPass, TensorType, WarmupCall
from funcpar.ops.operands import block_elements, check_floating, compute_dtype

WIDEST_ROTATION = 1024
"""The kernel holds a head's rotated features in registers. More take the PyTorch path."""


class Rotation(NamedTuple):
    """The last arguments of a pass."""

    width: int
    """How many features are rotated. The rest are copied. The tables are as wide, or half as wide if the
    two features of a pair share their entries."""
    interleaved: bool
    """Whether a pair is two neighbours, and not one feature from each half."""
    transposed: bool
    heads_first: bool
    """Whether the heads come before the tokens in the results' memory."""
    dtype: torch.dtype
    """That of the results."""


_ROTATION_SCHEMA = "int width, bool interleaved, bool transposed, bool heads_first, ScalarType dtype"


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Computes `x * cos + rotate_half(x) * sin` for both `q` and `k`, as transformers does.

    They are `[batch, heads, length, depth]`, and may differ in their heads. The tables are `[length, width]`
    or `[batch, length, width]`, where a batch of 1 broadcasts. If they are narrower than a head, the rest of
    it is left as it is. 16-bit inputs are computed in float32. Wider tables do not widen the results.
    """
    _check(q, k, cos, sin)
    return _rotate_both(q, k, cos, sin)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, x in {"q": q, "k": k, "cos": cos, "sin": sin}.items():
        check_floating("rope", name, x)
        if x.device != q.device:
            raise ArgumentError(f"rope: q is on {q.device}, but {name} is on {x.device}. Move one of them.")
    if k.dtype != q.dtype:
        raise ArgumentTypeError(f"rope: q is {q.dtype}, but k is {k.dtype}. Cast one of them.")
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        raise ArgumentError(
            "rope: q and k must be [batch, heads, length, depth], and may differ only in their heads, but "
            f"they have the shapes {tuple(q.shape)} and {tuple(k.shape)}."
        )
    batch, _, length, depth = q.shape
    leading_shapes = (length,), (1, length), (batch, length), (1, 1, length), (batch, 1, length)
    has_tokens = cos.shape == sin.shape and tuple(cos.shape[:-1]) in leading_shapes
    if not has_tokens or cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= depth:
        raise ArgumentError(
            f"rope: q has shape {tuple(q.shape)}, so cos and sin must both be [{length}, width] or "
            f"[{batch}, {length}, width], with an even width of at most {depth}. They have the shapes "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}."
        )


@opaque
def _rotate_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    shape = cos.shape[0] if cos.ndim > 2 else 1, 1, *cos.shape[-2:]
    rotation = Rotation(int(cos.shape[-1]), False, False, is_heads_first(*q.stride()[1:3]), q.dtype)
    return PAIR(q, k, cos.reshape(shape), sin.reshape(shape), *rotation)


def is_heads_first(head_stride: int, token_stride: int) -> bool:
    """Says whether a tensor with these strides has its heads before its tokens in memory."""
    return traced_value(head_stride) > traced_value(token_stride)


def _arguments(args: Sequence[Any]) -> tuple[list[Tensor], Tensor, Tensor, Rotation]:
    """Groups a pass's arguments: the one or two tensors to rotate, `cos`, `sin`, and the rest."""
    *tensors, cos, sin = args[: -len(Rotation._fields)]
    return tensors, cos, sin, Rotation(*args[-len(Rotation._fields) :])


def _as_results(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _as_list(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _fake(*args: Any) -> Any:
    tensors, _, _, rotation = _arguments(args)
    order = (0, 1, 2, 3) if rotation.heads_first else (0, 2, 1, 3)
    return _as_results(
        [torch.empty_permuted(x.shape, order, dtype=rotation.dtype, device=x.device) for x in tensors]
    )


def _pairs(x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """Returns views of the first and of the second feature of each pair, in a head or in a table."""
    width = rotation.width
    if x.shape[-1] < width:
        return x, x
    if rotation.interleaved:
        return x[..., 0:width:2], x[..., 1:width:2]
    return x[..., : width // 2], x[..., width // 2 : width]


def _rotated_pairs(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    first, second = _pairs(x.to(compute_dtype(x, cos, sin)), rotation)
    (cos_first, cos_second), (sin_first, sin_second) = _pairs(cos, rotation), _pairs(sin, rotation)
    if rotation.transposed:
        sin_first, sin_second = -sin_second, -sin_first
    return first * cos_first - second * sin_first, second * cos_second + first * sin_second


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> Tensor:
    stacked = torch.stack(_rotated_pairs(x, cos, sin, rotation), -1 if rotation.interleaved else -2)
    rotated = stacked.reshape(*x.shape[:-1], rotation.width)
    rest = x.narrow(-1, rotation.width, x.shape[-1] - rotation.width)
    return torch.cat([rotated.to(rotation.dtype), rest.to(rotation.dtype)], -1)


def _formula(*args: Any) -> Any:
    tensors, cos, sin, rotation = _arguments(args)
    return _as_results([_rotated(x, cos, sin, rotation) for x in tensors])


def _kernel(runner: Any, results: Any, *args: Any) -> None:
    from funcpar.triton_kernels import rope as kernels

    tensors, cos, sin, (width, interleaved, transposed, _, _) = _arguments(args)
    dtype = compute_dtype(*tensors, cos, sin)
    kernels.rotate(runner, tensors, _as_list(results), cos, sin, width, interleaved, transposed, dtype)


def _blockwise(results: Any, *args: Any) -> None:
    tensors, cos, sin, rotation = _arguments(args)
    for x, out in zip(tensors, _as_list(results)):
        batch, heads, length, depth = x.shape
        tokens = max(block_elements(x) // max(batch * heads * depth, 1), 1)
        tables = [table.expand(-1, -1, length, -1) for table in (cos, sin)]
        for out_block, x_block, *table_blocks in zip(*(each.split(tokens, 2) for each in (out, x, *tables))):
            cos_block, sin_block = table_blocks
            rotated = _rotated_pairs(x_block, cos_block, sin_block, rotation)
            for target, value in zip(_pairs(out_block, rotation), rotated):
                target.copy_(value)
        out[..., rotation.width :] = x[..., rotation.width :]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, cos, sin, ctx.rotation = _arguments(inputs)
    x = tensors[0]
    ctx.inverse = ctx.rotation._replace(
        transposed=not ctx.rotation.transposed, heads_first=is_heads_first(*x.stride()[1:3]), dtype=x.dtype
    )
    trains_tables = any(ctx.needs_input_grad[len(tensors) :])
    ctx.save_for_backward(cos, sin, *(tensors if trains_tables else ()))


def _vjp(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, *tensors = ctx.saved_tensors
    of_tensors = (SINGLE if len(grads) == 1 else PAIR)(*grads, cos, sin, *ctx.inverse)
    of_tables = None, None
    if tensors:
        _, pullback, *_ = torch.func.vjp(lambda *tables: _formula(*tensors, *tables, *ctx.rotation), cos, sin)
        of_tables = pullback(_as_results(grads))
    return *_as_list(of_tensors), *of_tables, *[None] * len(Rotation._fields)


def _pair_signature(call: Any) -> str:
    """`h` counts key heads and `g` the query heads that share each, as in attention's rule."""
    q_heads, k_heads = call.q.shape[1], call.k.shape[1]
    q, k = ("b (h g) s _", "b h s _") if k_heads and q_heads % k_heads == 0 else ("b _ s _", "b _ s _")
    return f"{q}, {k}, b _ s _, b _ s _ -> {q}, {k}"


def _pass(schema: str, signature: Any) -> FusedPass:
    return FusedPass(
        schema,
        fake=_fake,
        formula=_formula,
        kernel=_kernel,
        kernel_accepts=lambda *args: _arguments(args)[-1].width <= WIDEST_ROTATION,
        blockwise=_blockwise,
        rule=dict(signature=signature, flops=3),
        setup_context=_setup_context,
        backward=_vjp,
    )


SINGLE = _pass(
    f"rope(Tensor x, Tensor cos, Tensor sin, {_ROTATION_SCHEMA}) -> Tensor",
    "b h s _, b _ s _, b _ s _ -> b h s _",
)
PAIR = _pass(
    f"rope_pair(Tensor q, Tensor k, Tensor cos, Tensor sin, {_ROTATION_SCHEMA}) -> (Tensor, Tensor)",
    _pair_signature,
)


# The record.


def _reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.ndim == 3:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

    def rotated(x: Tensor) -> Tensor:
        head, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = head.chunk(2, -1)
        head = (head * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)
        return torch.cat([head, rest], -1) if rest.shape[-1] else head

    return rotated(q), rotated(k)


def _of_projections(q: Tensor, k: Tensor, table: Tensor) -> Tensor:
    """Rotates the transposed views that attention takes, by tables that are not trained."""
    q, k = rope(q.transpose(1, 2), k.transpose(1, 2), table.detach(), table.detach())
    return q + k + table


def _warmup_calls(tokens: int, width: int, dtype: torch.dtype) -> Iterator[WarmupCall]:
    """Yields a call for each of the two usual depths of a head."""
    for depth in (64, 128):
        x = TensorType((1, tokens, max(width // depth, 1), depth), dtype)
        yield WarmupCall(_of_projections, [x, x, TensorType((tokens, depth), dtype)])


ROPE = FusedOp(
    name="rope",
    function=rope,
    reference=_reference,
    forward=PAIR,
    other_forwards=(SINGLE,),
    is_counted=lambda call: not call.transposed,
    warmup_calls=_warmup_calls,
)
