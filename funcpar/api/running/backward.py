"""Runs the backward pass of one call, when autograd comes to its node."""

from collections.abc import Sequence

from torch import Tensor

from funcpar._torch.memory import for_reading
from funcpar._torch.transforms import keeps_graph
from funcpar.api.autograd.function import Gradients
from funcpar.api.running.backward_programs import Variant
from funcpar.api.running.executable import Executable
from funcpar.api.running.modes import program_modes
from funcpar.api.running.no_sync import Accumulation
from funcpar.api.running.out_of_memory import explained, is_out_of_memory
from funcpar.capture.state import CallWrites
from funcpar.ir.signature import OutputRole, Signature
from funcpar.ops.value_check import ValueCheck
from funcpar.runtime import Pieces
from funcpar.runtime.ranks import Key


def run_backward(
    executable: Executable,
    call_number: int,
    random_key: Key,
    checks: Sequence[ValueCheck],
    writes: CallWrites | None,
    accumulation: Accumulation | None,
    saved: list[Tensor],
    cotangents: Sequence[Tensor | None],
    is_wanted: Sequence[bool],
) -> Gradients:
    """Returns a gradient or None for each flag of `is_wanted`, and repeats what hooks wrote to Python state.

    The first six arguments are those of the forward pass, and the rest are those of a `BackwardFunction`.
    """
    planned, programs = executable.planned, executable.programs.backward
    assert programs is not None
    signature = planned.signature
    if writes:
        writes.before_backward()

    rank_count = len(executable.ranks.coordinates)
    saved_pieces = _take_pieces(saved, programs.halves.saved, rank_count)
    for index in programs.halves.shielded:
        saved_pieces[index] = [for_reading(x) for x in saved_pieces[index]]
    by_position = {output.position: x for output, x in zip(executable.node_outputs, cotangents)}
    given = [by_position[each.cotangent_of] for each in signature.cotangents if each.cotangent_of is not None]
    destinations = _wanted_gradients(signature, is_wanted)
    stored_by_hooks = [
        index
        for index, output in enumerate(signature.backward_outputs)
        if output.role is OutputRole.STORED_BY_HOOK
    ]

    try:
        with program_modes(random_key):
            variant = Variant(tuple(x is not None for x in given), (*destinations, *stored_by_hooks))
            present = [x for x in given if x is not None]

            def run(variant: Variant, terms: list[Pieces]) -> dict[int, Pieces]:
                return programs.run(
                    call_number, executable.resized, variant, saved_pieces, present, terms, checks
                )

            pieces = accumulation(variant, run) if accumulation else run(variant, [])
            # Joining may copy, so each output's pieces are freed as soon as they are joined.
            outputs = {index: executable.gradient_joiners[index](pieces.pop(index)) for index in list(pieces)}
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise explained(error, planned.plan, is_simulated=rank_count > 1) from None
        raise

    if writes and stored_by_hooks:
        executable.ranks.settle()
        writes.backward([outputs.get(index) for index in stored_by_hooks], not keeps_graph())
    gradients: Gradients = [None] * len(is_wanted)
    for index, destination in destinations.items():
        gradients[destination] = outputs.get(index)
    return gradients


def _take_pieces(saved: list[Tensor], value_count: int, rank_count: int) -> list[Pieces]:
    """Empties `saved`, and returns the pieces of the values that the program needs, which come first."""
    pieces = [saved[value * rank_count : (value + 1) * rank_count] for value in range(value_count)]
    saved.clear()
    return pieces


def _wanted_gradients(signature: Signature, is_wanted: Sequence[bool]) -> dict[int, int]:
    """For each wanted gradient, its index in `Signature.backward_outputs` and its index in `is_wanted`.

    The flags end with those of the call's last tensor. Under `vmap` they may begin before or after its first.
    """
    shift = len(is_wanted) - len(signature.call_tensors)
    wanted = {}
    for index, output in enumerate(signature.backward_outputs):
        if output.role is OutputRole.GRADIENT:
            assert output.input and output.input.call_index is not None
            destination = output.input.call_index + shift
            if destination >= 0 and is_wanted[destination]:
                wanted[index] = destination
    return wanted
