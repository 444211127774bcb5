"""Writes recurrent layers and cells as matmuls and elementwise ops, in place of CUDA's opaque kernels.

The functions have the signatures of `torch.lstm`, `torch.gru_cell` and so on, which `torch.nn` calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.core.nested import map_tensors
from funcpar.errors import CaptureError

RecurrentState = tuple[Tensor, ...]
"""A state holds the hidden state, followed for an LSTM by the cell state."""
CellStep = Callable[[Tensor, Tensor, RecurrentState], RecurrentState]
"""A step computes the next state from the projected input, the projected hidden state, and the state."""


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: RecurrentState) -> RecurrentState:
    _, cell = state
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: RecurrentState) -> RecurrentState:
    input_reset, input_update, input_candidate = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_candidate = from_hidden.chunk(3, -1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    (hidden,) = state
    return (candidate + update * (hidden - candidate),)


def _tanh_step(from_input: Tensor, from_hidden: Tensor, state: RecurrentState) -> RecurrentState:
    return ((from_input + from_hidden).tanh(),)


def _relu_step(from_input: Tensor, from_hidden: Tensor, state: RecurrentState) -> RecurrentState:
    return ((from_input + from_hidden).relu(),)


class _Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _cell(
    step: CellStep,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | RecurrentState:
    """Runs one time step, as `torch.lstm_cell` and `torch.gru_cell` do."""
    state = _as_state(hx)
    expected = (input.shape[0], w_hh.shape[1])
    for part in state:
        if part.shape != expected:  # broadcasting would hide the mistake
            raise CaptureError(
                f"A recurrent cell's state has the shape {list(part.shape)}, but must have one row for each "
                f"of the input's and the cell's hidden size: {list(expected)}."
            )
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _layers(
    step: CellStep,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Runs all layers over a whole sequence, as `torch.lstm`, `torch.gru` and the plain RNNs do."""
    directions = (False, True) if bidirectional else (False,)
    weights = iter(_grouped(params, num_layers * len(directions), has_biases))
    first_states = zip(*(part.unbind() for part in _as_state(hx)))
    sequence = input.transpose(0, 1) if batch_first else input
    last_states = []
    for layer in range(num_layers):
        if layer > 0 and dropout > 0:
            sequence = F.dropout(sequence, float(dropout), train)
        outputs = []
        for reverse in directions:
            output, state = _scan(step, sequence, next(first_states), next(weights), reverse)
            outputs.append(output)
            last_states.append(state)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    output = sequence.transpose(0, 1) if batch_first else sequence
    return output, *(torch.stack(parts) for parts in zip(*last_states))


def _scan(
    step: CellStep, sequence: Tensor, state: RecurrentState, weights: _Weights, reverse: bool
) -> tuple[Tensor, RecurrentState]:
    """Runs one layer in one direction. The inputs of all time steps go through one matmul."""
    from_inputs = F.linear(sequence, weights.input, weights.input_bias).unbind()
    outputs = []
    for from_input in reversed(from_inputs) if reverse else from_inputs:
        state = step(from_input, F.linear(state[0], weights.hidden, weights.hidden_bias), state)
        if weights.projection is not None:
            state = F.linear(state[0], weights.projection), *state[1:]
        outputs.append(state[0])
    if reverse:
        outputs.reverse()
    return torch.stack(outputs), state


def _as_state(hx: Tensor | Sequence[Tensor]) -> RecurrentState:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _grouped(params: Sequence[Tensor], count: int, has_biases: bool) -> list[_Weights]:
    """Divides PyTorch's flat list of parameters into `count` groups, one for each layer and direction."""
    size = len(params) // count
    groups = [params[start : start + size] for start in range(0, len(params), size)]
    if has_biases:
        return [_Weights(*group) for group in groups]
    return [_Weights(group[0], group[1], None, None, *group[2:]) for group in groups]


_WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, _lstm_step),
    torch.gru: functools.partial(_layers, _gru_step),
    torch.rnn_tanh: functools.partial(_layers, _tanh_step),
    torch.rnn_relu: functools.partial(_layers, _relu_step),
    torch.lstm_cell: functools.partial(_cell, _lstm_step),
    torch.gru_cell: functools.partial(_cell, _gru_step),
}


def is_recurrent(func: Any, args: Sequence[Any]) -> bool:
    """Returns whether `run_recurrent` can make this call. It cannot take a packed sequence, whose second
    argument holds batch sizes that depend on data."""
    if func not in _WRITTEN_OUT or len(args) < 2:
        return False
    return not isinstance(args[1], Tensor) or args[1].is_floating_point()


def run_recurrent(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes a call of a recurrent layer or cell. Autocast casts all its operands, as it does on CUDA."""
    device_type = args[0].device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        args, kwargs = map_tensors(lambda x: x if x.dtype == torch.float64 else x.to(dtype), (args, kwargs))
    return _WRITTEN_OUT[func](*args, **kwargs)


def cast_as_for_onednn(args: Sequence[Any]) -> Sequence[Any]:
    """Casts the arguments of `torch.lstm` as the CPU's autocast casts them for oneDNN's kernel.

    Capture avoids that kernel, and PyTorch's own would keep the state, and so the results, in float32.
    """
    x, state = args[:2]
    if isinstance(state, Tensor) or x.device.type != "cpu" or not torch.is_autocast_enabled("cpu"):
        return args
    hidden, cell = state
    has_projection = hidden.shape[-1] != cell.shape[-1]
    is_enabled = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_projection or not is_enabled or x.dtype == torch.float64:
        return args
    return map_tensors(lambda tensor: tensor.to(torch.get_autocast_dtype("cpu")), args)
