"""Ops that only move entries: views, and joining, cutting and padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from funcpar.core.layout import Shape
from funcpar.core.meta import Meta
from funcpar.rules.notation import Call, Rule, Site, Table, each, rows, term

aten = torch.ops.aten


def _factor_shapes(before: Shape, after: Shape) -> str:
    """The factors that two shapes of one size share, from the outermost. The rest stays whole."""
    if 0 in before:
        return f"{'_ ' * len(before)}-> {'_ ' * len(after)}"
    rests = [list(before), list(after)]
    atoms: list[list[list[str]]] = [[[] for _ in before], [[] for _ in after]]
    spent = [1, 1]
    while math.prod(rests[0]) > 1 or math.prod(rests[1]) > 1:
        at = [next((i for i, size in enumerate(rest) if size > 1), None) for rest in rests]
        shared = math.gcd(*(rest[i] for rest, i in zip(rests, at) if i is not None))
        if spent[0] == spent[1] and shared > 1:
            name, taken = f"f{spent[0]}", {0: shared, 1: shared}
        else:  # the side that lags gives up a dimension, until the two are level again
            side = int(spent[1] < spent[0])
            name, taken = "", {side: next(size for size in rests[side] if size > 1)}
        for side, size in taken.items():
            dim = at[side]
            assert dim is not None
            atoms[side][dim].append(name or str(size))
            rests[side][dim] //= size
            spent[side] *= size
    return " -> ".join(" ".join(f"({' '.join(dim)})" if dim else "_" for dim in side) for side in atoms)


def _reshape(call: Call) -> str:
    return _factor_shapes(call.self.shape, call.out.shape)


def _as_piece(site: Site, x: torch.Tensor, *args: Any) -> torch.Tensor:
    """`squeeze` would also drop a dimension that has size 1 only on this rank."""
    return x.reshape(site.out.shape)


def _permute(call: Call, order: Sequence[int]) -> str:
    return f"{term(call.self.ndim)} -> {' '.join(f'd{dim % call.self.ndim}' for dim in order)}"


def _transpose(call: Call, first: int, second: int) -> str:
    ndim = max(call.self.ndim, 1)
    swapped = {first: f"d{second % ndim}", second: f"d{first % ndim}"}
    return f"{term(call.self.ndim)} -> {term(call.self.ndim, swapped)}"


def _resized(call: Call) -> str:
    """A slice, or its gradient: a dimension that changes size stays whole."""
    return each(call.out.ndim, [] if call.operands[0].shape == call.out.shape else [call.dim])


def _padded(call: Call) -> str:
    pairs = zip(call.pad[::2], call.pad[1::2])
    return each(call.self.ndim, [-1 - i for i, pair in enumerate(pairs) if any(pair)])


def _sections(parts: Sequence[Meta], whole: Meta, dim: int) -> tuple[str, str]:
    """The terms of the parts and of the whole. Parts of equal length share a factor, as in a fused QKV."""
    lengths = [part.shape[dim] if part.ndim == whole.ndim else 0 for part in parts]
    equal = len(set(lengths) - {0}) == 1
    terms = (
        term(whole.ndim, {dim: "n" if equal and length else "_"}) if part.ndim == whole.ndim else "_"
        for part, length in zip(parts, lengths)
    )
    return "; ".join(terms), term(whole.ndim, {dim: f"({sum(map(bool, lengths))} n)" if equal else "_"})


def _split(call: Call) -> str:
    parts, whole = _sections(call.results, call.self, call.dim)
    return f"{whole} -> {parts}"


def _split_piece(site: Site, x: torch.Tensor, sizes: Any, dim: int) -> Sequence[torch.Tensor]:
    return x.split_with_sizes([piece.shape[dim] for piece in site.results], dim)


def _cat(call: Call) -> str:
    return " -> ".join(_sections(call.tensors, call.out, call.dim))


def _drops_dim(call: Call) -> str:
    return f"{term(call.self.ndim, {call.dim: '_'})} -> {term(call.self.ndim, {call.dim: ''})}"


def _adds_dim(call: Call) -> str:
    return f"{term(call.out.ndim, {call.dim: ''})} -> {term(call.out.ndim, {call.dim: '_'})}"


def _selected(call: Call) -> str:
    whole = term(call.self.ndim, {call.dim: "_"})
    return f"{whole}, {term(call.self.ndim, {call.dim: ''})} -> {whole}"


def _diagonal(template: str) -> Callable[[Call], str]:
    """In the template, `{0}` is the term of the matrices and `{1}` that of their diagonals."""

    def signature(call: Call) -> str:
        ndim, dims = max(call.operands[0].ndim, call.out.ndim), (call.dim1, call.dim2)
        return template.format(
            term(ndim, dict.fromkeys(dims, "_")), term(ndim, dict.fromkeys(dims, "")) + " _"
        )

    return signature


def _windows(template: str, ndim: int, dim: int) -> str:
    return template.format(term(ndim, {dim: "_"}))


def _repeat(call: Call) -> str:
    """The copies `r` may be split as well as what is copied."""
    new = len(call.repeats) - call.self.ndim
    repeated = (f"r{d}" if d < new else f"(r{d} d{d - new})" for d in range(len(call.repeats)))
    return f"{term(call.self.ndim)} -> {' '.join(repeated)}"


def _repeat_piece(site: Site, x: torch.Tensor, repeats: Sequence[int]) -> torch.Tensor:
    return x.repeat([site.sizes[f"r{d}"] for d in range(len(repeats))])


def _reinterpret(call: Call) -> str:
    return each(call.self.ndim, [] if call.self.shape == call.out.shape else [-1])


def _view(signature: Any, **fields: Any) -> Rule:
    return Rule(signature, linear=["self"], view=True, **fields)


TABLE: Table = {
    **rows(_view(_reshape, size="size"), aten.view.default, aten._unsafe_view.default),
    **rows(_view(_reshape, local=_as_piece), aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    aten.unsqueeze.default: _view(_reshape),
    **rows(_view("... -> ..."), aten.alias.default, aten.detach.default),
    aten.expand.default: _view("... -> ...", size="size"),
    aten.permute.default: _view(lambda call: _permute(call, call.dims)),
    aten.transpose.int: _view(lambda call: _transpose(call, call.dim0, call.dim1)),
    aten.t.default: _view(lambda call: _transpose(call, 0, -1)),
    aten.slice.Tensor: _view(_resized),
    **rows(_view(_drops_dim), aten.select.int, aten.unbind.int),
    **rows(
        _view(_split, local=_split_piece),
        aten.split.Tensor,
        aten.split_with_sizes.default,
        aten.unsafe_split.Tensor,
        aten.unsafe_split_with_sizes.default,
    ),
    aten.diagonal.default: _view(_diagonal("{0} -> {1}")),
    aten.unfold.default: _view(lambda call: _windows("{0} -> {0} _", call.self.ndim, call.dimension)),
    aten.view.dtype: Rule(_reinterpret, view=True),
    aten.view_as_real.default: Rule("... -> ... _", view=True),
    aten.view_as_complex.default: Rule("... _ -> ...", view=True),
    aten.slice_backward.default: Rule(_resized, linear=["grad_output"], size="input_sizes", flops=0),
    aten.select_backward.default: Rule(_adds_dim, linear=["grad_output"], size="input_sizes", flops=0),
    aten.cat.default: Rule(_cat, linear=["tensors"], flops=0),
    aten.stack.default: Rule(_adds_dim, linear=["tensors"], flops=0),
    aten.constant_pad_nd.default: Rule(_padded, linear=lambda call: [] if call.value else ["self"], flops=0),
    aten.slice_scatter.default: Rule(
        lambda call: each(call.self.ndim, [call.dim]), linear=["self src"], flops=0
    ),
    aten.select_scatter.default: Rule(_selected, linear=["self src"], flops=0),
    aten.diagonal_scatter.default: Rule(_diagonal("{0}, {1} -> {0}"), linear=["self src"], flops=0),
    aten.diagonal_backward.default: Rule(_diagonal("{1} -> {0}"), size="input_sizes", flops=0),
    aten.diag_embed.default: Rule(_diagonal("{1} -> {0}"), flops=0),
    aten.unfold_backward.default: Rule(
        lambda call: _windows("{0} _ -> {0}", call.out.ndim, call.dim), size="input_sizes"
    ),
    aten.repeat.default: Rule(_repeat, linear=["self"], flops=0, local=_repeat_piece),
    **rows(
        # Without dimensions, `roll` rolls the flattened tensor.
        Rule(lambda call: each(call.self.ndim, call.dims or range(call.self.ndim)), linear=["self"], flops=0),
        aten.flip.default,
        aten.roll.default,
        aten.rot90.default,
    ),
}
