"""Defines `Rule`, which says how an op may be divided among ranks, and the notation of its signature.

Each op's rule is a row of a table in `tables/`. Its signature is like an `einsum` equation. It has one term
for each tensor parameter of the op's schema, and then one for each result:

    m k, k n -> m n        a name is a factor: an index that means the same wherever it appears
    ... (h d) -> ... h d   brackets merge factors into one dimension, outermost first
    ...                    any number of dimensions, which broadcast from the right
    _  or  3               a dimension, or a factor of that size, that stays whole
    ?                      a whole tensor; as a result, bookkeeping that only the op's backward reads

For a list of tensors, one term applies to them all, and `a; b` gives each its own. Parameters and results
that are not tensors in this call are ignored. A dimension of size 1 broadcasts. In `reduce` and `whole`, `r`
names the whole *family* `r0`, `r1` and so on, and `...` names the factors of the ellipsis.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from funcpar._torch.ops import Op, parameters_of
from funcpar.core.kernel_time import KernelShape
from funcpar.core.layout import Piece
from funcpar.core.meta import Meta
from funcpar.errors import RuleError

T = TypeVar("T")
Dimension = tuple[str, ...]
"""The factors that make up one dimension, outermost first."""
Term = tuple[Dimension, ...]
"""The dimensions of one tensor."""
ELLIPSIS = ("...",)
_ATOM = r"(?:[A-Za-z]\w*|_|\d+)"
_DIMENSION = re.compile(rf"\.\.\.|\(\s*{_ATOM}(?:\s+{_ATOM})*\s*\)|{_ATOM}")
WHOLE = "? -> ?"
"""The signature of a call in which there is nothing to split."""


@functools.lru_cache(maxsize=4096)
def parse(signature: str) -> tuple[list[list[Term | None]], list[list[Term | None]]]:
    """Parses a signature into the terms of the tensor parameters and those of the results.

    Each parameter or result gets a list, which has several terms only if `;` separates them. None stands for
    `?`.
    """

    def parse_term(text: str) -> Term | None:
        if text.strip() == "?":
            return None
        if rest := _DIMENSION.sub("", text).strip():
            raise RuleError(f"The signature {signature!r} has {rest!r}, which is no factor, group or '...'.")
        dims = tuple(tuple(dim.strip("()").split()) for dim in _DIMENSION.findall(text))
        if dims.count(ELLIPSIS) > 1:
            raise RuleError(f"The signature {signature!r} has two '...' in one term. Keep one.")
        return dims

    if signature.count("->") != 1:
        raise RuleError(f"The signature {signature!r} needs one '->', as in 'm k, k n -> m n'.")
    left, right = (
        [[parse_term(item) for item in text.split(";")] for text in side.split(",")]
        for side in signature.split("->")
    )
    return left, right


def metas_in(value: Any) -> Iterator[Meta]:
    """Yields the tensors' descriptions in one argument of a `Call`, which may be a tuple of them."""
    return (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Meta))


def replace_metas(value: Any, items: Iterator[Any]) -> Any:
    """Returns an argument of a `Call` as the op takes it, with the next of `items` in place of each
    `Meta`."""
    if isinstance(value, tuple):
        return [replace_metas(item, items) for item in value]
    return next(items) if isinstance(value, Meta) else value


