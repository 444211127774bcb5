"""Has classes report the attributes that are used on their instances, for the length of a trace."""

import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any

from funcpar.capture.state.kinds import has_hidden_state

_METHODS = ("__getattribute__", "__setattr__", "__delattr__")


class Interceptor:
    def __init__(
        self, on_get: Callable[[Any, str, FrameType], None], on_set: Callable[[Any, str], None]
    ) -> None:
        self._on_get, self._on_set = on_get, on_set
        self._reports: dict[type, bool] = {}
        self._own_methods: dict[type, dict[str, Any]] = {}
        """What each patched class defined itself."""

    def intercept(self, cls: type) -> bool:
        """Patches the class if need be, and says whether its instances report all their attributes' uses."""
        if cls not in self._reports:
            self._reports[cls] = self._patch(cls)
        return self._reports[cls]

    def _patch(self, cls: type) -> bool:
        # A `__getattribute__` of the class's own may read other attributes than the one that was asked for.
        get, assign, delete = (self._unpatched(cls, name) for name in _METHODS)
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

        own = {name: vars(cls)[name] for name in _METHODS if name in vars(cls)}
        try:
            for name, method in zip(_METHODS, (reporting_get, reporting_assign, reporting_delete)):
                type.__setattr__(cls, name, method)
        except TypeError:  # a built-in class
            return False
        self._own_methods[cls] = own
        return True

    def _unpatched(self, cls: type, name: str) -> Any:
        tables = (self._own_methods.get(base, vars(base)) for base in cls.__mro__)
        return next(table[name] for table in tables if name in table)

    def restore(self) -> None:
        for cls, own in self._own_methods.items():
            for name in _METHODS:
                if name in own:
                    type.__setattr__(cls, name, own[name])
                else:
                    type.__delattr__(cls, name)
        self._own_methods.clear()
