"""Plain CPU code for the ops that only CUDA has, or that mean something else there.

Each takes its op's arguments, and gives its leading results. Attention's backward works from the output and
the log-sum-exp that it is given, as the kernels do, so a wrong piece of either gives wrong gradients.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def _for_each_query_head(x, query):
    return x.repeat_interleave(query.shape[1] // max(x.shape[1], 1), 1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query, key, bias, causal, scale, from_the_end=False):
    """Where there are more keys than queries, flash attention's causal mask lines their ends up."""
    scores = query @ _for_each_query_head(key, query).mT * _scale(query, scale)
    if bias is not None:
        scores = scores + bias
    if causal:
        diagonal = key.shape[2] - query.shape[2] if from_the_end else 0
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -math.inf)
    return scores


def _new_seed(dropout_p):
    return torch.randint(2**62, ()) if dropout_p else torch.zeros((), dtype=torch.int64)


def _dropped(x, dropout_p, seed):
    """The mask is not a card's, but like a card's it follows from the seed that forward hands to backward."""
    if not dropout_p:
        return x
    generator = torch.Generator().manual_seed(seed.flatten().tolist()[0])
    return x * (torch.rand(x.shape, generator=generator) >= dropout_p) / (1 - dropout_p)


def _attend(scores, value, dropout_p, seed):
    """A query that may see no key gets zeros."""
    log_sum = scores.logsumexp(-1).nan_to_num(neginf=0.0, nan=math.nan)
    weights = _dropped((scores - log_sum[..., None]).exp(), dropout_p, seed)
    return weights @ _for_each_query_head(value, scores), log_sum


def _gradients(grad, query, key, value, out, log_sum, scores, scale, dropout_p, seed):
    """Of the query, the key, the value and the scores."""
    weights = (scores - log_sum[..., None]).exp()
    dweights = _dropped(grad @ _for_each_query_head(value, query).mT, dropout_p, seed)
    dscores = weights * (dweights - (grad * out).sum(-1, keepdim=True))
    dquery = dscores @ _for_each_query_head(key, query) * _scale(query, scale)
    dkey, dvalue = dscores.mT @ query * _scale(query, scale), _dropped(weights, dropout_p, seed).mT @ grad
    dkey, dvalue = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (dkey, dvalue))
    return dquery, dkey, dvalue, dscores


def _flash(query, key, value, dropout_p, causal, debug, scale=None):
    scores, seed = _scores(query, key, None, causal, scale, from_the_end=True), _new_seed(dropout_p)
    return *_attend(scores, value, dropout_p, seed), None, None, None, None, seed.expand(2)


def _flash_backward(grad, query, key, value, out, log_sum, *rest, scale=None):
    dropout_p, causal, seed = rest[4:7]
    scores = _scores(query, key, None, causal, scale, from_the_end=True)
    return _gradients(grad, query, key, value, out, log_sum, scores, scale, dropout_p, seed)


def _efficient(query, key, value, bias, keeps_log_sum, dropout_p, causal, scale=None):
    seed = _new_seed(dropout_p)
    out, log_sum = _attend(_scores(query, key, bias, causal, scale), value, dropout_p, seed)
    return out, F.pad(log_sum, (0, -query.shape[2] % 32), value=math.inf), seed  # as the kernel pads it


def _efficient_backward(grad, query, key, value, bias, out, log_sum, *rest, scale=None):
    seed, _offset, dropout_p, _wanted, causal = rest
    scores = _scores(query, key, bias, causal, scale)
    log_sum = log_sum[..., : query.shape[2]]
    return _gradients(grad, query, key, value, out, log_sum, scores, scale, dropout_p, seed)


def _cudnn(query, key, value, bias, keeps_log_sum, dropout_p, causal, debug, scale=None):
    """cuDNN is not mocked, so this gives all the results, in their dtypes."""
    seed, offset = _new_seed(dropout_p), torch.zeros((), dtype=torch.int64)
    scores = _scores(query.float(), key.float(), bias, causal, scale)
    out, log_sum = _attend(scores, value.float(), dropout_p, seed)
    lengths = query.shape[2], key.shape[2]
    return out.to(query.dtype), log_sum[..., None], None, None, *lengths, seed, offset, None


def _cudnn_backward(grad, query, key, value, out, log_sum, seed, _offset, bias, *rest, scale=None):
    dropout_p, causal = rest[4:6]
    wide = [x.float() for x in (grad, query, key, value, out)]
    scores = _scores(wide[1], wide[2], bias, causal, scale)
    gradients = _gradients(*wide, log_sum[..., 0], scores, scale, dropout_p, seed)
    return tuple(x.to(query.dtype) for x in gradients[:3])


def _rms_norm(x, shape, weight, eps):
    dims = tuple(range(-len(shape), 0))
    inverse = (
        x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
    ).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    dims = tuple(range(-len(shape), 0))
    normal, scaled = x * inverse, grad * (1 if weight is None else weight)
    dx = inverse * (scaled - normal * (scaled * normal).mean(dims, keepdim=True))
    return dx, (grad * normal).reshape(-1, *shape).sum(0)


def _cudnn_batch_norm(x, weight, bias, *rest):
    return *torch.native_batch_norm(x, weight, bias, *rest), torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, grad, *rest):
    *saved, eps, _reserve = rest
    return aten.native_batch_norm_backward(grad, x, *saved, True, eps, [True] * 3)


def _log_sigmoid_backward(grad, x, _buffer):
    """CUDA keeps no buffer, and the CPU needs one."""
    return grad * torch.sigmoid(-x)


# The operands of 16-bit ops arrive in float32, so a request for a wider result has nothing left to do.
REFERENCES = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten._cudnn_rnn_flatten_weight.default: lambda *args: torch.empty(0),  # the weights stay apart
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    aten.histc.default: lambda x, *args: x.double().histc(*args),  # the CPU takes no integers
    aten._softmax.default: lambda x, dim, to_float: x.softmax(dim),
    aten._log_softmax.default: lambda x, dim, to_float: x.log_softmax(dim),
    aten.mm.dtype: lambda a, b, dtype: a @ b,
    aten.bmm.dtype: lambda a, b, dtype: a @ b,
    aten.addmm.dtype: lambda bias, a, b, dtype, **factors: torch.addmm(bias, a, b, **factors),
    aten.baddbmm.dtype: lambda bias, a, b, dtype, **factors: torch.baddbmm(bias, a, b, **factors),
}
