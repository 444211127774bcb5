"""What users call to shard a function or a module. `stages.py` shows how a call goes through the compiler."""

from funcpar.api import supplied_methods  # noqa: F401  (imported for what it sets)
