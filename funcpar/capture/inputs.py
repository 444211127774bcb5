"""Gives the function a stand-in for every tensor that it reads: its arguments, and those it closes over.

A closed-over tensor is swapped above autograd where it can be, so that gradients see one tensor. What
slips past, inside a `torch.func` wrapper or a backward pass, is swapped below.
"""

import contextlib
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from funcpar._torch.cuda_autocast import autocast_dtype
from funcpar._torch.interception import without_cudnn
from funcpar._torch.ops import Op, is_mutable, result_count
from funcpar._torch.tracing import (
    GET_VERSION,
    DataDependentOutputException,
    FakeTensor,
    FunctionalTensor,
    TorchDispatchMode,
    fake_mode_of,
    from_functional,
    in_transform,
    is_transformed,
    mark_as_parameter,
    really,
    to_functional,
    unobserved,
    untransformed,
    version,
)
from funcpar.capture.constants import Constants
from funcpar.capture.devices import HomeDevice
from funcpar.capture.escapes import LEFT_BEHIND, StandIns
from funcpar.capture.explain import REFUSALS
from funcpar.capture.recurrent import as_onednn_would, is_recurrent, run_recurrent
from funcpar.capture.sparse import check_sparse_use
from funcpar.capture.state import copy_marks, without_listening
from funcpar.capture.tape import Recorder, map_tensors, tensors_in
from funcpar.errors import CaptureError

aten = torch.ops.aten


class Input(NamedTuple):
    real: Tensor
    fake: Tensor
    """Its value before the function runs."""
    stand_in: Tensor
    made_by: Node | None
    """The stand-in's `grad_fn` before the function runs."""


