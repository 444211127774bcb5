"""Pure optimizers with `torch.optim`'s numbers and defaults.

    state = optimizer.init(params)
    params, state = optimizer.update(params, grads, state)

`params` is any pytree of tensors. Nothing is changed in place, and a gradient of None leaves its parameter
alone. `lr` may be a function of the step count: a 0-dim tensor, which is 0 in the first update.
"""

from funcpar.optim.clipping import clip_by_global_norm
from funcpar.optim.elementwise import SGD, AdamW, adamw, sgd
from funcpar.optim.orthogonal import muon
from funcpar.optim.schedules import warmup_cosine, warmup_linear

__all__ = ["adamw", "clip_by_global_norm", "muon", "sgd", "warmup_cosine", "warmup_linear"]

# Stored pickles look for the classes under these names.
_SGD = SGD
_AdamW = AdamW
