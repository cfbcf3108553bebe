"""The original's answers to some samples, against which the outputs of candidates are scored."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.formats.agreement import Agreement, Score, Task, TaskSpec
from planc.graph.model import Graph
from planc.measure.agreement.classes import Classification, get_best_classes
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.inference.selection import select_task_metrics
from planc.measure.agreement.sizes import SampleSize, find_size_buckets, measure_sample_size
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.agreement.values import Difference, RelativeError, compute_total_variance
from planc.measure.estimate import Estimate, count_groups, round_for_lock
from planc.measure.outputs import Outputs, Text, replace_non_finite, split_outputs, text_of

Run = tuple[Mapping[str, Array], Sequence[object]]
"""The feeds of a batch, and the outputs for them."""

INSPECTED_SAMPLES, INSPECTED_BYTES = 32, 64 * 2**20
"""The layout of the outputs is inferred from the first samples, whose whole outputs are held up to this size."""
CHANGE_VALUE_COUNT = 2**11
"""The number of a sample's output values from which `Agreement.change` and `Agreement.cosine` are computed."""
ROUNDING_CHANGE = 1e-5
"""Outputs with a smaller relative error count as equal."""


class Assessment(NamedTuple):
    agreement: Agreement
    """The drop as it is printed and stored."""
    proxy_loss: float
    estimates: tuple[Estimate, ...]
    """One for each score that `max_drop` limits: each output under each possible task, macro recall, and each bucket of
    input sizes. Empty if there is no drop."""


class Record(NamedTuple):
    """What is stored of the original's outputs for one sample."""

    answers: Sequence[Any]
    """One for each task metric."""
    values: Sequence[Array]
    """A subsample of each output."""
    text: Text | None
    size: SampleSize
    non_finite: Mapping[str, Array]
    """The flat indices of the values that are not finite, for each output that has any."""


class Comparison(NamedTuple):
    """What is stored of a candidate's outputs for one sample."""

    answers: Sequence[Any]
    differences: Sequence[Difference]
    non_finite_output: str | None
    """The name of an output with a value that is not finite where the original's is."""


