"""Statistics of activations on the calibration samples, in a summary of bounded size."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.calibration.batches import Batches
from planc.data.dataset import Dataset
from planc.graph.save import open_session
from planc.graph.trace import Traced, with_outputs
from planc.runtime.sequences import padding_mask

VALUES_PER_SAMPLE = 4096
TEXT_BATCHES = 24
"""The minimum for texts: a few dozen short ones contain few of the outliers."""


@dataclass(frozen=True)
class ActivationStatistics:
    rows: Array
    """A random sample of the tensor's positions, as [positions, channels]."""
    row_weight: float
    """The number of positions that each row represents."""
    minima: Array
    maxima: Array
    means: Array
    """Each is [batches, channels], over all positions."""

    def scale_channels(self, factors: Array) -> "ActivationStatistics":
        return ActivationStatistics(
            self.rows * factors, self.row_weight, self.minima * factors, self.maxima * factors, self.means * factors
        )


class _BatchSummary(NamedTuple):
    rows: Array
    position_count: int
    minima: Array
    maxima: Array
    means: Array


def observe(
    traced: Traced, channel_axes: dict[str, int], dataset: Dataset, sample_count: int
) -> dict[str, ActivationStatistics]:
    """Return statistics of the tensors in `channel_axes`, without padding and positions that are not finite."""
    graph, batches = traced.graph, Batches(traced.graph, dataset)
    computed = [name for name in channel_axes if name in graph.producer]
    session = open_session(
        with_outputs(graph.proto, computed), graph.store, threads=1, arena=False, optimize=False, place=graph.place
    )

    def summarize_batch(index: int) -> list[_BatchSummary | None]:
        feeds, generator = batches[index], np.random.RandomState(index)
        values = feeds | dict(zip(computed, session.run(feeds, computed), strict=True) if computed else ())
        mask, value_count = padding_mask(feeds), VALUES_PER_SAMPLE * batches.samples_in(index)
        return [
            _summarize(*_remove_padding(values[name], axis, mask), value_count, generator)
            for name, axis in channel_axes.items()
        ]

    least_batches = 0 if dataset.lengths is None else TEXT_BATCHES
    batch_count = min(batches.originals, max(-(-sample_count // batches.size), least_batches))
    summaries = list(progress(in_parallel(summarize_batch, range(batch_count)), "calibrating", batch_count))
    statistics = {}
    for name, parts in zip(channel_axes, zip(*summaries, strict=True), strict=True):
        if not any(parts):
            raise InputError(dataset.place, f"makes {name} overflow", "Check the scale and the preprocessing.")
        statistics[name] = _merge_summaries(filter(None, parts))
    return statistics


def _remove_padding(array: Array, axis: int, mask: Array | None) -> tuple[Array, int]:
    """Return the rows of the real tokens, if `array` has one row for each token."""
    if mask is None or array.ndim < 2 or axis % array.ndim != array.ndim - 1 or prod(array.shape[:-1]) != mask.size:
        return array, axis
    return array.reshape(mask.size, -1)[mask.ravel()], -1


def _summarize(array: Array, axis: int, value_count: int, generator: np.random.RandomState) -> _BatchSummary | None:
    """Return None if no position is finite."""
    if not array.size:
        return None
    array = np.atleast_1d(array)
    axis %= array.ndim
    cube = array.reshape(prod(array.shape[:axis]), array.shape[axis], -1)
    minima, maxima = cube.min(axis=(0, 2)), cube.max(axis=(0, 2))
    if not (np.isfinite(minima).all() and np.isfinite(maxima).all()):  # A model may mask such positions later.
        return _summarize(cube.swapaxes(1, 2)[np.isfinite(cube).all(axis=1)], -1, value_count, generator)
    position_count = len(cube) * cube.shape[2]
    indices = generator.randint(position_count, size=min(position_count, -(-value_count // cube.shape[1])))
    rows = cube[indices // cube.shape[2], :, indices % cube.shape[2]]
    return _BatchSummary(rows, position_count, minima, maxima, cube.mean(axis=(0, 2)))


def _merge_summaries(summaries: Iterable[_BatchSummary]) -> ActivationStatistics:
    rows, position_counts, minima, maxima, means = zip(*summaries, strict=True)
    all_rows = np.concatenate(rows)
    return ActivationStatistics(
        all_rows, sum(position_counts) / len(all_rows), np.array(minima), np.array(maxima), np.array(means)
    )
