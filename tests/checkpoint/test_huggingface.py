"""Safetensors checkpoints, against what transformers and safetensors load from them."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import funcpar
from funcpar.checkpoint import chunks
from tests.checkpoint.samples import assert_same, error_of

SMALL = {"n_layer": 1, "n_embd": 12, "n_head": 3, "vocab_size": 31, "n_positions": 8}
W = torch.arange(6.0).view(2, 3)


def gpt2(kind=transformers.GPT2LMHeadModel, device="cpu"):
    with torch.device(device):
        return kind(transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0))


def written(folder, tensors, name="model.safetensors"):
    safetensors.torch.save_file({key: x.clone() for key, x in tensors.items()}, folder / name)
    return folder / name


@pytest.mark.parametrize("saved", [transformers.GPT2Model, transformers.GPT2LMHeadModel])
@pytest.mark.parametrize("wanted", [transformers.GPT2Model, transformers.GPT2LMHeadModel])
def test_prefixes_ties_and_dtypes_are_as_in_from_pretrained(saved, wanted, tmp_path):
    gpt2(saved).bfloat16().save_pretrained(tmp_path)
    expected = wanted.from_pretrained(tmp_path, dtype=torch.float32)
    like = gpt2(wanted, "meta")
    assert_same(loaded := funcpar.load(tmp_path, like), expected.state_dict())
    assert loaded.get("lm_head.weight") is loaded.get("transformer.wte.weight")
    params = {name: x.detach() for name, x in expected.named_parameters()}
    assert_same(funcpar.load(tmp_path / "model.safetensors", dict(like.named_parameters())), params)


def test_many_files_with_and_without_an_index(tmp_path):
    (model := gpt2()).save_pretrained(tmp_path, max_shard_size="3KB")
    index, last = tmp_path / "model.safetensors.index.json", max(tmp_path.glob("*.safetensors"))
    stray = written(tmp_path, {"transformer.wte.weight": W}, "consolidated.safetensors")
    assert_same(funcpar.load(tmp_path, model), model.state_dict())
    for text in index.read_text()[:-9], json.dumps({"weight_map": {"w": "../other.safetensors"}}):
        index.write_text(text)
        assert index.name in error_of(funcpar.load, tmp_path, model)
    index.unlink()
    assert "Give the path of one file" in error_of(funcpar.load, tmp_path, model)
    stray.unlink()
    assert_same(funcpar.load(tmp_path, model), model.state_dict())
    last.write_bytes(last.read_bytes()[:-1])
    assert f"{last.name} is truncated" in error_of(funcpar.load, tmp_path, model)
    last.unlink()
    assert last.name in error_of(funcpar.load, tmp_path, model)


def test_without_like_it_is_what_safetensors_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 8)
    dtypes = torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float8_e4m3fn
    path = written(tmp_path, {str(d): W.to(d) for d in dtypes} | {"scalar": W[1, 1], "empty": W[:0]})
    expected = safetensors.torch.load_file(path)
    assert_same(dict(sorted(funcpar.load(path).items())), dict(sorted(expected.items())))


def test_old_names_nested_trees_and_ties_noted_in_the_file(tmp_path):
    path = written(tmp_path, {"bert.norm.gamma": W, "bert.norm.beta": -W, "cls.unused": W})
    like = {"norm": {"weight": W * 0, "bias": W * 0}, "step": 0}
    assert_same(funcpar.load(path, like), {"norm": {"weight": W, "bias": -W}, "step": 0})
    model = nn.ModuleDict({"z": nn.Linear(2, 2), "a": nn.Linear(2, 2)})
    model.a.weight = model.z.weight
    safetensors.torch.save_model(model, path)  # keeps "a.weight", which named_parameters leaves out
    assert_same(funcpar.load(path, dict(model.named_parameters()))["z.weight"], model.z.weight)


@pytest.mark.parametrize(
    ("like", "words"),
    [
        ({"one.w": W, "head.w": W}, 'lacks like["head.w"]'),
        ({"one.w": W.t()}, "is float32[3, 2], but 'one.w' is float32[2, 3]"),
        ({"w": W}, "under both 'one.' and 'two.'"),
        ({"codes": W}, "is int8[2, 3]"),
        ({"scaled": W}, "is float8_e4m3fn[2, 3]"),
    ],
)
def test_a_mismatch_is_named(like, words, tmp_path):
    written(tmp_path, {"one.w": W, "two.w": W, "codes": W.char(), "scaled": W.to(torch.float8_e4m3fn)})
    assert words in error_of(funcpar.load, tmp_path, {name: x.clone() for name, x in like.items()})
