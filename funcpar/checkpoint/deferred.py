"""Defines tensors that have a shape at once, and a value only while something reads it.

transformers converts a whole state dict to the format of its files before it writes the first. Given these
tensors, it only records the conversions, and each file's tensors are fetched when that file is written.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from funcpar.errors import ArgumentError


class _Call:
    """A call that has been put off. Its arguments may hold deferred tensors."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function = function
        self.arguments = args, kwargs

    def with_ancestors(self) -> set["_Call"]:
        """Returns this call, and all those whose results it needs."""
        operands = [x for x in tree_leaves(self.arguments) if isinstance(x, DeferredTensor)]
        return {self}.union(*(x.call.with_ancestors() for x in operands))


class Evaluator:
    """Makes deferred tensors, and computes their values.

    It keeps the results that led to the last value, and those whose memory a reader holds anyway. So the
    experts that are cut from one fused weight share one fetch of it, in whatever order a file lists them.
    """

    def __init__(self) -> None:
        self._results: dict[tuple[_Call, int], Tensor] = {}
        """The tensors that have been computed, by their call and their position among its results."""
        self._held_by_readers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def defer(self, fetch: Callable[[], Tensor], like: Tensor) -> "DeferredTensor":
        """Returns a stand-in for `fetch()`, which must have the shape and the dtype of `like`."""
        meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
        return DeferredTensor(meta, _Call(lambda: fetch().contiguous(), (), {}), 0, self)

    def value_of(self, x: "DeferredTensor") -> Tensor:
        """Returns the value as a plain tensor. It first frees the results that are of no more use."""
        needed = x.call.with_ancestors()
        held = {value.untyped_storage() for value in self._held_by_readers.values()}
        self._results = {
            (call, position): result
            for (call, position), result in self._results.items()
            if call in needed or result.untyped_storage() in held
        }
        value = self._compute(x).detach()  # a new object, which only the reader keeps alive
        self._held_by_readers[id(value)] = value
        return value

    def _compute(self, x: "DeferredTensor") -> Tensor:
        if (x.call, x.position) not in self._results:
            args, kwargs = tree_map_only(DeferredTensor, self._compute, x.call.arguments)
            for position, result in enumerate(tree_leaves(x.call.function(*args, **kwargs))):
                if isinstance(result, Tensor):
                    self._results[x.call, position] = result
        return self._results[x.call, x.position]


class _DeferredStorage:
    """Answers the two questions by which libraries find the tensors that share memory."""

    def __init__(self, meta: Tensor) -> None:
        self._storage = meta.untyped_storage()

    def data_ptr(self) -> int:
        return id(self._storage)  # every meta storage has the address 0

    def nbytes(self) -> int:
        return self._storage.nbytes()


class DeferredTensor(Tensor):
    """The result of a call that has been put off. An op on it is put off too, unless that needs its value.

    It claims a device of its own. So a writer does not read at its address, which only tells which tensors
    share memory, but first calls `.to("cpu")`. That returns the value as a plain tensor.
    """

    meta: Tensor
    """A meta tensor with this one's shape, strides and dtype, which is a view wherever this one is."""
    call: _Call
    position: int
    """Which of the call's results this is."""
    evaluator: Evaluator

    device = torch.device("lazy")
    is_meta = False

    def __new__(cls, meta: Tensor, call: _Call, position: int, evaluator: Evaluator) -> "DeferredTensor":
        new = meta.as_subclass(cls)
        new.meta, new.call, new.position, new.evaluator = meta, call, position, evaluator
        return new

    def untyped_storage(self) -> Any:
        return _DeferredStorage(self.meta)

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + self.meta.storage_offset() * self.meta.element_size()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _Call(func, args, kwargs or {})
        _refuse_write(call)
        operands = [x for x in tree_leaves(call.arguments) if isinstance(x, Tensor)]
        evaluator = next(x.evaluator for x in operands if isinstance(x, cls))
        # A plain operand might change before the call is made, and a pickle must hold the value.
        if all(isinstance(x, cls) for x in operands) and func is not Tensor.__reduce_ex__:
            meta_args, meta_kwargs = tree_map_only(cls, lambda x: x.meta, call.arguments)
            try:
                result = func(*meta_args, **meta_kwargs)
            except (RuntimeError, TypeError):  # it needs the values, or fails on those too
                pass
            else:
                return _deferred_result(result, call, evaluator)
        args, kwargs = tree_map_only(cls, evaluator.value_of, call.arguments)
        return func(*args, **kwargs)


def _deferred_result(result: Any, call: _Call, evaluator: Evaluator) -> Any:
    """Replaces each meta tensor in a call's result by a deferred one."""
    leaves, structure = tree_flatten(result)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return result
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_meta:
            leaves[position] = DeferredTensor(leaf, call, position, evaluator)
    return tree_unflatten(leaves, structure)


def _refuse_write(call: _Call) -> None:
    """Raises if the call changes a deferred tensor in place, since the change would be lost."""
    name, (args, kwargs) = call.function.__name__, call.arguments
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_assignment = name in ("__setitem__", "__set__", "__iand__", "__ior__", "__ixor__")
    written = args[:1] if is_in_place or is_assignment else kwargs.get("out")
    if any(isinstance(x, DeferredTensor) for x in tree_leaves(written)):
        raise ArgumentError(
            f"This model changes a weight in place, by {name}, while it is saved, so its weights cannot be "
            "gathered file by file. Pass state_dict=funcpar.gather(model.state_dict())."
        )
