"""Makes the NumPy array of a gathered tensor read-only, since a write to it could not reach the pieces."""

from typing import Any

import numpy as np

from funcpar.errors import ArgumentError


class GatheredArray(np.ndarray):
    """A read-only array whose error on a write says why. What is computed from it is an ordinary array."""

    def __setitem__(self, index: Any, value: Any) -> None:
        _check_writeable(self)
        super().__setitem__(index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for target in options.get("out", ()):
            _check_writeable(target)
        if "out" in options:
            options["out"] = tuple(map(_ordinary, options["out"]))
        return getattr(ufunc, method)(*map(_ordinary, inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_ordinary(self))


def read_only(array: np.ndarray) -> GatheredArray:
    array.flags.writeable = False
    return array.view(GatheredArray)


def _ordinary(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, GatheredArray) else value


def _check_writeable(array: Any) -> None:
    if isinstance(array, GatheredArray) and not array.flags.writeable:
        raise ArgumentError(
            "This array was gathered from a split tensor, which would not see the write. Write to the "
            "tensor, or to a copy() of the array."
        )
