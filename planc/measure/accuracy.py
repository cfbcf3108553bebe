"""Scores of a classifier against labels, and of one model's outputs against another's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.classes import class_indices
from planc.data.dataset import Dataset
from planc.runtime.feeds import shape_text
from planc.runtime.session import Session

TOP = 5


@dataclass(frozen=True)
class ClassScore:
    index: int
    name: str
    samples: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Accuracy:
    """Shares from 0 to 1. `macro_f1` and `classes` cover the classes that occur as a label or a prediction."""

    top1: float
    top5: float
    macro_f1: float
    classes: tuple[ClassScore, ...]


def best_classes(scores: Array) -> Array:
    """The five best classes of each sample. A tie goes to the lower index, as in argmax."""
    return np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :TOP].copy()


def accuracy(best: Array, labels: Array, class_names: Sequence[str] = ()) -> Accuracy:
    """Score predictions: one class for each sample, or several with the best first."""
    best = best.reshape(len(labels), -1)
    predicted = best[:, 0]
    size = int(max(labels.max(), predicted.max())) + 1
    actual, claimed, right = (
        np.bincount(of, minlength=size) for of in (labels, predicted, labels[predicted == labels])
    )
    classes = tuple(
        ClassScore(
            index,
            class_names[index] if class_names else str(index),
            samples=int(actual[index]),
            precision=float(right[index] / max(claimed[index], 1)),
            recall=float(right[index] / max(actual[index], 1)),
            f1=float(2 * right[index] / (actual[index] + claimed[index])),
        )
        for index in map(int, np.flatnonzero(actual + claimed))
    )
    top5 = (best[:, :TOP] == labels[:, None]).any(axis=1).mean()
    return Accuracy(float(right.sum() / len(labels)), float(top5), float(np.mean([of.f1 for of in classes])), classes)


@dataclass
class Predictions:
    """A classifier's best classes, gathered batch by batch. `names` are its classes, if it states them."""

    place: str
    names: Sequence[str]
    classes: int = 0
    parts: list[Array] = field(default_factory=list)

    def add(self, output: Array, count: int) -> None:
        if output.shape[:1] != (count,) and output.size and not output.size % count:
            output = output.reshape(count, -1)
        if len(output) != count or not is_class_vector(output):
            raise _no_class_scores(output, self.place)
        scores = output.reshape(count, -1)
        self.classes = scores.shape[1]
        self.parts.append(best_classes(scores) if self.classes > 1 else scores)

    def best(self) -> Array:
        found = np.concatenate(self.parts)
        if self.classes > 1 or found.dtype.kind in "biu":
            return found.astype(np.int64)
        second = (found > (0.5 if are_shares(found) else 0)).astype(np.int64)
        return np.column_stack([second, 1 - second])

    def labels(self, dataset: Dataset) -> Array:
        best = self.best()
        count = max(self.classes, len(self.names) * (self.classes == 1), int(best.max()) + 1)
        return class_indices(dataset, count, self.names, best[:, 0])

    def accuracy(self, labels: Array, dataset: Dataset) -> Accuracy:
        fitting = (names for names in (self.names, dataset.class_names) if len(names) == max(self.classes, 2))
        return accuracy(self.best(), labels, next(fitting, ()))


def cosines(first: Array, second: Array) -> Array:
    """The cosine between two outputs, for each sample on axis 0. Two outputs of all zeros agree."""
    first, second = (array.reshape(len(array), -1).astype(np.float64) for array in (first, second))
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    equal = (first == second).all(axis=1).astype(np.float64)
    return np.asarray(np.divide((first * second).sum(axis=1), lengths, out=equal, where=lengths > 0))


def are_shares(values: Array) -> bool:
    return bool(values.min(initial=0) >= -1e-6 and values.max(initial=0) <= 1 + 1e-6)


def is_class_vector(output: Array) -> bool:
    """Whether each sample on axis 0 has one row of scores. A single score is that of the second of two classes."""
    return sum(size > 1 for size in output.shape[1:]) <= 1


def class_scores(output: Array, dataset: Dataset, labels: Array, session: Session) -> Array:
    if not is_class_vector(output) or output.size == len(output):
        raise _no_class_scores(output, session.place)
    scores = output.reshape(len(output), -1)
    classes = scores.shape[1]
    if dataset.class_names and len(dataset.class_names) != classes:
        cause = f"names {len(dataset.class_names)} classes, but {session.place} scores {classes}"
        raise InputError(dataset.place, cause, "Name every class, in folders that may be empty, or use class indices.")
    if labels.max() >= classes:
        cause = f"has the label {labels.max()}, but {session.place} scores only {classes} classes"
        raise InputError(dataset.name(int(labels.argmax())), cause, f"Use labels from 0 to {classes - 1}.")
    return scores


def _no_class_scores(output: Array, place: str) -> InputError:
    cause = f"gives {shape_text(output.shape[1:])} for a sample, not a score for each class, so labels do not fit"
    return InputError(place, cause, "Choose the output with --output, or pass --against or --metric.")
