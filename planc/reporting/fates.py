"""What became of each layer: it runs in int8, was fused into a neighbour, or was removed.

This is read from the graphs, so it also holds beside a model that another tool made.
"""

from collections.abc import Collection
from typing import Literal

from planc.graph.model import Graph, Node
from planc.graph.trace import Traced
from planc.measure.counts import Row

Fate = Literal["int8", "fused", "removed"]
_AFFINE = ("BatchNormalization", "Add", "Sub", "Mul", "Div")


def fates_of_missing(traced: Traced, rows: list[Row], present: Collection[str]) -> dict[str, Fate]:
    """For the `rows` of the earlier model whose names are no longer `present`."""
    layers = [row for row in rows if row.macs]
    summands = {_summand(traced.graph, row.node) for row in layers if row.name in present}
    # The layers whose work is still done, by themselves or by a parallel one that took it over.
    working = {row.node for row in layers if _summand(traced.graph, row.node) in summands}
    fates: dict[str, Fate] = {}
    for row in (row for row in rows if row.name not in present):
        hosts = _hosts(traced, row.node) if _scaled(traced, row.node) else [row.node]
        fused = not working.isdisjoint(hosts) or _summand(traced.graph, row.node) in summands
        fates[row.name] = "fused" if fused else "removed"
    return fates


def _scaled(traced: Traced, node: Node) -> str | None:
    """The tensor that a node scales or shifts by constants, if that is all it does."""
    variables = [name for name in node.inputs if name not in traced.known]
    return variables[0] if node.op in _AFFINE and len(variables) == 1 else None


def _hosts(traced: Traced, node: Node) -> list[Node | None]:
    """The nodes on both ends of a run of scales and shifts. It can fold into either."""
    graph = traced.graph
    before: Node | None = node
    after: Node | None = node
    while before and (name := _scaled(traced, before)):
        before = graph.producer.get(name) if graph.only_user(name) else None
    while after and _scaled(traced, after):
        after = graph.only_user(after.output)
    return [before, after]


def _summand(graph: Graph, node: Node) -> tuple[str, str]:
    """A layer's input, and the sum that it ends in. Layers that share both can be merged into one."""
    end = node.output
    while (user := graph.only_user(end)) and user.op in ("BatchNormalization", "Add"):
        end = user.output
    return node.input(0), end
