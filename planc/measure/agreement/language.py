"""Language models. The text is its own label, so perplexity is measured and not estimated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.scores import Leaders, Scale, log_probabilities
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.estimate import Estimate, compute_standard_error
from planc.measure.outputs import Outputs, Text

PROXY_TOKEN_COUNT = 8
MAX_TOKEN_LOSS = 50.0
"""In nats. It keeps the perplexity of a ruined model finite."""


class ExpectedTokens(NamedTuple):
    targets: Array
    """The token that follows each position but the last."""
    cross_entropy: float
    leaders: Leaders


class ActualTokens(NamedTuple):
    cross_entropy: float
    divergence: float
    changed_count: int


@dataclass(frozen=True)
class NextTokens(TaskMetric[ExpectedTokens, ActualTokens]):
    """The score is the inverse of perplexity, so 60 to 99 is a drop of 1 − 60 / 99."""

    task = "tokens"
    output: str
    scale: Scale

    def extract(self, outputs: Outputs, text: Text | None) -> ExpectedTokens:
        assert text is not None
        logs, targets = log_probabilities(outputs[self.output], self.scale), text.tokens[1:]
        return ExpectedTokens(targets, sum_cross_entropy(logs, targets), Leaders.of(logs, PROXY_TOKEN_COUNT))

    def compare(self, expected: ExpectedTokens, outputs: Outputs) -> ActualTokens:
        logs, leaders = log_probabilities(outputs[self.output], self.scale), expected.leaders
        changed_count = int(np.sum(logs.argmax(axis=1) != leaders.best))
        return ActualTokens(sum_cross_entropy(logs, expected.targets), leaders.divergence(logs).sum(), changed_count)

    def estimate(
        self, expected: Sequence[ExpectedTokens], actual: Sequence[ActualTokens], annotations: Annotations
    ) -> list[Estimate]:
        token_counts = np.array([len(entry.targets) for entry in expected])
        if not token_counts.any():
            return []
        before, after = (np.array([entry.cross_entropy for entry in entries]) for entries in (expected, actual))
        mean_before, mean_after = before.sum() / token_counts.sum(), after.sum() / token_counts.sum()
        ratio, increase = float(np.exp(mean_before - mean_after)), mean_after - mean_before
        residuals = (after - before - increase * token_counts) / token_counts.mean()
        estimate = Estimate(
            1 - ratio,
            ratio * compute_standard_error(residuals, annotations.groups, abs(increase)),
            changed_rate=sum(entry.changed_count for entry in actual) / _count_positions(expected),
            basis="labels",
            score="the next token's likelihood",
            min_drop=-np.inf,
            perplexity=(float(np.exp(mean_before)), float(np.exp(mean_after))),
        )
        return [estimate]

    def compute_proxy_loss(self, expected: Sequence[ExpectedTokens], actual: Sequence[ActualTokens]) -> float:
        return sum(entry.divergence for entry in actual) / _count_positions(expected)


def sum_cross_entropy(logs: Array, tokens: Array) -> float:
    """Return the negative log likelihood of one token for each of the first rows of `logs`."""
    rows = np.flatnonzero((tokens >= 0) & (tokens < logs.shape[1]))
    return float(np.minimum(-logs[rows, tokens[rows]], MAX_TOKEN_LOSS).sum(dtype=float))


def _count_positions(expected: Sequence[ExpectedTokens]) -> int:
    return sum(len(entry.leaders.best) for entry in expected)
