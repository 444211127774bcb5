"""Finds out who else can see a tensor's memory. PyTorch counts the references to it, but only privately."""

import operator
from typing import Any

import torch
from torch import Tensor

share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count
version_of = operator.attrgetter("_version")
"""Returns how often a tensor was changed in place. Nothing public shows that count."""


def is_sole_owner(x: Tensor) -> bool:
    """Returns whether the tensor's memory is writable, and no view, array or autograd graph shares it."""
    if type(x) is not Tensor:  # a subclass may keep its data anywhere
        return False
    storage = x.untyped_storage()  # This object is the storage's second user.
    return (
        _storage_users(storage._cdata) == 2
        and x._use_count() == 1  # type: ignore[attr-defined]
        and storage.resizable()  # not if NumPy, a file or another process has it
        and (not x.is_inference() or torch.is_inference_mode_enabled())
    )


def without_base(x: Tensor) -> Tensor:
    """Returns the tensor detached from a view's base and from autograd, which would count as owners too."""
    return x if x._base is None and not x.requires_grad else x.detach()


def copy_on_write(x: Tensor) -> Tensor:
    """Returns a copy that shares the tensor's memory until either is written, even through NumPy."""
    if not x.untyped_storage().resizable():  # NumPy, a file or another process may write it unseen.
        return x.clone()
    try:
        return torch._lazy_clone(x)
    except RuntimeError:  # Memory from an allocator that is not PyTorch's own cannot be shared in this way.
        return x.clone()


def for_reading(x: Tensor) -> Tensor:
    """Returns a tensor, or an alias if `copy_on_write` has shared its memory. It must not be written.

    A Triton launch asks for `data_ptr()`. On the tensor itself that counts as a write, and makes the copy.
    """
    if not torch._C._is_cow_tensor(x):  # type: ignore[attr-defined]
        return x
    storage, address = x.untyped_storage(), torch._C._data_address(x)  # type: ignore[attr-defined]
    borrowed: Any = torch._C._construct_storage_from_data_pointer(address, x.device, storage.nbytes())
    borrowed.owner = storage
    return x.new_empty(0).set_(borrowed, x.storage_offset(), x.shape, x.stride())


def make_dataless(cls: type[Tensor]) -> Tensor:
    """Makes a tensor without data, whose every op goes to `cls.__torch_dispatch__`, even from C++."""
    return Tensor._make_wrapper_subclass(cls, (0,), device=torch.device("cpu"))
