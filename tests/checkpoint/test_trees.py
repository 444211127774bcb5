"""What comes back from a checkpoint in one process, with and without `like`."""

import collections
import copy
import dataclasses
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim import lr_scheduler

import funcpar
from funcpar.checkpoint import chunks
from tests.checkpoint.samples import Moments, assert_same, error_of, fixture_tree

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "checkpoint"


def again(tree, path, like=None):
    funcpar.save(tree, path)
    return funcpar.load(path, like)


def test_version_1_is_still_read():
    loaded = funcpar.load(Path(__file__).parent.parent / "fixtures" / "checkpoint_v1")
    assert_same(loaded, fixture_tree())


@pytest.mark.parametrize(
    "tree",
    [
        fixture_tree(),
        torch.ones(2),
        7,
        None,
        {},
        (torch.ones(1), [torch.zeros(2), 3]),
        {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: torch.ones(2), "1": {"": torch.zeros(2)}},
        {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()},
    ],
)
def test_any_tree_comes_back_and_converts(tree, path):
    assert_same(again(tree, path), tree)
    assert_same(funcpar.load(path, like=tree), tree)
    dcp_to_torch_save(path, path.parent / "whole.pt")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_every_bit(path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 32)
    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32"
    )
    names += " complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tree = {}
    for name in names.split():
        noise = torch.randint(2 if name == "bool" else 256, (3, 64), dtype=torch.uint8)
        noise[0] |= 1 if name == "bool" else 0xFE  # NaNs with payloads
        x = noise.view(getattr(torch, name))
        tree[name] = [x, x[1, 1], x[:0]]
    assert_same(again(tree, path), tree)


def test_views_save_their_values_and_not_their_storage(path):
    x, z = torch.randn(500, 500), torch.randn(3, dtype=torch.complex64)
    tree = [
        x[:2, :2],
        x[:2, :2].t(),
        x[0, 0].expand(3),
        z,
        z.conj(),
        z.conj().imag,
        torch.nn.Parameter(x[1, :3]),
    ]
    assert_same(again(tree, path), tree)
    assert sum(file.stat().st_size for file in path.iterdir()) < x.nbytes / 20


def test_tied_tensors_are_stored_once_and_tied_again(path):
    weight = torch.randn(100, 100)
    tree = {"a": weight.detach(), "b": weight.detach(), "c": weight.clone()}
    loaded = again(tree, path)
    assert loaded["a"] is loaded["b"] is not loaded["c"]
    assert 2 < sum(file.stat().st_size for file in path.iterdir()) / weight.nbytes < 2.5
    apart = funcpar.load(path, like=copy.deepcopy(tree) | {"b": weight.clone()})
    assert apart["a"].data_ptr() != apart["b"].data_ptr()
    tree["c"] += 1
    assert_same(again(tree, path, like=dict.fromkeys(tree, weight)), tree)


@dataclasses.dataclass
class Run:
    weight: torch.Tensor
    step: int


torch.export.register_dataclass(Run)


def test_like_gives_types_and_strides_and_is_unchanged(path):
    image = torch.randn(2, 3, 4, 5)
    tree = {"run": Run(image, 9), "moments": Moments(1.5, 2), "losses": [3.0, 2.0], "best": image[0], "n": 1}
    zeros = torch.zeros_like(image, memory_format=torch.channels_last)
    like = {"run": Run(zeros, 0), "moments": Moments(0, 0), "losses": [], "best": None}
    loaded = again(tree, path, like)
    assert type(loaded["moments"]) is Moments
    assert loaded["run"].weight.stride() == zeros.stride()
    assert_same(vars(loaded.pop("run")), vars(tree["run"]))
    assert_same(loaded, {key: tree[key] for key in ("moments", "losses", "best")})
    assert not zeros.any() and like["run"].step == 0 and like["losses"] == []
    assert_same(funcpar.load(path, {"best": image[0].to("meta")}), {"best": image[0]})
    assert_same(funcpar.load(path)["run"], vars(tree["run"]))


W = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("like", "words"),
    [
        ({"p": {"w": W.t(), "v": W}}, """like["p"]["w"] is float32[3, 2], but 'p.w' is float32[2, 3]"""),
        ({"p": {"w": W.half(), "v": W}}, "is float16[2, 3], but 'p.w' is float32[2, 3]"),
        ({"p": {"w": W, "v": W, "u": W}}, 'like["p"]["u"] is not in'),
        ({"p": {"w": W}}, """like["p"] lacks 'v'"""),
        ({"q": None}, 'like["q"] is not in'),
        ({"p": W}, 'like["p"] is a tensor, but is a dict'),
        ({"step": [W]}, 'like["step"] is a list, but is a int'),
        ({"m": collections.namedtuple("M", "count mean")(W, W)}, "has the fields ('count', 'mean')"),
        ({"layers": [W]}, "has 1 items, but has 2"),
    ],
)
def test_a_mismatch_names_the_tensor(like, words, path):
    funcpar.save({"p": {"w": W, "v": W}, "step": 1, "layers": [W, W], "m": Moments(W, W)}, path)
    assert words in error_of(funcpar.load, path, like)


