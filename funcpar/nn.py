"""`torch.nn` modules that run funcpar's fused ops."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar._torch.batch_norm import BatchNormBase, write_statistic
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.ops.autograd import opaque
from funcpar.ops.batchnorm.formulas import inverse_std
from funcpar.ops.batchnorm.function import NormResults, check_arguments, normalize

__all__ = ["BatchNorm2d_NHWC"]


class BatchNorm2d_NHWC(BatchNormBase):
    """Batch norm on `[N, H, W, C]`, with the interface of apex's module and the state dict of `BatchNorm2d`.

    A training call updates the running statistics, and leaves the batch's mean and inverse deviation in
    `minibatch_mean` and `minibatch_riv`.

    Args:
        fuse_relu: Applies a ReLU to the result, after adding `z` if `forward` is given one.
        bn_group: Each run of this many consecutive ranks shares its statistics. It must divide the world
            size, and every rank must construct the module. Under `shard` the statistics are global, and it
            must be 1.
        max_cta_per_sm, cta_launch_margin: The reductions run at most
            `max(SMs * max_cta_per_sm - cta_launch_margin, 1)` blocks, to leave room for communication.
        multi_stream: Changes nothing. Calls share no scratch memory, so they are safe on any streams.
    """

    minibatch_mean: Tensor
    minibatch_riv: Tensor

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(num_features)
        integers = {
            "bn_group": bn_group,
            "max_cta_per_sm": max_cta_per_sm,
            "cta_launch_margin": cta_launch_margin,
        }
        for name, value in integers.items():
            if not isinstance(value, int):
                raise ArgumentTypeError(f"BatchNorm2d_NHWC: {name} must be an int, but it is {value!r}.")
        if max_cta_per_sm < 1:
            raise ArgumentError(f"BatchNorm2d_NHWC: max_cta_per_sm must be at least 1, not {max_cta_per_sm}.")
        _group_name(bn_group)  # Making a group takes every rank, and they may not all reach a forward pass.
        self.fuse_relu, self.bn_group, self.multi_stream = fuse_relu, bn_group, multi_stream
        self.max_cta_per_sm, self.cta_launch_margin = max_cta_per_sm, cta_launch_margin
        self.register_buffer("minibatch_mean", torch.zeros(num_features), persistent=False)
        self.register_buffer("minibatch_riv", torch.ones(num_features), persistent=False)

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim != 4 or x.shape[-1] != self.num_features:
            raise ArgumentError(
                f"BatchNorm2d_NHWC: x must have shape [N, H, W, {self.num_features}], but it has "
                f"{tuple(x.shape)}. For [N, C, H, W], pass x.permute(0, 2, 3, 1)."
            )

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """Computes `batch_norm(x)`, or `relu(batch_norm(x) + z)` if the module has `fuse_relu`."""
        self._check_input_dim(x)
        if z is not None and not self.fuse_relu:
            raise ArgumentError(
                "BatchNorm2d_NHWC: z needs fuse_relu=True. Without a ReLU, add z to the result."
            )
        uses_batch_statistics = self.training or self.running_mean is None
        updates_statistics = self.training and self.track_running_stats
        running_mean, running_var = self.running_mean, self.running_var
        if uses_batch_statistics and not updates_statistics:
            running_mean = running_var = None
        check_arguments(
            x,
            z,
            self.weight,
            self.bias,
            running_mean,
            running_var,
            training=uses_batch_statistics,
            eps=self.eps,
            is_whole_batch=self.bn_group == 1,
        )
        momentum: float | Tensor = 0.0
        if updates_statistics and (batches := self.num_batches_tracked) is not None:
            write_statistic(batches, batches + 1)
            momentum = 1 / batches.double() if self.momentum is None else self.momentum
        fields = _normalize_in_group(
            x,
            group_size=self.bn_group,
            residual=z,
            weight=self.weight,
            bias=self.bias,
            running_mean=running_mean,
            running_var=running_var,
            training=uses_batch_statistics,
            momentum=momentum,
            eps=self.eps,
            relu=bool(self.fuse_relu),
            max_cta_per_sm=self.max_cta_per_sm,
            cta_launch_margin=self.cta_launch_margin,
        )
        results = NormResults(*fields)
        if results.moments is not None:
            count, mean, squares = results.moments.unbind()
            write_statistic(self.minibatch_mean, mean)
            write_statistic(self.minibatch_riv, inverse_std(squares / count.clamp(min=1), self.eps))
        for buffer, new_value in (running_mean, results.running_mean), (running_var, results.running_var):
            if buffer is not None and new_value is not None:
                write_statistic(buffer, new_value)
        return results.y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fuse_relu={self.fuse_relu}, bn_group={self.bn_group}"


@opaque
def _normalize_in_group(x: Tensor, group_size: int, **keywords: Any) -> tuple[Tensor, ...]:
    """Calls `normalize` with this rank's group of that size. Dynamo could not trace the group's look-up."""
    return normalize(x, group=_group_name(group_size), **keywords)


# All layers share one group of each size. No module holds it, so that modules can be copied and pickled.
_groups: "weakref.WeakKeyDictionary[Any, dict[int, str]]" = weakref.WeakKeyDictionary()


def _group_name(size: int) -> str | None:
    """Names this rank's group of `size` consecutive ranks. The first call for a size is a collective."""
    if size == 1:
        return None
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if size < 1 or world_size % size:
        fix = "Choose a divisor." if dist.is_initialized() else "Call init_process_group first."
        raise ArgumentError(
            f"BatchNorm2d_NHWC: bn_group is {size}, but must divide the world size, which is "
            f"{world_size}. {fix}"
        )
    names = _groups.setdefault(dist.group.WORLD, {})
    if size not in names:
        names[size] = dist.new_subgroups(size)[0].group_name
    return names[size]
