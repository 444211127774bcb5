"""Provides the private parts of PyTorch that a subclass of DTensor needs."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils.hooks import unserializable_hook

from funcpar._torch.hooks import add_hidden_hook
from funcpar._torch.ops import Op
from funcpar._torch.patches import Patch, patch_permanently
from funcpar._torch.wrappers import FORM_HOOK

tensor_data: Any = vars(torch._C.TensorBase)["data"]
"""The descriptor behind `Tensor.data`."""
tensor_grad: Any = vars(torch._C.TensorBase)["grad"]
"""The descriptor behind `Tensor.grad`."""
reference: Callable[[Op], Callable[..., Any]] = decomposition_table.__getitem__
"""Returns PyTorch's function that writes an op in terms of simpler ones."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def allow_in_foreach(cls: type[Tensor]) -> None:
    """Lets optimizers and gradient clipping use the `_foreach` ops on tensors of this exact type."""
    patch_permanently(Patch.FOREACH_TYPE, cls)


def has_composite_kernel(op: Op) -> bool:
    """Returns whether C++ makes the op of other ops. Kernels in Python, for tracing, do not count."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def decompose(op: Op, args: Any, kwargs: Any) -> Any:
    """Runs a composite op's C++ kernel. `op.decompose` would prefer one that is written for tracing."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def viewing(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a view of `x` is an inference tensor only if `x` is one."""
    if torch.is_inference_mode_enabled() == x.is_inference():
        return contextlib.nullcontext()
    return _viewing_across_modes(x)


@contextlib.contextmanager
def _viewing_across_modes(x: Tensor) -> Any:
    with torch.inference_mode(x.is_inference()), torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined]
        yield


def replace_contents(x: Any, value: Any) -> None:
    """Does `x.data = value` for two DTensors. PyTorch's setter leaves the old local tensor in place."""
    tensor_data.__set__(x, value)
    x._local_tensor, x._spec = value._local_tensor, value._spec


def before_setting_data(check: Callable[[Tensor, Tensor], None]) -> None:
    """Calls `check(x, value)` in `x.data = value`, if either is a subclass with `__torch_dispatch__`.

    A plain `x` would be left without memory, and its next use would crash the process. The setter asks no
    subclass, but it does call this op. Plain tensors lack the key, so they never reach the kernel.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(x: Tensor, value: Tensor) -> bool:
        check(x, value)
        return decompose(op, (x, value), {})

    patch_permanently(Patch.SET_DATA_KERNEL, kernel)


def add_first_hook(x: Any, hook: Callable[[Tensor | None], Tensor | None]) -> None:
    """Registers a gradient hook from inside an op. A leaf keeps one such hook, ahead of the user's."""
    hooks = x._backward_hooks
    if x.grad_fn is not None:
        # It needs a dict of its own, or the user's next hook after an in-place op would join the old node.
        add_hidden_hook(x, hook)
    elif hooks is None:
        x._backward_hooks = OrderedDict({FORM_HOOK: unserializable_hook(hook)})
    elif FORM_HOOK not in hooks:
        users_hooks = dict(hooks)
        hooks.clear()  # the engine reads it as a plain dict, so `move_to_end` would not do
        hooks.update({FORM_HOOK: unserializable_hook(hook)} | users_hooks)
