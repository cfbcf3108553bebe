"""Scoring candidates against their original on the same samples."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.base.notes import note
from planc.data.dataset import Dataset, Indices
from planc.formats.agreement import Agreement, Score, Task, TaskSpec
from planc.graph.model import Graph
from planc.graph.save import load_on_runner
from planc.measure.agreement.ambiguity import check_task_is_resolved, describe_uncertain_outputs
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.labels import add_sample_hints
from planc.measure.agreement.metric import (
    Metric,
    create_metric_agreement,
    estimate_metric_drop,
    measure_metric,
    select_metric_samples,
    takes_indices,
)
from planc.measure.agreement.original import OriginalAnswers
from planc.measure.agreement.reference import ROUNDING_CHANGE, Assessment, Comparison, Reference, count_samples
from planc.runtime.runner import LoadedModel, Runner, create_runner


class Evaluator:
    """Scores any number of candidates. The original runs at most once on each sample, when that is first needed.

    With a `metric`, the drop is the original's score less the candidate's, and `samples` may be None.
    """

    def __init__(
        self,
        original: Graph,
        samples: Dataset | None,
        *,
        task: TaskSpec | None = None,
        score: Score | None = None,
        decode: Callable[..., Any] | None = None,
        metric: Metric | None = None,
        runner: Runner | None = None,
        use_labels: bool = True,
    ) -> None:
        assert samples is not None or metric is not None
        self.original, self.samples, self.metric = original, samples, metric
        self._runner = runner or create_runner()
        self._answers: OriginalAnswers | None = None
        if samples:
            hints = add_sample_hints(TaskHints(task, score, decode), samples, use_boxes=use_labels)
            self._answers = OriginalAnswers(original, samples.as_given(), self._runner, hints)
        self._indices = np.arange(len(samples or ()))
        self._uses_labels = use_labels

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def task(self) -> Task | None:
        return self._answers.empty_reference.task if self._answers else None

    @property
    def is_held_out(self) -> bool:
        """False under a metric that takes no indices: it gives the same figure for every split."""
        return self.metric is None or takes_indices(self.metric)

    @property
    def label_fault(self) -> str | None:
        """Set if the original scores no better than chance on the labels, which are then not used."""
        return self._answers.labels.fault if self._answers else None

    @cached_property
    def reference(self) -> Reference | None:
        """The original's answers to all samples of this evaluator. On a large split, take `first(n).reference`."""
        if self._answers is None:
            return None
        read_labels = self._answers.labels.read if self._uses_labels and not self.label_fault else None
        reference = self._answers.get_reference(self._indices)
        return reference if read_labels is None else replace(reference, labels=read_labels(self._indices))

    def subset(self, indices: Indices) -> "Evaluator":
        """Return an evaluator on some of the samples. It shares the original's runs with this one."""
        if self.samples is None:
            return self
        part = self._copy()
        part.samples, part._indices = self.samples.subset(indices), self._indices[np.asarray(indices, np.intp)]
        return part

    def first(self, count: int) -> "Evaluator":
        return self if count >= len(self) else memoize(self, count, lambda: self.subset(range(count)))

    def unlabelled(self) -> "Evaluator":
        """Return an evaluator that ignores labels. On a few hundred samples, its estimate has less variance."""
        evaluator = self._copy()
        evaluator._uses_labels = False
        return evaluator

    def score(self, candidate: Graph) -> Agreement:
        return self.assess(candidate).agreement

    def compute_proxy_loss(self, candidate: Graph) -> float:
        """Return a smooth stand-in for the drop. It uses no labels, and calls a metric only if there are no samples."""
        if self.reference is None:
            return self.assess(candidate).proxy_loss
        return self.reference.compute_proxy_loss(self._compare(load_on_runner(candidate, self._runner), 0))

    def assess(self, candidate: Graph) -> Assessment:
        """Return the drop and the proxy loss, from one run on each sample."""
        return next(self.assess_incrementally(candidate, [len(self)]))

    def assess_incrementally(self, candidate: Graph, sample_counts: Sequence[int]) -> Iterator[Assessment]:
        """Yield the assessment on the first n samples, for each n of the increasing `sample_counts`."""
        model = load_on_runner(candidate, self._runner) if self._answers else None
        comparisons: list[Comparison] = []
        for sample_count in sample_counts:
            part, assessment = self.first(sample_count), None
            if model is not None and part.reference is not None:
                comparisons += part._compare(model, len(comparisons))
                assessment = part.reference.assess(comparisons)
            if self.metric is not None:
                assessment = part._assess_by_metric(self.metric, candidate, assessment)
            assert assessment is not None
            yield assessment

    def assess_outputs(self, batches: Iterable[Sequence[Array]], batch: int = 1) -> Assessment:
        """Assess outputs that were computed elsewhere: all samples in order, `batch` in each run. No metric is used."""
        assert self.reference is not None
        return self.reference.assess(self.reference.compare_all(batches, batch))

    def check_task(self, place: str, *, is_limit_stated: bool) -> None:
        """Note each output whose task is not certain. Raise `InputError` if a stated limit cannot suit its tasks."""
        if self.metric is None and (reference := self.unlabelled().first(1).reference) is not None:
            if is_limit_stated:
                check_task_is_resolved(reference, place)
            for sentence in describe_uncertain_outputs(reference):
                note(sentence)

    def check_metric(self) -> None:
        """Call the metric on the original, so that a faulty one fails before any work. The result is kept."""
        if self.metric is not None:
            self._measure_once(self.metric, self.original, select_metric_samples(self.metric, self.samples))

    def _copy(self) -> "Evaluator":
        evaluator = copy.copy(self)
        fields = ("original", "samples", "metric", "_runner", "_answers", "_indices", "_uses_labels")
        evaluator.__dict__ = {name: getattr(self, name) for name in fields}  # Without the cached results.
        return evaluator

    def _compare(self, model: LoadedModel, start: int) -> list[Comparison]:
        reference = self.reference
        assert reference is not None and self._answers is not None
        return self._answers.batcher.map_runs(
            model,
            self._indices[start:],
            lambda offset, run: reference.compare(start + offset, run[1], count_samples(run[0])),
            "scoring",
        )

    def _assess_by_metric(self, metric: Metric, candidate: Graph, on_outputs: Assessment | None) -> Assessment:
        if on_outputs and on_outputs.agreement.failure:  # In the metric's unit, a drop of 1 may be within the limit.
            return on_outputs._replace(estimates=(replace(on_outputs.estimates[0], systematic_error=inf),))
        samples = select_metric_samples(metric, self.samples)
        before, after = (self._measure_once(metric, graph, samples) for graph in (self.original, candidate))
        agreement = on_outputs.agreement if on_outputs else None
        is_unchanged = agreement is not None and (agreement.change or 0) < ROUNDING_CHANGE
        estimate = estimate_metric_drop(before, after, samples, is_unchanged=is_unchanged)
        proxy_loss = on_outputs.proxy_loss if on_outputs else max(estimate.drop, 0)
        return Assessment(create_metric_agreement(estimate, samples, agreement), proxy_loss, (estimate,))

    def _measure_once(self, metric: Metric, graph: Graph, samples: Dataset | None) -> Array:
        def measure() -> tuple[Metric, Array]:
            """The result holds `metric`, so that its id is not reused."""
            session = load_on_runner(graph, self._runner, threads=0).native
            return metric, measure_metric(metric, session, samples)

        return memoize(graph, ("metric", id(metric), samples and samples.rows.tobytes()), measure)[1]
