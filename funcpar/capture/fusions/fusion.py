"""The matcher, which puts fused ops in while the function is traced, above autograd.

A pattern is a few steps, one for each torch call in it. Every call runs as written, and its step notes a fact
about the result, such as "this is a sum of x and z". The last step recalls the fact and returns the fused op
of the remembered inputs instead. So the unfused ops become dead code, and backward needs no patterns.

A pattern of much arithmetic has no steps. It is shown the expression of each call's result, which
`expressions.py` keeps, and offers replacements.

If the unfused ops turn out to be needed after all, or if anything looks at their gradients, the place where
the pattern started is unfusable, and capture traces the function again without fusing there.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcpar._torch.ops import Op
from funcpar._torch.sizes import traced_value
from funcpar._torch.tracing import autograd_state, unversioned_writes, version
from funcpar.capture.fusions.expressions import Expressions, Replacement, Value
from funcpar.capture.fusions.masks import Masks
from funcpar.capture.fusions.spellings import is_rare_spelling
from funcpar.capture.modes import CALLS_AUTOGRAD
from funcpar.capture.rewriter import same_order
from funcpar.capture.state import without_listening
from funcpar.capture.tape import Record, Recorder
from funcpar.core.layout import dense_in_order, memory_order
from funcpar.core.nested import map_tensors, tensors_in

Fact = TypeVar("Fact")

Run = Callable[[], Tensor]
"""Computes a tensor when it is called, and so puts its ops on the tape only then."""

PatternStep = Callable[..., Any]
"""`step(fusion, run, *args, **kwargs)` handles one torch call, and returns its result or NotImplemented.

`run()` makes the call as it was written. NotImplemented leaves the call to the next pattern."""

Steps = list[tuple[PatternStep, list[Any]]]
"""A pattern's steps, each with every torch function that spells its call."""

FindReplacements = Callable[[Value], Iterable[Replacement]]
"""Yields the ways to compute an expression with a fused op, the best first."""

SiteNumber = tuple[int, int]
"""The number of the torch call at which a pattern starts, and which of that call's replacements it is."""

_TOUCHES_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, *CALLS_AUTOGRAD}


class TensorSnapshot(NamedTuple):
    """A tensor, with what it was like at some time."""

    tensor: Tensor
    version: int
    requires_grad: bool

    def is_current(self) -> bool:
        return version(self.tensor) == self.version and self.tensor.requires_grad == self.requires_grad


class WriteWatch(NamedTuple):
    """A tensor that must not be written, a function that counts its writes, and what that count was."""

    tensor: Tensor
    count_writes: Callable[[Tensor], int]
    writes: int

    def was_written(self) -> bool:
        return self.count_writes(self.tensor) != self.writes


def _watch(x: Tensor, count_writes: Callable[[Tensor], int]) -> WriteWatch:
    return WriteWatch(x, count_writes, count_writes(x))


@dataclass(eq=False)
class FusionSite:
    """One place in the traced function where a pattern starts."""

    number: SiteNumber
    """Calls are counted, and not sites, so that it stays the same in a trace without some other site."""
    modes: tuple[Any, ...]
    """The state of autograd and autocast at that call, which must be the same at the pattern's last."""
    replaced: list[Record]
    """The costly ops that the fused op does again, and that must therefore become dead code."""
    is_fused: bool = False
    skipped: list[Tensor] = field(default_factory=list)
    """The tensors of a replaced expression, through which no gradient passes any more."""
    redirected: list[WriteWatch] = field(default_factory=list)
    """The tensor that the last call wrote in place, and the fused result that is read in its stead."""
    saved: list[WriteWatch] = field(default_factory=list)
    """Tensors that the fused or the unfused ops save for backward."""
    is_differentiated: bool = False
    was_written_before_backward: bool = False

    def saved_tensor_was_written(self) -> bool:
        return any(watch.was_written() for watch in self.saved)


class Match(NamedTuple):
    """A pattern as far as it has matched: its site, and the tensors that must not have changed at its end."""

    site: FusionSite
    snapshots: tuple[TensorSnapshot, ...] = ()

    def relying_on(self, *tensors: Tensor | None) -> "Match":
        """Returns a match that holds only while these tensors, too, stay as they are now."""
        snapshots = [TensorSnapshot(x, version(x), x.requires_grad) for x in tensors if x is not None]
        return Match(self.site, (*self.snapshots, *snapshots))


class Note(NamedTuple, Generic[Fact]):
    """A fact that a pattern's step has noted about a tensor, and the match that it belongs to."""

    match: Match
    fact: Fact


