import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import funcpar


def meta(*shape, grad=False, dtype=torch.float32):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=grad)


def shapes(tensors):
    assert all(x.is_meta for x in tensors)
    return [tuple(x.shape) for x in tensors]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.BatchNorm1d, (8, 6)),
        (nn.BatchNorm1d, (8, 6, 5)),
        (nn.BatchNorm2d, (8, 6, 5, 3)),
        (nn.BatchNorm3d, (8, 6, 5, 3, 2)),
    ],
)
def test_batch_norm(kind, shape, training, affine, grad):
    x = meta(*shape, grad=grad)
    found = funcpar.profile(kind(6, affine=affine).train(training), x)
    flops = (
        x.numel() * {(True, True): 5, (True, False): 4, (False, True): 2, (False, False): 1}[training, affine]
    )
    stats, parameters = 2 * 6 * 4, 2 * 6 * 4 * affine
    for each in (found, *found.ops):
        assert each.flops == (flops, flops, 2 * flops)
        assert each.memory.forward == (2 * x.nbytes + stats, parameters, 0, stats)
        assert each.memory.backward == (x.nbytes, parameters, stats, stats)
        assert each.memory.total == (3 * x.nbytes + stats, 2 * parameters, stats, stats)
        assert list(map(shapes, each.saved)) == [[shape], [(6,), (6,)], [shape]]


def test_batch_norm_with_a_cumulative_average():
    found, usual = (funcpar.profile(nn.BatchNorm1d(6, momentum=m), meta(8, 6)) for m in (None, 0.1))
    assert (found.flops, found.memory) == (usual.flops, usual.memory)


def counted(fn, *args):
    with FlopCounterMode(display=False) as forward:
        y = fn(*args)
    with FlopCounterMode(display=False) as backward:
        y.backward(torch.ones_like(y))
    return forward.get_total_flops(), backward.get_total_flops()


PRODUCTS = {
    "linear": (nn.Linear(5, 7), (3, 5)),
    "linear on sequences": (nn.Linear(5, 7), (2, 3, 5)),
    "linear without bias": (nn.Linear(5, 7, bias=False), (2, 3, 5)),
    "conv1d": (nn.Conv1d(4, 6, 3, dilation=2), (2, 4, 11)),
    "conv2d": (nn.Conv2d(4, 6, 3, stride=2, padding=1), (2, 4, 9, 8)),
    "conv3d": (nn.Conv3d(2, 3, 2, bias=False), (2, 2, 4, 5, 6)),
    "grouped": (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 7, 7)),
    "depthwise": (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 7, 7)),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
    "transposed in groups": (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_layers_count_as_flop_counter_does(name, grad):
    layer, shape = PRODUCTS[name]
    x = torch.randn(shape, requires_grad=grad)
    assert funcpar.profile(layer, x).flops[:2] == counted(layer, x)


@pytest.mark.parametrize("flags", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("fn", "left", "right"),
    [
        (torch.mm, (3, 4), (4, 5)),
        (torch.bmm, (2, 3, 4), (2, 4, 5)),
        (lambda a, b: a.transpose(1, 2) @ b, (2, 3, 6, 4), (2, 6, 4, 5)),
        (lambda a, b: torch.einsum("bhqd,bkd->bhqk", a, b), (2, 3, 6, 4), (2, 5, 4)),
        (lambda a, b: torch.baddbmm(b[:, :1], a, b, beta=2, alpha=3), (2, 3, 4), (2, 4, 5)),
        (F.conv1d, (2, 4, 9), (6, 4, 3)),
    ],
)
def test_products_count_as_flop_counter_does(fn, left, right, flags):
    args = [torch.randn(shape, requires_grad=flag) for shape, flag in zip((left, right), flags)]
    found = funcpar.profile(fn, *args)
    products = [op.flops for op in found.ops if "slice" not in op.name]
    assert (sum(f.forward for f in products), sum(f.backward for f in products)) == counted(fn, *args)


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_counts_as_flop_counter_does(key_heads):
    q, kv = meta(2, 4, 6, 8, grad=True), meta(2, key_heads, 10, 8, grad=True)
    found = funcpar.profile(F.scaled_dot_product_attention, q, kv, kv, enable_gqa=True)
    full = (2, 4, 10, 8)
    assert found.flops.forward == sdpa_flop_count(q.shape, full, full)
    assert found.flops.backward == sdpa_backward_flop_count(q.shape, q.shape, full, full)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))


