"""Defines the two modes through which the tracer sees a function's calls, above and below autograd.

Both swap closed-over tensors for stand-ins, and refuse what cannot be captured. A tensor is swapped above
autograd where it can be, so that gradients see one tensor. What slips past, inside a `torch.func` wrapper or
a backward pass, is swapped below.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcpar._torch.cuda_autocast import autocast_dtype
from funcpar._torch.interception import seen_into
from funcpar._torch.ops import Op, argument_values, is_mutable, result_count
from funcpar._torch.patches import Patch, patched
from funcpar._torch.tracing import (
    GET_VERSION,
    DataDependentOutputException,
    TorchDispatchMode,
    UnsupportedOperatorException,
    from_functional,
    in_transform,
    really,
    to_functional,
    unobserved,
)
from funcpar._torch.transforms import refuses_requires_grad
from funcpar.capture.argument_checks import check_arguments
from funcpar.capture.constants import Constants
from funcpar.capture.ctc import CTC_FUNCTIONS, CTC_OPS, call_with_padded_targets
from funcpar.capture.explain import REFUSALS
from funcpar.capture.facts import TraceFacts
from funcpar.capture.grouped_matmul import grouped_matmul
from funcpar.capture.inputs import Input, Inputs
from funcpar.capture.recurrent import cast_as_for_onednn, is_recurrent, run_recurrent
from funcpar.capture.respellings import RESPELLINGS
from funcpar.capture.selections import Selection
from funcpar.capture.sparse import check_sparse_use
from funcpar.capture.state import without_listening
from funcpar.capture.value_checks import ValueChecks
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.errors import CaptureError

aten = torch.ops.aten

_WRITTEN_IN_C = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_READS_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}
CALLS_AUTOGRAD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_USES_GRAD = {Tensor.grad.__get__, Tensor.grad.__set__}  # type: ignore[union-attr]
_USES_REQUIRES_GRAD = {Tensor.requires_grad.__get__, Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined]
_MAY_USE_ONEDNN = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_MAY_USE_CUDNN = {
    *_MAY_USE_ONEDNN,
    F.batch_norm,
    F.instance_norm,
    F.grid_sample,
    torch.batch_norm,
    torch.instance_norm,
    torch.grid_sampler,
}
_ASKS_FOR_CUDNN = ("aten::_use_cudnn_", "aten::_use_miopen_")
"""The ops with which `ctc_loss` asks whether a vendor's kernel serves. They cannot run without data."""
_WITHOUT_SHAPE_FUNCTION = {
    aten.binomial.default,
    aten._standard_gamma.default,
    aten._sample_dirichlet.default,
    aten._dirichlet_grad.default,
    aten._standard_gamma_grad.default,
}
"""The ops of `torch.distributions` that fake tensors may be unable to run. Each result is like an operand."""