def _current_modes() -> tuple[Any, ...]:
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return autograd_state(), autocast


class Fusion(TorchFunctionMode):
    """Hands each torch call of one trace to the patterns, and keeps their notes.

    Args:
        patterns: The step to take for each torch function.
        by_last_op: The patterns to show an expression to, by its last op.
        key: The random key of the traced function, from which dropout draws.
        unfusable_sites: The numbers of the sites that `failed_sites` gave in earlier traces.
    """

    def __init__(
        self,
        patterns: Mapping[Any, PatternStep],
        by_last_op: Mapping[Op, Sequence[FindReplacements]],
        recorder: Recorder,
        masks: Masks,
        key: Tensor,
        unfusable_sites: set[SiteNumber],
    ) -> None:
        super().__init__()
        self.recorder, self.masks, self.key = recorder, masks, key
        self.streams = itertools.count()
        """Each random op takes the next number, so that it draws other bits from the key than the rest."""
        self.has_hooks = False
        """Whether the function has put a gradient hook on any tensor."""
        self._patterns, self._unfusable_sites = patterns, unfusable_sites
        self._by_last_op = by_last_op
        self.expressions = Expressions()
        self._sites: list[FusionSite] = []
        self._call_count = 0
        self._sites_with_observed_gradient: set[SiteNumber] = set()
        # These go by a tensor's `id`.
        self._observed: dict[int, Tensor] = {}
        self._notes: dict[int, Note[Any]] = {}
        self._redirects: dict[int, tuple[WriteWatch, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._redirects:
            args, kwargs = map_tensors(self.current, (args, kwargs))
        if func in _TOUCHES_GRADIENT:
            self._note_use_of_gradients(func, tensors_in((args, tuple(kwargs.values()))))
        self._call_count += 1
        with self.recorder.watch() as records:
            result = self._call(func, args, kwargs)
        if not self.expressions.can_follow(records) or "out" in kwargs:
            return result
        return without_listening(
            self._after_arithmetic, records, tensors_in((args, [*kwargs.values()])), result
        )

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        step = self._patterns.get(func)
        if step is not None and not is_rare_spelling(func, args, kwargs):
            result = step(self, lambda: func(*args, **kwargs), *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def _after_arithmetic(self, records: list[Record], operands: list[Tensor], result: Any) -> Any:
        """Notes a call's expression. Returns its result, or that of a fused op which computes the same."""
        results = tensors_in(result)
        if not results or any(x is operand for x in results for operand in operands):
            return result  # The call has changed an operand in place.
        self.expressions.add(records, operands, results, self._test_of_intact(operands, results))
        y = self.expressions.value_of(result) if isinstance(result, Tensor) else None
        if y is None:
            return result
        last = y
        if y.is_cast and not y.is_widening and y.arguments[0].tensor is not None:
            last = y.arguments[0]  # A fused op can round its result itself.
        patterns = self._by_last_op.get(last.op, ()) if last.op else ()
        fused = self.replace(y, (each for find in patterns for each in find(y)), like=y)
        return result if fused is None else fused

    def _test_of_intact(self, operands: list[Tensor], results: list[Tensor]) -> Callable[[], bool]:
        """Returns a function that says whether a pattern may still look behind the results of this call."""
        snapshots = [TensorSnapshot(x, version(x), x.requires_grad) for x in (*operands, *results)]
        scopes = self.recorder.origins.scopes
        surroundings = _current_modes(), scopes.checkpoints
        answers: dict[int, bool] = {}

        def is_intact() -> bool:
            if self._call_count not in answers:  # Nothing changes within one call, which asks many times.
                answers.clear()
                answers[self._call_count] = (
                    surroundings == (_current_modes(), scopes.checkpoints)
                    and self._observed.keys().isdisjoint(map(id, results))
                    and all(snapshot.is_current() for snapshot in snapshots)
                )
            return answers[self._call_count]

        return is_intact

    def replace(
        self, y: Value, replacements: Iterable[Replacement], like: Value | None = None
    ) -> Tensor | None:
        """Returns the result of the first replacement that has not failed in an earlier trace, if any.

        Args:
            y: The end of the expression that the replacements make dead code.
            like: The value that the result stands for. It gets that value's expression and order in memory.
        """
        for position, (compute, operands, saved) in enumerate(replacements):
            number = self._call_count, position
            if number in self._unfusable_sites or any(value.tensor is None for value in operands):
                continue
            skipped = list(y.back_to(operands))
            if any(value.rounds_more_than(operands[0].narrowest, y) for value in skipped):
                continue  # The model wants that rounding, as fake quantisation does.
            replaced = [
                record for value in skipped for record in (value.record, *value.replaced_by) if record
            ]
            site = FusionSite(number, _current_modes(), replaced)
            site.skipped = [value.tensor for value in skipped if value.tensor is not None]
            self._sites.append(site)
            with self.recorder.watch() as records:
                fused = compute()
                if like and not same_order(fused, like.fake):
                    fused = dense_in_order(fused, memory_order(traced_value(like.fake.stride())))
            if like:
                self.expressions.add_fused(fused, like, records, self._test_of_intact([], [fused]))
            match = Match(site).relying_on(*(value.tensor for value in operands))
            return self.finish(match, fused, saved=[value.held for value in saved])
        return None

    def _note_use_of_gradients(self, func: Any, tensors: list[Tensor]) -> None:
        for x in tensors:
            self._observed[id(x)] = x
            if note := self._notes.get(id(x)):
                self._sites_with_observed_gradient.add(note.match.site.number)
        if func is Tensor.register_hook:
            self.has_hooks = True
        if func in CALLS_AUTOGRAD:
            for site in self._sites:
                site.is_differentiated = True
                if site.saved_tensor_was_written():
                    site.was_written_before_backward = True

    def start(self, replaced: list[Record]) -> Match:
        """Starts a pattern at the current call. `replaced` are the ops that fusing must make dead code."""
        site = FusionSite((self._call_count, 0), _current_modes(), replaced)
        self._sites.append(site)
        return Match(site)

    def note(self, x: Tensor, match: Match, fact: Any) -> Tensor:
        """Notes a fact about `x` for a later step to recall, and returns `x`."""
        self._notes[id(x)] = Note(match.relying_on(x), fact)
        return x

    def recall(self, x: Any, kind: type[Fact]) -> Note[Fact] | None:
        """Returns the note on `x`, if its fact is of this kind and nothing that it relies on has changed."""
        note = self._notes.get(id(x))
        if note is None or not isinstance(note.fact, kind):
            return None
        site = note.match.site
        if site.number in self._unfusable_sites or site.number in self._sites_with_observed_gradient:
            return None
        if site.modes != _current_modes() or not all(each.is_current() for each in note.match.snapshots):
            return None
        # A fused op is recomputed whole or not at all, so it must not span the edge of a checkpointed block.
        checkpoints = self.recorder.origins.scopes.checkpoints
        if any(record.origin.checkpoints != checkpoints for record in site.replaced):
            return None
        return note

    def finish(
        self, match: Match, fused: Tensor, written: Tensor | None = None, saved: Sequence[Tensor] = ()
    ) -> Tensor:
        """Ends a pattern, and returns `fused`, the fused op's result.

        Args:
            written: The tensor that the pattern's last call wrote in place. Later calls get `fused` for it.
            saved: The operands that the fused op's backward reads, and the unfused ops' may not.
        """
        site = match.site
        site.is_fused = True
        if fused.requires_grad:
            # A write through `.data` escapes autograd's version check. The fused and the unfused ops save
            # different tensors, so after such a write they would give different gradients.
            site.saved.append(_watch(fused, unversioned_writes))
            site.saved += [_watch(snapshot.tensor, unversioned_writes) for snapshot in match.snapshots]
            site.saved += [_watch(x, version) for x in saved]
        if written is not None:
            self._redirects[id(written)] = _watch(written, version), fused
            site.redirected += [_watch(written, version), _watch(fused, version)]
        return fused

    def current(self, x: Tensor) -> Tensor:
        """Returns the fused result that stands for `x`, if a pattern ended by writing `x`, and else `x`."""
        if id(x) not in self._redirects:
            return x
        watch, fused = self._redirects[id(x)]
        return x if watch.was_written() else fused

    def failed_sites(self, alive: Iterable[Record]) -> set[SiteNumber]:
        """Returns the sites that were fused but should not have been, given the ops that the results need."""
        alive_ids = {id(record) for record in alive}
        return {site.number for site in self._sites if site.is_fused and self._has_failed(site, alive_ids)}

    def _has_failed(self, site: FusionSite, alive_ids: set[int]) -> bool:
        if site.number in self._sites_with_observed_gradient:
            return True
        if any(id(x) in self._observed for x in site.skipped):
            return True
        if any(id(record) in alive_ids for record in site.replaced):
            return True
        if any(watch.was_written() for watch in site.redirected):
            return True
        if site.is_differentiated:
            return site.was_written_before_backward
        return site.saved_tensor_was_written()  # A backward pass may yet come from outside.
