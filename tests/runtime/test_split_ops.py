"""Ops on the DTensors that funcpar hands out, against the same ops on plain tensors."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcpar
from funcpar import Mesh, P, Strided
from tests.ranks import run_on_ranks
from tests.runtime.split_tensors import assert_same, failures_of, split

# Each takes `w`, which is split, and `p`, a plain tensor of the same shape, 6 x 4.
READS = [
    "w.sum().item(), float(w.mean()), int(w.gt(0).sum()), bool(w.gt(9).any()), complex(w.prod())",
    "w.norm().item(), w.norm(1), w.norm(0), w.norm(3), w.norm(torch.inf), w.norm(-torch.inf), w.norm(-2)",
    "w.norm(dim=0), w.norm(dim=1, keepdim=True), torch.linalg.vector_norm(w, keepdim=True), w[:1].norm()",
    "w.max(), w.min(), w.argmax(), w.argmin(0), w.max(1), w.std(), w.var(0), w.median(), w.aminmax()",
    "w.mean(0), w.mean(1), w.sum(0), w.logsumexp(0), w.cumsum(0), w.amax(1), w.count_nonzero(), w.all()",
    "w.tolist(), w[2, 1].item(), w.cpu().float().numpy().tolist(), np.asarray(w.float()).tolist()",
    "f'{w.max():.3f}', f'{w.min()}', str(w.max()), '%.2f' % w.max(), list(range(w.argmax()))",
    "torch.equal(w, p), torch.equal(w, w.clone()), torch.allclose(w, w + 1e-9), torch.allclose(p, w)",
    "list(w), list(w.t()), len(w), w[3, 2] in w, [x.item() for x in w[1]], list(reversed(w))",
    "torch.stack([w.norm(), w[0].norm(), p.norm()]).norm(), torch.tensor([w.max(), w.min()])",
    "torch._foreach_norm([w, p, w[0], w.double(), w.t()]), torch._foreach_max([w, p])",
    "w + p, p - w, w * p[0], w / p[:, :1], torch.where(p > 0, w, p), w.argmax(-1) == p.argmax(-1)",
    "w + w[0], w * w.sum(1, keepdim=True), w[:4] + w[:4].t(), w[None] + p[:, None], w[:1] + p",
    "w @ p.t(), p @ w.t(), w.t() @ w, F.linear(p, w, p[:, 0]), torch.einsum('ij,ij->j', w, p)",
    "torch.cat([w, p]), torch.cat([p, w], 1), torch.stack([w, w]), w.repeat(2, 3), w.flip(0), w.roll(1)",
    "w.view(-1), w.view(4, 6), w.view(3, 2, 2, 2), w.t().reshape(-1), w.chunk(2), w.split([1, 3], 1)",
    "w[1:5:2], w[:, -1], w[p > 0], p[w > 0], w[[0, 5, 5]], w[..., None].expand(6, 4, 2), w.diagonal()",
    "w.nonzero(), w.gt(0).long().unique(return_counts=True), w.sort(0), w.topk(2), w.as_strided([3], [5], 1)",
    "torch._weight_norm(w, p[:, :1]), torch.linalg.svdvals(w.float()), torch.linalg.pinv(w.double())",
    "F.cross_entropy(w, torch.tensor([0, 3, -100, 1, 2, 2])), w.softmax(0), w.log_softmax(1)",
    "F.embedding(torch.tensor([5, 0]), w), F.layer_norm(w, [4]), F.mse_loss(w, p), F.normalize(w, dim=0)",
    "w.new_zeros(2, 3), w.new_ones(6, 4), torch.full_like(w, 2), w.to(torch.int32), w.t().contiguous()",
    "torch.as_tensor(w), torch.asarray(w, copy=True), w.type(torch.DoubleTensor), w.new_tensor(2)",
    "p[w[0].argmax()], p[: w[0].argmax()], torch.full((2,), w.max()), p.add(p, alpha=w.max())",
    "torch.tensor([w.argmax(), w.argmin()]), torch.tensor([w.max() > 0]), np.mean([w.max().float(), 1.0])",
    "w.to_sparse().to_dense(), copy.deepcopy(w), copy.copy(w), copy.deepcopy(w[1])",
    "(z := torch.complex(w.float(), p.float())).conj() * z, z.conj().imag, z.mH @ z, z.conj()[1], z.norm()",
]
WRITES = [
    "w.data[0].zero_()",
    "w[5] = 0; w[:, 1] = p[:, 0]; w[1, 2] = 7; w[-2:] = p[:2]; w[0] += 1; w[2] = w[3]",
    "w.data.copy_(p)",
    "w.copy_(p[0]); w.add_(p); w.lerp_(p, 0.25); w.clamp_(min=p[1]); w.addcmul_(p, w)",
    "w.data = p.clone()",
    "w.data = w.data.flip(0) * 2; w.data = w.data.double()",
    "w.data = torch.cat([w.data, p]); w[7] = 1",
    "w[w > 0] = 0; w[p > 0] = p[p > 0]; w.masked_fill_(p < -1, 3)",
    "w[[0, 4], [1, 3]] = 2; w.index_put_((torch.tensor([1, 1]),), p[:2], accumulate=True)",
    "w.index_fill_(0, torch.tensor([4]), 1); w.index_add_(1, torch.tensor([3]), p[:, :1]); w.tril_(1)",
    "w.t()[1:][0].view(2, 3)[1].fill_(9); w.view(-1)[::5].neg_(); w.diagonal().zero_()",
    "w.fill_diagonal_(2); w.narrow(0, 2, 3).mul_(2); w.chunk(2, 1)[1].zero_(); w.unflatten(0, (2, 3))[1] = 1",
    "for i, row in enumerate(w): row.fill_(i)",
    "row = w[4]; w.add_(1); p[0] = row; w.data.mul_(2); p[1] = row.tolist()[0]",
    "row, column = w[1], w[:, 2]; row.fill_(3); column.add_(1); row.mul_(2); p[:, 0] = column",
    "row = w[1]; torch._foreach_add_([w], 1); torch._foreach_mul_([row], 2)",
    "torch._foreach_mul_([w.data[0, :3], w.data[1, :2], w[:, 3]], 2)",
    "first, second = w[2], w[3]; first.zero_(); second.add_(w[2] + 1)",
    "wide = w[None].expand(3, 6, 4)[:, 1]; w[1] = 5; p[:3] = wide; wide[0, 0] = 1",
    "p.copy_(w); p.add_(w); p[0] = w[5]; p[w > 0] = 0; p.addmm_(w, w[:4])",
    "torch.add(w, p, out=w); torch.mul(w, 2, out=p); torch.mm(p, p[:4], out=w); torch.sum(p, 0, out=w[0])",
    "out = w.new_empty(0); torch.neg(w, out=out); p.copy_(out)",
    "torch._foreach_lerp_([p, w], [w * 2, p * 3], 0.5); torch._foreach_copy_([w[0]], [p[1]])",
    "torch._foreach_addcdiv_([w, p], [p[0] + 1, w[0] + 1], [p.exp(), p.exp()], torch.tensor([1.0, 2.0]))",
    "torch._fused_sgd_([w], [p.clone()], [], **SGD); torch._fused_sgd_([p], [w], [], **SGD)",
    "torch._fused_sgd_([w, w * 2], [w.sin(), w.cos()], [p, p * 2], **SGD | {'momentum': 0.9})",
    "w.add_(p.to_sparse())",
    "w.t_(); w.unsqueeze_(0); w[0, 1] = 0; w.squeeze_()",
    "F.batch_norm(w, p[0], p[1].abs_(), training=True); F.batch_norm(p, w[0], w[1].abs_(), training=True)",
    "nn.init.eye_(w); nn.init.constant_(w[1], 2); nn.init.ones_(w[:, 0])",
    "nn.init.dirac_(w.view(3, 2, 4)[1:])",
    "nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([w]).flip(0), [w])",
    "with torch.inference_mode(): w.reshape(-1)[3] = 1; w.t()[1].contiguous().zero_(); p.copy_(w.to(p))",
]
DRAWS = [
    "nn.init.kaiming_uniform_(w)",
    "nn.init.normal_(w); nn.init.uniform_(w[1]); nn.init.xavier_normal_(w.t()[:2])",
    "nn.init.trunc_normal_(w, a=-1, b=1)",
    "w.copy_(nn.init.orthogonal_(w.float()))",
    "w.bernoulli_(0.5); w.add_(torch.randn_like(w)); p.copy_(torch.rand_like(w)); w[0].exponential_()",
    "w.copy_(F.dropout(w)); w[:, :1] = torch.multinomial(w.float().exp(), 1)",
    "w.normal_(generator=torch.Generator().manual_seed(torch.initial_seed()))",
]
LOSSES = [
    "(w * p).sum() + 0.1 * w.square().sum() + p.norm() * w.norm()",
    "F.cross_entropy(w * p.exp(), torch.tensor([0, 3, -100, 1, 2, 2]), label_smoothing=0.1)",
    "(p @ w.t()).tanh().mean() + w[1].sum() * p[0, 0] + w.view(-1)[3:9].prod()",
    "p.clone().mul_(w).add_(w[0]).square().sum()",
    "(h := w * 2)[1].mul_(p[1]).sum() + h.square().sum()",
    "(h := p * 2)[1].mul_(w[1]).sum() + h.square().sum()",
    "funcpar.gather(w * p).square().sum() + w.max()",
    "torch.autograd.grad((w * p).sin().sum(), p, create_graph=True)[0].square().sum()",
]
NAMES = {"torch": torch, "F": F, "nn": nn, "np": np, "copy": copy, "funcpar": funcpar}
NAMES["SGD"] = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0) | {"lr": 0.5}
NAMES["SGD"] |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)


def values(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(6, 4, generator=generator).to(dtype) for _ in range(2)]


def tolerances(w):
    return {"rtol": 0.03, "atol": 0.03} if w.dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5}


def check_read(code, make, dtype):
    w, p = values(dtype)
    found = eval(code, NAMES | {"w": make(w), "p": p})
    assert_same(found, eval(code, NAMES | {"w": w, "p": p}), **tolerances(w))


def check_write(code, make, dtype):
    """Each rank has a seed of its own, and one device has rank 0's."""
    w, p = values(dtype)
    ours, theirs = NAMES | {"w": make(w), "p": p.clone()}, NAMES | {"w": w, "p": p}
    placements = ours["w"].placements
    for names, seed in (ours, torch.distributed.get_rank()), (theirs, 0):
        torch.manual_seed(seed)
        exec(code, names)
    assert_same((ours["w"], ours["p"]), (w, p), **tolerances(w))
    assert type(ours["p"]) is torch.Tensor
    assert ours["w"].placements == placements or w.shape != (6, 4)


