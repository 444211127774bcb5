"""Lists every change that funcpar makes to PyTorch itself, and applies each under one lock.

A row of `Patch` says what is changed and why. The code that needs a row supplies the replacement:

    with patched(Patch.FLATTEN_RNN_WEIGHTS, lambda original, module: None):
        ...

A temporary patch lasts for part of one trace, and only the tracing thread gets the replacement. The two
exceptions, `DISABLE_CUDNN` and `DISABLE_ONEDNN`, are switches that PyTorch keeps for the whole process. A
permanent patch is applied when it is first needed, and does nothing to code that does not use funcpar.

New ops, new types and hooks on a user's own module or tensor change nothing that exists, and are not listed.
"""

import contextlib
import enum
import functools
import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributions.constraints import _PositiveDefinite, _PositiveSemidefinite, _Symmetric
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

from funcpar._torch import flex
from funcpar._torch.sizes import SYMBOLIC_NUMBERS

Undo = Callable[[], object]


class _Temporary(NamedTuple):
    """A patch that `patched` applies for the length of a block."""

    install: Callable[["Patch"], Undo]
    """Makes the change, and returns the function that reverts it."""
    reason: str


class _PerClass(NamedTuple):
    """A temporary patch that `patched_class` applies to any number of classes."""

    methods: tuple[str, ...]
    reason: str


class _Permanent(NamedTuple):
    """A patch that `patch_permanently` applies for the rest of the process."""

    install: Callable[..., object]
    reason: str


class _ThisThread(threading.local):
    """The replacement that this thread has given for each temporary patch that it holds."""

    def __init__(self) -> None:
        self.replacements: dict[Patch, Any] = {}


_this_thread = _ThisThread()

_patch_lock = threading.RLock()
"""Held while any patch is applied or reverted. No user code runs under it, so nobody waits for long."""

one_trace_at_a_time = threading.RLock()
"""Held for as long as a temporary patch is in place. Traces must take turns anyway, since each changes the
user's objects until it ends."""


def _set_attribute(owner: Any, name: str, value: Any) -> Undo:
    """Sets an attribute of a class or a module, bypassing any metaclass."""
    base: Any = type if isinstance(owner, type) else object
    if name in vars(owner):
        undo = functools.partial(base.__setattr__, owner, name, vars(owner)[name])
    else:
        undo = functools.partial(base.__delattr__, owner, name)
    base.__setattr__(owner, name, value)
    return undo


def _functions(owners: Sequence[Any], *names: str) -> Callable[["Patch"], Undo]:
    """Has the tracing thread call `replacement(original, *args, **kwargs)` in place of some functions.

    A name that an owner lacks is skipped, since PyTorch's releases differ.
    """

    def install(patch: "Patch") -> Undo:
        undo = contextlib.ExitStack()
        for owner in owners:
            for name in names:
                if hasattr(owner, name):
                    undo.callback(_set_attribute(owner, name, _by_thread(patch, getattr(owner, name))))
        return undo.close

    return install


