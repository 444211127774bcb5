"""Makes PyTorch 2.11 call the `__torch_dispatch__` of a subclass of DTensor.

That release hands every DTensor to its dispatcher in C++, whatever its class. The only Python code that can
run before that is a handler from a dict of ops, so every op gets one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.ops import Op, ops_named
from funcpar._torch.patches import Patch, patch_permanently

OpHandler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


class _HandlerForEveryOp(dict[Op, OpHandler]):
    """Takes the place of DTensor's dict of handlers, and maps every op to one function.

    PyTorch's own handlers stay in `originals`, as do those that `loss_parallel` adds and removes later.
    """

    def __init__(self, handler: OpHandler, originals: dict[Op, OpHandler]) -> None:
        super().__init__(dict.fromkeys(ops_named(torch._C._dispatch_get_all_op_names()), handler))
        self.originals = originals

    def update(self, handlers: Any) -> None:  # type: ignore[override]
        self.originals.update(handlers)

    def pop(self, op: Op) -> OpHandler:  # type: ignore[override]
        return self.originals.pop(op)


def dispatch_to(cls: type[DTensor]) -> None:
    """Sends ops on instances of `cls` to its `__torch_dispatch__`, as later releases do by themselves."""
    if torch.__version__ >= "2.12":
        return
    dispatcher: Any = DTensor._op_dispatcher

    @never_compiled
    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()):
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(x, cls) for x in items):
                return cls.__torch_dispatch__(op, (cls,), args, kwargs)
        if op in handlers.originals:
            return handlers.originals[op](op, args, kwargs)
        installed = dispatcher._custom_op_handlers
        del installed[op]  # so that this call reaches the dispatcher
        try:
            return op(*args, **kwargs)
        finally:
            installed[op] = handle

    handlers = _HandlerForEveryOp(handle, dispatcher._custom_op_handlers)
    patch_permanently(Patch.DTENSOR_OP_HANDLERS, handlers)
