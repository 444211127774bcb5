"""`UserFunction`: the function that was passed to `shard`, with all that was passed beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from funcpar.api.arguments import Arguments
from funcpar.api.options import Options
from funcpar.capture import Backward
from funcpar.core.mesh import Mesh


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A function for one device, the mesh that it is to run on, and the options of `shard`."""

    fn: Callable[..., Any]
    mesh: Mesh
    options: Options
    parameter_names: list[str]
    """The names of its positional parameters, as far as its signature gives them."""
    backward: Backward = Backward.UNLESS_INSIDE
    """When its calls are captured with a backward pass."""

    @property
    def title(self) -> str:
        """Its name, for plans and messages."""
        return getattr(self.fn, "__name__", type(self.fn).__name__)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments of one ordinary call, outside `torch.func`."""
        return Arguments(args, kwargs, self.parameter_names, self.backward)
