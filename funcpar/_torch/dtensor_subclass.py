"""Has PyTorch 2.11 call the `__torch_dispatch__` of a subclass of DTensor.

That release hands every DTensor to its dispatcher in C++, whatever its class. The only code of ours that can
come first is a handler in a dict of ops, so every op gets one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.ops import Op

Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


class _Handlers(dict[Op, Handler]):
    """Has our handler for every op. PyTorch's own stay in `theirs`, also those that `loss_parallel` adds."""

    def __init__(self, ours: Handler, theirs: dict[Op, Handler]) -> None:
        super().__init__(dict.fromkeys(_every_op(), ours))
        self.theirs = theirs

    def update(self, handlers: Any) -> None:  # type: ignore[override]
        self.theirs.update(handlers)

    def pop(self, op: Op) -> Handler:  # type: ignore[override]
        return self.theirs.pop(op)


def _every_op() -> Iterator[Op]:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        if (op := getattr(packet, overload or "default", None)) is not None:
            yield op


def dispatch_to(kind: type[DTensor]) -> None:
    """Sends ops on instances of `kind` to its `__torch_dispatch__`, as later releases do by themselves."""
    if torch.__version__ >= "2.12":
        return
    dispatcher: Any = DTensor._op_dispatcher

    @never_compiled
    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()):
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(x, kind) for x in items):
                return kind.__torch_dispatch__(op, (kind,), args, kwargs)
        if op in handlers.theirs:
            return handlers.theirs[op](op, args, kwargs)
        in_use = dispatcher._custom_op_handlers
        del in_use[op]  # so that this call reaches the dispatcher
        try:
            return op(*args, **kwargs)
        finally:
            in_use[op] = handle

    handlers = dispatcher._custom_op_handlers = _Handlers(handle, dispatcher._custom_op_handlers)
