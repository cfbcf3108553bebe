"""Partitioning layers into int8 and float, with a cost for each conversion between the two."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from planc.base.arrays import Array
from planc.graph.layers import Layer
from planc.graph.trace import Traced
from planc.passes.int8.layers import is_convolution

GAIN_FRACTIONS = (0.93, 0.75, 0.5, 0.2)


def count_conversions(model: Traced, layers: list[Layer]) -> Array:
    """Return [layers, layers]: the values that are converted if one of two adjacent convolutions is float."""
    graph, sizes = model.graph, np.zeros((len(layers), len(layers)))
    indices = {layer.node: index for index, layer in enumerate(layers) if is_convolution(layer)}
    latest_layer: dict[str, int] = {}
    for node in graph.nodes:
        sources = sorted((model.size(name) or 0, latest_layer[name]) for name in node.reads if name in latest_layer)
        if node in indices:
            latest_layer[node.output] = indices[node]
            sources.append((0, indices[node]))
        elif sources and node.output not in model.known:
            latest_layer |= dict.fromkeys(node.outputs, sources[-1][1])
        for size, source in sources[:-1]:
            sizes[source, sources[-1][1]] += size
    np.fill_diagonal(sizes, 0)
    return sizes + sizes.T


def find_cheapest_partition(costs: Array, conversion_costs: Array) -> Array:
    """Return the mask of int8 layers that minimizes their `costs` plus the `conversion_costs`: a minimum cut."""
    size = len(costs)
    capacity = np.pad(conversion_costs, (0, 2))
    capacity[size, :size], capacity[:size, size + 1] = np.maximum(-costs, 0), np.maximum(costs, 0)
    max_flow = float(capacity[size].sum()) + 1e-30
    integer_capacity = scipy.sparse.csr_array(np.round(np.minimum(capacity / max_flow, 2) * 2**28).astype(np.int32))
    residual = integer_capacity - maximum_flow(integer_capacity, size, size + 1).flow
    residual.eliminate_zeros()
    return np.isin(np.arange(size), breadth_first_order(residual, size, return_predecessors=False))


def iterate_careful_partitions(sensitivities: Array, gains: Array, conversion_costs: Array) -> Iterator[Array]:
    """For each of GAIN_FRACTIONS, yield the least sensitive mask that gains that fraction of the maximum gain."""
    finite_total = float(sensitivities[np.isfinite(sensitivities)].sum())
    multipliers = np.abs(gains[np.isfinite(gains)]).sum() / max(finite_total, 1e-30) * np.geomspace(1e-3, 1e5, 80)
    masks = [find_cheapest_partition(each * sensitivities - gains, conversion_costs) for each in multipliers]
    net_gains = np.array([gains[mask].sum() - mask @ conversion_costs @ ~mask for mask in masks])
    last_indices = (np.flatnonzero(net_gains >= fraction * net_gains[0])[-1:].sum() for fraction in GAIN_FRACTIONS)
    yield from (masks[index] for index in dict.fromkeys(last_indices) if masks[index].any())
