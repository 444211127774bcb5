"""The patterns that hand `scaled_dot_product_attention` to the best kernel.

    a mask that is causal, or the same for every query       is_causal, and one row of a mask at most
    key and value heads repeated for their groups            the heads as they were, with enable_gqa
    keys and values that were added to an empty cache        the tensors as they were, without that copy
    dropout                                                  our kernel, whose mask is the same on every mesh

A model that sees its data passes `is_causal` and `enable_gqa` itself. While it is traced it cannot tell that
it may, and writes both out.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from funcpar._torch.interception import seen_into
from funcpar._torch.ops import argument_values, parameters_of, split_arguments
from funcpar._torch.tracing import from_functional, may_be_differentiated, to_functional, untransformed
from funcpar.capture.fusions.fusion import Chain, Fusion, Pattern, is_counter_based
from funcpar.capture.fusions.masks import SimpleMask
from funcpar.capture.tape import Record, map_tensors
from funcpar.ir.graph import leaves
from funcpar.ops.attention import attention

Run = Callable[[], Tensor]


class Copied(NamedTuple):
    """The tensor has the values of `original()`."""

    original: Run


class Expanded(NamedTuple):
    """The tensor is `heads`, of shape `[batch, heads, 1, length, width]`, expanded along dimension 2."""

    heads: Tensor


class Repeated(NamedTuple):
    """The tensor is `heads()` with each head repeated, along dimension 1 of 4."""

    heads: Run


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout_p: float
    causal: bool
    scale: float | None
    grouped: bool


class _KeysAndValues(NamedTuple):
    key: Tensor
    value: Tensor
    chains: tuple[Chain, ...] = ()
    """The repeats and copies that these two come before."""


def _cat(fusion: Fusion, run: Run, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    is_pair = isinstance(tensors, list | tuple) and [getattr(x, "ndim", None) for x in tensors] == [1, 4]
    if not is_pair or tensors[0].numel() or tensors[0].dtype != tensors[1].dtype or tensors[1].stride(3) != 1:
        return NotImplemented
    x = tensors[1]
    with fusion.recorder.watch() as records:
        y = run()
    copies = [record for record in records if record.op is torch.ops.aten.cat.default]
    return fusion.note(y, fusion.start(copies).through(x), Copied(lambda: x))


def _add_group_dimension(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An index of `None` and slices, or `unsqueeze`, with which the repeating of heads begins."""
    if not (found := fusion.recall(input, Copied)) or input.ndim != 4:
        return NotImplemented
    (chain, copied), y = found, run()
    is_view = all(x is None or isinstance(x, int | slice) for x in leaves((args, tuple(kwargs.values()))))
    if not is_view or y.shape != (*input.shape[:2], 1, *input.shape[2:]):
        return y
    return fusion.note(y, chain, Copied(lambda: copied.original().unsqueeze(2)))


def _before_copy(fusion: Fusion, x: Tensor) -> tuple[Chain, Tensor]:
    """The start of a repeat of `x`, and the tensor that is repeated."""
    if found := fusion.recall(x, Copied):
        return found[0], found[1].original()
    return fusion.start([]).through(x), x


