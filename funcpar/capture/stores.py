"""Refuses the tensors that a function stores and that no call could deliver."""

from torch import nn

from funcpar._torch.tracing import untransformed
from funcpar._torch.transforms import batch_dims
from funcpar.capture.state import Stored
from funcpar.errors import CaptureError


def check_storable(store: Stored, function_calls_autograd: bool) -> None:
    x = untransformed(store.tensor)
    if batch_dims(store.tensor):
        raise CaptureError(
            f"Under vmap, the function stores a tensor in {store.name}, which has one value for each sample. "
            "Return it instead."
        )
    if isinstance(x, nn.Parameter) or (x.is_leaf and x.requires_grad and not function_calls_autograd):
        raise CaptureError(
            f"The function makes {store.name}, a new parameter or a leaf that requires gradients, which no "
            "gradient could reach. Make it outside, or call the plain function once first."
        )
