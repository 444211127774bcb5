"""Has classes report the attributes that are used on their instances, for the length of a trace."""

import contextlib
import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any

from funcpar._torch.patches import Patch, patched_class
from funcpar.capture.state.kinds import has_hidden_state


class Interceptor:
    """Patches classes on request, until `restore` is called."""

    def __init__(
        self, on_get: Callable[[Any, str, FrameType], None], on_set: Callable[[Any, str], None]
    ) -> None:
        """Takes the two callbacks that patched classes report to, from every thread.

        Args:
            on_get: Gets the instance, the attribute's name and the reading frame, before each read.
            on_set: Gets the instance and the attribute's name, after each assignment or deletion.
        """
        self._on_get = on_get
        self._on_set = on_set
        self._can_report: dict[type, bool] = {}
        self._original_members: dict[type, dict[str, Any]] = {}
        """What each patched class defined itself, before the patch."""
        self._patches = contextlib.ExitStack()

    def intercept(self, cls: type) -> bool:
        """Patches the class if need be. Returns whether its instances report all uses of their attributes."""
        if cls not in self._can_report:
            self._can_report[cls] = self._patch(cls)
        return self._can_report[cls]

    def restore(self) -> None:
        self._patches.close()
        self._original_members.clear()

    def _patch(self, cls: type) -> bool:
        get = self._original_method(cls, "__getattribute__")
        assign = self._original_method(cls, "__setattr__")
        delete = self._original_method(cls, "__delattr__")
        # A `__getattribute__` in Python may read other attributes than the one that was asked for.
        if not isinstance(get, types.WrapperDescriptorType) or has_hidden_state(cls):
            return False
        on_get, on_set = self._on_get, self._on_set

        def reporting_get(instance: Any, name: str) -> Any:
            on_get(instance, name, sys._getframe(1))
            return get(instance, name)

        def reporting_assign(instance: Any, name: str, value: Any) -> None:
            assign(instance, name, value)
            on_set(instance, name)

        def reporting_delete(instance: Any, name: str) -> None:
            delete(instance, name)
            on_set(instance, name)

        members = dict(vars(cls))
        methods: list[Callable[..., Any]] = [reporting_get, reporting_assign, reporting_delete]
        try:
            self._patches.enter_context(patched_class(Patch.ATTRIBUTE_ACCESS, cls, methods))
        except TypeError:  # The class is built in.
            return False
        self._original_members[cls] = members
        return True

    def _original_method(self, cls: type, name: str) -> Any:
        """Looks a method up as Python would if no class were patched."""
        for base in cls.__mro__:
            members = self._original_members.get(base, vars(base))
            if name in members:
                return members[name]
        raise AttributeError(name)
