"""Applies CUDA's autocast policy to tensors on the CPU, for a trace that stands for one on a GPU.

PyTorch's own kernels for it skip any tensor that is not on a GPU, and fake CUDA tensors cannot be
differentiated without a driver. Autocast also reaches the ops inside composite ones, which no mode is shown.
So the policy is registered with the dispatcher, on a key that outranks the CPU's autocast and that only this
thread turns on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.autocast_blocks import cuda_autocast_dtype, redirecting
from funcpar._torch.ops import Op, argument_values, ops_named, parameters_of, split_arguments
from funcpar._torch.patches import Patch, patch_permanently
from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar._torch.tracing import unobserved
from funcpar.errors import CaptureError

_SPARE_DEVICE, _SPARE_KEY = "ipu", torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_CPU_KEY = torch._C.DispatchKey.AutocastCPU
_BOTH_KEYS = torch._C.DispatchKeySet(_SPARE_KEY).add(_CPU_KEY)

Policy = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


def _is_eligible(value: Any) -> bool:
    """Returns whether autocast may cast the value."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _run_in(dtype: torch.dtype, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an op with its floating-point operands cast to `dtype`.

    The last argument is cast first, as in PyTorch's kernel. The order decides what collectives overlap.
    """

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if _is_eligible(tensor) else tensor

    kwargs, reversed_args = tree_map_only(Tensor, cast, (kwargs, args[::-1]))
    return op(*reversed(reversed_args), **kwargs)


def _in_low_precision(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _run_in(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _in_widest_dtype(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_float32 = any(
        _is_eligible(leaf) and leaf.dtype == torch.float32 for leaf in tree_leaves((args, kwargs))
    )
    return _run_in(torch.float32 if has_float32 else torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _with_float32_result(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Fills in the op's `dtype` argument, unless the caller has."""
    names = [parameter.name for parameter in parameters_of(op)]
    values = dict(zip(names, argument_values(op, args, kwargs)))
    if _is_eligible(args[0]) and values["dtype"] is None:
        values["dtype"] = torch.float32
        args, kwargs = split_arguments(op, list(values.values()))
    return op(*args, **kwargs)


def _refused(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise CaptureError(
        "CUDA's autocast refuses binary_cross_entropy. Use binary_cross_entropy_with_logits, or disable "
        "autocast around it."
    )


_NAMES: list[tuple[Policy, str]] = [
    (
        _in_low_precision,
        """linear matmul mm mv bmm addmm addmv addr addbmm baddbmm einsum chain_matmul linalg_multi_dot
        linalg_vecdot convolution _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
        conv_transpose3d prelu scaled_dot_product_attention _scaled_dot_product_flash_attention lstm_cell
        gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell""",
    ),
    (
        functools.partial(_run_in, torch.float32),
        """exp expm1 log log2 log10 log1p logsumexp pow rsqrt reciprocal softplus erfinv acos asin tan sinh
        cosh layer_norm native_layer_norm rms_norm group_norm norm frobenius_norm nuclear_norm renorm dist
        linalg_matrix_sqrth pdist cdist cosine_similarity nll_loss nll_loss2d mse_loss l1_loss smooth_l1_loss
        huber_loss kl_div binary_cross_entropy_with_logits poisson_nll_loss cosine_embedding_loss
        hinge_embedding_loss margin_ranking_loss multi_margin_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa""",
    ),
    (
        _with_float32_result,
        "softmax log_softmax sum prod cumsum cumprod linalg_vector_norm linalg_matrix_norm",
    ),
    (
        _in_widest_dtype,
        "addcmul addcdiv atan2 dot vdot cross tensordot bilinear grid_sampler index_put scatter_add",
    ),
    (_refused, "binary_cross_entropy"),
]
POLICIES = {name: policy for policy, names in _NAMES for name in names.split()}
"""What CUDA's autocast does to each ATen op, by name. The dispatcher says which overloads it applies to."""


def autocast_ops(device_type: str) -> set[Op]:
    """Returns the ATen ops that autocast treats on a type of device, even one that this build lacks."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type.upper()}")
    return {op for op in ops_named(names) if op.namespace == "aten"}


def _kernel(op: Op, policy: Policy | None, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unobserved():
        if policy is None:  # skips the CPU's policy, and leaves autocast on for the ops inside this one
            return op.redispatch(keys - _BOTH_KEYS, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
            return policy(op, args, kwargs)


def _make_kernels() -> dict[Op, Callable[..., Any]]:
    on_cuda = autocast_ops("cuda")
    kernels: dict[Op, Callable[..., Any]] = {}
    for op in on_cuda | autocast_ops("cpu"):
        policy = POLICIES.get(op.overloadpacket.__name__) if op in on_cuda else None
        kernels[op] = functools.partial(_kernel, op, policy)
    return kernels


@contextlib.contextmanager
def _for_both_devices(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Has an autocast block for the CPU or for CUDA count for both, since code that passes `x.device.type`
    means the GPU. A `dtype` of None turns autocast off."""
    devices = ("cpu", "cuda", _SPARE_DEVICE) if device_type in ("cpu", "cuda") else ()
    was_enabled = {device: torch.is_autocast_enabled(device) for device in devices}
    old_dtypes = {device: torch.get_autocast_dtype(device) for device in devices}
    if dtype is not None:
        patch_permanently(Patch.AUTOCAST_KERNELS, _SPARE_KEY.name, _make_kernels)
    for device in devices:
        torch.set_autocast_enabled(device, dtype is not None)
        torch.set_autocast_dtype(device, dtype or old_dtypes[device])
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, was_enabled[device])
            torch.set_autocast_dtype(device, old_dtypes[device])


def autocast_dtype() -> torch.dtype | None:
    """Returns the dtype of CUDA's autocast, or else of the CPU's, or None if both are off."""
    on_cpu = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return cuda_autocast_dtype() or on_cpu


@contextlib.contextmanager
def autocast_as_on_gpu() -> Iterator[None]:
    """Within the block, autocast treats tensors on the CPU as it would treat them on a GPU."""
    with (
        torch._C._IncludeDispatchKeyGuard(_SPARE_KEY),
        _for_both_devices("cuda", autocast_dtype()),
        redirecting(_for_both_devices),
    ):
        yield
