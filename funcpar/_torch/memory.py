"""Who can see a tensor's memory. PyTorch counts references to it, but shows the counts only privately."""

import operator

import torch
from torch import Tensor

share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count
version_of = operator.attrgetter("_version")
"""How often the tensor was changed in place. Only autograd's own checks read that count publicly."""


def is_sole_owner(x: Tensor) -> bool:
    """Whether no view, array or autograd graph leads to the tensor's memory, and it may be written."""
    if type(x) is not Tensor:  # a subclass may keep its data anywhere
        return False
    storage = x.untyped_storage()  # itself a user
    return (
        _storage_users(storage._cdata) == 2
        and x._use_count() == 1  # type: ignore[attr-defined]
        and storage.resizable()  # not if NumPy, a file or another process has it
        and (not x.is_inference() or torch.is_inference_mode_enabled())
    )


def without_base(x: Tensor) -> Tensor:
    """A view remembers its base, which would count as a second owner."""
    return x if x._base is None and not x.requires_grad else x.detach()


def make_dataless(cls: type[Tensor]) -> Tensor:
    """A tensor whose every op, even from C++, goes to `cls.__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, (0,), device=torch.device("cpu"))