class Inputs:
    def __init__(
        self, recorder: Recorder, place: Callable[[Tensor], torch.device], as_leaves: bool = False
    ) -> None:
        self._as_leaves = as_leaves
        self.recorder, self._place = recorder, place
        self.home = HomeDevice(place(torch.empty(0, device="meta")))
        self.constants = Constants(recorder)
        self.hidden: dict[int, Input] = {}
        self.by_stand_in: dict[int, Input] = {}
        self.stand_ins = StandIns()
        self.reads_grad_flags = False
        """Whether the trace may depend on which inputs require gradients."""
        self.differentiates = False
        """Whether the function calls autograd itself, outside `torch.func`."""
        self.touches_gradients = False
        """Whether the function reads or sets an input's `.grad`."""
        self.refusal: Exception | None = None
        """The first error that only capture raises. If the function catches it, it goes another way than it
        would with data."""
        self.enclosed = False
        """Whether the caller is inside a `torch.func` transform, whose tensors the function must not read."""
        self.as_on_gpu = False
        """Whether tensors on the CPU stand for tensors on a GPU."""
        self.uses_autocast = False
        """Whether the function runs any op inside an autocast block, for either device."""
        self.dense_copies: dict[int, Tensor] = {}
        """What `reshape` or `contiguous` copied, where other strides would have given a view."""

    def add(self, real: Tensor) -> Input:
        if real.layout != torch.strided or real.is_nested or real.is_quantized:
            raise CaptureError("Sparse, nested and quantised tensors cannot be sharded. Pass dense ones.")
        fake = self.recorder.like(real, self._place(real))
        stand_in = to_functional(fake, real.requires_grad, self._as_leaves or real.is_leaf)
        copy_marks(real, stand_in)
        if isinstance(real, nn.Parameter):
            mark_as_parameter(stand_in)
        self.stand_ins.add([stand_in])
        added = Input(real, fake, stand_in, stand_in.grad_fn)
        self.by_stand_in[id(added.stand_in)] = added
        return added

    def note_refusal(self, error: Exception) -> None:
        self.refusal = self.refusal or error

    def refuse_printing(self) -> NoReturn:
        error = CaptureError(
            "The function prints or formats a tensor, which has no values during capture. Return or store "
            "it, and print it outside."
        )
        self.note_refusal(error)
        raise error

    def raise_if_caught(self) -> None:
        """Call it once the function has returned."""
        if self.refusal:
            raise self.refusal

    def changes(self) -> int:
        """How often the function has changed its inputs in place so far."""
        with unobserved():
            return sum(version(x.stand_in) for x in self.by_stand_in.values())

    def with_new_flags(self) -> list[Input]:
        """Those on which the function has changed `requires_grad`."""
        leaves = (x for x in self.by_stand_in.values() if x.real.is_leaf and x.stand_in.is_leaf)
        return [x for x in leaves if x.stand_in.requires_grad != x.real.requires_grad]

    def differentiable(self) -> list[Input]:
        """Those whose gradients a backward pass around the call may need."""
        changed = {id(x): x for x in self.with_new_flags()}
        unchanged = [x for x in self.by_stand_in.values() if id(x) not in changed and x.real.requires_grad]
        if self.differentiates:  # it has set the flags for gradients of its own
            return unchanged
        return unchanged + [x for x in changed.values() if x.stand_in.requires_grad]

    def is_traced(self, x: Tensor) -> bool:
        x = untransformed(x)
        return isinstance(x, FunctionalTensor) or (isinstance(x, FakeTensor) and x.fake_mode is self.recorder)

    def original(self, x: Tensor) -> Tensor | None:
        """The closed-over tensor or the argument's stand-in that `x` is. None if the function computed it."""
        if not self.is_traced(x):
            return x
        if (found := self.by_stand_in.get(id(untransformed(x)))) is None:
            return None
        return found.real if self.hidden.get(id(found.real)) is found else found.stand_in

    def number_in(self, x: Tensor) -> Any:
        """`x.item()` of a GPU's tensor that depends on no input, or else None. On the CPU, a fake literal
        knows its own value."""
        with unobserved():
            value = self.constants.value(from_functional(x)) if x.is_cuda else None
        with really():
            return None if value is None else value.item()

    def lift(self, x: Tensor) -> Tensor:
        if isinstance(x, FunctionalTensor) and fake_mode_of(x) is not self.recorder:
            raise CaptureError(LEFT_BEHIND)
        if self.is_traced(x):
            return x
        if is_transformed(x):
            if self.enclosed:
                raise CaptureError(
                    "The function closes over a tensor that a torch.func transform is tracking. Pass that "
                    "tensor to the sharded function as an argument."
                )
            return x
        if id(x) not in self.hidden:
            with unobserved():
                self.hidden[id(x)] = self.add(x)
        return self.hidden[id(x)].stand_in


