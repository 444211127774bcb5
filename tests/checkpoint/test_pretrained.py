"""`save_pretrained` of a sharded module, against the files that the same model writes without funcpar."""

import copy
import sys
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import funcpar
from funcpar import Mesh, P, from_local, gather, shard_module
from funcpar.checkpoint import pretrained
from tests.checkpoint.samples import error_of
from tests.ranks import run_on_ranks

IDS = torch.arange(8).view(2, 4)
BATCH = {"input_ids": IDS, "labels": IDS}
SMALL = {
    "vocab_size": 31,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True))


def mixtral(**sizes):
    """Its files hold each expert apart, and the model holds them fused."""
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL | sizes, num_local_experts=4))


def lora_config(**options):
    import peft  # on real ranks only after the first `shard_module`, as a user may

    torch.manual_seed(1)
    options = {"r": 3, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False} | options
    return peft.LoraConfig(**options)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, lora_config(**options))


def split(module, mesh):
    """Splits every parameter. Saving needs no plan, so the time to capture the true forward is spared."""
    module.forward = lambda x: -x
    return shard_module(module, mesh, (torch.ones(2),), param_specs=P("data"))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_saves_alike(model, plain, folder, **options):
    """Every rank reads the files at once, so none may return before they are written."""
    model.save_pretrained(folder / "sharded", **options)
    actual = files(folder / "sharded")
    if dist.is_initialized():
        dist.barrier()
    expected_folder = folder / f"plain {dist.get_rank() if dist.is_initialized() else 0}"
    with mock.patch.object(dist, "is_initialized", lambda: False):  # or transformers writes on rank 0 alone
        plain.save_pretrained(expected_folder, **options)
    expected = files(expected_folder)
    assert any(name.endswith((".safetensors", ".bin")) for name in expected)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if actual[name] != expected[name]] == []


def step(model):
    model(**BATCH).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def training(mesh, folder):
    plain = llama().double()
    model = shard_module(llama().double(), mesh, (), BATCH, param_specs=P("data"))
    for _ in range(2):  # a save changes rank 0's config alone, and the second replaces the first
        step(plain)
        step(model)
        model.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_close(loaded.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-7)


def formats(mesh, folder):
    cases = [
        (llama, torch.bfloat16, {"max_shard_size": 400, "variant": "small"}),
        (mixtral, torch.float64, {"max_shard_size": "2KB"}),
        (mixtral, torch.bfloat16, {"save_original_format": False}),
    ]
    for number, (make, dtype, options) in enumerate(cases):
        model = split(make().to(dtype), mesh)
        assert_saves_alike(model, make().to(dtype), folder / str(number), **options)
    split((model := llama()).model.layers[0], mesh)
    assert_saves_alike(model, llama(), folder / "a part")

    model = split(llama(), mesh)
    assert_saves_alike(copy.deepcopy(model), llama(), folder / "a copy")
    model.save_pretrained(folder / "given", True, {"norm": model.model.norm.weight})
    assert_close(funcpar.load(folder / "given"), {"norm": llama().model.norm.weight})


def adapters(mesh, folder):
    options = {"modules_to_save": ["norm"], "use_dora": True}
    plain = with_lora(llama(), **options)
    assert_saves_alike(split(with_lora(llama(), **options), mesh), plain, folder / "outer")
    split((model := with_lora(llama(), **options)).get_base_model(), mesh)
    assert_saves_alike(model, plain, folder / "base", save_embedding_layers=True)

    model, plain = llama(), llama()
    for each in model, plain:
        each.add_adapter(lora_config())
    assert_saves_alike(split(model, mesh), plain, folder / "through transformers")

    model = split(with_lora(llama()), mesh)
    with mock.patch("peft.peft_model.safe_save_file") as write:
        model.save_pretrained(folder / "once")
        assert write.call_count == (dist.get_rank() == 0)
        model.save_pretrained(folder / "chosen", is_main_process=dist.get_rank() == 1)
        assert write.call_count == 1

    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(folder / "initial")
    model.save_pretrained(folder / "difference", path_initial_model_for_weight_conversion=folder / "initial")
    difference, initial = funcpar.load(folder / "difference"), funcpar.load(folder / "initial")
    for name, x in initial.items():
        assert_close(difference[name], torch.cat([x, x]) if "lora_A" in name else torch.cat([x, -x], 1))


