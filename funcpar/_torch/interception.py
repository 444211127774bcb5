"""PyTorch functions that capture must see, but that no torch function mode is shown."""

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor

from funcpar._torch.autograd import under_torch_func
from funcpar._torch.wrappers import FORM_HOOK
from funcpar.core.capturing import is_capturing

StopRecomputation = torch.utils.checkpoint._StopRecomputationError
"""Ends a checkpoint's second run of its function. It has no public name."""


@contextlib.contextmanager
def _replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Other threads keep the original."""
    if (original := getattr(owner, name, None)) is None:
        yield
        return
    setattr(owner, name, lambda *args, **kwargs: (stand_in if is_capturing() else original)(*args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def without_checkpoints(around: Callable[[], Any] = contextlib.nullcontext) -> Iterator[None]:
    """Has `torch.utils.checkpoint` simply call its function. Its replay would draw other random numbers and
    miss the fusions, and what to recompute is the planner's choice. Each call is `with around()`."""
    module = torch.utils.checkpoint
    reentrant = module.CheckpointFunction

    def direct(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
        # The reentrant form gives no gradient, not even to parameters, unless an argument needs one.
        if under_torch_func() or any(isinstance(x, Tensor) and x.requires_grad for x in args):
            with around():
                return function(*args)
        with torch.no_grad():
            return function(*args)

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around():
            yield

    def apply(*args: Any) -> Any:
        return (direct if is_capturing() else reentrant.apply)(*args)

    name = "_checkpoint_without_reentrant_generator"
    with _replaced(module, name, no_hooks), _replaced(module, f"{name}_impl", no_hooks):
        module.CheckpointFunction = types.SimpleNamespace(apply=apply)  # type: ignore[assignment, misc]
        try:
            yield
        finally:
            module.CheckpointFunction = reentrant  # type: ignore[misc]


def printing_by(describe: Callable[[], str]) -> contextlib.AbstractContextManager[None]:
    """Replaces the `repr` of traced tensors, which bypasses every mode, and then fails."""
    return _replaced(FunctionalTensor, "__repr__", lambda x, **options: describe())


def is_from_checkpoint(error: BaseException) -> bool:
    """Whether it was raised within `torch.utils.checkpoint`."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame, _ in frames)


@functools.cache
def seen_into(function: Any) -> Callable[..., Any]:
    """One of PyTorch's Python functions, without the first step in which it hands itself to a mode.

    The mode then sees the calls inside it. `torch.overrides.redispatch_function` is missing from 2.11.
    """
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def without_reading_masks() -> contextlib.AbstractContextManager[None]:
    """Has `nn.Transformer` apply a mask as it is, in place of reading it to see whether it is causal."""

    def as_hinted(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True

    return _replaced(torch.nn.modules.transformer, "_detect_is_causal_mask", as_hinted)


class EncoderCall(NamedTuple):
    encoder: nn.TransformerEncoder
    src: Tensor
    mask: Tensor | None
    padding: Tensor | None


@contextlib.contextmanager
def after_last_encoder_layer(change: Callable[[EncoderCall, Tensor], Tensor]) -> Iterator[None]:
    """Has `change` replace what an `nn.TransformerEncoder` gets from its last layer.

    No hook sees a direct call of the encoder's `forward`, so its arguments are read from its frame.
    """
    layers_run = 0  # a layer may be listed several times, so the last is found by counting

    def call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal layers_run
        output, caller = nn.Module.__call__(layer, *args, **kwargs), sys._getframe(1)
        if caller.f_code is not nn.TransformerEncoder.forward.__code__ or not is_capturing():
            return output
        call = EncoderCall(
            *(caller.f_locals[name] for name in ("self", "src", "mask", "src_key_padding_mask"))
        )
        layers_run = (layers_run + 1) % len(call.encoder.layers)
        return output if layers_run else change(call, output)

    nn.TransformerEncoderLayer.__call__ = call_layer  # type: ignore[method-assign]
    try:
        yield
    finally:
        del nn.TransformerEncoderLayer.__call__


@contextlib.contextmanager
def noting_reseeds() -> Iterator[list[bool]]:
    """Yields a list that is not empty if the block tried to set the generator, which it leaves alone."""
    noted: list[bool] = []

    def note(*args: Any, **kwargs: Any) -> torch.Generator:
        noted.append(True)
        return torch.default_generator

    with contextlib.ExitStack() as stack:
        for owner in (torch, torch.random, torch.cuda):
            for name in ("manual_seed", "manual_seed_all", "set_rng_state"):
                stack.enter_context(_replaced(owner, name, note))
        yield noted


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Has composite ops pick PyTorch's own kernels over cuDNN's, and over oneDNN's on a CPU.

    `torch.backends.cudnn.flags` would do, but raises once TF32 has been set through the newer API.
    """
    cudnn, onednn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(onednn)


def without_weight_packing() -> contextlib.AbstractContextManager[None]:
    """Keeps recurrent layers from moving their weights into one buffer for cuDNN, which needs addresses."""
    return _replaced(torch.nn.RNNBase, "flatten_parameters", lambda module: None)


def has_gradient_hooks(x: Tensor) -> bool:
    return any(key != FORM_HOOK for key in x._backward_hooks or ()) or bool(x._post_accumulate_grad_hooks)


def has_outside_autograd(tensors: list[Tensor]) -> bool:
    """Whether one of these has a gradient hook, or was computed from another of them."""
    if any(map(has_gradient_hooks, tensors)):
        return True
    ids, own = set(map(id, tensors)), {x.grad_fn for x in tensors if x.grad_fn}
    nodes, seen = list(own), set(own)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier in own or id(getattr(earlier, "variable", None)) in ids:
                return True
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return False


def function_modes() -> tuple[Any, ...]:
    """The class of each active `TorchFunctionMode`, with the device if it is `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple((type(mode), getattr(mode, "device", None)) for mode in modes)
