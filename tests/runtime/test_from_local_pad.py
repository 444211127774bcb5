"""`from_local(pad=)`, against what one process gets by padding the whole batch."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, from_local, gather, shard
from funcpar.runtime.world import world_agreement
from tests.checkpoint.samples import error_of
from tests.ranks import run_on_ranks

PADS = {"input_ids": 7, "attention_mask": 0, "labels": -100}
ROWS = [torch.arange(length) + 10 * length for length in (2, 3, 6, 1, 4, 4, 5, 2)]
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


class Wrapper(Mapping):
    def __init__(self, items):
        self._items = collections.OrderedDict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def collate(rows):
    if not rows:
        return {name: torch.zeros(0, 0, dtype=torch.int64) for name in PADS}
    columns = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows], "labels": rows}
    return {name: pad_sequence(each, True, PADS[name]) for name, each in columns.items()}


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def batches(mesh, a, b):
    for bounds in ([0, 2, 4, 6, 8], [0, 1, 6, 6, 8], [0, 0, 0, 8, 8]):
        own = collate(ROWS[bounds[2 * a + b] : bounds[2 * a + b + 1]])
        assert_equal(gather(from_local(own, mesh, P(("a", "b")), pad=PADS)), collate(ROWS))

    own = collate(ROWS[4 * a : 4 * a + 4])
    for kind in (collections.UserDict, Wrapper):
        joined = from_local(kind(own), mesh, P("a"), pad=PADS | {"token_type_ids": 0})
        assert type(joined) is kind
        assert_equal(dict(gather(joined)), collate(ROWS))
    assert_equal(own, collate(ROWS[4 * a : 4 * a + 4]))

    exchanges = world_agreement().exchanges
    from_local(own, mesh, P("a"), pad=PADS)
    assert world_agreement().exchanges == exchanges + 1


def prefixes(mesh, a):
    x = torch.ones(1, 1 + a)

    def filled(pad):
        return torch.tensor([[1.0, pad], [1.0, 1.0]])

    def joined(tree, pad):
        return gather(from_local(tree, mesh, P("a"), pad=pad))

    tree = {"both": [x, x], "each": (x, x), "equal": torch.ones(1, 3), "text": "kept"}
    result = joined(tree, {"both": 2, "each": (np.int64(3), torch.tensor(4.0))})
    assert result.pop("text") == "kept"
    expected = {"both": [filled(2)] * 2, "each": (filled(3), filled(4)), "equal": torch.ones(2, 3)}
    assert_equal(result, expected)
    for kind, pad in (
        (Batch, {"x": 5, "y": 6}),
        (Batch, Batch(5, 6)),
        (Pair, (5, 6)),
        (Pair, {"x": 5, "y": 6}),
    ):
        result = joined(kind(x, x), pad)
        assert_equal((result.x, result.y), (filled(5), filled(6)))
    for pad in (math.nan, -math.inf):
        assert_equal(joined(x, pad), filled(pad))
    assert joined(x.long(), 2**62 + 1)[0, 1].item() == 2**62 + 1
    assert_equal(joined(x.bool(), 0), filled(0).bool())


def gradients(mesh, a):
    """The middle dimension is split, and each rank is the longer in one of the other two."""

    def loss(x):
        return (x.cumsum(0).cumsum(1) ** 2).sum()

    sharded = shard(loss, mesh)
    for dtype, width in (torch.float64, 2), (torch.float32, 0), (torch.bfloat16, 3):
        shapes = (1, width, 3), (2, 2, 1)
        pieces = [(torch.arange(math.prod(each)) % 3 - 1).view(each).to(dtype) for each in shapes]
        piece = pieces[a].clone().requires_grad_()
        pieces[a].requires_grad_()
        whole = torch.cat([F.pad(x, (0, 3 - x.shape[2], 0, 0, 0, 2 - len(x)), value=0.5) for x in pieces], 1)
        loss(whole).backward()

        def join(x):
            return from_local(x, mesh, P(None, "a"), pad=0.5)

        assert_equal(gather(join(piece)), whole)
        sharded(join(piece)).backward()
        assert_close(piece.grad, pieces[a].grad)
        assert_close(torch.func.grad(lambda x: sharded(join(x)))(piece.detach()), pieces[a].grad)


def errors(mesh, a, b):
    own = collate(ROWS[4 * a : 4 * a + 4])

    def error(pad, tree=own, spec=P("a")):  # noqa: B008
        return error_of(from_local, tree, mesh, spec, pad=pad)

    assert "pad=" in error(None)
    message = error({"input_ids": 0, "attention_mask": 0, "label": -100})
    assert '["labels"]' in message and "pad=" in message
    message = error(PADS | {"labels": -a})
    assert '["labels"]' in message and "-1 and 0" in message
    assert "different pads" in error(PADS if a else None)
    assert "cannot hold" in error(0.5 if dist.get_rank() == 3 else 0)
    assert "replicas" in error(0, torch.zeros((2, 3) if b else (3, 2)))
    assert "same place" in error(0, torch.zeros(1 + b, 1), P("a", "b"))
    assert_equal(gather(from_local(own, mesh, P("a"), pad=PADS)), collate(ROWS))


def on_four_ranks():
    mesh = Mesh(a=2, b=2)
    a, b = mesh.coordinate.values()
    batches(mesh, a, b)
    prefixes(mesh, a)
    gradients(mesh, a)
    errors(mesh, a, b)


def test_real_ranks():
    run_on_ranks(4, on_four_ranks)


def test_a_simulated_mesh_holds_the_whole():
    batch = collate(ROWS) | {"is_new": torch.ones(8, dtype=torch.bool)}  # this has no dimension to pad
    assert from_local(batch, Mesh(data=2), P("data"), pad=-100) is batch


@pytest.mark.parametrize(
    ("dtype", "pad", "words"),
    [
        (torch.uint8, -100, "cannot hold"),
        (torch.int8, 300, "cannot hold"),
        (torch.bool, -100, "cannot hold"),
        (torch.int64, 0.5, "cannot hold"),
        (torch.int64, math.nan, "cannot hold"),
        (torch.int64, 2**70, "cannot hold"),
        (torch.float16, -1e9, "cannot hold"),
        (torch.float32, 1j, "cannot hold"),
        (torch.float32, "<pad>", "must be a number"),
        (torch.float32, torch.zeros(2), "must be a number"),
        (torch.float32, {"x": [0, 0]}, "must be a number"),
        (torch.float32, [0], "does not exist"),
    ],
)
def test_a_bad_pad_is_refused_even_where_nothing_is_short(dtype, pad, words):
    with pytest.raises(funcpar.Error, match=words):
        from_local({"x": torch.zeros(2, 2, dtype=dtype)}, Mesh(data=2), P("data"), pad=pad)
