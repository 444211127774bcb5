"""A captured graph says what each of its inputs and outputs is."""

import torch
import torch.nn.functional as F

from funcpar.capture import Backward, capture
from funcpar.ir.signature import InputRole, OutputRole


def test_every_input_and_output_has_its_role_and_name():
    weight, state = torch.ones(3, requires_grad=True), {"last": torch.zeros(3)}

    def fn(x, count):
        count += 1
        state["last"] = state["last"] + x.detach()
        return {"y": F.dropout(x * weight, 0.5)}

    args = torch.ones(3), torch.zeros((), dtype=torch.long)
    graph = capture(fn, args, {}, names=["x", "count"], backward=Backward.ALWAYS).graph
    signature = graph.signature

    assert [(each.role, each.call_index) for each in signature.inputs] == [
        (InputRole.CLOSED_OVER, 0),
        (InputRole.CLOSED_OVER, 1),
        (InputRole.RANDOM_KEY, None),
        (InputRole.ARGUMENT, 2),
        (InputRole.ARGUMENT, 3),
        (InputRole.COTANGENT, None),
    ]
    update, returned, stored, gradient = signature.outputs
    assert len(graph.outputs) == 4
    assert (update.role, update.input.name) == (OutputRole.UPDATE, "count")
    assert (returned.role, returned.name) == (OutputRole.RETURNED, 'result["y"]')
    assert returned.requires_grad and not stored.requires_grad
    assert (stored.role, gradient.role) == (OutputRole.STORED, OutputRole.GRADIENT)
    assert {stored.input, gradient.input} == set(signature.closed_over)
    assert signature.cotangents[0].cotangent_of == returned.position
    assert graph.values[signature.random_key.position].dtype == torch.int64
