"""`Accumulator`: holds each rank's terms of a module's gradients, while `no_sync` puts off their sum."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from funcpar._torch.hooks import accumulation_hooks_of, hooks_of, listed_inputs
from funcpar.api.running.backward_programs import Stage, Variant
from funcpar.api.running.executable import Executable
from funcpar.api.warning import warn_at_callers_line
from funcpar.runtime import Pieces, together
from funcpar.runtime.ranks import is_split_tensor
from funcpar.runtime.split.put_off import HOLDERS
from funcpar.runtime.world import world_agreement

RunPass = Callable[[Variant, list[Pieces]], dict[int, Pieces]]
"""Runs a variant of one backward pass, given the earlier passes' terms. It returns its outputs by index."""
Accumulation = Callable[[Variant, RunPass], dict[int, Pieces]]
"""Runs a backward pass in place of its plain variant, and returns the outputs that are not put off."""


class _Held(NamedTuple):
    """The terms that backward passes of one variant have added up."""

    executable: Executable
    variant: Variant
    parameters: list[Tensor]
    """One for each of `variant.put_off`, and so are the `terms`."""
    terms: list[Pieces]
    nbytes: int


class Accumulator:
    """Decides what each backward pass of one module does with its sums over ranks.

    The terms are summed in the next pass outside `no_sync`, or earlier if anything uses a `.grad` that lacks
    them or needs their memory. So no result depends on `no_sync`, but for rounding.
    """

    def __init__(self) -> None:
        self._open_blocks = 0
        self._held: _Held | None = None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self._open_blocks += 1
        try:
            yield
        finally:
            self._open_blocks -= 1

    def begin_call(self, executable: Executable, tensors: Sequence[Tensor]) -> Accumulation:
        """Reduces if the terms do not fit beside this call. Returns what is to run its backward passes."""
        if self._held and self._held.nbytes > executable.planned.spare_bytes(executable.resized):
            self.reduce()
        parameters = [x if isinstance(x, nn.Parameter) else None for x in tensors]  # the rest may be freed
        return functools.partial(self._run_pass, executable, parameters)

    def _run_pass(
        self, executable: Executable, tensors: Sequence[Tensor | None], plain: Variant, run: RunPass
    ) -> dict[int, Pieces]:
        if not (self._open_blocks or self._held) or listed_inputs():  # `autograd.grad` needs whole gradients
            return run(plain, [])
        parameters, nbytes = self._choose(executable, tensors, plain)
        variant = plain._replace(put_off=tuple(parameters))
        if self._held and not _continues(self._held, executable, variant, parameters.values()):
            self.reduce()

        if self._held:
            stage = Stage.MIDDLE if self._open_blocks else Stage.LAST
            with self._spending_terms() as terms:
                outputs = run(variant._replace(stage=stage), terms)
        elif self._open_blocks and 0 < nbytes <= executable.planned.spare_bytes(executable.resized):
            outputs = run(variant._replace(stage=Stage.FIRST), [])
        else:
            return run(plain, [])

        if self._open_blocks:
            terms = [outputs.pop(index) for index in parameters]
            self._held = _Held(executable, variant, list(parameters.values()), terms, nbytes)
            HOLDERS.update({id(parameter): self for parameter in parameters.values()})
        return outputs

    def reduce(self) -> None:
        """Adds all that it holds to the parameters' `.grad`. Every rank must call it."""
        assert self._held
        executable, variant, parameters, _, _ = self._held
        programs = executable.programs.backward
        assert programs is not None
        with together(executable.planned.query.function.mesh), torch.inference_mode(False), torch.no_grad():
            world_agreement().pool("using a .grad whose sum no_sync has put off")
            with self._spending_terms() as terms:
                sums = programs.reduce(variant._replace(stage=Stage.ALONE), executable.resized, terms)
            for index, parameter in zip(variant.put_off, parameters):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad.add_(executable.gradient_joiners[index](sums.pop(index)))

    def _choose(
        self, executable: Executable, tensors: Sequence[Tensor | None], variant: Variant
    ) -> tuple[dict[int, Tensor], int]:
        """Returns the parameters whose gradients to put off, by gradient, and the bytes of their terms.

        The call's sizes play no part, so that the same programs serve all.
        """
        planned, programs = executable.planned, executable.programs.backward
        assert programs is not None
        spare_as_planned = planned.plan.saved_schedule.memory_limit - planned.timeline.ledger.peak.bytes
        chosen, nbytes = {}, 0
        for index, size in programs.term_sizes(variant).items():
            source = planned.signature.backward_outputs[index].input
            assert source and source.call_index is not None
            parameter = tensors[source.call_index]
            if parameter is not None and self._may_put_off(parameter) and nbytes + size <= spare_as_planned:
                chosen[index] = parameter
                nbytes += size
        return chosen, nbytes

    def _may_put_off(self, parameter: Tensor) -> bool:
        """A hook must see each pass's gradient. Only funcpar's own DTensors report a use of their `.grad`."""
        has_hooks = hooks_of(parameter) or accumulation_hooks_of(parameter)
        return is_split_tensor(parameter) and not has_hooks and HOLDERS.get(id(parameter), self) is self

    @contextlib.contextmanager
    def _spending_terms(self) -> Iterator[list[Pieces]]:
        """Gives the terms up to a program, which frees them as it goes."""
        assert self._held
        held, self._held = self._held, None
        for parameter in held.parameters:
            HOLDERS.pop(id(parameter), None)
        try:
            yield held.terms
        except BaseException:
            warn_at_callers_line(
                "The gradients that had accumulated under no_sync were lost when this call failed. Call "
                "zero_grad(), and start the step again."
            )
            raise


def _continues(held: _Held, executable: Executable, variant: Variant, parameters: Iterable[Tensor]) -> bool:
    """Whether a pass of this variant makes the very terms that are held."""
    is_same_pass = held.executable.programs is executable.programs and held.variant == variant
    return is_same_pass and all(map(operator.is_, parameters, held.parameters))
