"""Says in which operands an op is linear, up to rounding, so that scaling those scales its results.

A rule's `linear` says less. It names only the operands that may be partial sums without any loss of accuracy.
"""

from funcpar.rules.binding import Bound
from funcpar.rules.notation import Call, metas_in

_GROUPS = {
    "aten::_to_copy": ["self"],
    "aten::addmm": ["self mat1", "self mat2"],
    "aten::gather": ["self"],
    "aten::index": ["self"],
    "aten::index_add": ["self source"],
    "aten::index_put": ["self values"],
    "aten::index_select": ["self"],
    "aten::mul": ["self", "other"],
    "aten::scatter_add": ["self src"],
    "aten::where": ["self other"],
    "funcpar::bias_dropout_add": ["x bias residual"],
    "funcpar::cross_entropy_backward": ["scale hit"],
    "funcpar::rope": ["x"],
    "funcpar::rope_pair": ["q k"],
}
"""Each group of parameters in which an op is linear together, by the name that its overloads share."""
_OTHER_GRADIENTS = ("addend", "sums")


def proportional_groups(bound: Bound) -> list[frozenset[int]]:
    """Returns each set of operands, by position, in which the op is known to be linear."""
    call = bound.call
    operand_names = [name for name, value in call.arguments.items() for _ in metas_in(value)]
    groups = list(bound.linear)
    for names in map(str.split, _groups_of(call)):
        has_number = any(isinstance(call.arguments[name], int | float) for name in names)
        if not has_number:
            groups.append(frozenset(index for index, name in enumerate(operand_names) if name in names))
    return groups


def _groups_of(call: Call) -> list[str]:
    name, _, _ = call.op.name().partition(".")
    if name in _GROUPS:
        return _GROUPS[name]
    if name == "aten::div":
        return [] if call.arguments.get("rounding_mode") else ["self"]
    if call.op.name() == "aten::scatter.src":
        return ["self src"]
    if name == "aten::masked_fill":
        return ["self"] if call.value == 0 else []
    if "_backward" in name:
        gradients = [each for each in call.arguments if each.startswith("grad") or each in _OTHER_GRADIENTS]
        return [" ".join(gradients)]
    return []
