"""The function that `fixtures/plans_v1/checkpointed.json` and `fixtures/checkpointed_plan_v2.json` were made
for, when capture took a checkpoint for a plain call. A plan records lines of source, so leave them alone."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def loss(weights, x):
    for w, b in weights:
        x = F.gelu(checkpoint(lambda x, w, b: F.linear(x.sin(), w, b), x, w, b, use_reentrant=False))
    return x.square().mean()


def step(weights, x):
    return torch.func.grad(loss)(weights, x)


def arguments():
    return [(torch.randn(8, 8), torch.randn(8)) for _ in range(2)], torch.randn(16, 8)
