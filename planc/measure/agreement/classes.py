"""Classifiers: one class for a sample, or any number of labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, rel_entr, softmax

from planc.base.arrays import Array
from planc.formats.agreement import Score
from planc.measure.agreement.macro import Decisions, estimate_macro_f1, estimate_macro_recall, is_unbalanced
from planc.measure.agreement.overlap import SHARPENING, estimate_overlap_drop
from planc.measure.agreement.scores import LOG_MIN_PROBABILITY, Scale, log_probabilities
from planc.measure.agreement.task_metric import NEARLY_ALL, Annotations, TaskMetric, compute_mode_fraction
from planc.measure.estimate import UNOBSERVED_EVENTS, Estimate, compute_standard_error, estimate_unobserved_loss
from planc.measure.outputs import Outputs, Text

PROBABLE_CLASS_COUNT = 3
"""The probabilities are renormalized over this many top classes. Label smoothing spreads mass over the others."""
PROXY_CLASS_COUNT = 32
PROXY_TEMPERATURE = 2.0
"""At a higher temperature confident samples show a change too, so fewer samples are needed."""
PROXY_SCALE_RANGE = (0.5, 2.0)
"""Scaling all logits changes no answer, so the proxy loss is minimized over a factor in this range."""
BIAS_PER_CHANGED_ANSWER = 0.08
"""The true drop is at most the rate of changed answers. The systematic error is this fraction of the gap to it."""


class TopClasses(NamedTuple):
    classes: Array
    """In descending order of score."""
    logs: Array
    class_count: int

    @property
    def confidence(self) -> float:
        return float(softmax(self.logs[:PROBABLE_CLASS_COUNT])[0])


class Prediction(NamedTuple):
    best_class: int
    logs: Array
    """The candidate's log probabilities of the original's top classes."""


@dataclass(frozen=True)
class Classification(TaskMetric[TopClasses, Prediction]):
    """Without labels, a changed answer costs the original's probability of its own answer less that of the new one."""

    task = "classification"
    output: str
    scale: Scale
    score: Score | None = None
    class_names: tuple[str, ...] = ()

    def extract(self, outputs: Outputs, text: Text | None) -> TopClasses:
        scores = outputs[self.output].reshape(1, -1)
        if self.scale is Scale.CHOICES:  # The class -1 stands for all others.
            best = max(int(scores.item()), 0)
            return TopClasses(np.array([best, -1]), np.array([0, LOG_MIN_PROBABILITY]), best + 1)
        (logs,) = log_probabilities(scores, self.scale)
        classes = np.argsort(-logs, kind="stable")[:PROXY_CLASS_COUNT].copy()
        return TopClasses(classes, logs[classes], len(logs))

    def compare(self, expected: TopClasses, outputs: Outputs) -> Prediction:
        return self.compare_batch([expected], [outputs])[0]

    def compare_batch(self, expected: Sequence[TopClasses], samples: Sequence[Outputs]) -> list[Prediction]:
        scores = np.array([sample[self.output] for sample in samples]).reshape(len(samples), -1)
        classes = np.array([top.classes for top in expected])
        if self.scale is Scale.CHOICES:
            scores = scores.astype(np.int64).clip(0)  # Two classes may be named -1 and 1.
            is_same = scores == classes[:, :1]
            best, logs = scores[:, 0], np.where(np.hstack([is_same, ~is_same]), 0, LOG_MIN_PROBABILITY)
        else:
            logs = log_probabilities(scores, self.scale)
            best, logs = logs.argmax(axis=1), logs[np.arange(len(logs))[:, None], classes]
        return list(map(Prediction, best.tolist(), logs))

    def estimate(
        self, expected: Sequence[TopClasses], actual: Sequence[Prediction], annotations: Annotations
    ) -> list[Estimate]:
        decisions = self._collect_decisions(expected, actual, annotations)
        if self.score == "macro_recall":
            return [estimate_macro_recall(decisions)]
        if self.score == "macro_f1":
            return [estimate_macro_f1(decisions)]
        adds_recall = self.score is None and is_unbalanced(decisions.before)
        return [_estimate_top1(decisions), *([estimate_macro_recall(decisions)] if adds_recall else [])]

    def compute_proxy_loss(self, expected: Sequence[TopClasses], actual: Sequence[Prediction]) -> float:
        """Return the Kullback-Leibler divergence over the original's top classes, at the best scale of the logits."""
        before, after = (
            log_softmax(np.array([entry.logs for entry in entries], float) / PROXY_TEMPERATURE, axis=1)
            for entries in (expected, actual)
        )
        if np.array_equal(before, after):
            return 0.0
        probabilities = np.exp(before)
        negative_entropy, cross_term = np.vdot(probabilities, before), np.vdot(probabilities, after)

        def compute_divergence(factor: float) -> float:
            normalizers = np.log(np.exp(factor * after).sum(axis=1))
            return float(negative_entropy - factor * cross_term + normalizers.sum()) / len(before)

        return max(minimize_scalar(compute_divergence, bounds=PROXY_SCALE_RANGE, options={"xatol": 1e-6}).fun, 0.0)

    def find_symptom(self, expected: Sequence[TopClasses]) -> str | None:
        fraction = compute_mode_fraction(get_best_classes(expected))
        # Of two classes one is often rare, as defects are.
        if fraction >= (NEARLY_ALL if max(top.class_count for top in expected) > 2 else 1):
            return f"gives the same class to {fraction:.0%} of them"
        return None

    def _collect_decisions(
        self, expected: Sequence[TopClasses], actual: Sequence[Prediction], annotations: Annotations
    ) -> Decisions:
        classes = np.array([top.classes for top in expected])[:, :PROBABLE_CLASS_COUNT]
        logs, new_logs = (
            np.array([entry.logs for entry in entries], float)[:, :PROBABLE_CLASS_COUNT]
            for entries in (expected, actual)
        )
        margins, new_margins = (each[:, 0] - each[:, 1] for each in (logs, new_logs))
        labels = annotations.labels
        return Decisions(
            before=classes[:, 0],
            after=np.array([prediction.best_class for prediction in actual], np.int64),
            true_classes=classes.clip(0) if labels is None else labels[:, None],
            true_probabilities=softmax(logs, axis=1) if labels is None else np.ones((len(labels), 1)),
            margins=margins,
            margin_changes=margins if self.scale is Scale.CHOICES else new_margins - margins,
            groups=annotations.groups,
            has_labels=labels is not None,
            class_names=self.class_names,
        )


