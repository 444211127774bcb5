"""Defines the records in which `profile` and `strategies` give their figures."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Directions(NamedTuple, Generic[T]):
    """One figure for the forward pass, for the backward pass, and for both together."""

    forward: T
    backward: T
    total: T


class Memory(NamedTuple):
    """Bytes on one device, by kind. In the backward pass, `activation` and `parameter` count their
    gradients."""

    activation: int = 0
    parameter: int = 0
    temp: int = 0
    buffer: int = 0


def both_ways(forward: Memory, backward: Memory) -> Directions[Memory]:
    """Adds the total to two passes' memory. Buffers count once, since both passes read the same ones."""
    total = Memory(*map(sum, zip(forward, backward)))._replace(buffer=forward.buffer)
    return Directions(forward, backward, total)
