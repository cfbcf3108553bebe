"""One pass of the original model over the samples: how each layer's inputs vary together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.calibration.algebra import compute_gram
from planc.calibration.batches import Batches
from planc.calibration.stages import Stages, State
from planc.calibration.views import LayerView
from planc.coupling.solver import Coupling
from planc.data.dataset import Dataset
from planc.graph.layers import Layer, find_fed_layers
from planc.graph.trace import trace
from planc.measure.outputs import CACHE

ROWS_PER_CHANNEL = 8
MIN_ROWS = 4096
MIN_SAMPLES = 128
MAX_CHANNELS, BLOCK = 4096, 1024
"""A covariance takes memory by the square, so a wider input is treated as independent blocks of this many channels."""
BUFFERED_ROWS = 512
BATCHES_PER_CHUNK = 16
"""Not a multiple of the core count: the order of summation must be the same on every machine."""


class Moments:
    """Mean and covariance, summed around the first rows seen so that float32 loses nothing to a large mean."""

    def __init__(self, blocks: Sequence[slice] = ()) -> None:
        """Covariances are kept within each of the `blocks` of channels."""
        self.blocks, self.count = blocks, 0
        self._pending: list[Array] = []
        self._centre = self._sum = self._squares = np.zeros((), np.float32)
        self._products = [np.zeros((), np.float32)] * len(blocks)

    def add(self, rows: Array) -> None:
        """Products of a few rows are slow, so rows wait. They never take much more room than their covariance."""
        self._pending.append(rows)
        if not self.blocks or sum(map(len, self._pending)) >= min(BUFFERED_ROWS, rows.shape[1] // 4):
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending), []
        if not self.count:
            self._centre = rows.mean(axis=0)
        rows -= self._centre
        self.count += len(rows)
        self._sum = self._sum + rows.sum(axis=0)
        self._squares = self._squares + np.einsum("ij,ij->j", rows, rows)
        for index, block in enumerate(self.blocks):
            products = compute_gram(rows[:, block])
            self._products[index] = np.add(products, self._products[index], out=products)

    @property
    def mean(self) -> Array:
        return self._centre + self._sum / self.count

    @property
    def variance(self) -> Array:
        variance: Array = np.maximum(self._squares / self.count - (self._sum / self.count) ** 2, 0)
        return variance

    def covariance(self, index: int) -> Array:
        """Within one of the blocks."""
        shift = self._sum[self.blocks[index]] / self.count
        return self._products[index] / self.count - np.outer(shift, shift)


def channel_blocks(channels: int) -> list[slice]:
    count = 1 if channels <= MAX_CHANNELS else -(-channels // BLOCK)
    return [slice(channels * index // count, channels * (index + 1) // count) for index in range(count)]


@dataclass
class Observed:
    view: LayerView
    stage: int
    """Runs the layer alone, so that a probe can change what it reads."""
    inputs: Moments
    sums: Moments
    """Of what enters the activation."""
    outputs: Moments


class Observation:
    """The original model, staged at the size of the samples, with what one pass over them showed."""

    def __init__(self, coupling: Coupling, dataset: Dataset, *, covariances: bool = True, spare: int = 0) -> None:
        """Up to `spare` samples, the last ones, are left unseen."""
        self.batches = Batches(coupling.traced.graph, dataset)
        self.spared = min(-(-spare // self.batches.size), self.batches.originals // 4)
        """How many batches that is."""
        self.traced = trace(coupling.traced.graph, self.batches.sizes)
        resized = {layer.node: layer for layer in find_fed_layers(self.traced)}
        layers = [layer for layer in coupling.layers if self.traced.size(layer.node.output) and layer.node in resized]
        self.layers: dict[Layer, Observed] = {}
        for index, layer in enumerate(layers):
            view = LayerView(self.traced, layer)
            related = covariances and coupling.inputs_of(layer) is not None and not layer.depthwise
            inputs = Moments(channel_blocks(view.channels) if related else ())
            self.layers[layer] = Observed(view, 2 * index + 1, inputs, Moments(), Moments())
        graph = self.traced.graph
        self.answers = [name for name in graph.outputs if name not in self.traced.known and not CACHE.search(name)]
        """The outputs that the stage after the last layer's gives."""
        wanted = [
            names for layer, each in self.layers.items() for names in ([], [*each.view.tensors, layer.node.output])
        ]
        stops = [layer.node.index + step for layer in layers for step in (0, 1)]
        self.stages = Stages(self.traced, [*stops, len(graph.nodes)], [*wanted, self.answers])
        self._observe(dataset.place)

    def _observe(self, place: str) -> None:
        rows = {
            layer: max(MIN_ROWS, ROWS_PER_CHANNEL * channel_blocks(each.view.channels)[0].stop)
            for layer, each in self.layers.items()
        }
        starved = max(
            -(-rows[layer] // 2 // ((self.traced.size(each.view.source.name) or 1) // each.view.channels or 1))
            for layer, each in self.layers.items()
        )
        count = min(self.batches.originals - self.spared, max(-(-MIN_SAMPLES // self.batches.size), starved))
        states: dict[int, State] = {}

        def observe(each: Observed, index: int) -> tuple[Array, Array, Array]:
            view, layer = each.view, each.view.layer
            state = states[index] = self.stages.run_through(each.stage - 1, each.stage, states[index])
            output = state[layer.node.output]
            positions = view.chosen(output.size // layer.width, -(-MIN_ROWS // count), index, state)
            inputs = view.channel_rows(state, -(-rows[layer] // count), index)
            return inputs, view.sum_rows(state, positions), view.output_rows(output, positions)

        # A few batches at a time go from layer to layer, so that only one layer's rows are ever held.
        for start in progress(range(0, count, chunk := BATCHES_PER_CHUNK), "observing"):
            indices = range(start, min(start + chunk, count))
            states = dict(zip(indices, in_parallel(self.batches.__getitem__, indices), strict=True))
            for each in self.layers.values():
                found = zip(*in_parallel(partial(observe, each), indices), strict=True)
                for moments, matrices in zip((each.inputs, each.sums, each.outputs), found, strict=True):
                    moments.add(np.concatenate(matrices))
        for layer, each in self.layers.items():
            for moments in (each.inputs, each.sums, each.outputs):
                moments.flush()
                if not np.isfinite(moments.variance).all():
                    raise InputError(
                        place, f"makes {layer.name} overflow", "Check the scale and the preprocessing of the samples."
                    )


def output_spreads(coupling: Coupling, dataset: Dataset) -> list[tuple[Array, Array]]:
    """Units and standard deviations of each layer's outputs. Behind a folded BatchNorm, that is its |γ|."""
    is_plain = any(layer.plain for layer in coupling.layers)
    observed = Observation(coupling, dataset, covariances=False).layers if is_plain else {}
    found = [(coupling.outputs_of(layer), np.sqrt(each.outputs.variance)) for layer, each in observed.items()]
    return [(units, spreads) for units, spreads in found if units is not None]
