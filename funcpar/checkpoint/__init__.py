"""Saves and loads trees of split tensors, through the interfaces of `torch.distributed.checkpoint` (DCP).

DCP divides the work between a planner, which knows the tensors, and a writer or a reader, which knows the
files. Each of the modules below says why DCP's own implementation of its part is not used.

| | runs the steps on all ranks | planner | writer or reader |
| --- | --- | --- | --- |
| save | `saving.py` | `save_planner.py` | `format/writer.py` |
| load | `loading.py` | `load_planner.py` | `format/reader.py`, or one in `importers/` |

`format/` is the layout on disk that `save` writes, and `importers/` reads other libraries' files. Neither
knows of the other. The modules import DTensor, which is slow, so they are imported on first use.

Apart from all this, `pretrained.py` lets transformers and PEFT write their own formats from a sharded module.
"""

from typing import Any

from funcpar._torch.dynamo import never_compiled
from funcpar.core.files import PathLike

__all__ = ["load", "save"]


@never_compiled
def save(tree: Any, path: PathLike) -> None:
    """Writes a checkpoint to the folder `path`, in the format of `torch.distributed.checkpoint`.

    With a process group up, every rank must call this. Each writes its own pieces of the DTensors; plain
    tensors and Python values are rank 0's. The checkpoint that was at `path` stays whole until the new one
    is.

    Args:
        tree: A pytree of tensors and plain Python values. A module, an optimizer or anything else with a
            `state_dict` method stands for its state dict.
        path: A new or empty folder, or an earlier checkpoint, on a file system that all ranks share.
    """
    from funcpar.checkpoint.saving import save_tree

    save_tree(tree, path)


@never_compiled
def load(path: PathLike, like: Any = None) -> Any:
    """The tree that was saved at `path`, on whatever mesh it was saved.

    Args:
        path: A folder written by `save` or by `torch.distributed.checkpoint`, or a safetensors file or a
            folder of them.
        like: A tree whose tensors give the layouts and devices to load into. It is not changed, and may hold
            meta tensors. If it holds a DTensor, every rank must call this, and reads only its own pieces.
            A module or a `torch.optim` optimizer, even one that has yet to step, stands for its state dict.
            Where `like` is None, tensors come back whole, on the CPU.
    """
    from funcpar.checkpoint.loading import load_tree

    return load_tree(path, like)
