"""The hidden states of an encoder, which a decoder reads at each position."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.agreement.values import estimate_relative_error
from planc.measure.estimate import Estimate
from planc.measure.outputs import Outputs, Text

MAX_POSITION_COUNT = 48


@dataclass(frozen=True)
class HiddenStates(TaskMetric[Array, Array]):
    """The root mean square error of the states, over their distance from the mean state.

    A position is weighted by its variance between samples, so that padding to a fixed length does not count.
    """

    task = None
    output: str

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        states = outputs[self.output].reshape(-1, outputs[self.output].shape[-1])
        if len(states) <= MAX_POSITION_COUNT:
            return states.astype(np.float32)
        # Padding lies at the end, so the subsample is denser at the start.
        indices = (np.linspace(0, 1, MAX_POSITION_COUNT) ** 2 * (len(states) - 1)).astype(int)
        return np.asarray(states[indices], np.float32)

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        """Return the squared error at each position."""
        errors: Array = np.square(self.extract(outputs, None) - expected, dtype=float).sum(axis=1)
        return errors

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        losses = self._compute_losses(expected, actual)
        return [estimate_relative_error(losses, annotations.groups, "relative error at each position")]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        return float(self._compute_losses(expected, actual).mean())

    def _compute_losses(self, expected: Sequence[Array], actual: Sequence[Array]) -> Array:
        mean_state = sum(states.sum(axis=0, dtype=float) for states in expected) / sum(map(len, expected))
        spreads = [np.square(states - mean_state).sum(axis=1) for states in expected]
        weights = np.ones(max(map(len, expected)))
        if len(set(map(len, expected))) == 1 and (variances := np.var(expected, axis=0).sum(axis=1)).any():
            weights = variances
        errors, totals = (np.array([row @ weights[: len(row)] for row in rows]) for rows in (actual, spreads))
        losses: Array = errors / (totals.mean() or 1)
        return losses
