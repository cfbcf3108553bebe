"""Which tensors hold one value for each channel, whatever the model's inputs are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.graph.defaults import input_defaults
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.layers import Layer, find_layers, following_batch_norm, is_batch_norm
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import batch_norm_affine, output_bias
from planc.graph.trace import Traced
from planc.graph.weights import along, is_float
from planc.measure.work import is_spatial_mean


@dataclass(frozen=True, eq=False)
class Seed:
    """The output of a layer or a BatchNorm, as it would be if its weights were zero."""

    name: str
    values: Array
    """Of the tensor's rank, with one entry for each channel."""
    spread: float
    """About how far the liveliest channel strays from that."""


def find_seeds(traced: Traced) -> list[Seed]:
    """A layer and the BatchNorm behind it are one: either can silence a channel."""
    graph = traced.graph
    seeds = {node.output: _norm_seed(traced, node) for node in graph.nodes if is_batch_norm(graph, node)}
    for layer in find_layers(traced):
        if (rank := traced.rank(name := layer.node.output)) == 0 or np.isnan(
            values := output_bias(traced, layer)
        ).any():
            continue
        filters = layer.to_filters(traced.floats(layer.weight, np.float32))
        spreads = np.sqrt(np.einsum("goit,goit->go", filters, filters)).reshape(-1) * abs(layer.node.get("alpha", 1))
        if layer.output_axis % rank == 1 and (norm := following_batch_norm(graph, name)):
            (gain, offset), (shift, own) = batch_norm_affine(traced, norm), seeds[name := norm.output]
            spreads = spreads * np.abs(gain)
            values, spreads = (
                np.where(own < spreads, shift.reshape(-1), values * gain + offset),
                np.minimum(own, spreads),
            )
        seeds[name] = along(values, layer.output_axis, rank), spreads
    names = sorted(filter(traced.size, seeds.keys() - traced.known), key=lambda name: graph.producer[name].index)
    return [Seed(name, seeds[name][0], float(seeds[name][1].max())) for name in names]


def _norm_seed(traced: Traced, norm: Node) -> tuple[Array, Array]:
    """Behind a BatchNorm, a channel has the mean β and the spread |γ|."""
    scale, shift = map(traced.floats, norm.inputs[1:3])
    return along(shift, 1, max(traced.rank(norm.output), 2)), np.abs(scale)


def reads_no_padding(layer: Layer) -> bool:
    node = layer.node
    is_padded = any(node.get("pads", ())) or (node.get("auto_pad", "").startswith("SAME") and layer.taps > 1)
    return not is_padded and not layer.transposed


def response(traced: Traced, layer: Layer, inputs: Array) -> Array:
    """Each output of a layer, less its bias, away from any padding, where each input channel holds one value."""
    filters = layer.to_filters(traced.floats(layer.weight))
    sums: Array = np.einsum("goit,gi->go", filters, inputs.reshape(layer.groups, -1).astype(float)).reshape(-1)
    return sums * float(layer.node.get("alpha", 1.0))


class Constants:
    """What follows from taking the seeds for constant."""

    def __init__(self, traced: Traced, seeds: Iterable[Seed]) -> None:
        self.traced, graph = traced, traced.graph
        self.layers = {layer.node: layer for layer in find_layers(traced)}
        self.values = {seed.name: seed.values.astype(traced.dtype(seed.name)) for seed in seeds}
        """Each has its tensor's rank, and broadcasts to its shape."""
        self.independent = set(traced.known) | self.values.keys()
        """Also the tensors that differ from place to place, but not with the values of the inputs."""
        self._replaceable = graph.descendants(input_defaults(graph))
        for node in graph.nodes:
            if node.reads and (self.independent.issuperset(node.reads) or has(node.op, Trait.MEASURES)):
                self.independent.update(node.outputs)
            if node.output not in self.values and any(name in self.values for name in node.inputs):
                self.values.update(self._follow(node))

    def channels(self, name: str, axis: int) -> Array | None:
        """A constant's values along an axis, if it varies along no other."""
        if (values := self.values.get(name)) is None or values.size != values.shape[axis]:
            return None
        return np.broadcast_to(values.reshape(-1), (self.traced[name] or ())[axis])

    def _follow(self, node: Node) -> Iterator[tuple[str, Array]]:
        traced = self.traced
        if not any(node.outputs[1:]) and traced.size(node.output) and is_float(dtype := traced.dtype(node.output)):
            values = self._made_by(node)
            if values is not None and values.ndim == traced.rank(node.output):
                yield node.output, values.astype(dtype)

    def _made_by(self, node: Node) -> Array | None:
        traced, first = self.traced, self.values.get(node.input(0))
        if layer := self.layers.get(node):
            inputs, bias = self.channels(layer.data, layer.input_axis), output_bias(traced, layer)
            if inputs is None or np.isnan(bias).any() or (inputs.any() and not reads_no_padding(layer)):
                return None
            return along(response(traced, layer, inputs) + bias, layer.output_axis, traced.rank(node.output))
        if node.op == "Concat":
            parts = [part for name in node.inputs if (part := self.channels(name, node.get("axis"))) is not None]
            whole = len(parts) == len(node.inputs)
            return along(np.concatenate(parts), node.get("axis"), traced.rank(node.output)) if whole else None
        if first is not None and is_batch_norm(traced.graph, node):
            gain, offset = (along(each, 1, first.ndim) for each in batch_norm_affine(traced, node))
            return np.asarray(first * gain + offset)
        if self._keeps_channels(node) and (channels := self.channels(node.input(0), 1)) is not None:
            return along(channels, 1, traced.rank(node.output))
        return self._evaluated(node) if has(node.op, Trait.POINTWISE) or node.op == "Transpose" else None

    def _keeps_channels(self, node: Node) -> bool:
        """Whether a node only resizes maps, so that one which is even stays so."""
        before, after = self.traced[node.input(0)] or (), self.traced[node.output] or ()
        if len(before) < 2 or before[:2] != after[:2] or node.op.endswith("LpPool"):
            return False
        if has(node.op, Trait.RESAMPLES):
            return bool(node.get("coordinate_transformation_mode") != "tf_crop_and_resize")
        pools = has(node.op, Trait.POOLS) or is_spatial_mean(self.traced, node)
        is_padded = any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME") or node.get("ceil_mode")
        return bool(pools and not (node.get("count_include_pad") and is_padded))

    def _evaluated(self, node: Node) -> Array | None:
        operands = [self.values.get(name) for name in node.inputs]
        for port, name in enumerate(node.inputs):
            if name and operands[port] is None:
                if not self.traced.is_constant(name) or name in self._replaceable:
                    return None
                operands[port] = self.traced.value(name)
        try:
            values = evaluate(node, operands, self.traced.graph.opsets)[0]
        except NotEvaluableError:
            return None
        return values if sum(size > 1 for size in values.shape) <= 1 else None
