"""The workloads of `step_time.py`, and each contender's training loop for them."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from measuring import peak_bytes
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

import funcpar
from funcpar import P, Strided

AXIS = "ranks"


@dataclass
class Workload:
    """A model, its batch and its optimizer, with the names of the peers that it is compared with."""

    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]
    """`loss(run, *batch)` computes the loss, where `run` calls the model."""
    optimizer: str
    peers: tuple[str, ...]
    blocks: Callable[[nn.Module], Any] = lambda model: ()
    """Returns the model's submodules that FSDP2 wraps one by one."""
    megatron: dict[str, P] = field(default_factory=dict)
    """Megatron's spec for each parameter whose name ends in the key."""
    same_loss: bool = True
    """Whether all contenders must reach the same loss."""


@dataclass
class Contender:
    """One way to train a workload."""

    step: Callable[[], Tensor]
    """Trains on the batch once, and returns this rank's loss."""
    held: Callable[[], Any]
    """Returns the tensors that live between steps."""
    plan: Callable[[], funcpar.Plan] | None = None

    def timed(self) -> tuple[float, float]:
        """Takes a step. Returns its seconds until the slowest rank is done, and the ranks' mean loss."""
        _gather_numbers(0.0)
        start = time.perf_counter()
        loss = self.step().item()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        losses = _gather_numbers(loss)
        return time.perf_counter() - start, losses.mean().item()

    def peak(self, device: torch.device) -> int:
        """Returns the fullest rank's peak of live tensor bytes, in a step after the first."""
        peak_bytes(self.step, device)  # the profiler sees a buffer freed only if it saw it made
        return int(_gather_numbers(self._held_bytes() + peak_bytes(self.step, device)).max())

    def _held_bytes(self) -> int:
        tensors = (x.to_local() if isinstance(x, DTensor) else x for x in tree_leaves(self.held()))
        storages = (x.untyped_storage() for x in tensors if isinstance(x, Tensor))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _gather_numbers(number: float) -> Tensor:
    """Returns every rank's number, and so waits for all ranks."""
    sent = torch.full((dist.get_world_size(),), number, dtype=torch.float64)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return received


def gpt2(rows: int, tokens: int, quick: bool) -> Workload:
    """Makes the distilgpt2 workload. It has no dropout, so that the contenders' losses can be compared."""
    if quick:
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=2, n_head=4)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    columns, fused = P(None, AXIS), Strided(AXIS, 3)
    megatron = {"c_attn.weight": P(None, fused), "c_attn.bias": P(fused), "c_fc.weight": columns}
    megatron |= dict.fromkeys(["c_fc.bias", "c_proj.weight", "wte.weight"], P(AXIS))
    return Workload(
        model.eval(),
        (torch.randint(model.config.vocab_size, (rows, tokens)),),
        lambda run, batch: run(batch, labels=batch, use_cache=False).loss,
        "adamw",
        ("DDP", "DDP with ZeRO", "FSDP2"),
        lambda model: model.transformer.h,
        megatron,
    )


