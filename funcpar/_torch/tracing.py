"""What tracing needs. `torch.export` cannot trace `torch.func.grad`, so capture stacks export's own layers:
functionalisation, which removes mutation, over fake tensors, which have no data.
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
from funcpar._torch.dynamo import compiled_code_as_written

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
"""A context that no torch function mode sees into."""

_CALLERS_BACKWARD = contextvars.ContextVar("caller's backward", default=-1)
"""The backward pass that a trace is made in, as when `checkpoint` runs a sharded function again."""


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Hides the caller's dispatch modes, and has PyTorch and libraries take their traceable paths.

    transformers branches on data unless `is_compiling()`. Without view replay, autograd differentiates a
    mutated view with `as_strided`, which no rule can split. Autocast's cache would keep traced tensors.
    """
    compiling, caching = torch.compiler._is_compiling_flag, torch.is_autocast_cache_enabled()
    torch.compiler._is_compiling_flag = True
    torch.set_autocast_cache_enabled(False)
    token = _CALLERS_BACKWARD.set(torch._C._current_graph_task_id())
    try:
        with (
            compiled_code_as_written(),
            _disable_current_modes(),
            torch.autograd._force_original_view_tracking(True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        _CALLERS_BACKWARD.reset(token)
        torch.compiler._is_compiling_flag = compiling
        torch.set_autocast_cache_enabled(caching)


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Within a trace, runs ops on real tensors, unseen by any mode, transform or autocast."""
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
    """A fake tensor that no mode or transform sees being made."""
    with no_dispatch(), torch._C._DisableFuncTorch(), unobserved():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if offset:
            storage = torch.UntypedStorage(
                meta.untyped_storage().nbytes() + offset * dtype.itemsize, device="meta"
            )
            meta.set_(storage, offset, shape, strides)
        return FakeTensor(mode, meta, device)


def is_plain_fake(x: Tensor) -> bool:
    """Whether a tensor is fake, and has no known value, sparse layout or lazy sign."""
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
    """Only a leaf takes a `.grad`, and only another tensor can be changed in place under grad mode."""
    with temporarily_clear_interpreter_stack(), unobserved():
        return FunctionalTensor.to_functional(fake.requires_grad_(requires_grad and not leaf)).requires_grad_(
            requires_grad
        )


def from_functional(x: Tensor) -> Tensor:
    """The fake tensor that holds `x`'s current value."""
    assert isinstance(x, FunctionalTensor)
    return x.from_functional()


def fake_mode_of(x: FunctionalTensor) -> object:
    return getattr(torch._from_functional_tensor(x.elem), "fake_mode", None)


def was_written(x: Tensor) -> bool:
    assert isinstance(x, FunctionalTensor)
    return torch._functionalize_has_data_mutation(x.elem)  # type: ignore[attr-defined]


def is_transformed(x: Tensor) -> bool:
    """Whether a `torch.func` transform wraps the tensor."""
    return _functorch.is_functorch_wrapped_tensor(x)


def untransformed(x: Tensor) -> Tensor:
    while is_transformed(x):
        x = _functorch.get_unwrapped(x)
    return x


def version(x: Tensor) -> int:
    """A number that grows whenever the tensor, or a view of it, is changed in place. For a traced tensor
    that includes changes through `.data`."""
    own = 0 if x.is_inference() else x._version
    return own + (version(_functorch.get_unwrapped(x)) if is_transformed(x) else _writes(x))


def unversioned_writes(x: Tensor) -> int:
    """A number that changes when a traced tensor is written behind autograd's back, as through `.data`."""
    return _writes(untransformed(x)) - (0 if x.is_inference() else x._version)


def _writes(x: Tensor) -> int:
    """Functionalisation counts the writes to a tensor's memory, by whatever alias they are made."""
    if not isinstance(x, FunctionalTensor):
        return 0
    return torch._functionalize_mutation_counter(x.elem)  # type: ignore[attr-defined]


def memory_of(x: Tensor) -> int:
    """A number that a traced tensor shares with all its aliases."""
    assert isinstance(x, FunctionalTensor)
    return x.elem.untyped_storage()._cdata


def view_base(x: Tensor) -> Tensor | None:
    """The tensor of which autograd takes `x` for a view."""
    return x._base


def in_transform() -> bool:
    return _functorch.maybe_current_level() is not None


def records_gradient(*tensors: Tensor) -> bool:
    """Asks behind capture's back, for a choice that changes no number and so need not key the plan."""
    with unobserved():
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def may_be_differentiated(x: Tensor) -> bool:
    """Whether a derivative may pass through `x`, in either mode and at any level of `torch.func`."""
    with unobserved():
        if x.is_floating_point() and (x.requires_grad or forward_mode_depth()):
            return True
    return is_transformed(x) and may_be_differentiated(_functorch.get_unwrapped(x))


def in_backward() -> bool:
    """Whether a backward pass that the traced function started is running."""
    return torch._C._current_graph_task_id() not in (-1, _CALLERS_BACKWARD.get())


def vmap_refuses_randomness() -> bool:
    return any(
        level.key() == _functorch.TransformType.Vmap
        and _functorch.CVmapInterpreterPtr(level).randomness() == _functorch.RandomnessType.Error
        for level in _functorch.get_interpreter_stack() or ()
    )


def autograd_state() -> tuple[bool, bool]:
    """Whether reverse and forward mode record. Both are off inside an `autograd.Function`'s forward."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
