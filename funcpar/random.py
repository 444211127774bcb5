"""Counter-based random keys.

A key is an int64 tensor of shape `(2,)` that holds the two 32-bit words of a Philox key. It has no state: the
same key gives the same numbers, on every device and under every layout. Derive a new key for each use.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from funcpar.core.philox import STREAMS, WORD, philox
from funcpar.errors import ArgumentError, ArgumentTypeError

__all__ = ["fold_in", "key", "split"]

# The stream is a word of Philox's counter. These two keep new keys apart from the bits that any op draws.
_SPLIT_STREAM, _FOLD_IN_STREAM = STREAMS, STREAMS + 1
# Keys are few, so they get the ten rounds that leave a margin of safety.
_KEY_ROUNDS = 10


def key(seed: int) -> Tensor:
    """Returns the key for a 64-bit seed."""
    seed = _int64("seed", seed)
    return torch.tensor([seed & WORD, (seed >> 32) & WORD], dtype=torch.int64)


def split(key: Tensor, n: int = 2) -> Tensor:
    """Returns `n` independent keys, as the rows of an `(n, 2)` tensor: `a, b = split(key)`."""
    check_key(key)
    if _int64("n", n) < 0:
        raise ArgumentError(f"n is the number of keys to make, so it cannot be {n}.")
    return derive_key(key, torch.arange(n, device=key.device), _SPLIT_STREAM)


def fold_in(key: Tensor, i: int | Tensor) -> Tensor:
    """Returns an independent key for each integer `i`, such as a step count.

    Under `shard`, pass a count that changes as a 0-dim tensor: every new Python int makes a new plan.
    """
    check_key(key)
    if not isinstance(i, Tensor):
        i = torch.full((), _int64("i", i), dtype=torch.int64, device=key.device)
    elif i.is_floating_point() or i.is_complex():
        raise ArgumentTypeError(f"i must be an integer, but it is a {i.dtype} tensor.")
    elif i.ndim != 0:
        raise ArgumentError(f"i must be 0-dim, but its shape is {tuple(i.shape)}. Use vmap for many.")
    return derive_key(key, i.to(key.device, torch.int64), _FOLD_IN_STREAM)


def fold_in_words(words: tuple[int, int], i: int) -> tuple[int, int]:
    """Computes `fold_in` on the two words of a key as Python ints, with no tensor op."""
    return philox((i & WORD, (i >> 32) & WORD, 0, _FOLD_IN_STREAM), words, rounds=_KEY_ROUNDS)[:2]


def check_key(key: object) -> None:
    """Raises unless `key` is one key."""
    if not isinstance(key, Tensor) or key.dtype != torch.int64:
        found = f"a {key.dtype} tensor" if isinstance(key, Tensor) else f"of type {type(key).__name__}"
        raise ArgumentTypeError(
            f"key must be an int64 tensor, but it is {found}. Make one with funcpar.random.key(seed)."
        )
    if key.shape != (2,):
        raise ArgumentError(
            f"key must have shape (2,), but it has {tuple(key.shape)}. Pass one key, such as one row of "
            "what funcpar.random.split returns."
        )


def _int64(name: str, value: Any) -> int:
    """Returns `value` as a signed 64-bit integer. An unsigned one keeps its bits."""
    if not isinstance(value, int | torch.SymInt):
        try:
            value = operator.index(value)
        except TypeError:
            raise ArgumentTypeError(f"{name} must be an integer, but it is {value!r}.") from None
    if not -(2**63) <= value < 2**64:
        raise ArgumentError(f"{name} must fit in 64 bits, but it is {value}.")
    return value - 2**64 if value >= 2**63 else value


def _derive(key: Tensor, index: Tensor, stream: int) -> Tensor:
    """Computes new keys `[..., 2]` from keys `[..., 2]` and indices `[...]`, which broadcast."""
    words = philox((index & WORD, (index >> 32) & WORD, 0, stream), (key & WORD).unbind(-1), _KEY_ROUNDS)
    return torch.stack(words[:2], dim=-1).contiguous()


def _derive_fake(key: Tensor, index: Tensor, stream: int) -> Tensor:
    return key.new_empty((*torch.broadcast_shapes(key.shape[:-1], index.shape), 2))


def _derive_vmap(info: Any, in_dims: Any, key: Tensor, index: Tensor, stream: int) -> tuple[Tensor, int]:
    key_dim, index_dim, _ = in_dims
    key = key[None] if key_dim is None else key.movedim(key_dim, 0)
    index = index[None] if index_dim is None else index.movedim(index_dim, 0)
    # The two broadcast from the right, so their batch dimensions line up only if both have as many others.
    while key.ndim - 1 < index.ndim:
        key = key.unsqueeze(1)
    while index.ndim < key.ndim - 1:
        index = index.unsqueeze(1)
    return derive_key(key, index, stream), 0


# This is one op, so that a traced graph holds one node for a new key, not the hundred of Philox.
torch.library.define("funcpar::derive_key", "(Tensor key, Tensor index, int stream) -> Tensor")
torch.library.impl("funcpar::derive_key", "default", _derive)
torch.library.register_fake("funcpar::derive_key", _derive_fake)
torch.library.register_vmap("funcpar::derive_key", _derive_vmap)
derive_key = torch.ops.funcpar.derive_key.default
