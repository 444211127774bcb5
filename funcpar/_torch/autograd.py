"""Reads the state of autograd and `torch.func`, mostly so that the fused ops can compose with both."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# No public function says which transforms are active, or which of them wrap a tensor.
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch.autograd import forward_ad
from torch.autograd.graph import Node

__all__ = [
    "earlier_nodes",
    "forward_mode_depth",
    "is_plain_call",
    "records_gradient",
    "sample_indices",
    "under_torch_func",
    "untracked_view",
]


def under_torch_func() -> bool:
    """Returns whether any `torch.func` transform encloses the caller."""
    return torch._C._are_functorch_transforms_active()


def forward_mode_depth() -> int:
    """Returns how many levels of forward-mode differentiation enclose the caller."""
    stack = _functorch.get_interpreter_stack() or ()
    jvps = [level for level in stack if level.key() == _functorch.TransformType.Jvp]
    # `forward_ad.dual_level` is not on that stack, and keeps its level in this global only.
    return max(len(jvps), forward_ad._current_level + 1)


def _key_bits(*names: str) -> int:
    """Returns the bit mask of the set of dispatch keys with these names."""
    keys = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, keys).raw_repr()


_PLAIN_THREAD = _key_bits("BackendSelect", "ADInplaceOrView")
_PLAIN_TENSORS = {
    _key_bits("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView"),
    _key_bits("CUDA", "AutogradCUDA", "AutocastCUDA", "ADInplaceOrView"),
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain_call(args: Sequence[Any]) -> bool:
    """Returns whether nothing but reverse-mode autograd would see an op on `args` before its kernel does.

    Every dispatch mode, transform, tracer and wrapper shows as a dispatch key on the thread or on a tensor,
    so this admits only the keys of ordinary eager code, and is false for any feature that it does not know.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._dispatch_tls_local_include_set().raw_repr() != _PLAIN_THREAD
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    for arg in args:
        if isinstance(arg, Tensor) and (
            type(arg) not in _PLAIN_TYPES or torch._C._dispatch_keys(arg).raw_repr() not in _PLAIN_TENSORS
        ):
            return False
    return True


def records_gradient(args: Sequence[Any]) -> bool:
    """Returns whether autograd would record an op on `args`."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args)


def earlier_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields each autograd node that a gradient reaches after it has passed through one of these, once."""
    pending = list(nodes)
    seen: set[Node] = set()
    while pending:
        for earlier, _ in pending.pop().next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
                yield earlier


def sample_indices(shared: Tensor) -> list[Tensor]:
    """Returns the current sample's index in each enclosing `vmap(randomness="different")`, as 0-dim tensors.

    A vmap that maps over `shared` is left out. A public vmap rule sees the flag too, but is not called when
    none of its own arguments is mapped.
    """
    device = shared.device
    mapped = set()
    while _functorch.is_functorch_wrapped_tensor(shared):
        mapped.add(_functorch.maybe_get_level(shared))
        shared = _functorch.get_unwrapped(shared)
    indices = []
    for level in _functorch.get_interpreter_stack() or ():
        if level.key() == _functorch.TransformType.Vmap and level.level() not in mapped:
            vmap = _functorch.CVmapInterpreterPtr(level)
            if vmap.randomness() == _functorch.RandomnessType.Different:
                # An inner `grad` would wrap the indices, and wrappers must nest in the order of their levels.
                with torch._C._DisableFuncTorch():
                    samples = torch.arange(vmap.batchSize(), device=device)
                indices.append(_functorch._add_batch_dim(samples, 0, level.level()))
    return indices


def untracked_view(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns `x.view(shape)` as a tensor that autograd does not know for a view. Nothing else may hold `x`.

    Autograd refuses to record an in-place op on an ordinary view that was made under `no_grad`.
    """
    return torch.ops.aten._unsafe_view.default(x, shape)


def is_in_custom_forward() -> bool:
    """Returns whether an `autograd.Function`'s forward is running. The only sign of that is that it turns
    forward-mode derivatives off, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
