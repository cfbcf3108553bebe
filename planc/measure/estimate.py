"""A drop with its uncertainty, and the standard errors of statistics over grouped samples."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, hypot
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from planc.base.arrays import Array
from planc.formats.agreement import Agreement, Basis, ScoreDrop, Task

INTERVAL_CONFIDENCE = 0.95
DIGITS = 6
JACKKNIFE_FOLDS = 20
UNOBSERVED_EVENTS = 3
"""With this many added to the variance of a count, its normal upper bound is close to the exact Poisson bound."""


@dataclass(frozen=True)
class Estimate:
    drop: float
    standard_error: float
    """The sampling error. Samples of one group count as one observation."""
    systematic_error: float = 0.0
    """One standard deviation of the bias of an estimate without labels. More samples do not reduce it."""
    group_count: int = 0
    """The number of independent groups of samples behind `drop`. 0 for a metric that takes no indices."""
    changed_rate: float | None = None
    """The fraction of the original's answers that changed. None for a task without discrete answers."""
    basis: Basis = "estimated"
    task: Task | None = None
    score: str | None = None
    output: str | None = None
    min_drop: float = 0.0
    max_drop: float = 1.0
    """The range of a drop of this score."""
    scores: tuple[float, float] | None = None
    perplexity: tuple[float, float] | None = None
    detail: str | None = None

    def compute_upper_bound(self, confidence: float) -> float:
        """Return the one-sided upper confidence bound of the drop."""
        quantile = float(stdtrit(max(self.group_count - 1, 1), confidence))
        return self.drop + quantile * hypot(self.standard_error, self.systematic_error)

    def compute_required_group_count(self, max_drop: float, confidence: float) -> int | None:
        """Return about how many groups would bring the upper bound to `max_drop`, or None if no number would."""
        variance = (max(max_drop - self.drop, 0) / max(float(ndtri(confidence)), 1e-9)) ** 2 - self.systematic_error**2
        return ceil(self.group_count * self.standard_error**2 / variance) if variance > 0 else None

    def to_score_drop(self) -> ScoreDrop:
        return ScoreDrop(**self._get_fields())

    def to_agreement(self, sample_count: int, **fields: Any) -> Agreement:
        return Agreement(samples=sample_count, **self._get_fields(), **fields)

    def _get_fields(self) -> dict[str, Any]:
        margin = self.compute_upper_bound((1 + INTERVAL_CONFIDENCE) / 2) - self.drop
        interval = max(self.drop - margin, min(self.min_drop, self.drop)), min(self.drop + margin, self.max_drop)
        pairs = {"interval": interval, "scores": self.scores, "perplexity": self.perplexity}
        numbers = {"drop": self.drop, "standard_error": self.standard_error, "changed_rate": self.changed_rate}
        texts = {"score": self.score, "output": self.output, "detail": self.detail}
        round_value = round_significant if self.basis == "metric" else round_for_lock
        return (
            {"task": self.task, "basis": self.basis}
            | {key: [round_value(value) for value in pair] for key, pair in pairs.items() if pair}
            | {key: round_value(value) for key, value in numbers.items() if value is not None}
            | {key: value for key, value in texts.items() if value}
        )


def count_groups(groups: Array) -> int:
    return len(np.unique(groups))


def compute_standard_error(losses: Array, groups: Array, unobserved_loss: float) -> float:
    """Return the cluster-robust standard error of the mean of `losses`.

    One more group with a mean loss of `unobserved_loss` enters the variance, since rare losses may be absent by chance.
    """
    residuals = np.bincount(groups, losses - losses.mean())
    return hypot(float(np.linalg.norm(residuals)) / len(losses), unobserved_loss / count_groups(groups))


def estimate_unobserved_loss(losses: Array) -> float:
    """Return `unobserved_loss` for losses that are 0 unless an answer changes: 1 without any, else by their size."""
    return float(np.sqrt((UNOBSERVED_EVENTS * np.square(losses).sum() + 1) / (np.count_nonzero(losses) + 1)))


def assign_folds(groups: Array, max_fold_count: int) -> Array:
    """Return a fold index for each sample. A group lies in one fold, and no fold is empty."""
    folds: Array = np.unique(groups, return_inverse=True)[1] % max_fold_count
    return folds


def compute_jackknife_error(statistic: Callable[[Array], float], groups: Array) -> float:
    """Return the standard error of `statistic(indices)`, from leaving out one fold of the groups at a time."""
    folds = assign_folds(groups, JACKKNIFE_FOLDS)
    if not folds.any():
        return 0.0
    values = [statistic(np.flatnonzero(folds != fold)) for fold in range(folds.max() + 1)]
    return float(np.sqrt(len(values) - 1) * np.std(values))


def round_for_lock(value: float) -> float:
    """Round to `DIGITS` decimals. The result is never minus zero."""
    return round(float(value), DIGITS) + 0.0


def round_significant(value: float) -> float:
    """Round a value of the user's metric, which may have any magnitude."""
    return float(f"{value:.10g}") + 0.0
