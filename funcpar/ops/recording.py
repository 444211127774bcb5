"""Records what one call of a fused op does on a GPU, so that later calls of that shape can repeat it.

A fused op allocates its results, views its operands as matrices, works out tiles and grids, and launches.
Only the addresses differ between calls of one shape. A replay allocates, fills them in, and launches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcpar._torch.cuda import LightDispatchMode
from funcpar._torch.inductor import untraced
from funcpar._torch.memory import share_memory
from funcpar._torch.ops import Op, is_mutable
from funcpar.core.layout import memory_span
from funcpar.core.nested import leaves
from funcpar.ops.backends import reporting_launches
from funcpar.ops.replay import ALIGNMENT, STREAM, Pointer, RecordedCall, RecordedLaunch, Replay, replay_of

if TYPE_CHECKING:
    from funcpar.triton_kernels.launch import KernelLaunch

aten = torch.ops.aten

_ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}


def record(
    function: Callable[..., Any], args: Sequence[Any], implementations: Mapping[Op, Callable[..., Any]]
) -> tuple[Any, Replay | None]:
    """Calls `function`, and returns its result with a replay, if it only allocated, viewed and launched.

    The tensors among `args` are the operands. `implementations` has the Python function behind each
    custom op that `function` calls, which is run in the op's place so that its work can be seen.
    """
    # One tensor may be two operands in this call and not in the next, so each gets an object of its own.
    args = [x.detach() if isinstance(x, Tensor) else x for x in args]
    recorder = _LaunchRecorder([x for x in args if isinstance(x, Tensor)], implementations)
    if any(_holds_tensor(x) for x in args if not isinstance(x, Tensor)):
        recorder.give_up()
    with reporting_launches(recorder.launch), recorder:
        result = function(*args)
    return result, recorder.replay(result)


class _LaunchRecorder(LightDispatchMode):
    """Follows each tensor of a call back to the operand or the allocation that it is a view of."""

    def __init__(self, operands: list[Tensor], implementations: Mapping[Op, Callable[..., Any]]) -> None:
        super().__init__()
        self._implementations = implementations
        self._operand_count, self._device = len(operands), operands[0].device
        self._buffers = list(operands)
        """The operands, and then each tensor that the call has allocated."""
        self._buffer_of = {id(x): index for index, x in enumerate(operands)}
        """The index of the buffer whose memory each tensor lies in, by the tensor's `id`."""
        self._views: list[Tensor] = []
        """The buffers' views, which are kept so that no other tensor takes their ids."""
        self._launches: list[RecordedLaunch] = []
        self._keep_alive: list[Any] = []
        self._repeatable = all(x.device == self._device for x in operands)

    def give_up(self) -> None:
        """Marks the call as one that cannot be replayed, and lets its temporaries be freed."""
        self._repeatable = False
        self._buffers, self._buffer_of, self._views = [], {}, []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in self._implementations:
            with self:
                return self._implementations[op](*args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if not self._repeatable or op is aten.promote_types.default:  # That one touches no tensor.
            return result
        if op.overloadpacket in _ALLOCATIONS and result.device == self._device:
            self._buffer_of[id(result)] = len(self._buffers)
            self._buffers.append(result)
        elif args and id(args[0]) in self._buffer_of and _is_view(op, args[0], result):
            for view in leaves(result):
                self._buffer_of[id(view)] = self._buffer_of[id(args[0])]
                self._views.append(view)
        else:
            self.give_up()
        return result

    def launch(self, launch: "KernelLaunch") -> None:
        """Starts the launch as usual, and notes what Triton handed to its launcher."""
        from funcpar.triton_kernels.launch import start_on_gpu

        with untraced():  # Tuning runs ops that are no part of the call.
            started = start_on_gpu(launch)
        if started.compiled is None:  # A hook of Triton's has taken the launch over.
            self.give_up()
        if not self._repeatable:
            return
        arguments = started.arguments()
        for position, x in enumerate(arguments):
            if id(x) in self._buffer_of and x.numel():
                buffer = self._buffer_of[id(x)]
                arguments[position] = Pointer(buffer, x.data_ptr() - self._buffers[buffer].data_ptr())
            elif isinstance(x, Tensor) and not self._overlaps_a_buffer(x):
                self._keep_alive.append(x)  # It comes from a cache, as a piece's global rows do.
                arguments[position] = x.data_ptr()
            elif _holds_tensor(x):
                self.give_up()
                return
        self._keep_alive.append(started.compiled)
        self._launches.append(RecordedLaunch(*started.call_again(STREAM, arguments)))

    def _overlaps_a_buffer(self, x: Tensor) -> bool:
        return x.numel() > 0 and any(share_memory(x, buffer) for buffer in self._buffers)

    def replay(self, returned: Any) -> Replay | None:
        """Returns the replay of the call that returned this, or None if a result is an operand's view."""
        tensors = returned if isinstance(returned, tuple) else (returned,)
        buffers = [self._buffer_of.get(id(x), -1) for x in tensors]
        are_distinct = min(buffers) >= 0 and len(set(buffers)) == len(buffers)
        if not (self._repeatable and self._launches and are_distinct):
            return None
        for x, buffer in zip(tensors, buffers):
            is_whole = x is self._buffers[buffer] if buffer < self._operand_count else _fills_storage(x)
            if not is_whole:
                return None
            self._buffers[buffer] = x  # A result that is a view is allocated in its final shape.
        call = RecordedCall(
            device=self._device.index,
            misalignments=[x.data_ptr() % ALIGNMENT for x in self._buffers[: self._operand_count]],
            allocations=[(tuple(x.shape), x.stride(), x.dtype) for x in self._buffers[self._operand_count :]],
            launches=self._launches,
            results=tuple(buffers) if isinstance(returned, tuple) else buffers[0],
            keep_alive=self._keep_alive,
        )
        return replay_of(call)


def _holds_tensor(value: Any) -> bool:
    """Says whether a value is a tensor or has one inside, as a list or one of Triton's descriptors may."""
    for leaf in leaves(value):
        attributes = getattr(leaf, "__dict__", {}).values()
        if any(isinstance(x, Tensor) for x in (leaf, *attributes)):
            return True
    return False


def _is_view(op: Op, x: Tensor, result: Any) -> bool:
    """Says whether an op only viewed `x`. Its result must tell, since `reshape` copies for some strides."""
    return not is_mutable(op) and all(
        isinstance(view, Tensor) and share_memory(view, x) for view in leaves(result)
    )


def _fills_storage(x: Tensor) -> bool:
    """Says whether allocating a tensor of this shape and these strides gives all of its storage again."""
    return int(x.storage_offset()) == 0 and memory_span(x) * x.itemsize == x.untyped_storage().nbytes()
