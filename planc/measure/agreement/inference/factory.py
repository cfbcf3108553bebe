"""Creating the metric of a task for an output. The original's values give only its layout and its scale."""

from typing import Any

import numpy as np

from planc.formats.agreement import TASK_SCORES, Score, Task
from planc.measure.accuracy import are_shares
from planc.measure.agreement.classes import Classification, Multilabel
from planc.measure.agreement.ctc import Strings
from planc.measure.agreement.embeddings import Embedding
from planc.measure.agreement.inference.features import OutputFeatures
from planc.measure.agreement.inference.hints import ModelInfo
from planc.measure.agreement.inference.rules import FEATURE_NAME, is_waveform
from planc.measure.agreement.keypoints import Coordinates, Heatmaps
from planc.measure.agreement.language import NextTokens, sum_cross_entropy
from planc.measure.agreement.positions import Segmentation, Tags
from planc.measure.agreement.ranking import Ranking
from planc.measure.agreement.scores import Scale, classifier_scale, log_probabilities, scale_of
from planc.measure.agreement.signals import Images, Waveform
from planc.measure.agreement.spans import Span
from planc.measure.agreement.states import HiddenStates
from planc.measure.agreement.task_metric import TaskMetric
from planc.measure.agreement.values import Regression, RelativeError


def create_task_metric(
    output: OutputFeatures, task: Task | None, score: Score | None, model: ModelInfo
) -> TaskMetric[Any, Any] | None:
    """Return None if the shape of `output` does not fit `task`. A `score` of another task is not used."""
    name = output.name
    is_table = len(output.long_axes) == 2 and output.shape[-1] > 1 and output.has_fixed_size(-1)
    score = score if task and score in TASK_SCORES.get(task, ()) else None
    match task:
        case None:
            return HiddenStates(name) if is_table and output.matches_name(FEATURE_NAME) else RelativeError(name)
        case "classification" if output.is_vector:
            is_probability = not output.is_integer and are_shares(output.stack_vectors())
            scale = Scale.PROBABILITIES if is_probability else classifier_scale(output.stack_vectors())
            return Classification(name, scale, score, model.class_names)
        case "multilabel" if output.is_vector:
            return Multilabel(name, Scale.PROBABILITIES if are_shares(output.stack_vectors()) else Scale.LOGITS)
        case "ranking" if output.is_vector:
            return Ranking(name, Scale.PROBABILITIES if _is_probability(output) else Scale.LOGITS, score)
        case "segmentation" if (len(output.shape) > 1 or is_waveform(output)) and output.has_fixed_size(
            output.channel_axis
        ):
            scale = scale_of(rows := output.sample_rows(output.channel_axis))
            if scale is Scale.LOGITS and are_shares(rows):  # Each channel is a mask of its own.
                return Segmentation(name, Scale.PROBABILITIES, None)
            return Segmentation(name, scale, output.channel_axis)
        case "ctc" if is_table:
            rows = output.sample_rows(-1)
            # The blank is the first or the last class, and the more frequent of both.
            counts = np.bincount(rows.argmax(axis=1), minlength=rows.shape[1])
            return Strings(name, scale_of(rows), 0 if counts[0] >= counts[-1] else len(counts) - 1)
        case "tokens" if is_table or (len(output.shape) == 2 and output.has_fixed_size(-1)):
            scale = scale_of(output.sample_rows(-1))
            return NextTokens(name, scale) if _predicts_next_token(output, scale) else Tags(name, scale, -1)
        case "span" if len(output.shape) == 2 and output.shape[1] == 2 and output.has_fixed_size(-1):
            return Span(name, None, Scale.PROBABILITIES if _is_probability(output) else Scale.LOGITS)
        case "embedding" if output.size > 1 and (is_table or len({array.shape for array in output.arrays}) == 1):
            return Embedding(name)
        case "keypoints":
            return _create_keypoint_metric(output)
        case "regression":
            return _create_regression_metric(output, score)
    return None


def create_span_metric(start: OutputFeatures, end: OutputFeatures) -> Span:
    return Span(start.name, end.name, Scale.PROBABILITIES if _is_probability(start) else Scale.LOGITS)


def _is_probability(output: OutputFeatures) -> bool:
    return output.last_op in ("Sigmoid", "Softmax") and all(map(are_shares, output.arrays))


def _create_keypoint_metric(output: OutputFeatures) -> TaskMetric[Any, Any] | None:
    axes = output.long_axes
    if len(output.shape) == 3 and output.is_map:
        return Heatmaps(output.name, output.channel_axis or 0)
    if len(axes) >= 2 and axes[-1] in (2, 3):
        point_count, width = axes[-2:]
    elif len(axes) == 1 and output.is_vector and output.size >= 4 and (output.size % 2 == 0 or output.size % 3 == 0):
        width = 2 if output.size % 2 == 0 else 3
        point_count = output.size // width
    else:
        return None
    has_confidence = width == 3 and all(are_shares(array.reshape(-1, 3)[:, 2]) for array in output.arrays)
    return Coordinates(output.name, point_count, width, has_confidence)


def _create_regression_metric(output: OutputFeatures, score: Score | None) -> TaskMetric[Any, Any]:
    if output.is_map and (score == "ssim" or (score is None and len(output.shape) == 3)):
        return Images(output.name, output.channel_axis)
    if output.size > 1 and (score == "snr" or (score is None and is_waveform(output))):
        return Waveform(output.name)
    return Regression(output.name)


def _predicts_next_token(output: OutputFeatures, scale: Scale) -> bool:
    """Return whether the scores predict the next token better than chance, and better than the current token."""
    next_loss = current_loss = chance_loss = 0.0
    for scores, text in zip(output.arrays, output.texts, strict=True):
        if text is None or not output.is_by_token or text.tokens.max() >= scores.shape[1]:
            return False
        logs = log_probabilities(scores, scale)
        next_loss += sum_cross_entropy(logs, text.tokens[1:])
        current_loss += sum_cross_entropy(logs, text.tokens[:-1])
        chance_loss += np.log(scores.shape[1]) * (len(scores) - 1)
    return next_loss < min(current_loss, chance_loss)
