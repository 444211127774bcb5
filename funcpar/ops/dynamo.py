"""The one function that Dynamo is told to record without looking into it.

Telling it so imports Dynamo, which takes seconds. So this module is imported only while Dynamo is tracing.
"""

import sys
from typing import Any

import torch


@torch.compiler.allow_in_graph
def call_undecorated(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function under a decorator. It goes by name, since a graph cannot hold it as an argument."""
    return getattr(sys.modules[module], name).__wrapped__(*args, **kwargs)
