"""What a DTensor's metadata says in funcpar's terms, and how its piece becomes that of another layout."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of, make_spec, spec_of
from funcpar.core.layout import Layout, Piece, Shape, conform, memory_order, replicated
from funcpar.core.meta import Meta
from funcpar.runtime.distributed import RealRanks, ranks_on
from funcpar.runtime.dtensors import covers_world, placements_of, read_layout
from funcpar.runtime.origins import require_same

_MOST_FORMS = 1 << 14
_MOST_COMPARED = 8
"""The ranks compare only this many of an op's operands, since an op on lists may have thousands."""
_by_spec: dict[int, tuple["Form", Any]] = {}
"""By identity, since hashing a spec is slow. Each entry keeps its spec alive."""


@dataclass(frozen=True, eq=False)
class Form:
    """All but the data of a DTensor. `make_form` gives one object for equal forms."""

    piece: Piece
    """This rank's share, with the whole's shape and the layout."""
    strides: tuple[int, ...]
    """The whole's. A piece has its dimensions in the same order in memory."""
    dtype: torch.dtype
    mesh: DeviceMesh
    spec: Any
    is_split: bool


def make_form(
    shape: Shape, strides: Sequence[int], dtype: torch.dtype, layout: Layout, mesh: DeviceMesh
) -> Form:
    return _form(tuple(shape), tuple(strides), dtype, layout, mesh, id(mesh))


@functools.lru_cache(maxsize=_MOST_FORMS)
def _form(
    shape: Shape, strides: tuple[int, ...], dtype: torch.dtype, layout: Layout, mesh: DeviceMesh, _: int
) -> Form:
    spec = make_spec(mesh, placements_of(shape, layout, tuple(mesh.shape)), shape, strides, dtype)
    return Form(piece_on(mesh, shape, layout), strides, dtype, mesh, spec, not layout.is_replicated)


def piece_on(mesh: DeviceMesh, shape: Shape, layout: Layout) -> Piece:
    return Piece(shape, layout, tuple(mesh.shape), tuple(mesh.get_coordinate() or ()))


def whole_form(x: Tensor, mesh: DeviceMesh) -> Form:
    """The form in which every rank holds the plain tensor `x`."""
    return make_form(x.shape, x.stride(), x.dtype, replicated(x.ndim), mesh)


class UnreadableError(Exception):
    """A user's DTensor is partial or on a part of the world, so that only its own rules can serve."""


def form_of(x: Tensor) -> Form:
    spec = spec_of(x)
    if (known := _by_spec.get(id(spec))) is None:
        if len(_by_spec) > _MOST_FORMS:
            _by_spec.clear()
        known = _by_spec[id(spec)] = _read(spec), spec
    return known[0]


def _read(spec: Any) -> Form:
    grid, shape = tuple(spec.mesh.shape), tuple(spec.shape)
    layout = read_layout(shape, tuple(spec.placements), grid)
    if layout is None or not covers_world(spec.mesh, grid):
        raise UnreadableError
    return make_form(shape, spec.stride, spec.tensor_meta.dtype, layout, spec.mesh)


def is_split(x: Tensor) -> bool:
    return isinstance(x, DTensor) and form_of(x).is_split


@functools.lru_cache(maxsize=_MOST_FORMS)
def dense_strides(shape: Shape, strides: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Strides without gaps, in the order of `strides`. By default, contiguous ones."""
    order = memory_order(strides) if all(strides) else []
    return torch.empty_permuted(shape, order or list(range(len(shape))), device="meta").stride()


def is_within(inner: Piece, outer: Piece) -> bool:
    """Whether every rank can cut its `inner` piece from its `outer` one."""
    if outer.layout.is_replicated:
        return True
    pairs = zip(inner.layout.dims, outer.layout.dims)
    return inner.grid == outer.grid and all(held in ((), wanted) for wanted, held in pairs)


class Mover:
    """Gives one op's operands in the layouts that it needs.

    Before its first collective the ranks' hosts compare what they are doing, so that a rank that got here
    alone is an error on all.
    """

    def __init__(self, action: object, operands: Sequence[Tensor] = ()) -> None:
        self._action, self._operands, self._agreed = action, operands, False

    def agree(self, form: Form) -> RealRanks:
        """The form's ranks, once all are known to be here with pieces of the same tensors."""
        ranks = ranks_on(form.mesh)
        if not self._agreed:
            split = itertools.islice(filter(is_split, self._operands), _MOST_COMPARED)
            named = [("a tensor", x) for x in split]
            require_same(ranks.agreement, f"running {self._action} on a split tensor", "reads", named)
            self._agreed = True
        return ranks

    def piece(self, x: Tensor, wanted: Piece) -> Tensor:
        """This piece of a plain tensor or a DTensor; a view, if possible."""
        if not isinstance(x, DTensor):
            return wanted.take(x)
        form, local = form_of(x), local_of(x)
        held = form.piece
        if held == wanted:
            return local
        if is_within(wanted, held):
            rest = (() if done else splits for splits, done in zip(wanted.layout.dims, held.layout.dims))
            return wanted._replace(layout=Layout(tuple(rest))).take(local)
        if held.grid != wanted.grid:
            return wanted.take(self.whole(x))
        return self.reshard(local, form, held.layout, wanted.layout)

    def whole(self, x: Tensor) -> Tensor:
        """The whole value. It is a copy only if `x` is split."""
        if not isinstance(x, DTensor):
            return x
        form = form_of(x)
        if not form.is_split:
            return local_of(x)
        return self.reshard(local_of(x), form, form.piece.layout, replicated(x.ndim))

    def reshard(self, local: Tensor, form: Form, source: Layout, target: Layout) -> Tensor:
        if local.is_meta:
            return local.new_empty(form.piece._replace(layout=target).shape, dtype=form.dtype)
        meta = Meta(form.piece.whole, form.dtype, local.device)
        if local.is_conj() or local.is_neg():  # collectives move bytes, and would lose these flags
            local = local.clone()
        return self.agree(form).reshard(meta, source, target)(local)


def without_gaps(piece: Tensor, whole: Tensor) -> Tensor:
    """Some kernels trust that a piece has no gaps in memory where the whole has none."""
    strides = whole.stride()
    return conform(piece, strides) if strides == dense_strides(tuple(whole.shape), strides) else piece


def own_copy(piece: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A piece in memory of its own, with its dimensions in the order of the whole's `strides`."""
    order = memory_order(strides)
    return torch.empty_permuted(piece.shape, order, dtype=piece.dtype, device=piece.device).copy_(piece)


def overwrite(target: Tensor, source: Tensor) -> None:
    """`copy_`, also into a tensor that has been expanded."""
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if stride == 0 and size > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def whole_value(x: Tensor, action: str) -> Tensor:
    """The whole of one tensor, outside autograd. `action` names the cause in errors."""
    return Mover(action, [x]).whole(x)
