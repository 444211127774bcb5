"""Ops that only move entries: views, and joining, cutting and padding."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from funcpar.core.layout import Shape
from funcpar.core.meta import Meta
from funcpar.rules.notation import Call, Rule, Site, Table, each, rows, term

aten = torch.ops.aten


class _Factoring:
    """Takes a shape apart into factors, from its outermost dimension inwards."""

    def __init__(self, shape: Shape) -> None:
        self.taken = 1
        """The product of the factors so far."""
        self._remaining = list(shape)
        self._factors: list[list[str]] = [[] for _ in shape]

    @property
    def next_size(self) -> int:
        """What is left of the outermost dimension that is not used up, or 1 if all are."""
        return next((size for size in self._remaining if size > 1), 1)

    def take(self, size: int, name: str) -> None:
        """Takes a factor out of the outermost dimension that is not used up."""
        dim = self._remaining.index(self.next_size)
        self._factors[dim].append(name)
        self._remaining[dim] //= size
        self.taken *= size

    def term(self) -> str:
        return " ".join(f"({' '.join(factors)})" if factors else "_" for factors in self._factors)


def _factor_shapes(before: Shape, after: Shape) -> str:
    """Writes the signature of a reshape. It names the factors that both shapes share; the rest stay whole."""
    if 0 in before:
        return f"{'_ ' * len(before)}-> {'_ ' * len(after)}"
    source, target = _Factoring(before), _Factoring(after)
    shared_names = (f"f{number}" for number in itertools.count())
    while source.next_size > 1 or target.next_size > 1:
        shared = math.gcd(source.next_size, target.next_size)
        if source.taken == target.taken and shared > 1:
            name = next(shared_names)
            source.take(shared, name)
            target.take(shared, name)
        else:  # the shape that is behind gives up a dimension, until the two are level again
            behind = target if target.taken < source.taken else source
            behind.take(behind.next_size, str(behind.next_size))
    return f"{source.term()} -> {target.term()}"


def _reshape(call: Call) -> str:
    return _factor_shapes(call.self.shape, call.out.shape)


def _as_piece(site: Site, x: torch.Tensor, *args: Any) -> torch.Tensor:
    """Squeezes a rank's piece by reshaping it, since the op would also drop a dimension that is 1 only
    here."""
    return x.reshape(site.out.shape)


def _permute(call: Call, order: Sequence[int]) -> str:
    return f"{term(call.self.ndim)} -> {' '.join(f'd{dim % call.self.ndim}' for dim in order)}"


def _transpose(call: Call, first: int, second: int) -> str:
    ndim = max(call.self.ndim, 1)
    swapped = {first: f"d{second % ndim}", second: f"d{first % ndim}"}
    return f"{term(call.self.ndim)} -> {term(call.self.ndim, swapped)}"


def _resized(call: Call) -> str:
    """Writes the signature of a slice or of its gradient. A dimension that changes size stays whole."""
    return each(call.out.ndim, [] if call.operands[0].shape == call.out.shape else [call.dim])


def _padded(call: Call) -> str:
    pairs = zip(call.pad[::2], call.pad[1::2])
    return each(call.self.ndim, [-1 - i for i, pair in enumerate(pairs) if any(pair)])


def _sections(parts: Sequence[Meta], whole: Meta, dim: int) -> tuple[str, str]:
    """Returns the terms of a tensor's parts along `dim`, and the term of the whole.

    Parts of equal length share a factor `n` there, so that a fused QKV weight can be split.
    """
    # `cat` takes an empty vector beside tensors of any number of dimensions.
    lengths = [part.shape[dim] if part.ndim == whole.ndim else 0 for part in parts]
    nonempty = [length for length in lengths if length]
    are_equal = len(set(nonempty)) == 1
    terms = []
    for part, length in zip(parts, lengths):
        factor = "n" if are_equal and length else "_"
        terms.append(term(whole.ndim, {dim: factor}) if part.ndim == whole.ndim else "_")
    return "; ".join(terms), term(whole.ndim, {dim: f"({len(nonempty)} n)" if are_equal else "_"})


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
    """Returns a signature in whose template `{0}` is the term of the matrices and `{1}` that of their
    diagonals."""

    def signature(call: Call) -> str:
        ndim, dims = max(call.operands[0].ndim, call.out.ndim), (call.dim1, call.dim2)
        return template.format(
            term(ndim, dict.fromkeys(dims, "_")), term(ndim, dict.fromkeys(dims, "")) + " _"
        )

    return signature


def _windows(template: str, ndim: int, dim: int) -> str:
    """Writes the signature of `unfold` or its gradient. In the template, `{0}` is the term of the tensor that
    is unfolded."""
    return template.format(term(ndim, {dim: "_"}))


def _repeat(call: Call) -> str:
    """Writes `repeat`'s signature. The copies `r` may be split, as well as what is copied."""
    new = len(call.repeats) - call.self.ndim
    repeated = (f"r{d}" if d < new else f"(r{d} d{d - new})" for d in range(len(call.repeats)))
    return f"{term(call.self.ndim)} -> {' '.join(repeated)}"


def _repeat_piece(site: Site, x: torch.Tensor, repeats: Sequence[int]) -> torch.Tensor:
    return x.repeat([site.sizes[f"r{d}"] for d in range(len(repeats))])


def _reinterpret(call: Call) -> str:
    """Writes the signature of a view as another dtype. The last dimension stays whole if its size changes."""
    return each(call.self.ndim, [] if call.self.shape == call.out.shape else [-1])


def _view(signature: Any, **fields: Any) -> Rule:
    """Returns the rule for a view, which costs nothing and passes partial sums through."""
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
