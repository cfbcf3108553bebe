"""Detectors. Only their detections count, so neither the background nor the order of the rows does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot
from typing import ClassVar, NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.data.detection.boxes import Boxes, overlaps
from planc.measure.accuracy import cosines
from planc.measure.agreement.overlap import HALF_WEIGHT_SAMPLE_COUNT
from planc.measure.agreement.task_metric import Annotations, TaskMetric, create_relative_estimate
from planc.measure.agreement.values import pad_to_common_length
from planc.measure.detection.metrics import CONFIDENCE, IOU_THRESHOLDS, estimate_map_drop, get_map_name, match_to_labels
from planc.measure.detection.outputs import MAX_CANDIDATES, NMS_IOU, BoxFormat, RowBoxes, suppress_similar
from planc.measure.estimate import Estimate, compute_jackknife_error
from planc.measure.outputs import Outputs, Text

MIN_CANDIDATE_SCORE = 0.02
MAX_CANDIDATE_COUNT = 1024
MIN_DETECTION_SCORE = 0.05
"""mAP depends only on the order of the scores. But a detection whose score falls under this is lost to any user."""
PROXY_BOX_COUNT = 192
PROXY_SHIFT_WEIGHT = 2.0
"""With this weight, a box that has moved to an IoU of 0.3 has the same proxy loss as one that is missing."""


class InstanceGeometry(ABC):
    """The shape that a model gives with each box."""

    name: ClassVar[str]
    replaces_boxes: ClassVar[bool] = False
    """Whether the upright boxes have no meaning of their own, so that NMS and mAP use only the shapes."""
    loss_exponent: ClassVar[int] = 2
    """With this exponent, 1 − similarity is quadratic in a small change."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def extract(self, detections: RowBoxes, extras: Array, outputs: Outputs) -> Array:
        """Return the shape of each detection, from its row of `extras`."""

    @abstractmethod
    def compute_similarities(self, first: RowBoxes, shapes: Array, second: RowBoxes, second_shapes: Array) -> Array:
        """Return the similarity of each pair, from 0 to 1. `second` is the original's."""


class Detections(NamedTuple):
    candidates: RowBoxes
    """Before NMS."""
    ranked: RowBoxes
    """After NMS, down to `Detection.min_score`."""
    confident: RowBoxes
    """Those of `ranked` from `MIN_DETECTION_SCORE`."""
    shapes: Array | None
    """One for each of `confident`."""


class DetectionComparison(NamedTuple):
    ranked: RowBoxes
    confident: RowBoxes
    correctness: list[Array]
    """For the boxes and for the shapes: the original's score of the match of each detection, at each threshold."""
    proxy_loss: float
    cosine: float


