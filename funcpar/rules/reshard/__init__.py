"""Reshards take a tensor from one layout to another. They are the only source of collectives.

`table.py` has one row for each kind of step, and other code learns all that it knows of a step from that row.
`code.py`, `joined.py` and `staging.py` hold the functions that the rows name. `costs.py` prices a step, and
`routes.py` finds the cheapest sequence of steps between two layouts.
"""

from funcpar.rules.reshard.code import Code, Transfer, flatten
from funcpar.rules.reshard.costs import (
    StepDtypes,
    local_bytes,
    packing_times,
    sent_bytes,
    step_bytes,
    step_dtypes,
    step_staging,
    step_time,
)
from funcpar.rules.reshard.routes import Routes, is_step, route
from funcpar.rules.reshard.staging import Staging, sums_by_gathering
from funcpar.rules.reshard.step import Place, ReshardStep
from funcpar.rules.reshard.table import RESHARDS, ReshardRow, join, row_of, step_code

__all__ = [
    "RESHARDS",
    "Code",
    "Place",
    "ReshardRow",
    "ReshardStep",
    "Routes",
    "Staging",
    "StepDtypes",
    "Transfer",
    "flatten",
    "is_step",
    "join",
    "local_bytes",
    "packing_times",
    "route",
    "row_of",
    "sent_bytes",
    "step_bytes",
    "step_code",
    "step_dtypes",
    "step_staging",
    "step_time",
    "sums_by_gathering",
]
