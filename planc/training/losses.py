"""The distillation loss: a term for each output of the teacher, chosen by the output's task."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planc.formats.recipe import Distillation
from planc.measure.agreement.classes import Classification, Multilabel
from planc.measure.agreement.ctc import Strings
from planc.measure.agreement.embeddings import Embedding
from planc.measure.agreement.language import NextTokens
from planc.measure.agreement.objects import Detection
from planc.measure.agreement.positions import Segmentation, Tags
from planc.measure.agreement.scores import Scale
from planc.measure.agreement.task_metric import TaskMetric
from planc.measure.detection.outputs import Layout
from planc.measure.outputs import LARGEST
from planc.training.scores import as_logits
from planc.training.yolo_loss import compute_row_loss

MAX_LOGIT_STD = 50.0
"""An output with a larger standard deviation holds no logits, and its divergence would dominate its squared error."""

LossTerm = Callable[[Tensor, Tensor], Tensor]
"""Takes the student's output and the teacher's."""


class DistillationLoss:
    """Each float output is matched by squared error divided by its variance, so that no output dominates.

    Class scores add a KL divergence, and token embeddings the cosine distance of their means. The rows of a YOLO have
    their own loss instead, multiplied by `row_weight`. `examples` are the teacher's outputs for a few samples.
    """

    def __init__(
        self,
        output_names: Sequence[str],
        examples: Sequence[Tensor],
        task_metrics: Sequence[TaskMetric[Any, Any]],
        *,
        temperature: float = Distillation().temperature,
        row_layout: Layout | None = None,
        row_weight: float = 1.0,
    ) -> None:
        """`row_layout` states the layout of the first output."""
        self._terms: list[tuple[int, LossTerm]] = []
        self._pooled_indices: list[int] = []
        likeliest_metrics = {getattr(metric, "output", None): metric for metric in reversed(task_metrics)}
        for index, (name, example) in enumerate(zip(output_names, examples, strict=True)):
            metric = likeliest_metrics.get(name)
            if layout := row_layout if row_layout and not index else _find_row_layout(metric, example):
                self._terms.append((index, partial(_compute_weighted_row_loss, layout, row_weight)))
            elif example.is_floating_point() and example.numel():
                variance = float(example[example.isfinite()].var(correction=0).nan_to_num())
                self._terms.append((index, partial(_compute_squared_error, variance or 1.0)))
                is_regression = isinstance(metric, Classification) and variance > MAX_LOGIT_STD**2
                if not is_regression and (divergence := _create_divergence(metric, temperature)):
                    self._terms.append((index, divergence))
                if isinstance(metric, Embedding) and example.ndim == 3:
                    self._pooled_indices.append(index)

    @property
    def has_terms(self) -> bool:
        return bool(self._terms)

    def __call__(self, student: Sequence[Tensor], teacher: Sequence[Tensor], token_mask: Tensor | None) -> Tensor:
        """`token_mask` is [samples, tokens], and false for padding."""
        losses = [
            term(drop_padding(student[index], token_mask), drop_padding(teacher[index], token_mask))
            for index, term in self._terms
        ]
        for index in self._pooled_indices:
            predicted, expected = (_sum_tokens(outputs[index], token_mask) for outputs in (student, teacher))
            losses.append(2 * (1 - functional.cosine_similarity(predicted, expected).mean()))
        return torch.stack(losses).sum()


def drop_padding(output: Tensor, token_mask: Tensor | None) -> Tensor:
    """Return the rows of the real tokens if `output` has one row for each token, else `output`."""
    return output[token_mask] if token_mask is not None and _has_token_rows(output, token_mask) else output


def _has_token_rows(output: Tensor, token_mask: Tensor) -> bool:
    return output.ndim > 2 and output.shape[:2] == token_mask.shape


def _sum_tokens(output: Tensor, token_mask: Tensor | None) -> Tensor:
    if token_mask is not None and _has_token_rows(output, token_mask):
        output = torch.where(token_mask[..., None], output, 0)
    return output.sum(1)


def _find_row_layout(metric: TaskMetric[Any, Any] | None, output: Tensor) -> Layout | None:
    """Return None also for rows that continue with masks, keypoints or an angle, which are not scores."""
    if isinstance(metric, Detection) and output.ndim == 3 and metric.form.classes is None:
        return metric.form.layout if metric.form.layout in (Layout.OBJECTNESS, Layout.COLUMNS) else None
    return None


def _compute_weighted_row_loss(layout: Layout, weight: float, student: Tensor, teacher: Tensor) -> Tensor:
    return weight * compute_row_loss(student, teacher, layout)


def _compute_squared_error(variance: float, student: Tensor, teacher: Tensor) -> Tensor:
    return torch.where(teacher.isfinite(), student - teacher, 0).square().mean() / variance


def _create_divergence(metric: TaskMetric[Any, Any] | None, temperature: float) -> LossTerm | None:
    move_classes_last: Callable[[Tensor], Tensor]
    match metric:
        case Classification():
            move_classes_last = lambda scores: scores.reshape(len(scores), -1)  # noqa: E731
        case Multilabel() | Segmentation(class_axis=None):
            move_classes_last = lambda scores: scores.unsqueeze(-1)  # noqa: E731
        case Segmentation(class_axis=0):
            move_classes_last = lambda scores: scores.movedim(1, -1)  # noqa: E731
        case Segmentation() | Tags() | NextTokens() | Strings():
            move_classes_last = lambda scores: scores  # noqa: E731
        case _:
            return None
    return partial(_compute_divergence, move_classes_last, metric.scale, temperature)


def _compute_divergence(
    move_classes_last: Callable[[Tensor], Tensor], scale: Scale, temperature: float, student: Tensor, teacher: Tensor
) -> Tensor:
    # A class that is ruled out has a logit of minus infinity, and 0 × infinity is NaN.
    logits = (as_logits(move_classes_last(scores), scale).clamp(min=-LARGEST) for scores in (student, teacher))
    predicted, expected = ((each.flatten(0, -2) / temperature).log_softmax(1) for each in logits)
    return temperature**2 * functional.kl_div(predicted, expected, reduction="batchmean", log_target=True)
