"""`Arguments`: what the caller passes in one call, flattened, with a name and a spec for each tensor."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from funcpar.api.fast_trees import flatten
from funcpar.api.spec_trees import spread
from funcpar.capture import Backward
from funcpar.capture.names import named_leaves, subscript
from funcpar.capture.state import is_object
from funcpar.core.spec import P
from funcpar.errors import ArgumentError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def positional_names(fn: Callable[..., Any]) -> list[str]:
    """The names of a function's or a module's positional parameters. A builtin may have none to give."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
        return [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    return []


class Arguments:
    """The arguments of one call. Only flattening is done for every call, and the rest when it is needed.

    Args:
        parameter_names: The names of the function's positional parameters.
        backward: When the call is to be captured with a backward pass.
        under_transform: Whether the caller is inside a `torch.func` transform.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parameter_names: Sequence[str] = (),
        backward: Backward = Backward.UNLESS_INSIDE,
        under_transform: bool = False,
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self._parameter_names = parameter_names
        self.backward = backward
        self.under_transform = under_transform
        self.leaves: list[Any] = []
        self.structure: list[Any] = []
        """Stands for the containers around the leaves. It is quicker to make and to compare than `tree`."""
        flatten((args, kwargs), self.leaves, self.structure)
        self.tensors = _tensors_among(self.leaves)

    @cached_property
    def objects(self) -> list[Any]:
        """The leaves that are neither tensors nor constants, such as a module or a config."""
        if len(self.leaves) == len(self.tensors):
            return []
        return list(filter(is_object, self.leaves))

    @cached_property
    def tree(self) -> TreeSpec:
        """The structure of `(args, kwargs)`."""
        return tree_flatten((self.args, self.kwargs))[1]

    @cached_property
    def by_name(self) -> dict[str, Any]:
        """Each whole argument by its name, the positional ones first."""
        named = dict(zip(self._position_names, self.args))
        for name, argument in self.kwargs.items():
            # A keyword for `**kwargs` may repeat the name of a parameter that is only positional.
            named[f"kwargs{subscript(name)}" if name in named else name] = argument
        return named

    @cached_property
    def leaf_names(self) -> list[str]:
        return [name for root, tree in self.by_name.items() for name, _ in named_leaves(tree, root)]

    @cached_property
    def tensor_names(self) -> list[str]:
        return [name for name, leaf in zip(self.leaf_names, self.leaves) if isinstance(leaf, Tensor)]

    @cached_property
    def _position_names(self) -> list[str]:
        """The name of each position that `in_specs` or `donate_argnums` may refer to. A positional parameter
        keeps its position when it is passed by keyword."""
        unnamed = range(len(self._parameter_names), len(self.args))
        return [*self._parameter_names, *(f"args[{position}]" for position in unnamed)]

    def with_tensors(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` with these tensors in place of their own."""
        replacements = iter(tensors)
        leaves = [next(replacements) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.tree)

    def specs(self, in_specs: Any) -> list[P | None]:
        """The spec of each tensor, from `shard`'s `in_specs` or a function that makes those for a call."""
        if callable(in_specs):
            in_specs = in_specs(self)
        if in_specs is None or isinstance(in_specs, P):
            in_specs = [in_specs] * len(self.args)
        if not len(self.args) <= len(in_specs) <= len(self._position_names):
            raise ArgumentError(
                f"in_specs has {len(in_specs)} entries, which does not match the {len(self.args)} positional "
                "arguments. Give one entry for each; None leaves an argument to the planner."
            )
        specs_by_name = dict(zip(self._position_names, in_specs))
        leaf_specs: list[P | None] = []
        for name, argument in self.by_name.items():
            leaf_specs += spread(specs_by_name.get(name), argument, name, "in_specs")
        return [spec for spec, leaf in zip(leaf_specs, self.leaves, strict=True) if isinstance(leaf, Tensor)]

    def donated(self, donate_argnums: Sequence[int]) -> list[bool]:
        """For each tensor, whether it belongs to one of the arguments at these positions."""
        names = self._position_names
        if any(position >= len(names) for position in donate_argnums):
            raise ArgumentError(
                f"donate_argnums names argument {max(donate_argnums)}, but the function has {len(names)} "
                "positional arguments, counted from 0."
            )
        donated_names = {names[position] for position in donate_argnums}
        flags = []
        for name, argument in self.by_name.items():
            flags += [name in donated_names for leaf in tree_leaves(argument) if isinstance(leaf, Tensor)]
        return flags

    def describe(self) -> list[str]:
        """A phrase for each leaf, to tell the user how two ranks' calls differ."""
        return [_described(name, leaf) for name, leaf in zip(self.leaf_names, self.leaves)]


def _tensors_among(leaves: list[Any]) -> list[Tensor]:
    """The leaves that are tensors. Each type is tested once, since there may be thousands of leaves."""
    types = set(map(type, leaves))
    tensor_types = {each for each in types if issubclass(each, Tensor)}
    if tensor_types == types:
        return leaves
    return [leaf for leaf in leaves if type(leaf) in tensor_types]


def _described(name: str, leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{name} of shape {list(leaf.shape)} and {leaf.dtype}"
    if isinstance(leaf, int | float | str):
        return f"{name} = {leaf}"
    return f"{name} = {type(leaf).__name__}"
