"""Follows the attributes that programs put on tensors, such as `weight.no_decay = True`.

A stand-in starts with its tensor's. No tensor reports the uses of its attributes, so every name in the
function's code counts as used.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from funcpar._torch.tracing import STAND_IN_ATTRIBUTES

_TOLERATE_ABSENCE = ("getattr", "hasattr", "vars", "__dict__", "AttributeError", "Exception", "suppress")
"""Code without any of these would have failed on a missing attribute, so a new one cannot matter to it."""


def marks_of(x: Tensor) -> dict[str, Any]:
    """The private attributes are left out, as they are those of the tensor's class."""
    return {
        name: value for name, value in vars(x).items() if name[0] != "_" and name not in STAND_IN_ATTRIBUTES
    }


def copy_marks(source: Tensor, target: Tensor) -> None:
    for name in marks_of(target).keys() - vars(source).keys():
        del vars(target)[name]
    vars(target).update(marks_of(source))


class MarkCheck:
    """Tells that the tensors of a call have the marks that the traced ones had, and no others that count."""

    def __init__(self, names: frozenset[str], tensors: Sequence[Tensor]) -> None:
        self._names = names
        self._expected = self._present(tensors)
        self._parameters = self._which_are_parameters(tensors)
        self._matters = bool(self._expected or self._parameters) or not names.isdisjoint(_TOLERATE_ABSENCE)

    def _present(self, tensors: Sequence[Tensor]) -> dict[int, frozenset[str]]:
        if all(map(self._names.isdisjoint, map(vars, tensors))):
            return {}
        found = enumerate(map(self._names.intersection, map(vars, tensors)))
        return {at: names for at, names in found if names}

    def _which_are_parameters(self, tensors: Sequence[Tensor]) -> list[bool]:
        return [isinstance(x, nn.Parameter) for x in tensors] if "Parameter" in self._names else []

    def difference(self, tensors: Sequence[Tensor]) -> str | None:
        if not self._matters:
            return None
        present = self._present(tensors)
        if present != self._expected:
            at = next(at for at in present | self._expected if present.get(at) != self._expected.get(at))
            name = min(present.get(at, frozenset()) ^ self._expected.get(at, frozenset()))
            return f"a tensor's attribute '{name}'"
        if self._which_are_parameters(tensors) != self._parameters:
            return "whether a tensor is a Parameter"
        return None
