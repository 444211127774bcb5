"""Converts a tree to its outline and back. An outline is JSON, so that loading it unpickles nothing.

It has the tree's containers and Python values, with a number in place of each tensor. None, booleans,
integers, strings and finite floats stand as they are. Everything else is a pair, `[tag, content]`.
"""

import collections
import functools
import math
import struct
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcpar.checkpoint.trees import Keys, items_of, show_path, state_of
from funcpar.errors import ArgumentTypeError


class _LeafCodec(NamedTuple):
    """Converts the Python values of one type to JSON and back."""

    type: Any
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _encode_array(array: Any) -> Any:
    return [array.dtype.str, list(array.shape), array.tobytes().hex()]


def _decode_array(content: Any) -> Any:
    dtype, shape, data = content
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape).copy()


def _to_hex(*numbers: float) -> str:
    """Writes out the bits of floats, since JSON has neither infinities nor NaNs."""
    return struct.pack(f">{len(numbers)}d", *numbers).hex()


def _from_hex(text: str) -> tuple[float, ...]:
    return struct.unpack(f">{len(text) // 16}d", bytes.fromhex(text))


_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_LEAVES = {
    "array": _LeafCodec(np.ndarray, _encode_array, _decode_array),
    "scalar": _LeafCodec(np.generic, _encode_array, lambda content: _decode_array(content)[()]),
    "float": _LeafCodec(float, _to_hex, lambda text: _from_hex(text)[0]),
    "complex": _LeafCodec(complex, lambda z: _to_hex(z.real, z.imag), lambda text: complex(*_from_hex(text))),
    "bytes": _LeafCodec(bytes, bytes.hex, bytes.fromhex),
    "range": _LeafCodec(range, lambda r: [r.start, r.stop, r.step], lambda bounds: range(*bounds)),
    "path": _LeafCodec(PurePath, str, Path),
    "size": _LeafCodec(torch.Size, list, torch.Size),
    "device": _LeafCodec(torch.device, str, torch.device),
    "dtype": _LeafCodec(torch.dtype, str, _DTYPES.get),
}
_SEQUENCES = {"list": list, "tuple": tuple, "deque": collections.deque, "set": set, "frozenset": frozenset}
_MAPPINGS = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}


def encode(node: Any, number_of: Callable[[Tensor, Keys], int], path: Keys = ()) -> Any:
    """Returns a tree's outline. `number_of` takes each tensor with its path, and gives its number."""
    if isinstance(node, Tensor):
        return ["tensor", number_of(node, path)]
    if node is None or type(node) in (bool, int, str) or (type(node) is float and math.isfinite(node)):
        return node
    holds_objects = isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "OV"
    for tag, codec in _LEAVES.items():
        if isinstance(node, codec.type) and not holds_objects:
            return [tag, codec.encode(node)]
    return _encode_container(state_of(node), number_of, path)


def _encode_container(node: Any, number_of: Callable[[Tensor, Keys], int], path: Keys) -> Any:
    if isinstance(node, set | frozenset):
        number_of = functools.partial(_refuse_tensor_in_set, path)
    items = dict(enumerate(node)) if isinstance(node, set | frozenset) else items_of(node)
    if items is None:
        raise ArgumentTypeError(
            f"{show_path('tree', path)} is a {type(node).__name__}, which only pickle could store. Save "
            "tensors, numbers, strings and containers of them, or give the class a state_dict method."
        )
    values = [encode(item, number_of, (*path, key)) for key, item in items.items()]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return ["record", [type(node).__name__, list(node._fields), values]]
    if isinstance(node, collections.deque):
        return ["deque", [values, node.maxlen]]
    for tag, sequence_type in _SEQUENCES.items():
        if isinstance(node, sequence_type):
            return [tag, [values]]

    tag = next((tag for tag, mapping_type in _MAPPINGS.items() if isinstance(node, mapping_type)), "dict")
    keys = [encode(key, _refuse_tensor_as_key, (*path, key)) for key in items]
    attributes = {}
    if type(node) is collections.OrderedDict:  # a module's state dict has its submodules' versions in one
        attributes = {name: encode(value, _refuse_tensor_as_key, path) for name, value in vars(node).items()}
    return [tag, [keys, values, attributes]]


def _refuse_tensor_in_set(path_of_set: Keys, tensor: Tensor, path: Keys) -> int:
    """Raises, since a set's items have no keys by which `.metadata` could name them."""
    raise ArgumentTypeError(
        f"{show_path('tree', path_of_set)} is a set that holds a tensor. Put its items in a list or a dict."
    )


def _refuse_tensor_as_key(tensor: Tensor, path: Keys) -> int:
    raise ArgumentTypeError(
        f"{show_path('tree', path[:-1])} has a tensor as a key. Key it by name, or save the "
        "optimizer's state_dict()."
    )


def decode(node: Any, tensor_of: Callable[[int], Any]) -> Any:
    """Returns the tree of an outline. `tensor_of` gives the leaf for each tensor's number.

    A class that was registered as a pytree comes back as a dict of its items.
    """
    if not isinstance(node, list):
        return node
    tag, content = node

    def decode_all(nodes: list[Any]) -> list[Any]:
        return [decode(item, tensor_of) for item in nodes]

    if tag == "tensor":
        return tensor_of(content)
    if tag in _LEAVES:
        return _LEAVES[tag].decode(content)
    if tag in _SEQUENCES:
        values, *options = content  # a deque also has its `maxlen`
        return _SEQUENCES[tag](decode_all(values), *options)
    if tag == "record":
        name, fields, values = content
        return _named_tuple_class(name, tuple(fields))(*decode_all(values))
    keys, values, attributes = content
    mapping = _MAPPINGS[tag](dict(zip(decode_all(keys), decode_all(values), strict=True)))
    for name, value in attributes.items():
        vars(mapping)[name] = decode(value, tensor_of)
    return mapping


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Makes a stand-in for the user's class, which is never imported. Its instances pickle as tuples."""
    base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": lambda self: (tuple, (tuple(self),))})
