"""Precision, recall and average precision, by COCO's rules."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from math import hypot
from statistics import fmean
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.text import table
from planc.data.detection.boxes import Boxes, overlaps
from planc.formats.agreement import Agreement
from planc.measure.estimate import Estimate, compute_jackknife_error, count_groups

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_POINTS = np.linspace(0, 1, 101)
MAX_PER_CLASS = 100
CONFIDENCE = 0.25


@dataclass(frozen=True)
class ClassScore:
    name: str
    boxes: int
    precision: float
    recall: float
    ap50: float
    ap50_95: float


@dataclass(frozen=True)
class DetectionScore:
    """Shares from 0 to 1. Precision and recall are at IoU 0.5 and `confidence`. Classes with no true box are absent."""

    images: int
    confidence: float
    classes: tuple[ClassScore, ...]
    against: "DetectionScore | None" = None
    """The score of the model that this one was compared with."""
    drop: Agreement | None = None

    def mean(self, figure: str) -> float:
        return fmean(getattr(score, figure) for score in self.classes)

    @property
    def map50(self) -> float:
        return self.mean("ap50")

    @property
    def map50_95(self) -> float:
        return self.mean("ap50_95")

    def to_json(self) -> dict[str, Any]:
        means = {"precision": self.mean("precision"), "recall": self.mean("recall")}
        own = {"images": self.images, "confidence": self.confidence, "classes": [asdict(of) for of in self.classes]}
        if self.against and self.drop:
            own |= {"against": self.against.to_json(), "drop": self.drop.model_dump(mode="json")}
        return {"version": 1, "map50": self.map50, "map50_95": self.map50_95, **means, **own}

    def text(self) -> str:
        figures = ("precision", "recall", "ap50", "ap50_95")
        boxes = sum(score.boxes for score in self.classes)
        overall = [
            ClassScore(name, boxes, *map(score.mean, figures))
            for name, score in (("all", self), ("all, --against", self.against))
            if score
        ]
        rows = [
            [score.name, score.boxes, *(f"{getattr(score, figure):.3f}" for figure in figures)]
            for score in (*self.classes, *overall)
        ]
        return (
            table(["class", "boxes", "precision", "recall", "AP@0.5", "AP@0.5:0.95"], rows)
            + f"\n{self.images} images; precision and recall at confidence {self.confidence:g}"
            + (f"\n{self.drop.text()}" if self.drop else "")
        )


@dataclass(frozen=True)
class Judged:
    """The detections in one image, whether each is right at each IoU threshold, and the true classes."""

    labels: Array
    scores: Array
    hits: Array
    true_labels: Array


def match_to_labels(found: Boxes, truth: Boxes) -> Judged:
    """`found` is sorted by falling score."""
    rank_in_class = np.tril(found.labels[:, None] == found.labels).sum(1)
    found = found[rank_in_class <= MAX_PER_CLASS]
    return Judged(found.labels, found.scores, _match(found, truth), truth.labels)


def summarize(images: Sequence[Judged], classes: Sequence[str], confidence: float = CONFIDENCE) -> DetectionScore:
    labels, scores, hits, true_labels = map(np.concatenate, zip(*(vars(x).values() for x in images), strict=True))
    ranked = np.argsort(-scores, kind="stable")
    results = []
    for label, total in zip(*np.unique(true_labels, return_counts=True), strict=True):
        own = ranked[labels[ranked] == label]
        sure = hits[own[scores[own] >= confidence], 0]
        areas = [_average_precision(column, total) for column in hits[own].T]
        precision, recall = float(sure.sum() / max(len(sure), 1)), float(sure.sum() / total)
        results.append(ClassScore(classes[label], int(total), precision, recall, areas[0], fmean(areas)))
    return DetectionScore(len(images), confidence, tuple(results))


def map50(images: Sequence[Judged]) -> float:
    """0 where there is no true box."""
    return _create_map_function(images, 1)(np.arange(len(images))) if images else 0.0


def map_agreement(before: Sequence[Judged], after: Sequence[Judged], *, is_strict: bool = False) -> Agreement:
    """Return the drop in mAP between two detectors that were matched to the labels of the same images."""
    return estimate_map_drop(before, after, np.arange(len(before)), is_strict=is_strict).to_agreement(len(before))


def estimate_map_drop(before: Sequence[Judged], after: Sequence[Judged], groups: Array, *, is_strict: bool) -> Estimate:
    """Return the drop in points of mAP@0.5, or with `is_strict` of mAP@0.5:0.95."""
    threshold_count = len(IOU_THRESHOLDS) if is_strict else 1
    map_before, map_after = (_create_map_function(images, threshold_count) for images in (before, after))
    scores = map_before(np.arange(len(before))), map_after(np.arange(len(before)))
    object_count = sum(len(image.true_labels) for image in before) * count_groups(groups) / len(groups)
    error = compute_jackknife_error(lambda indices: map_before(indices) - map_after(indices), groups)
    return Estimate(
        scores[0] - scores[1],
        hypot(error, 1 / max(object_count, 1)),
        group_count=count_groups(groups),
        basis="labels",
        task="detection",
        score=get_map_name(is_strict=is_strict),
        min_drop=-1,
        scores=scores,
    )


def get_map_name(*, is_strict: bool) -> str:
    return "mAP@0.5:0.95" if is_strict else "mAP@0.5"


def _create_map_function(images: Sequence[Judged], threshold_count: int) -> Callable[[Array], float]:
    """Return a function from image indices to their mAP at the first `threshold_count` IoU thresholds."""
    labels, scores, hits, true_labels = map(np.concatenate, zip(*(vars(x).values() for x in images), strict=True))
    order = np.lexsort((-scores, labels))
    labels, hits = labels[order], hits[order, :threshold_count]
    image_indices = np.repeat(np.arange(len(images)), [len(image.labels) for image in images])[order]
    true_image_indices = np.repeat(np.arange(len(images)), [len(image.true_labels) for image in images])

    def compute_map(indices: Array) -> float:
        is_included = np.bincount(indices, minlength=len(images)) > 0
        mask = is_included[image_indices]
        classes, totals = np.unique(true_labels[is_included[true_image_indices]], return_counts=True)
        included_hits, bounds = hits[mask], np.searchsorted(labels[mask], [classes, classes + 1])
        precisions = [
            _average_precision(column, total)
            for start, end, total in zip(*bounds, totals, strict=True)
            for column in included_hits[start:end].T
        ]
        return fmean(precisions or [0])

    return compute_map


def _match(found: Boxes, truth: Boxes) -> Array:
    """Whether each detection is right at each threshold: it takes the closest true box that is still free."""
    hits = np.zeros((len(found), len(IOU_THRESHOLDS)), bool)
    free = np.ones((len(IOU_THRESHOLDS), len(truth)), bool)
    ious = overlaps(found.corners, truth.corners) * (found.labels[:, None] == truth.labels)
    for index in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(1)):
        available = free * ious[index]
        hits[index] = available.max(1) >= IOU_THRESHOLDS
        free[hits[index], available.argmax(1)[hits[index]]] = False
    return hits


def _average_precision(hits: Array, total: int) -> float:
    right = hits.cumsum()
    precision = np.append(right / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(right / total, RECALL_POINTS)].mean())
