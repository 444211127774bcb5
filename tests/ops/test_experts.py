"""The ops for mixtures of experts, on each backend, against a loop over tokens in float64."""

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar.ops.experts import routing
from funcpar.ops.experts.gates import ALONE, HALVES, INTERLEAVED, Gate
from funcpar.ops.experts.layer import EXPERTS, experts
from funcpar.ops.experts.matmul import ROUTED_MATMUL, routed_matmul

TOKENS, EXPERT_COUNT, DEPTH, WIDTH = 9, 3, 20, 7
GATES = [
    Gate(),
    Gate("silu", INTERLEAVED, steepness=1.7, gate_max=0.5, up_min=-1.0, up_max=0.7, up_offset=1.0),
    Gate("gelu", HALVES, activated_max=0.4),
    Gate("gelu_tanh", ALONE),
    Gate("relu", INTERLEAVED),
    Gate("relu_squared", ALONE),
]
ROUTINGS = {
    "random": lambda: torch.randint(EXPERT_COUNT, (TOKENS, 2)),
    "all to one expert": lambda: torch.full((TOKENS, 3), 1, dtype=torch.int32),
    "some to no expert": lambda: torch.randint(-2, EXPERT_COUNT + 3, (2, TOKENS)).T,
    "all to no expert": lambda: torch.full((TOKENS, 1), 2**32),
}


def layer(ids, gate, transposed=False, has_bias=True):
    """Returns `x`, `weights`, `up`, `down` and any bias, in float64. The first two are not contiguous."""
    up, down = (
        torch.randn(EXPERT_COUNT, gate.parts * WIDTH, DEPTH) / 4,
        torch.randn(EXPERT_COUNT, DEPTH, WIDTH),
    )
    matrices = [each.mT.contiguous() if transposed else each for each in (up, down)]
    bias = [torch.randn(EXPERT_COUNT, gate.parts * WIDTH)] if has_bias else []
    tensors = torch.randn(DEPTH, len(ids)).T, torch.rand(ids.shape[::-1]).T, *matrices, *bias
    return [each.double() for each in tensors]


def both_passes(function, tensors, frozen=0):
    """Returns the result, and the gradients of all tensors but the last `frozen`."""
    learned = [each.detach().requires_grad_() for each in tensors[: len(tensors) - frozen]]
    y = function(*learned, *tensors[len(learned) :])
    cotangent = torch.arange(y.numel(), device=y.device).view(y.shape).cos()
    return y, *torch.autograd.grad(y, learned, cotangent.to(y.dtype))


def calling(function, ids, transposed=False, gate=GATES[0]):
    def call(x, weights, up, down, bias=None):
        return function(x, ids.to(x.device), weights, up, down, bias, transposed, gate)

    return call


def assert_agree(function, reference, tensors, device, dtype=torch.float32, frozen=0):
    tensors = [each.to(dtype) for each in tensors]
    expected = both_passes(reference, [each.double() for each in tensors], frozen)
    found = both_passes(function, [each.to(device) for each in tensors], frozen)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - theirs).norm() <= 4 * torch.finfo(dtype).eps * theirs.norm()


def test_the_references_follow_the_definitions():
    ids = ROUTINGS["random"]()
    x, weights, up, down, bias = layer(ids, Gate())
    for token, (choices, y) in enumerate(zip(ids, EXPERTS.reference(x, ids, weights, up, down, bias))):
        projected = up[choices] @ x[token]
        assert_close(ROUTED_MATMUL.reference(x[:, None], ids, up)[token], projected)
        gate, factor = (projected + bias[choices]).chunk(2, 1)
        assert_close(
            y, torch.einsum("k,kdf,kf->d", weights[token], down[choices], gate * gate.sigmoid() * factor)
        )


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: f"{gate.activation} {gate.arrangement}")
def test_each_gate(gate, device):
    ids, transposed = ROUTINGS["random"](), gate.arrangement == INTERLEAVED
    tensors = layer(ids, gate, transposed, has_bias=transposed)
    assert_agree(*(calling(f, ids, transposed, gate) for f in (experts, EXPERTS.reference)), tensors, device)