def check_gradients(code, make, dtype):
    w, p = (x.requires_grad_() for x in values(dtype))
    ours = {"w": make(w), "p": copy.deepcopy(p)}
    for _ in range(2):
        eval(code, NAMES | ours).backward()
        eval(code, NAMES | {"w": w, "p": p}).backward()
    loose = {"rtol": 0.05, "atol": 0.3} if dtype == torch.bfloat16 else tolerances(w)
    assert_same((ours["w"].grad, ours["p"].grad), (w.grad, p.grad), **loose)
    assert type(ours["p"].grad) is torch.Tensor
    assert ours["w"].grad.placements == ours["w"].placements


def every_case(layouts):
    cases = []
    for axes, spec, dtype in layouts:
        make = functools.partial(split, mesh=Mesh(**axes), spec=spec)
        for check, codes in (check_read, READS), (check_write, WRITES + DRAWS), (check_gradients, LOSSES):
            cases += [
                (f"{spec} {dtype}: {code}", functools.partial(check, code, make, dtype)) for code in codes
            ]
    return failures_of(cases)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (
            2,
            [
                ({"a": 2}, P("a"), torch.float32),
                ({"a": 2}, P(None, "a"), torch.bfloat16),
                ({"a": 2}, P(Strided("a", 2)), torch.float32),
                ({"a": 2}, P(), torch.float32),
            ],
        ),
        (4, [({"a": 4}, P("a"), torch.float32), ({"a": 2, "b": 2}, P("b", "a"), torch.float32)]),
    ],
    ids=["even and strided", "an empty piece and two axes"],
)
def test_a_split_tensor_behaves_as_the_whole(ranks, layouts):
    for failures in run_on_ranks(ranks, every_case, layouts, patience=60):
        assert not failures, "\n".join(f"{name}\n{error}" for name, error in failures.items())
