"""A device with a known cost, so that nothing here depends on timing."""

from pathlib import Path

import numpy as np
import pytest

from planc.graph.trace import trace_at
from planc.measure import latency, prices
from planc.passes.int8 import pricing

FASHION = Path(__file__).parents[2] / "examples/fashion"


def product_times(traced, runner=None):
    """A million MACs take a millisecond, and half of one on integers."""

    def is_integer(node):
        maker = traced.graph.producer.get(node.input(1))
        return "Integer" in node.op or (maker is not None and maker.op == "DequantizeLinear")

    return np.array([work / 1e6 / (1 + is_integer(node)) for node, work in prices.work_by_layer(traced).items()])


def milliseconds(graph):
    sizes = {
        spec.name: [16 if axis in ("H", "W") else 1 if axis == "N" else axis for axis in spec.shape]
        for spec in graph.inputs
    }
    return product_times(trace_at(graph, sizes if "H" in graph.inputs[0].shape else None)).sum() + 1e-6


@pytest.fixture(scope="module", autouse=True)
def device():
    def start(self, baseline, runner):
        self.runner = runner
        self.milliseconds = milliseconds(baseline.graph)

    def readings(self, graph, count):
        return [latency.Reading(milliseconds(graph) / self.milliseconds, self.milliseconds)] * count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latency.LatencyBenchmark, "__init__", start)
        patch.setattr(latency.LatencyBenchmark, "readings", readings)
        patch.setattr(pricing, "product_times", product_times)
        yield
