"""Defines `SplitTensor`, the class of the DTensors that funcpar hands out, and how autograd treats it.

It is a subclass, so that a user's own DTensors keep their behaviour. It has no `__torch_function__`, which
would slow down every read of a shape. Instead it overrides the methods that never reach the dispatcher.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of, new_dtensor, read_local_through
from funcpar._torch.dtensor_subclass import dispatch_to
from funcpar._torch.dynamo import keep_out_of_graphs, never_compiled
from funcpar.core.layout import Layout, replicated
from funcpar.core.nested import map_tensors
from funcpar.errors import ArgumentTypeError
from funcpar.runtime.donation import was_donated
from funcpar.runtime.dtensors import read_layout
from funcpar.runtime.split import dispatch, pickling
from funcpar.runtime.split.arrays import read_only
from funcpar.runtime.split.calls import SplitCall
from funcpar.runtime.split.data_sources import note_data_source
from funcpar.runtime.split.info import (
    DTensorInfo,
    UnsupportedDTensorError,
    info_of,
    make_info,
    replicated_info,
)
from funcpar.runtime.split.mirrors import MIRROR, Mirror, mirror_of, rebind, refreshed_local
from funcpar.runtime.split.put_off import complete_gradient
from funcpar.runtime.split.resharder import Resharder, whole_value
from funcpar.runtime.split.strides import dense_strides, unshared


def _refuse_address(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentTypeError(
        "This needs a tensor's memory at one address, but each rank holds only a piece of it. Pass "
        "funcpar.gather of the tensor."
    )


class SplitTensor(DTensor):
    """A DTensor on which every op gives what it gives on the whole value. It is never partial."""

    __slots__ = ("_made_by",)  # a slot spares each result of a call the making of a `__dict__`
    _made_by: tuple[int, int]
    """The number of the call that returned this tensor, and its position among that call's results."""

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = SplitCall(op, args, kwargs or {}, wrap)
        try:
            if torch.is_grad_enabled() and op is not torch.ops.aten.detach.default:
                for operand in call.operands():
                    if operand.requires_grad:
                        _keep_layout_of_gradient(operand)
            return dispatch.run(call)
        except UnsupportedDTensorError:
            base_args, base_kwargs = map_tensors(_as_base_class, (call.args, call.kwargs))
            return op(*base_args, **base_kwargs)

    def _whole_for_reading(self, action: str) -> Tensor:
        """Gathers the value. It keeps `requires_grad`, so that PyTorch prints or refuses it as usual."""
        whole = whole_value(self, action).detach()
        return whole.requires_grad_(self.requires_grad and not whole.is_inference())

    # `torch.tensor([x, y])` calls these five with `__torch_dispatch__` switched off.
    def __float__(self) -> float:
        return float(whole_value(self, "float"))

    def __int__(self) -> int:
        return int(whole_value(self, "int"))

    def __index__(self) -> int:
        if self.numel() != 1:  # PyTorch and NumPy try this on any tensor, so it must not communicate
            return super().__index__()
        return whole_value(self, "int").__index__()

    def __bool__(self) -> bool:
        return bool(whole_value(self, "bool"))

    def __complex__(self) -> complex:
        return complex(whole_value(self, "complex"))

    def tolist(self) -> Any:
        return self._whole_for_reading("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._whole_for_reading("numpy").numpy(force=force)
        return read_only(array) if info_of(self).is_split or mirror_of(self) else array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 and not self.is_meta else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """Shows a replicated tensor's value. One rank may print alone, so a split one shows its piece."""
        if info_of(self).is_split or was_donated(self):
            return super().__repr__()
        return repr(self._whole_for_reading("print"))

    @property
    def data(self) -> Tensor:
        return subclass.tensor_data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """Gives a value of the same shape this tensor's layout, which plans and optimizers rely on."""
        if not isinstance(value, Tensor):
            raise ArgumentTypeError(f"A tensor's data must be a tensor, but it is a {type(value).__name__}.")
        info, value = info_of(self), value.detach()
        is_cut = info.is_split and value.shape == self.shape and not isinstance(value, DTensor)
        note_data_source(self, value if is_cut else None)
        if value.shape == self.shape:
            value = laid_out(value, info.piece.layout, info.mesh)
        elif not isinstance(value, SplitTensor):
            value = laid_out(value, replicated(value.ndim), info.mesh)
        rebind(self, value)

    @property
    def grad(self) -> Tensor | None:
        complete_gradient(self)
        return subclass.tensor_grad.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        complete_gradient(self)
        subclass.tensor_grad.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        return _ChangeLayout.apply(self, None)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            _keep_layout_of_gradient(self)
        return super().to_local(grad_placements=grad_placements)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        """Uses funcpar's reshards if a layout has exactly these placements, and DTensor's own otherwise."""
        info = info_of(self)
        if placements is not None and device_mesh in (None, info.mesh) and not any(options.values()):
            shape = info.piece.whole
            layout = read_layout(shape, tuple(placements), info.piece.grid)
            if layout is not None:
                target = make_info(shape, dense_strides(shape), info.dtype, layout, info.mesh)
                if target.spec.placements == tuple(placements):
                    return _ChangeLayout.apply(self, target)
        Resharder("redistribute", [self]).agree(info)
        return super().redistribute(device_mesh, placements, **options)

    def storage(self) -> Any:
        """Raises for safetensors, and so for `save_pretrained`. PyTorch itself uses `untyped_storage`."""
        raise ArgumentTypeError(
            "A DTensor has no one storage to read or to write to a file. Use funcpar.save, or funcpar.gather "
            "it on every rank first, as in save_pretrained(path, state_dict=gather(model.state_dict()))."
        )

    # These read memory without the dispatcher.
    apply_ = map_ = map2_ = __dlpack__ = _refuse_address

    def data_ptr(self) -> int:
        """Returns the address of this rank's piece, by which libraries find tied weights. DTensor gives 0."""
        piece = local_of(self)
        return piece.data_ptr() or id(piece.untyped_storage())  # an empty piece has no address

    def share_memory_(self) -> "SplitTensor":
        local_of(self).share_memory_()
        return self

    def is_shared(self) -> bool:
        return local_of(self).is_shared()

    def __copy__(self) -> Tensor:
        return self._finish_copy(self.detach(), dict(vars(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):  # a parameter's copy has neither its gradient nor its attributes
            return nn.Parameter(wrap(local_of(self).detach().clone(), info_of(self)), self.requires_grad)
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which raises PyTorch's usual error
        new = wrap(copy.deepcopy(local_of(self), memo), info_of(self))
        memo[id(self)] = new
        self._finish_copy(new, copy.deepcopy(self._user_attributes(), memo))
        new.grad = copy.deepcopy(self.grad, memo)
        return new

    def _user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_funcpar")}

    def _finish_copy(self, new: Tensor, attributes: dict[str, Any]) -> Tensor:
        vars(new).update(attributes)
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        info = info_of(self)
        place = pickling.describe_place(info.piece, info.strides, info.mesh)
        return pickling.rebuild_piece, (local_of(self), place, self.requires_grad, self._user_attributes())


class MirrorView(SplitTensor):
    """A view of a split tensor that had to be gathered. Reading its local tensor brings that up to date."""

    __slots__ = ()


def wrap(piece: Tensor, info: DTensorInfo, mirror: Mirror | None = None) -> Tensor:
    """Makes a split tensor of this rank's piece. `mirror` is given if the piece is a view of one."""
    if mirror is None:
        return new_dtensor(SplitTensor, piece, info.spec, requires_grad=False)
    view = new_dtensor(MirrorView, piece, info.spec, requires_grad=False)
    vars(view)[MIRROR] = mirror
    return view


def _as_base_class(x: Tensor) -> Tensor:
    """Views a split tensor as an ordinary DTensor, so that DTensor's own rules run the next op on it."""
    if not isinstance(x, SplitTensor):
        return x
    return new_dtensor(DTensor, local_of(x), info_of(x).spec, requires_grad=False)


def laid_out(x: Tensor, layout: Layout, mesh: DeviceMesh) -> Tensor:
    """Returns a plain tensor or a DTensor as a split tensor in this layout, outside autograd.

    The result shares the memory of `x` only if each rank holds just the right elements already.
    """
    if not isinstance(x, DTensor) and layout.is_replicated:
        return wrap(x.detach(), replicated_info(x, mesh))
    shape = tuple(x.shape)
    target = make_info(shape, dense_strides(shape, x.stride()), x.dtype, layout, mesh)
    if not isinstance(x, DTensor):
        return wrap(unshared(target.piece.take(x.detach()), x, target.strides), target)
    try:
        source = info_of(x)
    except UnsupportedDTensorError:
        return laid_out(x.full_tensor(), layout, mesh)
    if source.piece == target.piece:
        with_same_strides = make_info(shape, source.strides, x.dtype, layout, mesh)
        return wrap(local_of(x).detach(), with_same_strides, mirror_of(x))
    piece = Resharder("a change of layout", [x]).piece(x, target.piece)
    return wrap(unshared(piece, local_of(x), target.strides), target)


class _ChangeLayout(torch.autograd.Function):
    """Gives a tensor the layout of `target`, or makes it plain and whole if that is None."""

    @staticmethod
    def forward(x: Tensor, target: DTensorInfo | None) -> Tensor:
        if target is not None:
            return laid_out(x, target.piece.layout, target.mesh)
        return whole_value(x, "full_tensor").detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.target = inputs
        ctx.source = info_of(x) if isinstance(x, SplitTensor) else None

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return _ChangeLayout.apply(cotangent, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _ChangeLayout.apply(tangent, ctx.target)


def _keep_layout_of_gradient(x: Tensor) -> None:
    """Hooks an op's operand, so that a plain tensor's gradient is plain and a DTensor leaf's has its layout.

    The ops between a tensor and the loss may give its gradient any layout.
    """
    if not isinstance(x, DTensor):
        subclass.add_first_hook(x, _gradient_of_plain_tensor)
    elif x.is_leaf:
        hook = _gradient_of_split_tensor if isinstance(x, SplitTensor) else _gradient_of_users_dtensor
        subclass.add_first_hook(x, functools.partial(hook, info_of(x)))


# As with any gradient hook, these three return None to leave the gradient as it is.
def _gradient_of_plain_tensor(gradient: Tensor | None) -> Tensor | None:
    return _ChangeLayout.apply(gradient, None) if isinstance(gradient, SplitTensor) else None


def _gradient_of_split_tensor(leaf: DTensorInfo, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.shape != leaf.piece.whole or gradient.is_sparse:
        return None
    if isinstance(gradient, SplitTensor) and info_of(gradient).piece == leaf.piece:
        return None
    return _ChangeLayout.apply(gradient, leaf)


def _gradient_of_users_dtensor(leaf: DTensorInfo, gradient: Tensor | None) -> Tensor | None:
    if not isinstance(gradient, SplitTensor) or gradient.shape != leaf.piece.whole or gradient.is_sparse:
        return None
    local = cast(DTensor, _ChangeLayout.apply(gradient, leaf)).to_local()
    shape, strides = gradient.shape, gradient.stride()
    return DTensor.from_local(local, leaf.mesh, leaf.spec.placements, shape=shape, stride=strides)


def _refuse_as_data_of_plain_tensor(target: Tensor, value: Tensor) -> None:
    if isinstance(value, SplitTensor) and not isinstance(target, DTensor):
        raise ArgumentTypeError(
            "A DTensor cannot become the .data of a plain tensor. Write x.data.copy_(value), or "
            "x.data = funcpar.gather(value)."
        )


def _register_with_pytorch() -> None:
    for tensor_class in SplitTensor, MirrorView:
        subclass.allow_in_foreach(tensor_class)
        keep_out_of_graphs(tensor_class)  # a compiled graph would treat it as any DTensor
    read_local_through(MirrorView, refreshed_local)
    subclass.before_setting_data(_refuse_as_data_of_plain_tensor)
    dispatch_to(SplitTensor)


_register_with_pytorch()
