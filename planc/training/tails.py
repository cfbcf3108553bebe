"""Where to distil a model that ends by selecting, as a detector with NMS does.

Two models select other rows, in another order and number, so they are matched on what they select from.
"""

from planc.graph.model import Graph
from planc.graph.operators import Trait, has

SELECTIONS = ("NonMaxSuppression", "NonZero", "TopK")


def before_selection(graph: Graph) -> list[str]:
    """The outputs, with those that follow a final selection replaced by what it reads of the layers' results."""
    layers = {node.output for node in graph.nodes if has(node.op, Trait.LAYER | Trait.WEIGHS)}
    learned, tail = layers | graph.descendants(layers), set[str]()
    for node in graph.nodes:
        if node.op in SELECTIONS and node.output in learned:
            after = {*node.outputs, *graph.descendants(node.outputs)}
            tail |= after if after.isdisjoint(layers) else set()
    read = {name for node in graph.nodes if node.output in tail for name in node.reads} & (learned - tail)
    ends = [name for node in graph.nodes if not has(node.op, Trait.MEASURES) for name in node.outputs if name in read]
    return list(dict.fromkeys([*(name for name in graph.outputs if name not in tail), *ends]))