@dataclass(frozen=True)
class Detection(TaskMetric[Detections, DetectionComparison]):
    """Without labels, each detection of the original is an object, with its score as the probability."""

    task = "detection"
    output: str
    form: BoxFormat
    geometry: InstanceGeometry | None = None
    is_strict: bool = False
    """Whether the score is mAP@0.5:0.95."""
    min_score: float = MIN_DETECTION_SCORE
    """Lower with labels, where mAP is that of `planc eval`."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.form.outputs, *(self.geometry.outputs if self.geometry else ()))

    @property
    def uses_labels(self) -> bool:
        return self.min_score < MIN_DETECTION_SCORE

    def extract(self, outputs: Outputs, text: Text | None) -> Detections:
        limit = MAX_CANDIDATES if self.uses_labels else MAX_CANDIDATE_COUNT
        candidates = self.form.candidates(outputs, min(self.min_score, MIN_CANDIDATE_SCORE), limit)
        ranked = candidates[candidates.scores >= self.min_score]
        if self.geometry and self.geometry.replaces_boxes and self.form.has_duplicates:
            shapes = self._extract_shapes(self.geometry, ranked, outputs)
            ranked = suppress_similar(
                ranked, self.geometry.compute_similarities(ranked, shapes, ranked, shapes), NMS_IOU
            )
        else:
            ranked = self.form.detections(ranked)
        confident = ranked[ranked.scores >= MIN_DETECTION_SCORE]
        candidates = candidates[np.flatnonzero(candidates.scores >= MIN_CANDIDATE_SCORE)[:MAX_CANDIDATE_COUNT]]
        confident_shapes = self._extract_shapes(self.geometry, confident, outputs) if self.geometry else None
        return Detections(candidates, ranked, confident, confident_shapes)

    def compare(self, expected: Detections, outputs: Outputs) -> DetectionComparison:
        actual, truth = self.extract(outputs, None), expected.confident
        loss = _compute_matching_loss(expected.candidates, actual.candidates)
        loss += _compute_matching_loss(actual.candidates, expected.candidates)
        similarities = [_compute_ious(actual.confident, truth)]
        if self.geometry and actual.shapes is not None and expected.shapes is not None:
            of_shapes = self.geometry.compute_similarities(actual.confident, actual.shapes, truth, expected.shapes)
            similarities.append(of_shapes * (actual.confident.labels[:, None] == truth.labels))
            is_found = similarities[0].max(axis=0, initial=0) >= IOU_THRESHOLDS[0]
            errors = (1 - similarities[1].max(axis=0, initial=0)).clip(0) ** self.geometry.loss_exponent
            # Each detection stands for several candidates in the loss of the boxes.
            weight = expected.candidates.scores[:PROXY_BOX_COUNT].sum() / max(truth.scores.sum(), 1e-9)
            loss += float(PROXY_SHIFT_WEIGHT * weight * (truth.scores * is_found) @ errors)
        thresholds = IOU_THRESHOLDS if self.is_strict else IOU_THRESHOLDS[:1]
        correctness = [_match_detections(matrix, truth.scores, thresholds) for matrix in similarities]
        scores = pad_to_common_length(expected.candidates.scores, actual.candidates.scores)
        return DetectionComparison(
            actual.ranked, actual.confident, correctness, loss, cosines(scores[:1], scores[1:])[0]
        )

    def estimate(
        self, expected: Sequence[Detections], actual: Sequence[DetectionComparison], annotations: Annotations
    ) -> list[Estimate]:
        if self.find_symptom(expected):
            return []
        truth, name = [entry.confident for entry in expected], get_map_name(is_strict=self.is_strict)
        estimates = [
            _estimate_relative_map(
                truth, [(entry.confident, entry.correctness[index]) for entry in actual], annotations.groups, score
            )
            for index, score in enumerate([name, f"{self.geometry.name} {name}"] if self.geometry else [name])
        ]
        if self.geometry and self.geometry.replaces_boxes:
            return estimates[1:]
        if annotations.labels is not None and any(map(len, annotations.labels)):
            before, after = (
                list(map(match_to_labels, ranked, annotations.labels))
                for ranked in ([entry.ranked for entry in expected], [entry.ranked for entry in actual])
            )
            measured = estimate_map_drop(before, after, annotations.groups, is_strict=self.is_strict)
            estimates[0] = replace(measured, changed_rate=estimates[0].changed_rate)
        return sorted(estimates, key=lambda estimate: -estimate.drop)

    def compute_proxy_loss(self, expected: Sequence[Detections], actual: Sequence[DetectionComparison]) -> float:
        total_score = sum(float(entry.candidates.scores[:PROXY_BOX_COUNT].sum()) for entry in expected)
        return sum(entry.proxy_loss for entry in actual) / max(total_score, 1)

    def find_symptom(self, expected: Sequence[Detections]) -> str | None:
        has_objects = any((entry.confident.scores >= CONFIDENCE).any() for entry in expected)
        return None if has_objects else "finds no object in them"

    def compute_cosine(self, expected: Sequence[Detections], actual: Sequence[DetectionComparison]) -> float:
        """Of the sorted scores, since coordinates in pixels would dominate them."""
        return float(np.mean([entry.cosine for entry in actual]))

    def _extract_shapes(self, geometry: InstanceGeometry, detections: RowBoxes, outputs: Outputs) -> Array:
        return geometry.extract(detections, self.form.get_extras(outputs)[detections.rows], outputs)


def _match_detections(similarities: Array, true_scores: Array, thresholds: Array) -> Array:
    """Match each row, best first, to the most similar unmatched column. Return its score at each threshold, or 0."""
    correctness = np.zeros((len(similarities), len(thresholds)))
    is_free, levels = np.ones((len(thresholds), len(true_scores)), bool), np.arange(len(thresholds))
    for row in np.flatnonzero((similarities >= thresholds[0]).any(axis=1)):
        available = is_free * similarities[row]
        matches = available.argmax(axis=1)
        is_match = available[levels, matches] >= thresholds
        correctness[row] = true_scores[matches] * is_match
        is_free[levels, matches] &= ~is_match
    return correctness


class _RankedDetections:
    """The detections of all images, sorted by class and then by descending score."""

    def __init__(self, images: Sequence[tuple[Boxes, Array]]) -> None:
        labels = np.concatenate([boxes.labels for boxes, _ in images])
        scores = np.concatenate([boxes.scores for boxes, _ in images])
        order = np.lexsort((-scores, labels))
        self.labels, self.is_confident = labels[order], scores[order] >= CONFIDENCE
        self.correctness = np.concatenate([correctness for _, correctness in images])[order].astype(float)
        self.image_indices = np.repeat(np.arange(len(images)), [len(boxes) for boxes, _ in images])[order]

    def sum_precisions(self, is_included: Array, class_count: int) -> tuple[Array, Array]:
        """Return, for each class, the sum of the precisions at its correct detections, and their expected number."""
        mask = is_included[self.image_indices]
        labels, correctness = self.labels[mask], self.correctness[mask]
        starts, totals = np.searchsorted(labels, labels), correctness.cumsum(axis=0)
        precisions = (totals - (totals - correctness)[starts]) / (np.arange(len(labels)) - starts + 1)[:, None]
        sums, counts = (
            np.bincount(labels, each.mean(axis=1), class_count) for each in (correctness * precisions, correctness)
        )
        return sums[:class_count], counts[:class_count]


def _estimate_relative_map(
    truth: Sequence[Boxes], actual: Sequence[tuple[Boxes, Array]], groups: Array, score: str
) -> Estimate:
    before, after = _RankedDetections([(boxes, boxes.scores[:, None]) for boxes in truth]), _RankedDetections(actual)
    # As in mAP, all classes have equal weight, except those that few images show.
    image_counts = np.bincount(np.concatenate([np.unique(boxes.labels) for boxes in truth]))
    weights = image_counts / (image_counts + HALF_WEIGHT_SAMPLE_COUNT)

    def compute_drop(indices: Array) -> float:
        is_included = np.bincount(indices, minlength=len(truth)) > 0
        (sums, object_counts), (new_sums, _) = (
            each.sum_precisions(is_included, len(weights)) for each in (before, after)
        )
        factors = weights / np.maximum(object_counts, 1e-9)
        return float(1 - factors @ new_sums / (factors @ sums)) if sums.any() else 0.0

    object_count = float(before.correctness.sum()) * len(np.unique(groups)) / len(groups)
    error = hypot(compute_jackknife_error(compute_drop, groups), 1 / max(object_count, 1))
    # Of the detections that a user sees from either model, the fraction that the other does not show.
    shared_count = np.sum(after.is_confident & (after.correctness[:, 0] >= CONFIDENCE))
    changed_rate = float(1 - shared_count / (before.is_confident.sum() + after.is_confident.sum() - shared_count))
    return create_relative_estimate(compute_drop(np.arange(len(truth))), error, score=score, changed_rate=changed_rate)


def _compute_matching_loss(boxes: Boxes, others: Boxes) -> float:
    """Return the cost of matching each of the best `boxes` to the most similar of `others`, or to the background."""
    boxes = boxes[:PROXY_BOX_COUNT]
    roots, other_roots = np.sqrt(boxes.scores), np.sqrt(others.scores)
    shifts = np.square(1 - _compute_ious(boxes, others))
    costs = np.square(roots[:, None] - other_roots) + PROXY_SHIFT_WEIGHT * np.outer(roots, other_roots) * shifts
    costs = costs.min(axis=1, where=boxes.labels[:, None] == others.labels, initial=np.inf)
    return float(np.minimum(costs, np.square(roots - np.sqrt(MIN_CANDIDATE_SCORE))).sum())


def _compute_ious(first: Boxes, second: Boxes) -> Array:
    """Return the IoU of each pair, or 0 if their classes differ. A box without area has an IoU of 1 with itself."""
    ious = overlaps(first.corners, second.corners)
    for row in np.flatnonzero((first.corners[:, 2:] <= first.corners[:, :2]).any(axis=1)):
        ious[row] = (first.corners[row] == second.corners).all(axis=1)
    masked: Array = ious * (first.labels[:, None] == second.labels)
    return masked
