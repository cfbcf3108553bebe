"""The interface of a task's score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from planc.base.arrays import Array
from planc.formats.agreement import Task
from planc.measure.estimate import Estimate
from planc.measure.outputs import Outputs, Text

Expected = TypeVar("Expected")
Actual = TypeVar("Actual")

RELATIVE_BIAS = 0.2
"""The systematic error of a small relative drop, as a fraction of it."""
NEARLY_ALL = 0.95
MIN_SAMPLE_COUNT = 16
"""Fewer samples than this may all get one answer, or a wrong one, by chance."""


@dataclass(frozen=True)
class Annotations:
    """What is known about the samples beside the models' outputs. Each array has one entry for each sample."""

    groups: Array
    """Non-negative group ids. Samples of different groups are independent."""
    queries: Array | None = None
    labels: Array | None = None
    """In the form of the task: class indices, relevance grades, or `Boxes` objects."""


class TaskMetric(ABC, Generic[Expected, Actual]):
    """Scores one output under one task. It stores a summary of each sample, so memory does not follow output size."""

    task: ClassVar[Task | None]
    output: str

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of all outputs that this metric covers."""
        return (self.output,)

    @abstractmethod
    def extract(self, outputs: Outputs, text: Text | None) -> Expected:
        """Return the summary of the original's outputs for one sample."""

    @abstractmethod
    def compare(self, expected: Expected, outputs: Outputs) -> Actual:
        """Return the summary of a candidate's outputs for the same sample."""

    def compare_batch(self, expected: Sequence[Expected], samples: Sequence[Outputs]) -> list[Actual]:
        """Metrics of small outputs override this with a vectorized form."""
        return [self.compare(*pair) for pair in zip(expected, samples, strict=True)]

    @abstractmethod
    def estimate(
        self, expected: Sequence[Expected], actual: Sequence[Actual], annotations: Annotations
    ) -> list[Estimate]:
        """Return an estimate for each score that `max_drop` limits. Empty if `expected` holds nothing to lose."""

    @abstractmethod
    def compute_proxy_loss(self, expected: Sequence[Expected], actual: Sequence[Actual]) -> float:
        """Return a loss that is 0 for equal outputs, and quadratic in a small change."""

    def find_symptom(self, expected: Sequence[Expected]) -> str | None:
        """Return the evidence that the original's answers do not depend on the samples, to follow "the original"."""
        return None

    def compute_cosine(self, expected: Sequence[Expected], actual: Sequence[Actual]) -> float | None:
        """Return the mean cosine to report, if that of the whole outputs has no meaning."""
        return None


def create_relative_estimate(drop: float, standard_error: float, **fields: Any) -> Estimate:
    """Return the estimate of a score that takes the original's answers as the probable truth.

    The bias vanishes at a drop of 1, which is total whatever the original's accuracy.
    """
    drop = max(drop, 0)
    return Estimate(drop, standard_error, RELATIVE_BIAS * drop * (1 - drop), **fields)


def compute_mode_fraction(answers: Array) -> float:
    return float(np.unique(answers, return_counts=True, axis=0)[1].max() / len(answers))
