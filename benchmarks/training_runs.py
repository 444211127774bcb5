"""Compares predicted throughput with that of published training runs, none of which was used in the fit.

    python benchmarks/training_runs.py FILE [ID ...]

FILE lists the runs, as torchtitan, llm-foundry and Megatron-LM's authors published them. Each 16-bit run
without a pipeline is planned as a transformers model of the same shape, with its layout pinned and its blocks
checkpointed as they were. It is planned twice: as funcpar would run it, and with its authors' kernels, which
are FlashAttention-2 or a like kernel, and no other fusion unless the run was compiled.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from measuring import RESULTS, write_results
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import funcpar
from funcpar import Hardware, Mesh, P, Strided
from funcpar.capture.fusions import attention, bias_dropout_add, bias_gelu, linear, patterns
from funcpar.core.hardware import PRESETS

Run = dict[str, Any]

HARDWARE = {
    "a100-80gb": PRESETS["a100"],
    "a100-80gb-selene": PRESETS["a100"],
    "h100-80gb": PRESETS["h100"],
    # Its authors know only that its peak is between the SXM's and the NVL's. Its 500 W are nearer the NVL's.
    "h100-grand-teton": replace(
        PRESETS["h100"], memory=93 << 30, memory_bandwidth=2.4e12, flops_16=835e12, basis="assumed"
    ),
}
_LLAMAS = {  # blocks, width, hidden width, key heads, vocabulary
    "llama3-8b": (32, 4096, 14336, 8, 128256),
    "llama3-70b": (80, 8192, 28672, 8, 128256),
    "llama2-13b": (40, 5120, 13824, 40, 32000),
}
_MEGATRONS_VOCABULARY = 51200
_SPLIT_BY_INPUT = ("o_proj", "down_proj", "c_proj")


def is_megatron(run: Run) -> bool:
    return run["model"].startswith("megatron")


def model_of(run: Run, models: dict[str, Any]) -> torch.nn.Module:
    """Returns a Llama, or else a GPT-2, whose blocks are those of MPT and of Megatron."""
    if run["model"] in _LLAMAS:
        blocks, width, hidden, key_heads, vocabulary = _LLAMAS[run["model"]]
        config: Any = transformers.LlamaConfig(
            num_hidden_layers=blocks,
            hidden_size=width,
            intermediate_size=hidden,
            num_attention_heads=width // 128,
            num_key_value_heads=key_heads,
            vocab_size=vocabulary,
        )
    else:
        sizes, dropout = models[run["model"]], 0.1 if is_megatron(run) else 0.0
        config = transformers.GPT2Config(
            n_layer=sizes["layers"],
            n_embd=sizes["hidden"],
            n_head=sizes["heads"],
            n_positions=run["sequence"],
            vocab_size=sizes.get("vocab", _MEGATRONS_VOCABULARY),
            activation_function="gelu",
            attn_pdrop=dropout,
            resid_pdrop=dropout,
            embd_pdrop=dropout,
        )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def blocks_of(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def written_out_attention(
    module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, dropout: float, **__: Any
) -> tuple[torch.Tensor, None]:
    """Attends as Megatron did in 2022: the scores are in memory, and one kernel masks and normalises them."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.dropout(torch.softmax(q @ k.mT, dim=-1), dropout, True) @ v

    out = checkpoint(attend, q, k, v, use_reentrant=False) if module.recomputes_scores else attend(q, k, v)
    return out.transpose(1, 2), None


def every_other_matmul() -> Any:
    """Returns the contexts of torchtitan's policy, which keeps attention and every other matmul."""
    counts = {False: 0, True: 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keeps = "attention" in str(op)
        if op is torch.ops.aten.mm.default:
            counts[context.is_recompute] += 1
            keeps = counts[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def recompute_as_published(model: torch.nn.Module, run: Run) -> None:
    kind = run["recomputation"]
    if is_megatron(run):
        transformers.AttentionInterface.register("written_out", written_out_attention)
        model.config._attn_implementation = "written_out"
        for block in blocks_of(model):
            block.attn.recomputes_scores = kind == "attention_only"
    if kind in ("full", "selective_op"):
        policy = {"context_fn": every_other_matmul} if kind == "selective_op" else {}
        for block in blocks_of(model):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **policy)


def pin_activations(model: torch.nn.Module, run: Run) -> None:
    """Pins each matmul's result, so that the planner cannot improve on the published layout."""

    def pin(module: torch.nn.Module, spec: P) -> None:
        module.register_forward_hook(lambda module, args, out: funcpar.constrain(out, spec))

    between_matmuls = P("fsdp", "tp") if run["layout"].get("sequence_parallel", True) else P("fsdp")
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "gate_proj", "up_proj")):
            pin(module, P("fsdp", None, "tp"))
        elif name.endswith("c_attn"):
            pin(module, P("fsdp", None, Strided("tp", 3)))
        elif name.endswith(_SPLIT_BY_INPUT) or module in blocks_of(model):
            pin(module, between_matmuls)


