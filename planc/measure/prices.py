"""Each layer's time in float and in int8, and from those the time of any cut of the model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.measure.counts import Row, count
from planc.measure.kernels import time_layers
from planc.runtime.runner import Runner

OUTPUT_MACS = 16
"""Storing one output, with its activation, takes about as long as this many MACs."""
RESAMPLING_MACS = 100
"""And interpolating one, as long as this many in float."""
ACTIVATION_FLOPS = 300
"""What handling one activation outside the runtime costs during calibration."""


def layer_key(traced: Traced, node: Node) -> str:
    """What names a product through every pass. Layers are numbered anew when others go, and tensors are renamed."""
    weights = (traced.graph.source(name) for name in node.inputs[:2] if traced.is_constant(name))
    return node.proto.name or next(weights, node.output)


def estimate_calibration_flops(traced: Traced) -> float:
    """Return the cost of running one sample layer by layer, which stores and reads every activation, in FLOPs."""
    return sum(
        2 * row.macs + ACTIVATION_FLOPS * (traced.size(row.node.output) or 0) for row in _run(traced) if row.macs
    )


def work_by_layer(traced: Traced) -> dict[Node, float]:
    return {row.node: row.macs + OUTPUT_MACS * (traced.size(row.node.output) or 0) for row in _run(traced) if row.macs}


def product_times(traced: Traced, runner: Runner) -> Array:
    """In the order of `work_by_layer`. Norms and poolings count for the product before them."""
    measured, times = time_layers(traced, runner).layers, [0.0]
    for row in _run(traced):
        times += [0.0] * bool(row.macs)
        times[-1] += measured.get(row.name, 0)
    return np.array(times[1:])


def _run(traced: Traced) -> list[Row]:
    """The runtime computes what is constant once, when it loads the model."""
    return memoize(
        traced, "rows", lambda: [row for row in count(traced).rows if not traced.is_constant(row.node.output)]
    )


@dataclass(frozen=True, eq=False)
class Prices:
    model: Traced
    """The uncut model."""
    floats: Mapping[str, float]
    integers: Mapping[str, float]
    """Milliseconds, by `layer_key`. Those in int8 are missing where the model cannot be quantized."""
    products_as_convolutions: bool | None = None
    """The form of the matrix products that `integers` times. None if it is not known, as in a profile."""

    @cached_property
    def work(self) -> dict[str, float]:
        return {layer_key(self.model, node): work for node, work in work_by_layer(self.model).items()}

    @cached_property
    def float_rate(self) -> float:
        """Milliseconds for each MAC."""
        return sum(self.floats.values()) / max(sum(self.work.values()), 1)

    def times(self, stay_float: Collection[str] | None) -> dict[str, float]:
        """Of each layer. With None, all are float."""
        if stay_float is None:
            return dict(self.floats)
        return {key: time if key in stay_float else self.integers.get(key, time) for key, time in self.floats.items()}

    def predict(self, cut: Traced, stay_float: Collection[str] | None) -> float:
        """The time of a float model that was cut from this one, once it is quantized."""
        times = self.times(stay_float)
        rate, total = sum(times.values()) / max(sum(self.work.values()), 1), 0.0
        for node, work in work_by_layer(cut).items():
            key = layer_key(cut, node)
            total += work * (times[key] / self.work[key] if key in times and key in self.work else rate)
        added = (node for node in cut.graph.nodes if node.output not in self.model.graph.producer)
        resampled = sum(cut.size(node.output) or 0 for node in added if has(node.op, Trait.RESAMPLES))
        return total + resampled * RESAMPLING_MACS * self.float_rate
