"""The type of the DTensors that funcpar hands out.

It is a subclass, so that a user's own DTensors keep their behaviour. It has no `__torch_function__`, which
would slow down every read of a shape, so it overrides the methods that never reach the dispatcher.
"""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of, new_dtensor, stored_local
from funcpar._torch.dtensor_subclass import dispatch_to
from funcpar._torch.dynamo import keep_out_of_graphs, never_compiled
from funcpar._torch.memory import share_memory
from funcpar.core.layout import Layout, conform, replicated
from funcpar.errors import ArgumentTypeError
from funcpar.runtime.donation import was_donated
from funcpar.runtime.dtensors import read_layout
from funcpar.runtime.split import pickling
from funcpar.runtime.split.arrays import read_only
from funcpar.runtime.split.forms import (
    Form,
    Mover,
    UnreadableError,
    dense_strides,
    form_of,
    make_form,
    own_copy,
    whole_form,
    whole_value,
)
from funcpar.runtime.split.mirrors import MIRROR, Mirror, mirror_of, refreshed_local


def _refuse_address(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentTypeError(
        "This needs a tensor's memory at one address, but each rank holds only a piece of it. Pass "
        "funcpar.gather of the tensor."
    )


class SplitTensor(DTensor):
    """A DTensor on which every op gives what it gives on the whole value. None is ever partial."""

    __slots__ = ("_made_by",)
    _made_by: tuple[int, int]
    """The number of the call that returned it, and its position there. A slot spares making a `__dict__`."""

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch.run(op, args, kwargs or {})

    def _read(self, how: str) -> Tensor:
        whole = whole_value(self, how).detach()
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
        return self._read("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read("numpy").numpy(force=force)
        return read_only(array) if form_of(self).is_split or mirror_of(self) else array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 and not self.is_meta else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        """One rank may print alone, so a split tensor shows its piece, and says so."""
        if form_of(self).is_split or was_donated(self):
            return super().__repr__()
        return repr(self._read("print"))

    @property
    def data(self) -> Tensor:
        return subclass.tensor_data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """A value of the same shape takes this tensor's layout, which plans and optimizers rely on."""
        if not isinstance(value, Tensor):
            raise ArgumentTypeError(f"A tensor's data must be a tensor, but it is a {type(value).__name__}.")
        form, value = form_of(self), value.detach()
        if value.shape == self.shape:
            value = laid_out(value, form.piece.layout, form.mesh)
        elif not isinstance(value, SplitTensor):
            value = laid_out(value, replicated(value.ndim), form.mesh)
        become(self, value)

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        return in_form(self, None)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            _gradients.keep_form(self)
        return super().to_local(grad_placements=grad_placements)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        form, layout = form_of(self), None
        if placements is not None and device_mesh in (None, form.mesh) and not any(options.values()):
            layout = read_layout(form.piece.whole, tuple(placements), form.piece.grid)
        if layout is not None:
            target = make_form(
                form.piece.whole, dense_strides(form.piece.whole), form.dtype, layout, form.mesh
            )
            if target.spec.placements == tuple(placements or ()):
                return in_form(self, target)  # type: ignore[return-value]
        Mover("redistribute", [self]).agree(form)
        return super().redistribute(device_mesh, placements, **options)

    def storage(self) -> Any:
        """safetensors asks for this, and so `save_pretrained` does. PyTorch itself uses `untyped_storage`."""
        raise ArgumentTypeError(
            "A DTensor has no one storage to read or to write to a file. Use funcpar.save, or funcpar.gather "
            "it on every rank first, as in save_pretrained(path, state_dict=gather(model.state_dict()))."
        )

    # These read memory without the dispatcher.
    apply_ = map_ = map2_ = __dlpack__ = _refuse_address

    def data_ptr(self) -> int:
        """This rank's piece's, which tells ties as the whole's would. DTensor's own is always 0."""
        piece = local_of(self)
        return piece.data_ptr() or id(piece.untyped_storage())  # an empty piece has no address

    def share_memory_(self) -> "SplitTensor":
        local_of(self).share_memory_()
        return self

    def is_shared(self) -> bool:
        return local_of(self).is_shared()

    def __copy__(self) -> Tensor:
        return self._with_attributes(self.detach(), dict(vars(self)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):  # a parameter's copy has neither its gradient nor its attributes
            return nn.Parameter(wrap(local_of(self).detach().clone(), form_of(self)), self.requires_grad)
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # PyTorch's own refusal
        memo[id(self)] = new = wrap(copy.deepcopy(local_of(self), memo), form_of(self))
        self._with_attributes(new, copy.deepcopy(self._attributes(), memo))
        new.grad = copy.deepcopy(self.grad, memo)
        return new

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_funcpar")}

    def _with_attributes(self, new: Tensor, attributes: dict[str, Any]) -> Tensor:
        vars(new).update(attributes)
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        form = form_of(self)
        axes = dict(zip(pickling.axis_names(form.mesh), form.piece.grid))
        place = pickling.describe(form.piece, form.strides, axes, form.mesh.device_type)
        return pickling.rebuild_piece, (local_of(self), place, self.requires_grad, self._attributes())


class MirrorView(SplitTensor):
    """A view of a split tensor that had to be gathered. Whoever reads its data finds it up to date."""

    __slots__ = ()
    _local_tensor = property(refreshed_local, stored_local.__set__)  # type: ignore[assignment]


def wrap(piece: Tensor, form: Form, mirror: Mirror | None = None) -> Tensor:
    if mirror is None:
        return new_dtensor(SplitTensor, piece, form.spec, requires_grad=False)
    view = new_dtensor(MirrorView, piece, form.spec, requires_grad=False)
    vars(view)[MIRROR] = mirror
    return view


def become(x: Tensor, value: Tensor) -> None:
    """Makes `x` show the memory of `value`, in its form. Autograd does not see the change."""
    subclass.replace_contents(x, value)
    x.__class__ = type(value)
    vars(x).pop(MIRROR, None)
    if mirror := mirror_of(value):
        vars(x)[MIRROR] = mirror


def laid_out(x: Tensor, layout: Layout, mesh: DeviceMesh) -> Tensor:
    """A plain tensor or a DTensor in this layout. It shares the memory of `x` only if no data has to move."""
    shape = tuple(x.shape)
    if not isinstance(x, DTensor) and layout.is_replicated:
        return wrap(x.detach(), whole_form(x, mesh))
    form = make_form(shape, dense_strides(shape, x.stride()), x.dtype, layout, mesh)
    if isinstance(x, DTensor):
        try:
            held = form_of(x)
        except UnreadableError:
            return laid_out(x.full_tensor(), layout, mesh)
        if held.piece == form.piece:
            same = make_form(shape, held.strides, x.dtype, layout, mesh)
            return wrap(local_of(x).detach(), same, mirror_of(x))
    piece = Mover("a change of layout", [x]).piece(x if isinstance(x, DTensor) else x.detach(), form.piece)
    is_view = share_memory(piece, local_of(x) if isinstance(x, DTensor) else x)
    return wrap(own_copy(piece, form.strides) if is_view else conform(piece, form.strides), form)


def in_form(x: Tensor, form: Form | None) -> Tensor:
    """`x` in the layout of `form`, or plain and whole if that is None. It is differentiable."""
    return _InForm.apply(x, form)


class _InForm(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, form: Form | None) -> Tensor:
        if form is not None:
            return laid_out(x, form.piece.layout, form.mesh)
        return whole_value(x, "full_tensor").detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.target = inputs
        ctx.source = form_of(x) if isinstance(x, SplitTensor) else None

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return in_form(cotangent, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return in_form(tangent, ctx.target)


def _refuse_as_data(target: Tensor, value: Tensor) -> None:
    if isinstance(value, SplitTensor) and not isinstance(target, DTensor):
        raise ArgumentTypeError(
            "A DTensor cannot become the .data of a plain tensor. Write x.data.copy_(value), or "
            "x.data = funcpar.gather(value)."
        )


for _kind in SplitTensor, MirrorView:
    subclass.allow_in_foreach(_kind)
    keep_out_of_graphs(_kind)  # a compiled graph would treat it as any DTensor
subclass.before_setting_data(_refuse_as_data)
dispatch_to(SplitTensor)

# These build on the type above.
from funcpar.runtime.split import dispatch as _dispatch  # noqa: E402
from funcpar.runtime.split import gradients as _gradients  # noqa: E402
