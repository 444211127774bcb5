import itertools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from funcpar import random
from funcpar.core import philox as _philox
from funcpar.errors import ArgumentError, ArgumentTypeError

ZEROS = (0, 0, 0, 0), (0, 0)
ONES = (0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2
PI = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)

# From the file `kat_vectors` of Random123, the authors' implementation.
KNOWN_ANSWERS = [
    (7, *ZEROS, (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)),
    (7, *ONES, (0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662)),
    (7, *PI, (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A)),
    (10, *ZEROS, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    (10, *ONES, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (10, *PI, (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)),
]


@pytest.mark.parametrize(
    "number", [int, lambda n: np.array(n, np.uint64), torch.tensor], ids=["int", "numpy", "torch"]
)
@pytest.mark.parametrize(("rounds", "counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(rounds, counter, key, answer, number):
    words = _philox.philox([number(c) for c in counter], [number(k) for k in key], rounds)
    assert tuple(map(int, words)) == answer


def words_of(key, stream, rows, groups):
    """The four words of each row and group, as `draw` lays them out."""
    cols = (4 * groups[:, None] + torch.arange(4)).flatten()
    return _philox.draw(key, stream, (len(rows), len(cols)), rows, cols, 4, lambda words: words)


def test_counter_is_group_row_and_stream():
    (group, high, low, stream), key = PI
    rows = torch.tensor([high << 32 | low], dtype=torch.uint64).view(torch.int64)
    found = words_of(torch.tensor(key), stream, rows, torch.tensor([group]))
    assert tuple(found.flatten().tolist()) == KNOWN_ANSWERS[2][-1]


@pytest.mark.parametrize("shape", [(1, 1), (700, 50), (2, 40_000), (40_000, 1)])
def test_words_drawn_on_arrays_match_those_on_tensors(shape, monkeypatch):
    args = torch.tensor([-5, 2**40 + 3]), 9, torch.arange(shape[0]) * 2**22, torch.arange(shape[1]) * 3
    on_arrays = words_of(*args)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(on_arrays, words_of(*args))


def test_key_holds_all_64_bits_of_the_seed():
    assert random.key(5 << 32 | 7).tolist() == [7, 5]
    assert random.key(np.int64(-1)).tolist() == random.key(2**64 - 1).tolist() == [2**32 - 1] * 2


def test_derived_keys_are_repeatable_and_all_different():
    parents = [random.key(seed) for seed in (0, 1, 2**32)]
    keys = list(parents)
    for key in parents:
        assert torch.equal(random.split(key, 50)[:2], random.split(key))
        keys += [*random.split(key, 50), *(random.fold_in(key, i) for i in (0, 1, 2, -1, 2**32))]
    assert len({tuple(key.tolist()) for key in keys}) == len(keys)
    assert random.split(parents[0], 0).shape == (0, 2)


def test_fold_in_takes_an_int_or_a_tensor():
    key = random.key(1)
    assert torch.equal(random.fold_in(key, 7), random.fold_in(key, torch.tensor(7, dtype=torch.int32)))


def test_vmap_matches_a_loop():
    keys, steps = random.split(random.key(0), 3), torch.arange(4)
    assert torch.equal(torch.vmap(random.split, 1)(keys.T), torch.stack([random.split(k) for k in keys]))
    table = torch.stack([random.fold_in(*pair) for pair in itertools.product(keys, steps)]).view(3, 4, 2)
    assert torch.equal(torch.vmap(torch.vmap(random.fold_in, (None, 0)), (0, None))(keys, steps), table)
    by_step = torch.vmap(torch.vmap(random.fold_in, (0, None)), (None, 0))(keys, steps)
    assert torch.equal(by_step.transpose(0, 1), table)
    assert torch.equal(torch.vmap(random.fold_in)(keys, steps[:3]), table.diagonal().T)


def derive(key, step):
    return random.split(random.fold_in(random.fold_in(key, step), 3), 4)


def test_tracing_keeps_key_and_step_as_inputs():
    graph = make_fx(derive, tracing_mode="fake")(random.key(0), torch.tensor(0))
    assert len(graph.graph.nodes) < 12
    args = random.key(5), torch.tensor(6)
    assert torch.equal(graph(*args), derive(*args))
    assert torch.equal(torch.compile(derive, fullgraph=True, backend="aot_eager")(*args), derive(*args))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda key: random.key(0.5), ArgumentTypeError, "seed must be an integer"),
        (lambda key: random.key(2**64), ArgumentError, "64 bits"),
        (lambda key: random.split(0), ArgumentTypeError, r"random.key\(seed\)"),
        (lambda key: random.split(key.float()), ArgumentTypeError, "int64"),
        (lambda key: random.split(random.split(key)), ArgumentError, "one row"),
        (lambda key: random.split(key, -1), ArgumentError, "number of keys"),
        (lambda key: random.fold_in(key, torch.tensor(1.0)), ArgumentTypeError, "integer"),
        (lambda key: random.fold_in(key, torch.arange(2)), ArgumentError, "0-dim"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(random.key(0))
