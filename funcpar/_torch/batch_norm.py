"""The private PyTorch names that batch norm needs."""

import torch
from torch import Tensor
from torch._C import _functorch

# The base of every batch-norm module, by which optimizers and converters recognise one, has no public name.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase

from funcpar._torch.autograd import under_torch_func

__all__ = ["BatchNormBase", "group_named", "write_statistic"]


def group_named(name: str) -> "torch.distributed.ProcessGroup":
    """Finds a process group by its name, which is all that an op's schema can hold. No public call does."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def write_statistic(target: Tensor, value: Tensor) -> None:
    """Does `target.copy_(value)` for a value that has no derivative, even under `torch.func.grad`.

    `torch.func.grad` refuses a write to a tensor that the function closes over, though it lets ATen's batch
    norm update one. This write passes below it in the same way.
    """
    if not under_torch_func():
        target.copy_(value)
        return
    bare_target, bare_value = _without_grad_wrappers(target), _without_grad_wrappers(value)
    if any(_functorch.is_functorch_wrapped_tensor(x) for x in (bare_target, bare_value)):
        target.copy_(value)  # Another transform, such as vmap, must see the write.
    else:
        with torch._C._DisableFuncTorch():
            bare_target.copy_(bare_value)


def _without_grad_wrappers(x: Tensor) -> Tensor:
    while _functorch.is_gradtrackingtensor(x):
        x = _functorch.get_unwrapped(x)
    return x