def test_a_tensor_that_two_ops_share_counts_once():
    found = funcpar.profile(mlp(), meta(3, 5, 4))
    x, hidden, y = 60 * 4, 90 * 4, 30 * 4
    assert [op.memory.forward.activation for op in found.ops] == [x + hidden, 2 * hidden, hidden + y]
    assert found.memory.forward == (x + 2 * hidden + y, (30 + 14) * 4, 0, 0)
    assert found.memory.backward == (2 * hidden, (30 + 14) * 4, 0, 0)
    # ReLU keeps its result, so nothing keeps the first layer's.
    assert list(map(shapes, found.saved)) == [[(3, 5, 4)], [(3, 5, 6)], [(3, 5, 2)]]
    assert list(map(shapes, found.modules["1"].saved)) == [[], [], [(3, 5, 6)]]
    assert found.flops == (720 + 90 + 360, 720 + 90 + 2 * 360, 2700)


def test_an_op_in_place_makes_no_new_activation():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True))
    found = funcpar.profile(model, meta(3, 4))
    assert found.memory.forward.activation == (12 + 18) * 4
    assert found.modules["1"].flops == (18, 18, 36)
    assert "No rule" not in str(found)


def test_tied_weights_count_once_in_the_sum_and_in_each_module():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    found = funcpar.profile(model, meta(3, dtype=torch.int64))
    for each in (found, *found.modules.values()):
        assert each.memory.forward.parameter == each.memory.backward.parameter == 160


def test_frozen_parameters_get_no_gradient():
    model = mlp()
    model[0].requires_grad_(False)
    found = funcpar.profile(model, meta(3, 4))
    assert [each.flops.backward for each in found.modules.values()] == [0, 0, 2 * 3 * 6 * 2]
    assert found.memory.backward == (0, 14 * 4, 0, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_there_is_no_backward_without_grad_mode(mode):
    model = mlp()
    with mode():
        found = funcpar.profile(model, meta(3, 4))
    assert found.flops == (144 + 18 + 72, 0, 234)
    assert found.memory.backward == (0, 0, 0, 0)
    assert list(map(shapes, found.saved)) == [[], [], [(3, 2)]]


def test_every_argument_gets_a_gradient_if_none_asks_for_one():
    assert funcpar.profile(torch.mm, meta(3, 4), meta(4, 5)).flops == (120, 240, 360)
    assert funcpar.profile(torch.relu_, meta(3, 4)).flops == (12, 12, 24)
    assert funcpar.profile(torch.igamma, meta(3), meta(3)).flops == (3, 0, 3)  # it has no derivative


def test_unused_results_and_backward_scratch_are_temp():
    x = meta(3, 4, grad=True)
    with torch.no_grad():
        assert funcpar.profile(lambda x: x.max(1).values, x).memory.forward == (48 + 12, 0, 3 * 8, 0)
    # The gradient of sin is `grad * cos(x)`.
    assert funcpar.profile(torch.sin, x).memory.backward == (48, 0, 48, 0)


def test_a_step_that_takes_its_own_gradients():
    model, x = mlp(), meta(3, 4)
    params = {name: p.detach() for name, p in model.named_parameters()}
    grads = torch.func.grad(lambda params, x: torch.func.functional_call(model, params, x).sum())
    found, plain = funcpar.profile(grads, params, x), funcpar.profile(model, x)
    for name, expected in plain.modules.items():
        assert found.modules[f"Sequential.{name}"].flops == expected.flops
        assert found.modules[f"Sequential.{name}"].memory == expected.memory


def test_a_step_that_calls_backward():
    model, x = mlp(), meta(3, 4)
    found = funcpar.profile(lambda x: model(x).sum().backward(), x)
    assert found.modules["Sequential"].flops == funcpar.profile(model, x).flops
    assert model[0].weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_trades_saved_tensors_for_flops(reentrant):
    model, x = mlp().append(nn.Tanh()), meta(3, 4, grad=True)
    plain = funcpar.profile(model, x)
    found = funcpar.profile(lambda x: checkpoint(model, x, use_reentrant=reentrant), x)
    assert found.flops.forward == plain.flops.forward
    assert found.flops.backward == pytest.approx(plain.flops.total, abs=3 * (6 + 2))  # the biases' sums
    assert (shapes(plain.saved.buffers), found.saved.buffers) == ([(3, 6)], [])


def test_a_recurrent_layer_counts_its_matmuls():
    found = funcpar.profile(nn.LSTM(4, 6), meta(3, 2, 4))
    assert sum(op.flops.forward for op in found.ops if "mm" in op.name) == 2 * (3 * 2) * (4 + 6) * (4 * 6)


def test_a_custom_function_is_charged_its_own_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0]

    found = funcpar.profile(lambda x: Square.apply(x.neg()).neg(), meta(4, 4, grad=True))
    assert [op.flops[:2] for op in found.ops] == [(16, 16), (16, 128), (16, 16)]


