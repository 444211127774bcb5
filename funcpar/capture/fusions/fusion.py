"""Puts fused ops in while the function is traced, above autograd.

Every call runs as written. A pattern then notes a fact about the result, and at its last call returns the
fused op of the remembered inputs instead, so the unfused ops die and backward needs no patterns. If they
turn out not to die, or if anything looks at their gradients, the site is spoiled: capture traces again
without it.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcpar._torch.tracing import autograd_state, unversioned_writes, version, vmap_refuses_randomness
from funcpar.capture.fusions.masks import Masks
from funcpar.capture.tape import Record, Recorder, map_tensors, tensors_in
from funcpar.ops.operands import DTYPES

F = TypeVar("F")


def _stamp(x: Tensor) -> tuple[int, bool]:
    return version(x), x.requires_grad


def _context() -> tuple[Any, ...]:
    return autograd_state(), [
        (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]


def is_counter_based(x: Tensor, p: Any) -> bool:
    """Whether a dropout becomes ours. With any other, PyTorch does nothing, raises, or uses `bernoulli`."""
    return (
        isinstance(p, float)
        and 0 < p < 1
        and x.ndim > 0
        and x.dtype in DTYPES
        and not vmap_refuses_randomness()
    )


@dataclass(eq=False)
class Site:
    """One place where a pattern starts."""

    number: int
    """Counts calls, not sites: a spoiled site lets other patterns start in the next trace."""
    context: tuple[Any, ...]
    replaced: list[Record]
    """The costly records that the fused op does again, and that must therefore die."""
    fused: bool = False
    redirected: list[tuple[Tensor, int]] = field(default_factory=list)
    watched: list[tuple[Tensor, Callable[[Tensor], int], int]] = field(default_factory=list)
    """Tensors that either form saves for backward, each with a count of its writes and what that was."""
    is_differentiated: bool = False
    is_overwritten: bool = False
    """Whether a watched tensor had been written when a backward pass began."""

    def has_writes(self) -> bool:
        return any(count(x) != seen for x, count, seen in self.watched)


class Chain(NamedTuple):
    """A pattern so far: its site, and the tensors that it relies on, as they were."""

    site: Site
    stamps: tuple[tuple[Tensor, tuple[int, bool]], ...] = ()

    def through(self, *tensors: Tensor | None) -> "Chain":
        return Chain(self.site, self.stamps + tuple((x, _stamp(x)) for x in tensors if x is not None))

    def without(self, changed: Tensor) -> "Chain":
        return Chain(self.site, tuple(pair for pair in self.stamps if pair[0] is not changed))


Pattern = Callable[..., Any]
"""`pattern(fusion, run, *args, **kwargs)`: `run()` makes the call as written. NotImplemented declines it."""

_DIFFERENTIATES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_TOUCHES_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, *_DIFFERENTIATES}


class Fusion(TorchFunctionMode):
    def __init__(
        self,
        patterns: Mapping[Any, Pattern],
        recorder: Recorder,
        masks: Masks,
        key: Tensor,
        spoiled: set[int],
    ) -> None:
        super().__init__()
        self._patterns, self.recorder, self.key, self._spoiled = patterns, recorder, key, spoiled
        self.streams = itertools.count()
        """Each random op takes the next number."""
        self.masks = masks
        self.has_hooks = False
        """Whether the function has put a gradient hook on any tensor."""
        self._sites: list[Site] = []
        self._calls = 0
        self._facts: dict[int, tuple[Chain, Any]] = {}
        self._touched: set[int] = set()
        self._redirects: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = (
            map_tensors(self.current, (args, kwargs or {})) if self._redirects else (args, kwargs or {})
        )
        if func in _TOUCHES_GRADIENT:
            found = (self._facts.get(id(x)) for x in tensors_in((args, tuple(kwargs.values()))))
            self._touched.update(fact[0].site.number for fact in found if fact)
            self.has_hooks |= func is Tensor.register_hook
        if func in _DIFFERENTIATES:
            for site in self._sites:
                site.is_overwritten |= site.has_writes()
                site.is_differentiated = True
        if (pattern := self._patterns.get(func)) and "out" not in kwargs:
            self._calls += 1
            result = pattern(self, lambda: func(*args, **kwargs), *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def start(self, replaced: list[Record]) -> Chain:
        self._sites.append(Site(self._calls, _context(), replaced))
        return Chain(self._sites[-1])

    def note(self, x: Tensor, chain: Chain, fact: Any) -> Tensor:
        self._facts[id(x)] = chain.through(x), fact
        return x

    def recall(self, x: Any, kind: type[F]) -> tuple[Chain, F] | None:
        """What is known of `x`, if it is of this kind and nothing that it relies on has changed."""
        chain, fact = self._facts.get(id(x), (None, None))
        if chain is None or not isinstance(fact, kind) or chain.site.number in self._spoiled | self._touched:
            return None
        intact = chain.site.context == _context() and all(_stamp(y) == stamp for y, stamp in chain.stamps)
        return (chain, fact) if intact else None

    def finish(
        self, chain: Chain, fused: Tensor, written: Tensor | None = None, saved: Tensor | None = None
    ) -> Tensor:
        """Ends a pattern. If its last call has `written` in place, later uses of that go to `fused`.
        `saved` is an operand that the fused op's backward reads, and the unfused ops' would not."""
        chain.site.fused = True
        if fused.requires_grad:
            # The two forms save different tensors, and backward reads what was written through `.data`.
            counted = [(x, unversioned_writes) for x in (fused, *(x for x, _ in chain.stamps))]
            counted += [] if saved is None else [(saved, version)]
            chain.site.watched += [(x, count, count(x)) for x, count in counted]
        if written is not None:
            self._redirects[id(written)] = version(written), fused
            chain.site.redirected += [(written, version(written)), (fused, version(fused))]
        return fused

    def current(self, x: Tensor) -> Tensor:
        seen, fused = self._redirects.get(id(x), (None, x))
        return fused if seen is not None and seen == version(x) else x

    def failed_sites(self, alive: Iterable[Record]) -> set[int]:
        """The sites that were fused but should not have been, given the records that the results need."""
        living = set(map(id, alive))
        return {
            site.number
            for site in self._sites
            if site.fused
            and (
                site.number in self._touched
                or any(id(record) in living for record in site.replaced)
                or any(version(x) != seen for x, seen in site.redirected)
                or site.is_overwritten
                or (not site.is_differentiated and site.has_writes())
            )
        }
