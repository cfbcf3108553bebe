"""A class for each pixel or token. The background is not scored, since it would dominate the objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.overlap import PREDICTED, SHARPENING, estimate_overlap_drop
from planc.measure.agreement.scores import Leaders, Scale, log_probabilities
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.estimate import Estimate
from planc.measure.outputs import Outputs, Text, spaced

MAX_POSITION_COUNT = 2**14
"""A larger mask is subsampled to this many pixels."""
TOP_CLASS_COUNT = 3
MIN_PROBABILITY = 0.1
"""A smaller probability counts as 0. Summed over a wide background, it would outweigh small objects."""
MAX_CLASS_COUNT = 256
"""More classes than this, as in a vocabulary, are scored as one."""
BACKGROUND_FRACTION = 0.5
"""A class is the background if it holds more than this fraction of all positions."""


class ExpectedPositions(NamedTuple):
    leaders: Leaders
    counts: Array


class ActualPositions(NamedTuple):
    counts: Array
    divergence: float
    changed_count: int


@dataclass(frozen=True)
class _PositionMetric(TaskMetric[ExpectedPositions, ActualPositions]):
    score_name: ClassVar[str]
    output: str
    scale: Scale
    class_axis: int | None
    """None if there is one number for each position."""

    def extract(self, outputs: Outputs, text: Text | None) -> ExpectedPositions:
        logs = self._compute_logs(outputs)
        leaders = Leaders.of(logs, TOP_CLASS_COUNT)
        return ExpectedPositions(leaders, _count_positions(leaders, leaders.best, logs.shape[1]))

    def compare(self, expected: ExpectedPositions, outputs: Outputs) -> ActualPositions:
        logs, leaders = self._compute_logs(outputs), expected.leaders
        best = logs.argmax(axis=1)
        counts = _count_positions(leaders, best, logs.shape[1])
        return ActualPositions(counts, float(leaders.divergence(logs).mean()), int(np.sum(best != leaders.best)))

    def estimate(
        self, expected: Sequence[ExpectedPositions], actual: Sequence[ActualPositions], annotations: Annotations
    ) -> list[Estimate]:
        pairs = [(before.counts, after.counts) for before, after in zip(expected, actual, strict=True)]
        # An output of class indices shows only the classes that it uses.
        counts = np.zeros((len(pairs), 2, len(pairs[0][0]), max(table.shape[1] for pair in pairs for table in pair)))
        for row, (before, after) in zip(counts, pairs, strict=True):
            row[0, :, : before.shape[1]], row[1, :, : after.shape[1]] = before, after
        totals = counts[:, 0, PREDICTED].sum(axis=0)
        if len(totals) > 1 and totals.max() > BACKGROUND_FRACTION * totals.sum():
            counts[..., totals.argmax()] = 0
        changed_rate = sum(entry.changed_count for entry in actual) / float(totals.sum())
        is_iou = self.task == "segmentation"
        return estimate_overlap_drop(counts, annotations.groups, self.score_name, changed_rate, iou=is_iou)

    def compute_proxy_loss(self, expected: Sequence[ExpectedPositions], actual: Sequence[ActualPositions]) -> float:
        return float(np.mean([entry.divergence for entry in actual]))

    def find_symptom(self, expected: Sequence[ExpectedPositions]) -> str | None:
        classes = {int(best) for entry in expected for best in np.unique(entry.leaders.best)}
        return "gives one class to every position in them" if len(classes) == 1 else None

    def _compute_logs(self, outputs: Outputs) -> Array:
        rows = by_position(outputs[self.output], self.class_axis)
        return log_probabilities(rows[spaced(len(rows), MAX_POSITION_COUNT)], self.scale)


class Segmentation(_PositionMetric):
    task = "segmentation"
    score_name = "mean IoU"


class Tags(_PositionMetric):
    task = "tokens"
    score_name = "F1 over the tags"


def by_position(scores: Array, class_axis: int | None) -> Array:
    """Return `scores` as [positions, classes]."""
    if class_axis is None:
        return scores.reshape(-1, 1)
    return np.moveaxis(scores, class_axis, -1).reshape(-1, scores.shape[class_axis])


def _count_positions(truth: Leaders, predicted: Array, class_count: int) -> Array:
    """Return the counts that `estimate_overlap_drop` takes, as [5, classes]."""
    classes = truth.classes.T.astype(np.intp, order="C")
    probabilities = np.exp(truth.logs.T, order="C")
    sharpened = probabilities**SHARPENING
    sharpened /= sharpened.sum(axis=0)
    is_predicted = classes == predicted
    if class_count > MAX_CLASS_COUNT:
        classes, predicted, class_count = np.zeros_like(classes), np.zeros_like(predicted), 1
    class_count = max(class_count, int(classes.max()) + 1)
    rows: list[Array] = [np.bincount(predicted, minlength=class_count)]
    for weights in (probabilities, sharpened):
        weights[1:] *= weights[1:] >= MIN_PROBABILITY
        rows.append(np.bincount(classes.reshape(-1), weights.reshape(-1), class_count))
        rows.append(np.bincount(predicted, (weights * is_predicted).sum(axis=0), class_count))
    return np.array(rows)
