"""Latency: timing real prunings of a model, and fitting a price to each kind of work in them.

Whole models are timed, not single layers, because a runtime fuses layers and changes layouts between them.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.base.notes import note
from planc.formats.profile import Measurement
from planc.graph.model import Graph
from planc.graph.save import serialize_model
from planc.graph.steering import runnable_feeds
from planc.graph.trace import Traced, trace
from planc.measure.predicted import predict_cost
from planc.measure.timing import MIN_ROUNDS, time_models
from planc.measure.widths import CostModel, Polynomial
from planc.measure.work import OUTPUT, Term, Work
from planc.runtime.runner import LoadedModel, Runner

SECONDS = 0.25
FEW_ROUNDS, LONG_MS = 5, 20
"""A model that takes longer than that scatters little, and gets fewer rounds than `bench` gives it."""
EVEN_PRICES = 0.02
"""How hard the prices of a kind of work at different map sizes are pulled together."""
_FUSED = frozenset(
    {"Relu", "Clip", "BatchNormalization", "Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
)


class Reading(NamedTuple):
    share: float
    baseline_ms: float


class LatencyBenchmark:
    """Times other graphs against a baseline, side by side on `runner`."""

    def __init__(self, baseline: Traced, runner: Runner) -> None:
        self.runner, self._baseline = runner, baseline
        self._baseline_model = self._load(baseline.graph)
        self._feeds = runnable_feeds(baseline)
        self.milliseconds = time_models(runner, [self._baseline_model], [self._feeds], SECONDS, FEW_ROUNDS)[0].median_ms
        self._round_count = FEW_ROUNDS if self.milliseconds > LONG_MS else MIN_ROUNDS
        if runner.timing_caveat:
            note(runner.timing_caveat)

    def measure_ratio(self, graph: Graph, repeats: int = 1) -> float:
        """Return the graph's time as a fraction of the baseline's."""
        return float(np.median([reading.share for reading in self.readings(graph, repeats)]))

    def readings(self, graph: Graph, count: int) -> list[Reading]:
        """Two sessions of one model differ a little in time, so each reading after the first loads both again."""
        if self.runner.predicts_latency:
            ratio = predict_cost(trace(graph, self._baseline.sizes)) / predict_cost(self._baseline)
            return [Reading(ratio, self.milliseconds)] * count
        readings = []
        for index in range(count):
            if index:
                self._baseline_model = self._load(self._baseline.graph)
            models = [self._baseline_model, self._load(graph)]
            baseline, other = time_models(self.runner, models, [self._feeds] * 2, SECONDS, self._round_count)
            readings.append(Reading(other.share, baseline.median_ms))
        return readings

    def _load(self, graph: Graph) -> LoadedModel:
        with serialize_model(graph.proto, graph.store) as model:
            return self.runner.load_for_timing(model, place=graph.place)


class WorkKinds:
    """A graph's work, sorted into kinds that a device does at about one speed: "dense/3" is the MACs of dense
    convolutions on maps of about 4³ positions."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        traced = costs.coupling.traced
        layers = {layer.node: layer for layer in costs.coupling.layers if layer.affine}
        self.terms: dict[str, list[tuple[Work, Term]]] = defaultdict(list)
        for work in costs.work:
            node, size = work.node, traced.size(work.node.output)
            if not size or node.output in traced.known:
                continue
            elements = [(OUTPUT, axis) for axis in range(traced.rank(node.output))]
            if layer := layers.get(node):
                scale = int(log2(size // layer.width) / 2)
                kind = (
                    "depthwise"
                    if layer.depthwise
                    else "grouped"
                    if layer.groups > 1
                    else "dense"
                    if layer.taps > 1
                    else "pointwise"
                )
                self.terms[f"{kind}/{scale}"] += [(work, term) for term in work.macs]
                self.terms[f"outputs/{scale}"].append((work, elements))
                self.terms["weights"] += [(work, term) for term in work.params]
            elif work.macs:
                self.terms["products"] += [(work, term) for term in work.macs]
            elif node.op not in _FUSED:
                self.terms["elements"].append((work, elements))
        self._amounts = {kind: costs.polynomial((*each, 1.0) for each in terms) for kind, terms in self.terms.items()}

    def amounts(self, keep: Array) -> dict[str, float]:
        widths = self._costs.widths(keep)
        return {kind: amount(widths) for kind, amount in sorted(self._amounts.items())}

    def priced(self, measurements: Sequence[Measurement]) -> Polynomial:
        """The time of any pruning, as a share of the whole model's."""
        prices, fixed = _fit_prices(measurements)
        terms = [(work, term, prices.get(kind, 0.0)) for kind, pairs in self.terms.items() for work, term in pairs]
        return self._costs.polynomial([*terms, (self._costs.work[0], [], fixed)] if self._costs.work else [])


def _fit_prices(measurements: Sequence[Measurement]) -> tuple[dict[str, float], float]:
    """Non-negative least squares on relative errors: a price for each kind, and a fixed cost."""
    from scipy.optimize import nnls

    kinds = sorted({kind for measurement in measurements for kind in measurement.work})
    amounts = np.array([[measurement.work.get(kind, 0) for kind in kinds] for measurement in measurements]).reshape(
        len(measurements), -1
    )
    shares = np.array([measurement.share for measurement in measurements])
    families = np.array([kind.partition("/")[0] for kind in kinds], str)
    related = families[:, None] == families
    totals = np.maximum(related @ amounts.max(axis=0), 1)
    rows = np.column_stack([amounts / totals, np.ones(len(shares))]) / shares[:, None]
    evenness = np.pad(np.eye(len(kinds)) - related / related.sum(axis=1, keepdims=True), [(0, 0), (0, 1)])
    # The last rows share the time out among kinds that the measurements cannot tell apart.
    system = np.vstack([rows, EVEN_PRICES * evenness, EVEN_PRICES * np.eye(len(kinds) + 1)])
    prices = nnls(system, np.pad(np.ones(len(shares)), (0, 2 * len(kinds) + 1)), maxiter=100 * len(system))[0].round(6)
    return dict(zip(kinds, (prices[:-1] / totals).tolist(), strict=True)), float(prices[-1])