@dataclass(frozen=True, eq=False)
class Reference:
    """It runs no model, so the outputs may come from anywhere: a session, a stage of one, or PyTorch."""

    names: Sequence[str]
    """The names of the outputs in a run."""
    task_metrics: Sequence[TaskMetric[Any, Any]]
    """An output whose task is ambiguous has several, the most probable one first."""
    records: Sequence[Record] = field(default_factory=list)
    labels: Array | None = None
    """The label of each sample, for the first task metric."""
    group_ids: Array | None = None
    query_ids: Array | None = None
    unresolved_outputs: tuple[str, ...] = ()
    """The outputs whose possible tasks are too far apart for one limit."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        runs: Iterable[Run],
        *,
        names: Sequence[str] | None = None,
        task: TaskSpec | None = None,
        score: Score | None = None,
        decode: Callable[..., Any] | None = None,
        labelled: bool = False,
    ) -> "Reference":
        """Build from the original's runs. `names` are those of the tensors in a run, if not the graph's outputs."""
        runs = iter(runs)
        first_runs = take_first_runs(runs)
        reference = cls.create_empty(graph, first_runs, TaskHints(task, score, decode, labelled), names)
        return replace(
            reference, records=[record for run in chain(first_runs, runs) for record in reference.record(run)]
        )

    @classmethod
    def create_empty(
        cls, graph: Graph, first_runs: Sequence[Run], hints: TaskHints, names: Sequence[str] | None = None
    ) -> "Reference":
        """Return a reference that has task metrics but no records."""
        names = graph.outputs if names is None else names
        samples = [(outputs, text) for run in first_runs for outputs, text, _ in _split_run(names, run)]
        metrics, unresolved = select_task_metrics(graph, samples, hints)
        return cls(names, metrics, unresolved_outputs=unresolved)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def task(self) -> Task | None:
        return self.task_metrics[0].task if self.task_metrics else None

    @property
    def answers(self) -> Array | None:
        """The best class for each sample, if the model is a classifier."""
        is_classifier = self.task_metrics and isinstance(self.task_metrics[0], Classification)
        return get_best_classes(self.get_expected()) if is_classifier else None

    def get_expected(self, metric_index: int = 0) -> list[Any]:
        return [record.answers[metric_index] for record in self.records]

    def subset(self, indices: Sequence[int] | Array) -> "Reference":
        rows = np.asarray(indices, np.intp)
        labels, group_ids, query_ids = (
            None if array is None else array[rows] for array in (self.labels, self.group_ids, self.query_ids)
        )
        records = [self.records[row] for row in rows.tolist()]
        return replace(self, records=records, labels=labels, group_ids=group_ids, query_ids=query_ids)

    def record(self, run: Run) -> list[Record]:
        """Return a record for each sample in a run of the original."""
        return [
            Record(
                [metric.extract(outputs, text) for metric in self.task_metrics],
                [metric.extract(outputs, text) for metric in self._error_metrics],
                text,
                measure_sample_size(run[0], text),
                non_finite,
            )
            for outputs, text, non_finite in _split_run(self.names, run)
        ]

    def compare(self, start: int, outputs: Sequence[object], count: int = 1) -> list[Comparison]:
        """Compare a candidate's outputs for `count` samples from `start`. Rows past the last sample are left out."""
        records = self.records[start : start + count]
        samples, non_finite = replace_non_finite(split_outputs(self.names, outputs, count)[: len(records)])
        samples = [
            record.text.without_padding(sample) if record.text else sample
            for record, sample in zip(records, samples, strict=True)
        ]
        answers = [
            metric.compare_batch([record.answers[index] for record in records], samples)
            for index, metric in enumerate(self.task_metrics)
        ]
        differences = [
            metric.compare_batch([record.values[index] for record in records], samples)
            for index, metric in enumerate(self._error_metrics)
        ]
        return [
            Comparison(
                [column[row] for column in answers],
                [column[row] for column in differences],
                self._find_non_finite_output(record, non_finite[row]) if non_finite[row] else None,
            )
            for row, record in enumerate(records)
        ]

    def compare_all(self, batches: Iterable[Sequence[object]], batch: int = 1) -> list[Comparison]:
        """Compare the outputs for all samples in order, `batch` in each run. The last run may be shorter."""
        comparisons: list[Comparison] = []
        for outputs in batches:
            row_count = len(first) if isinstance(first := outputs[0], np.ndarray) and first.ndim else 0
            count = batch if row_count == batch else min(batch, len(self) - len(comparisons))
            comparisons += self.compare(len(comparisons), outputs, count)
        return comparisons

    def compute_proxy_loss(self, comparisons: Sequence[Comparison]) -> float:
        """Return a smooth stand-in for the drop that needs no labels: 0 for equal outputs, and about additive."""
        if any(comparison.non_finite_output for comparison in comparisons):
            return inf
        loss = sum(
            metric.compute_proxy_loss(self.get_expected(index), _get_actual(comparisons, index))
            for index, metric in enumerate(self.task_metrics)
            # The divergence of class scores ignores a common shift, which plain numbers do not.
            if index in self._primary_indices
            or (metric.task == "regression" and metric.output in self.unresolved_outputs)
        )
        # A detector that finds nothing in these samples has no loss of its own.
        return float(loss or self._compute_change(comparisons) ** 2)

    def agreement(self, comparisons: Sequence[Comparison]) -> Agreement:
        return self._estimate(comparisons)[0]

    def assess(self, comparisons: Sequence[Comparison]) -> Assessment:
        agreement, estimates = self._estimate(comparisons)
        return Assessment(agreement, self.compute_proxy_loss(comparisons), estimates)

    def _estimate(self, comparisons: Sequence[Comparison]) -> tuple[Agreement, tuple[Estimate, ...]]:
        if failures := Counter(each.non_finite_output for each in comparisons if each.non_finite_output):
            name, count = failures.most_common(1)[0]
            failure = f"the output {name!r} is not finite for {count} of {len(self)} samples where the original's is"
            estimate = Estimate(1.0, 0.0, group_count=count_groups(self._groups), task=self.task)
            return estimate.to_agreement(len(self), failure=failure), (estimate,)
        change = self._compute_change(comparisons)
        fields: dict[str, Any] = {"change": round_for_lock(change), "cosine": self._compute_cosine(comparisons)}
        if (group_count := count_groups(self._groups)) < len(self):
            fields["groups"] = group_count
        by_metric = self._estimate_by_metric(comparisons, is_unchanged=change < ROUNDING_CHANGE)
        estimates = list(chain.from_iterable(by_metric))
        if not estimates:
            return Agreement(task=None, drop=None, interval=None, samples=len(self), **fields), ()
        primary = [
            own[0]
            for index, (metric, own) in enumerate(zip(self.task_metrics, by_metric, strict=True))
            if own and (index in self._primary_indices or metric.output in self.unresolved_outputs)
        ]
        headline = max(primary or estimates, key=lambda estimate: estimate.drop)
        by_size = self._estimate_by_size(comparisons, is_unchanged=change < ROUNDING_CHANGE)
        others = [estimate for estimate in estimates if estimate is not headline]
        if by_size:
            others.append(max(by_size, key=lambda estimate: estimate.drop))
        if others:
            fields["others"] = [estimate.to_score_drop() for estimate in others]
        # A bucket has too few samples for a confidence bound, so the limit holds for its point estimate.
        estimates += [replace(estimate, standard_error=0.0, systematic_error=0.0) for estimate in by_size]
        return headline.to_agreement(len(self), **fields), tuple(estimates)

    def _estimate_by_metric(self, comparisons: Sequence[Comparison], *, is_unchanged: bool) -> list[list[Estimate]]:
        by_metric = []
        for index, metric in enumerate(self.task_metrics):
            annotations = Annotations(self._groups, self.query_ids, None if index else self.labels)
            estimates = metric.estimate(self.get_expected(index), _get_actual(comparisons, index), annotations)
            fields: dict[str, Any] = {"task": metric.task, "group_count": count_groups(self._groups)}
            fields["output"] = metric.output if len(self._primary_indices) > 1 else None
            exact = fields | {"drop": 0.0, "standard_error": 0.0, "systematic_error": 0.0}
            by_metric.append(
                [
                    replace(each, **(exact if is_unchanged and abs(each.drop) < ROUNDING_CHANGE else fields))
                    for each in estimates
                ]
            )
        return by_metric

    def _estimate_by_size(self, comparisons: Sequence[Comparison], *, is_unchanged: bool) -> list[Estimate]:
        """Labels are not used, since their noise on the few samples of a bucket would exceed most limits."""
        estimates = []
        for description, indices in self._size_buckets.items():
            bucket = replace(self.subset(indices), labels=None)
            by_metric = bucket._estimate_by_metric([comparisons[index] for index in indices], is_unchanged=is_unchanged)
            estimates += [
                replace(first, score=f"{first.score} at {description}", detail=None)
                for first, *_ in filter(None, by_metric)
            ]
        return estimates

    @cached_property
    def _size_buckets(self) -> dict[str, Array]:
        # A ranking needs all samples of a query, whatever their sizes.
        is_ranking = any(metric.task == "ranking" for metric in self.task_metrics)
        return {} if is_ranking else find_size_buckets([record.size for record in self.records])

    @cached_property
    def _groups(self) -> Array:
        return np.arange(len(self)) if self.group_ids is None else np.unique(self.group_ids, return_inverse=True)[1]

    @cached_property
    def _primary_indices(self) -> list[int]:
        """The index of the first task metric of each output."""
        outputs = [metric.output for metric in self.task_metrics]
        return [outputs.index(output) for output in dict.fromkeys(outputs)]

    @cached_property
    def _error_metrics(self) -> list[RelativeError]:
        names = dict.fromkeys(name for metric in self.task_metrics for name in metric.outputs)
        return [RelativeError(name, -(-CHANGE_VALUE_COUNT // len(names))) for name in names]

    @cached_property
    def _variances(self) -> list[float]:
        columns = zip(*(record.values for record in self.records), strict=True)
        return [compute_total_variance(column) for column in columns]

    def _compute_change(self, comparisons: Sequence[Comparison]) -> float:
        errors = np.array([[difference.squared_error for difference in each.differences] for each in comparisons])
        return sqrt(np.mean(errors / self._variances)) if errors.size else 0.0

    def _compute_cosine(self, comparisons: Sequence[Comparison]) -> float:
        for metric in self.task_metrics[:1]:
            if (cosine := metric.compute_cosine(self.get_expected(), _get_actual(comparisons, 0))) is not None:
                return round_for_lock(cosine)
        return round_for_lock(np.mean([entry.cosine for each in comparisons for entry in each.differences] or [1]))

    def _find_non_finite_output(self, record: Record, non_finite: Mapping[str, Array]) -> str | None:
        for name in (metric.output for metric in self._error_metrics):
            if name in non_finite and not np.isin(non_finite[name], record.non_finite.get(name, [])).all():
                return name
        return None


def take_first_runs(runs: Iterator[Run]) -> list[Run]:
    """Consume as many runs as are needed to infer the layout of the outputs."""
    first_runs, sample_count, byte_count = [], 0, 0
    for feeds, outputs in runs:
        first_runs.append((feeds, outputs))
        sample_count += count_samples(feeds)
        byte_count += sum(array.nbytes for array in (*feeds.values(), *outputs) if isinstance(array, np.ndarray))
        if sample_count >= INSPECTED_SAMPLES or byte_count > INSPECTED_BYTES:
            break
    return first_runs


def count_samples(feeds: Mapping[str, Array]) -> int:
    return len(next(iter(feeds.values())))


def _get_actual(comparisons: Sequence[Comparison], metric_index: int) -> list[Any]:
    return [comparison.answers[metric_index] for comparison in comparisons]


def _split_run(names: Sequence[str], run: Run) -> Iterator[tuple[Outputs, Text | None, Mapping[str, Array]]]:
    """Yield each sample's outputs without padding, its text, and the indices of its values that are not finite."""
    feeds, outputs = run
    samples, non_finite = replace_non_finite(split_outputs(names, outputs, count_samples(feeds)))
    for index, sample in enumerate(samples):
        text = text_of(feeds, index, sample)
        yield text.without_padding(sample) if text else sample, text, non_finite[index]