def get_best_classes(expected: Sequence[TopClasses]) -> Array:
    return np.array([top.classes[0] for top in expected], np.int64)


def _estimate_top1(decisions: Decisions) -> Estimate:
    before, after = decisions.compute_correctness()
    losses = before - after
    unobserved_loss = np.sqrt(UNOBSERVED_EVENTS) if decisions.has_labels else estimate_unobserved_loss(losses)
    return decisions.create_estimate(
        "top-1 accuracy",
        (before.mean(), after.mean()),
        compute_standard_error(losses, decisions.groups, unobserved_loss),
        BIAS_PER_CHANGED_ANSWER * (decisions.changed_rate - losses.mean()),
    )


@dataclass(frozen=True)
class Multilabel(TaskMetric[Array, Array]):
    """Each label is true with the probability that the original gives it. F1 is micro-averaged."""

    task = "multilabel"
    output: str
    scale: Scale

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        return self._compute_probabilities(outputs[self.output].reshape(-1))

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        return self.extract(outputs, None)

    def compare_batch(self, expected: Sequence[Array], samples: Sequence[Outputs]) -> list[Array]:
        scores = np.array([sample[self.output] for sample in samples]).reshape(len(samples), -1)
        return list(self._compute_probabilities(scores))

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        truth = np.array(expected)
        before, after = truth > 0.5, np.array(actual) > 0.5
        sharpened = truth**SHARPENING / (truth**SHARPENING + (1 - truth) ** SHARPENING)
        counts = np.array(
            [
                [each.sum(axis=1) for each in (positive, truth, truth * positive, sharpened, sharpened * positive)]
                for positive in (before, after)
            ]
        )
        changed_rate = float(np.sum(before != after) / max(np.sum(before | after), 1))
        return estimate_overlap_drop(np.moveaxis(counts, -1, 0)[..., None], annotations.groups, "F1", changed_rate)

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        before, after = (np.concatenate(each).astype(float).clip(1e-6, 1 - 1e-6) for each in (expected, actual))
        return max(0.0, float((rel_entr(before, after) + rel_entr(1 - before, 1 - after)).sum() / len(expected)))

    def find_symptom(self, expected: Sequence[Array]) -> str | None:
        return "gives the same labels to all of them" if compute_mode_fraction(np.array(expected) > 0.5) == 1 else None

    def _compute_probabilities(self, scores: Array) -> Array:
        scores = scores.astype(np.float32)
        return expit(scores) if self.scale is Scale.LOGITS else scores.clip(0, 1)
