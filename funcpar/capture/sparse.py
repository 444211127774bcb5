"""Limits what a traced function may do with sparse tensors: build one in COO form, and make it dense again.

That covers the gradient of `nn.Embedding(sparse=True)`. No sparse tensor may be split.
"""

from typing import Any

import torch

from funcpar._torch.ops import Op
from funcpar.core.nested import tensors_in
from funcpar.errors import CaptureError

aten = torch.ops.aten

MAKES_SPARSE = aten._sparse_coo_tensor_with_dims_and_tensors.default
MAKES_DENSE = aten._to_dense.default
_TAKE_SPARSE = (MAKES_DENSE, aten.detach.default, aten.alias.default)
_SPARSE_NAMES = ("_sparse", "sparse_")
ADVICE = "Use dense tensors, and leave out sparse=True and sparse_grad=True."


def check_sparse_use(op: Op, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises if the op does anything else with a sparse tensor."""
    if op is MAKES_SPARSE or op in _TAKE_SPARSE or op.namespace == "prim":
        return
    is_sparse_op = op.namespace == "aten" and any(name in op.name() for name in _SPARSE_NAMES)
    makes_sparse = "sparse" in str(kwargs.get("layout"))
    if is_sparse_op or makes_sparse or any(operand.is_sparse for operand in tensors_in(args)):
        raise CaptureError(f"{op} makes or takes a sparse tensor, which cannot be sharded. {ADVICE}")
