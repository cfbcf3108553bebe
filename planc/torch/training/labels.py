"""The class labels of a run's samples, as indices into the model's first output."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.classes import class_indices
from planc.data.dataset import Dataset
from planc.measure.accuracy import is_class_vector
from planc.measure.agreement.scores import Scale, scale_of
from planc.torch.training.task import Needs, Original
from planc.training.scores import as_logits

MAX_CLASSES = 100_000
ASKED, ASKED_AT_ONCE = 128, 8
"""The model's answers to this many samples show whether the labels are numbered as its outputs are."""
SURE = 0.7
"""The mean probability of its answer below which a model is too untrained for them to show that."""

Reader = Callable[[Dataset, Array], list[Tensor]]


@dataclass(frozen=True)
class ClassLabels:
    classes: tuple[str, ...] = ()
    scale: Scale = Scale.LOGITS
    train: Array | None = None
    validation: Array | None = None


def class_labels(whole: Dataset, train: Dataset, validation: Dataset, needs: Needs, read: Reader) -> ClassLabels:
    """`whole` is the training split, before any samples were left out. A teacher makes faulty labels harmless."""
    if needs.original is None:
        classes = whole.class_names or _numbers(whole)
        return ClassLabels(
            classes, Scale.LOGITS, *(_indices(each, len(classes), classes) for each in (train, validation))
        )
    labelled = whole if whole.has_labels else validation
    if not (labelled.has_labels and len(labelled)):
        return ClassLabels()
    asked = labelled.spread(ASKED)
    if (scores := _class_scores(needs.original, asked, read)) is None:
        if needs.labels:
            cause = "its first output is not one row of scores for each sample"
            raise InputError(needs.original.module.place, cause, "Use a classifier, or fine-tune with --teacher.")
        return ClassLabels()
    scale = scale_of(scores.numpy())
    odds, answers = as_logits(scores, scale).softmax(1).max(1)
    count, names = max(scores.shape[1], 2), needs.original.classes
    try:
        telling = answers.numpy() if odds.mean() > SURE or not needs.labels else None
        class_indices(asked, count, names, telling, confirm=not needs.labels)
        # A split that lacks a class would number the others differently.
        classes = names or labelled.class_names
        return ClassLabels(classes, scale, *(_indices(each, count, classes) for each in (train, validation)))
    except InputError as error:
        if needs.labels:
            raise
        note(f"The labels are not used: {error.place}: {error.cause}.")
        return ClassLabels()


def _class_scores(original: Original, samples: Dataset, read: Reader) -> Tensor | None:
    groups, parts = samples.groups(ASKED_AT_ONCE), []
    for rows in groups:
        output = original.outputs(read(samples, rows))[0].cpu()
        if not (output.is_floating_point() and output.shape[:1] == rows.shape and is_class_vector(output.numpy())):
            return None
        parts.append(output.reshape(len(rows), -1))
    return torch.cat(parts)[np.argsort(np.concatenate(groups))]


def _indices(samples: Dataset, count: int, classes: tuple[str, ...]) -> Array | None:
    return class_indices(samples, count, classes) if len(samples) and samples.has_labels else None


def _numbers(samples: Dataset) -> tuple[str, ...]:
    if (count := int(samples.require_labels().max()) + 1) > MAX_CLASSES:
        raise InputError(
            samples.place, f"has the class {count - 1}", f"Number classes from 0 to below {MAX_CLASSES:,}."
        )
    return tuple(map(str, range(count)))
