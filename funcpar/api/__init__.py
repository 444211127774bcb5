"""What users call to shard a function or a module. `stages.py` shows how a call goes through the compiler."""

from funcpar.api import measure  # noqa: F401  (supplies `Hardware.measure`)
