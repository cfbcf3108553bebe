"""Keypoints, as heatmaps or as coordinates, scored by their object keypoint similarity (OKS) to the original's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.agreement.values import subsample_values
from planc.measure.estimate import Estimate, compute_standard_error
from planc.measure.outputs import Outputs, Text

FALLOFF = 0.134
"""The mean of COCO's per-keypoint constants k."""
AREA_PER_BOX = 0.53
"""The usual ratio of an object's area to that of its box."""
BOX_PER_HEATMAP = 1 / 1.25**2
"""A top-down model takes a crop of 1.25 times the sides of the object's box."""
CHANGED_SIMILARITY = 0.5


class Keypoints(NamedTuple):
    positions: Array
    """[objects, points, coordinates]."""
    confidences: Array
    """[objects, points], not negative."""
    areas: Array
    """[objects]."""


class KeypointComparison(NamedTuple):
    weight: float
    loss: float
    changed_weight: float
    proxy_loss: float


def compute_similarities(expected: Keypoints, positions: Array, confidences: Array) -> tuple[Array, Array]:
    """Return each keypoint's similarity and weight. The arguments broadcast against `expected`.

    The similarity is OKS times the Dice coefficient of the confidences, so a keypoint that fades or appears counts.
    """
    variances = np.maximum(expected.areas, 1e-12)[..., None] * FALLOFF**2
    similarities = np.exp(-np.square(positions - expected.positions).sum(axis=-1) / (2 * variances))
    squares = np.square(expected.confidences) + np.square(confidences)
    return similarities * 2 * expected.confidences * confidences / np.maximum(squares, 1e-24), np.sqrt(squares / 2)


def _compare_keypoints(expected: Keypoints, actual: Keypoints) -> KeypointComparison:
    if expected.positions.shape != actual.positions.shape:
        weight = float(max(expected.confidences.sum(), actual.confidences.sum()))
        return KeypointComparison(weight, weight, weight, 1.0)
    similarities, weights = compute_similarities(expected, actual.positions, actual.confidences)
    loss, changed_weight = (
        np.vdot(weights, (1 - similarities).clip(0)),
        weights[similarities < CHANGED_SIMILARITY].sum(),
    )
    return KeypointComparison(
        float(weights.sum()), float(loss), float(changed_weight), float(loss / (weights.sum() or 1))
    )


def _estimate_similarity_drop(comparisons: Sequence[KeypointComparison], groups: Array) -> list[Estimate]:
    weights, losses, changed_weights, _ = np.array(comparisons).T
    if not weights.any():
        return []
    drop, changed_rate = float(losses.sum() / weights.sum()), min(float(changed_weights.sum() / weights.sum()), 1)
    error = compute_standard_error((losses - drop * weights) / weights.mean(), groups, np.sqrt(drop))
    return [Estimate(drop, error, score="keypoint similarity", changed_rate=changed_rate)]


@dataclass(frozen=True)
class Coordinates(TaskMetric[Keypoints, KeypointComparison]):
    task = "keypoints"
    output: str
    point_count: int
    width: int
    has_confidence: bool
    """Whether the third of `width` numbers is a confidence, and not a depth."""

    def extract(self, outputs: Outputs, text: Text | None) -> Keypoints:
        points = outputs[self.output].reshape(-1, self.point_count, self.width).astype(float)
        positions = points[..., :2] if self.has_confidence else points
        confidences = points[..., 2].clip(0) if self.has_confidence else np.ones(points.shape[:2])
        sides = np.ptp(points[..., :2], axis=1)
        # Collinear keypoints span no area.
        return Keypoints(
            positions, confidences, AREA_PER_BOX * np.maximum(sides.prod(axis=1), sides.max(axis=1) ** 2 / 4)
        )

    def compare(self, expected: Keypoints, outputs: Outputs) -> KeypointComparison:
        return _compare_keypoints(expected, self.extract(outputs, None))

    def estimate(
        self, expected: Sequence[Keypoints], actual: Sequence[KeypointComparison], annotations: Annotations
    ) -> list[Estimate]:
        return _estimate_similarity_drop(actual, annotations.groups)

    def compute_proxy_loss(self, expected: Sequence[Keypoints], actual: Sequence[KeypointComparison]) -> float:
        return float(np.mean([entry.proxy_loss for entry in actual]))


class ExpectedPeaks(NamedTuple):
    keypoints: Keypoints
    backgrounds: Array
    """The mean of each heatmap. A confidence is the height of a peak above it."""
    values: Array


@dataclass(frozen=True)
class Heatmaps(TaskMetric[ExpectedPeaks, KeypointComparison]):
    """Each channel has one keypoint, at its maximum."""

    task = "keypoints"
    output: str
    channel_axis: int

    def extract(self, outputs: Outputs, text: Text | None) -> ExpectedPeaks:
        maps = np.moveaxis(outputs[self.output], self.channel_axis, 0)
        backgrounds = maps.mean(axis=(1, 2))
        return ExpectedPeaks(_find_peaks(maps, backgrounds), backgrounds, subsample_values(maps))

    def compare(self, expected: ExpectedPeaks, outputs: Outputs) -> KeypointComparison:
        maps = np.moveaxis(outputs[self.output], self.channel_axis, 0)
        comparison = _compare_keypoints(expected.keypoints, _find_peaks(maps, expected.backgrounds))
        # A maximum jumps, so the proxy loss is the squared error that such models are trained with.
        return comparison._replace(proxy_loss=float(np.square(subsample_values(maps) - expected.values).mean()))

    def estimate(
        self, expected: Sequence[ExpectedPeaks], actual: Sequence[KeypointComparison], annotations: Annotations
    ) -> list[Estimate]:
        return _estimate_similarity_drop(actual, annotations.groups)

    def compute_proxy_loss(self, expected: Sequence[ExpectedPeaks], actual: Sequence[KeypointComparison]) -> float:
        variance = np.mean([entry.values.var() for entry in expected])
        return float(np.mean([entry.proxy_loss for entry in actual]) / (variance or 1))


def _find_peaks(maps: Array, backgrounds: Array) -> Keypoints:
    """Return the maximum of each map, refined by a parabola through its neighbours on each axis."""
    count, height, width = maps.shape
    channels = np.arange(count)
    rows, columns = np.divmod(maps.reshape(count, -1).argmax(axis=1), width)
    peaks = maps[channels, rows, columns].astype(float)
    positions = np.column_stack([rows, columns]).astype(float)
    for axis, step in enumerate(np.eye(2, dtype=int)):
        before, after = (
            maps[channels, (rows + sign * step[0]).clip(0, height - 1), (columns + sign * step[1]).clip(0, width - 1)]
            for sign in (-1, 1)
        )
        positions[:, axis] += (after - before) / np.maximum(2 * (2 * peaks - before - after), 1e-12)
    area = AREA_PER_BOX * BOX_PER_HEATMAP * height * width
    return Keypoints(positions[None], (peaks - backgrounds).clip(0)[None], np.array([area]))