class LlamaBlock(nn.Module):
    """transformers' decoder layer, with its rotary embedding."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        self.layer = modeling_llama.LlamaDecoderLayer(config, 0)
        self.rotary = modeling_llama.LlamaRotaryEmbedding(config)

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1], device=x.device)[None]
        return self.layer(x, position_embeddings=self.rotary(x, positions))


def llama(width: int, rows: int, tokens: int, quick: bool) -> Workload:
    """Makes the workload of one Llama block. At a width of 2,048 it is a block of Llama 3.2 1B."""
    width = 256 if quick else width
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 2),
        attn_implementation="sdpa",
    )
    megatron = {f"{name}_proj.weight": P(AXIS) for name in ("q", "k", "v", "gate", "up")}
    megatron |= {f"{name}_proj.weight": P(None, AXIS) for name in ("o", "down")}
    return Workload(
        LlamaBlock(config),
        (torch.randn(rows, tokens, width),),
        lambda run, x: run(x).square().mean(),
        "adamw",
        ("DTensor", "Megatron by hand"),
        megatron=megatron,
    )


def resnet(rows: int, side: int, quick: bool) -> Workload:
    """Makes the ResNet-18 workload, in `channels_last`, which is quicker for DDP too.

    DDP does not share batch statistics between ranks, so it reaches another loss.
    """
    import torchvision

    side = 32 if quick else side
    images = torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)
    return Workload(
        torchvision.models.resnet18().to(memory_format=torch.channels_last),
        (images, torch.randint(1000, (rows,))),
        lambda run, images, labels: F.cross_entropy(run(images), labels),
        "sgd",
        ("DDP",),
        megatron={"conv1.weight": P(AXIS), "conv2.weight": P(None, AXIS)},
        same_loss=False,
    )


WORKLOADS = {
    "distilgpt2, 8 x 128": functools.partial(gpt2, 8, 128),
    "distilgpt2, 2 x 32": functools.partial(gpt2, 2, 32),
    "Llama block of 2,048, 2 x 64": functools.partial(llama, 2048, 2, 64),
    "Llama block of 512, 2 x 64": functools.partial(llama, 512, 2, 64),
    "ResNet-18, 32 images": functools.partial(resnet, 32, 224),
}
OPTIMIZERS: dict[str, tuple[Any, Any, dict[str, float]]] = {
    "adamw": (funcpar.optim.adamw, torch.optim.AdamW, {"lr": 1e-5}),
    "sgd": (funcpar.optim.sgd, torch.optim.SGD, {"lr": 1e-3, "momentum": 0.9}),
}


def make_workload(name: str, quick: bool, device: torch.device) -> Workload:
    """Makes the named workload, with the same weights and batch on every rank."""
    torch.manual_seed(0)
    workload = WORKLOADS[name](quick=quick)
    workload.model.to(device)
    workload.batch = tuple(x.to(device) for x in workload.batch)
    return workload


def pins(workload: Workload) -> dict[str, tuple[Any, ...]]:
    """Returns the usual layouts, each as `in_specs` for the parameters, buffers, optimizer state and
    batch."""
    megatron = {}
    for name, _ in workload.model.named_parameters():
        matches = [spec for ending, spec in workload.megatron.items() if name.endswith(ending)]
        megatron[name] = matches[0] if matches else P()
    return {
        "data parallel": (P(), P(), P(), P(AXIS)),
        "ZeRO": (P(), P(), None, P(AXIS)),
        "FSDP": (P(AXIS), P(), None, P(AXIS)),
        "Megatron": (megatron, P(), None, P()),
    }


def ours(workload: Workload, mesh: funcpar.Mesh, **options: Any) -> Contender:
    """Returns funcpar's contender: the whole step under `shard`, with donation and these options."""
    make, _, settings = OPTIMIZERS[workload.optimizer]
    model, optimizer = workload.model, make(**settings)

    def loss_fn(params: Any, buffers: Any, batch: Any) -> tuple[Tensor, Any]:
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}

        def run(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(model, (params, buffers), args, kwargs)

        return workload.loss(run, *batch), buffers

    def train_step(params: Any, buffers: Any, state: Any, batch: Any) -> tuple[Any, ...]:
        grads, (loss, buffers) = torch.func.grad_and_value(loss_fn, has_aux=True)(params, buffers, batch)
        params, state = optimizer.update(params, grads, state)
        return params, buffers, state, loss

    sharded = funcpar.shard(train_step, mesh, donate_argnums=(0, 1, 2), **options)
    params = {name: p.detach() for name, p in model.named_parameters()}
    buffers = {name: x.detach() for name, x in model.named_buffers()}  # the model serves other contenders
    state = [params, buffers, optimizer.init(params)]

    def step() -> Tensor:
        *state[:], loss = sharded(*state, workload.batch)
        return loss

    return Contender(step, lambda: (state, workload.batch), lambda: sharded.plan(*state, workload.batch))


def peer(
    name: str, workload: Workload, device: torch.device, compile: bool, microbatches: int = 1
) -> Contender:
    """Returns the contender that trains a copy of the workload with the named part of PyTorch."""
    _, optimizer_class, settings = OPTIMIZERS[workload.optimizer]
    model, batch = copy.deepcopy(workload.model), workload.batch
    ranks = init_device_mesh(device.type, (dist.get_world_size(),))
    run: Any = model
    if name == "DTensor":
        _split_by_dtensor(model.layer, ranks)
    elif name == "Megatron by hand":
        _split_by_hand(model.layer, ranks)
    else:
        batch = tuple(x.chunk(ranks.size())[dist.get_rank()] for x in batch)
    if name == "FSDP2":
        model.to(memory_format=torch.contiguous_format)  # it takes no other
        for module in (*workload.blocks(model), model):
            fully_shard(module, mesh=ranks, reshard_after_forward=False if microbatches > 1 else None)
    elif name.startswith("DDP"):
        run = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if compile and name == "FSDP2":
        for module in workload.blocks(model):
            module.compile()
    elif compile:
        run = torch.compile(run, dynamic=False)

    if name == "DDP with ZeRO":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class, fused=True, **settings)
    else:  # a fused kernel takes DTensors or plain tensors, not both
        plain = [p for p in model.parameters() if not isinstance(p, DTensor)]
        split = [p for p in model.parameters() if isinstance(p, DTensor)]
        groups = [{"params": params} for params in (plain, split) if params]
        if split and optimizer_class is torch.optim.SGD:  # DTensor has no rule for fused SGD
            optimizer = optimizer_class(groups, foreach=True, **settings)
        else:
            optimizer = optimizer_class(groups, fused=True, **settings)

    def backward(microbatch: Sequence[Tensor], is_last: bool) -> Tensor:
        if name == "FSDP2":  # it keeps the weights gathered from one microbatch to the next
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
            model.set_is_last_backward(is_last)
        with run.no_sync() if name.startswith("DDP") and not is_last else contextlib.nullcontext():
            loss = workload.loss(run, *microbatch) / microbatches
            loss.backward()
        return loss.detach()

    def step() -> Tensor:
        slices = zip(*(x.chunk(microbatches) for x in batch))
        losses = [backward(each, number == microbatches) for number, each in enumerate(slices, 1)]
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses[1:], losses[0])

    def held() -> Any:
        buckets = run.reducer._get_zeros_like_grad_buckets() if name.startswith("DDP") else []
        state = getattr(optimizer, "optim", optimizer).state
        return list(model.parameters()), list(state.values()), [each.buffer() for each in buckets], batch

    return Contender(step, held)


_COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_ROWS = ("self_attn.o_proj", "mlp.down_proj")


def _split_by_dtensor(layer: nn.Module, ranks: Any) -> None:
    """Splits a Llama layer as Megatron does, with DTensor's parallel styles.

    The inputs of attention and of the MLP each become a DTensor once, so that their gradients are reduced
    once.
    """
    from torch.distributed.tensor import Replicate

    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.register_forward_hook(lambda _, args, y: DTensor.from_local(y, ranks, [Replicate()]))
    styles = {name: ColwiseParallel() for name in _COLUMNS} | {name: RowwiseParallel() for name in _ROWS}
    parallelize_module(layer, ranks, styles)


class _SumGradient(torch.autograd.Function):
    """The identity, whose backward sums the gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad = grad.contiguous()
        dist.all_reduce(grad)
        return grad


class _Sum(torch.autograd.Function):
    """A sum over the ranks, whose backward is the identity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _split_by_hand(layer: nn.Module, ranks: Any) -> None:
    """Splits a Llama layer as Megatron does, with plain tensors and two all-reduces in each direction."""
    for name in _COLUMNS + _ROWS:
        linear = layer.get_submodule(name)
        piece = linear.weight.detach().chunk(ranks.size(), 1 if name in _ROWS else 0)[dist.get_rank()]
        linear.weight = nn.Parameter(piece.clone(memory_format=torch.contiguous_format))
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.register_forward_hook(lambda _, args, y: _SumGradient.apply(y))
    for name in _ROWS:
        layer.get_submodule(name).register_forward_hook(lambda _, args, y: _Sum.apply(y))