_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_READS_DATA = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
# These would pick an op of cuDNN's, which has no rule. Its batch norm also updates the running statistics
# without saying so in its schema. On a CPU, oneDNN's LSTM has no rule either.
_AVOIDS_CUDNN = {F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm}
_AVOIDS_CUDNN |= {F.grid_sample, torch.grid_sampler}
_AVOIDS_CUDNN |= {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_ASKS_FOR_CUDNN = ("aten::_use_cudnn_", "aten::_use_miopen_")
"""The ops with which `ctc_loss` asks whether a vendor's kernel serves. They cannot run without data."""
_DIFFERENTIATES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_TOUCHES_GRAD = {Tensor.grad.__get__, Tensor.grad.__set__}  # type: ignore[union-attr]
_TOUCHES_FLAG = {Tensor.requires_grad.__get__, Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined]


class LiftAbove(TorchFunctionMode):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if isinstance(func, _BUILT_IN):
                return without_listening(self._call, func, args, kwargs)
            return self._call(func, args, kwargs)
        except REFUSALS as error:
            self._inputs.note_refusal(error)
            raise

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = self._inputs
        lifted, kwargs = map_tensors(inputs.lift, (args, kwargs or {}))
        first = inputs.by_stand_in.get(id(lifted[0])) if lifted else None
        if func in _READS_DATA:
            raise CaptureError(
                f"`{func.__name__}` reads a tensor's memory, which does not exist during capture. Use torch "
                "operations, or do this outside the sharded function."
            )
        if func in (Tensor.__repr__, Tensor.__format__):
            inputs.refuse_printing()
        if func is Tensor.tolist:
            raise DataDependentOutputException(aten._local_scalar_dense.default)
        if func == _SET_DATA:
            raise CaptureError("Assigning to `.data` cannot be captured. Write `x.copy_(new)` under no_grad.")
        if func in _TOUCHES_GRAD and first:
            inputs.touches_gradients = True
            if first.real.is_leaf and first.real.grad is not None:
                raise CaptureError(
                    "An input's `.grad` is not captured with it. Pass the gradient as an argument, or call "
                    "zero_grad() outside."
                )
        if func == GET_VERSION and first:
            raise CaptureError(
                "The function reads an input's `_version`, which changes between calls. Compute what it "
                "caches in every call, or outside."
            )
        if not in_transform() and (func in _DIFFERENTIATES or (func in _TOUCHES_FLAG and first)):
            inputs.reads_grad_flags = True
            inputs.differentiates |= func in _DIFFERENTIATES
        under_autocast = autocast_dtype() is not None
        inputs.uses_autocast |= under_autocast
        lifted, kwargs = inputs.home.together(func, lifted, kwargs)
        if is_recurrent(func, lifted) and (lifted[0].is_cuda or (inputs.as_on_gpu and under_autocast)):
            return run_recurrent(func, lifted, kwargs)
        if func is torch.lstm:
            lifted = as_onednn_would(lifted)
        with without_cudnn() if func in _AVOIDS_CUDNN else contextlib.nullcontext():
            result = func(*lifted, **kwargs)
        # `self.count += 1` stores what comes back, which must not be the stand-in.
        return args[0] if first and result is lifted[0] else result


class LiftBelow(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return without_listening(self._run, op, args, kwargs)
        except REFUSALS as error:  # a backward pass has no `LiftAbove`
            self._inputs.note_refusal(error)
            raise

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, Op):
            raise CaptureError(
                f"The higher-order op {op.name()} cannot be sharded. Write it with plain tensor operations, "
                "such as torch.where for a condition."
            )
        if op.name().startswith(_ASKS_FOR_CUDNN):
            return False
        if op is aten.lift_fresh.default:  # a literal, such as `torch.tensor([1, 2])`
            return op(self._inputs.home.literal(args[0]))
        args, kwargs = map_tensors(self._inputs.lift, (args, kwargs or {}))
        kwargs = self._inputs.home.options(args, kwargs)
        check_sparse_use(op, args, kwargs)
        if op is aten._local_scalar_dense.default and (number := self._inputs.number_in(args[0])) is not None:
            return number
        if is_mutable(op) and op.namespace != "aten":
            raise CaptureError(
                f"The custom op {op} changes its arguments. Give it a form that returns new tensors."
            )
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise CaptureError(
                "A random op under shard takes its key from the default generator. Leave out generator=, and "
                "call torch.manual_seed before the step."
            )
        if op.namespace == "aten" and result_count(op) == 0 and not is_mutable(op) and tensors_in(args):
            args, kwargs = map_tensors(from_functional, (args, kwargs))
            self._inputs.recorder.append(op, args, kwargs, None)
            return None
        if op is aten.native_batch_norm.default and args[3] is not None and args[5]:
            op = aten._native_batch_norm_legit.default  # the same op, with a schema that admits the update
        result, copies = op(*args, **kwargs), self._inputs.dense_copies
        densified = op is aten.clone.default and kwargs.get("memory_format") is not None
        if densified or (op is aten._unsafe_view.default and id(args[0]) in copies):
            copies[id(result)] = result
        self._inputs.stand_ins.add(tensors_in(result))
        return result
