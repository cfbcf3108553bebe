"""The principal components of what the columns of a kernel make of the samples."""

from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.base.parallel import cores, in_parallel
from planc.base.progress import progress
from planc.calibration.batches import Batches
from planc.calibration.stages import Stages
from planc.calibration.statistics import Moments
from planc.calibration.views import LayerView
from planc.data.dataset import Dataset
from planc.graph.layers import Layer, find_fed_layers
from planc.graph.model import Node
from planc.graph.parameters import output_bias, writable
from planc.graph.trace import Traced, trace

SAMPLES = 48
POSITIONS = 4096
MAX_SIZE = 3072
"""Of a kernel's side times its channels. The time to find the components grows with the cube of it."""
UNSEEN = 0.03
"""Of the mean variance, added to every input: one that is quiet on these samples may fire on others."""
NEIGHBOURS = 0.5
"""About the correlation of two adjacent columns. Their errors add up in the output."""


@dataclass(frozen=True)
class Spectrum:
    columns: Array
    """[components, kernel height × inputs]"""
    rows: Array
    """[kernel width × outputs, components]"""
    shares: Array
    """Of the variance, that each component carries. They fall."""
    means: Array
    """Of each component."""

    def lost(self, rank: int) -> float:
        return float(self.shares[rank:].sum())


def find_kernels(traced: Traced) -> list[Layer]:
    """The layers that can be written as two factors."""
    return memoize(
        traced, "kernels", lambda: [layer for layer in find_fed_layers(traced) if _factorable(traced, layer)]
    )


def _factorable(traced: Traced, layer: Layer) -> bool:
    node, kernel = layer.node, layer.weight_shape[2:]
    if node.op != "Conv" or layer.groups > 1 or len(kernel) != 2 or node.get("auto_pad", "NOTSET") != "NOTSET":
        return False
    floats = traced.dtype(layer.weight) == np.float32 and writable(traced, layer.weight)
    small = max(kernel) * max(layer.width, layer.input_width) <= MAX_SIZE
    on_maps = (traced.size(node.output) or 0) > layer.width * (traced[node.output] or (0,))[0]
    own = traced.graph.only_user(traced.graph.source(layer.weight)) is not None
    return min(kernel) > 1 and floats and own and small and on_maps and not np.isnan(output_bias(traced, layer)).any()


def full_rank(layer: Layer) -> int:
    height, width = layer.weight_shape[2:]
    return min(height * layer.input_width, width * layer.width)


def spectra(traced: Traced, dataset: Dataset) -> dict[Node, Spectrum]:
    return memoize(traced, ("spectra", dataset), lambda: _spectra(traced, dataset))


def _spectra(traced: Traced, dataset: Dataset) -> dict[Node, Spectrum]:
    batches = Batches(traced.graph, dataset)
    sized = trace(traced.graph, batches.sizes)
    views = [LayerView(sized, layer) for layer in find_kernels(traced)]
    if not views:
        return {}
    stages = Stages(sized, [view.layer.node.index for view in views], [[view.layer.data] for view in views])
    count, moments = min(batches.originals, -(-SAMPLES // batches.size)), [Moments([slice(None)]) for _ in views]

    def columns(index: int) -> list[Array]:
        state, found = batches[index], []
        for stage, view in enumerate(views):
            state = stages.run(stage, state)
            patches = view.patches(state, view.chosen(view.positions, -(-POSITIONS // count), index))[0]
            height, width = view.layer.weight_shape[2:]
            by_column = patches.reshape(len(patches), height, width, -1).swapaxes(1, 2)
            found.append(by_column.reshape(len(patches) * width, -1))
        return found

    for start in progress(range(0, count, step := 4 * cores()), "observing kernels"):
        for found in in_parallel(columns, range(start, min(start + step, count))):
            for each, rows in zip(moments, found, strict=True):
                each.add(rows)
    found_spectra = in_parallel(lambda pair: _spectrum(*pair), zip(views, moments, strict=True))
    return dict(zip((view.layer.node for view in views), found_spectra, strict=True))


def _spectrum(view: LayerView, inputs: Moments) -> Spectrum:
    inputs.flush()
    layer, covariance = view.layer, np.nan_to_num(inputs.covariance(0))
    covariance[np.diag_indices_from(covariance)] += UNSEEN * covariance.diagonal().mean() + 1e-20
    width = layer.weight_shape[3]
    together = np.linalg.cholesky(NEIGHBOURS ** np.abs(np.subtract.outer(np.arange(width), np.arange(width))))
    kernel = view.filters().reshape(layer.weight_shape).transpose(3, 0, 2, 1).reshape(width, -1)
    weighted = (together.T.astype(np.float32) @ kernel).reshape(width * layer.width, -1)
    variances, vectors = np.linalg.eigh(weighted @ covariance @ weighted.T)
    variances, vectors = variances[::-1][: full_rank(layer)].clip(1e-30), vectors[:, ::-1][:, : full_rank(layer)]
    # Each factor takes half of a component's size, so that neither is hard to quantize.
    sizes = np.maximum(variances / variances[0], 1e-8) ** 0.25
    columns = vectors.T @ weighted / sizes[:, None]
    rows = np.linalg.solve(together.T, (vectors * sizes).reshape(width, -1)).reshape(len(vectors), -1)
    return Spectrum(columns, rows.astype(np.float32), variances / variances.sum(), columns @ inputs.mean)
