import torch

from funcpar.ops import efficient_attention
from tests.rules.samples.tensors import t

aten = torch.ops.aten


def samples():
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    cases = (4, True, None), (2, True, padding(6)), (2, False, t(3, 1, 6, 6)), (1, False, t(6, 6))
    for heads, causal, mask in cases:
        q, k, v = t(3, 4, 6, 2), t(3, heads, 6, 2), t(3, heads, 6, 2)
        yield forward, (q, k, v, 0.0, causal), {"attn_mask": mask}
        saved = forward(q, k, v, 0.0, causal, attn_mask=mask)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        yield backward, (t(3, 4, 6, 2), q, k, v, *saved, 0.0, causal), {"attn_mask": mask}
    yield from cuda_samples("meta")
    yield from causal_cuda_samples("meta")


def padding(length):
    """Hides whole blocks of keys: on the left, on the right, and in the middle."""
    mask = t(3, 1, 1, length)
    mask[0, ..., :4] = mask[1, ..., 2:] = mask[2, ..., 1:5] = -torch.inf
    return mask


def causal_cuda_samples(device):
    q, k, v, grad, row = (x.to(device, torch.bfloat16) for x in (*t(4, 3, 1, 6, 8), padding(6)))
    forward, backward = _pair("flash")
    out, lse, *sequences, seed, offset, _ = forward(q, k, v, 0.0, True)
    yield forward, (q, k, v, 0.0, True)
    yield backward, (grad, q, k, v, out, lse, *sequences, 0.0, True, seed, offset)
    forward, backward = _pair("cudnn")
    out, lse, *sequences, seed, offset, _ = forward(q, k, v, row, True, 0.0, True)
    yield forward, (q, k, v, row, True, 0.0, True)
    yield backward, (grad, q, k, v, out, lse, seed, offset, row, *sequences, 0.0, True)
    q, k, v, grad, row = (x.float() for x in (q, k, v, grad, row))
    kernels = (
        (*_pair("efficient"), None, ()),
        (efficient_attention.forward_op, efficient_attention.backward_op, row, (0.5,)),
    )
    for forward, backward, bias, scale in kernels:
        for causal in True, False:
            args = q, k, v, bias, True, 0.0, causal, *scale
            yield forward, args
            yield (
                backward,
                (grad, q, k, v, bias, *forward(*args), 0.0, [True, True, True, False], causal, *scale),
            )


def cuda_samples(device):
    """The CUDA kernels. On meta tensors only the pieces' shapes are checked."""
    q, kv, mask, row = (
        t(*shape).to(device, torch.float16)
        for shape in [(3, 4, 16, 8), (3, 2, 32, 8), (3, 4, 16, 32), (3, 1, 1, 29)]
    )
    forward, backward = _pair("flash")
    out, lse, *sequences, seed, offset, _ = forward(q, kv, kv)
    yield forward, (q, kv, kv)
    yield backward, (q, q, kv, kv, out, lse, *sequences, 0.0, False, seed, offset)
    forward, backward = _pair("cudnn")
    out, lse, *sequences, seed, offset, _ = forward(q, kv, kv, mask, True)
    yield forward, (q, kv, kv, mask, True)
    yield backward, (q, q, kv, kv, out, lse, seed, offset, mask, *sequences, 0.0, False)
    forward, backward = _pair("efficient")
    kv = kv.repeat(1, 2, 1, 1)
    yield forward, (q, kv, kv, None, True)
    yield backward, (q, q, kv, kv, None, *forward(q, kv, kv, None, True), 0.0, [True, True, True, False])
    forward, backward, kv = efficient_attention.forward_op, efficient_attention.backward_op, kv[:, :, :29]
    for bias in row, mask[..., :29].contiguous():
        args = q, kv, kv, bias, True, 0.0, False, 0.5
        yield forward, args
        yield backward, (q, q, kv, kv, bias, *forward(*args), 0.0, [True] * 4, False, 0.5)


def _pair(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"
    return getattr(aten, name).default, getattr(aten, f"{name}_backward").default
