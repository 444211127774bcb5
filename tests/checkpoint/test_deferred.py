"""Deferred tensors, against the same ops on plain ones."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar.checkpoint.deferred import Evaluator

W = torch.arange(24.0).view(2, 3, 4)


def deferred():
    """Returns a stand-in for `W`, and a list that grows each time that is fetched."""
    fetches = []

    def fetch():
        fetches.append(None)
        return W.clone()

    return Evaluator().defer(fetch, like=W), fetches


@pytest.mark.parametrize(
    "convert",
    [
        lambda w: [part.squeeze(0) for half in w.chunk(2, 2) for part in half.contiguous().chunk(2)],
        lambda w: [torch.cat([w, w.new_zeros(1, *w.shape[1:])]).to(torch.bfloat16)],
        lambda w: [w[:, [0, 2]].flatten(0, 1).T.contiguous(), -w],
        lambda w: list(w.topk(2)),
    ],
)
def test_conversions_wait_for_the_read_and_share_one_fetch(convert):
    w, fetches = deferred()
    results = convert(w)
    assert not fetches
    assert_close([x.to("cpu") for x in results], convert(W))
    assert len(fetches) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.tolist(),
        lambda w: w.numpy(),
        lambda w: w.max().item(),
        lambda w: w[w > 5].cpu(),
        lambda w: w + W,
        lambda w: torch.empty_like(W).copy_(w),
        lambda w: pickle.loads(pickle.dumps(w)),
    ],
)
def test_what_needs_the_value_gets_it(read):
    assert_close(read(deferred()[0]), read(W))


@pytest.mark.parametrize(
    "write", [lambda w: w.mul_(2), lambda w: w.__setitem__(0, W[1]), lambda w: torch.neg(W, out=w)]
)
def test_a_write_is_refused(write):
    with pytest.raises(funcpar.Error, match="in place"):
        write(deferred()[0])
