"""Containers that nobody has registered as pytrees, as arguments, results and specs."""

import collections
import dataclasses
import types
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.utils._pytree import SUPPORTED_NODES

import funcpar
from funcpar import Mesh, P
from tests.ranks import run_on_ranks


@dataclasses.dataclass
class Plain:
    x: torch.Tensor
    scale: float = 2.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    scale: float = 2.0


@dataclasses.dataclass
class Derived:
    x: torch.Tensor
    scale: float = dataclasses.field(init=False)
    unset: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.x, self.scale = self.x + 1, 3.0


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x, scale=2.0)
        self.__dict__ = self


class Forwarding(collections.OrderedDict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x, self.scale = x, 2.0


class Reads:
    x = property(lambda self: self["x"])
    scale = 2.0


class User(Reads, collections.UserDict): ...


class Defaults(Reads, collections.defaultdict): ...


class ReadOnly(Reads, Mapping):
    def __init__(self, x):
        self._items = {"x": x}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 1


class First:
    x = property(lambda self: self[0])
    scale = 2.0


class Row(First, list): ...


class Pair(First, tuple): ...


class UserRow(First, collections.UserList): ...


MAKERS = {
    "dataclass": Plain,
    "frozen": Frozen,
    "post_init": Derived,
    "namespace": lambda x: types.SimpleNamespace(x=x, scale=2.0),
    "own_dict": Attributes,
    "getattr": lambda x: Forwarding(x=x, scale=2.0),
    "mirrored": Mirrored,
    "user_dict": lambda x: User(x=x),
    "defaultdict": lambda x: Defaults(list, x=x),
    "mapping": ReadOnly,
    "list": lambda x: Row([x]),
    "tuple": lambda x: Pair([x]),
    "user_list": lambda x: UserRow([x]),
}


def _check_kind(make, mesh):
    def f(box):
        return make(funcpar.constrain(box, P("a")).x.sin() * box.scale)

    sharded = funcpar.shard(f, mesh, in_specs=(P("a"),), out_specs=P("a"))
    for _ in range(2):
        x = torch.randn(4, 3, requires_grad=True)
        got, wanted = funcpar.gather(sharded(make(x))), f(make(x))
        assert type(got) is type(wanted) and got.scale == wanted.scale
        torch.testing.assert_close(got.x, wanted.x)
        torch.testing.assert_close(*(torch.autograd.grad(each.x.sum(), x) for each in (got, wanted)))
    assert sharded.plan(make(x)) is sharded.plan(make(x + 1))
    assert type(wanted) not in SUPPORTED_NODES


@pytest.mark.parametrize("kind", MAKERS)
def test_a_container_is_an_argument_and_a_result(kind):
    _check_kind(MAKERS[kind], Mesh(a=2))


def _on_ranks():
    torch.manual_seed(0)
    mesh, whole = Mesh(a=2), torch.arange(12.0).view(4, 3)
    for make in MAKERS.values():
        _check_kind(make, mesh)
        joined = funcpar.from_local(make(whole.chunk(2)[torch.distributed.get_rank()]), mesh, P("a"))
        assert type(joined) is type(make(whole))
        torch.testing.assert_close(funcpar.gather(joined).x, make(whole).x)


def test_containers_on_real_ranks():
    run_on_ranks(2, _on_ranks)


def test_nested_containers_take_specs_by_field_and_by_key(tmp_path):
    def f(box):
        return Frozen([Plain(box.x["x"].x * box.scale)], 1.0)

    box = Plain(User(x=Frozen(torch.randn(4, 6))))
    for spec in {"x": {"x": {"x": P(None, "a")}}}, Plain(User(x=Frozen(P(None, "a"))), None):
        sharded = funcpar.shard(f, Mesh(a=2), in_specs=(spec,), out_specs={"x": [Plain(P("a"))]})
        torch.testing.assert_close(sharded(box).x[0].x, f(box).x[0].x)
        plan = sharded.plan(box)
        assert plan.in_specs[0].x["x"].x == P(None, "a") and plan.out_specs.x[0].x == P("a")
    plan.save(tmp_path / "plan.json")
    loaded = funcpar.load_plan(tmp_path / "plan.json")
    for options in {"plan": loaded}, {"in_specs": loaded.in_specs}, {"in_specs": plan.in_specs}:
        torch.testing.assert_close(funcpar.shard(f, Mesh(a=2), **options)(box).x[0].x, f(box).x[0].x)
    with pytest.raises(funcpar.Error, match=r"has none for box\.x"):
        funcpar.shard(f, Mesh(a=2), in_specs=({"scale": None},))(box)


def test_a_changed_field_is_seen():
    box = Plain(torch.ones(4))
    sharded = funcpar.shard(lambda box: box.x * box.scale, Mesh(a=2))
    assert sharded(box).sum() == 8
    box.scale = 3.0
    assert sharded(box).sum() == 12
    box.x = torch.zeros(4)
    assert sharded(box).sum() == 0


def test_settings_without_tensors_keep_their_identity_and_come_back_as_copies():
    settings = Frozen(None, 5.0)

    def f(x, given):
        return x * (given.scale if given is settings else 0), Plain([1, 2])

    sharded = funcpar.shard(f, Mesh(a=2))
    y, counts = sharded(torch.ones(2), settings)
    assert y.sum() == 10
    counts.x.append(3)
    assert sharded(torch.ones(2), settings)[1] == Plain([1, 2])


def test_a_result_that_contains_itself_is_refused():
    def f(x):
        box = Plain(x + 1)
        box.scale = box
        return box

    with pytest.raises(funcpar.Error, match="result is a Plain"):
        funcpar.shard(f, Mesh(a=2))(torch.ones(2))


def test_a_module_takes_and_returns_dataclasses():
    class Model(nn.Linear):
        def forward(self, batch):
            return Frozen(super().forward(batch.x).square().mean())

    plain, model, batch = Model(3, 4), Model(3, 4), Plain(torch.randn(4, 3))
    model.load_state_dict(plain.state_dict())
    funcpar.shard_module(model, Mesh(a=2), (batch,))
    for each in plain, model:
        each(batch).x.backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)


def test_a_tokenizers_batches_share_a_plan():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    first, second = (tokenizer(texts, return_tensors="pt") for texts in (["a b", "b c"], ["c c", "c b"]))

    def f(batch):
        return (batch.input_ids * batch["attention_mask"]).sum()

    sharded = funcpar.shard(f, Mesh(a=2), in_specs=(dict.fromkeys(first, P("a")),))
    assert (sharded(first), sharded(second)) == (4, 7)
    assert sharded.plan(first) is sharded.plan(second)
    assert funcpar.gather(second).tokens(1) == ["c", "b"]
    with pytest.raises(funcpar.Error, match="BatchEncoding's _encodings"):
        funcpar.shard(lambda batch: batch.input_ids * len(batch.tokens(0)), Mesh(a=2))(first)


def test_a_dataclass_is_saved_and_loaded(tmp_path):
    saved = {"state": Frozen(torch.randn(4), 3.0)}
    funcpar.save(saved, tmp_path / "it")
    loaded = funcpar.load(tmp_path / "it", like={"state": Frozen(torch.zeros(4))})["state"]
    assert loaded.scale == 3.0 and torch.equal(loaded.x, saved["state"].x)
