"""Reads `TrainingArguments`: refuses those that funcpar cannot honour, and sizes the optimizer's state."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from funcpar.api.planning.default_limit import ADAMS_MOMENTS
from funcpar.core.mesh import Mesh
from funcpar.errors import ArgumentError

_COPIES_BY_OPTIMIZER = {
    "adamw_torch": 2,
    "adamw_torch_fused": 2,
    "adafactor": 0,
    "adagrad": 1,
    "rmsprop": 1,
    "sgd": 0,
}
"""The values of `optim` that work on split parameters, and how many copies of each their state holds."""

_OTHER_SHARDING = "funcpar splits the model itself, so leave it out."
_FIXES = {
    "fsdp": _OTHER_SHARDING,
    "deepspeed": _OTHER_SHARDING,
    "parallelism_config": _OTHER_SHARDING,
    "fp16": "Its gradient scaler cannot check split gradients. Use bf16=True.",
    "use_liger_kernel": "Its kernels cannot be captured. Leave it out: funcpar puts in kernels of its own.",
    "auto_find_batch_size": "Leave it out: the planner recomputes and splits until the batch fits.",
    "save_on_each_node": "All ranks write one checkpoint, so give output_dir a shared file system.",
    "enable_jit_checkpoint": "A signal may reach the ranks in different steps. Use save_steps.",
    "debug": "Its hooks read tensors' values within forward. Leave it out.",
    "torch_compile_mode": "Set torch_compile=True alone.",
    "predict_with_generate": "Call model.generate with the same prompts on every rank instead.",
    "activation_offloading": "Set gradient_checkpointing=True, or give the trainer a memory_limit.",
    "precompute_ref_log_probs": "It runs the model before that is split. Leave it out.",
}
"""The arguments that must be off, TRL's among them, and what to do instead."""


def check_arguments(args: Any, mesh: Mesh) -> None:
    """Raises if the arguments ask for something that funcpar would not do, or do not fit the mesh."""
    for setting, fix in _refused_settings(args):
        raise ArgumentError(f"funcpar's Trainer cannot honour {setting}. {fix}")
    mesh.check_world()
    processes = dist.get_world_size() if dist.is_initialized() else 1
    if args.world_size != processes:
        raise ArgumentError(
            f"{processes} ranks were launched, but transformers counts {args.world_size}. Launch with "
            "torchrun, and on a machine without a GPU set use_cpu=True in TrainingArguments."
        )
    if processes > 1 and mesh.is_simulated:
        raise ArgumentError(f"{processes} ranks were launched, so the mesh cannot have simulate=True.")
    if args.n_gpu > 1:
        raise ArgumentError(
            f"This process sees {args.n_gpu} GPUs, so transformers would use DataParallel. Launch with "
            f"`torchrun --nproc-per-node {args.n_gpu}`, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    names_its_device = mesh.given_device is not None or not mesh.is_simulated
    if args.device.type not in ("cpu", "cuda") or (names_its_device and mesh.device.type != args.device.type):
        raise ArgumentError(
            f"TrainingArguments put the batches on {args.device}, but the mesh runs on {mesh.device}. Set "
            "use_cpu=True, or give the mesh that device."
        )


def _refused_settings(args: Any) -> Iterator[tuple[str, str]]:
    for name, fix in _FIXES.items():
        if getattr(args, name, None):
            yield f"the argument {name}", fix
    if args.optim.value not in _COPIES_BY_OPTIMIZER:
        yield f"optim={args.optim.value!r}", f"Choose one of {', '.join(_COPIES_BY_OPTIMIZER)}."
    if args.torch_compile_backend not in (None, "inductor"):
        yield f"torch_compile_backend={args.torch_compile_backend!r}", "Set torch_compile=True alone."
    if (args.activation_checkpointing_kwargs or {}).get("offload"):
        yield "offload in activation_checkpointing_kwargs", "Give the trainer a memory_limit instead."
    if args.world_size > 1 and not args.accelerator_config.even_batches:
        yield "even_batches=False", "Every rank must run the same number of batches, so leave it out."


def optimizer_copies(args: Any, has_own_optimizer: bool) -> int:
    """How many tensors of a trained parameter's size the loop holds during forward and backward.

    An optimizer that the user supplies is taken to hold what Adam does.
    """
    state = ADAMS_MOMENTS if has_own_optimizer or args.optim_args else _COPIES_BY_OPTIMIZER[args.optim.value]
    accumulated_gradients = 1 if args.gradient_accumulation_steps > 1 else 0
    return state + accumulated_gradients
