"""What users call to shard a function or a module. `sharded.py` shows how a call goes through the stages."""

from funcpar.api import measure  # noqa: F401  (supplies `Hardware.measure`)
