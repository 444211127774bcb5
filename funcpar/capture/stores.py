"""Makes outputs of the tensors that a function stores, and refuses those that no call could deliver."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from funcpar._torch.interception import has_gradient_hooks
from funcpar._torch.tracing import from_functional, really, untransformed
from funcpar._torch.transforms import batch_dims
from funcpar.capture.inputs import Input, Inputs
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


def check_hooks(x: Input, is_closed_over: bool) -> None:
    """A hook on a tensor that outlasts the call would have to run in later backward passes too."""
    if (is_closed_over or isinstance(x.real, nn.Parameter)) and has_gradient_hooks(x.stand_in):
        raise CaptureError(
            "The function leaves a gradient hook on a parameter or on a tensor that it closes over, which "
            "later calls would lose. Register it outside, or on a view such as `weight.view_as(weight)`."
        )


def as_gradients(stores: Sequence[Stored], inputs: Inputs) -> list[tuple[Input, Tensor]]:
    """A backward pass returns only gradients. So each tensor that its hooks store becomes the gradient of one
    more input, which has no memory and which nothing reads."""
    gradients = []
    for store in stores:
        if inputs.enclosed or id(store.replaces) in inputs.hidden:
            when = "under a torch.func transform" if inputs.enclosed else "from its old value"
            raise CaptureError(
                f"A hook or a custom backward sets {store.name} {when}. Have it append to a list, and use "
                "that after backward()."
            )
        value = from_functional(store.tensor)
        shape, dtype, device = value.shape, value.dtype, value.device
        with really():
            placeholder = torch.zeros((), dtype=dtype, device=device).expand(shape)
        inputs.lift(placeholder)
        gradients.append((inputs.hidden[id(placeholder)], value))
    return gradients
