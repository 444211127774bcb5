"""Reads and sets the state of the random generators of Python and NumPy, which a trace may draw from."""

import pickle
import random
from typing import Any

import numpy as np

GLOBAL_GENERATORS = {"random": random.random.__self__, "numpy.random": np.random.random.__self__}  # type: ignore[attr-defined]


def is_generator(value: Any) -> bool:
    """Returns whether the value is a random generator of Python's or NumPy's whose state can be saved."""
    if isinstance(value, random.SystemRandom):  # It has no state.
        return False
    return isinstance(value, random.Random | np.random.RandomState | np.random.Generator)


def state_of(generator: Any) -> bytes:
    """Returns a generator's state as bytes, which can be compared and sent to other ranks."""
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def set_state(generator: Any, pickled: bytes) -> None:
    """Gives a generator the state that `state_of` returned."""
    state = pickle.loads(pickled)
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
