"""Kernels and matrices that several layers use. Vectors are never shared: exporters merge those that are only equal."""

from collections.abc import Sequence

from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has


def shared_kernels(graph: Graph, layers: Sequence[Layer]) -> dict[str, list[tuple[Node, int]]]:
    """The stored tensors behind the layers' weights that are read more than once, each with all of its uses."""
    pending = [layer.weight for layer in layers]
    pending += [layer.node.input(2) for layer in layers if has(layer.node.op, Trait.RECURS)]
    behind = set(pending)
    while pending:
        if (node := graph.producer.get(pending.pop())) and not has(node.op, Trait.MEASURES):
            pending += set(node.reads) - behind
            behind.update(node.reads)
    kernels = [name for name in sorted(behind) if name in graph.stored and _is_kernel(graph, name)]
    uses = {name: graph.uses(name) for name in kernels}
    return {name: found for name, found in uses.items() if len(found) > 1 or _readers(graph, name) > 1}


def parted(editor: Editor, layers: Sequence[Layer]) -> set[Node]:
    """The nodes that shared a kernel, and no longer read one tensor after the edits so far."""
    found: set[Node] = set()
    for uses in shared_kernels(editor.graph, layers).values():
        reads = [editor.input(*use) for use in uses]
        if len(set(reads)) > 1 and reads != [node.input(port) for node, port in uses]:
            found.update(node for node, _ in uses)
    return found


def _is_kernel(graph: Graph, name: str) -> bool:
    return sum(size > 1 for size in graph.stored[name].dims) > 1


def _readers(graph: Graph, name: str) -> int:
    """Several Slices may put one weight together."""
    return sum(not has(user.op, Trait.MEASURES) for user in graph.users[name])
