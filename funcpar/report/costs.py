"""The shapes in which `profile` and `strategies` give their figures."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Directions(NamedTuple, Generic[T]):
    forward: T
    backward: T
    total: T


class Memory(NamedTuple):
    """Bytes on one device, by kind. Backward's activations and parameters are their gradients."""

    activation: int = 0
    parameter: int = 0
    temp: int = 0
    buffer: int = 0


def both_ways(forward: Memory, backward: Memory) -> Directions[Memory]:
    """Gradients add to what they belong to, but backward reads the same buffers as forward."""
    total = Memory(*map(sum, zip(forward, backward)))._replace(buffer=forward.buffer)
    return Directions(forward, backward, total)