@pytest.mark.parametrize(
    ("name", "dtype", "frozen"),
    [
        ("all to one expert", torch.bfloat16, 0),
        ("some to no expert", torch.float16, 0),
        ("some to no expert", torch.float32, 3),
        ("all to no expert", torch.float32, 0),
    ],
)
def test_each_routing(name, dtype, frozen, device, monkeypatch):
    monkeypatch.setattr(routing, "CPU_BLOCK_ROWS", 8)
    ids = ROUTINGS[name]()
    functions = (calling(f, ids) for f in (experts, EXPERTS.reference))
    assert_agree(*functions, layer(ids, Gate()), device, dtype, frozen)


@pytest.mark.parametrize(("choices", "transposed"), [(1, False), (2, True)])
def test_routed_matmul(choices, transposed, device):
    ids = ROUTINGS["some to no expert"]()
    functions = (
        lambda x, matrices, f=f: f(x, ids.to(x.device), matrices, transposed)
        for f in (routed_matmul, ROUTED_MATMUL.reference)
    )
    matrices = torch.randn(EXPERT_COUNT, WIDTH, DEPTH)
    tensors = torch.randn(TOKENS, choices, 2 * DEPTH)[..., ::2], matrices.mT if transposed else matrices
    assert_agree(*functions, tensors, device)


def test_no_tokens_give_gradients_of_zero(device):
    ids = torch.zeros(0, 2, dtype=torch.int64)
    y, _, _, *dparameters = both_passes(
        calling(experts, ids), [x.float().to(device) for x in layer(ids, Gate())]
    )
    assert y.shape == (0, DEPTH) and not any(each.any() for each in dparameters)


def test_transforms():
    ids = ROUTINGS["some to no expert"]()
    x, *rest = tensors = layer(ids, GATES[1], transposed=True)

    def transformed(function):
        call = calling(function, ids, True, GATES[1])
        gradients = torch.func.grad(lambda *args: call(*args).sin().sum(), (0, 1, 2, 3, 4))
        penalty = torch.func.grad(lambda args: sum(each.square().sum() for each in gradients(*args)))
        return (
            penalty(tensors),
            torch.func.jvp(call, tuple(map(torch.clone, tensors)), tuple(each.cos() for each in tensors)),
            torch.vmap(lambda x: gradients(x, *rest))(torch.stack([x, -x])),
        )

    assert_close(transformed(experts), transformed(EXPERTS.reference))


def test_operands_that_do_not_fit_are_refused():
    ids = ROUTINGS["random"]()
    x, weights, up, down, _ = layer(ids, Gate())
    with pytest.raises(funcpar.Error, match=r"up must have shape \(3, 14, 20\)"):
        experts(x, ids, weights, up[:, :7], down)
    with pytest.raises(funcpar.Error, match="int32 or int64"):
        experts(x, weights, weights, up, down)
    with pytest.raises(funcpar.Error, match="parameters must be too"):
        experts(x.float(), ids, weights, up, down)
    with pytest.raises(funcpar.Error, match="do not fit"):
        routed_matmul(x[:, None], ids, down)


def test_flops_are_each_ranks_share():
    ids, mesh = torch.zeros(8, 2, dtype=torch.int64), funcpar.Mesh(a=2)
    args = torch.ones(8, 6), ids, torch.ones(8, 2), torch.ones(4, 20, 6), torch.ones(4, 6, 10), None, False
    whole, *split = funcpar.strategies(torch.ops.funcpar.experts, mesh, *args, *Gate())
    forward = 2 * ids.numel() * 3 * 6 * 10
    assert (whole.flops.forward, whole.flops.backward) == (forward, 2 * forward)
    assert [each.flops.forward for each in split] == [forward / 2] * 3
