"""Merges two nodes into one where a kernel can do the work of both, such as a norm and the add before it.

This comes after the choice of what to recompute, to which the nodes are worth more apart: a block can be run
again from the one sum that enters it, and a norm's result from the sum that its backward keeps anyway.

`merger.py` walks the graph. Each other file has a `TABLE` of the merges of one kind.
"""

from funcpar.ir.graph import Graph
from funcpar.ir.merges import casts, rotations, sums
from funcpar.ir.merges.merger import merged


def with_merges(graph: Graph) -> Graph:
    """Returns the graph with its nodes merged. Values keep their numbers, but some are no longer made, and
    some that one new node hands to the next have another dtype."""
    # Casts go first, since they are folded into passes that have one result.
    return merged(merged(graph, casts.TABLE), sums.TABLE | rotations.TABLE)
