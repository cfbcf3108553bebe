"""Which node really stops a rule, where the rule only sees an unknown shape."""

from planc.base.memo import memoize
from planc.graph.model import Node
from planc.graph.scopes import spoken
from planc.graph.trace import Traced


def unknown_shape_cause(traced: Traced, node: Node) -> str:
    """The rest of a sentence that begins with the node's operator."""
    origin = memoize(traced, unknown_shape_cause, lambda: _origins(traced)).get(node, node)
    if origin is node:
        return "gives an output whose shape is not known before the model runs"
    op = spoken(traced.graph, origin)
    return f"follows {op} {origin.label!r}, whose output's shape is not known before the model runs"


def _origins(traced: Traced) -> dict[Node, Node]:
    """For each node that reads a tensor of unknown shape: the first node on the way there that made one."""
    origins: dict[Node, Node] = {}
    for node in traced.graph.nodes:
        makers = (traced.graph.producer.get(name) for name in node.reads if traced.size(name) is None)
        if maker := next(filter(None, makers), None):
            origins[node] = origins.get(maker, maker)
    return origins
