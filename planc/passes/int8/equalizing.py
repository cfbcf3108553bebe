"""Cross-layer equalization (Nagel et al., 2019): an exact rescaling that evens out the ranges of channels.

The layers that produce a channel take a factor, and those that read it take its inverse. Only operators that commute
with a positive factor may lie between them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from planc.base.arrays import Array
from planc.calibration.tensors import ActivationStatistics
from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import BIAS_PORT, write
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced, trace
from planc.passes.int8.balance import MIN_RELATIVE_MAGNITUDE, compute_balance, compute_relative_magnitudes
from planc.passes.int8.layers import quantizable
from planc.passes.int8.region import get_data_inputs
from planc.targets.quantization import QuantizationSpec

MAX_RANGE_RATIO, MIN_STABLE_FRACTION = 1.6, 0.95
"""This fraction of the channels must have the same range on both halves of the samples, within that ratio. Late
layers have channels that no calibration sample activates, and a tight range would clip them."""


@dataclass
class _ChannelGroup:
    """Tensors that have the same channels."""

    tensors: list[str]
    producers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)


def equalize_channels(
    traced: Traced, statistics: Mapping[str, ActivationStatistics], spec: QuantizationSpec
) -> tuple[Traced, dict[str, ActivationStatistics]]:
    """Return an equivalent model and its statistics."""
    statistics, output_factors, input_factors = dict(statistics), dict[Layer, Array](), dict[Layer, Array]()
    for group in _find_channel_groups(traced, spec):
        observed = [name for name in group.tensors if name in statistics]
        if _has_stable_ranges([statistics[name] for name in observed]):
            factors = compute_balance(traced, observed, group.readers, statistics, spec).factors
            statistics |= {name: statistics[name].scale_channels(factors) for name in observed}
            output_factors |= dict.fromkeys(group.producers, factors)
            input_factors |= dict.fromkeys(group.readers, factors)
    if not output_factors:
        return traced, statistics
    editor = Editor(traced.graph)
    for layer in output_factors | input_factors:
        filters = layer.to_filters(traced.floats(layer.weight, np.float32))
        if layer in input_factors:
            filters = filters / input_factors[layer].reshape(layer.groups, 1, -1, 1)
        if layer in output_factors:
            filters = filters * output_factors[layer].reshape(layer.groups, -1, 1, 1)
            if bias := layer.node.input(BIAS_PORT):
                write(editor, traced, layer.node, BIAS_PORT, traced.floats(bias) * output_factors[layer])
        write(editor, traced, layer.node, layer.weight_port, layer.from_filters(filters))
    return trace(editor.finish(), traced.sizes), statistics


def _has_stable_ranges(tensors: list[ActivationStatistics]) -> bool:
    magnitudes = compute_relative_magnitudes(tensors).clip(MIN_RELATIVE_MAGNITUDE)
    ratios = magnitudes[::2].max(axis=0) / magnitudes[1::2].max(axis=0, initial=MIN_RELATIVE_MAGNITUDE)
    return bool(np.mean(np.maximum(ratios, 1 / ratios) < MAX_RANGE_RATIO) >= MIN_STABLE_FRACTION)


def _find_channel_groups(traced: Traced, spec: QuantizationSpec) -> Iterator[_ChannelGroup]:
    graph, candidates = traced.graph, [layer for layer in quantizable(traced, spec) if layer.plain]
    sharing = {node for uses in shared_kernels(graph, candidates).values() for node, _ in uses}
    layers = {layer.node: layer for layer in candidates if layer.node not in sharing}
    visited: set[str] = set()
    for first in (node.output for node in layers if has(node.op, Trait.CONVOLVES)):
        if first in visited:
            continue
        group, is_closed = _ChannelGroup([first]), True
        visited.add(first)
        for name in group.tensors:
            producer, is_closed = graph.producer.get(name), is_closed and name not in graph.outputs
            for node in (producer, *graph.users[name]):
                if node and _commutes_with_scaling(traced, node):
                    added = [each for each in (*get_data_inputs(node), node.output) if each not in visited]
                    group.tensors += added
                    visited.update(added)
                elif node is producer:
                    is_closed &= node in layers and has(node.op, Trait.CONVOLVES)
                    group.producers += [layers[node]] if node in layers else []
                elif node in layers and layers[node].input_axis % traced.rank(name) == 1:
                    group.readers.append(layers[node])
                elif node and not has(node.op, Trait.MEASURES):
                    is_closed = False
        if is_closed and group.readers:
            yield group


def _commutes_with_scaling(traced: Traced, node: Node) -> bool:
    is_homogeneous = has(node.op, Trait.HOMOGENEOUS) and not has(node.op, Trait.MOVES)
    if not (is_homogeneous or node.op in ("Add", "GlobalAveragePool", "Flatten", "Identity")) or len(node.outputs) > 1:
        return False
    if node.get("extrapolation_value"):
        return False
    shape = traced[node.output] or ()
    return len(shape) > 1 and all((traced[name] or ())[:2] == shape[:2] for name in get_data_inputs(node))