def weight_spec(name: str, weight: torch.Tensor) -> P:
    if weight.ndim == 1:
        return P("fsdp", free="tp")
    owner = name.split(".")[-2]
    output_dim = 1 if owner.startswith("c_") else 0  # GPT-2 stores its weights transposed
    tp_dim = 1 - output_dim if owner in _SPLIT_BY_INPUT else output_dim
    split = Strided("tp", 3) if owner == "c_attn" else "tp"
    return P(split, "fsdp") if tp_dim == 0 else P("fsdp", split)


def cast_weights_when_called(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Has each layer cast its own float32 weights, as FSDP does, so that they are gathered in 16 bits."""

    def forward(module: torch.nn.Module, plain_forward: Callable[..., Any], *args: Any) -> Any:
        narrow = {name: weight.to(dtype) for name, weight in module.named_parameters()}
        with mock.patch.dict(module._parameters, narrow):
            return plain_forward(*args)

    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.forward = functools.partial(forward, module, module.forward)


def training_step(model: torch.nn.Module, optimizer: Any) -> Callable[..., Any]:
    def loss(params: Any, tokens: torch.Tensor) -> torch.Tensor:
        options = {"labels": tokens, "use_cache": False}
        return torch.func.functional_call(model, params, (tokens,), options).loss

    def step(params: Any, state: Any, tokens: torch.Tensor) -> Any:
        grads, value = torch.func.grad_and_value(loss)(params, tokens)
        grads, _ = funcpar.optim.clip_by_global_norm(grads, 1.0)
        return *optimizer.update(params, grads, state), value

    return step


@contextlib.contextmanager
def with_their_fusions(run: Run) -> Iterator[None]:
    """Turns off the fusions that the run lacked. Megatron had kernels of its own around its biases."""
    if run["compile"]:
        yield
        return
    kept = [*attention.STEPS]
    if is_megatron(run):
        kept = [*linear.STEPS, *bias_gelu.STEPS, *bias_dropout_add.STEPS]
    with (
        mock.patch.object(patterns, "_STEPS", kept),
        mock.patch.dict(patterns.PATTERNS, patterns._steps_by_function(), clear=True),
        mock.patch.dict(patterns.BY_LAST_OP, clear=True),
    ):
        yield


def with_their_attention(hardware: Hardware) -> Hardware:
    efficiency = hardware.attention_efficiency * hardware.portable_attention_speed
    return replace(hardware, attention_efficiency=efficiency, portable_attention_speed=1.0)


def predict(run: Run, models: dict[str, Any], hardware: Hardware) -> dict[str, Any]:
    optimizer = funcpar.optim.adamw(1e-4)
    with torch.device("meta"):
        model = model_of(run, models)
        params = {name: weight.detach() for name, weight in model.named_parameters()}
        arguments = params, optimizer.init(params), torch.zeros(run["global_batch"], run["sequence"]).long()
    cast_weights_when_called(model, torch.float16 if is_megatron(run) else torch.bfloat16)
    pin_activations(model, run)
    recompute_as_published(model, run)
    specs = {name: weight_spec(name, weight) for name, weight in params.items()}
    plan = funcpar.shard(
        training_step(model, optimizer),
        Mesh(fsdp=run["layout"].get("fsdp", 1), tp=run["layout"].get("tp", 1), hardware=hardware),
        in_specs=(specs, {"step": P(), "exp_avg": specs, "exp_avg_sq": specs}, P("fsdp")),
        donate_argnums=(0, 1),
        memory_limit=hardware.memory,
        microbatches=1,
        reduce_dtype=torch.float32 if "fp32" in run["precision"] else torch.bfloat16,
    ).plan(*arguments)
    return {
        "tokens per second": tokens_of_device(run) / plan.time,
        "GiB": plan.peak_memory / 2**30,
        "share in recomputation": plan.recomputation_time / plan.time,
    }


def tokens_of_device(run: Run) -> float:
    return run["global_batch"] * run["sequence"] / run["gpus"]


def compare(run: Run, models: dict[str, Any]) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    measured, hardware = run["measured"], HARDWARE[run["hardware"]]
    ours = predict(run, models, hardware)
    with with_their_fusions(run):
        theirs = predict(run, models, with_their_attention(hardware))
    return {
        **{key: run[key] for key in ("model", "hardware", "gpus", "recomputation", "compile")},
        "layout": {axis: size for axis, size in run["layout"].items() if axis in ("fsdp", "tp")},
        "published": measured.get("tokens_per_s_per_gpu")
        or tokens_of_device(run) / measured["seconds_per_step"],
        "funcpar's kernels": ours,
        "their kernels": theirs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("ids", nargs="*", metavar="ID", help="by default, all")
    options = parser.parse_args()
    published = json.loads(options.file.read_text())
    runs = {run["id"]: run for run in published["rows"] if run["layout"].get("pp", 1) == 1}
    if unknown := set(options.ids) - set(runs):
        parser.error(f"{min(unknown)} is none of {', '.join(runs)}")
    file = RESULTS / "training_runs.json"
    for name in options.ids or runs:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            result = pool.apply(compare, (runs[name], published["models"]))
        print(name, json.dumps(result), flush=True)
        results = (json.loads(file.read_text())["results"] if file.exists() else {}) | {name: result}
        write_results("training_runs", {each: results[each] for each in runs if each in results})


if __name__ == "__main__":
    main()
