"""Decides whether a fused op runs its Triton kernel or its PyTorch formula.

A kernel is started through a runner: a function that takes a launch, and runs, interprets or only notes it.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from funcpar.errors import ArgumentError, BackendError

if TYPE_CHECKING:
    from funcpar.triton_kernels.launch import Runner

# The choice of `use`. It is not thread-local, because autograd runs a GPU's backward pass on its own thread.
_chosen: "str | Runner | None" = None
_recorder: ContextVar["Runner | None"] = ContextVar("recorder", default=None)


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Chooses, for the whole process, what runs the fused ops inside the `with` block.

    `"triton"` is the default on GPUs and `"torch"` elsewhere. `"interpret"` runs the Triton source on CPU
    tensors, slowly, for tests. The choice is read when an op runs, so it also holds for graphs that were
    traced before, and a backward pass outside the block takes the default. Dropout masks do not depend on it.
    """
    if name not in ("triton", "torch", "interpret"):
        raise ArgumentError(f"There is no backend {name!r}. Choose 'triton', 'torch' or 'interpret'.")
    if name != "torch" and not _has_triton():
        raise BackendError(f"The backend {name!r} needs Triton, which is not installed. Use 'torch'.")
    return use(name)


@contextlib.contextmanager
def use(choice: "str | Runner") -> Iterator[None]:
    """Chooses a backend by name, unchecked, or a runner for every launch, such as one that counts bytes."""
    global _chosen
    previous, _chosen = _chosen, choice
    try:
        yield
    finally:
        _chosen = previous


@contextlib.contextmanager
def reporting_launches(recorder: "Runner") -> Iterator[None]:
    """Sends to `recorder` the launches of this thread that would go to a GPU."""
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def triton_runner(device: torch.device) -> "Runner | None":
    """Returns what runs Triton kernels on this device's tensors now, or None if the formulas should run."""
    if callable(_chosen):
        return _chosen
    name = _chosen
    if name is None:
        name = "triton" if device.type == "cuda" and _triton_is_default() else "torch"
    if name == "torch":
        return None
    if name == "interpret":
        from funcpar.triton_kernels.interpreter import interpret

        return interpret
    if device.type != "cuda":
        raise BackendError(
            f"The backend 'triton' needs tensors on a GPU, but these are on {device}. "
            "Use 'torch', or 'interpret' to run the Triton source on a CPU."
        )
    if obstacle := _obstacle_to_launching():
        raise BackendError(f"The backend 'triton' cannot run here. {obstacle} Or use the backend 'torch'.")
    from funcpar.triton_kernels.launch import run_on_gpu

    return _recorder.get() or run_on_gpu


def may_replay() -> bool:
    """Says whether a call on a GPU would now launch Triton's kernels, with no Triton profiler listening."""
    if _chosen is not None and _chosen != "triton":
        return False
    knobs = _replay_knobs()
    if knobs is None:
        return False
    # Each is a chain of hooks, unless a tool has assigned one function or None.
    enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    return not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def compiles(device: torch.device) -> bool:
    """Says whether this device's kernels are compiled when they first run."""
    return _chosen != "interpret" and triton_runner(device) is not None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _triton_is_default() -> bool:
    """Says whether Triton is the default on GPUs. If it is installed but cannot launch, this warns, once."""
    if not _has_triton():
        return False
    if obstacle := _obstacle_to_launching():
        warnings.warn(f"funcpar's fused ops take their slower PyTorch path. {obstacle}", stacklevel=2)
        return False
    return True


@functools.cache
def _obstacle_to_launching() -> str | None:
    """Says why the installed Triton cannot launch kernels, if it cannot. It builds its launcher from C."""
    import triton

    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return (
            f"Triton needs a C compiler, but {' or '.join(map(repr, compilers))} was not found. Install gcc, "
            "or name a compiler in the environment variable CC."
        )
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Its kind depends on what is missing: a header, a library or a permission.
        return (
            f"Triton could not build its launcher ({type(error).__name__}: {error}). It needs a C compiler "
            "that works, Python's headers (python3-dev), and a TRITON_CACHE_DIR that it can write to."
        )
    return None


@functools.cache
def _replay_knobs() -> Any:
    """Returns Triton's settings for launches, or None where no launch is replayed."""
    # For AMD, Triton also compiles by the size of a tensor's whole storage, which a replay does not check.
    if torch.version.hip or not _has_triton() or _obstacle_to_launching():
        return None
    import triton

    return triton.knobs.runtime
