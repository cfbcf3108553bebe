"""Extractive question answering: a start score and an end score for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from planc.base.arrays import Array
from planc.measure.agreement.scores import Scale, log_probabilities
from planc.measure.agreement.task_metric import Annotations, TaskMetric, create_relative_estimate
from planc.measure.estimate import Estimate, compute_standard_error, estimate_unobserved_loss
from planc.measure.outputs import Outputs, Text

MAX_SPAN_LENGTH = 30
"""In tokens, as in the reference implementation for SQuAD."""
PROBABLE_SPAN_COUNT = 8
PROXY_TEMPERATURE = 2.0


class ExpectedSpans(NamedTuple):
    spans: Array
    """The first and the last token of the most probable spans, in descending order of probability."""
    probabilities: Array
    logs: Array
    positions: Array | None
    """Of the real tokens, if the outputs include the padding."""


class SpanComparison(NamedTuple):
    loss: float
    divergence: float
    is_changed: bool


@dataclass(frozen=True)
class Span(TaskMetric[ExpectedSpans, SpanComparison]):
    """Each of the original's best spans is the true answer with the probability that the original gives it."""

    task = "span"
    output: str
    end_output: str | None
    """None if `output` holds both scores, as [tokens, 2]."""
    scale: Scale

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output, self.end_output) if self.end_output else (self.output,)

    def extract(self, outputs: Outputs, text: Text | None) -> ExpectedSpans:
        positions = text.positions if text and len(outputs[self.output]) == text.width > len(text.tokens) else None
        logs = self._compute_logs(outputs, positions)
        spans, scores = _find_best_spans(logs, PROBABLE_SPAN_COUNT)
        return ExpectedSpans(spans, softmax(scores), logs, positions)

    def compare(self, expected: ExpectedSpans, outputs: Outputs) -> SpanComparison:
        logs = self._compute_logs(outputs, expected.positions)
        (span,), _ = _find_best_spans(logs, 1)
        loss = expected.probabilities @ (
            _compute_f1(expected.spans, expected.spans[0]) - _compute_f1(expected.spans, span)
        )
        before, after = (log_softmax(each.astype(float) / PROXY_TEMPERATURE, axis=1) for each in (expected.logs, logs))
        divergence = max(float(np.vdot(np.exp(before), before - after)), 0)
        return SpanComparison(float(loss), divergence, not np.array_equal(span, expected.spans[0]))

    def estimate(
        self, expected: Sequence[ExpectedSpans], actual: Sequence[SpanComparison], annotations: Annotations
    ) -> list[Estimate]:
        losses, _, is_changed = np.array(actual).T
        error = compute_standard_error(losses, annotations.groups, estimate_unobserved_loss(losses))
        return [create_relative_estimate(losses.mean(), error, score="answer F1", changed_rate=is_changed.mean())]

    def compute_proxy_loss(self, expected: Sequence[ExpectedSpans], actual: Sequence[SpanComparison]) -> float:
        return float(np.mean([entry.divergence for entry in actual]))

    def _compute_logs(self, outputs: Outputs, positions: Array | None) -> Array:
        """Return the log probabilities of the start and of the end, as [2, tokens]."""
        scores = np.array([outputs[name] for name in self.outputs]) if self.end_output else outputs[self.output].T
        return log_probabilities(scores if positions is None else scores[:, positions], self.scale)


def _find_best_spans(logs: Array, count: int) -> tuple[Array, Array]:
    starts, ends = logs
    padded_ends = np.concatenate([ends, np.full(MAX_SPAN_LENGTH - 1, -np.inf, ends.dtype)])
    scores = (starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded_ends, MAX_SPAN_LENGTH)).reshape(-1)
    best = np.argsort(-scores, kind="stable")[:count] if count > 1 else scores.argmax(keepdims=True)
    first, offset = np.divmod(best, MAX_SPAN_LENGTH)
    return np.column_stack([first, first + offset]), scores[best]


def _compute_f1(spans: Array, span: Array) -> Array:
    """Return the token F1 of `span` against each of `spans`."""
    shared = (np.minimum(spans[:, 1], span[1]) - np.maximum(spans[:, 0], span[0]) + 1).clip(0)
    scores: Array = 2 * shared / (spans[:, 1] - spans[:, 0] + span[1] - span[0] + 2)
    return scores
