"""A decoder with one head, on one sequence: only a split along the sequence can divide its attention."""

import dataclasses
import functools

import torch
import transformers
from torch.func import functional_call, grad_and_value
from torch.testing import assert_close

import funcpar
from funcpar import P
from funcpar.core.hardware import PRESETS

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
KINDS = ("causal", "padded", "window", "packed")
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-5, torch.bfloat16: 2e-2}  # Its norms work in float32.


def slow_mesh(**axes):
    """On devices this slow, splitting pays even for a short sequence."""
    speeds = dict.fromkeys(["flops_16", "flops_32", "flops_64", "memory_bandwidth"], 1e7)
    return funcpar.Mesh(hardware=dataclasses.replace(PRESETS["cpu"], **speeds), **axes)


def decoder_step(kind, dtype, device="cpu", heads=1, **config):
    torch.manual_seed(0)
    config |= {"num_attention_heads": heads, "num_key_value_heads": 1, "max_position_embeddings": 1 << 20}
    config = transformers.MistralConfig(**SIZES, **config, sliding_window=20 if kind == "window" else None)
    model = transformers.MistralForCausalLM(config).to(device, dtype)

    def loss(params, batch):
        return functional_call(model, params, (), batch | {"use_cache": False}).loss

    return grad_and_value(loss), {name: x.detach() for name, x in model.named_parameters()}


def one_sequence(kind, length, device="cpu"):
    tokens, positions = torch.randint(32, (1, length)), torch.arange(length)[None]
    batch = {"input_ids": tokens, "labels": tokens}
    if kind == "padded":  # The padding hides all the keys that the first rank has.
        is_token = positions > length // 2
        batch |= {"attention_mask": is_token.long(), "labels": tokens.masked_fill(~is_token.roll(1), -100)}
    if kind == "packed":
        batch["position_ids"] = positions % (length // 3 + 2)
    return {name: x.to(device) for name, x in batch.items()}


def along_the_sequence(step, mesh, **options):
    return funcpar.shard(step, mesh, in_specs=(P(), P(None, tuple(mesh.shape))), **options)


def query_splits(plan):
    """The splits of the queries in each of the plan's attention ops."""
    nodes, found = plan.timeline.tasks.graph.nodes, []
    for instruction in plan.schedule.instructions:
        if hasattr(instruction, "node") and "attention" in nodes[instruction.node].call.op.name():
            found.append([split for factor, split in instruction.strategy.splits if factor == "q"])
    return found


def check_decoder(kind, mesh, length, dtype, heads=1):
    """Compares with eager PyTorch, and returns the plan."""
    step, params = decoder_step(kind, dtype, mesh.device, heads)
    batch, sharded = one_sequence(kind, length, mesh.device), along_the_sequence(step, mesh)
    close = functools.partial(assert_close, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    close(funcpar.gather(sharded(params, batch)), step(params, batch))
    plan = sharded.plan(params, batch)
    assert len(query_splits(plan)) == 2 and all(query_splits(plan)), str(plan)
    assert not any(meta.shape[-2:] == (length, length) for meta in plan.timeline.tasks.graph.values)
    return plan
