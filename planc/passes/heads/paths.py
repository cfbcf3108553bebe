"""Attention whose queries, keys and values are only moved and scaled on their way from and to a layer.

Along such a path, each head's channels can be mixed by any invertible matrix that the other end undoes.
"""

from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.layers import Layer, find_fed_layers
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import BIAS_PORT, bias_slot, output_bias, stored_as, writable
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced
from planc.graph.weights import along

_REGROUPS = Trait.RESHAPES | Trait.REORDERS
MAX_STEPS = 32


@dataclass(frozen=True)
class Projection:
    """The channels of a layer that each head has, as [heads, width]. `tensor` holds their values."""

    layer: Layer
    channels: Array
    tensor: str


@dataclass(frozen=True)
class Attention:
    scores: Node
    """Multiplies queries by keys."""
    mixing: Node
    """Multiplies the weights by the values."""
    query: Projection
    key: Projection
    value: Projection
    reader: Projection
    scales: list[tuple[Node, int]]
    """Each Mul or Div that scales the scores, before or after they are made, with the port of its number."""


@dataclass(frozen=True)
class _Path:
    layer: Layer
    biased: str
    steps: list[tuple[Node, str]]
    """Each node from the layer on, with the output that is followed."""
    channels: Array
    """[batch × heads, width]"""


class _NotPlainError(Exception):
    pass


def find_attention(traced: Traced) -> list[Attention]:
    layers = {layer.node: layer for layer in find_fed_layers(traced)}
    found = []
    for node in traced.graph.nodes:
        if node.op == "MatMul" and node not in layers:
            try:
                found.append(_attention(traced, layers, node))
            except (_NotPlainError, NotEvaluableError):
                continue
    return found


def _require(condition: object) -> None:
    if not condition:
        raise _NotPlainError


def _attention(traced: Traced, layers: dict[Node, Layer], scores: Node) -> Attention:
    graph, mixing = traced.graph, _next_product(traced, scores)
    query, key, value = paths = [
        _path_to(traced, layers, name, tokens)
        for name, tokens in zip((*scores.inputs, mixing.input(1)), (-2, -1, -2), strict=True)
    ]
    batches = {(traced[name] or ())[:-2] for name in (*scores.inputs, *mixing.inputs)}
    _require(len(batches) == 1)
    inside = {scores, mixing, *(node for path in paths for node, _ in path.steps)}
    for name in (name for path in paths for _, name in path.steps):
        _require(name not in graph.outputs and all(user in inside or user.op == "Shape" for user in graph.users[name]))
    heads = np.unique(np.hstack([path.channels for path in paths]), axis=0)
    by_head = np.hsplit(heads, np.cumsum([query.channels.shape[1], key.channels.shape[1]]))
    projections = [Projection(path.layer, channels, path.biased) for path, channels in zip(paths, by_head, strict=True)]
    used = [
        (projection.layer, channel) for projection in projections for channel in projection.channels.ravel().tolist()
    ]
    _require(len(set(used)) == len(used))
    return Attention(
        scores,
        mixing,
        projections[0],
        projections[1],
        projections[2],
        _reader(traced, layers, mixing, value, by_head[2]),
        _scales(traced, scores, [node for path in (query, key) for node, _ in path.steps]),
    )


def _scales(traced: Traced, scores: Node, before: list[Node]) -> list[tuple[Node, int]]:
    return [
        (node, port)
        for node in (*before, *filter(None, [traced.graph.only_user(scores.output)]))
        for port in {"Mul": (0, 1), "Div": (1,)}.get(node.op, ())
        if node.input(port) in traced.known and traced.size(node.input(port)) == 1
    ]


def _next_product(traced: Traced, scores: Node) -> Node:
    graph, reached = traced.graph, {scores.output}
    for node in graph.nodes[scores.index + 1 : scores.index + 16 * MAX_STEPS]:
        if node.op != "Shape" and not reached.isdisjoint(node.reads):
            if node.op == "MatMul" and node.input(0) in reached:
                return node
            reached.update(node.outputs)
    raise _NotPlainError


def _path_to(traced: Traced, layers: dict[Node, Layer], name: str, token_axis: int) -> _Path:
    steps: list[tuple[Node, str]] = []
    while (node := traced.graph.producer.get(name)) and len(steps) < MAX_STEPS and traced.size(name):
        steps.insert(0, (node, name))
        if layer := layers.get(node):
            break
        name = next((read for read in node.inputs if read not in traced.known), "")
    else:
        raise _NotPlainError
    slot, rank = bias_slot(traced, _checked(traced, layer)), traced.rank(name)
    _require(not layer.node.input(BIAS_PORT) or (slot and slot[0] is layer.node))
    start = 2 if slot and slot[0].op == "Add" else 1
    channels = np.broadcast_to(along(np.arange(layer.width), layer.output_axis, rank), traced[name] or ())
    for node, output in steps[start:]:
        channels = _moved(traced, node, output, channels)
    _require(channels.ndim > 2 and len(steps) >= start)
    return _Path(layer, steps[start - 1][1], steps, _per_slab(channels, token_axis))


def _checked(traced: Traced, layer: Layer) -> Layer:
    """A change of basis would lose too much to rounding in fewer than 32 bits."""
    _require(layer.groups == 1 and writable(traced, layer.weight) and not np.isnan(output_bias(traced, layer)).any())
    _require(not shared_kernels(traced.graph, [layer]))  # Each use would need a copy in its own basis.
    _require(all(dtype.itemsize >= 4 for dtype in map(traced.dtype, (layer.weight, stored_as(traced, layer.weight)))))
    return layer


def _moved(traced: Traced, node: Node, output: str, channels: Array) -> Array:
    """Where a node puts the channels."""
    others = [name for name in node.inputs if name and name in traced.known]
    _require(len(others) == len(node.reads) - 1 and (node.op == "Mul" or node.input(0) not in traced.known))
    if node.op in ("Mul", "Div"):
        _require(traced.size(others[0]) == 1 and traced[output] == channels.shape)
        return channels
    _require(has(node.op, _REGROUPS | Trait.PICKS))
    moved = evaluate(node, [channels, *map(traced.value, node.inputs[1:])], traced.graph.opsets)
    return moved[node.outputs.index(output)]


def _per_slab(channels: Array, token_axis: int) -> Array:
    """Every token must have the same channels."""
    by_token = np.moveaxis(channels, token_axis, 0)
    _require((by_token == by_token[0]).all())
    slabs: Array = by_token[0].reshape(-1, by_token.shape[-1])
    return slabs


def _reader(traced: Traced, layers: dict[Node, Layer], mixing: Node, value: _Path, by_head: Array) -> Projection:
    name, shape = mixing.output, traced[mixing.output] or ()
    _require(traced.size(name))
    channels = np.broadcast_to(value.channels.reshape(*shape[:-2], 1, -1), shape)
    while (node := traced.graph.only_user(name)) and has(node.op, _REGROUPS):
        channels, name = _moved(traced, node, node.output, channels), node.output
    if not (node and (layer := layers.get(node)) and layer.data == name):
        raise _NotPlainError
    [read] = _per_slab(np.moveaxis(channels, layer.input_axis, -1).reshape(-1, layer.input_width), 0)
    _require(len(read) == by_head.size == len(np.unique(read)))
    order = np.argsort(read)
    return Projection(_checked(traced, layer), order[np.searchsorted(read, by_head, sorter=order)], name)
