"""The fused ops beside their unfused forms, and the fewest bytes that each can move."""

import json
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar import ops

RESULTS = Path(__file__).parent / "results"
DROPOUT = 0.1
Function = Callable[..., Tensor]


class Case(NamedTuple):
    """`operands` has a letter for each argument: `x` is an activation, `w` a parameter, `s` a statistic.

    `forward`, `backward` and `kept` count tensors of the activation's size. With `masked`, each of the three
    also has one bit per element.
    """

    fused: Function
    eager: Function
    operands: str
    forward: int
    backward: int
    kept: int
    masked: bool = False

    def least_bytes(self, x: Tensor) -> dict[str, int]:
        mask = -(-x.numel() // 8) if self.masked else 0
        return {name: getattr(self, name) * x.nbytes + mask for name in ("forward", "backward", "kept")}

    def make(
        self, shape: Sequence[int], dtype: torch.dtype, device: str = "cpu"
    ) -> tuple[list[Tensor], Tensor]:
        """The arguments and a cotangent. Batch norm's vectors are float32, as under autocast."""
        vector_dtype = torch.float32 if "s" in self.operands else dtype
        args = [
            torch.randn(shape, dtype=dtype, device=device)
            if kind == "x"
            else torch.rand(shape[-1], dtype=vector_dtype, device=device) + 0.5
            for kind in self.operands
        ]
        flagged = [arg.requires_grad_(kind != "s") for arg, kind in zip(args, self.operands)]
        return flagged, torch.randn_like(args[0])


def gradients(
    y: Tensor | list[Tensor], args: Sequence[Tensor], cotangent: Tensor | list[Tensor]
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(y, [arg for arg in args if arg.requires_grad], cotangent)


def kept_bytes(function: Function, args: Sequence[Tensor]) -> int:
    """What forward saves for backward, without the vectors of a few numbers for each channel."""
    saved: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        if not is_vector(x, args[0].shape[-1]):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function(*args)
    return sum(saved.values())


def is_vector(x: Tensor, channels: int) -> bool:
    """Whether a tensor's size goes by the channels alone, as a bias's, the moments' or a key's does."""
    return x.dtype != torch.uint8 and x.numel() <= 3 * channels


def _gelu(approximate: str) -> Case:
    return Case(
        lambda x, bias: ops.bias_gelu(x, bias, approximate),
        lambda x, bias: F.gelu(x + bias, approximate=approximate),
        "xw",
        forward=2,
        backward=3,
        kept=1,
    )


def _batch_norm(relu: bool, residual: bool) -> Case:
    def fused(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, z: Any = None) -> Tensor:
        return ops.batch_norm(x, weight, bias, mean, var, training=True, relu=relu, residual=z)[0]

    def eager(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, z: Any = None) -> Tensor:
        # As torchvision's ResNet has it in channels_last, which is also what cuDNN runs fastest.
        y = F.batch_norm(x.movedim(-1, 1), mean, var, weight, bias, training=True)
        if residual:
            y += z.movedim(-1, 1)
        return (y.relu_() if relu else y).movedim(1, -1)

    if residual:
        return Case(fused, eager, "xwwssx", forward=4, backward=6, kept=1, masked=True)
    return Case(fused, eager, "xwwss", forward=3, backward=5, kept=1)


CASES = {
    "bias_gelu": _gelu("tanh"),
    "bias_gelu_exact": _gelu("none"),
    "bias_dropout_add": Case(
        lambda x, bias, residual: ops.bias_dropout_add(x, bias, residual, DROPOUT),
        lambda x, bias, residual: residual + F.dropout(x + bias, DROPOUT),
        "xwx",
        forward=3,
        backward=2,
        kept=0,
    ),
    "add_relu": Case(ops.add_relu, lambda x, z: torch.relu(x + z), "xx", 3, 2, kept=0, masked=True),
    "batch_norm": _batch_norm(relu=False, residual=False),
    "batch_norm_relu": _batch_norm(relu=True, residual=False),
    "batch_norm_add_relu": _batch_norm(relu=True, residual=True),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def environment() -> dict[str, str | None]:
    versions: dict[str, str | None] = {name: metadata.version(name) for name in ("torch", "numpy")}
    for name in ("triton", "liger_kernel"):
        versions[name] = next((found.version for found in metadata.distributions(name=name)), None)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = f"{names[0]}, {len(names)} cores" if names else platform.processor()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"cpu": cpu, "gpu": gpu, **versions}


def write_results(path: Path, sections: dict[str, Any]) -> None:
    """JSON with one row on each line, so that a rerun's diff can be read."""

    def section(value: Any) -> str:
        if not isinstance(value, list):
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]"

    body = ",\n".join(f"  {json.dumps(name)}: {section(value)}" for name, value in sections.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{body}\n}}\n")
    print(f"Wrote {path}")