def _expand(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.ndim != 5 or input.shape[2] != 1:
        return NotImplemented
    y = run()
    if y.ndim != 5 or y.shape[:2] + y.shape[3:] != input.shape[:2] + input.shape[3:]:
        return y
    chain, heads = _before_copy(fusion, input)
    return fusion.note(y, chain, Expanded(heads))


def _merge_groups(fusion: Fusion, run: Run, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (found := fusion.recall(input, Expanded)):
        return NotImplemented
    (chain, expanded), y = found, run()
    batch, heads, group, length, width = input.shape
    if y.shape != (batch, heads * group, length, width):
        return y
    return fusion.note(y, chain, Repeated(lambda: expanded.heads.squeeze(2)))


def _repeat_interleave(
    fusion: Fusion, run: Run, input: Tensor, repeats: Any = None, dim: Any = None, **kwargs: Any
) -> Any:
    if input.ndim != 4 or not isinstance(repeats, int) or dim not in (1, -3):
        return NotImplemented
    chain, heads = _before_copy(fusion, input)
    return fusion.note(run(), chain, Repeated(lambda: heads))


def _keys_and_values(fusion: Fusion, query: Tensor, key: Tensor, value: Tensor) -> Iterator[_KeysAndValues]:
    """The two before any repeat of their heads or copy into a cache; then the two as they are."""
    keys, values = fusion.recall(key, Repeated), fusion.recall(value, Repeated)
    if keys and values and query.ndim == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        few = _KeysAndValues(keys[1].heads(), values[1].heads(), (keys[0], values[0]))
        if few.key.shape[1] == few.value.shape[1]:
            yield few
    key_copy, value_copy = fusion.recall(key, Copied), fusion.recall(value, Copied)
    if key_copy and value_copy:
        yield _KeysAndValues(key_copy[1].original(), value_copy[1].original(), (key_copy[0], value_copy[0]))
    yield _KeysAndValues(key, value)


def _simplified(fusion: Fusion, query: Tensor, key: Tensor, mask: Tensor | None) -> SimpleMask | None:
    """A mask that does not fit the call is left for PyTorch to refuse."""
    if mask is None or not 2 <= mask.ndim <= query.ndim == key.ndim or mask.device != query.device:
        return None
    scores = (*query.shape[:-1], key.shape[-2])
    fits = all(size in (1, whole) for size, whole in zip(reversed(mask.shape), reversed(scores)))
    if not fits or mask.dtype not in (torch.bool, torch.float32, query.dtype) or may_be_differentiated(mask):
        return None
    fake = from_functional(untransformed(mask))
    if fake.shape != mask.shape:  # `vmap` gives each sample its own
        return None
    return fusion.masks.simplify(fake)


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
    if is_causal and attn_mask is not None:  # which PyTorch refuses
        return NotImplemented
    simple = _simplified(fusion, query, key, attn_mask)
    causal, mask = simple or (bool(is_causal), attn_mask)
    drops = is_counter_based(query, dropout_p)
    # Only PyTorch knows which of its kernels takes what, so each form is tried. Those that are not used die.
    for operands in _keys_and_values(fusion, query, key, value):
        if not (drops or simple or operands.chains):
            break
        grouped = enable_gqa or operands.key.shape != key.shape
        tensors = _as_autocast_would(query, operands.key, operands.value)
        call = _Call(*tensors, mask, dropout_p, causal, scale, grouped)
        out = _with_dropout(fusion, call) if drops else _on_pytorchs_kernel(fusion, call)
        if out is not None:
            for chain in operands.chains:
                fusion.finish(chain, out)
            return out
    return NotImplemented


def _as_autocast_would(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kind = query.device.type
    if not torch.is_autocast_enabled(kind) or query.dtype == torch.float64:
        return query, key, value
    dtype = torch.get_autocast_dtype(kind)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _on_pytorchs_kernel(fusion: Fusion, call: _Call) -> Tensor | None:
    """The attention, or None if no fused kernel takes these arguments."""
    needs_both = call.causal and call.mask is not None
    try:
        with fusion.recorder.watch() as records:
            out = F.scaled_dot_product_attention(
                *call[:5], call.causal and not needs_both, scale=call.scale, enable_gqa=call.grouped
            )
    except RuntimeError:  # as when `sdpa_kernel` allows no kernel that takes this form
        return None
    kernel = next((record for record in records if "_scaled_dot_product" in record.op.name()), None)
    if kernel is None:
        return None
    if not needs_both:
        return out
    if "cudnn" in kernel.op.name() and fusion.masks.simplify(kernel.args[3]) is None:
        # PyTorch 2.11 gives cuDNN a finite number in place of -inf. A query whose keys are all padding would
        # then attend to them, where the efficient kernel gives it zeros.
        others = [SDPBackend.EFFICIENT_ATTENTION] if torch.backends.cuda.mem_efficient_sdp_enabled() else []
        with sdpa_kernel([*others, SDPBackend.MATH]):
            return _on_pytorchs_kernel(fusion, call)
    return _again_as_causal(kernel, call)


def _again_as_causal(kernel: Record, call: _Call) -> Tensor | None:
    """Repeats a kernel's call with `is_causal`. Kernels take that beside a mask; the function does not."""
    if kernel.args[0].shape != call.query.shape:  # PyTorch has reshaped the operands
        return None
    names = [parameter.name for parameter in parameters_of(kernel.op)]
    values = argument_values(kernel.op, kernel.args, kernel.kwargs)
    values[:3] = call.query, call.key, call.value
    values[3:] = map_tensors(lambda mask: to_functional(mask, requires_grad=False, leaf=True), values[3:])
    values[names.index("is_causal")] = True
    args, kwargs = split_arguments(kernel.op, values)
    return kernel.op(*args, **kwargs)[0]


def _with_dropout(fusion: Fusion, call: _Call) -> Tensor | None:
    """PyTorch's kernels draw masks that depend on the layout, so ours takes their place."""
    query, key, value = call[:3]
    if not call.grouped and query.ndim > 2 and key.shape[-3:-2] not in ((), (1,), query.shape[-3:-2]):
        return None  # PyTorch refuses heads that differ, or broadcasts the query's
    scale = 1 / math.sqrt(query.shape[-1]) if call.scale is None else float(call.scale)
    random = fusion.key.to(query.device), call.dropout_p, next(fusion.streams)
    with torch.autocast(query.device.type, enabled=False):
        return attention(query, key, value, call.mask, *random, call.causal, scale)


def _multi_head_attention(fusion: Fusion, run: Run, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's modules make this one call, which would hide the attention and the dropout inside it."""
    with fusion:
        return seen_into(F.multi_head_attention_forward)(*args, **kwargs)


ROWS: list[tuple[Pattern, list[Any]]] = [
    (_cat, [torch.cat, torch.concat]),
    (_add_group_dimension, [Tensor.__getitem__, Tensor.unsqueeze, torch.unsqueeze]),
    (_expand, [Tensor.expand]),
    (_merge_groups, [Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten]),
    (_repeat_interleave, [Tensor.repeat_interleave, torch.repeat_interleave]),
    (_attention, [F.scaled_dot_product_attention]),
    (_multi_head_attention, [F.multi_head_attention_forward]),
]