def test_like_may_leave_out_a_part_but_not_some_of_a_model(path):
    assert_same(again({"p": {"w": W}, "a": W, "b": W}, path, like={"a": W}), {"a": W})
    assert "like lacks 'b'" in error_of(again, {"a": W, "b": W}, path, like={"a": W})


def test_what_cannot_be_saved_is_named_and_nothing_is_lost(path):
    funcpar.save({"w": W}, path)
    loop = []
    loop.append(loop)
    for bad in (object(), len, W.to("meta"), W.to_sparse(), {W: 1}, np.array([None])):
        assert 'tree["bad"]' in error_of(funcpar.save, {"w": W + 1, "bad": bad}, path)
    for bad in {W}, frozenset([(1, W)]):
        assert 'tree["bad"] is a set that holds a tensor' in error_of(funcpar.save, {"bad": bad}, path)
    assert "holds itself" in error_of(funcpar.save, loop, path)
    assert "must be a string" in error_of(funcpar.save, path, {"w": W})
    assert "URL" in error_of(funcpar.save, {"w": W}, "s3://bucket/run")
    assert_same(funcpar.load(path), {"w": W})


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [1, 1, 4]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
        lambda o: lr_scheduler.ReduceLROnPlateau(o),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LambdaLR(o, lambda n: n), lr_scheduler.CosineAnnealingLR(o, 5)], [2]
        ),
    ],
)
def test_objects_stand_for_their_state_dicts(schedule, path):
    def fresh():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}

    run = fresh()
    run["model"](torch.randn(4, 2)).sum().backward()
    run["optimizer"].step()
    if isinstance(run["scheduler"], lr_scheduler.ReduceLROnPlateau):
        run["scheduler"].step(1.0)
    else:
        run["scheduler"].step()
    expected = {name: part.state_dict() for name, part in run.items()}
    for like in None, fresh(), {name: part.state_dict() for name, part in fresh().items()}:
        loaded = again(run, path, like)
        assert_same(loaded, expected)
        assert loaded["model"]._metadata == expected["model"]._metadata


def test_an_optimizer_of_other_parameters_is_refused(path):
    a, b = torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)
    (a.sum() + b.sum()).backward()
    optimizer = torch.optim.Adam([a, b])
    optimizer.step()
    funcpar.save(optimizer, path)
    assert "groups of [1] parameters, but of [2]" in error_of(funcpar.load, path, torch.optim.Adam([a]))
    assert "'state.0.exp_avg' has [2]" in error_of(funcpar.load, path, torch.optim.Adam([b, a]))


def test_pytorch_reads_ours_and_we_read_pytorchs(path):
    def tree(n):
        groups = [{"lr": n / 10, "betas": (n, 1), "params": [0, n]}]
        return {"model": {"a.w": W + n}, "state": {0: {"m": W[0] + n}}, "groups": groups, "list": [W + n, n]}

    funcpar.save(tree(1), path)
    dcp.load(into := tree(0), checkpoint_id=path)
    assert_same({**into, "state": None}, {**tree(1), "state": None})
    assert_same(into["state"][0], tree(1)["state"][0])

    dcp.save(tree(2) | {"loader": io.BytesIO(b"pickled")}, checkpoint_id=(theirs := path.parent / "theirs"))
    assert_same(funcpar.load(theirs, like=tree(0)), tree(2))
    assert "'loader'" in error_of(funcpar.load, theirs)
    assert_same(again(tree(3), theirs), tree(3))
    assert not list(theirs.glob("__*"))


def test_a_like_that_lacks_the_outer_key_is_told_the_checkpoints_keys(tmp_path):
    weights = {"weight": torch.ones(2)}
    funcpar.save({"model": weights}, tmp_path / "saved")
    with pytest.raises(funcpar.Error, match="There it has 'model'"):
        funcpar.load(tmp_path / "saved", like=weights)


@pytest.mark.parametrize("like", [{"steps": 0}, {"model": None, "steps": 0}])
def test_a_misspelt_key_is_told_the_keys_that_like_leaves_out_too(like, path):
    funcpar.save({"model": {"w": W}, "step": 3}, path)
    assert "There it has 'model', 'step'." in error_of(funcpar.load, path, like)


def test_a_file_of_torch_save_is_sent_to_torch_load(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    with pytest.raises(funcpar.Error, match=r"Read it with torch\.load"):
        funcpar.load(tmp_path / "weights.pt")
