"""Notes the tensors that the running modules hold and return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from funcpar._torch.pytree import tree_leaves
from funcpar._torch.tracing import untransformed
from funcpar.capture.scopes import Scopes


class Holdings(Scopes):
    def __init__(self, lift: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._lift = lift
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        """What the modules held as they ran: `functional_call` puts in plain tensors."""
        self.returned: list[Tensor] = []
        self.counter: list[Tensor] = []
        """The `num_batches_tracked` of the module that is running, if it has one."""

    def _enter(self, module: nn.Module) -> None:
        if not self.now:
            self.parameters += self._traced(list(module.parameters()))
            self.buffers += self._traced(list(module.buffers()))
        super()._enter(module)
        self.counter = self._traced(getattr(module, "num_batches_tracked", None))

    def _leave(self, result: Any) -> None:
        super()._leave(result)
        self.counter = []
        self.returned += self._traced(result)

    def _traced(self, tree: Any) -> list[Tensor]:
        return [self._lift(untransformed(x)) for x in tree_leaves(tree) if isinstance(x, Tensor)]
