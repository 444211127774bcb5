"""The fused op `attention`, for the calls that PyTorch's kernels cannot take without a cost.

Their dropout masks depend on the layout, and they know a sliding window or packed documents only as a mask
with an entry for each query and key. On a GPU a flash kernel of our own runs the op.

| file | job |
| --- | --- |
| `formula.py` | The op's arguments, and its arithmetic in PyTorch's ops |
| `blockwise.py` | Runs it a tile at a time where no kernel does, as on a CPU |
| `passes.py` | The two passes, with their sharding rules |
| `costs.py` | What those rules share with the rules of PyTorch's kernels |
"""

from funcpar.ops.attention.passes import ATTENTION, BACKWARD, FORWARD, attention

__all__ = ["ATTENTION", "BACKWARD", "FORWARD", "attention"]
