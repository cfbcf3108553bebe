"""Outputs that are plain numbers, and the relative error of outputs of any kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.estimate import Estimate, compute_standard_error, count_groups
from planc.measure.outputs import Outputs, Text, spaced

MAX_VALUE_COUNT = 2**13
"""An output is subsampled to this many values for each sample."""
MAX_TARGET_COUNT = 256
"""Up to this many values are separate regression targets, each in a unit of its own."""


def subsample_values(array: Array, max_count: int = MAX_VALUE_COUNT) -> Array:
    flat = array.reshape(-1)
    return (flat if len(flat) <= max_count else flat[spaced(len(flat), max_count)]).astype(np.float32)


def pad_to_common_length(first: Array, second: Array) -> Array:
    """Return both as the rows of one array: a candidate may return another number of results than the original."""
    rows = np.zeros((2, max(first.size, second.size)))
    rows[0, : first.size], rows[1, : second.size] = first.reshape(-1), second.reshape(-1)
    return rows


def compute_total_variance(rows: Sequence[Array]) -> float:
    """Return the variance between samples, summed over the values of a sample. It is never 0.

    What is equal in all samples, such as a grid of anchors, would otherwise make any error look small.
    """
    if not (values := np.concatenate(rows).astype(float)).size:
        return 1.0
    variance = values.reshape(len(rows), -1).var(axis=0).sum() if len(set(map(len, rows))) == 1 else 0
    return float(variance or values.var() * values.size / len(rows) or np.square(values).mean() or 1)


def estimate_relative_error(squared_errors: Array, groups: Array, score: str) -> Estimate:
    """Return the root of the mean of `squared_errors`, which are relative to a variance."""
    error = sqrt(squared_errors.mean())
    standard_error = compute_standard_error(squared_errors, groups, squared_errors.mean()) / (2 * error or 1)
    return Estimate(min(error, 1), min(standard_error, 0.5), score=score)


class Difference(NamedTuple):
    squared_error: float
    cosine: float


@dataclass(frozen=True)
class RelativeError(TaskMetric[Array, Difference]):
    """For an output of no known kind: the root mean square error over the standard deviation between samples."""

    task = None
    output: str
    max_value_count: int = MAX_VALUE_COUNT

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        return subsample_values(outputs[self.output], self.max_value_count)

    def compare(self, expected: Array, outputs: Outputs) -> Difference:
        before, after = pad_to_common_length(expected, self.extract(outputs, None))
        error, norms = after - before, sqrt((before @ before) * (after @ after))
        return Difference(float(error @ error), float(before @ after / norms if norms else not error.any()))

    def compare_batch(self, expected: Sequence[Array], samples: Sequence[Outputs]) -> list[Difference]:
        arrays = [sample[self.output] for sample in samples]
        if len(arrays) == 1 or len({array.size for array in (*expected, *arrays)}) > 1:
            return super().compare_batch(expected, samples)
        before, after = np.array(expected, float), np.array(arrays, np.float32).reshape(len(arrays), -1)
        errors = np.square(after - before).sum(axis=1)
        norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after.astype(float), axis=1)
        cosines = np.divide((before * after).sum(axis=1), norms, out=(errors == 0).astype(float), where=norms > 0)
        return list(map(Difference, errors.tolist(), cosines.tolist()))

    def estimate(
        self, expected: Sequence[Array], actual: Sequence[Difference], annotations: Annotations
    ) -> list[Estimate]:
        losses = np.array([entry.squared_error for entry in actual]) / compute_total_variance(expected)
        return [estimate_relative_error(losses, annotations.groups, "relative error")]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Difference]) -> float:
        return float(np.mean([entry.squared_error for entry in actual])) / compute_total_variance(expected)


@dataclass(frozen=True)
class Regression(TaskMetric[Array, Array]):
    """With the original's values as the truth, R² falls by the ratio of the squared error to their variance."""

    task = "regression"
    output: str

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        return subsample_values(outputs[self.output])

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        return self.extract(outputs, None)

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        if len(expected) < 2 or not any(map(len, expected)):
            return []
        losses, groups = self._compute_losses(expected, actual), annotations.groups
        variance_error = losses.mean() * sqrt(2 / count_groups(groups))  # The variance is itself an estimate.
        error = hypot(compute_standard_error(losses, groups, losses.mean()), variance_error)
        return [Estimate(min(losses.mean(), 1), min(error, 0.5), score="R²")]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        return float(self._compute_losses(expected, actual).mean())

    def _compute_losses(self, expected: Sequence[Array], actual: Sequence[Array]) -> Array:
        if len({len(values) for values in (*expected, *actual)}) == 1 and len(expected[0]) <= MAX_TARGET_COUNT:
            before, after = np.array(expected, float), np.array(actual)
            if (varies := np.ptp(before, axis=0) > 0).any():
                losses: Array = (np.square(after - before)[:, varies] / before.var(axis=0)[varies]).mean(axis=1)
                return losses
        pairs = zip(expected, actual, strict=True)
        errors = np.array([np.square(np.subtract(*pad_to_common_length(*pair))).sum() for pair in pairs])
        return np.asarray(errors / compute_total_variance(expected))
