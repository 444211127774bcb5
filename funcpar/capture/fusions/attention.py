"""The patterns that hand `scaled_dot_product_attention` to the best kernel.

    where the model passes                                   the kernel gets
    a mask that is causal, or the same for every query       is_causal, and one row of a mask at most
    key and value heads repeated for their groups            the heads as they were, with enable_gqa
    keys and values that were added to an empty cache        the tensors as they were, without that copy
    a causal mask with a window or with packed documents     our kernel, which skips what those hide
    dropout                                                  our kernel, whose mask is the same on every mesh

A model that sees its data passes `is_causal` and `enable_gqa` itself. While it is traced it cannot tell that
it may, and writes both out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from funcpar._torch.interception import seen_into
from funcpar._torch.ops import argument_values, parameters_of, split_arguments
from funcpar._torch.tracing import from_functional, may_be_differentiated, to_functional, untransformed
from funcpar.capture.fusions.bias_dropout_add import can_replace_dropout
from funcpar.capture.fusions.fusion import Fusion, Match, Run, Steps
from funcpar.capture.fusions.masks import SimpleMask
from funcpar.capture.tape import Record
from funcpar.core.nested import leaves, map_tensors
from funcpar.ops.attention import attention


class CopiedHeads(NamedTuple):
    """The fact that a tensor is a copy of `original()`, made by adding that to an empty cache."""

    original: Run


class ExpandedHeads(NamedTuple):
    """The fact that a tensor is `heads`, of shape `[batch, heads, 1, length, width]`, with the 1 expanded."""

    heads: Tensor


class RepeatedHeads(NamedTuple):
    """The fact that a tensor `[batch, heads, length, width]` is `heads()` with each head repeated."""

    heads: Run


class _AttentionArguments(NamedTuple):
    """One form of a call of `scaled_dot_product_attention`. Unlike that, it may be causal and have a mask."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None
    enable_gqa: bool
    window: int
    starts: Tensor | None


class _KeysAndValues(NamedTuple):
    """Keys and values that an attention could read."""

    key: Tensor
    value: Tensor
    matches: tuple[Match, ...] = ()
    """The matches of the repeats and copies that reading these two would skip."""


