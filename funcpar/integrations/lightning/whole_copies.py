"""Lets code that differs between the ranks read split parameters.

An op on a split tensor takes any plain operand to be the same on all ranks, which a rank's own batch is not.
So a step's code gets whole, plain copies, whose gradients are averaged as under DDP.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils.checkpoint import checkpoint

from funcpar._torch.autograd import is_in_custom_forward
from funcpar._torch.dynamo import never_compiled
from funcpar._torch.tracing import version
from funcpar.api.values import gather
from funcpar.checkpoint.pieces import tie_key
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.errors import ArgumentError
from funcpar.integrations.lightning.replicas import mean_over_ranks
from funcpar.runtime.parameters.state_dicts import laid_out_like
from funcpar.runtime.split.tensor import SplitTensor
from funcpar.runtime.world import world_agreement

T = TypeVar("T")

_ATTRIBUTES_WITH_VALUES = [Tensor.T, Tensor.mT, Tensor.H, Tensor.mH, Tensor.real, Tensor.imag]
_METHODS_WITHOUT_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "data_ptr", "untyped_storage"),
    *("detach", "register_hook", "register_post_accumulate_grad_hook"),
}
_WRITING_OPERATORS = {
    "__set__",
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
}
_CHECKPOINT_CODE = inspect.unwrap(checkpoint).__code__


class _Copy(NamedTuple):
    whole: Tensor
    name: str
    version: int
    """Its version when it was gathered."""


class WholeCopies(TorchFunctionMode):
    """Within it, each op that reads a split tensor gets a whole copy. Writes go to the tensor itself."""

    def __init__(self, module: LightningModule, reduce_dtype: torch.dtype | None) -> None:
        super().__init__()
        self._module = module
        self._reduce_dtype = reduce_dtype
        self._copies: dict[Hashable, _Copy] = {}
        self._edits_seen = world_agreement().edits.report()
        self._is_on = False
        self.used_whole: set[int] = set()
        """The `id`s of the parameters that have entered autograd's graph while they were not split."""

    def run(self, step: Callable[[], T]) -> T:
        """Returns `step()`, which runs in this mode."""
        self._is_on = True
        try:
            with self:
                result = step()
        finally:
            self._is_on = False
        self._check_unchanged()
        return result

    def outside(self, action: Callable[[], T]) -> T:
        """Returns `action()`, which sees the split tensors as they are."""
        if not self._is_on:
            return action()
        # A mode is off while it handles a call, so this makes the action such a call.
        return handle_torch_function(self.outside, (), action)

    def gather_all(self) -> None:
        """Gathers every split parameter ahead of need, unless that is done and none has changed since.
        Steps may then differ between the ranks in any way, even in their number."""
        edits = world_agreement().edits.report()
        if edits != self._edits_seen:
            self.drop()
            self._edits_seen = edits
        with torch.no_grad():
            for name, parameter in self._module.named_parameters():
                if isinstance(parameter, SplitTensor):
                    self._copy_of(parameter, name)

    def drop(self) -> None:
        """Frees the copies. Later ops get new ones."""
        self._check_unchanged()
        self._copies.clear()

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == self.outside:
            self._is_on = False
            try:
                return args[0]()
            finally:
                self._is_on = True
        operands = tensors_in((args, tuple(kwargs.values())))
        concerns_parameters = any(isinstance(x, SplitTensor | nn.Parameter) for x in operands)
        # The step may also call funcpar itself, such as `gather`, whose code must see the split tensors.
        if not concerns_parameters or _reads_no_values(func) or world_agreement().is_in_call:
            return func(*args, **kwargs)
        written = _written_by(func, args, kwargs)
        if any(isinstance(x, SplitTensor) for x in written):
            self.drop()
            return func(*args, **kwargs)
        if written and len(operands) == 1:  # such as `weight.requires_grad = False`
            return func(*args, **kwargs)
        return func(*map_tensors(self.as_whole, args), **map_tensors(self.as_whole, kwargs))

    def as_whole(self, x: Tensor) -> Tensor:
        """Returns the copy of a split tensor, and any other tensor itself."""
        is_trained = x.requires_grad and self._is_training
        if not isinstance(x, SplitTensor):
            if (
                is_trained
                and isinstance(x, nn.Parameter)
                and (torch.is_grad_enabled() or is_in_custom_forward())
            ):
                self.used_whole.add(id(x))
            return x
        if is_trained and (construct := _enclosing_construct()):
            raise ArgumentError(
                f"The step uses the split parameter '{self._name_of(x)}' within {construct}, where its "
                "gradient would be wrong. Move that code into the forward of the module that the step calls."
            )
        return self._copy_of(x)

    @property
    def _is_training(self) -> bool:
        return self._module.trainer.training

    def _copy_of(self, x: Tensor, name: str | None = None) -> Tensor:
        # `x.data` and `x.detach()` share the copy of `x`, unless that needs a gradient.
        needs_gradient = x.requires_grad and torch.is_grad_enabled() and self._is_training
        key = tie_key(x), needs_gradient
        if key not in self._copies:
            name = name or self._name_of(x)
            with torch.inference_mode(False):  # or the copy would have no version
                whole = _Gather.apply(x if needs_gradient else x.detach(), name, self._reduce_dtype)
            self._copies[key] = _Copy(whole, name, version(whole))
        return self._copies[key].whole

    def _name_of(self, x: Tensor) -> str:
        names = (
            name for name, parameter in self._module.named_parameters() if tie_key(parameter) == tie_key(x)
        )
        return next(names, f"a tensor of shape {list(x.shape)}")

    def _check_unchanged(self) -> None:
        for copy in self._copies.values():
            if version(copy.whole) != copy.version:
                self._copies.clear()
                raise ArgumentError(
                    f"The step writes to a view of the split parameter '{copy.name}', which only changes a "
                    "copy. Write to the parameter itself, as in `weight[0] = 0`, or do it in a hook."
                )


class _Gather(torch.autograd.Function):
    """Gives each rank the whole of a split tensor, and gives that tensor the mean of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, reduce_dtype: torch.dtype | None) -> Tensor:
        ctx.like, ctx.name, ctx.reduce_dtype = x.detach(), name, reduce_dtype
        world_agreement().pool(f"using '{name}' outside a call of its module")
        return gather(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        world_agreement().pool(f"taking the gradient of '{ctx.name}'")
        mean = mean_over_ranks(gradient.detach().contiguous(), ctx.reduce_dtype)
        return laid_out_like(mean, ctx.like), None, None


def _reads_no_values(func: Any) -> bool:
    """Whether a torch function only describes a tensor, or gives an alias such as `.data`."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func.__self__ not in _ATTRIBUTES_WITH_VALUES
    return name in _METHODS_WITHOUT_VALUES


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    first = args[:1] or tuple(kwargs.values())[:1]  # `nn.init` passes its tensor by keyword
    return tensors_in((first if is_in_place else (), kwargs.get("out")))


def _enclosing_construct() -> str | None:
    """Names what is running, if it may read a parameter again in backward, where no copy takes its place."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not WholeCopies.run.__code__:
        if frame.f_code is _CHECKPOINT_CODE:
            return "torch.utils.checkpoint"
        frame = frame.f_back
    return "an autograd.Function" if is_in_custom_forward() else None
