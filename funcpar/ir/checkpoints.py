"""Has backward run each block under `torch.utils.checkpoint` again, so that forward keeps only its inputs.

As in PyTorch, a block runs again just before its own backward pass, in its first order, and only as far as
that pass needs. A block within another runs once more for each block around it.
"""

from collections.abc import Iterator, Mapping, Sequence

from funcpar.ir.graph import BACKWARD, FORWARD, Graph, Node
from funcpar.ir.passes import GraphBuilder, reading
from funcpar.ir.regions import regions_of


def with_checkpoints(graph: Graph) -> Graph:
    """Returns the graph in which the backward pass of each checkpointed block reads recomputed values."""
    if not graph.has_checkpoints:
        return graph
    recomputer = _Recomputer(graph)
    builder = recomputer.builder
    for region in regions_of(graph):
        nodes = graph.nodes[region.nodes.start : region.nodes.stop]
        builder.nodes += recomputer.with_blocks(nodes, depth=0) if region.kind == BACKWARD else nodes
    return builder.finish(graph.outputs)


class _Recomputer:
    """Adds copies of a graph's forward nodes to its backward passes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.builder = GraphBuilder(graph)
        self._makers: Mapping[int, int] = {
            value: number
            for number, node in enumerate(graph.nodes)
            if node.phase == FORWARD and not node.draws
            for value in node.results
        }
        """The node that makes each value, if it is in forward and would give the same value again."""

    def with_blocks(self, backward: Sequence[Node], depth: int) -> list[Node]:
        """Returns these backward nodes with the second runs of their blocks, from this depth of nesting."""
        nodes = []
        for block, stretch in _stretches(backward, depth):
            if block is None:
                nodes += stretch
            else:  # The second runs of its inner blocks read what its own second run makes.
                nodes += self._with_block(block, self.with_blocks(stretch, depth + 1))
        return nodes

    def _with_block(self, block: int, backward: list[Node]) -> list[Node]:
        """Returns the second run of one block, followed by its backward pass, which reads from that."""
        needed: set[int] = set()
        pending = [value for node in backward if block in node.origin.checkpoints for value in node.operands]
        while pending:
            number = self._makers.get(pending.pop())
            if number is None or number in needed:
                continue
            if block in self._graph.nodes[number].origin.checkpoints:
                needed.add(number)
                pending += self._graph.nodes[number].operands

        copies: dict[int, int] = {}
        nodes = [self.builder.recomputing(self._graph.nodes[number], copies) for number in sorted(needed)]
        nodes += [reading(node, copies) if block in node.origin.checkpoints else node for node in backward]
        return nodes


def _stretches(backward: Sequence[Node], depth: int) -> Iterator[tuple[int | None, list[Node]]]:
    """Cuts backward nodes wherever another block of this depth begins, and yields each block with its nodes.

    A node of no such block ends no stretch, since it may only store a gradient in the middle of one.
    """
    block = None
    stretch: list[Node] = []
    for node in backward:
        blocks = node.origin.checkpoints
        if len(blocks) > depth and blocks[depth] != block:
            yield block, stretch
            block, stretch = blocks[depth], []
        stretch.append(node)
    yield block, stretch