def _append_to_empty_cache(fusion: Fusion, run: Run, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes a `cat` of an empty vector, which is how a cache starts, and a tensor of heads."""
    if not isinstance(tensors, list | tuple) or [getattr(x, "ndim", None) for x in tensors] != [1, 4]:
        return NotImplemented
    cache, heads = tensors
    if cache.numel() or cache.dtype != heads.dtype or heads.stride(3) != 1:
        return NotImplemented
    with fusion.recorder.watch() as records:
        y = run()
    copies = [record for record in records if record.op is torch.ops.aten.cat.default]
    return fusion.note(y, fusion.start(copies).relying_on(heads), CopiedHeads(lambda: heads))


def _add_group_dimension(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Carries a copy's fact through `x[:, :, None]` or `unsqueeze`, with which a repeat of heads begins."""
    note = fusion.recall(input, CopiedHeads)
    if note is None or input.ndim != 4:
        return NotImplemented
    y = run()
    is_view = all(x is None or isinstance(x, int | slice) for x in leaves((args, tuple(kwargs.values()))))
    batch, heads, length, width = input.shape
    if not is_view or y.shape != (batch, heads, 1, length, width):
        return y
    return fusion.note(y, note.match, CopiedHeads(lambda: note.fact.original().unsqueeze(2)))


def _start_repeat(fusion: Fusion, x: Tensor) -> tuple[Match, Tensor]:
    """Returns the match for a repeat of `x`, and the tensor to read instead: `x` before any copy."""
    if note := fusion.recall(x, CopiedHeads):
        return note.match, note.fact.original()
    return fusion.start([]).relying_on(x), x


def _expand(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.ndim != 5 or input.shape[2] != 1:
        return NotImplemented
    y = run()
    if y.ndim != 5 or y.shape[:2] != input.shape[:2] or y.shape[3:] != input.shape[3:]:
        return y
    match, heads = _start_repeat(fusion, input)
    return fusion.note(y, match, ExpandedHeads(heads))


def _merge_groups(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    note = fusion.recall(input, ExpandedHeads)
    if note is None:
        return NotImplemented
    y = run()
    batch, heads, group, length, width = input.shape
    if y.shape != (batch, heads * group, length, width):
        return y
    return fusion.note(y, note.match, RepeatedHeads(lambda: note.fact.heads.squeeze(2)))


def _repeat_interleave(
    fusion: Fusion, run: Run, input: Any = None, repeats: Any = None, dim: Any = None, **kwargs: Any
) -> Any:
    # With a tensor of `repeats`, the function may be given no `input`.
    if not isinstance(repeats, int) or input.ndim != 4 or dim not in (1, -3):
        return NotImplemented
    match, heads = _start_repeat(fusion, input)
    return fusion.note(run(), match, RepeatedHeads(lambda: heads))


def _keys_and_values(fusion: Fusion, query: Tensor, key: Tensor, value: Tensor) -> Iterator[_KeysAndValues]:
    """Yields keys and values as they were before a repeat, then before a copy, and last as they are."""
    key_repeat, value_repeat = fusion.recall(key, RepeatedHeads), fusion.recall(value, RepeatedHeads)
    if (
        key_repeat
        and value_repeat
        and query.ndim == 4
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
    ):
        key_heads, value_heads = key_repeat.fact.heads(), value_repeat.fact.heads()
        if key_heads.shape[1] == value_heads.shape[1]:
            yield _KeysAndValues(key_heads, value_heads, (key_repeat.match, value_repeat.match))
    key_copy, value_copy = fusion.recall(key, CopiedHeads), fusion.recall(value, CopiedHeads)
    if key_copy and value_copy:
        matches = key_copy.match, value_copy.match
        yield _KeysAndValues(key_copy.fact.original(), value_copy.fact.original(), matches)
    yield _KeysAndValues(key, value)


def _simplify_mask(fusion: Fusion, query: Tensor, key: Tensor, mask: Tensor | None) -> SimpleMask | None:
    """Returns a simpler form of the mask, if any. One that does not fit is left for PyTorch to refuse."""
    if mask is None or not 2 <= mask.ndim <= query.ndim == key.ndim or mask.device != query.device:
        return None
    scores_shape = (*query.shape[:-1], key.shape[-2])
    sizes = zip(reversed(mask.shape), reversed(scores_shape))
    if not all(mask_size in (1, size) for mask_size, size in sizes):
        return None
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) or may_be_differentiated(mask):
        return None
    mask_on_tape = from_functional(untransformed(mask))
    if mask_on_tape.shape != mask.shape:  # `vmap` gives each sample its own mask.
        return None
    return fusion.masks.simplify(mask_on_tape)


def _attention(
    fusion: Fusion,
    run: Run,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if is_causal and attn_mask is not None:  # PyTorch refuses that.
        return NotImplemented
    has_dropout = can_replace_dropout(query, dropout_p)
    simple_mask = _simplify_mask(fusion, query, key, attn_mask)
    can_take_bands = (has_dropout or dropout_p == 0) and _are_usual(query, key, value)
    if simple_mask and simple_mask.is_banded and not can_take_bands:
        simple_mask = None
    causal, mask, window, starts = simple_mask or SimpleMask(bool(is_causal), attn_mask)
    needs_our_kernel = has_dropout or bool(simple_mask and simple_mask.is_banded)
    # Only PyTorch knows which of its kernels takes what, so each form is tried. Unused tries are dead code.
    for operands in _keys_and_values(fusion, query, key, value):
        if not (has_dropout or simple_mask or operands.matches):
            break  # This form is the call as it was written.
        is_grouped = enable_gqa or operands.key.shape != key.shape
        tensors = _cast_as_autocast_would(query, operands.key, operands.value)
        call = _AttentionArguments(*tensors, mask, dropout_p, causal, scale, is_grouped, window, starts)
        out = _run_our_kernel(fusion, call) if needs_our_kernel else _run_pytorchs_kernel(fusion, call)
        if out is not None:
            for match in operands.matches:
                fusion.finish(match, out)
            return out
    return NotImplemented


def _are_usual(*operands: Tensor) -> bool:
    """Says whether these are floating-point heads `[batch, heads, length, width]` that PyTorch would take."""
    dtypes = {x.dtype for x in _cast_as_autocast_would(*operands)}
    return len(dtypes) == 1 and all(x.ndim == 4 and x.is_floating_point() for x in operands)


def _cast_as_autocast_would(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    device_type = query.device.type
    if not torch.is_autocast_enabled(device_type) or query.dtype == torch.float64:
        return query, key, value
    dtype = torch.get_autocast_dtype(device_type)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _run_pytorchs_kernel(fusion: Fusion, call: _AttentionArguments) -> Tensor | None:
    """Returns the attention, or None if none of PyTorch's fused kernels takes these arguments."""
    is_causal_and_masked = call.causal and call.mask is not None
    try:
        with fusion.recorder.watch() as records:
            out = F.scaled_dot_product_attention(
                call.query,
                call.key,
                call.value,
                call.mask,
                call.dropout_p,
                call.causal and not is_causal_and_masked,
                scale=call.scale,
                enable_gqa=call.enable_gqa,
            )
    except RuntimeError:  # as when `sdpa_kernel` allows no kernel that takes this form
        return None
    kernel = next((record for record in records if "_scaled_dot_product" in record.op.name()), None)
    if kernel is None:
        return None
    if not is_causal_and_masked:
        return out
    if "cudnn" in kernel.op.name() and fusion.masks.simplify(_arguments_of(kernel)["attn_bias"]) is None:
        # PyTorch 2.11 gives cuDNN a finite number in place of -inf. A query whose keys are all padding would
        # then attend to them, where the efficient kernel gives it zeros.
        others = [SDPBackend.EFFICIENT_ATTENTION] if torch.backends.cuda.mem_efficient_sdp_enabled() else []
        with sdpa_kernel([*others, SDPBackend.MATH]):
            return _run_pytorchs_kernel(fusion, call)
    return _run_again_as_causal(kernel, call)


def _arguments_of(record: Record) -> dict[str, Any]:
    """Returns all the arguments of a recorded op by name, in its schema's order."""
    names = [parameter.name for parameter in parameters_of(record.op)]
    return dict(zip(names, argument_values(record.op, record.args, record.kwargs)))


def _run_again_as_causal(kernel: Record, call: _AttentionArguments) -> Tensor | None:
    """Repeats a kernel's call with `is_causal`. Kernels take that beside a mask; the function does not."""
    recorded = _arguments_of(kernel)
    if recorded["query"].shape != call.query.shape:  # PyTorch has reshaped the operands.
        return None
    replaced = {"query": call.query, "key": call.key, "value": call.value, "is_causal": True}
    values = []
    for name, value in recorded.items():
        if name in replaced:
            values.append(replaced[name])
        else:  # The mask is a tensor on the tape, which must become one of the traced function again.
            values.append(
                map_tensors(lambda mask: to_functional(mask, requires_grad=False, leaf=True), value)
            )
    args, kwargs = split_arguments(kernel.op, values)
    out, *_ = kernel.op(*args, **kwargs)
    return out


def _run_our_kernel(fusion: Fusion, call: _AttentionArguments) -> Tensor | None:
    """Returns the attention from our own op, or None if PyTorch is to deal with these shapes."""
    query, key = call.query, call.key
    if not call.enable_gqa and query.ndim > 2 and key.ndim > 2 and key.shape[-3] not in (1, query.shape[-3]):
        return None  # PyTorch refuses numbers of heads that differ, or broadcasts the query's.
    scale = 1 / math.sqrt(query.shape[-1]) if call.scale is None else float(call.scale)
    random_key, stream = (fusion.key.to(query.device), next(fusion.streams)) if call.dropout_p else (None, 0)
    dropout = random_key, float(call.dropout_p), stream
    with torch.autocast(query.device.type, enabled=False):
        return attention(
            query, key, call.value, call.mask, *dropout, call.causal, scale, call.window, call.starts
        )


def _multi_head_attention(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    """Lets the patterns see the calls inside `F.multi_head_attention_forward`, which is one torch call."""
    with fusion:
        return seen_into(F.multi_head_attention_forward)(*args, **kwargs)


STEPS: Steps = [
    (_append_to_empty_cache, [torch.cat, torch.concat]),
    (_add_group_dimension, [Tensor.__getitem__, Tensor.unsqueeze, torch.unsqueeze]),
    (_expand, [Tensor.expand]),
    (_merge_groups, [Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten]),
    (_repeat_interleave, [Tensor.repeat_interleave, torch.repeat_interleave]),
    (_attention, [F.scaled_dot_product_attention]),
    (_multi_head_attention, [F.multi_head_attention_forward]),
]
