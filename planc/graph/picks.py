"""Nodes that take a few fixed positions of a sequence, such as a class token."""

from planc.graph.model import Node
from planc.graph.trace import Traced


def picked_axis(traced: Traced, node: Node) -> int | None:
    """The axis, counted from the end, of which a node takes a few constant positions. The last holds the channels."""
    if node.op not in ("Gather", "Slice") or node.output in traced.known or traced.rank(node.input(0)) < 3:
        return None
    whole, part = traced.size(node.input(0)), traced.size(node.output)
    if not whole or not part or 4 * part > whole or not all(map(traced.is_constant, node.reads[1:])):
        return None
    axes = [node.get("axis", 0)] if node.op == "Gather" else constant_axes(traced, node, 3)
    rank = traced.rank(node.input(0))
    return axes[0] % rank - rank if len(axes) == 1 and 0 < axes[0] % rank < rank - 1 else None


def constant_axes(traced: Traced, node: Node, port: int) -> list[int]:
    """Empty where they are not stated, or not constant."""
    if node in traced.rejected:
        return []
    return node.integers("axes", traced.value(node.input(port)) if traced.is_constant(node.input(port)) else None) or []
