"""What lies around a layer: where its input channels are best observed, and what becomes of its output."""

from dataclasses import dataclass
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.graph.activations import activation
from planc.graph.evaluate import evaluate
from planc.graph.layers import Layer, is_batch_norm
from planc.graph.operators import Trait, has
from planc.graph.parameters import batch_norm_affine, channel_vector, from_end
from planc.graph.picks import picked_axis
from planc.graph.trace import Traced
from planc.measure.work import is_spatial_mean

_GRID = np.linspace(-12, 12, 241)
MAX_READOUT = 2
FLAT_SLOPE = 0.2
"""An activation counts as flat where its slope is below this share of its steepest."""


@dataclass(frozen=True)
class InputChannels:
    """Channels of a tensor that a layer reads. A pooled or flattened map has many more samples than its result."""

    name: str
    axis: int
    cells: int = 1
    """The positions of the map that were flattened into the layer's input features."""

    def rows(self, array: Array) -> Array:
        """[positions, channels]"""
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def per_channel(self, features: Array) -> Array:
        """[…, input features] → […, cells, channels]"""
        if self.axis == -1:
            return features.reshape(*features.shape[:-1], self.cells, -1)
        return features.reshape(*features.shape[:-1], -1, self.cells).swapaxes(-1, -2)

    def per_feature(self, channels: Array) -> Array:
        ordered = channels if self.axis == -1 else channels.swapaxes(-1, -2)
        return ordered.reshape(*channels.shape[:-2], -1)


@dataclass(frozen=True)
class OutputPath:
    """A layer's output y becomes gain × y + offset + shortcut, and only the part from `low` to `high` is seen."""

    gain: Array
    offset: Array
    shortcut: str | None
    low: float
    high: float


def find_input_channels(traced: Traced, layer: Layer) -> InputChannels:
    own = InputChannels(layer.data, layer.input_axis)
    batch = (traced[layer.data] or (0,))[0]
    if traced.size(layer.data) != batch * layer.input_width:
        return own
    name = layer.data
    while (node := traced.graph.producer.get(name)) and has(node.op, Trait.RESHAPES):
        if traced.rank(name) >= 4 and traced[name] != traced[node.input(0)]:
            break  # This is the map. Further back, as inside a channel shuffle, its axes are others.
        name = node.input(0)
    if node and (node.op == "GlobalAveragePool" or is_spatial_mean(traced, node)):
        return (
            InputChannels(node.input(0), 1) if (traced[node.input(0)] or ())[:2] == (batch, layer.input_width) else own
        )
    shape = traced[name] or ()
    if len(shape) < 4 or shape[0] != batch or layer.groups > 1 or node is None:
        return own
    return (
        InputChannels(name, -1, prod(shape[1:-1]))
        if node.op == "Transpose"
        else InputChannels(name, 1, prod(shape[2:]))
    )


def find_output_path(traced: Traced, layer: Layer) -> OutputPath:
    graph, name = traced.graph, layer.node.output
    axis = from_end(traced, name, layer.output_axis)
    gain, offset, shortcut = np.ones(layer.width), np.zeros(layer.width), None
    while (user := graph.only_user(name)) and traced[user.output] == traced[name]:
        other = next((read for read in user.inputs if read != name), "")
        vector = channel_vector(traced, other, axis, layer.width) if user.op in ("Add", "Mul") else None
        if is_batch_norm(graph, user) and axis == from_end(traced, name, 1) and not shortcut:
            scale, shift = batch_norm_affine(traced, user)
            gain, offset = gain * scale, offset * scale + shift
        elif vector is not None and user.op == "Add":
            offset = offset + vector
        elif vector is not None and not shortcut:
            gain, offset = gain * vector, offset * vector
        elif (
            user.op == "Add"
            and other
            and not shortcut
            and traced[other] == traced[name]
            and _is_ready(traced, other, layer)
        ):
            shortcut = other
        elif user.op not in ("Identity", "Dropout"):
            break
        name = user.output
    return OutputPath(gain.astype(np.float32), offset.astype(np.float32), shortcut, *_seen_range(traced, name))


def find_readout(traced: Traced, layer: Layer) -> tuple[int, list[int]]:
    """The number of tokens, and the few among them that a later node picks out, such as a class token.

    Those in the second half count from the end, since lengths may vary.
    """
    positions = (traced.size(layer.node.output) or 0) // layer.width
    for node in reversed(traced.graph.nodes[layer.node.index :]):
        shape = traced[node.input(0)] or ()
        if len(shape) == 3 and shape[0] * shape[1] == positions and picked_axis(traced, node):
            tokens = np.broadcast_to(np.arange(shape[1])[:, None], shape)
            found = np.unique(evaluate(node, [tokens, *map(traced.value, node.inputs[1:])], traced.graph.opsets)[0])
            if len(found) <= MAX_READOUT:
                return shape[1], np.where(2 * found > shape[1], found - shape[1], found).tolist()
    return 1, []


def _is_ready(traced: Traced, name: str, layer: Layer) -> bool:
    """Of two layers that feed one sum, the later one makes up for both."""
    producer = traced.graph.producer.get(name)
    return name not in traced.known and (producer is None or producer.index < layer.node.index)


def _seen_range(traced: Traced, name: str) -> tuple[float, float]:
    """Where the activation after a tensor is not flat, found by evaluating it, however it is spelled."""
    slopes = np.nan_to_num(np.diff(activation(traced, name, _GRID)))
    steep = np.flatnonzero(slopes >= FLAT_SLOPE * slopes.max()) if slopes.max() > 0 else [0, len(slopes) - 1]
    return _GRID[steep[0]] if steep[0] else -np.inf, _GRID[steep[-1] + 1] if steep[-1] + 1 < len(slopes) else np.inf
