"""Assigning task metrics to all outputs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from planc.base.errors import InputError, nearest
from planc.formats.agreement import TASK_SCORES, Task
from planc.graph.model import Graph
from planc.measure.agreement.inference.factory import create_span_metric, create_task_metric
from planc.measure.agreement.inference.features import OutputFeatures
from planc.measure.agreement.inference.hints import TaskHints, read_model_info
from planc.measure.agreement.inference.rules import SOFTMAX_OPS, UNKNOWN, PossibleTasks, find_possible_tasks
from planc.measure.agreement.instances import create_detection_metric
from planc.measure.agreement.task_metric import TaskMetric
from planc.measure.detection.decoder import create_decoded_format, get_output_ranks
from planc.measure.detection.layouts import find_format
from planc.measure.outputs import SPAN_SCORES, Outputs, Text
from planc.runtime.feeds import shape_text

DECODE_ADVICE = "For a raw detector head, pass --decode FILE.py:FUNCTION."


class TaskSelection(NamedTuple):
    metrics: list[TaskMetric[Any, Any]]
    """An output whose task is ambiguous has several, the most common task first."""
    unresolved: tuple[str, ...]
    """The outputs whose possible tasks are too far apart for one limit."""


def select_task_metrics(
    graph: Graph, samples: Sequence[tuple[Outputs, Text | None]], hints: TaskHints
) -> TaskSelection:
    """`samples` holds the original's outputs for the first samples."""
    selector = _Selector(graph, [outputs for outputs, _ in samples], [text for _, text in samples], hints)
    selector.select_detection()
    selector.select_span()
    selector.select_remaining()
    metrics = selector.metrics
    if hints.score and not any(hints.score in TASK_SCORES.get(metric.task, ()) for metric in metrics if metric.task):
        scores = [score for metric in metrics if metric.task for score in TASK_SCORES.get(metric.task, ())]
        fix = f"Use one of {', '.join(dict.fromkeys(scores))}." if scores else "Remove it."
        raise InputError("score", f"{hints.score!r} is no score of the tasks of {graph.place}", fix)
    return TaskSelection(metrics, tuple(selector.unresolved))


