"""Macro-averaged scores of a classifier, in which a rare class counts as much as a frequent one."""

from dataclasses import dataclass, replace
from math import hypot

import numpy as np

from planc.base.arrays import Array
from planc.measure.estimate import Estimate, compute_jackknife_error, compute_standard_error, count_groups

FULL_WEIGHT_SAMPLE_COUNT = 3
"""A class with fewer samples has a proportionally lower weight, so that stray answers do not dominate the mean."""
MIN_DESIGN_EFFECT = 2.0
"""Answers are unbalanced if equal class weights multiply the variance of a mean by this. Of two classes: under 15%."""
RELATIVE_BIAS = 0.15
"""The systematic error of a macro-averaged drop without labels, as a fraction of it."""


@dataclass(frozen=True)
class Decisions:
    """The best classes of the original and of a candidate, and the truth. Each array has a row for each sample."""

    before: Array
    after: Array
    true_classes: Array
    true_probabilities: Array
    """The probability that each of `true_classes` is the label. With labels, one column of ones."""
    margins: Array
    """The original's log probability of its best class less that of its second."""
    margin_changes: Array
    groups: Array
    has_labels: bool
    class_names: tuple[str, ...]

    @property
    def changed_rate(self) -> float:
        return float(np.mean(self.before != self.after))

    def compute_correctness(self) -> tuple[Array, Array]:
        """Return the probability that each answer is correct, for the original and for the candidate."""
        before, after = (
            (self.true_probabilities * (self.true_classes == answers[:, None])).sum(axis=1)
            for answers in (self.before, self.after)
        )
        return before, after

    def count_by_class(self, classes: Array, weights: Array | None = None) -> Array:
        class_count = max(self.before.max(), self.after.max(), self.true_classes.max()) + 1
        return np.bincount(classes.reshape(-1), None if weights is None else weights.reshape(-1), class_count)

    def create_estimate(
        self, score: str, scores: tuple[float, float], standard_error: float, systematic_error: float
    ) -> Estimate:
        before, after = map(float, scores)
        estimate = Estimate(before - after, standard_error, score=score, changed_rate=self.changed_rate, min_drop=-1)
        if self.has_labels:
            return replace(estimate, basis="labels", scores=(before, after))
        return replace(estimate, systematic_error=systematic_error)


def is_unbalanced(answers: Array) -> bool:
    counts = np.unique(answers, return_counts=True)[1]
    return bool(len(answers) * np.sum(_compute_class_weights(counts) ** 2 / counts) >= MIN_DESIGN_EFFECT)


def estimate_macro_recall(decisions: Decisions) -> Estimate:
    weights = _compute_class_weights(decisions.count_by_class(decisions.true_classes[:, 0]))
    supports = np.maximum(decisions.count_by_class(decisions.true_classes, decisions.true_probabilities), 1e-9)
    answers = decisions.before, decisions.after
    correctness = decisions.compute_correctness()
    recalls = [decisions.count_by_class(*pair) / supports for pair in zip(answers, correctness, strict=True)]
    before, after = (correct * (weights / supports)[best] for best, correct in zip(answers, correctness, strict=True))
    sampling_error = compute_standard_error(len(before) * (before - after), decisions.groups, 0)
    estimate = decisions.create_estimate(
        "macro recall",
        (before.sum(), after.sum()),
        hypot(sampling_error, _estimate_unobserved_error(decisions, weights)),
        RELATIVE_BIAS * abs(before.sum() - after.sum()),
    )
    worst = int(np.argmax(np.where(weights > 0, weights * (recalls[0] - recalls[1] + 1e-9 / supports), -np.inf)))
    name = repr(decisions.class_names[worst]) if worst < len(decisions.class_names) else str(worst)
    return replace(estimate, detail=f"Worst class: {name}, recall {recalls[0][worst]:.1%} to {recalls[1][worst]:.1%}")


def estimate_macro_f1(decisions: Decisions) -> Estimate:
    weights = _compute_class_weights(decisions.count_by_class(decisions.true_classes[:, 0]))
    correctness = decisions.compute_correctness()

    def compute_scores(indices: Array) -> tuple[float, float]:
        supports = decisions.count_by_class(decisions.true_classes[indices], decisions.true_probabilities[indices])
        before, after = (
            2
            * decisions.count_by_class(best[indices], correct[indices])
            / np.maximum(supports + decisions.count_by_class(best[indices]), 1e-9)
            for best, correct in zip((decisions.before, decisions.after), correctness, strict=True)
        )
        return float(weights @ before), float(weights @ after)

    scores = compute_scores(np.arange(len(decisions.before)))
    error = compute_jackknife_error(lambda indices: float(np.subtract(*compute_scores(indices))), decisions.groups)
    error = hypot(error, _estimate_unobserved_error(decisions, weights), 1 / count_groups(decisions.groups))
    return decisions.create_estimate("macro F1", scores, error, RELATIVE_BIAS * abs(scores[0] - scores[1]))


def _compute_class_weights(counts: Array) -> Array:
    weights = np.minimum(counts, FULL_WEIGHT_SAMPLE_COUNT)
    normalized: Array = weights / weights.sum()
    return normalized


def _estimate_unobserved_error(decisions: Decisions, weights: Array) -> float:
    """Return the error from changed answers that the few samples of a rare class may not show.

    A class loses at most one more group. Normal margins of scale σ under noise of scale s flip at a rate of s / (πσ),
    which is far less for a candidate that barely moves them.
    """
    first_in_group = np.unique(np.column_stack([decisions.before, decisions.groups]), axis=0)[:, 0]
    group_counts = np.maximum(decisions.count_by_class(first_in_group), 1)
    noise, scale = (
        np.sqrt(decisions.count_by_class(decisions.before, np.square(values)))
        for values in (decisions.margin_changes, decisions.margins)
    )
    return float(np.linalg.norm(weights * np.minimum(1 / group_counts, noise / np.maximum(np.pi * scale, 1e-9))))
