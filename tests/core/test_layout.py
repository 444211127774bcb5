import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from funcpar.core.layout import (
    Layout,
    Piece,
    Split,
    assemble,
    conform,
    local_shape,
    make_layout,
    narrow,
    nest,
    peel,
)
from tests.layouts import everywhere, piece_of, random_dims

grids = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
shapes = st.lists(st.sampled_from([0, 1, 2, 5, 6, 12, 18, 24]), min_size=1, max_size=2).map(tuple)


def numbered(shape):
    return torch.arange(torch.Size(shape).numel()).view(shape)


@settings(max_examples=150)
@given(shapes, grids, st.randoms(use_true_random=False))
def test_pieces_are_nested_chunks(shape, grid, rng):
    dims, x = random_dims(rng, shape, grid), numbered(shape)
    layout, pieces = make_layout(shape, dims, grid), {}
    for at in everywhere(grid):
        piece, expected = Piece(shape, layout, grid, at), piece_of(x, dims, grid, at)
        pieces[at] = piece.take(x)
        assert torch.equal(pieces[at], expected)
        assert piece.shape == expected.shape
        assert expected.numel() <= torch.Size(local_shape(shape, layout, grid)).numel()
        position, held = piece.locate(0, torch.arange(shape[0]))
        assert torch.equal(held.nonzero().flatten(), piece.indices(0))
        assert position[held].tolist() == list(range(len(expected)))
        for axis in layout.split_axes:
            if peeled := peel(shape, layout, axis, grid):
                rest, dim, split = peeled
                assert torch.equal(
                    narrow(Piece(shape, rest, grid, at).take(x), dim, split, grid, at[axis]), expected
                )
    assert torch.equal(assemble(pieces, layout, grid), x)


@pytest.mark.parametrize(
    ("size", "grid", "a", "b"),
    [
        (1024, (2,), [(0, 1, 128)], [(0, 1, 1)]),
        (6, (4,), [(0, 1, 2)], [(0, 1, 1)]),
        (8, (2, 2), [(1, 2, 1), (0, 1, 1)], [(0, 1, 1), (1, 1, 1)]),
        (24, (2, 2), [(1, 6, 1), (0, 1, 2)], [(0, 1, 4), (1, 3, 1)]),
        (8, (1, 2), [(0, 2, 1), (1, 1, 1)], [(1, 1, 1)]),
    ],
)
def test_layouts_with_the_same_pieces_are_equal(size, grid, a, b):
    a, b = ([tuple(Split(*split) for split in splits)] for splits in (a, b))
    assert all(
        torch.equal(*(piece_of(numbered([size]), d, grid, at) for d in (a, b))) for at in everywhere(grid)
    )
    assert make_layout((size,), a, grid) == make_layout((size,), b, grid)


def test_inner_keeps_sequences_together():
    layout = make_layout((8 * 128,), [(Split(0, 1, 128),)], (3,))
    assert [local_shape((1024,), layout, (3,), (i,))[0] for i in range(3)] == [384, 384, 256]


def test_the_order_of_axes_matters():
    first, second = (
        make_layout((5,), [splits], (2, 2)) for splits in [(Split(0), Split(1)), (Split(1), Split(0))]
    )
    assert Piece((5,), first, (2, 2), (0, 1)).indices(0).tolist() == [2]
    assert Piece((5,), second, (2, 2), (0, 1)).indices(0).tolist() == [3]


def test_nest_splits_batch_and_sequence_of_a_merged_dimension():
    splits = nest(4 * 6, [Split(1, 4, 1), Split(0, 1, 6)], (2, 3))
    tokens = Piece((24,), Layout((splits,)), (2, 3), (1, 2)).indices(0)
    assert tokens.tolist() == numbered((4, 6))[2:, 4:].flatten().tolist()
    assert nest(3 * 6, [Split(1, 3, 1), Split(0, 1, 6)], (2, 3)) is None


def test_an_index_outside_the_whole_stays_outside_the_piece():
    position, held = Piece((6,), Layout(((Split(0),),)), (2,), (0,)).locate(0, torch.tensor([-1, 6, 4]))
    assert (position.tolist(), held.tolist()) == ([3, 3, 0], [False] * 3)


def test_conform_restores_the_order_in_memory():
    whole = torch.randn(2, 6, 4, 4).contiguous(memory_format=torch.channels_last)
    for piece in (whole[:, :3], whole[:, :3].contiguous()):
        assert conform(piece, whole.stride()).is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(conform(piece, whole.stride()), whole[:, :3])
    assert conform(whole, whole.stride()).data_ptr() == whole.data_ptr()
