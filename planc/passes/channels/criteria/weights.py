"""Criteria that need only the weights."""

from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.coupling.analysis import Analysis
from planc.graph.layers import Layer, following_batch_norm
from planc.graph.parameters import about_zero, output_bias
from planc.graph.trace import Traced
from planc.passes.bias.expectations import normalized_energy
from planc.passes.channels.criteria.dead import liveness

WORTH_A_THREAD = 2**17


def magnitude_scores(analysis: Analysis) -> Array:
    """The L2 norm of all the weights that a unit touches: its filters and biases, and the columns that read it.

    Each tensor is scaled to the same mean first, and a BatchNorm counts as part of the filter before it, so that the
    ranking does not depend on how a layer is scaled. A dead unit ranks below all live ones, however large the
    columns that read it.
    """
    coupling = analysis.coupling
    total = np.zeros(coupling.unit_count + 1)
    touched = {
        (layer, axis): units
        for layer in coupling.layers
        for axis in range(len(layer.weight_shape))
        if (units := coupling.units(coupling.port_axis(layer.node, layer.weight_port, axis))) is not None
    }
    large = dict.fromkeys(layer for layer, _ in touched if prod(layer.weight_shape) >= WORTH_A_THREAD)
    list(in_parallel(analysis.weight_sums, large))
    for (layer, axis), units in touched.items():
        energy = analysis.weight_sums(layer)[axis]
        if axis == layer.filter_axis and len(energy) == layer.width:
            energy = _output_energy(coupling.traced, layer, energy)
        np.add.at(total, units, energy / (energy.mean() or 1))
    scores: Array = np.sqrt(total[:-1]) * liveness(analysis)
    return scores


def filter_scores(analysis: Analysis, power: int) -> Array:
    """The L1 or L2 norm of the filters that make a unit. Depthwise filters only hand a channel on."""
    coupling = analysis.coupling
    made, handed_on = np.zeros((2, coupling.unit_count + 1))
    has_filter = np.zeros(coupling.unit_count + 1, bool)
    for layer in coupling.layers:
        if coupling.outputs_of(layer) is None:
            continue
        # A transposed convolution that loses whole groups has them on its other axis.
        for axis in (layer.filter_axis, 1 - layer.filter_axis):
            if (units := coupling.units(coupling.port_axis(layer.node, layer.weight_port, axis))) is not None:
                np.add.at(handed_on if layer.depthwise else made, units, analysis.weight_sums(layer, power)[axis])
                has_filter[units] |= not layer.depthwise
                break
    scores: Array = np.where(has_filter, made, handed_on)[:-1] ** (1 / power)
    return scores


def random_scores(analysis: Analysis, seed: int) -> Array:
    # RandomState, unlike Generator, promises the same stream in every release of numpy.
    return np.random.RandomState(seed).random_sample(analysis.coupling.unit_count)


def _output_energy(traced: Traced, layer: Layer, energy: Array) -> Array:
    """Of each filter, with the BatchNorm after it or else with its bias."""
    if following_batch_norm(traced.graph, layer.node.output):
        return normalized_energy(traced, layer, energy)
    # A weak filter with a large bias is always on, and its consumers rely on that. No recovery knows its value,
    # unless the filter is about zero.
    always_on = np.maximum(np.nan_to_num(output_bias(traced, layer)), 0) ** 2
    return energy + np.where(about_zero(energy), 0, always_on)
