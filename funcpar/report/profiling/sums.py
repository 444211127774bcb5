"""Defines `Profile`, which adds up the costs of some ops, and counts the memory that they share only once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar.report.costs import Directions, Memory, both_ways
from funcpar.report.profiling.op_costs import MemoryRole, ProfiledOp, Storage
from funcpar.report.profiling.table import ProfileFigures, ProfileRow, module_rows, tabulate


class Saved(NamedTuple):
    """The activations that forward leaves alive, as meta tensors."""

    inputs: list[Tensor]
    """The activations from outside that backward reads."""
    buffers: list[Tensor]
    """The activations made inside that only backward reads, such as a norm's statistics."""
    outputs: list[Tensor]
    """The activations that are returned, or that later ops read."""


class Profile:
    """The costs of a whole function, of one of its submodules or of one op. `print` it."""

    def __init__(
        self, name: str, kind: str, costs: Sequence[ProfiledOp], class_names: Mapping[str, str]
    ) -> None:
        self.name = name
        """A submodule's path, an op's name, or `""` for the whole."""
        self._kind = kind
        """The name of the function or of the module's class, or "op"."""
        self._costs = costs
        self._class_names = class_names

    @cached_property
    def flops(self) -> Directions[int]:
        forward = round(sum(cost.flops for cost in self._costs))
        backward = round(sum(cost.backward_flops for cost in self._costs))
        return Directions(forward, backward, forward + backward)

    @cached_property
    def memory(self) -> Directions[Memory]:
        touched: set[Storage] = set()
        saved: set[Storage] = set()
        gradients: set[Storage] = set()
        scratch: set[Storage] = set()
        for cost in self._costs:
            touched.update(cost.reads, cost.writes)
            saved.update(cost.saved)
            gradients.update(cost.gradients)
            scratch.update(cost.scratch)
        unused = {storage for storage in touched - saved if _is_unused_in_forward(storage)}
        scratch.update(storage for storage in saved if storage.is_statistic)
        forward = Memory(
            activation=_bytes(touched - unused, MemoryRole.ACTIVATION),
            parameter=_bytes(touched, MemoryRole.PARAMETER),
            temp=_bytes(unused, MemoryRole.ACTIVATION),
            buffer=_bytes(touched, MemoryRole.BUFFER),
        )
        backward = Memory(
            activation=_bytes(gradients, MemoryRole.ACTIVATION),
            parameter=_bytes(gradients, MemoryRole.PARAMETER),
            temp=_bytes(scratch, MemoryRole.ACTIVATION),
            buffer=_bytes(saved, MemoryRole.BUFFER),
        )
        return both_ways(forward, backward)

    @cached_property
    def saved(self) -> Saved:
        numbers = {cost.number for cost in self._costs}
        outputs: dict[Storage, None] = {}  # It is a set that keeps its order.
        for cost in self._costs:
            for storage in cost.writes:
                later_readers = {reader for reader in storage.readers if reader > cost.number}
                if storage.is_returned or later_readers - numbers:
                    outputs[storage] = None
        saved = dict.fromkeys(storage for cost in self._costs for storage in cost.saved)
        others = [storage for storage in saved if storage not in outputs]
        return Saved(
            inputs=_activations(storage for storage in others if storage.made_by not in numbers),
            buffers=_activations(storage for storage in others if storage.made_by in numbers),
            outputs=_activations(outputs),
        )

    @cached_property
    def ops(self) -> list["Profile"]:
        """One for each forward op, in order, with its backward. Views that cost nothing are left out."""
        return [Profile(str(cost.op), "op", [cost], {}) for cost in self._costs]

    @cached_property
    def modules(self) -> dict[str, "Profile"]:
        """Every submodule that does any work, by its path, in the order of first use."""
        costs_by_path: dict[str, list[ProfiledOp]] = defaultdict(list)
        for cost in self._costs:
            for path in _with_parents(cost.modules):
                costs_by_path[path].append(cost)
        prefix = f"{self.name}." if self.name else ""
        return {
            path: Profile(path, self._class_names[path], costs, self._class_names)
            for path, costs in costs_by_path.items()
            if path.startswith(prefix) and path in self._class_names
        }

    def _row(self, label: str) -> ProfileRow:
        memory = self.memory.forward
        figures = ProfileFigures(
            forward=self.flops.forward,
            backward=self.flops.backward,
            activation=memory.activation,
            parameter=memory.parameter,
            buffer=memory.buffer,
            saved=sum(tensor.nbytes for tensors in self.saved for tensor in tensors),
        )
        return ProfileRow(label, figures)

    def __str__(self) -> str:
        parts: list[ProfileRow] = []
        if self.modules:
            modules = {path: module._row(module._kind) for path, module in self.modules.items()}
            parts = module_rows(self.name, modules)
        elif len(self.ops) > 1:
            parts = [op._row(op.name) for op in self.ops]
        without_rule = sorted({str(op) for cost in self._costs for op in cost.without_rule})
        return tabulate(self._row(self.name or self._kind), parts, without_rule)

    def __repr__(self) -> str:
        return f"<Profile of {self.name or self._kind}: {self.flops.total:,} FLOPs>"


def _is_unused_in_forward(storage: Storage) -> bool:
    if storage.made_by is None:
        return False
    return not (storage.readers or storage.is_returned or storage.is_statistic)


def _with_parents(modules: Sequence[str]) -> list[str]:
    """Returns the modules' paths and all that lead to them. A container such as `ModuleList` is never called,
    but is on its members' paths."""
    paths = []
    for module in modules:
        parts = module.split(".") if module else []
        paths += [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return list(dict.fromkeys(paths))


def _bytes(storages: Iterable[Storage], role: MemoryRole) -> int:
    return sum(storage.meta.nbytes for storage in storages if storage.role is role)


def _activations(storages: Iterable[Storage]) -> list[Tensor]:
    """Returns a meta tensor for each of the storages that is an activation."""
    metas = [storage.meta for storage in storages if storage.role is MemoryRole.ACTIVATION]
    return [torch.empty(meta.shape, dtype=meta.dtype, device="meta") for meta in metas]
