"""Scoring a model on labelled samples, by the user's metric, or against another model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx

from planc.base.arrays import Array
from planc.base.errors import InputError, nearest
from planc.base.files import StrPath
from planc.base.progress import progress
from planc.data.dataset import Dataset, open_dataset
from planc.data.detection.names import model_classes
from planc.data.splits import find_split, find_splits
from planc.formats.agreement import Agreement, Score, Task, TaskSpec
from planc.formats.data import Columns, DataSpec, Preprocess, Preset
from planc.formats.documents import parse_document
from planc.graph.load import load
from planc.graph.model import Graph
from planc.measure.accuracy import Accuracy, Predictions, is_class_vector
from planc.measure.agreement.closeness import Closeness, OutputCloseness
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.labels import add_sample_hints, check_queries, read_labels
from planc.measure.agreement.metric import (
    Metric,
    call_metric,
    create_metric_agreement,
    estimate_metric_drop,
    load_metric,
    measure_metric,
    select_metric_samples,
)
from planc.measure.agreement.plausibility import sample_error
from planc.measure.agreement.ranking import Ranking, RankingScores
from planc.measure.agreement.reference import Comparison, Record, Reference, Run, count_samples, take_first_runs
from planc.measure.outputs import CACHE
from planc.measure.user_code import load_function
from planc.runtime.feeds import InputSizes
from planc.runtime.loaded_model import Feeds, LoadedModel, fixed_batch
from planc.runtime.runner import open_runner

Model = StrPath | onnx.ModelProto
MAX_BATCH_BYTES = 4 * 2**20
MAX_BATCH_SIZE = 32


@dataclass(frozen=True)
class Evaluation:
    """`accuracy` and `ranking` need labels, `agreement` and `drop` need another model, and `against_accuracy` both."""

    samples: int
    accuracy: Accuracy | None = None
    against_accuracy: Accuracy | None = None
    agreement: tuple[OutputCloseness, ...] = ()
    drop: Agreement | None = None
    metric: float | None = None
    ranking: RankingScores | None = None


@dataclass(frozen=True)
class _Subject:
    """A loaded model, and the outputs to score."""

    model: LoadedModel
    names: Sequence[str]

    def run(self, feeds: Feeds) -> list[Array]:
        feeds = {spec.name: feeds[spec.name].astype(spec.dtype, copy=False) for spec in self.model.inputs}
        outputs = self.model.run_samples(feeds, self.names)
        for name, array in zip(self.names, outputs, strict=True):
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                cause = f"the output {name!r} is not numbers"
                raise InputError(self.model.place, cause, "Choose another with --output.")
        return outputs

    def iterate_runs(self, dataset: Dataset) -> Iterator[tuple[Feeds, list[Array]]]:
        size = self._choose_batch_size(dataset)
        for start in progress(range(0, len(dataset), size), "evaluating"):
            feeds = dataset.batch(range(start, min(start + size, len(dataset))))
            yield feeds, self.run(feeds)

    def _choose_batch_size(self, dataset: Dataset) -> int:
        """Only an output of one row for each sample is sure to be small, and to keep its samples apart."""
        if dataset.shape_ids is not None:
            return 1
        size = fixed_batch(self.model.inputs) or 1
        if size == 1 and dataset.lengths is None:
            outputs = self.run(feeds := dataset.batch([0]))
            if len(outputs) == 1 and outputs[0].shape[:1] == (1,) and is_class_vector(outputs[0]):
                byte_count = max(sum(array.nbytes for array in feeds.values()), 1)
                return int(np.clip(MAX_BATCH_BYTES // byte_count, 1, MAX_BATCH_SIZE))
        return size


def evaluate(
    model: Model,
    data: StrPath | DataSpec | Dataset | None = None,
    *,
    against: Model | None = None,
    task: TaskSpec | None = None,
    score: Score | None = None,
    metric: str | Metric | None = None,
    decode: str | Callable[..., Any] | None = None,
    preprocess: Preset | Preprocess | None = None,
    tokenizer: StrPath | None = None,
    columns: Columns | Mapping[str, Any] | None = None,
    sample_rate: int | None = None,
    split: str | None = None,
    samples: int | None = None,
    output: str | None = None,
    shapes: InputSizes | None = None,
    threads: int = 0,
    providers: Sequence[str] | None = None,
    provider_options: Mapping[str, Any] | None = None,
    target: str | None = None,
    runner: str | None = None,
) -> Evaluation:
    """Run a model on samples. `output` names the one to score; by default, labels score the first."""
    check_task_options(task, score)
    function = None if metric is None else load_metric(metric)
    hints = TaskHints(task, score, None if decode is None else load_function(decode, "--decode"))
    with open_runner(target, providers, threads, runner, provider_options) as active:
        models = [active.load_model(source, threads=threads) for source in (model, against) if source is not None]
        result, dataset = Evaluation(0), None
        if data is not None or function is None:
            subjects = _select_outputs(models, output)
            original = model if against is None else against
            # A model in the .ort format runs, but has no graph to read.
            graph = None if against is None and str(model).endswith(".ort") else load(original).graph
            overrides = {
                "samples": samples,
                "preprocess": preprocess,
                "tokenizer": tokenizer and str(tokenizer),
                "columns": columns,
                "sample_rate": sample_rate,
            }
            dataset = _open_samples(data, overrides, split, graph, models[0], shapes).as_given()
            if against is not None and graph is not None:
                dataset = dataset.group_duplicates()
                result = _compare_models(subjects, graph, dataset, hints, checks_samples=function is None)
            elif function is None or dataset.has_labels:
                result = _score_on_labels(subjects[0], graph, dataset, hints)
        return result if function is None else _add_metric(result, function, models, dataset)


def check_task_options(task: TaskSpec | None, score: str | None) -> None:
    stated = [value for value in task.values() if value != "ignore"] if isinstance(task, dict) else [task]
    for name, values, known in (("task", stated, get_args(Task)), ("score", [score], get_args(Score))):
        for value in values:
            if value not in (None, *known):
                raise InputError(f"--{name}", f"there is no {name} {value!r}", f"Use one of {', '.join(known)}.")


def _open_samples(
    data: StrPath | DataSpec | Dataset | None,
    overrides: Mapping[str, object],
    split: str | None,
    graph: Graph | None,
    model: LoadedModel,
    shapes: InputSizes | None,
) -> Dataset:
    fields = data.model_dump() if isinstance(data, DataSpec) else {}
    for key, value in overrides.items():
        if value is not None:
            fields[key] = value.model_dump() if isinstance(value, Preprocess | Columns) else value
    spec = parse_document(DataSpec, fields, "data")
    if isinstance(data, Dataset):
        return data.spread(spec.samples or len(data))
    path = spec.path if isinstance(data, DataSpec) else data
    if path and split:
        splits = find_splits(Path(path), model_classes(model), named=[split])
        path = splits[find_split(split, splits, path)]
    return open_dataset(spec, graph or model, path, shapes)


def _select_outputs(models: Sequence[LoadedModel], output: str | None) -> list[_Subject]:
    """The outputs of two models are paired by name, or else by position: exporters rename them."""
    first, last = models[0], models[-1]
    if output is not None and output not in first.outputs:
        raise InputError(first.place, f"has no output {output!r}", nearest(output, first.outputs))
    results = [name for name in first.outputs if not CACHE.search(name)] or first.outputs
    names = [output] if output is not None else results if len(models) > 1 else results[:1]
    if {spec.name for spec in first.inputs} != {spec.name for spec in last.inputs}:
        raise InputError(last.place, f"has other inputs than {first.place}", "Compare a model with its original.")
    if set(names) <= set(last.outputs):
        return [_Subject(model, names) for model in models]
    if len(first.outputs) != len(last.outputs):
        raise InputError(last.place, f"has other outputs than {first.place}", "Name one that both have with --output.")
    return [_Subject(first, names), _Subject(last, [last.outputs[first.outputs.index(name)] for name in names])]


def _create_reference(subject: _Subject, graph: Graph, dataset: Dataset, hints: TaskHints) -> Reference:
    runs: list[Run] = take_first_runs(subject.iterate_runs(dataset))
    reference = Reference.create_empty(graph, runs, add_sample_hints(hints, dataset, use_boxes=True), subject.names)
    check_queries(replace(reference, records=reference.record(runs[0])), dataset)
    return replace(reference, group_ids=dataset.group_ids, query_ids=dataset.query_ids)


def _score_on_labels(subject: _Subject, graph: Graph | None, dataset: Dataset, hints: TaskHints) -> Evaluation:
    if (
        graph is not None
        and dataset.relevance is not None
        and (dataset.query_ids is not None or hints.task == "ranking")
    ):
        reference = _create_reference(subject, graph, dataset, hints)
        if isinstance(ranking := reference.task_metrics[0], Ranking):
            scores = [record.answers[0] for run in subject.iterate_runs(dataset) for record in reference.record(run)]
            return Evaluation(len(dataset), ranking=ranking.measure(scores, dataset))
    if not dataset.has_labels:
        fix = 'Add a labels.csv, a folder for each class or a "labels" array. Or pass --against or --metric.'
        raise InputError(dataset.place, "has no labels", fix)
    predictions = Predictions(subject.model.place, model_classes(subject.model))
    for feeds, outputs in subject.iterate_runs(dataset):
        if np.isnan(outputs[0]).any():
            cause = f"the output {subject.names[0]!r} holds NaN"
            raise InputError(subject.model.place, cause, "Check the model and the preprocessing.")
        predictions.add(outputs[0], count_samples(feeds))
    return Evaluation(len(dataset), predictions.accuracy(predictions.labels(dataset), dataset))


def _compare_models(
    subjects: Sequence[_Subject], graph: Graph, dataset: Dataset, hints: TaskHints, *, checks_samples: bool
) -> Evaluation:
    """Both models run on each batch in turn, so that no whole output is stored."""
    candidate, original = subjects
    reference = _create_reference(original, graph, dataset, hints)
    class_names = model_classes(original.model) or model_classes(candidate.model)
    has_accuracy = dataset.has_labels and reference.task == "classification"
    predictions = [Predictions(subject.model.place, class_names) for subject in subjects] if has_accuracy else []
    # A detector's rows come in any order and number, so they cannot be compared by position.
    tables = [] if reference.task == "detection" else [Closeness(name) for name in candidate.names]
    records: list[Record] = []
    comparisons: list[Comparison] = []
    for feeds, expected in original.iterate_runs(dataset):
        actual = candidate.run(feeds)
        for table, pair in zip(tables, zip(actual, expected, strict=True), strict=False):
            table.add(*pair, feeds, original.model.place)
        for collected, outputs in zip(predictions, (actual, expected), strict=False):
            collected.add(outputs[original.names.index(reference.task_metrics[0].output)], count_samples(feeds))
        batch = replace(reference, records=reference.record((feeds, expected)))
        records += batch.records
        comparisons += batch.compare(0, actual, count_samples(feeds))
    reference = replace(reference, records=records)
    read, label_fault = read_labels(reference, dataset)
    labels = None if read is None else read(np.arange(len(dataset)))
    reference = replace(reference, labels=None if label_fault else labels)
    if checks_samples and (error := sample_error(graph, dataset, reference, label_fault)):
        raise error
    accuracies = [] if labels is None else [collected.accuracy(labels, dataset) for collected in predictions]
    accuracy, against_accuracy = accuracies or (None, None)
    closeness = tuple(table.result() for table in tables)
    return Evaluation(len(dataset), accuracy, against_accuracy, closeness, reference.agreement(comparisons))


def _add_metric(
    result: Evaluation, metric: Metric, models: Sequence[LoadedModel], dataset: Dataset | None
) -> Evaluation:
    samples = select_metric_samples(metric, dataset)
    if len(models) == 1:
        return replace(result, metric=call_metric(metric, models[0].native, None if samples is None else samples.rows))
    after, before = (measure_metric(metric, model.native, samples) for model in models)
    if result.drop is not None and result.drop.failure:
        return replace(result, metric=float(after[0]))
    estimate = estimate_metric_drop(
        before, after, samples, is_unchanged=result.drop is not None and not result.drop.change
    )
    return replace(result, metric=float(after[0]), drop=create_metric_agreement(estimate, samples, result.drop))
