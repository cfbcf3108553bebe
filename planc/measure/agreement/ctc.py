"""Text and speech recognizers that were trained with CTC. A string is correct only if all of it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.scores import Leaders, Scale, log_probabilities
from planc.measure.agreement.task_metric import (
    NEARLY_ALL,
    Annotations,
    TaskMetric,
    compute_mode_fraction,
    create_relative_estimate,
)
from planc.measure.estimate import Estimate, compute_standard_error, estimate_unobserved_loss
from planc.measure.outputs import Outputs, Text

TOP_SYMBOL_COUNT = 6
OTHER_SYMBOL_LOG_PROBABILITY = -20.0


class StringComparison(NamedTuple):
    loss: float
    divergence: float
    is_changed: bool
    is_empty: bool
    """Whether neither model recognizes a symbol."""


@dataclass(frozen=True)
class Strings(TaskMetric[Leaders, StringComparison]):
    """A changed string costs the original's probability margin of its own string over it, if one of both is correct."""

    task = "ctc"
    output: str
    scale: Scale
    blank: int

    def extract(self, outputs: Outputs, text: Text | None) -> Leaders:
        return Leaders.of(self._compute_logs(outputs), TOP_SYMBOL_COUNT)

    def compare(self, expected: Leaders, outputs: Outputs) -> StringComparison:
        logs = self._compute_logs(outputs)
        before, after = self._decode_path(expected.best), self._decode_path(logs.argmax(axis=1))
        margin = 0.0
        if is_changed := not np.array_equal(before, after):
            margin = self._compute_log_likelihood(expected, before) - self._compute_log_likelihood(expected, after)
        divergence = float(expected.divergence(logs).sum())
        return StringComparison(float(np.tanh(margin / 2)), divergence, is_changed, not before.size + after.size)

    def estimate(
        self, expected: Sequence[Leaders], actual: Sequence[StringComparison], annotations: Annotations
    ) -> list[Estimate]:
        indices = [index for index, entry in enumerate(actual) if not entry.is_empty]
        if not indices:
            return []
        losses = np.array([actual[index].loss for index in indices])
        error = compute_standard_error(losses, annotations.groups[indices], estimate_unobserved_loss(losses))
        changed_rate = float(np.mean([actual[index].is_changed for index in indices]))
        return [create_relative_estimate(losses.mean(), error, score="string accuracy", changed_rate=changed_rate)]

    def compute_proxy_loss(self, expected: Sequence[Leaders], actual: Sequence[StringComparison]) -> float:
        return float(np.mean([entry.divergence for entry in actual]))

    def find_symptom(self, expected: Sequence[Leaders]) -> str | None:
        fraction = compute_mode_fraction(np.array([str(self._decode_path(steps.best).tolist()) for steps in expected]))
        return f"reads the same string, or none, in {fraction:.0%} of them" if fraction >= NEARLY_ALL else None

    def _compute_logs(self, outputs: Outputs) -> Array:
        scores = outputs[self.output]
        return log_probabilities(scores.reshape(-1, scores.shape[-1]), self.scale)

    def _decode_path(self, path: Array) -> Array:
        path = path.astype(np.int64)
        string: Array = path[(path != self.blank) & (np.diff(path, prepend=-1) != 0)]
        return string

    def _compute_log_likelihood(self, steps: Leaders, string: Array) -> float:
        """CTC's forward algorithm: the sum over all paths that decode to `string`."""
        states = np.full(2 * len(string) + 1, self.blank)
        states[1::2] = string
        may_skip = np.flatnonzero(states[2:] != states[:-2]) + 2
        forward = np.where(np.arange(len(states)) == 0, 0, -np.inf)
        for classes, logs in zip(steps.classes, steps.logs, strict=True):
            incoming = np.logaddexp(forward, np.append(-np.inf, forward[:-1]))
            incoming[may_skip] = np.logaddexp(incoming[may_skip], forward[may_skip - 2])
            forward = incoming + np.where(states[:, None] == classes, logs, OTHER_SYMBOL_LOG_PROBABILITY).max(axis=1)
        return float(np.logaddexp.reduce(forward[-2:]))
