"""From a detector's outputs to boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import cast

import numpy as np
from scipy.special import expit, softmax

from planc.base.arrays import Array
from planc.data.detection.boxes import Boxes, from_centres, overlaps, suppress

MAX_CANDIDATES = 3000
MAX_DETECTIONS = 300
NMS_IOU = 0.6
MAX_MATRIX_BOXES = 256
"""Up to this many candidates, NMS computes all their IoUs at once."""
LOWEST_SCORE = 0.001
"""Average precision needs the unsure detections too."""


class Layout(Enum):
    OBJECTNESS = "rows of centre, size, objectness and class scores (YOLOv5, YOLOv7)"
    COLUMNS = "columns of centre, size and class scores (Ultralytics YOLOv8 and later)"
    ROWS = "rows of a box and class scores (Ultralytics RT-DETR)"
    FINISHED = "rows of a box, score and class (NMS inside, or end to end)"
    NUMBERED = "rows of image, corners, class and score (YOLOv7 with NMS inside)"
    PROBABILITIES = "boxes, and class probabilities (SSD)"
    SOFTMAX = "boxes, and logits with one for no object (DETR)"
    SIGMOID = "boxes, and a logit for each class (RT-DETR, Deformable DETR)"
    LISTS = "boxes, scores and classes (NMS inside)"
    DECODED = "raw outputs that --decode turns into boxes"


_WITH_DUPLICATES = (Layout.OBJECTNESS, Layout.COLUMNS, Layout.PROBABILITIES, Layout.DECODED)
_WITH_CORNERS = (Layout.FINISHED, Layout.NUMBERED)


@dataclass(frozen=True)
class RowBoxes(Boxes):
    rows: Array
    """The index of each box in the model's output."""

    def __getitem__(self, rows: Array | slice) -> "RowBoxes":
        return RowBoxes(self.corners[rows], self.labels[rows], self.scores[rows], self.rows[rows])


@dataclass(frozen=True)
class BoxFormat:
    """Where a model's outputs hold its boxes, and in what form."""

    layout: Layout
    outputs: tuple[str, ...]
    """The boxes, and then the scores and the classes if those are outputs of their own."""
    centres: bool
    """Whether a box is a centre and a size, or two corners."""
    relative: bool = False
    """Whether boxes are in shares of the input's size, or in pixels."""
    classes: slice | None = None
    """Which class scores count: the others are the background's, or no scores at all."""
    first_label: int = 0
    offsets: bool = False
    """The boxes are offsets from anchors that the model does not hold, so each is known only by its row."""

    @property
    def has_duplicates(self) -> bool:
        return self.layout in _WITH_DUPLICATES

    def candidates(self, outputs: Mapping[str, Array], confidence: float, limit: int = MAX_CANDIDATES) -> RowBoxes:
        """Return the boxes in one image's outputs before NMS, best first."""
        boxes, classes, scores = self.read_rows(outputs)
        rows = np.flatnonzero(scores >= confidence)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:limit]]
        if self.offsets:
            corners = rows[:, None] * [1.0, 0, 1, 0] + [0, 0, 1, 1]
        else:
            corners = from_centres(boxes[rows]) if self.centres else boxes[rows]
        labels = classes[rows].astype(np.int64) if classes.ndim == 1 else classes[rows].argmax(1) + self.first_label
        return RowBoxes(corners, labels.clip(0), scores[rows], rows)

    def detections(self, candidates: RowBoxes, iou: float = NMS_IOU) -> RowBoxes:
        if not self.has_duplicates:
            return candidates
        if len(candidates) <= MAX_MATRIX_BOXES:
            return suppress_similar(candidates, overlaps(candidates.corners, candidates.corners), iou)
        return cast(RowBoxes, suppress(candidates, iou, MAX_DETECTIONS))

    def get_extras(self, outputs: Mapping[str, Array]) -> Array:
        """Return the columns that follow each row's box and scores: mask coefficients, keypoints or an angle."""
        if self.layout is Layout.COLUMNS and self.classes:
            return table(outputs[self.outputs[0]]).T[:, 4 + self.classes.stop :]
        return table(outputs[self.outputs[0]])[:, 6:] if self.layout is Layout.FINISHED else np.zeros((0, 0))

    def read_rows(self, outputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """Return, for each row, its box, its class or the scores of all classes, and its score."""
        arrays = [np.asarray(outputs[name], np.float32) for name in self.outputs]
        rows = table(arrays[0]).T if self.layout is Layout.COLUMNS else table(arrays[0])
        match self.layout:
            case Layout.FINISHED:
                return rows[:, :4], rows[:, 5], rows[:, 4]
            case Layout.NUMBERED:
                return rows[:, 1:5], rows[:, 5], rows[:, 6]
            case Layout.LISTS:
                return rows, arrays[2].reshape(-1), arrays[1].reshape(-1)
            case Layout.OBJECTNESS:
                scores = rows[:, 5:] * rows[:, 4:5]
            case Layout.COLUMNS | Layout.ROWS:
                scores = rows[:, 4:]
            case Layout.PROBABILITIES:
                scores = beside(rows, arrays[1])
            case Layout.SOFTMAX:
                scores = softmax(beside(rows, arrays[1]), axis=1)
            case Layout.SIGMOID:
                scores = expit(beside(rows, arrays[1]))
        scores = scores[:, self.classes or slice(None)]
        return rows[:, :4], scores, scores.max(1)


def suppress_similar(candidates: RowBoxes, similarities: Array, threshold: float) -> RowBoxes:
    """Non-maximum suppression within each class, given the similarity of each pair. `candidates` are best first."""
    suppresses = np.triu((similarities > threshold) & (candidates.labels[:, None] == candidates.labels), 1)
    is_suppressed = np.zeros(len(candidates), bool)
    for index in np.flatnonzero(suppresses.any(axis=1)).tolist():
        if not is_suppressed[index]:
            is_suppressed |= suppresses[index]
    return candidates[np.flatnonzero(~is_suppressed)[:MAX_DETECTIONS]]


def table(array: Array) -> Array:
    """One image's output as rows. A single row may have lost its axis."""
    return array.reshape(-1, array.shape[-1])


def beside(boxes: Array, scores: Array) -> Array:
    """Scores with a row for each box. ONNX's NonMaxSuppression takes them the other way round."""
    return table(scores) if len(table(scores)) == len(boxes) else table(scores).T


def decode(output: Array, layout: Layout, confidence: float = LOWEST_SCORE, iou: float = NMS_IOU) -> Boxes:
    """The detections in one image's output, for a YOLO, in the pixels of the model's input."""
    form = BoxFormat(layout, ("",), centres=layout not in _WITH_CORNERS)
    return form.detections(form.candidates({"": output}, confidence), iou)
