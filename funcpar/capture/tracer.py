"""Runs a function once on tensors without data, and records its ops. Both `shard` and `profile` use it.

The function gets a stand-in for each real tensor. A call on stand-ins passes down through these layers:

    CallLog            notes the call, if any size is symbolic
    AboveAutograd      swaps closed-over tensors for stand-ins, and refuses calls that need data
    Fusion             puts fused ops in, under `shard` only
    torch.func, autograd
    BelowAutograd      does the same as the first for ATen ops, backward's included; `profile` observes here
    functionalisation  turns mutation into new values
    Recorder           works out each result's shape, and writes the op on the tape
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcpar._torch.patches import Patch, one_trace_at_a_time, patched
from funcpar._torch.pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from funcpar._torch.tracing import FunctionalTensorMode, traceable_state
from funcpar.capture.call_log import CallLog
from funcpar.capture.constants import Constants
from funcpar.capture.explain import explaining_errors
from funcpar.capture.facts import TraceFacts
from funcpar.capture.inputs import Input, Inputs
from funcpar.capture.modes import AboveAutograd, BelowAutograd, OpObserver
from funcpar.capture.replacements import Replacements, for_every_trace
from funcpar.capture.state import Watch, watching
from funcpar.capture.symbolic import SymbolicSizes
from funcpar.capture.tape import Recorder
from funcpar.capture.value_checks import ValueChecks
from funcpar.core.capturing import CAPTURING
from funcpar.core.collector import without_garbage_collection


class Observer(OpObserver, Protocol):
    """Is shown each ATen op and each module call of a trace."""

    def observe_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """Must return `run()`, which calls the module."""


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Prepares this thread for using a `Tracer`. It first waits for any other thread's trace to end."""
    token = CAPTURING.set(True)
    try:
        with one_trace_at_a_time, without_garbage_collection(), traceable_state(), explaining_errors():
            yield
    finally:
        CAPTURING.reset(token)


def own_device(tensor: Tensor) -> torch.device:
    """Returns the tensor's device, or the CPU for a meta tensor."""
    return torch.device("cpu") if tensor.is_meta else tensor.device


