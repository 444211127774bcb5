"""The functions for which funcpar 0.1 wrote the plans in fixtures/plans_v1. Their lines must not change.

Each gives a function and its arguments. A plan names its source lines, by which it is told from another's.
"""

from pathlib import Path

import torch
import torch.nn.functional as F

from funcpar import Mesh, P

FOLDER = Path(__file__).parent / "fixtures" / "plans_v1"
MESH = Mesh(data=2, model=2, hardware="h100")
IN_SPECS = {
    "decoder": (P("model"), P("data")),
    "attention_with_dropout": (P("data", "model"), P("data"), P(None, "model")),
    "autocast_step": (P("data"), P("data")),
    "masked_attention_on_cuda": (P("data"), P(None, "model")),
}
"""What the plans were made with. The modules had `param_specs=P("model")` and `in_specs=P("data")`."""


def decoder():
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config)

    def logits(params, tokens):
        return torch.func.functional_call(model, params, (tokens,), {"use_cache": False}).logits

    return logits, ({name: p.detach() for name, p in model.named_parameters()}, torch.randint(32, (4, 6)))


def attention_with_dropout():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True).sum()

    return torch.func.grad(attend), tuple(torch.randn(4, 2, 6, 8) for _ in range(3))


def autocast_step():
    def loss(weights, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = torch.relu(x @ weights[0])
            return (hidden @ weights[1]).float().square().mean()

    def step(weights, x):
        grads = torch.func.grad(loss)(weights, x)
        return [weight - 0.1 * grad for weight, grad in zip(weights, grads)]

    return step, ([torch.randn(8, 12) / 4, torch.randn(12, 8) / 4], torch.randn(64, 8))


def masked_attention_on_cuda():
    def attend(x, weight):
        q = (x @ weight).view(4, 16, 2, 16).transpose(1, 2)
        positions = torch.arange(16, device=x.device)
        mask = positions[:, None] >= positions
        return F.scaled_dot_product_attention(q, q, q, mask)

    options = {"device": "cuda", "dtype": torch.bfloat16}
    return attend, (torch.randn(4, 16, 32, **options), torch.randn(32, 32, **options) / 8)


def encoder_layer():
    return torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), (torch.randn(4, 6, 8),)


class Router(torch.nn.Module):
    """Stores a loss and a gradient, which funcpar 0.1 left out of the graph, and rebinds a buffer."""

    def __init__(self):
        super().__init__()
        self.gate, self.balance, self.gradients = torch.nn.Linear(8, 6), None, []
        self.register_buffer("load", torch.zeros(6))

    def forward(self, x):
        weights = self.gate(x).softmax(-1)
        weights.register_hook(self.gradients.append)
        self.balance = weights.mean(0).square().sum()
        self.load = 0.5 * self.load + weights.detach().sum(0)
        return weights.cumsum(-1)


def router():
    return Router(), (torch.randn(4, 8),)
