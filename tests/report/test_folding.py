import pytest

from funcpar.planner.plan.events import CallEvents, CodeSite, OpEvent
from funcpar.report.folding import blocks_of, fold_names, folds_of


def folded(*names):
    return [name for name, _ in fold_names((name, None) for name in names)]


def test_names_fold_into_exactly_the_sets_that_they_stand_for():
    assert folded("h.0.ln_1.w", "h.1.ln_1.w", "h.3.ln_1.w") == ["h.{0..1,3}.ln_1.w"]
    assert folded(*(f"a[{i}].b.{j}" for i in range(12) for j in (0, 1))) == ["a[{0..11}].b.{0..1}"]
    assert folded("a.0.b.0", "a.0.b.1", "a.1.b.0") == ["a.0.b.{0..1}", "a.1.b.0"]
    assert folded("b_0.ln_1", "b_0.ln_2", "b_1.ln_1", "b_1.ln_2") == ["b_{0..1}.ln_1", "b_{0..1}.ln_2"]
    assert folded("fc1", "fc2", "x.01", "x.02", "") == ["fc1", "fc2", "x.01", "x.02", ""]
    assert fold_names([("w.0", "a"), ("w.1", "b"), ("w.2", "a")]) == [("w.{0,2}", [0, 2]), ("w.1", [1])]


def test_a_block_is_the_outermost_of_many_siblings():
    modules = [f"stages.0.layers.{i}.experts.{j}.up" for i in range(6) for j in range(9)] + ["head"]
    assert set(blocks_of(modules).values()) == {f"stages.0.layers.{i}" for i in range(6)}


def events_of(*turns):
    """Each op takes one second."""
    work = [
        OpEvent(name, phase, CodeSite(module, "", "", 0, ""), at, at + 1)
        for at, (module, name, phase) in enumerate(turns)
    ]
    return CallEvents(tuple(work), (), (), ())


def test_only_blocks_like_an_earlier_one_are_folded():
    names = ["mm", "mm", "mm", "tanh", "mm", "tanh", "mm"]
    forward = [(f"h.{i}.f", name, "forward") for i, name in enumerate(names)]
    folds = folds_of(events_of(*forward, ("head", "mm", "forward")))
    assert [fold[:3] for fold in folds] == [(1, 3, "h.{1..2}"), (4, 7, "h.{4..6}")]


def test_backward_and_the_update_fold_too():
    turns = [(f"h.{i}", "mm", "forward") for i in range(5)] + [
        (f"h.{4 - i}", "mm", "backward") for i in range(5)
    ]
    folds = folds_of(events_of(*turns, *[("", "add", "update")] * 10))
    assert [fold[:2] for fold in folds] == [(1, 5), (6, 10), (pytest.approx(12), 20)]
