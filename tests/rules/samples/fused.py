import torch

import funcpar
from funcpar.ops.constraint import encode
from tests.rules.samples.tensors import index, t

aten = torch.ops.aten
fused = torch.ops.funcpar


def samples():
    key = funcpar.random.key(7)
    yield fused.bias_gelu.default, (t(3, 4, 6), t(6), "tanh")
    yield fused.bias_gelu_backward.default, (t(3, 4, 6), t(3, 4, 6), t(6), "none")
    yield fused.bias_dropout_add.default, (t(3, 4, 18), t(18), t(3, 4, 18), key, 0.4, 3)
    yield fused.bias_dropout_add.default, (t(21), None, None, key, 0.4, 3)
    yield fused.bias_dropout_add_backward.default, (t(3, 4, 18), key, 0.4, 3, torch.float64, torch.float64)
    for n_cols, n_bytes in (24, 3), (7, 1):
        yield fused.add_relu.default, (t(3, 2, n_cols), t(3, 2, n_cols))
        yield fused.add_relu_backward.default, (t(5, n_cols), index(128, 5, n_bytes).to(torch.uint8))
    for heads, mask, causal in [
        (4, None, True),
        (4, t(3, 1, 2, 5), False),
        (2, t(4, 2, 5) > 0, True),
        (1, t(2, 5) > 0, False),
    ]:
        args = t(3, 4, 2, 3), t(3, heads, 5, 3), t(3, heads, 5, 2), mask, key, 0.4, 3, causal, 0.5, None
        yield fused.attention.default, args
        results = fused.attention(*args)
        yield fused.attention_backward.default, (t(3, 4, 2, 2), *results, *args)
    yield from language_model_samples()
    yield fused.uniform.default, (key, [3, 4, 10], torch.float32, 2)
    state = t(4, 5), t(5, 4).t(), t(4, 5), t(4, 5).abs(), torch.tensor(3), t().abs()
    yield fused.adamw.default, (*state, 0.9, 0.99, 1e-8, 0.1)
    yield fused.derive_key.default, (key, torch.arange(5), 2)
    yield fused.constrain.default, (t(4, 5), encode(funcpar.P()))


def language_model_samples():
    x, settings = t(3, 4, 6), (1e-3, 1.0)
    yield fused.rms_norm.default, (x, t(6), *settings, torch.float64)
    yield fused.add_rms_norm.default, (x, t(3, 4, 6), None, *settings, torch.float64)
    yield fused.rms_norm_backward.default, (t(3, 4, 6), x, t(6), t(3, 4, 6), *settings)
    yield fused.rms_norm_input_backward.default, (t(3, 4, 6), x, None, None, *settings)
    yield fused.layer_norm.default, (x, t(6), t(6), 1e-3, torch.float64)
    yield fused.layer_norm_backward.default, (t(3, 4, 6), x, t(6), 1e-3)
    yield fused.swiglu.default, (t(3, 5), t(3, 5), "silu")
    yield fused.swiglu_backward.default, (t(3, 5), t(3, 5), t(3, 5), "gelu")
    yield fused.swiglu_of_halves.default, (t(3, 2, 5), "silu", False)
    yield fused.swiglu_of_halves_backward.default, (t(3, 5), t(3, 2, 5), "silu", True)
    rotation = 4, False, False, False, torch.float64
    yield fused.rope.default, (t(3, 2, 5, 6), t(3, 1, 5, 2), t(3, 1, 5, 2), *rotation)
    for heads in 4, 3:
        yield (
            fused.rope_pair.default,
            (t(3, heads, 5, 4), t(3, 2, 5, 4), t(1, 1, 5, 4), t(1, 1, 5, 4), *rotation),
        )
    logits, target = t(3, 4, 5), index(5, 3, 4)
    yield fused.logit_summary.default, (logits, target, 2.0)
    summary = fused.logit_summary(logits, target, None)
    yield fused.logit_summary_backward.default, (logits, target, summary, t(4, 3, 4), None)
