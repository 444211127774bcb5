"""The public functions that set or change the layout of a value: `constrain`, `gather` and `from_local`."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.pytree import tree_flatten, tree_map_only, tree_unflatten
from funcpar._torch.tracing import untransformed
from funcpar.api.hidden_tensors import refuse_hidden_tensors
from funcpar.api.pads import pad_value, spread_pads
from funcpar.api.spec_trees import spread
from funcpar.capture import is_capturing
from funcpar.capture.names import named_leaves
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.spec import P, resolve, splits_of
from funcpar.errors import ArgumentError, ArgumentTypeError, CaptureError
from funcpar.ops.constraint import constrained, encode
from funcpar.runtime import is_dtensor
from funcpar.runtime.world import world_agreement


def constrain(x: Any, spec: Any) -> Any:
    """Pins the layout of an intermediate tensor, or of a pytree of them. Outside `shard` it returns `x`.

    The gradient's layout is left to the planner.
    """
    if not is_capturing():
        return x
    leaves, tree = tree_flatten(x)
    pinned = []
    for leaf, leaf_spec in zip(leaves, spread(spec, x, "x", "The spec given to constrain"), strict=True):
        if leaf_spec is not None and isinstance(leaf, Tensor):
            leaf = constrained(leaf, encode(leaf_spec))
        pinned.append(leaf)
    return tree_unflatten(pinned, tree)


@never_compiled
def gather(tree: Any) -> Any:
    """Every tensor of a pytree as a plain, whole tensor. If any is split, every rank must call this."""
    leaves = [] if is_capturing() else named_leaves(tree, "tree")
    refuse_hidden_tensors(leaves, is_dtensor, "gather")
    tensors = [(path, untransformed(x)) for path, x in leaves if isinstance(x, Tensor)]
    dtensors: list[tuple[str, Any]] = [(path, x) for path, x in tensors if is_dtensor(x)]
    if not dtensors:
        return tree_map_only(Tensor, lambda x: x, tree)
    from funcpar.runtime.redistribute import gathered, gathering  # imports DTensor

    with gathering(dtensors):
        return tree_map_only(Tensor, lambda x: gathered(x) if is_dtensor(untransformed(x)) else x, tree)


@never_compiled
def from_local(tree: Any, mesh: Mesh | DeviceMesh, spec: Any, *, pad: Any = None) -> Any:
    """Declares the pieces that the ranks hold, such as a data loader's batches, to be one global value.

    Every rank must call this. Pieces are joined in the order of the ranks' coordinates, and may differ in
    length along a split dimension. On a simulated mesh this process holds everything, so `tree` is the whole.
    A piece that requires gradients gets its part of the global value's.

    Args:
        pad: A number, or a pytree prefix of numbers such as `{"input_ids": 0, "labels": -100}`. Each rank's
            tensor is filled with it, at the end of each unsplit dimension, up to the longest rank's. A
            tensor whose key is left out, or whose pad is None, is not padded.
    """
    mesh = as_mesh(mesh)
    mesh.check_world()
    if mesh.is_simulated:
        pieces, _ = _pieces_and_pads(tree, spec, pad, mesh)
        for name, x, its_spec in pieces:
            resolve(its_spec, tuple(x.shape), mesh.axis_names, mesh.grid, name)
        return tree
    if is_capturing():
        raise CaptureError(
            "from_local cannot be called inside a sharded function, where every tensor is a global value "
            "already. Call it first, and pass its result as an argument."
        )
    from funcpar.runtime.local import from_pieces  # imports DTensor

    with world_agreement().together(last_activity=None):
        pieces, pads = _pieces_and_pads(tree, spec, pad, mesh)
        values = iter(from_pieces(pieces, pads, mesh))
        return tree_map_only(Tensor, lambda _: next(values), tree)


def _pieces_and_pads(
    tree: Any, specs: Any, pads: Any, mesh: Mesh
) -> tuple[list[tuple[str, Tensor, P]], list[complex | None]]:
    """Each tensor that `from_local` is given, with its spec and the words that open an error about that.
    The second list has the number with which to pad each, or None."""
    pieces, piece_pads = [], []
    leaves = named_leaves(tree, "tree")
    refuse_hidden_tensors(leaves, lambda _: True, "from_local")
    leaf_specs = spread(specs, tree, "tree", "from_local's spec")
    for (path, x), spec, pad in zip(leaves, leaf_specs, spread_pads(pads, tree, "tree")):
        if not isinstance(x, Tensor):
            continue
        subject = f"from_local's spec for '{path}'"
        if is_dtensor(x):
            raise ArgumentTypeError(
                f"'{path}' is a DTensor, which is a global value already. Leave it out of from_local."
            )
        if spec is None or spec.free:
            raise ArgumentError(
                f"{subject} is {spec}, but must say how the pieces fit together, as P('data') does."
            )
        splits_by_dim = splits_of(spec, x.ndim, mesh.axis_names, subject)  # raises if the spec does not fit
        may_be_padded = pad is not None and not all(splits_by_dim)
        pieces.append((subject, x, spec))
        piece_pads.append(pad_value(pad, x.dtype, path) if may_be_padded else None)
    return pieces, piece_pads