@dataclass(frozen=True)
class Call:
    """One use of an op: every argument in the schema's order, and each result, with `Meta`s for tensors.

    Arguments are attributes under the schema's names: `call.self`, `call.dim`.
    """

    op: Op
    values: tuple[Any, ...]
    """The arguments."""
    returns: tuple[Any, ...]
    """What the op returns, with one entry for each result in its schema."""
    symbolic_values: tuple[Any, ...] | None = field(default=None, repr=False)
    """If any argument that is no tensor depends on a symbolic size, the template of the `values`."""

    @functools.cached_property
    def is_symbolic(self) -> bool:
        """Whether any of its shapes or numbers changes between calls of the function."""
        has_symbolic_shape = any(meta.symbolic_shape for meta in self.operands + self.results)
        return has_symbolic_shape or self.symbolic_values is not None

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return {parameter.name: value for parameter, value in zip(parameters_of(self.op), self.values)}

    @functools.cached_property
    def operands(self) -> tuple[Meta, ...]:
        """Every tensor among the arguments, in order."""
        return tuple(meta for value in self.values for meta in metas_in(value))

    @functools.cached_property
    def results(self) -> tuple[Meta, ...]:
        """Every tensor that the op returns, in order."""
        return tuple(meta for value in self.returns for meta in metas_in(value))

    @property
    def out(self) -> Meta:
        """The first result."""
        return self.results[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self.arguments:
            raise AttributeError(name)
        return self.arguments[name]


class Sizes(dict[str, int]):
    """Maps each factor to its size on one rank.

    A family's name gives the product of its members: `r` of `r0`, `r1` and so on, and `...` of the
    ellipsis's.
    """

    def __init__(self, sizes: Mapping[str, int], call: Call) -> None:
        super().__init__(sizes)
        self.call, self.whole = call, sizes
        self.parts: dict[str, tuple[int, int]] = {}
        """For a split factor, its number of stripes, and among how many ranks each of those is divided."""

    def __missing__(self, name: str) -> int:
        return math.prod(size for factor, size in self.items() if family(factor) == name)

    def share(self, name: str) -> float:
        """Returns the fraction of a factor, or of a family of them, that this rank holds."""
        return self[name] / max(Sizes(self.whole, self.call)[name], 1)

    def latest_position(self, name: str) -> float:
        """Returns the mean of a factor's indices on the rank that has the last, as a fraction of its size."""
        stripes, ranks = self.parts.get(name, (1, 1))
        return (stripes + 1 - 1 / ranks) / (2 * stripes)


def family(factor: str) -> str:
    """Returns the name of a factor's family, which is its own without any trailing digits."""
    return factor.rstrip("0123456789")


class Site(NamedTuple):
    """What a rule's `local` function is told: the call, and this rank's piece of each operand and result."""

    operands: tuple[Piece, ...]
    results: tuple[Piece, ...]
    call: Call
    sizes: Sizes

    @property
    def out(self) -> Piece:
        """The piece of the first result."""
        return self.results[0]


PerCall: TypeAlias = T | Callable[[Call], T]
"""A field of a rule that is either a value, or a function that computes it from the call."""
Formula = Callable[[Sizes], float]
"""Computes a cost from the factors' sizes on one rank."""


@dataclass(frozen=True)
class Rule:
    """Says how an op may be divided over one mesh axis, and what it costs."""

    signature: PerCall[str | None]
    """The op's factors. None means that the rule does not cover this call, which then runs replicated."""
    reduce: PerCall[Mapping[str, str]] = field(default_factory=dict)
    """How the ranks' results combine, such as "sum", for each factor that may be split although a result
    lacks it."""
    whole: PerCall[Sequence[str]] = ()
    """The factors that must not be split."""
    linear: PerCall[Sequence[str]] = ()
    """The parameters in which the op is linear, so that they may be partial sums and the result is one too.
    `"a b"` is linear in the two together, as addition is."""
    addends: Sequence[str] = ()
    """The parameters that are added to a reduced result, such as a bias. Only one rank may contribute
    them."""
    owned_by: Mapping[int, str] = field(default_factory=dict)
    """Maps a tensor to a factor that it lacks. Each of its entries belongs to one index of that factor, and
    only the rank with that index writes or reads it. Operands count from 0, and results back from -1."""
    flops: float | Formula = 1
    """The operations for each element of the largest tensor, or a formula of the factors' local sizes."""
    executed: Formula | None = None
    """The operations that really take time, if they differ from the customary count in `flops`."""
    shape: Callable[[Sizes], KernelShape] | None = None
    """For a matmul or attention, the shape of its kernel, which decides how near to the peak that comes."""
    bytes: float | Formula | None = None
    """The memory traffic, given like `flops`. By default every operand is read and every result written."""
    picks: bool = False
    """Whether the op reads only as much of its first operand as it writes, as a lookup does."""
    chooses: bool = False
    """Whether its result is a choice that rounding can change, such as a token's experts. The planner never
    recomputes one, since backward could then choose otherwise than forward did."""
    copies: Sequence[int] = ()
    """The positions of the operands that the kernel copies into scratch memory, once for each copy."""
    local_scratch: Formula | None = None
    """The bytes that `local` takes while it runs, beyond those that the op would."""
    local_launches: Formula | None = None
    """How many more kernels `local` launches than the op."""
    stripes: Callable[[Call, int], Mapping[str, int]] | None = None
    """For a factor whose later indices cost more, `stripes(call, ranks)` gives a number of equal parts. The
    search also tries giving each rank a share of every part, which evens out their work."""
    view: bool = False
    """Whether the results share the first operand's memory, and so cost nothing."""
    size: str | None = None
    """The parameter that holds the result's shape. Each rank passes the shape of its own piece."""
    local: Callable[..., Any] | None = None
    """If anything is split, each rank calls `local(site, *args)` on its pieces in place of the op."""
    local_for: str | None = None
    """If given, only a split of this factor needs `local`. Otherwise the op itself runs, perhaps in place."""
    widened: PerCall[Sequence[str] | None] = None
    """The parameters that must be float32 for a float16 op to give its partial sums in float32. Tensors among
    them are copied, and dtypes are replaced. By default, all that are float16."""
    wide: Callable[..., Any] | None = None
    """`wide(site, *args)` computes float32 partial sums from float16 pieces, in place of `local` and the
    op."""
    listed: Sequence[str] = ()
    """The order of the operands in a strategy's name, if it is not the schema's."""

    def needs_local(self, split_factors: Iterable[str]) -> bool:
        """Returns whether a rank calls `local`, and not the op, when these factors are split."""
        return self.local is not None and any(self.local_for in (None, factor) for factor in split_factors)


Table = dict[Op, Rule]


def rows(rule: Rule, *ops: Op) -> Table:
    """Returns a table in which all these ops have the same rule."""
    return dict.fromkeys(ops, rule)


def term(ndim: int, named: Mapping[int, str] | None = None) -> str:
    """Writes the term `d0 d1 d2 ...`, with other names for the dimensions in `named`.

    Those dimensions may be negative, and an empty name drops one.
    """
    renamed = {dim % max(ndim, 1): name for dim, name in (named or {}).items()}
    return " ".join(renamed.get(dim, f"d{dim}") for dim in range(ndim))


def each(ndim: int, whole: Iterable[int]) -> str:
    """Writes the signature in which all tensors have the same dimensions, and those in `whole` stay whole."""
    dims = term(ndim, dict.fromkeys(whole, "_"))
    return f"{dims} -> {dims}"
