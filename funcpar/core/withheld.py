"""Defines a placeholder for a value that funcpar cannot supply, where None would mislead."""

from typing import Any, NoReturn

from funcpar.errors import CaptureError


class Withheld:
    """A placeholder that can be passed around, copied and printed. Other uses raise
    `CaptureError(reason)`."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<withheld: {self._reason}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (self._reason,)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # libraries probe any value for such names, as in hasattr(x, "_fields")
            raise AttributeError(name)
        self.refuse()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CaptureError(self._reason)

    __getitem__ = __iter__ = __len__ = __call__ = refuse
