"""Runs the forward pass of one call: its tensors go in as pieces, and its outputs come back joined."""

import functools
from collections.abc import Sequence

from torch import Tensor, nn

from funcpar._torch.memory import copy_on_write, without_base
from funcpar.api.autograd.function import ForwardPass
from funcpar.api.autograd.refusal import refuse_through, refusing
from funcpar.api.running.backward import run_backward
from funcpar.api.running.executable import Executable, graph_inputs
from funcpar.api.running.modes import checking_values, program_modes
from funcpar.api.running.no_sync import Accumulator
from funcpar.api.running.results import enable_gradients, finish_call, writes_of
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.ops.value_check import ValueCheck
from funcpar.runtime import Pieces
from funcpar.runtime.donation import take, takeable
from funcpar.runtime.ranks import Key


def run_forward(
    executable: Executable,
    traced: Traced,
    call: CallInputs,
    random_key: Key,
    is_warmup: bool,
    accumulator: Accumulator | None,
) -> ForwardPass:
    """Runs the forward program. A warm-up changes nothing that the caller can see."""
    accumulation = accumulator.begin_call(executable, call.tensors) if accumulator else None
    signature, mesh = traced.signature, executable.planned.query.function.mesh
    writes = writes_of(traced, call)
    finish = functools.partial(finish_call, traced, writes, call.tensors, call.sizes, executable.node_outputs)
    checks = traced.captured.checks
    if traced.sizes:
        checks = tuple(check._replace(sizes=call.sizes) for check in checks)
    inputs = graph_inputs(signature, call.tensors, random_key)
    # Read `requires_grad` now: a donated tensor is unusable after the run.
    grad_inputs = []
    if traced.captured.refusal:
        grad_inputs = [x for x in call.tensors if x.requires_grad]

    with program_modes(random_key):
        outputs, saved = _run_program(executable, inputs, checks, is_warmup)

    if not signature.has_backward:
        forward = ForwardPass(outputs, finish, mesh)
        return _refusing_gradients(forward, traced, call, grad_inputs, is_warmup) if grad_inputs else forward

    if not is_warmup:  # autograd gives no edge to a tensor that does not require gradients yet
        enable_gradients(traced, call.tensors)
    hook_writes = None if is_warmup else writes
    return ForwardPass(
        outputs,
        finish,
        mesh,
        backward=functools.partial(
            run_backward,
            executable,
            executable.ranks.call_number,
            random_key,
            checks,
            hook_writes,
            None if is_warmup else accumulation,
        ),
        inputs=_differentiated(executable, call.tensors),
        differentiable=[each.requires_grad for each in executable.node_outputs],
        saved=saved,
    )


def _run_program(
    executable: Executable, inputs: list[Tensor], checks: Sequence[ValueCheck], is_warmup: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs of the call's autograd node, and the tensors that it must save for backward."""
    planned, programs = executable.planned, executable.programs
    schedule = planned.plan.schedule
    # Inductor compiles within the first run, and its failure must not cost the caller any argument.
    may_fail_to_compile = planned.query.function.options.compile and not programs.has_run
    taken = [] if is_warmup or may_fail_to_compile else takeable(inputs, schedule.donated)

    input_pieces = [split(x) for split, x in zip(executable.splitters, inputs)]
    _copy_shared_pieces(input_pieces, inputs, schedule.donated, taken)
    with checking_values(checks, executable.ranks, waits=not programs.has_run):
        output_pieces = executable.forward(input_pieces, lambda: take(inputs, taken))
    programs.has_run = True

    saved = _take_saved(executable, output_pieces, inputs)
    by_position = dict(enumerate(output_pieces))
    del output_pieces  # joining may copy, so each output's pieces are freed as soon as they are joined
    for update in executable.direct_updates:
        assert update.input
        pieces = by_position.pop(update.position)
        if not is_warmup:
            value, layout = schedule.outputs[update.position]
            meta = executable.resized.meta(planned.graph.values[value])
            executable.ranks.write(inputs[update.input.position], pieces, meta, layout)
        del pieces
    joined = [
        join(by_position.pop(output.position))
        for join, output in zip(executable.joiners, executable.node_outputs)
    ]

    if programs.backward:
        # A DTensor and its piece have separate version counters. Save both, so that autograd sees any edit.
        saved += [inputs[position] for position in programs.backward.halves.read_inputs]
        saved += [joined[index] for index in programs.backward.halves.read_results]
    return [joined[index] for index in executable.first_occurrences], saved


def _copy_shared_pieces(
    pieces: list[Pieces], inputs: Sequence[Tensor], donated: Sequence[int], taken: list[int]
) -> None:
    """The program overwrites the `donated` inputs' pieces, so it gets copies of any that are not wholly its
    own. Only the inputs that are `taken` from the caller can be."""
    for position in taken:
        piece = pieces[position][0]
        is_part_of_more = len(pieces[position]) > 1 or piece.untyped_storage().nbytes() != piece.nbytes
        if is_part_of_more:
            pieces[position] = [x.clone() for x in pieces[position]]
        elif piece is inputs[position]:  # taking it will empty that very object
            pieces[position] = [piece.detach()]
    if len(taken) < len(donated):
        for position in set(donated).difference(taken):
            pieces[position] = [x.clone() for x in pieces[position]]


def _take_saved(executable: Executable, output_pieces: list[Pieces], inputs: list[Tensor]) -> list[Tensor]:
    """Removes the values that backward needs from the program's outputs, and returns all their pieces.

    The parameters that only fused ops read follow them, so that autograd sees an edit of one.
    """
    backward = executable.programs.backward
    if backward is None:
        return []
    first_saved = len(executable.planned.signature.forward_outputs)
    saved = output_pieces[first_saved:]
    del output_pieces[first_saved:]
    for index in backward.halves.copied:  # these show an input that is about to be overwritten
        saved[index] = [x.clone() for x in saved[index]]
    parameters = []
    for index in backward.halves.shielded:
        position = backward.halves.inputs_of_saved.get(index)
        if position is not None and isinstance(inputs[position], nn.Parameter):
            parameters.append(inputs[position])
        else:
            saved[index] = [copy_on_write(x) for x in saved[index]]
    return [without_base(x) for pieces in saved for x in pieces] + parameters


def _differentiated(executable: Executable, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """The call's tensors, with None for each that the backward pass has no gradient for."""
    differentiated: list[Tensor | None] = [None] * len(tensors)
    for gradient in executable.planned.signature.backward_outputs:
        assert gradient.input and gradient.input.call_index is not None
        differentiated[gradient.input.call_index] = tensors[gradient.input.call_index]
    return differentiated


def _refusing_gradients(
    forward: ForwardPass, traced: Traced, call: CallInputs, grad_inputs: list[Tensor], is_warmup: bool
) -> ForwardPass:
    """For a call that has no backward pass, though the plain function's outputs would require gradients."""
    signature, reason = traced.signature, traced.captured.refusal
    if not is_warmup:
        for update in signature.updates:
            if update.requires_grad:
                assert update.input and update.input.call_index is not None
                refuse_through(call.tensors[update.input.call_index], reason)

    if traced.had_grad_inputs:
        differentiable = [result.requires_grad for result in signature.results]
    else:  # the trace cannot tell which results depend on them
        differentiable = [x.is_floating_point() for x in forward.outputs]
    grad_ids = set(map(id, grad_inputs))
    inputs = [x if id(x) in grad_ids else None for x in call.tensors]
    return refusing(forward, differentiable, inputs, reason)
