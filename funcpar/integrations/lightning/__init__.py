"""A strategy for Lightning's `Trainer`, which gives the numbers of its DDP strategy.

A `training_step` is ordinary Python that logs, counts and reads values, so it is not captured. It runs on
each rank with that rank's batch, as under DDP. The modules that it calls are sharded, each as one *part*.

| file | job |
| --- | --- |
| `strategy.py` | The methods that Lightning calls |
| `parts.py` | Finds the parts, shards each in its first call, and takes over its later calls |
| `methods.py` | Swaps a module's methods for that |
| `joining.py` | Says which calls of a transformers model may run on all ranks' batches at once |
| `calls.py`, `../turns.py` | Send each rank's arguments to all, and run any other part on them in turn |
| `whole_copies.py` | Gives the code outside the parts whole copies of split parameters |
| `replicas.py` | Does DDP's work for the parameters and buffers that are not split |
| `checkpoints.py` | Gathers a checkpoint into Lightning's usual file, and loads optimizers from it |
"""

from funcpar.integrations.lightning.strategy import Strategy

__all__ = ["Strategy"]