class AboveAutograd(TorchFunctionMode):
    """Sees each torch function as the user's code calls it. It is not active in a backward pass."""

    def __init__(self, inputs: Inputs, facts: TraceFacts, checks: ValueChecks, as_on_gpu: bool) -> None:
        super().__init__()
        self._inputs = inputs
        self._facts = facts
        self._checks = checks
        self._as_on_gpu = as_on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if isinstance(func, _WRITTEN_IN_C):
                return without_listening(self._call, func, args, kwargs or {})
            return self._call(func, args, kwargs or {})
        except REFUSALS as error:
            self._facts.note_refusal(error)
            raise

    def _call(self, func: Any, given_args: Any, kwargs: dict[str, Any]) -> Any:
        if func in CTC_FUNCTIONS:
            return self._call_ctc(func, given_args, kwargs)
        args, kwargs = map_tensors(self._inputs.traced, (given_args, kwargs))
        if (answer := self._checks.answer(func, args, self)) is not None:
            return answer
        receiver = self._inputs.by_stand_in.get(id(args[0])) if args else None
        self._check_supported(func, receiver)
        self._note_use_of_autograd(func, receiver)
        self._facts.uses_autocast |= autocast_dtype() is not None
        args, kwargs = self._inputs.home_device.on_one_device(func, args, kwargs)

        if func is Tensor.requires_grad_ and refuses_requires_grad() and _asks_for_gradient(*args, **kwargs):
            # Libraries do this to a frozen layer's result, for the sake of reentrant checkpoints. A transform
            # tracks all that its gradients depend on anyway.
            return given_args[0]
        check_arguments(func, args, kwargs)
        result = self._run(func, args, kwargs)
        # `self.count += 1` stores what comes back, which must not be the stand-in.
        if receiver and result is args[0]:
            return given_args[0]
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a call on traced tensors, in a way that the tracer can follow."""
        if func in RESPELLINGS and (result := RESPELLINGS[func](func, *args, **kwargs)) is not None:
            return result
        if func is F.gaussian_nll_loss:  # It is written in Python, and checks its variances in a branch.
            with self:
                return seen_into(func)(*args, **kwargs)
        as_under_gpus_autocast = self._as_on_gpu and autocast_dtype() is not None
        if is_recurrent(func, args) and (args[0].is_cuda or as_under_gpus_autocast):
            return run_recurrent(func, args, kwargs)
        if func is torch.lstm:
            args = cast_as_for_onednn(args)
        if func in _MAY_USE_CUDNN:
            with _without_vendor_kernels(func, tensors_in((args, list(kwargs.values())))):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _call_ctc(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        def traced(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, Selection) else self._inputs.traced(tensor)

        self._facts.uses_autocast |= autocast_dtype() is not None
        args, kwargs = map_tensors(traced, (args, kwargs))
        return call_with_padded_targets(func, *args, **kwargs)

    def _check_supported(self, func: Any, receiver: Input | None) -> None:
        """Raises if the call cannot be traced. `receiver` is its first argument, if that is an input."""
        if func in _READS_MEMORY:
            raise CaptureError(
                f"`{func.__name__}` reads a tensor's memory, which does not exist during capture. Use torch "
                "operations, or do this outside the sharded function."
            )
        if func is Tensor.tolist:
            raise DataDependentOutputException(aten._local_scalar_dense.default)
        if func == _SET_DATA:
            raise CaptureError(
                "Assigning to `.data` cannot be captured. Write `x.copy_(new)` under no_grad. If the cause "
                "is a module's `to()`, call that outside the sharded function."
            )
        if receiver is None:
            return
        if func in _USES_GRAD and receiver.real.is_leaf and receiver.real.grad is not None:
            raise CaptureError(
                "An input's `.grad` is not captured with it. Pass the gradient as an argument, or call "
                "zero_grad() outside."
            )
        if func == GET_VERSION:
            raise CaptureError(
                "The function reads an input's `_version`, which changes between calls. Compute what it "
                "caches in every call, or outside."
            )

    def _note_use_of_autograd(self, func: Any, receiver: Input | None) -> None:
        if receiver and func in _USES_GRAD:
            self._facts.touches_gradients = True
        elif func in CALLS_AUTOGRAD and not in_transform():
            self._facts.calls_autograd = True
            self._facts.reads_grad_flags = True
        elif receiver and func in _USES_REQUIRES_GRAD and not in_transform():
            self._facts.reads_grad_flags = True


def _asks_for_gradient(tensor: Tensor, requires_grad: bool = True) -> bool:
    """Takes the arguments of `Tensor.requires_grad_`."""
    return requires_grad


@contextlib.contextmanager
def _without_vendor_kernels(func: Any, operands: list[Tensor]) -> Iterator[None]:
    """Has `func` pick PyTorch's own kernels. Other threads see the switches, so only those that can matter to
    this call are turned off."""
    with contextlib.ExitStack() as switches:
        if any(operand.is_cuda for operand in operands):
            switches.enter_context(patched(Patch.DISABLE_CUDNN))
        elif func in _MAY_USE_ONEDNN:
            switches.enter_context(patched(Patch.DISABLE_ONEDNN))
        yield


class OpObserver(Protocol):
    """Is shown each ATen op of a trace, while views and mutation are still as the function wrote them."""

    def observe_op(self, op: Op, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Must return the op's result. `run()` traces the op and returns that."""


