"""Ranking by BatchNorm's |γ| (network slimming: Liu et al., 2017)."""

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.coupling.analysis import Analysis
from planc.coupling.solver import Coupling
from planc.graph.layers import is_batch_norm
from planc.passes.channels.criteria.weights import filter_scores
from planc.passes.context import Context


def bn_scale_scores(context: Context, analysis: Analysis) -> tuple[Array, Array]:
    """A score for every unit, and its mean |γ|, which is NaN where no BatchNorm scales it."""
    scales = unit_scales(analysis.coupling)
    if analysis.groups and np.isnan(scales).all():
        if context.splits is None:
            fix = (
                "Export with BatchNorm kept: planc.torch.export, or torch.onnx.export with optimize=False (dynamo) or"
                ' do_constant_folding=False (legacy). Or pass --data to estimate the scales, or use "magnitude".'
            )
            cause = '"bn_scale" needs BatchNorm, and the prunable layers have none: exporters fold it away by default'
            raise InputError(analysis.coupling.traced.graph.place, cause, fix)
        from planc.calibration.statistics import output_spreads

        note("The graph has no BatchNorm: |γ| is estimated as each channel's standard deviation on the data.")
        scales = mean_over_units(analysis.coupling, output_spreads(analysis.coupling, context.splits.calibration))
    unscaled = [group for group in analysis.groups if np.isnan(scales[group.units]).any()]
    if not unscaled:
        return scales, scales
    note(
        f'Groups without BatchNorm ({len(unscaled)}, first {unscaled[0].name}) are ranked by "weight",'
        ' and "global" spares them.'
    )
    scores, fallback = scales.copy(), filter_scores(analysis, 2)
    for group in unscaled:
        scores[group.units], scales[group.units] = fallback[group.units], np.nan
    return scores, scales


def unit_scales(coupling: Coupling) -> Array:
    graph = coupling.traced.graph
    norms = [node for node in graph.nodes if is_batch_norm(graph, node)]
    found = [(coupling.units(coupling.port_axis(node, 1, 0)), coupling.traced.floats(node.inputs[1])) for node in norms]
    return mean_over_units(coupling, [(units, np.abs(scales)) for units, scales in found if units is not None])


def mean_over_units(coupling: Coupling, vectors: list[tuple[Array, Array]]) -> Array:
    """The mean and not the sum, so that a residual group compares with a single layer."""
    sums, counts = np.zeros((2, coupling.unit_count + 1))
    for units, values in vectors:
        np.add.at(sums, units, values)
        np.add.at(counts, units, 1)
    means: Array = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
    return means[:-1]
