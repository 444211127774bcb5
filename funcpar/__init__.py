"""Write a PyTorch function for one device, run it on many."""

from funcpar import nn, ops, optim, random
from funcpar.api.check_rule import check_rule
from funcpar.api.shard_module import shard_module
from funcpar.api.sharded import shard
from funcpar.api.values import constrain, from_local, gather
from funcpar.checkpoint import load, save
from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, Strided
from funcpar.errors import Error
from funcpar.ops.warmup import warmup
from funcpar.planner.plan import Plan, load_plan
from funcpar.report.profiling import profile
from funcpar.report.strategies import strategies
from funcpar.rules.user import register_rule

__all__ = [
    "Error",
    "Hardware",
    "Mesh",
    "P",
    "Plan",
    "Strided",
    "check_rule",
    "constrain",
    "from_local",
    "gather",
    "load",
    "load_plan",
    "nn",
    "ops",
    "optim",
    "profile",
    "random",
    "register_rule",
    "save",
    "shard",
    "shard_module",
    "strategies",
    "warmup",
]