def test_autocast_halves_the_activations():
    with torch.autocast("cpu", torch.bfloat16):
        found = funcpar.profile(nn.Linear(4, 6), torch.ones(3, 4))
    assert found.flops.forward == 144
    assert [x.dtype for x in found.saved.outputs] == [torch.bfloat16]


def test_nothing_runs_and_nothing_changes():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    x, random = torch.randn(3, 4), torch.get_rng_state()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    funcpar.profile(model, x)
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert torch.equal(torch.get_rng_state(), random)
    assert model[0].weight.grad is None
    with torch.device("meta"):
        huge = nn.Linear(2**20, 2**20)
    assert funcpar.profile(huge, meta(2**20, 2**20)).flops.forward == 2**61


def test_the_model_is_profiled_as_written():
    found = funcpar.profile(nn.Sequential(nn.Linear(4, 6), nn.GELU()), meta(3, 4))
    assert [op.name for op in found.ops] == ["aten.addmm.default", "aten.gelu.default"]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.unused = nn.Linear(8, 8)

    def forward(self, x, scale=1):
        for layer in self.layers:
            x = layer(x)
        return {"y": x * scale}


def test_the_table_is_by_submodule_and_folds_repeats():
    found = funcpar.profile(Stack(), meta(32, 8), scale=2)
    assert found.modules["layers"].flops.forward == found.flops.forward - 256
    assert list(found.modules["layers.1"].modules) == ["layers.1.0", "layers.1.1"]
    lines = str(found).splitlines()
    assert lines[0].split() == ["forward", "backward", "activation", "parameter", "buffer", "saved"]
    assert [line[:29].rstrip() for line in lines[1:]] == [
        "Stack",
        "  layers (ModuleList)",
        "    0 (Sequential)",
        "      0 (Linear)",
        "      1 (Tanh)",
        "    1..3, each (Sequential)",
        "      0 (Linear)",
        "      1 (Tanh)",
    ]
    assert " ".join(lines[-2][29:].split()) == "4.1 kFLOP 8.19 kFLOP 2 KiB 288 B 0 B 2 KiB"


def test_the_table_names_ops_without_a_rule():
    assert (
        "aten.linalg_matrix_exp.default"
        in str(funcpar.profile(torch.matrix_exp, meta(3, 3))).split("No rule")[1]
    )


def test_whole_models_agree_with_flop_counter():
    from torchvision.models import resnet18
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, use_cache=False, attn_implementation="eager"
    )
    gpt, resnet = GPT2LMHeadModel(config), resnet18()
    cases = [
        (gpt, lambda ids: gpt(ids).logits, torch.randint(50, (2, 8))),
        (resnet, resnet, torch.randn(2, 3, 32, 32)),
    ]
    for model, fn, x in cases:
        found = funcpar.profile(model, x)
        products = [
            op.flops for op in found.ops if op.name.split(".")[1] in ("mm", "addmm", "bmm", "convolution")
        ]
        assert (sum(f.forward for f in products), sum(f.backward for f in products)) == counted(fn, x)
        weights = sum(p.nbytes for p in model.parameters())
        assert found.memory.forward.parameter == found.memory.backward.parameter == weights


def test_saved_is_what_autograd_saves():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 5),
    )
    x, storages = torch.randn(2, 3, 8, 8), {}

    def pack(saved):
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        y = model(x)
    state = {each.data_ptr() for each in model.state_dict().values()}
    expected = sorted([y.nbytes, *(size for pointer, size in storages.items() if pointer not in state)])
    assert sorted(each.nbytes for group in funcpar.profile(model, x).saved for each in group) == expected


def test_a_sharded_function_is_profiled_as_the_plain_one():
    sharded = funcpar.shard(torch.mm, funcpar.Mesh(data=2))
    assert funcpar.profile(sharded, meta(3, 4), meta(4, 5)).flops.forward == 2 * 3 * 4 * 5


def test_errors_name_the_cause_and_leave_no_hook_behind():
    class Branchy(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(funcpar.Error, match="takes a function or a module"):
        funcpar.profile(meta(3), meta(3))
    with pytest.raises(funcpar.Error, match=r"x\.sum\(\) > 0"):
        funcpar.profile(Branchy(), meta(3))
    assert not nn.modules.module._global_forward_pre_hooks and not nn.modules.module._global_forward_hooks


def test_a_function_that_seeds_leaves_the_generator_alone():
    def seeding(x):
        torch.manual_seed(123)
        return x.sin()

    before = torch.get_rng_state()
    funcpar.profile(seeding, meta(3))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_transformers_mask_is_not_read():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    x, mask = meta(2, 5, 8), meta(5, 5)
    found, told = (funcpar.profile(encoder, x, mask=mask, is_causal=hint) for hint in (None, False))
    assert found.flops == told.flops