def _by_thread(patch: "Patch", original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call_by_thread(*args: Any, **kwargs: Any) -> Any:
        replacement = _this_thread.replacements.get(patch)
        if replacement is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    return call_by_thread


def unpatched(member: Any) -> Any:
    """Returns the function that a temporary patch stands in for. Anything else is returned as it is."""
    is_patch = type(member) is types.FunctionType and member.__code__ in _by_thread.__code__.co_consts
    return member.__wrapped__ if is_patch else member


def _install_reentrant_checkpoint(patch: "Patch") -> Undo:
    """Has the tracing thread call `replacement(original, *args)` in place of `CheckpointFunction.apply`.

    Subclasses keep their `apply`.
    """
    checkpoint_function: Any = torch.utils.checkpoint.CheckpointFunction

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original = super(checkpoint_function, cls).apply
        if cls is checkpoint_function:
            return _by_thread(patch, original)(*args, **kwargs)
        return original(*args, **kwargs)

    return _set_attribute(checkpoint_function, "apply", classmethod(apply))


def _install_momentum(patch: "Patch") -> Undo:
    """Has the tracing thread read a batch norm's `momentum` as `replacement(module, stored_momentum)`."""

    def read(module: nn.Module) -> Any:
        stored = vars(module).get("momentum")
        replacement = _this_thread.replacements.get(patch)
        return stored if replacement is None else replacement(module, stored)

    def write(module: nn.Module, value: float | None) -> None:
        vars(module)["momentum"] = value

    return _set_attribute(_BatchNorm, "momentum", property(read, write))


def _install_experts_implementation(patch: "Patch") -> Undo:
    """Replaces the method by which transformers' layers of experts choose their code, if any is imported."""
    interface = getattr(sys.modules.get("transformers.integrations.moe"), "ExpertsInterface", None)
    return _functions([interface], "get_interface")(patch)


def _install_class_of_size(patch: "Patch") -> Undo:
    """Has `isinstance` take a symbolic number for a `replacement(number)` too, on the tracing thread."""

    def read(number: Any) -> type:
        replacement = _this_thread.replacements.get(patch)
        return type(number) if replacement is None else replacement(number)

    undo = contextlib.ExitStack()
    for cls in SYMBOLIC_NUMBERS:
        # `setattr` would take `__class__` for the class's own. Setting another name clears Python's cache.
        (namespace,) = gc.get_referents(vars(cls))
        undo.callback(setattr, cls, "__doc__", cls.__doc__)
        undo.callback(namespace.pop, "__class__")
        namespace["__class__"] = property(read)
        cls.__doc__ = cls.__doc__
    return undo.close


def _install_divmod(patch: "Patch") -> Undo:
    """Has the tracing thread take `divmod` of a symbolic size as `replacement(dividend, divisor)`."""

    def divide(dividend: Any, divisor: Any) -> Any:
        replacement = _this_thread.replacements.get(patch)
        return NotImplemented if replacement is None else replacement(dividend, divisor)

    undo = contextlib.ExitStack()
    undo.callback(_set_attribute(torch.SymInt, "__divmod__", divide))
    undo.callback(_set_attribute(torch.SymInt, "__rdivmod__", lambda size, other: divide(other, size)))
    return undo.close


def _install_is_compiling(patch: "Patch") -> Undo:
    """Has `torch.compiler.is_compiling()` give the tracing thread `replacement(frame_that_asks)`."""
    # The code is swapped, not the function, since many modules have imported the function by name.
    function = torch.compiler.is_compiling
    undo = functools.partial(setattr, function, "__code__", function.__code__)
    function.__code__ = _is_compiling_code.__code__
    return undo


def _is_compiling_code() -> bool:
    """Supplies the code for `torch.compiler.is_compiling`, in whose globals it finds nothing of funcpar."""
    from funcpar._torch.patches import _is_compiling_by_thread

    return _is_compiling_by_thread()


def _is_compiling_by_thread() -> bool:
    replacement = _this_thread.replacements.get(Patch.IS_COMPILING)
    if replacement is None:
        return torch.compiler._is_compiling_flag
    return replacement(sys._getframe(2))


def _install_flex_attention(patch: "Patch") -> Undo:
    """Has the tracing thread call `replacement(*args, **kwargs)` in place of `flex_attention`."""
    if flex.MODULE not in sys.modules:
        return lambda: None
    # As for `is_compiling`, the code is swapped.
    function = flex.module().flex_attention
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    _originals[patch] = original
    function.__code__ = _flex_attention_code.__code__
    return functools.partial(setattr, function, "__code__", original.__code__)


_originals: dict["Patch", Callable[..., Any]] = {}
"""Copies of the functions whose code has been swapped, for the threads that are not tracing."""


def _flex_attention_code(*args: Any, **kwargs: Any) -> Any:
    from funcpar._torch.patches import Patch, _originals, _this_thread

    patch = Patch.FLEX_ATTENTION
    return _this_thread.replacements.get(patch, _originals[patch])(*args, **kwargs)


class _StanceByThread:
    """Takes the place of Dynamo's process-wide stance, and answers for the thread that asks."""

    def __init__(self, original: Any, for_tracing_thread: Any) -> None:
        self._original = original
        self._for_tracing_thread = for_tracing_thread

    def __getattr__(self, name: str) -> Any:
        is_tracing = Patch.DYNAMO_STANCE in _this_thread.replacements
        return getattr(self._for_tracing_thread if is_tracing else self._original, name)


def _install_eager_stance(patch: "Patch") -> Undo:
    dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
    if not hasattr(dynamo, "_stance"):  # Nothing has been compiled, and importing Dynamo takes seconds.
        return lambda: None
    original = dynamo._stance
    by_thread = _StanceByThread(original, dynamo.DynamoStance("force_eager"))
    dynamo._stance = by_thread

    def undo() -> None:
        if dynamo._stance is by_thread:  # Otherwise another thread has chosen a stance since.
            dynamo._stance = original

    return undo


def _switch_off(is_on: Callable[[], bool], set_on: Callable[[bool], None]) -> Callable[["Patch"], Undo]:
    # `torch.backends.cudnn.flags` is public, but raises once TF32 has been set through the newer API.
    def install(patch: "Patch") -> Undo:
        undo = functools.partial(set_on, is_on())
        set_on(False)
        return undo

    return install


def _wrap_method(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Has every thread call `replacement(original, *args, **kwargs)` in place of a method."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


_libraries: list[torch.library.Library] = []
"""A kernel stays registered only while its library is alive."""


def _register_kernels(key: str, kernels: Mapping[Any, Callable[..., Any]], with_keyset: bool = False) -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op, kernel in kernels.items():
        library.impl(op, kernel, key, with_keyset=with_keyset)


def _install_autocast_kernels(key: str, make_kernels: Callable[[], Mapping[Any, Callable[..., Any]]]) -> None:
    all_other_ops = torch.library.Library("_", "IMPL")
    _libraries.append(all_other_ops)
    all_other_ops.fallback(torch.library.fallthrough_kernel, key)
    _register_kernels(key, make_kernels(), with_keyset=True)


def _install_set_data_kernel(kernel: Callable[..., bool]) -> None:
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    _register_kernels("PythonTLSSnapshot", {op: kernel})


def _install_foreach_type(cls: type[torch.Tensor]) -> None:
    _optimizer_foreach_types.append(cls)
    _clipping_foreach_types.append(cls)


def _install_nontraceable_type(cls: type[torch.Tensor]) -> None:
    """Has Dynamo leave a tensor class alone. The caller imports Dynamo, to keep that outside the lock."""
    sys.modules["torch._dynamo.config"].nontraceable_tensor_subclasses.add(cls)


def _install_dtensor_handlers(handlers: Any) -> None:
    sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._custom_op_handlers = handlers


class Patch(enum.Enum):
    """The table of patches."""

    # For the whole of a trace.
    FLEX_ATTENTION = _Temporary(
        _install_flex_attention,
        "It compiles itself, into an op whose arguments are functions. A trace writes it in other ops.",
    )
    IS_COMPILING = _Temporary(
        _install_is_compiling,
        "Libraries such as transformers branch on data unless `torch.compiler.is_compiling()` is true.",
    )
    DYNAMO_STANCE = _Temporary(
        _install_eager_stance,
        "What `torch.compile` has made must run its Python code, or the trace would not see its ops.",
    )
    ATTRIBUTE_ACCESS = _PerClass(
        ("__getattribute__", "__setattr__", "__delattr__"),
        "A guard must know which attributes the function uses, on PyTorch's layers and on other objects.",
    )

    # For the whole of a trace with symbolic sizes.
    CLASS_OF_SIZE = _Temporary(
        _install_class_of_size,
        "A symbolic size is no `int`, so code that asks `isinstance` would branch otherwise than in eager.",
    )
    PRINT_SIZE = _Temporary(
        _functions(SYMBOLIC_NUMBERS, "__repr__", "__format__"),
        "A symbolic size prints as its symbol's name, and code may go by that text, as in a key.",
    )
    COMPARE_SIZE = _Temporary(
        _functions(SYMBOLIC_NUMBERS, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
        "A comparison of symbolic sizes gives no `bool`, so `is True` would never hold.",
    )
    DIVMOD_OF_SIZE = _Temporary(
        _install_divmod,
        "`divmod` of a symbolic size raises a `TypeError`, which code may catch.",
    )

    # While the traced function runs. No torch function mode is shown any of these calls.
    MODULE_CALL = _Temporary(
        _functions([nn.Module], "__call__"),
        "Each op is labelled with the running module. Global hooks would miss a module that raises, and "
        "make a compiled one warn.",
    )
    ENCODER_LAYER_CALL = _Temporary(
        _functions([nn.TransformerEncoderLayer], "__call__"),
        "`nn.TransformerEncoder` zeroes the padding on its nested-tensor path, which no trace can take. No "
        "hook sees a direct call of its `forward`.",
    )
    CHECKPOINT = _Temporary(
        _functions(
            [torch.utils.checkpoint],
            "_checkpoint_without_reentrant_generator",
            "_checkpoint_without_reentrant_generator_impl",
        ),
        "A checkpoint's second run would draw other random numbers and miss the fusions, and `torch.func` "
        "refuses it. The graph repeats the ops of the first run instead.",
    )
    REENTRANT_CHECKPOINT = _Temporary(
        _install_reentrant_checkpoint,
        "A reentrant checkpoint has the same faults, and `torch.autograd.grad` refuses it too.",
    )
    CHECKPOINT_POLICY = _Temporary(
        _functions([torch.utils.checkpoint._CachingTorchDispatchMode], "__torch_dispatch__"),
        "A selective checkpoint keeps what its policy saves in a cache of its own, and tells nobody.",
    )
    PRINT_TRACED_TENSOR = _Temporary(
        _functions([FunctionalTensor], "__repr__"),
        "Printing a traced tensor fails with an obscure error, and a check's message may quote one.",
    )
    CHECK_TENSOR = _Temporary(
        _functions([torch], "_check_tensor_all_with"),
        "`torch._check_tensor_all` reads a tensor's values, which a program must do when it runs.",
    )
    CHECK_CONDITION = _Temporary(
        _functions([torch], "_check_with"),
        "`torch._check` and its kin may be given a tensor, or a message that quotes one.",
    )
    ASSERT = _Temporary(
        _functions([torch], "_assert"),
        "`torch._assert` may be given a tensor, or a message that quotes one.",
    )
    MATRIX_CONSTRAINT = _Temporary(
        _functions([_Symmetric, _PositiveSemidefinite, _PositiveDefinite], "check"),
        "These constraints of `torch.distributions` branch on whether all matrices are symmetric.",
    )
    DETECT_CAUSAL_MASK = _Temporary(
        _functions([nn.modules.transformer], "_detect_is_causal_mask"),
        "`nn.Transformer` reads a mask's values to see whether it is causal, and a trace has no values.",
    )
    SET_RANDOM_STATE = _Temporary(
        _functions([torch, torch.random, torch.cuda], "manual_seed", "manual_seed_all", "set_rng_state"),
        "A trace must leave the generator alone, and a plan cannot reseed it in the middle of a call.",
    )
    FLATTEN_RNN_WEIGHTS = _Temporary(
        _functions([nn.RNNBase], "flatten_parameters"),
        "Recurrent layers move their weights into one buffer for cuDNN, which needs real addresses.",
    )
    TRUNCATED_NORMAL = _Temporary(
        _functions([nn.init], "_no_grad_trunc_normal_"),
        "`trunc_normal_` draws until all its values are in range, which is a branch on data. Libraries "
        "import it by name, so the function that it calls is replaced.",
    )
    BATCH_NORM_MOMENTUM = _Temporary(
        _install_momentum,
        "With `momentum=None`, batch norm turns its count of batches into a Python number.",
    )
    EXPERTS_IMPLEMENTATION = _Temporary(
        _install_experts_implementation,
        "transformers' experts sort the whole batch, or copy weights for each token, or loop over data. Its "
        "registry has no way to choose other code for one thread, or without changing the model's config.",
    )

    # Around one call under `shard`, and a whole trace under `profile`. Other threads see these two: they get
    # PyTorch's own kernels meanwhile.
    DISABLE_CUDNN = _Temporary(
        _switch_off(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        "cuDNN's ops have no rules, and its batch norm updates the running statistics without saying so.",
    )
    DISABLE_ONEDNN = _Temporary(
        _switch_off(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        "oneDNN's LSTM is one op without a rule, where PyTorch's own is made of matmuls.",
    )

    # For planning a GPU's step on a machine without one.
    AUTOCAST_INIT = _Permanent(
        _wrap_method(torch.autocast, "__init__"),
        'With no GPU, `torch.autocast("cuda")` turns itself off and forgets what was asked. Such a block may '
        "be made long before a trace, so importing funcpar applies this.",
    )
    AUTOCAST_ENTER = _Permanent(
        _wrap_method(torch.autocast, "__enter__"),
        "PyTorch keeps no list of the autocast blocks that are open.",
    )
    AUTOCAST_EXIT = _Permanent(
        _wrap_method(torch.autocast, "__exit__"),
        "The list of open autocast blocks must lose each one that ends.",
    )
    AUTOCAST_KERNELS = _Permanent(
        _install_autocast_kernels,
        "CUDA's autocast skips tensors on the CPU. Its policy goes on an unused dispatch key, which only the "
        "tracing thread turns on.",
    )

    # For split tensors, which are of a subclass of DTensor. Plain tensors and other DTensors act as before.
    FOREACH_TYPE = _Permanent(
        _install_foreach_type,
        "Optimizers and gradient clipping use the `_foreach` ops only for the exact types that they list.",
    )
    NONTRACEABLE_TYPE = _Permanent(
        _install_nontraceable_type,
        "`torch.compile` would treat a split tensor as any other DTensor.",
    )
    SET_DATA_KERNEL = _Permanent(
        _install_set_data_kernel,
        "`plain.data = split` would leave a tensor without memory. The setter asks no subclass, but it calls "
        "this op. Plain tensors lack the kernel's dispatch key.",
    )
    DTENSOR_OP_HANDLERS = _Permanent(
        _install_dtensor_handlers,
        "PyTorch 2.11 never calls the `__torch_dispatch__` of a subclass of DTensor.",
    )
    OPTIMIZER_STEP_HOOK = _Permanent(
        register_optimizer_step_pre_hook,
        "Optimizer state that was loaded, or made before its parameter was split, must be split likewise.",
    )


@contextlib.contextmanager
def patched(patch: Patch, replacement: Any = None) -> Iterator[None]:
    """Applies a temporary patch for the block. The row's installer says how `replacement` is called."""
    row, replacements = patch.value, _this_thread.replacements
    assert isinstance(row, _Temporary)
    with one_trace_at_a_time, contextlib.ExitStack() as on_exit:
        if patch in replacements:  # A trace within a trace changes only the replacement.
            on_exit.callback(replacements.__setitem__, patch, replacements[patch])
        else:
            with _patch_lock:
                on_exit.callback(_revert, row.install(patch))
            on_exit.callback(replacements.pop, patch)
        replacements[patch] = replacement
        yield


@contextlib.contextmanager
def patched_class(patch: Patch, cls: type, methods: Sequence[Callable[..., Any]]) -> Iterator[None]:
    """Gives a class these methods for the block, under the row's names. Every thread calls them, so they must
    act as the originals do. A built-in class raises TypeError."""
    row = patch.value
    assert isinstance(row, _PerClass)
    with one_trace_at_a_time, contextlib.ExitStack() as on_exit:
        with _patch_lock:
            for name, method in zip(row.methods, methods, strict=True):
                on_exit.callback(_revert, _set_attribute(cls, name, method))
        yield


def _revert(undo: Undo) -> None:
    with _patch_lock:
        undo()


_applied: list[tuple[Patch, tuple[Any, ...]]] = []


def patch_permanently(patch: Patch, *arguments: Any) -> None:
    """Calls the row's installer with the arguments, unless it has been called with the same ones before."""
    row = patch.value
    assert isinstance(row, _Permanent)
    with _patch_lock:
        if (patch, arguments) not in _applied:
            row.install(*arguments)
            _applied.append((patch, arguments))
