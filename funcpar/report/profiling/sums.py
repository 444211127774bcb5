"""`Profile`: the costs of some steps together, each block of memory counted once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.report.costs import Directions, Memory, both_ways
from funcpar.report.profile import tabulate
from funcpar.report.profiling.steps import ACTIVATION, BUFFER, PARAMETER, Block, Step


class Saved(NamedTuple):
    """The activations that forward leaves alive, as meta tensors."""

    inputs: list[Tensor]
    """Those from outside that backward reads."""
    buffers: list[Tensor]
    """Those made inside that only backward reads, such as a norm's statistics."""
    outputs: list[Tensor]
    """Those that are returned, or that later ops read."""


class Profile:
    """The costs of a whole function, of one of its submodules or of one op. `print` it."""

    def __init__(self, name: str, kind: str, steps: Sequence[Step], types: Mapping[str, str]) -> None:
        self.name = name
        """A submodule's path, an op's name, or `""` for the whole."""
        self._kind, self._steps, self._types = kind, steps, types

    @cached_property
    def flops(self) -> Directions[int]:
        forward = round(sum(step.flops for step in self._steps))
        backward = round(sum(step.backward_flops for step in self._steps))
        return Directions(forward, backward, forward + backward)

    @cached_property
    def memory(self) -> Directions[Memory]:
        steps = self._steps
        touched = {block for step in steps for block in step.reads + step.writes}
        unused = {b for b in touched if b.made is not None and not (b.readers or b.returned or b.statistic)}
        kept = {block for step in steps for block in step.kept}
        unused -= kept
        gradients = {block for step in steps for block in step.gradients}
        scratch = {block for step in steps for block in step.scratch} | {b for b in kept if b.statistic}
        return both_ways(
            Memory(
                _bytes(touched - unused, ACTIVATION),
                _bytes(touched, PARAMETER),
                _bytes(unused, ACTIVATION),
                _bytes(touched, BUFFER),
            ),
            Memory(
                _bytes(gradients, ACTIVATION),
                _bytes(gradients, PARAMETER),
                _bytes(scratch, ACTIVATION),
                _bytes(kept, BUFFER),
            ),
        )

    @cached_property
    def saved(self) -> Saved:
        inside = {step.number for step in self._steps}
        outputs = dict.fromkeys(
            block
            for step in self._steps
            for block in step.writes
            if block.returned or any(n > step.number and n not in inside for n in block.readers)
        )
        kept = dict.fromkeys(block for step in self._steps for block in step.kept if block not in outputs)
        return Saved(
            _tensors(block for block in kept if block.made not in inside),
            _tensors(block for block in kept if block.made in inside),
            _tensors(outputs),
        )

    @cached_property
    def ops(self) -> list["Profile"]:
        """One for each forward op, in order, with its backward. Views that cost nothing are left out."""
        return [Profile(str(step.op), "op", [step], {}) for step in self._steps]

    @cached_property
    def modules(self) -> dict[str, "Profile"]:
        """Every submodule that does any work, by its path, in the order of first use."""
        found: dict[str, list[Step]] = defaultdict(list)
        for step in self._steps:
            # A container such as `ModuleList` is never called, but is on its members' paths.
            parts = [name.split(".") for name in step.modules if name]
            paths = (".".join(each[: i + 1]) for each in parts for i in range(len(each)))
            for path in dict.fromkeys(paths):
                found[path].append(step)
        prefix = f"{self.name}." if self.name else ""
        return {
            path: Profile(path, self._types[path], steps, self._types)
            for path, steps in found.items()
            if path.startswith(prefix) and path in self._types
        }

    @property
    def _without_rule(self) -> list[str]:
        return sorted({str(op) for step in self._steps for op in step.without_rule})

    def __str__(self) -> str:
        return tabulate(self)

    def __repr__(self) -> str:
        return f"<Profile of {self.name or self._kind}: {self.flops.total:,} FLOPs>"


def _bytes(blocks: Iterable[Block], kind: str) -> int:
    return sum(block.meta.nbytes for block in blocks if block.kind == kind)


def _tensors(blocks: Iterable[Block]) -> list[Tensor]:
    return [
        torch.empty(b.meta.shape, dtype=b.meta.dtype, device="meta") for b in blocks if b.kind == ACTIVATION
    ]