class BelowAutograd(TorchDispatchMode):
    """Sees each ATen op, of forward and of backward, before functionalisation does."""

    supports_higher_order_operators = True  # They must arrive here in order to be refused.

    def __init__(
        self,
        inputs: Inputs,
        facts: TraceFacts,
        constants: Constants,
        checks: ValueChecks,
        observer: OpObserver | None,
    ) -> None:
        super().__init__()
        self._inputs = inputs
        self._facts = facts
        self._constants = constants
        self._checks = checks
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return without_listening(self._observe, op, args, kwargs or {})
        except REFUSALS as error:
            self._facts.note_refusal(error)
            raise

    def _observe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._observer is None:
            return self._run(op, args, kwargs)
        return self._observer.observe_op(op, args, kwargs, lambda: self._run(op, args, kwargs))

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = self._inputs
        if not isinstance(op, Op):
            raise CaptureError(
                f"The higher-order op {op.name()} cannot be sharded. Write it with plain tensor operations, "
                "such as torch.where for a condition."
            )
        if op.name().startswith(_ASKS_FOR_CUDNN):
            return False
        if op is aten.lift_fresh.default:  # This is a literal, such as `torch.tensor([1, 2])`.
            return op(inputs.home_device.move_literal(args[0]))

        args, kwargs = map_tensors(inputs.traced, (args, kwargs))
        kwargs = inputs.home_device.factory_kwargs(args, kwargs)
        _check_op_supported(op, args, kwargs)
        if op is aten._local_scalar_dense.default and (number := self._constant_item(args[0])) is not None:
            return number
        if op.overloadpacket is aten._assert_async and args[0].numel() == 1:
            self._checks.add_assertion(op, *args)
            return None
        if _is_assertion(op) and tensors_in(args):  # The recorder skips ops that have no result.
            args, kwargs = map_tensors(from_functional, (args, kwargs))
            inputs.recorder.append(op, args, kwargs, None)
            return None
        if op is aten.native_batch_norm.default:
            _, _, _, running_mean, _, training, *_ = args
            if training and running_mean is not None:
                op = aten._native_batch_norm_legit.default  # Its schema admits the statistics' update.

        result = self._trace(op, args, kwargs)
        self._note_if_stride_dependent(op, args, kwargs, result)
        inputs.stand_ins.add(tensors_in(result))
        return result

    def _trace(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in CTC_OPS:
            return CTC_OPS[op](*argument_values(op, args, kwargs))
        if op is aten._grouped_mm.default:
            result = grouped_matmul(*argument_values(op, args, kwargs))
            if result is not NotImplemented:
                return result
        try:
            return op(*args, **kwargs)
        except UnsupportedOperatorException:
            if op not in _WITHOUT_SHAPE_FUNCTION:
                raise
        recorder = self._inputs.recorder
        with unobserved():
            operands = map_tensors(lambda tensor: from_functional(tensor.contiguous()), args)
            result = recorder.like(operands[0])
        recorder.append(op, operands, {}, result)
        return to_functional(result, requires_grad=False, leaf=True)

    def _constant_item(self, tensor: Tensor) -> Any:
        """Returns `tensor.item()` for a tensor on a GPU that depends on no input, and otherwise None. On the
        CPU, a fake literal knows its own value. A draw with a probability of 0 is known on any device."""
        with unobserved():
            if self._constants.is_impossible_draw(from_functional(tensor)):
                return False
            value = self._constants.value(from_functional(tensor)) if tensor.is_cuda else None
        if value is None:
            return None
        with really():
            return value.item()

    def _note_if_stride_dependent(self, op: Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        # When they must copy, `contiguous` arrives as such a clone, and `reshape` as a view of one.
        copies = self._facts.stride_dependent_copies
        is_copy = op is aten.clone.default and kwargs.get("memory_format") is not None
        if is_copy or (op is aten._unsafe_view.default and id(args[0]) in copies):
            copies[id(result)] = result


def _check_op_supported(op: Op, args: Any, kwargs: dict[str, Any]) -> None:
    check_sparse_use(op, args, kwargs)
    if is_mutable(op) and op.namespace != "aten":
        raise CaptureError(
            f"The custom op {op} changes its arguments. Give it a form that returns new tensors."
        )
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise CaptureError(
            "A random op under shard takes its key from the default generator. Leave out generator=, and "
            "call torch.manual_seed before the step."
        )


def _is_assertion(op: Op) -> bool:
    """Returns whether the op can do nothing but raise, since it neither returns nor changes anything."""
    return op.namespace == "aten" and result_count(op) == 0 and not is_mutable(op)
