"""Lifetimes of a small program, worked out by hand."""

from funcpar.ir.liveness import Access, Allocation, bytes_in_use, find_liveness


def test_a_view_keeps_the_tensor_that_it_was_taken_from_alive():
    steps = [
        Access(reads=[0], writes=[2]),
        Access(reads=[2], writes=[3], is_view=True),
        Access(reads=[3], writes=[4], is_view=True),
        Access(reads=[0], writes=[5]),
        Access(reads=[4, 5], writes=[6]),
    ]
    liveness = find_liveness(steps, 7)
    assert liveness.owner == [0, 1, 2, 2, 2, 5, 6]
    assert liveness.made_at == [0, 0, 0, 1, 2, 3, 4]
    assert liveness.last_use == [3, -1, 4, 4, 4, 4, 4]


def test_an_allocation_counts_at_both_of_its_ends():
    assert bytes_in_use([Allocation(10, 0, 1), Allocation(5, 1, 3), Allocation(1, 3, 3)], 4) == [10, 15, 5, 6]