@dataclass
class _Selector:
    graph: Graph
    samples: list[Outputs]
    texts: list[Text | None]
    hints: TaskHints
    metrics: list[TaskMetric[Any, Any]] = field(default_factory=list)
    unresolved: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model, task = read_model_info(self.graph), self.hints.task
        self.stated = task if isinstance(task, dict) else {}
        for name in self.stated:
            if name not in self.graph.outputs:
                raise InputError(
                    "task", f"{self.graph.place} has no output {name!r}", nearest(name, self.graph.outputs)
                )
        implied = (task for task, scores in TASK_SCORES.items() if self.hints.score in scores)
        self.main_task: Task | None = task if isinstance(task, str) else None if task else next(implied, None)
        self.pending = {
            name: OutputFeatures(self.graph, name, [sample[name] for sample in self.samples], self.texts)
            for name in self.samples[0]
            if self.stated.get(name) != "ignore"
        }
        if self.stated and self.samples[0] and not self.pending:
            raise InputError("task", "ignores every output", 'Name the task of one, or set "max_drop" to 1.')

    def select_detection(self) -> None:
        is_stated = self.main_task == "detection" or "detection" in self.stated.values()
        names = [name for name in self.pending if self.stated.get(name, "detection") == "detection"]
        options = {"has_labels": self.hints.has_boxes, "is_strict": self.hints.score == "map50-95"}
        if self.hints.decode is not None:
            if self.main_task not in (None, "detection") or not names:
                raise InputError("--decode", 'applies only to the task "detection"', 'Remove it, or change "task".')
            form = create_decoded_format(self.hints.decode, get_output_ranks(self.graph), names, self.samples[0])
            self._add(create_detection_metric(form, {}, self.samples[0], **options))
            return
        has_tokens = any(text and text.outputs for text in self.texts)
        is_classifier = len(names) == 1 and self.pending[names[0]].last_op in SOFTMAX_OPS
        if not names or not (is_stated or not (self.main_task or has_tokens or is_classifier)):
            return
        images = [{name: sample[name] for name in names} for sample in self.samples]
        # The list of class names may be stale, or include the background.
        class_counts = dict.fromkeys([len(self.model.class_names) or None, None])
        if found := next(
            filter(None, (find_format(images, count, self.model.metadata) for count in class_counts)), None
        ):
            self._add(create_detection_metric(found, self.model.metadata, images[0], **options))
            # The number of detections follows from the detections.
            self.pending = {name: output for name, output in self.pending.items() if output.size > 1}
        elif is_stated:
            raise self._create_fit_error("detection", names)

    def select_span(self) -> None:
        outputs = [output for output in self.pending.values() if not output.is_integer and len(output.shape) == 1]
        stated = [output for output in outputs if self.stated.get(output.name, self.main_task) == "span"]
        inferred = [
            output
            for output in outputs
            # Version 0.2 scored spans as a classification, so its plans state that task.
            if self.stated.get(output.name, self.main_task) in (None, "classification")
            and (output.matches_name(SPAN_SCORES) or (output.has_token_width and not self.main_task))
        ]
        if len(pair := stated or inferred) == 2:
            self._add(create_span_metric(*sorted(pair, key=lambda output: "start" not in output.name.lower())))

    def select_remaining(self) -> None:
        outputs = [output for output in self.pending.values() if output.size and not self._is_derived(output)]
        possible = {output.name: find_possible_tasks(output, self.model, self.hints) for output in outputs}
        has_main_output = bool(self.metrics)
        if self.main_task and not has_main_output:
            possible |= self._apply_main_task(self.main_task, outputs, possible)
        for output in outputs:
            # Among several outputs, these are recurrent states, feature maps, or the raw head of a detector.
            if possible[output.name].needs_statement and (
                has_main_output or (len(outputs) > 1 and not output.is_vector)
            ):
                possible[output.name] = UNKNOWN
        # Labels belong to the first metric, so heads come before features, and certain tasks before ambiguous ones.
        ranks = {
            name: (self.main_task not in entry.tasks, entry.tasks[0] in ("embedding", None), len(entry.tasks) > 1)
            for name, entry in possible.items()
        }
        for output in sorted(outputs, key=lambda output: ranks[output.name]):
            stated = self.stated.get(output.name)
            if stated is not None and stated != "ignore":
                if not (metrics := self._create_metrics(output, (stated,))):
                    raise self._create_fit_error(stated, [output.name])
            else:
                metrics = self._create_metrics(output, possible[output.name].tasks) or self._create_metrics(
                    output, (None,)
                )
                self.unresolved += [output.name] if possible[output.name].needs_statement and len(metrics) > 1 else []
            self.metrics += metrics

    def _apply_main_task(
        self, task: Task, outputs: Sequence[OutputFeatures], possible: dict[str, PossibleTasks]
    ) -> dict[str, PossibleTasks]:
        """Return the tasks of the outputs that one stated `task` applies to. The other outputs keep their own."""
        fitting = [output.name for output in outputs if self._create_metrics(output, (task,))]
        if not fitting:
            raise self._create_fit_error(task, list(self.pending))
        names = [name for name in fitting if task in possible[name].tasks]
        names = names or [name for name in fitting if possible[name].tasks != ("embedding",)] or fitting
        # Of several heads that may hold plain numbers, the plan does not say which it means.
        return {
            name: PossibleTasks(
                (task, "regression")
                if len(names) > 1 and possible[name].needs_statement and task != "regression"
                else (task,)
            )
            for name in names
        }

    def _is_derived(self, output: OutputFeatures) -> bool:
        """Return whether `output` is the best class of another output, and so holds the same answer."""
        return output.last_op == "ArgMax" and any(
            not other.is_integer and other.logits_name == output.logits_name for other in self.pending.values()
        )

    def _create_metrics(self, output: OutputFeatures, tasks: Sequence[Task | None]) -> list[TaskMetric[Any, Any]]:
        return [metric for task in tasks if (metric := create_task_metric(output, task, self.hints.score, self.model))]

    def _add(self, metric: TaskMetric[Any, Any]) -> None:
        self.metrics.append(metric)
        self.pending = {name: output for name, output in self.pending.items() if name not in metric.outputs}

    def _create_fit_error(self, task: Task, names: Sequence[str]) -> InputError:
        outputs = [self.pending[name] for name in names]
        shapes = ", ".join(f"{output.name!r} is {shape_text(output.shape)}" for output in outputs)
        cause = f'its outputs do not fit the task "{task}": for one sample, {shapes or "none holds numbers"}'
        if task == "detection":
            return InputError(self.graph.place, f"{cause}, which is no known layout of boxes", DECODE_ADVICE)
        fitting = [
            f'"{other}"'
            for other in get_args(Task)
            if (other != "ranking" or self.hints.has_queries)
            and any(self._create_metrics(one, (other,)) for one in outputs)
        ]
        fix = f"These tasks fit: {', '.join(fitting)}. Or pass --metric." if fitting else "Pass --metric."
        return InputError(self.graph.place, cause, fix)