class Tracer:
    """Traces one call of a function.

    Within `tracing()`, use it like this:

        with tracer.standing_in(args, kwargs):
            result = tracer.call(replacements={})
            ...  # look at the result, or trace a backward pass
    """

    watch: Watch
    """Follows the Python state that the function uses. It and the next two are set by `standing_in`."""
    argument_leaves: list[Any]
    argument_tree: TreeSpec

    def __init__(
        self,
        fn: Callable[..., Any],
        place: Callable[[Tensor], torch.device] = own_device,
        *,
        in_transform: bool = False,
        as_on_gpu: bool = False,
        as_leaves: bool = False,
        symbolic: SymbolicSizes | None = None,
    ) -> None:
        """Prepares an empty tape for a call of `fn`.

        Args:
            place: Returns the device on which to trace a real tensor.
            in_transform: Whether the caller is inside a `torch.func` transform.
            as_on_gpu: Whether tensors on the CPU stand for tensors on a GPU.
            as_leaves: Whether every stand-in is a leaf for autograd, even if its tensor is not.
            symbolic: The sizes of the arguments that are symbolic, if any is.
        """
        self._fn = fn
        self.as_on_gpu = as_on_gpu
        self.symbolic = symbolic
        self.recorder = Recorder(symbolic.symbols if symbolic else None)
        self.scopes = self.recorder.origins.scopes
        self.constants = Constants(self.recorder)
        self.inputs = Inputs(self.recorder, place, in_transform, as_leaves)
        self.facts = TraceFacts()
        self.checks = ValueChecks(self.recorder, self.constants, self.facts)
        self.arguments: dict[int, Input] = {}
        """The tensors among the arguments, by the `id` of the real tensor."""
        self._functional = FunctionalTensorMode()

    def add_input(self, real: Tensor) -> Input:
        """Makes a stand-in for a tensor that is no argument, before `standing_in`."""
        with self.recorder, self._functional:
            return self.inputs.add(real)

    @contextlib.contextmanager
    def standing_in(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        names: Sequence[str] | None = None,
        adjust: Callable[[Input], Input] | None = None,
    ) -> Iterator[None]:
        """Makes the arguments' stand-ins, and records the ops of the block. Afterwards, whatever the function
        has written to Python state is undone.

        Args:
            names: A name for each leaf of the arguments, for messages.
            adjust: May give an argument another stand-in.
        """
        originals = tuple(args), kwargs
        self.argument_leaves, self.argument_tree = tree_flatten(originals)
        with self.recorder, self._functional, contextlib.ExitStack() as patches:
            for patch, replacement in self.checks.replacements().items():  # A backward pass may check too.
                patches.enter_context(patched(patch, replacement))
            tensors = [leaf for leaf in self.argument_leaves if isinstance(leaf, Tensor)]
            for index, real in enumerate(tensors):
                if id(real) not in self.arguments:
                    sizes = self.symbolic.shape_and_strides(index, real) if self.symbolic else None
                    added = self.inputs.add(real, sizes)
                    self.arguments[id(real)] = adjust(added) if adjust else added
            leaves = [
                self.arguments[id(leaf)].stand_in if isinstance(leaf, Tensor) else leaf
                for leaf in self.argument_leaves
            ]
            self._stand_in_arguments = tree_unflatten(leaves, self.argument_tree)
            with watching(self._fn, originals, self._stand_in_arguments, names) as self.watch:
                yield

    def call(
        self,
        replacements: Replacements,
        *,
        fusion: TorchFunctionMode | None = None,
        observer: Observer | None = None,
        log: CallLog | None = None,
    ) -> Any:
        """Calls the function on the stand-ins, and returns its result.

        Args:
            replacements: The patches to apply beside those that every trace needs.
        """

        def call_module(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                with self.scopes.inside(module):
                    return original(module, *args, **kwargs)

            return observer.observe_module(module, run) if observer else run()

        patches = {Patch.MODULE_CALL: call_module, **for_every_trace(self.facts), **replacements}
        args, kwargs = self._stand_in_arguments
        if log is not None:
            log.note("start", [input.stand_in for input in self.arguments.values()])
        with contextlib.ExitStack() as layers:
            layers.enter_context(self.scopes.rooted_at(self._fn))
            for patch, replacement in patches.items():
                layers.enter_context(patched(patch, replacement))
            layers.enter_context(self.below_autograd(observer))
            if fusion is not None:
                layers.enter_context(fusion)
            layers.enter_context(AboveAutograd(self.inputs, self.facts, self.checks, self.as_on_gpu))
            if log is not None:
                layers.enter_context(log)
            layers.enter_context(self.scopes.checkpoint_contexts)
            try:
                with self.watch.running():
                    result = self._fn(*args, **kwargs)
            except Exception:  # The text that stands for a formatted tensor may be the cause.
                self.facts.raise_if_tensor_was_formatted()
                raise
        self.facts.raise_if_tensor_was_formatted()
        if log is not None:
            log.note("return", tree_leaves(result))
        return result

    def closed_over_names(self) -> tuple[str, ...]:
        """Says where the function found each tensor that it closes over. No two of the names are equal."""
        counts: Counter[str] = Counter()
        names = []
        for input in self.inputs.closed_over.values():
            name = self.watch.name_of(input.real)
            counts[name] += 1
            names.append(f"{name} #{counts[name]}")
        return tuple(names)

    def below_autograd(self, observer: OpObserver | None = None) -> BelowAutograd:
        """Returns the mode that a backward pass must run in."""
        return BelowAutograd(self.inputs, self.facts, self.constants, self.checks, observer)

    def close(self) -> None:
        """Makes it an error to use any stand-in that the function has kept."""
        self.inputs.stand_ins.retire()
