"""Options that factor kernels. Each is an exchange rate between proxy loss and work, which fits any structure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from planc.base.progress import progress
from planc.data.dataset import Dataset
from planc.graph.layers import Layer
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.measure.prices import OUTPUT_MACS, layer_key, work_by_layer
from planc.passes.factors.spectra import find_kernels, full_rank, spectra
from planc.passes.factors.splitting import split_kernels
from planc.techniques.option import MIN_LAYER_WORK, MIN_SAVING, Option, ProbeFactory

PROBED_WORK = 0.6
"""A kernel is probed at the rank that leaves this fraction of its work, which is about where it is factored."""
FACTOR_OVERHEAD = 1.08
"""Two thin kernels take this much longer for each MAC than a square one."""

Costs = tuple[float, float, float]
"""Work, FLOPs and parameters."""


@dataclass(frozen=True)
class RankPolicy:
    sensitivities: Mapping[str, float]
    """By `layer_key`: the proxy loss if all of the kernel's variance were lost."""
    rate: float
    """The proxy loss that the whole model's work is worth."""
    alignment: int

    def select_ranks(self, model: Traced, dataset: Dataset) -> dict[str, int]:
        return {layer.name: rank for layer, rank, _, _ in self.iterate_factorizations(model, dataset)}

    def iterate_factorizations(self, model: Traced, dataset: Dataset) -> Iterator[tuple[Layer, int, float, Costs]]:
        """Yield each kernel that is worth factoring, with its rank, its proxy loss and the costs that it saves."""
        work = work_by_layer(model)
        price = self.rate / sum(work.values())
        for layer in find_kernels(model):
            costs = _compute_costs(model, layer, self.alignment)
            if not costs or (sensitivity := self.sensitivities.get(layer_key(model, layer.node))) is None:
                continue
            losses = {rank: sensitivity * spectra(model, dataset)[layer.node].lost(rank) for rank in costs}
            total, rank = min((losses[rank] + price * costs[rank][0], rank) for rank in costs)
            if total < price * work[layer.node]:
                macs = (model.size(layer.node.output) or 0) * layer.input_width * layer.taps
                saved = np.subtract([work[layer.node], 2 * macs, prod(layer.weight_shape)], costs[rank])
                yield layer, rank, losses[rank], tuple(saved)


def measure_rank_options(model: Traced, dataset: Dataset, alignment: int, create_probe: ProbeFactory) -> list[Option]:
    work, sensitivities = work_by_layer(model), {}
    kernels = [layer for layer in find_kernels(model) if work[layer.node] >= MIN_LAYER_WORK * sum(work.values())]
    probe = create_probe(len(kernels))
    for layer in progress(kernels, "probing kernels"):
        costs = _compute_costs(model, layer, alignment)
        if rank := max((rank for rank in costs if costs[rank][0] <= PROBED_WORK * work[layer.node]), default=0):
            found = spectra(model, dataset)
            loss = probe(layer.name, split_kernels(model, {layer: rank}, found).graph, layer.node.index)
            sensitivities[layer_key(model, layer.node)] = loss / max(found[layer.node].lost(rank), 1e-9)
    totals, options = count(model).totals, [Option()]
    for rate in np.geomspace(1e-5, 1e3, 100) if sensitivities else ():
        policy = RankPolicy(sensitivities, float(rate), alignment)
        chosen = list(policy.iterate_factorizations(model, dataset))
        saved = np.reshape([each[3] for each in chosen], (-1, 3)).sum(axis=0)
        latency, flops, params = 1 - saved / np.maximum((sum(work.values()), totals.flops, totals.params), 1)
        if latency <= (1 - MIN_SAVING) * options[-1].latency:
            options.append(Option(repr(policy), policy, sum(each[2] for each in chosen), latency, flops, params))
    return options


def _compute_costs(model: Traced, layer: Layer, alignment: int) -> dict[int, Costs]:
    """Return the costs of the two factors, for each rank."""
    (height, width), inputs, outputs = layer.weight_shape[2:], model[layer.data] or (), model[layer.node.output] or ()
    inner_positions, positions = outputs[0] * outputs[2] * inputs[3], outputs[0] * outputs[2] * outputs[3]
    macs = inner_positions * height * layer.input_width + positions * width * layer.width
    return {
        rank: (
            FACTOR_OVERHEAD * rank * macs + OUTPUT_MACS * (rank * inner_positions + layer.width * positions),
            2 * rank * macs,
            rank * (height * layer.input_width + width * layer.width),
        )
        for rank in range(alignment, full_rank(layer), alignment)
    }
