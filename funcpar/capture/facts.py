"""Holds what the tracer learns about a function beside its ops."""

from dataclasses import dataclass, field

from torch import Tensor

from funcpar.errors import CaptureError


@dataclass
class TraceFacts:
    """The tracer's modes and patches fill this in while the function runs."""

    reads_grad_flags: bool = False
    """Whether the trace may depend on which inputs require gradients."""
    calls_autograd: bool = False
    """Whether the function calls autograd itself, outside `torch.func`."""
    touches_gradients: bool = False
    """Whether the function reads or sets an input's `.grad`."""
    uses_autocast: bool = False
    """Whether the function runs any op inside an autocast block, for either device."""
    sets_random_state: bool = False
    """Whether the function tries to seed PyTorch's generator, or to set its state."""
    stride_dependent_copies: dict[int, Tensor] = field(default_factory=dict)
    """The copies that `reshape` or `contiguous` made where other strides would have given a view, by `id`."""
    first_refusal: Exception | None = None
    """The first error that the function was given only because it is being traced."""
    unused_placeholders: dict[str, CaptureError] = field(default_factory=dict)
    """The texts that stand for formatted tensors and are in no check's message, each with its error."""

    def note_refusal(self, error: Exception) -> None:
        if self.first_refusal is None:
            self.first_refusal = error

    def raise_caught_refusal(self) -> None:
        """Raises a refusal that the function has caught, since it then went another way than with data."""
        if self.first_refusal is not None:
            raise self.first_refusal
        self.raise_if_tensor_was_formatted()

    def raise_if_tensor_was_formatted(self) -> None:
        """Raises if the function has formatted a tensor for anything but a check's message."""
        refusals = list(self.unused_placeholders.values())
        if refusals:
            raise refusals[0]
