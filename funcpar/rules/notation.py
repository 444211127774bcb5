"""The notation of the tables: what a row may say, and the call that it is asked about.

A signature has one term for each tensor parameter of the op's schema, then one for each result:

    m k, k n -> m n        a name is a factor: an index that means the same wherever it stands
    ... (h d) -> ... h d   brackets merge factors into one dimension, outermost first
    ...                    any number of dimensions, which broadcast from the right
    _  or  3               a dimension, or a factor of that size, that stays whole
    ?                      a whole tensor; as a result, bookkeeping that only the op's backward reads

A term stands for every tensor of a list; `a; b` gives each its own. Parameters and results that are not
tensors in this call are passed over. A dimension of size 1 broadcasts. In `reduce` and `whole`, `r` also
names `r0`, `r1` and so on, and `...` names the factors of the ellipsis.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from funcpar._torch.ops import Op, parameters_of
from funcpar.core.layout import Piece
from funcpar.core.meta import Meta
from funcpar.errors import RuleError

T = TypeVar("T")
Dimension = tuple[str, ...]
Term = tuple[Dimension, ...]
ELLIPSIS = ("...",)
_ATOM = r"(?:[A-Za-z]\w*|_|\d+)"
_DIMENSION = re.compile(rf"\.\.\.|\(\s*{_ATOM}(?:\s+{_ATOM})*\s*\)|{_ATOM}")
WHOLE = "? -> ?"
"""The signature of a call in which there is nothing to split."""


@functools.lru_cache(maxsize=4096)
def parse(signature: str) -> tuple[list[list[Term | None]], list[list[Term | None]]]:
    """The terms of each tensor parameter and of each result; None stands for `?`."""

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
    return (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Meta))


def replace_metas(value: Any, items: Iterator[Any]) -> Any:
    """An argument as the op takes it, with the next of `items` in place of each `Meta`."""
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
    returns: tuple[Any, ...]

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return {parameter.name: value for parameter, value in zip(parameters_of(self.op), self.values)}

    @functools.cached_property
    def operands(self) -> tuple[Meta, ...]:
        return tuple(meta for value in self.values for meta in metas_in(value))

    @functools.cached_property
    def results(self) -> tuple[Meta, ...]:
        return tuple(meta for value in self.returns for meta in metas_in(value))

    @property
    def out(self) -> Meta:
        return self.results[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self.arguments:
            raise AttributeError(name)
        return self.arguments[name]


class Sizes(dict[str, int]):
    """Each factor's size on one rank. `r` is the product of `r0`, `r1` and so on, as `...` is of its own."""

    def __init__(self, sizes: Mapping[str, int], call: Call) -> None:
        super().__init__(sizes)
        self.call, self._whole = call, sizes

    def __missing__(self, name: str) -> int:
        return math.prod(size for factor, size in self.items() if family(factor) == name)

    def share(self, name: str) -> float:
        """This rank's fraction of a family of factors."""
        return self[name] / max(Sizes(self._whole, self.call)[name], 1)


def family(factor: str) -> str:
    return factor.rstrip("0123456789")


class Site(NamedTuple):
    """Where a local op runs: this rank's piece of each operand and result."""

    operands: tuple[Piece, ...]
    results: tuple[Piece, ...]
    call: Call
    sizes: Sizes

    @property
    def out(self) -> Piece:
        return self.results[0]


PerCall: TypeAlias = T | Callable[[Call], T]
Formula = Callable[[Sizes], float]


@dataclass(frozen=True)
class Rule:
    """One row: how an op may be divided over one mesh axis, and what it costs."""

    signature: PerCall[str | None]
    """None where the row does not cover this call, which then runs replicated."""
    reduce: PerCall[Mapping[str, str]] = field(default_factory=dict)
    """The monoid of each factor that may be split although a result lacks it."""
    whole: PerCall[Sequence[str]] = ()
    """Factors that must not be split."""
    linear: PerCall[Sequence[str]] = ()
    """Parameters whose partial sums pass through. `"a b"` is linear in the two together, as addition is."""
    addends: Sequence[str] = ()
    """Parameters added to a reduced result, which one rank alone must contribute."""
    flops: float | Formula = 1
    """Operations per element of the largest tensor, or a formula of the local factors' sizes."""
    executed: Formula | None = None
    """The operations that take time, where the customary count in `flops` overstates them."""
    bytes: float | Formula | None = None
    """Memory traffic, given like `flops`. By default every operand is read and every result written."""
    picks: bool = False
    """The op reads only as much of its first operand as it writes."""
    copies: Sequence[int] = ()
    """The operands, by position, of whose size the kernel takes scratch memory; once for each mention."""
    view: bool = False
    """The results share the first operand's memory, and cost nothing."""
    size: str | None = None
    """The parameter that holds the result's shape; each rank passes its piece's."""
    local: Callable[..., Any] | None = None
    """`local(site, *args)` runs on a rank's pieces in place of the op, where anything is split."""
    widened: PerCall[Sequence[str] | None] = None
    """The parameters that must be float32 for a float16 op to give its partial sums in float32: tensors,
    which are copied, and dtypes. By default, all that are float16."""
    wide: Callable[..., Any] | None = None
    """`wide(site, *args)` gives those float32 sums from float16 pieces, in place of `local` and the op."""
    listed: Sequence[str] = ()
    """The order of the operands in a strategy's name, if not the schema's."""


Table = dict[Op, Rule]


def rows(rule: Rule, *ops: Op) -> Table:
    return dict.fromkeys(ops, rule)


def term(ndim: int, named: Mapping[int, str] | None = None) -> str:
    """`d0 d1 d2`, with other names at some dimensions, which may be negative. An empty name drops one."""
    renamed = {dim % max(ndim, 1): name for dim, name in (named or {}).items()}
    return " ".join(renamed.get(dim, f"d{dim}") for dim in range(ndim))


def each(ndim: int, whole: Iterable[int]) -> str:
    """The signature in which every tensor has the same dimensions, of which these stay whole."""
    dims = term(ndim, dict.fromkeys(whole, "_"))
    return f"{dims} -> {dims}"
