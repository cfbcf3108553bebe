"""Dead units: those whose removal no layer would notice, whatever the size of their other weights."""

import numpy as np

from planc.base.arrays import Array
from planc.coupling.analysis import Analysis
from planc.graph.layers import is_batch_norm
from planc.graph.parameters import about_zero
from planc.passes.bias.expectations import Expectations

SILENT, CONSTANT, LIVE = 1e-6, 1e-3, 1.0
"""Factors for a unit's score. A constant goes after the zeros, since a bias makes up for it only away from padding."""


def liveness(analysis: Analysis) -> Array:
    """For each unit, the most that any layer gets from it: nothing, a constant, or a signal."""
    coupling = analysis.coupling
    expectations = Expectations(analysis, certain=True) if _has_constant_channels(analysis) else None
    most = np.full(coupling.unit_count + 1, np.nan)
    for layer in coupling.layers:
        units = coupling.units(coupling.port_axis(layer.node, layer.data_port, layer.input_axis))
        if not layer.affine:  # A recurrence, for one, also reads its own outputs.
            for touched in (units, coupling.outputs_of(layer)):
                most[[] if touched is None else touched] = LIVE
        if units is None or layer.depthwise or not layer.affine:
            continue
        factors = np.full(len(units), LIVE)
        if expectations:
            values = expectations.constants(layer.data, layer.input_axis, len(units))
            factors = np.select([values == 0, np.isfinite(values)], [SILENT, CONSTANT], LIVE)
        if layer.groups == 1:
            factors[analysis.weight_sums(layer)[1 - layer.filter_axis] == 0] = SILENT
        np.fmax.at(most, units, factors)
    # A unit that no layer reads, as in queries and keys, is read by something else.
    return np.where(np.isnan(most), LIVE, most)[:-1]


def _has_constant_channels(analysis: Analysis) -> bool:
    """Most models have none, and following values through the graph takes time."""
    coupling = analysis.coupling
    made = (layer for layer in coupling.layers if layer.affine and coupling.outputs_of(layer) is not None)
    norms = (node for node in coupling.sites if is_batch_norm(coupling.traced.graph, node))
    return any(about_zero(analysis.weight_sums(layer)[layer.filter_axis]).any() for layer in made) or any(
        about_zero(coupling.traced.floats(node.inputs[1]) ** 2).any() for node in norms
    )
