"""Provides the private layers of PyTorch that a trace is made of.

`torch.export` cannot trace `torch.func.grad`, so capture stacks export's layers itself: functionalisation,
which removes mutation, over fake tensors, which have no data. A "traced tensor" is a functional wrapper
around a fake one.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from funcpar._torch.autograd import forward_mode_depth
from funcpar._torch.dynamo import in_place_of_compiler

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "FunctionalTensorMode",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
]


unobserved = torch._C.DisableTorchFunction
"""No torch function mode sees the calls that are made in this context."""

_CALLERS_BACKWARD = contextvars.ContextVar("caller's backward", default=-1)
"""The id of the backward pass that a trace is made in, as when `checkpoint` runs a sharded function again."""


@contextlib.contextmanager
def traceable_state() -> Iterator[None]:
    """Hides the caller's dispatch modes, and has PyTorch and libraries take their traceable paths.

    All of this holds for the calling thread only. Without view replay, autograd differentiates a mutated view
    with `as_strided`, which no rule can split. Autocast's cache would keep traced tensors.
    """
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    token = _CALLERS_BACKWARD.set(torch._C._current_graph_task_id())
    try:
        with (
            in_place_of_compiler(),
            _disable_current_modes(),
            torch.autograd._force_original_view_tracking(True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        _CALLERS_BACKWARD.reset(token)
        torch.set_autocast_cache_enabled(was_caching)


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Runs the block's ops on real tensors during a trace, unseen by any mode, transform or autocast."""
    with (
        unobserved(),
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        torch._C._DisableAutocast(),
    ):
        yield


def make_fake(
    mode: FakeTensorMode,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: int = 0,
) -> Tensor:
    """Makes a fake tensor, unseen by any mode or transform."""
    with no_dispatch(), torch._C._DisableFuncTorch(), unobserved():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if type(offset) is not int or offset:
            length = meta.untyped_storage().nbytes() // dtype.itemsize + offset
            storage = torch.empty(length, dtype=dtype, device="meta").untyped_storage()
            meta.set_(storage, offset, shape, strides)
        return FakeTensor(mode, meta, device)


def is_plain_fake(x: Tensor) -> bool:
    """Returns whether a tensor is fake, and has no known value, sparse layout or lazy sign."""
    if not isinstance(x, FakeTensor) or x.constant is not None:
        return False
    return x.layout == torch.strided and not (x.is_conj() or x.is_neg() or x._is_zerotensor())


def forget_value(x: Tensor) -> None:
    """Makes a fake literal like any other fake tensor. Otherwise the ops on it really run, on its device."""
    assert isinstance(x, FakeTensor)
    x.constant = None


GET_VERSION = Tensor._version.__get__  # type: ignore[attr-defined]
"""What a function mode is shown when code asks how often a tensor has been changed in place."""
STAND_IN_ATTRIBUTES = {"elem"}
"""The public names in a traced tensor's `__dict__` that are PyTorch's own."""


def mark_as_parameter(x: Tensor) -> None:
    """Has a tensor of a subclass pass for an instance of `nn.Parameter`."""
    x._is_param = True  # type: ignore[attr-defined]


def to_functional(fake: Tensor, requires_grad: bool, leaf: bool) -> Tensor:
    """Wraps a fake tensor as a traced one. Only a leaf takes a `.grad`, and only a tensor that is no leaf can
    be changed in place under grad mode."""
    with temporarily_clear_interpreter_stack(), unobserved():
        fake.requires_grad_(requires_grad and not leaf)  # A wrapper around such a tensor is no leaf.
        return FunctionalTensor.to_functional(fake).requires_grad_(requires_grad)


def from_functional(x: Tensor) -> Tensor:
    """Returns the fake tensor that holds a traced tensor's current value."""
    assert isinstance(x, FunctionalTensor)
    return x.from_functional()


def last_value_of(x: FunctionalTensor) -> Tensor:
    """Returns the fake tensor that held a traced tensor's value when an op last made or read it. Unlike
    `from_functional`, it records no op to catch up with a write through another view."""
    return torch._from_functional_tensor(x.elem)


def fake_mode_of(x: FunctionalTensor) -> object:
    """Returns the fake mode of the trace that a traced tensor belongs to."""
    return getattr(last_value_of(x), "fake_mode", None)


def was_written(x: Tensor) -> bool:
    """Returns whether a traced tensor's data has been changed in place."""
    assert isinstance(x, FunctionalTensor)
    return torch._functionalize_has_data_mutation(x.elem)  # type: ignore[attr-defined]


is_transformed = _functorch.is_functorch_wrapped_tensor
"""Returns whether a `torch.func` transform wraps a tensor."""


def untransformed(x: Tensor) -> Tensor:
    """Returns the tensor inside all of `torch.func`'s wrappers."""
    while is_transformed(x):
        x = _functorch.get_unwrapped(x)
    return x


def version(x: Tensor) -> int:
    """Returns a number that grows whenever the tensor, or a view of it, is changed in place. For a traced
    tensor that includes changes through `.data`."""
    if is_transformed(x):
        return _autograd_version(x) + version(_functorch.get_unwrapped(x))
    return _autograd_version(x) + _write_count(x)


def unversioned_writes(x: Tensor) -> int:
    """Returns a number that changes when a traced tensor is written unknown to autograd, as by `.data`."""
    return _write_count(untransformed(x)) - _autograd_version(x)


def _autograd_version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _write_count(x: Tensor) -> int:
    """Returns functionalisation's count of the writes to a tensor's memory, through whatever alias."""
    if not isinstance(x, FunctionalTensor):
        return 0
    return torch._functionalize_mutation_counter(x.elem)  # type: ignore[attr-defined]


def memory_of(x: Tensor) -> int:
    """Returns a number that a traced tensor shares with all its aliases, and with no other tensor."""
    assert isinstance(x, FunctionalTensor)
    return x.elem.untyped_storage()._cdata


def view_base(x: Tensor) -> Tensor | None:
    """Returns the tensor that autograd considers `x` a view of, or None."""
    return x._base


def in_transform() -> bool:
    """Returns whether the caller is inside a `torch.func` transform."""
    return _functorch.maybe_current_level() is not None


def may_be_differentiated(x: Tensor) -> bool:
    """Returns whether a derivative may pass through `x`, in either mode and at any level of `torch.func`."""
    with unobserved():
        if x.is_floating_point() and (x.requires_grad or forward_mode_depth()):
            return True
    return is_transformed(x) and may_be_differentiated(_functorch.get_unwrapped(x))


def in_backward() -> bool:
    """Returns whether a backward pass that the traced function started is running."""
    return torch._C._current_graph_task_id() not in (-1, _CALLERS_BACKWARD.get())


def vmap_refuses_randomness() -> bool:
    """Returns whether the caller is inside a `vmap(randomness="error")`."""
    return any(
        level.key() == _functorch.TransformType.Vmap
        and _functorch.CVmapInterpreterPtr(level).randomness() == _functorch.RandomnessType.Error
        for level in _functorch.get_interpreter_stack() or ()
    )


def autograd_state() -> tuple[bool, bool]:
    """Returns whether reverse mode and forward mode record. Both are off inside an `autograd.Function`'s
    forward."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
