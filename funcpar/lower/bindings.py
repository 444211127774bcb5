"""Makes a rank's program call common ops as `torch.mm` and the like, not through `torch.ops`.

Both reach the same kernel by way of the dispatcher. `torch.ops` first boxes the arguments and checks them
against the schema, which takes longer than a view does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from funcpar._torch.ops import Op

aten = torch.ops.aten

# Each of these overloads is what the function of its name calls, given the overload's own arguments.
_OVERLOADS = """
    add.Tensor add.out addmm.default addmm.out bmm.default cat.default clone.default div.Tensor div.out
    mm.default mul.Tensor mul.out native_layer_norm.default neg.default neg.out permute.default
    reshape.default rsqrt.default select.int sub.Tensor sub.out t.default transpose.int unsqueeze.default
"""


def _binding(qualified_name: str) -> tuple[Op, Callable[..., Any]]:
    name, overload = qualified_name.split(".")
    return getattr(getattr(aten, name), overload), getattr(torch, name)


BINDINGS = dict(map(_binding, _OVERLOADS.split()))
"""The `torch` function to call in place of each of these ops."""


def with_bindings(program: fx.Graph) -> fx.Graph:
    """Replaces ops by their `torch` functions. It changes the program in place, and returns it."""
    for node in program.nodes:
        # With a Python number in first place, the function may pick another overload.
        if node.target in BINDINGS and isinstance(node.args[0], fx.Node | list):
            node.target = BINDINGS[node.target]
    return program
