"""Defines `P` and `Strided`, with which users write layouts by axis name, and converts them to layouts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from funcpar.core.layout import Grid, Layout, Shape, Split, Splits, fits, make_layout, peel
from funcpar.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True, repr=False)
class Strided:
    """In place of an axis name: views the dimension as `(outer, n, inner)` and splits `n` over `axis`.

    `Strided("model", 3)` gives each rank its share of each third of a fused QKV weight.
    """

    axis: str
    outer: int = 1
    inner: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise ArgumentTypeError(f"Strided takes one axis name first, but got {self.axis!r}.")
        for name, factor in (("outer", self.outer), ("inner", self.inner)):
            if type(factor) is not int or factor < 1:
                raise ArgumentError(f"Strided's {name} must be a whole number of at least 1, not {factor!r}.")

    def __repr__(self) -> str:
        inner = f", {self.inner}" if self.inner > 1 else ""
        return f"Strided({self.axis!r}, {self.outer}{inner})"


Entry = str | Strided | tuple[str | Strided, ...] | None


class P:
    """A spec: for each tensor dimension an axis name, a tuple of names (outermost first) or None.

    Missing trailing entries are None. The value is replicated over the axes that the spec does not name,
    except those in `free`, which are left to the planner.
    """

    __slots__ = ("_entries", "_free")
    _stands_for_tensor = True  # so a tree keeps its structure when specs take its tensors' places

    def __init__(self, *dims: Entry | list[str | Strided], free: str | Iterable[str] = ()) -> None:
        self._entries = tuple(map(_normalised_entry, dims))
        names = (free,) if isinstance(free, str) or not isinstance(free, Iterable) else tuple(free)
        if not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(f"A spec's free= takes axis names, but got {free!r}.")
        self._free = tuple(sorted(names))
        named = [part.axis for entry in self._entries for part in parts(entry)] + list(names)
        if twice := next((name for name in named if named.count(name) > 1), None):
            raise ArgumentError(f"{self} names the axis {twice!r} twice. Use each axis once.")

    @property
    def free(self) -> tuple[str, ...]:
        """The axes that are left to the planner."""
        return self._free

    def _key(self) -> tuple[tuple[Entry, ...], tuple[str, ...]]:
        """Returns what equal specs have in common. Trailing entries of None make no difference."""
        used = max((i + 1 for i, entry in enumerate(self._entries) if entry is not None), default=0)
        return self._entries[:used], self._free

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Entry:
        return self._entries[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        arguments = [repr(entry) for entry in self._entries]
        if self._free:
            arguments.append(f"free={self._free!r}")
        return f"P({', '.join(arguments)})"


def parts(entry: Entry) -> tuple[Strided, ...]:
    """Returns the splits that one entry of a spec names, outermost first."""
    if entry is None:
        return ()
    items = entry if isinstance(entry, tuple) else (entry,)
    return tuple(Strided(item) if isinstance(item, str) else item for item in items)


def _normalised_entry(entry: Entry | list[str | Strided]) -> Entry:
    """Checks an entry of a spec, and returns its shortest spelling."""
    if entry is None:
        return None
    items = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if not all(isinstance(item, str | Strided) for item in items):
        raise ArgumentTypeError(
            f"A spec's entry must be an axis name, a Strided, a tuple of those or None, but got {entry!r}."
        )
    plain = tuple(part.axis if part == Strided(part.axis) else part for part in parts(items))
    if not plain:
        return None
    return plain[0] if len(plain) == 1 else plain


class Pin(NamedTuple):
    """A demand that a tensor have `layout`, apart from any further splits over the `free` axes."""

    layout: Layout
    free: frozenset[int] = frozenset()

    def admits(self, shape: Shape, layout: Layout, grid: Grid) -> bool:
        """Says whether a tensor of this shape meets the demand in this layout."""
        if layout == self.layout:
            return True
        for axis in sorted(self.free):
            if peeled := peel(shape, layout, axis, grid):
                rest, _, _ = peeled
                if self.admits(shape, rest, grid):
                    return True
        return False


def splits_of(spec: P, ndim: int, names: Sequence[str], subject: str) -> list[Splits]:
    """Returns each dimension's splits under a spec, on a mesh whose axes have these names.

    `subject` starts the sentence of any error, as in "in_specs for argument 'x'".
    """
    for name in [part.axis for entry in spec for part in parts(entry)] + list(spec.free):
        if name not in names:
            raise ArgumentError(
                f"{subject} names the axis {name!r}, but the mesh has {listed(map(repr, names))}. "
                "Use one of those, or add the axis to the mesh."
            )
    if len(spec) > ndim:
        raise ArgumentError(
            f"{subject} is {spec}, which is too long: it has {len(spec)} entries, but the tensor has "
            f"{ndim} dimensions. Give at most one entry for each dimension."
        )
    dims = [tuple(Split(names.index(p.axis), p.outer, p.inner) for p in parts(entry)) for entry in spec]
    return dims + [()] * (ndim - len(dims))


def resolve(spec: P, shape: Shape, names: Sequence[str], grid: Grid, subject: str) -> Pin:
    """Checks a spec against a tensor's shape and a mesh, and returns it as a pin. `subject` starts any
    error."""
    dims = splits_of(spec, len(shape), names, subject)
    for dim, splits in enumerate(dims):
        if not fits(shape[dim], splits, grid):
            raise ArgumentError(
                f"{subject} is {spec}, but dimension {dim} of size {shape[dim]} cannot be viewed as "
                "(outer, n, inner). Choose outer * inner to divide it, and each piece that earlier axes "
                "leave."
            )
    return Pin(make_layout(shape, dims, grid), frozenset(map(names.index, spec.free)))


def spec_of(layout: Layout, names: Sequence[str]) -> P:
    """Returns the spec of a layout's splits, on a mesh whose axes have these names."""
    return P(*(tuple(Strided(names[s.axis], s.outer, s.inner) for s in splits) for splits in layout.dims))


def listed(items: Iterable[str]) -> str:
    """Joins words for a sentence: `a`, `a and b`, or `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
