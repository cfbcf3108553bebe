"""Channel shuffles, and what they mean for the grouped convolutions around them."""

from math import gcd

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.graph.model import Node
from planc.graph.operators import Trait, form, has
from planc.graph.trace import UNKNOWN, Traced


def find_shuffle(traced: Traced, split: str) -> tuple[str, int, Array] | None:
    """The source, axis and permutation, if Reshape → `split` → Transpose → Reshape only reorders one axis.

    As a product, a shuffle would tie one channel of each group to the others, and a chain of shuffles ties them all.
    """
    graph = traced.graph
    first, middle = graph.producer.get(split), graph.only_user(split)
    last = middle and graph.only_user(middle.output)
    if not (first and middle and last) or (first.op, middle.op, last.op) != ("Reshape", "Transpose", "Reshape"):
        return None
    source, outer, inner = first.input(0), traced[first.input(0)], traced[split]
    if not outer or not inner or len(inner) != len(outer) + 1 or traced[last.output] != outer or UNKNOWN in outer:
        return None
    moved = [at for at, origin in enumerate(middle.get("perm", ())) if at != origin]
    if source in traced.known or len(moved) != 2 or moved[1] != moved[0] + 1:
        return None
    at = moved[0]
    if (*inner[:at], inner[at] * inner[at + 1], *inner[at + 2 :]) != outer or 1 in inner[at : at + 2]:
        return None
    return source, at, np.arange(outer[at]).reshape(inner[at : at + 2]).T.ravel()


def shuffles_groups(traced: Traced, count: int) -> bool:
    """Whether the graph has a channel shuffle of this many groups, or the Gather that a pruned shuffle becomes."""

    def shuffles(node: Node) -> bool:
        if node.op == "Reshape" and (found := find_shuffle(traced, node.output)):
            return (traced[node.output] or ())[found[1]] == count
        reorders = node.op == "Gather" and traced.is_constant(node.input(1)) and node.get("axis") == 1
        return reorders and traced.rank(node.output) > 2 and traced[node.output] == traced[node.input(0)]

    return memoize(traced, (shuffles_groups, count), lambda: any(map(shuffles, traced.graph.nodes)))


def shuffled_classes(traced: Traced, node: Node) -> Array | None:
    """A number for each output of a grouped convolution that is shuffled into another, if the usual ties won't do.

    The second one loses the same positions in each group. If the first did so too, and its groups' width were no
    multiple of their count, all channels would be tied together. But it need only lose as many filters from each
    group, and each of these classes has as many in each.
    """
    count, first = node.get("group", 1), _next_mixer(traced, node.output)
    if count == 1 or not first or first.op != "Reshape" or not (found := find_shuffle(traced, first.output)):
        return None
    _, at, order = found
    middle = traced.graph.only_user(first.output)
    last = middle and traced.graph.only_user(middle.output)
    second, width = last and _next_mixer(traced, last.output), len(order) // count
    if at != 1 or (traced[first.output] or ())[1] != count or not width % count:
        return None
    if not second or form(second.op).op != "Conv" or second.get("group") != count:
        return None
    classes: Array = np.argsort(order) % width // gcd(width, count)
    return classes


def _next_mixer(traced: Traced, name: str) -> Node | None:
    """The first reader of a tensor's channels that does not treat each of them alone."""
    width = (traced[name] or ())[1:2]
    while (user := traced.graph.only_user(name)) and (traced[user.output] or ())[1:2] == width:
        depthwise = form(user.op).op == "Conv" and (user.get("group"),) == width
        if not depthwise and user.op != "BatchNormalization" and not has(user.op, Trait.POINTWISE | Trait.QUANTIZES):
            break
        name = user.output
    return user
