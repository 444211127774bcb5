import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from funcpar import random
from funcpar.lower.bindings import BINDINGS

X = torch.arange(1.0, 10).view(3, 3)
CALLS = {
    "add": ((X, 2), {"alpha": 3}),
    "addmm": ((X[0], X, X), {"beta": 2}),
    "bmm": ((X[None], X[None]), {}),
    "cat": (([X, X], 1), {}),
    "clone": ((X.T,), {"memory_format": torch.contiguous_format}),
    "div": ((X, 2), {}),
    "mm": ((X, X), {}),
    "mul": ((X, X), {}),
    "native_layer_norm": ((X, [3], X[0], None, 1e-5), {}),
    "neg": ((X,), {}),
    "permute": ((X, [1, 0]), {}),
    "reshape": ((X.T, [9]), {}),
    "rsqrt": ((X,), {}),
    "select": ((X, 1, -1), {}),
    "sub": ((X, 0.5), {}),
    "t": ((X,), {}),
    "transpose": ((X, 0, 1), {}),
    "unsqueeze": ((X, 1), {}),
}


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(repr((op, args, kwargs)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", BINDINGS, ids=str)
def test_a_binding_dispatches_the_same_call_as_its_op(op):
    args, kwargs = CALLS[op.overloadpacket.__name__]
    seen = []
    for function in (op, BINDINGS[op]):
        out = {"out": torch.zeros(3, 3)} if op.name().endswith(".out") else {}
        with Dispatched() as mode:
            function(*args, **kwargs, **out)
        seen.append(mode.calls)
    assert seen[0] == seen[1] != []


def test_a_seed_from_the_host_is_the_folded_key():
    key = random.key(2**63 + 12345)
    for number in (0, 7, 2**40):
        assert list(random.fold_in_words(tuple(key.tolist()), number)) == random.fold_in(key, number).tolist()
