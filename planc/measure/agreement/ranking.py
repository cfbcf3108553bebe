"""Rerankers: only the order of the scores within each query counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.dataset import Dataset
from planc.formats.agreement import TASK_SCORES, Score
from planc.measure.agreement.scores import Scale, log_probabilities
from planc.measure.agreement.task_metric import Annotations, TaskMetric, create_relative_estimate
from planc.measure.estimate import Estimate, compute_standard_error, estimate_unobserved_loss
from planc.measure.outputs import Outputs, Text

CUTOFF = 10
MIN_SCORE_SPREAD = 2.0
"""Scores are taken for logits of relevance. Those with a smaller standard deviation, as cosines have, are scaled up."""


@dataclass(frozen=True)
class RankingScores:
    """Over the first ten ranks, and the queries that have a relevant sample."""

    ndcg: float
    mrr: float


@dataclass(frozen=True)
class Ranking(TaskMetric[Array, Array]):
    """Without labels, the gains of a query's documents are the softmax of the original's scores.

    A sample has one score, or those of two classes, and its query is its group. A longer vector is a whole query.
    """

    task = "ranking"
    output: str
    scale: Scale
    score: Score | None = None

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        scores = outputs[self.output].reshape(1, -1).astype(np.float32)
        if scores.size > 2 or (scores.size == 1 and self.scale is Scale.LOGITS):
            logits: Array = log_probabilities(scores, self.scale) if self.scale is Scale.PROBABILITIES else scores
            return logits.reshape(-1)
        return np.diff(log_probabilities(scores, self.scale)).reshape(-1)

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        return self.extract(outputs, None)

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        before, after = np.concatenate(expected).astype(float), np.concatenate(actual).astype(float)
        queries = _get_query_indices(expected, annotations.queries)
        labels = annotations.labels if len(expected[0]) == 1 else None
        gains = _compute_softmax(before, queries) if labels is None else np.maximum(labels, 0.0)
        is_scored = (np.bincount(queries) > 1) & (np.bincount(queries, gains) > 0)
        if not is_scored.any():
            return []
        ranks = [_compute_ranks(scores, queries) for scores in (before, after)]
        values = [self._score_queries(each, gains, queries, labels is not None)[is_scored] for each in ranks]
        groups = annotations.groups.repeat(len(expected[0]))[np.unique(queries, return_index=True)[1]][is_scored]
        losses = values[0] - values[1]
        error = compute_standard_error(losses, groups, estimate_unobserved_loss(losses) * self._compute_swap_loss())
        name = f"{'MRR' if self.score == 'mrr' else 'NDCG'}@{CUTOFF}"
        changed_rate = float(np.sum((ranks[0] == 0) & (ranks[1] != 0)) / is_scored.sum())
        estimate = create_relative_estimate(losses.mean(), error, score=name, changed_rate=min(changed_rate, 1))
        if labels is not None:
            scores = float(values[0].mean()), float(values[1].mean())
            estimate = replace(
                estimate, drop=losses.mean(), systematic_error=0, basis="labels", min_drop=-1, scores=scores
            )
        return [estimate]

    def measure(self, scores: Sequence[Array], samples: Dataset) -> RankingScores:
        """Return both scores of one model on the relevance labels of `samples`."""
        annotations = Annotations(np.arange(len(scores)), samples.query_ids, samples.relevance)
        ndcg, mrr = (
            replace(self, score=score).estimate(scores, scores, annotations) for score in TASK_SCORES["ranking"]
        )
        if not (ndcg and ndcg[0].scores and mrr[0].scores):
            cause = "has no group of several samples with a label above 0"
            raise InputError(samples.place, cause, "Label the relevant samples of each query with 1 or more.")
        return RankingScores(ndcg[0].scores[0], mrr[0].scores[0])

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        """Return the variance of the error over that of the scores. A constant error does not count."""
        before, after = np.array(expected, float), np.array(actual)
        axis = 0 if before.shape[1] == 1 else 1
        return float((after - before).var(axis=axis).mean() / (before.var(axis=axis).mean() or 1))

    def _compute_swap_loss(self) -> float:
        """Return the loss when the one relevant document moves from the first rank to the second."""
        return 1 / 2 if self.score == "mrr" else float(1 - 1 / np.log2(3))

    def _score_queries(self, ranks: Array, gains: Array, queries: Array, has_labels: bool) -> Array:
        if self.score == "mrr" and has_labels:
            reciprocal_ranks = np.zeros(queries.max() + 1)
            np.maximum.at(reciprocal_ranks, queries, (gains > 0) * (ranks < CUTOFF) / (ranks + 1))
            return reciprocal_ranks
        actual, ideal = (
            np.bincount(queries, gains * (each < CUTOFF) / (each + 1 if self.score == "mrr" else np.log2(each + 2)))
            for each in (ranks, _compute_ranks(gains, queries))
        )
        normalized: Array = actual / np.maximum(ideal, 1e-12)
        return normalized


def _get_query_indices(scores: Sequence[Array], query_ids: Array | None) -> Array:
    """Return a dense query index for each score. Without `query_ids`, single scores form one query."""
    if len(scores[0]) > 1:
        return np.arange(len(scores)).repeat(len(scores[0]))
    return np.zeros(len(scores), int) if query_ids is None else np.unique(query_ids, return_inverse=True)[1]


def _compute_ranks(scores: Array, queries: Array) -> Array:
    """Return the rank of each score in its query, from 0. Ties are broken at random, not in file order."""
    order = np.lexsort((np.random.RandomState(0).random_sample(len(scores)), -scores, queries))
    ranks = np.empty(len(scores), int)
    ranks[order] = np.arange(len(scores)) - np.searchsorted(queries[order], queries[order])
    return ranks


def _compute_softmax(scores: Array, queries: Array) -> Array:
    spread = np.std(scores - (np.bincount(queries, scores) / np.bincount(queries))[queries])
    maxima = np.full(queries.max() + 1, -np.inf)
    np.maximum.at(maxima, queries, scores)
    weights = np.exp((scores - maxima[queries]) * max(1, MIN_SCORE_SPREAD / (spread or 1)))
    probabilities: Array = weights / np.bincount(queries, weights)[queries]
    return probabilities
