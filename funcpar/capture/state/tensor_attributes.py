"""Follows the attributes that programs put on tensors, such as `weight.no_decay = True`.

A stand-in starts with the attributes of its real tensor. No tensor reports the uses of its attributes, so
every name in the function's code counts as used.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from funcpar._torch.tracing import STAND_IN_ATTRIBUTES

_TOLERATE_ABSENCE = ("getattr", "hasattr", "vars", "__dict__", "AttributeError", "Exception", "suppress")
"""Code without any of these names would have failed on a missing attribute, so a new one cannot matter."""


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that the user has put on a tensor. Private ones belong to the tensor's class."""
    attributes = {}
    for name, value in vars(tensor).items():
        if not name.startswith("_") and name not in STAND_IN_ATTRIBUTES:
            attributes[name] = value
    return attributes


def copy_user_attributes(source: Tensor, target: Tensor) -> None:
    """Gives `target` exactly the user's attributes that `source` has."""
    for name in user_attributes(target).keys() - vars(source).keys():
        del vars(target)[name]
    vars(target).update(user_attributes(source))


class TensorAttributeCheck:
    """Checks that each tensor of a call has the same attributes as the one that was traced in its place.

    Only the attributes that the code names count, and their values are slots of the guard. If the code names
    `Parameter`, this also checks which of the tensors are parameters.
    """

    def __init__(self, names: frozenset[str], tensors: Sequence[Tensor]) -> None:
        """Takes all names in the trace's code, and the tensors of the traced call."""
        self._names = names
        self._expected = self._named_attributes(tensors)
        self._expected_parameters = self._which_are_parameters(tensors)
        tolerates_absence = not names.isdisjoint(_TOLERATE_ABSENCE)
        self._is_needed = bool(self._expected or self._expected_parameters) or tolerates_absence

    def difference(self, tensors: Sequence[Tensor]) -> str | None:
        """Names a way in which these tensors differ from the traced ones, or returns None."""
        if not self._is_needed:
            return None
        present = self._named_attributes(tensors)
        if present != self._expected:
            for position in present | self._expected:
                differing = present.get(position, frozenset()) ^ self._expected.get(position, frozenset())
                if differing:
                    return f"a tensor's attribute '{min(differing)}'"
        if self._which_are_parameters(tensors) != self._expected_parameters:
            return "whether a tensor is a Parameter"
        return None

    def _named_attributes(self, tensors: Sequence[Tensor]) -> dict[int, frozenset[str]]:
        """Returns the attributes that the code names, for the position of each tensor that has any."""
        if all(map(self._names.isdisjoint, map(vars, tensors))):
            return {}
        found = map(self._names.intersection, map(vars, tensors))
        return {position: names for position, names in enumerate(found) if names}

    def _which_are_parameters(self, tensors: Sequence[Tensor]) -> list[bool]:
        if "Parameter" not in self._names:
            return []
        return [isinstance(tensor, nn.Parameter) for tensor in tensors]