class PeakMemory(TorchDispatchMode):
    """Finds the most bytes that new tensors hold at once. The profiler misses what gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.bytes = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and op._schema.returns[0].alias_info is None
        if is_new and result.is_cpu:
            self._storages.add(result.untyped_storage())
            self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._storages))
        return result


def memory(mesh, folder):
    model = split(mixtral(num_hidden_layers=6, intermediate_size=512), mesh)
    sizes = [x.nbytes for x in model.parameters()]
    file_bytes = 2 * max(sizes)
    assert sum(sizes) > 4 * file_bytes
    with (
        mock.patch.object(pretrained, "whole", side_effect=pretrained.whole) as gathers,
        PeakMemory() as peak,
    ):
        model.save_pretrained(folder, max_shard_size=file_bytes)
    in_transit = 2 * max(sizes)
    assert max(sizes) <= peak.bytes <= in_transit + (file_bytes if dist.get_rank() == 0 else 0)
    file_count = len(list(folder.glob("*.safetensors")))
    assert gathers.call_count <= len(sizes) + file_count  # a fused weight's parts may lie in two files


def failures(mesh, folder):
    rank = dist.get_rank()
    for model, writer in (llama(), "transformers.modeling_utils"), (with_lora(llama()), "peft.peft_model"):
        split(model, mesh)
        if rank == 0:
            message = error_of(model.save_pretrained, folder / "alone")
        else:
            message = error_of(from_local, IDS, mesh, P("data"))
        assert "if rank == 0" in message and "Every rank must" in message
        assert not (folder / "alone").exists()
        assert "same folder" in error_of(model.save_pretrained, folder / str(rank))
        assert "is a file" in error_of(model.save_pretrained, __file__)

        with (
            mock.patch(f"{writer}.safe_save_file", side_effect=OSError("The disk is full")),
            pytest.raises(OSError if rank == 0 else funcpar.Error, match="disk is full"),
        ):
            model.save_pretrained(folder / "full", max_shard_size=400)

        state = gather(model.state_dict())
        if rank == 0:  # whole tensors need no other rank
            model.save_pretrained(folder / writer, state_dict=state)
            assert list((folder / writer).glob("*.safetensors"))

    assert "funcpar.save" in error_of(
        model.get_base_model().save_pretrained, folder, distributed_checkpoint=True
    )
    with torch.device("meta"):
        empty = llama()
    assert "no data" in error_of(split(empty, mesh).save_pretrained, folder / "meta")


def a_slow_rank(mesh, folder):
    model = split(llama(), mesh)
    if dist.get_rank() == 0:
        with (
            mock.patch("funcpar.runtime.long_waits._PATIENCE_SECONDS", 0),
            mock.patch("warnings.warn") as warn,
        ):
            warn.side_effect = lambda *args, **kwargs: folder.mkdir(exist_ok=True)
            model.save_pretrained(folder)
        assert "on every rank" in warn.call_args_list[0].args[0]
    else:
        while not folder.exists():
            time.sleep(0.01)
        model.save_pretrained(folder)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), llama().state_dict())


def plain_adapters_on_rank_0_alone(mesh, folder):
    """A split base does not stop that, since none of its weights is saved."""
    through_transformers, plain = split(llama(), mesh), llama()
    for each in through_transformers, plain:
        each.add_adapter(lora_config())
    pairs = [(with_lora(split(llama(), mesh)), with_lora(llama())), (through_transformers, plain)]
    if dist.get_rank() == 0:
        for number, (model, plain) in enumerate(pairs):
            model.save_pretrained(folder / str(number))
            plain.save_pretrained(folder / f"plain {number}")
            assert files(folder / str(number)) == files(folder / f"plain {number}")


def parameters_from_shard(mesh, folder):
    """It must come before any `shard_module` in the process."""
    model = llama()
    doubled = funcpar.shard(
        lambda params: {name: 2 * x for name, x in params.items()}, mesh, out_specs=P("data")
    )
    params = doubled({name: x.detach() for name, x in model.named_parameters()})
    model.save_pretrained(folder, state_dict=params)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(dict(loaded.state_dict()), {name: 2 * x for name, x in model.state_dict().items()})


def on_two_ranks(folder):
    mesh = Mesh(data=2)
    parameters_from_shard(mesh, folder / "from shard")
    assert "peft" not in sys.modules
    for case in (training, formats, adapters, memory, failures, a_slow_rank, plain_adapters_on_rank_0_alone):
        dist.barrier()
        case(mesh, folder / case.__name__)


def test_real_ranks(tmp_path):
    """It is one test, since each launch imports transformers again."""
    run_on_ranks(2, on_two_ranks, tmp_path)


def test_a_simulated_mesh(tmp_path):
    mesh = Mesh(data=2)
    model = split(mixtral().bfloat16(), mesh)
    assert_saves_alike(model, mixtral().bfloat16(), tmp_path / "model", max_shard_size="1KB")
    assert_saves_alike(split(with_lora(llama()), mesh), with_lora(llama()), tmp_path / "adapter")
