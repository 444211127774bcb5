"""One call's arguments: their leaves, their names and specs, and what a cached plan must share with them."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcpar._torch.autocast_blocks import cuda_autocast_dtype
from funcpar._torch.interception import function_modes
from funcpar._torch.pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from funcpar._torch.tracing import is_transformed
from funcpar._torch.wrappers import local_of, spec_of
from funcpar.api.outline import flatten
from funcpar.api.trees import named_leaves, spread
from funcpar.capture import Backward
from funcpar.capture.state import State, is_object
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.runtime.donation import Donated
from funcpar.runtime.ranks import dtensor_type

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


_SETTINGS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch.are_deterministic_algorithms_enabled,
    torch.backends.mha.get_fastpath_enabled,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)
"""PyTorch's own settings that decide which ops a function calls."""


def positional_names(fn: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
        return [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    return []


def _modes() -> Hashable:
    cpu_autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return cpu_autocast, cuda_autocast_dtype(), function_modes(), *(read() for read in _SETTINGS)


def signature_of(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a call's checks and preparations depend on in each tensor."""
    dtensor = dtensor_type() or ()
    are_all_split = all(issubclass(kind, dtensor) for kind in set(map(type, tensors)))
    if are_all_split and Donated not in map(type, map(local_of, tensors)):
        return list(map(spec_of, tensors))  # the same as below, in loops of C
    return [
        (type(local_of(x)) is not Donated and spec_of(x))
        if issubclass(kind := type(x), dtensor)
        else kind is not Donated and (kind, x.shape, x.dtype, x.device, is_transformed(x))
        for x in tensors
    ]


class Arguments:
    state: State
    """What the call finds in the Python state that its trace read. The plan cache sets it."""
    closed_over: Sequence[Tensor]
    """The program's hidden inputs for this call, which come with `state`."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parameters: list[str],
        backward: Backward = Backward.UNLESS_INSIDE,
        enclosed: bool = False,
    ) -> None:
        """`backward` and `enclosed` are for `capture`."""
        self.args, self.kwargs, self._parameters = args, kwargs, parameters
        self.backward, self.enclosed = backward, enclosed
        self.leaves: list[Any] = []
        self._outline: list[Any] = []
        flatten((args, kwargs), self.leaves, self._outline)
        every_kind = set(map(type, self.leaves))
        kinds = {kind for kind in every_kind if issubclass(kind, Tensor)}
        self.tensors: list[Tensor] = (
            self.leaves if kinds == every_kind else [leaf for leaf in self.leaves if type(leaf) in kinds]
        )

    @cached_property
    def objects(self) -> list[Any]:
        """The leaves that are neither tensors nor constants."""
        return list(filter(is_object, self.leaves)) if len(self.leaves) > len(self.tensors) else []

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.closed_over, *self.tensors]

    @cached_property
    def tree(self) -> TreeSpec:
        return tree_flatten((self.args, self.kwargs))[1]

    def rebuilt(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` with these tensors in place of their own."""
        new = iter(tensors)
        return tree_unflatten([next(new) if isinstance(x, Tensor) else x for x in self.leaves], self.tree)

    @cached_property
    def signature(self) -> Any:
        """Equal signatures mean equal keys, trees and placements. It is quick to make and to compare."""
        leaves, tensors = self.leaves, self.tensors
        if len(set(map(id, tensors))) < len(tensors):
            first: dict[int, int] = {}
            repeats = [first.setdefault(id(x), i) for i, x in enumerate(tensors)]
        else:
            repeats = None
        static = len(leaves) > len(tensors) and [
            (i, self._static(leaf, i)) for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)
        ]
        return _modes(), self.backward, self.enclosed, repeats, static, self._outline, signature_of(tensors)

    @cached_property
    def roots(self) -> dict[str, Any]:
        """Each argument by name, the positional ones first."""
        names = self._parameters + [f"args[{i}]" for i in range(len(self._parameters), len(self.args))]
        return dict(zip(names, self.args)) | self.kwargs

    @cached_property
    def names(self) -> list[str]:
        return [name for root, tree in self.roots.items() for name, _ in named_leaves(tree, root)]

    @cached_property
    def tensor_names(self) -> list[str]:
        return [name for name, leaf in zip(self.names, self.leaves) if isinstance(leaf, Tensor)]

    @cached_property
    def key(self) -> Hashable:
        """All that capture may depend on and that is known before it, but for the tree and the devices."""
        if any(map(is_transformed, self.tensors)):
            raise ArgumentError(
                "An argument is a tensor that a torch.func transform was tracking. Return it from the "
                "transformed function, and ask for plans outside the transform."
            )
        first: dict[int, int] = {}
        leaves = tuple(
            (leaf.shape, leaf.dtype, first.setdefault(id(leaf), i))
            if isinstance(leaf, Tensor)
            else self._static(leaf, i)
            for i, leaf in enumerate(self.leaves)
        )
        return leaves, _modes(), self.backward, self.enclosed

    def _static(self, leaf: Any, at: int) -> tuple[Any, ...]:
        """1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not even equal to itself."""
        if isinstance(leaf, np.ndarray) or not (is_object(leaf) or isinstance(leaf, Hashable)):
            raise ArgumentTypeError(
                f"Argument '{self.names[at]}' is a {type(leaf).__name__}, which is neither a tensor, a "
                "pytree nor hashable. Convert it to tensors or a dict, or close over it."
            )
        if is_object(leaf):  # a guard watches what the function reads of it
            return (type(leaf),)
        return type(leaf), repr(leaf) if isinstance(leaf, float | complex | np.inexact) else leaf

    def specs(self, in_specs: Any) -> list[P | None]:
        """Each tensor's spec. A positional parameter keeps its entry when it is passed by keyword."""
        in_specs = in_specs(self) if callable(in_specs) else in_specs
        if in_specs is None or isinstance(in_specs, P):
            entries = dict.fromkeys(list(self.roots)[: len(self.args)], in_specs)
        elif len(self.args) <= len(in_specs) <= max(len(self.args), len(self._parameters)):
            entries = dict(
                zip([*list(self.roots)[: len(self.args)], *self._parameters[len(self.args) :]], in_specs)
            )
        else:
            raise ArgumentError(
                f"in_specs has {len(in_specs)} entries, which does not match the {len(self.args)} positional "
                "arguments. Give one entry for each; None leaves an argument to the planner."
            )
        specs = (
            s for root, tree in self.roots.items() for s in spread(entries.get(root), tree, root, "in_specs")
        )
        return [spec for spec, leaf in zip(specs, self.leaves, strict=True) if isinstance(leaf, Tensor)]

    def donated(self, argnums: Sequence[int]) -> list[int]:
        """The numbers of these arguments' tensors. One that is passed by keyword is donated too."""
        names = [*list(self.roots)[: len(self.args)], *self._parameters[len(self.args) :]]
        if any(number >= len(names) for number in argnums):
            raise ArgumentError(
                f"donate_argnums names argument {max(argnums)}, but the function has {len(names)} positional "
                "arguments, counted from 0."
            )
        chosen = {names[number] for number in argnums}
        owners = (
            root for root, tree in self.roots.items() for x in tree_leaves(tree) if isinstance(x, Tensor)
        )
        return [at for at, root in enumerate(owners) if root in chosen]

    def describe(self) -> list[str]:
        return [
            f"{name} of shape {list(leaf.shape)} and {leaf.dtype}"
            if isinstance(leaf, Tensor)
            else f"{name} = {leaf if isinstance(leaf, int | float | str) else type(leaf).__name__}"
            for name, leaf in zip(self.names, self.leaves)
        ]
