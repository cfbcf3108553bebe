"""Embeddings. They serve similarity search, so the score is the recall of each sample's nearest neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.estimate import Estimate, compute_standard_error
from planc.measure.outputs import Outputs, Text

NEIGHBOUR_COUNT = 10
MAX_POOL_SIZE = 1000
"""More samples are divided into pools, each searched on its own, so that the drop does not grow with their number."""
SAMPLES_PER_NEIGHBOUR = 4
"""With few samples, fewer neighbours are counted. Else chance alone would keep most of them."""
TIE_TOLERANCE = 1e-6
"""Duplicate samples are equally near, and either may be returned."""
VARIANCE_INFLATION = 2.0
"""Neighbours are mostly mutual, so each loss is counted about twice."""


@dataclass(frozen=True)
class Embedding(TaskMetric[Array, Array]):
    """Token embeddings are pooled by their mean, without the padding."""

    task = "embedding"
    output: str

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        array = outputs[self.output]
        rows = np.atleast_1d(array.squeeze() if array.ndim > 2 else array)
        vector = (rows.mean(axis=0) if rows.ndim == 2 else rows.reshape(-1)).astype(np.float64)
        unit: Array = (vector / (np.linalg.norm(vector) or 1)).astype(np.float32)
        return unit

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        return self.extract(outputs, None)

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        if len(expected) < 3:
            return []
        pool_count = -(-len(expected) // MAX_POOL_SIZE)
        pools = zip(*(np.array_split(np.array(vectors), pool_count) for vectors in (expected, actual)), strict=True)
        neighbour_count = int(np.clip((len(expected) - 1) // SAMPLES_PER_NEIGHBOUR, 1, NEIGHBOUR_COUNT))
        losses = np.concatenate([_compute_lost_fractions(before, after, neighbour_count) for before, after in pools])
        error = np.sqrt(VARIANCE_INFLATION) * compute_standard_error(losses, annotations.groups, 1 / neighbour_count)
        return [Estimate(losses.mean(), error, score="the nearest neighbours")]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        before, after = np.array(expected, float), np.array(actual)
        return float(np.square(after - before).sum(axis=1).mean() / (before.var(axis=0).sum() or 1))


def _compute_lost_fractions(expected: Array, actual: Array, neighbour_count: int) -> Array:
    """Return, for each sample, the fraction of its new neighbours that were not among the original's."""
    before, after = _compute_squared_distances(expected), _compute_squared_distances(actual)
    radii = np.partition(before, neighbour_count - 1, axis=1)[:, neighbour_count - 1 : neighbour_count]
    neighbours = np.argpartition(after, neighbour_count - 1, axis=1)[:, :neighbour_count]
    is_lost = np.take_along_axis(before, neighbours, axis=1) > radii * (1 + TIE_TOLERANCE) + TIE_TOLERANCE**2
    fractions: Array = is_lost.mean(axis=1)
    return fractions


def _compute_squared_distances(vectors: Array) -> Array:
    centred = vectors.astype(np.float64) - vectors.mean(axis=0)
    squares = np.square(centred).sum(axis=1)
    distances: Array = (squares[:, None] + squares - 2 * centred @ centred.T).clip(0)
    np.fill_diagonal(distances, np.inf)
    return distances
