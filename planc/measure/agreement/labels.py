"""Reading the samples' labels in the form of the task, if they can measure its drop."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.classes import class_indices
from planc.data.dataset import Dataset
from planc.data.detection.boxes import Boxes
from planc.measure.agreement.classes import Classification
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.objects import Detection
from planc.measure.agreement.ranking import Ranking
from planc.measure.agreement.reference import Reference
from planc.measure.agreement.scores import Scale
from planc.measure.agreement.task_metric import MIN_SAMPLE_COUNT, NEARLY_ALL
from planc.measure.detection.metrics import map50, match_to_labels

SIGNIFICANCE = 0.01
"""An accuracy that guessing reaches with a higher probability may be chance."""
MIN_KAPPA = 0.25
"""An accuracy with at least this Cohen's kappa is never taken for chance."""
MIN_MAP = 0.05
"""Box labels on which the original scores less are those of other classes."""


class Labels(NamedTuple):
    read: Callable[[Array], Array] | None = None
    """Returns the labels of the samples at some indices. None if the task has no labels."""
    fault: str | None = None
    """Set if the original scores no better than chance on them. It follows the words "the original"."""


def add_sample_hints(hints: TaskHints, samples: Dataset, *, use_boxes: bool) -> TaskHints:
    has_classes = samples.labels is not None and samples.label_fault is None and len(samples) > 0
    return replace(
        hints,
        has_class_labels=has_classes,
        label_class_count=(len(samples.class_names) or int(samples.require_labels().max()) + 1)
        if has_classes
        else None,
        has_queries=samples.query_ids is not None,
        has_boxes=use_boxes and samples.has_boxes,
    )


def check_queries(reference: Reference, samples: Dataset) -> None:
    """Raise `InputError` if a ranking has no queries to rank within."""
    for index, metric in enumerate(reference.task_metrics):
        if isinstance(metric, Ranking) and samples.query_ids is None and len(reference.get_expected(index)[0]) == 1:
            fix = (
                'Name the column of the query: "data": {"columns": {"group": NAME}}. In an .npz, add an array "groups".'
            )
            raise InputError(
                samples.place, 'has no groups, and the task "ranking" ranks the samples of each group', fix
            )


def read_labels(reference: Reference, samples: Dataset) -> Labels:
    """Return the labels of all `samples`. `reference` holds the original's answers to the first ones."""
    metric = reference.task_metrics[0] if reference.task_metrics else None
    try:
        if isinstance(metric, Classification) and samples.has_labels:
            return _read_class_labels(reference, metric, samples)
        if isinstance(metric, Ranking) and samples.relevance is not None:
            return Labels(samples.relevance.take)
        if isinstance(metric, Detection) and metric.uses_labels:
            return _read_box_labels(reference, metric, samples)
    except InputError as error:
        note(f"The drop is estimated without the labels. {error.place}: {error.cause}.")
    return Labels()


def _read_box_labels(reference: Reference, metric: Detection, samples: Dataset) -> Labels:
    shape = reference.records[0].size.shape or ()
    height, width = shape[1:] if shape[0] <= 4 else shape[:2]

    @cache
    def read_boxes(index: int) -> Boxes:
        boxes = samples.read_boxes(index)
        return boxes.at(boxes.corners / ((width, height) * 2)) if metric.form.relative else boxes

    def read(indices: Array) -> Array:
        return np.fromiter(map(read_boxes, indices.tolist()), object)

    truth = read(np.arange(len(reference)))
    score = map50(
        [match_to_labels(entry.ranked, boxes) for entry, boxes in zip(reference.get_expected(), truth, strict=True)]
    )
    if score >= MIN_MAP:
        return Labels(read)
    note(f"The drop is estimated without the box labels: the original scores an mAP@0.5 of {score:.1%} on them.")
    return Labels()


def _read_class_labels(reference: Reference, metric: Classification, samples: Dataset) -> Labels:
    answers = reference.answers
    assert answers is not None
    class_count = max(top.class_count for top in reference.get_expected())
    if metric.scale is Scale.CHOICES:  # The output does not show how many classes there are.
        class_count = len(metric.class_names) or max(class_count, int(samples.require_labels().max()) + 1)
    checked = class_indices(samples.subset(range(len(answers))), class_count, metric.class_names, answers)
    labels = class_indices(samples, class_count, metric.class_names)
    accuracy = float(np.mean(checked == answers))
    # The accuracy of guessing each class as often as the model predicts it.
    chance = float(np.bincount(checked, minlength=answers.max() + 1)[answers].mean() / len(checked))
    may_be_chance = bdtrc(round(accuracy * len(checked)) - 1, len(checked), chance) > SIGNIFICANCE
    is_accurate = accuracy >= min(NEARLY_ALL, chance + MIN_KAPPA * (1 - chance))
    if len(checked) < MIN_SAMPLE_COUNT or not may_be_chance or is_accurate:
        return Labels(labels.take)
    fault = f"scores {accuracy:.1%} on their labels, and guessing would score {chance:.1%}"
    note(f"The drop is estimated without the labels: the original {fault}.")
    return Labels(labels.take, fault)
