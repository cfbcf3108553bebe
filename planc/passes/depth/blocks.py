"""What can go whole: a branch that is added to a cheaper one, and a layer whose only reader can stand in for it."""

from collections.abc import Collection
from dataclasses import dataclass
from math import prod

import numpy as np

from planc.graph.layers import Layer, find_layers, is_batch_norm
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import output_bias, writable
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced


@dataclass(frozen=True, eq=False)
class Block:
    nodes: frozenset[Node]
    """All that goes with it."""
    layers: list[Layer]
    source: str
    """The tensor that takes the place of the block's result."""
    result: str
    reader: Layer | None = None
    """The layer that stands in for it. None for a branch, whose `result` is the sum."""

    @property
    def name(self) -> str:
        return self.layers[-1].name


def find_blocks(traced: Traced, named: Collection[str] = ()) -> dict[str, Block]:
    """Those that save work, and those `named`, which did before they lost channels."""
    graph, layers = traced.graph, {layer.node: layer for layer in find_layers(traced)}
    sums = (node for node in graph.nodes if node.op == "Add" and traced.known.isdisjoint(node.inputs))
    branches = [block for node in sums if (block := _branch(traced, layers, node, named))]
    # Of nested branches, as in a sum of many, the inner ones are the finer choice.
    found: dict[str, Block] = {}
    taken: set[Node] = set()
    for block in branches:
        if taken.isdisjoint(block.nodes):
            found[block.name] = block
            taken |= block.nodes
    for layer in layers.values():
        plain = _plain(traced, layers, layer) if layer.input_width <= layer.width or layer.name in named else None
        if plain and plain.reader and taken.isdisjoint((layer.node, plain.reader.node)):
            found[plain.name] = plain
    return found


def _branch(traced: Traced, layers: dict[Node, Layer], total: Node, named: Collection[str]) -> Block | None:
    if len(set(total.inputs)) != 2 or any(traced[name] != traced[total.output] for name in total.inputs):
        return None
    sides = [_feeding_only(traced, total, name) for name in total.inputs]
    inside = [
        sorted((layers[node] for node in side if node in layers), key=lambda each: each.node.index) for side in sides
    ]
    weights = [(bool(each) and each[-1].name in named, sum(prod(one.weight_shape) for one in each)) for each in inside]
    port = int(weights[1] > weights[0])
    shortcut = total.inputs[1 - port]
    # The two sides must part at one tensor. Else the sum joins two things, and one cannot stand for both.
    if not inside[port] or _origins(traced, sides[port]).isdisjoint({shortcut, *_origins(traced, sides[1 - port])}):
        return None
    return Block(frozenset(sides[port]), inside[port], shortcut, total.output)


def _feeding_only(traced: Traced, total: Node, name: str) -> set[Node]:
    """The nodes whose values reach nothing but this input of the sum, and perhaps an output such as a cache."""
    graph, region, pending = traced.graph, set[Node](), [name]

    def is_spent(tensor: str) -> bool:
        return all(
            user in region or (user is total and tensor == name) or user.output in traced.known or _is_output(user)
            for user in graph.users[tensor]
        )

    def _is_output(user: Node) -> bool:
        return user.output in graph.outputs and not graph.users[user.output] and user is not total

    while pending:
        node = graph.producer.get(pending.pop())
        if node and node not in region and node.output not in traced.known and all(map(is_spent, node.outputs)):
            region.add(node)
            pending += node.reads
    return region


def _origins(traced: Traced, nodes: set[Node]) -> set[str]:
    made = {name for node in nodes for name in node.outputs}
    return {name for node in nodes for name in node.reads if name not in made and name not in traced.known}


def _plain(traced: Traced, layers: dict[Node, Layer], layer: Layer) -> Block | None:
    graph, nodes, name = traced.graph, {layer.node}, layer.node.output
    while (user := graph.only_user(name)) and _is_activation(traced, user):
        nodes.add(user)
        name = user.output
    reader = layers.get(user) if user else None
    if reader is None or not all(_is_dense(traced, each) for each in (layer, reader)):
        return None
    if traced[layer.data] is None or (layer.input_axis, len(layer.weight_shape)) != (
        reader.input_axis,
        len(reader.weight_shape),
    ):
        return None
    before, after = (np.delete(traced[each] or (), layer.input_axis) for each in (layer.data, name))
    return Block(frozenset(nodes), [layer], layer.data, name, reader) if np.array_equal(before, after) else None


def _is_activation(traced: Traced, node: Node) -> bool:
    alone = sum(name not in traced.known for name in node.reads) == 1
    return is_batch_norm(traced.graph, node) or (alone and (has(node.op, Trait.POINTWISE) or node.op == "Dropout"))


def _is_dense(traced: Traced, layer: Layer) -> bool:
    plain = layer.groups == 1 and not layer.transposed and layer.data_port == 0 and has(layer.node.op, Trait.LAYER)
    own = writable(traced, layer.weight) and not shared_kernels(traced.graph, [layer])
    return plain and own and not np.isnan(output_bias(traced, layer)).any()
