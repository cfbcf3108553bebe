"""Class scores, as logits or probabilities, and the few leading ones that are kept of them."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from scipy.special import expit, log_expit, log_softmax

from planc.base.arrays import Array
from planc.measure.accuracy import are_shares

MIN_PROBABILITY = 1e-12
LOG_MIN_PROBABILITY = float(np.log(MIN_PROBABILITY))
FEWEST_CHOICES = 2
SUM_TOLERANCE = 0.02
"""Probabilities in 16 bits sum to 1 only roughly."""
MANY_CLASSES, SIGMOID_SUMS = 100, (0.7, 2.5)
"""The sigmoids of so many logits sum to about 1 only if they were trained to. After a softmax, it is to hundreds."""


class Scale(Enum):
    LOGITS = auto()
    ODDS = auto()
    """Logits that were each trained through a sigmoid of their own. A softmax overrates the leader, and the sigmoids
    underrate it where several are near 1, so they get the mean of the two."""
    PROBABILITIES = auto()
    CHOICES = auto()
    """The index of the best class, with no scores."""


def scale_of(scores: Array) -> Scale:
    """Classes lie on the last axis. A single score is that of the second of two classes."""
    if scores.dtype.kind in "biu":
        return Scale.CHOICES if scores.shape[-1] == 1 else Scale.LOGITS
    sums_to_one = scores.shape[-1] == 1 or np.allclose(scores.sum(axis=-1), 1, atol=SUM_TOLERANCE)
    return Scale.PROBABILITIES if sums_to_one and are_shares(scores) else Scale.LOGITS


def classifier_scale(scores: Array) -> Scale:
    """For rows that each name one class."""
    if scores.shape[-1] < MANY_CLASSES:
        return scale_of(scores)
    low, usual = np.quantile(expit(scores.astype(np.float32)).sum(axis=-1), (0.2, 0.5))
    sure = np.median(scores.max(axis=-1)) > 0  # Log probabilities are not.
    are_odds = sure and low > SIGMOID_SUMS[0] and usual < SIGMOID_SUMS[1]
    return Scale.ODDS if are_odds else scale_of(scores)


def log_probabilities(scores: Array, scale: Scale) -> Array:
    logits = scores.astype(np.float32, copy=False)
    if scale is Scale.CHOICES:
        classes = max(int(scores.max()) + 1, FEWEST_CHOICES)
        logits = np.where(scores == np.arange(classes), np.float32(0), np.float32(LOG_MIN_PROBABILITY))
    elif scale is Scale.PROBABILITIES:
        both = np.concatenate([1 - logits, logits], axis=-1) if logits.shape[-1] == 1 else logits
        logits = np.log(np.maximum(both, MIN_PROBABILITY))
    elif scale is Scale.ODDS:
        logits = np.logaddexp(log_softmax(logits, axis=-1), log_softmax(log_expit(logits), axis=-1))
    elif logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


@dataclass(frozen=True)
class Leaders:
    """For each row of scores, the best classes from the best down, and their log probabilities."""

    classes: Array
    logs: Array

    @classmethod
    def of(cls, logs: Array, count: int) -> "Leaders":
        count = min(count, logs.shape[1])
        left, rows, best = logs.copy(), np.arange(len(logs)), np.empty((len(logs), count), np.intp)
        for rank in range(count):  # Ties go to the lower index, as in argmax.
            best[:, rank] = left.argmax(axis=1)
            left[rows, best[:, rank]] = -np.inf
        return cls(best.astype(np.min_scalar_type(logs.shape[1])), np.take_along_axis(logs, best, 1))

    @property
    def best(self) -> Array:
        return self.classes[:, 0]

    def divergence(self, logs: Array) -> Array:
        """For each row, the Kullback-Leibler divergence of other log probabilities. The classes behind count as one."""
        # A model that gives only its choice may never have named some class.
        if (missing := int(self.classes.max(initial=0)) + 1 - logs.shape[1]) > 0:
            logs = np.pad(logs, ((0, 0), (0, missing)), constant_values=-np.inf)
        ours, theirs = (np.exp(each, dtype=float) for each in (self.logs, np.take_along_axis(logs, self.classes, 1)))
        ours, theirs = (np.column_stack([each, 1 - each.sum(axis=1)]).clip(1e-6) for each in (ours, theirs))
        divergences: Array = (ours * np.log(ours / theirs) - ours + theirs).sum(axis=1).clip(0)
        return divergences
