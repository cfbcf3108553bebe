"""The tasks that an output can have, by its last operators, its shape, its name, the labels and the metadata.

No rule has a threshold on the output's values: those depend on how a model was trained, and not on its task.
"""

import re
from typing import NamedTuple

import numpy as np

from planc.formats.agreement import Task
from planc.measure.accuracy import are_shares
from planc.measure.agreement.inference.features import OutputFeatures
from planc.measure.agreement.inference.hints import ModelInfo, TaskHints

FEATURE_NAME = re.compile(r"embed|(?<![a-z])embs?(?![a-z])|feat|hidden|pool|latent|descriptor", re.IGNORECASE)
SCORE_NAME = re.compile(r"logit|prob|class|softmax|label", re.IGNORECASE)
MASK_NAME = re.compile(r"mask|(?<![a-z])seg", re.IGNORECASE)
VALUE_NAME = re.compile(r"regress|coord|depth|disparity|forecast|denois|restor|reconstr|(?<![a-z])flow", re.IGNORECASE)
KEYPOINT_NAME = re.compile(r"heat_?map|keypoint|landmark|kpt|joint", re.IGNORECASE)
WAVEFORM_NAME = re.compile(r"audio|wav|speech", re.IGNORECASE)

SOFTMAX_OPS = ("Softmax", "LogSoftmax")
DECISION_OPS = ("ArgMax", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
NORMALIZATION_OPS = re.compile(r"Div|.*(Lp|Layer|RMS)Normalization|LSTM|GRU")
"""A division by a tensor ends an L2 normalization, a decomposed LayerNorm, or a mean under a mask."""
VALUE_OPS = ("Tanh", "Exp", "Softplus")
IMAGE_OPS = (*VALUE_OPS, "Clip", "Relu", "DepthToSpace")
IMAGENET_CLASS_COUNTS = (1000, 1001, 11821, 21841, 21843)
SKELETON_SIZES = (17, 21, 33, 68, 133)
"""The keypoint counts of COCO's body, a hand, BlazePose, a face, and COCO's whole body."""
MIN_EMBEDDING_WIDTH = 8
MIN_WAVEFORM_LENGTH = 64
SUM_TOLERANCE = 0.005
"""Probabilities in 16 bits sum to 1 only this closely."""


class PossibleTasks(NamedTuple):
    tasks: tuple[Task | None, ...]
    """The most common one first. None stands for the relative error."""
    needs_statement: bool = False
    """Whether they are too far apart for one limit to suit all, as class scores and plain numbers are."""


UNKNOWN = PossibleTasks((None,))


def find_possible_tasks(output: OutputFeatures, model: ModelInfo, hints: TaskHints) -> PossibleTasks:
    if output.is_integer:
        return _find_integer_tasks(output)
    if output.matches_name(FEATURE_NAME) and not output.matches_name(SCORE_NAME) and output.last_op not in SOFTMAX_OPS:
        return _find_feature_tasks(output, model)
    if output.is_by_token:
        return _find_token_tasks(output, model)
    if is_waveform(output):
        is_detector = output.last_op == "Sigmoid" or output.matches_name(SCORE_NAME)
        return _allow("segmentation", "regression") if is_detector else _allow("regression")
    if output.matches_name(KEYPOINT_NAME):
        return _allow("keypoints")
    if output.matches_name(VALUE_NAME):
        return _allow("regression")
    if output.is_vector:
        return (
            _find_scalar_tasks(output, model, hints) if output.size == 1 else _find_vector_tasks(output, model, hints)
        )
    if model.declared_tasks:
        return _allow(*model.declared_tasks)
    if len(output.shape) > 2 and output.is_map:
        return _find_map_tasks(output, model)
    if len(output.shape) == 2 and output.channel_axis == 0:
        return _find_series_tasks(output)
    return _find_table_tasks(output) if len(output.long_axes) == 2 else UNKNOWN


def is_waveform(output: OutputFeatures) -> bool:
    """Return whether `output` has one or two channels along one long axis of positions."""
    axes = output.long_axes
    if not axes or axes[-1] < MIN_WAVEFORM_LENGTH or axes[:-1] not in ((), (2,)) or output.is_by_token:
        return False
    has_dynamic_length = len({array.shape for array in output.arrays}) > 1
    has_channel_axis = len(output.shape) == 2 and output.is_convolution_output
    is_named = output.matches_name(WAVEFORM_NAME) and not output.matches_name(SCORE_NAME)
    return has_dynamic_length or is_named or (has_channel_axis and output.shape[-1] == axes[-1])


def _allow(*tasks: Task | None) -> PossibleTasks:
    return PossibleTasks(tasks)


def _require_statement(*tasks: Task) -> PossibleTasks:
    return PossibleTasks(tasks, needs_statement=True)


def _find_integer_tasks(output: OutputFeatures) -> PossibleTasks:
    is_decision = output.last_op in DECISION_OPS or output.matches_name(SCORE_NAME) or output.matches_name(MASK_NAME)
    if not is_decision:
        return UNKNOWN
    if output.is_vector:
        is_boolean = output.last_op in DECISION_OPS[1:]
        return _allow("classification") if output.size == 1 else _allow("multilabel") if is_boolean else UNKNOWN
    return _allow("segmentation") if output.is_map else UNKNOWN


def _find_feature_tasks(output: OutputFeatures, model: ModelInfo) -> PossibleTasks:
    """A decoder reads the state at each position, so a mean over the positions would hide what it loses."""
    if output.is_vector:
        return _allow("embedding")
    if model.feeds_decoder or len(output.long_axes) != 2:
        return UNKNOWN
    if output.is_by_token:
        return _allow("embedding")
    if not _takes_images(output):
        return UNKNOWN
    return _allow("embedding") if model.has_config else _allow("embedding", None)


def _find_token_tasks(output: OutputFeatures, model: ModelInfo) -> PossibleTasks:
    if len(output.shape) != 2:
        return UNKNOWN
    if model.declared_tasks in (("tokens",), ("span",)):
        return _allow(*model.declared_tasks)
    if _is_softmax(output, -1) or output.matches_name(SCORE_NAME) or _has_vocabulary_width(output):
        return _allow("tokens")
    if NORMALIZATION_OPS.fullmatch(output.last_op):
        return _find_feature_tasks(output, model)
    if _has_embedding_width(output):
        return _require_statement("embedding", "tokens")
    return _require_statement("tokens", "regression")


def _find_scalar_tasks(output: OutputFeatures, model: ModelInfo, hints: TaskHints) -> PossibleTasks:
    if not hints.has_queries:
        return _find_pointwise_tasks(output, model, hints)
    if model.declared_tasks and output.texts[0] is not None:
        return _allow("ranking")
    # The groups may be queries, or only related samples.
    tasks, needs_statement = _find_pointwise_tasks(output, model, hints)
    return PossibleTasks((*tasks, "ranking") if output.texts[0] is None else ("ranking", *tasks), needs_statement)


def _find_pointwise_tasks(output: OutputFeatures, model: ModelInfo, hints: TaskHints) -> PossibleTasks:
    is_probability = output.last_op == "Sigmoid" and not output.is_rescaled
    if _has_fitting_labels(output, hints) or model.class_names or (is_probability and output.matches_name(SCORE_NAME)):
        return _allow("classification")
    if model.declared_tasks:  # Transformers trains a head of one output as a regression.
        return _allow("regression", "classification")
    if is_probability or output.matches_name(SCORE_NAME):
        return _allow("classification", "regression")
    if output.last_op in (*VALUE_OPS, "Relu", "Sigmoid"):
        return _allow("regression")
    return _require_statement("regression", "classification")


def _find_vector_tasks(output: OutputFeatures, model: ModelInfo, hints: TaskHints) -> PossibleTasks:
    is_imagenet = output.size in IMAGENET_CLASS_COUNTS and _takes_images(output)
    if _is_softmax(output, None) or _has_fitting_labels(output, hints) or is_imagenet:
        return _allow("classification")
    if model.declared_tasks:
        return _allow(*model.declared_tasks)
    has_classes = output.matches_name(SCORE_NAME) or len(model.class_names) == output.size
    if output.last_op == "Sigmoid" and not output.is_rescaled:
        return (
            _allow("multilabel", "classification")
            if has_classes
            else _allow("multilabel", "classification", "regression")
        )
    if has_classes:
        return _allow("classification", "multilabel")
    has_unit_length = np.allclose(np.linalg.norm(output.stack_vectors(), axis=1), 1, atol=SUM_TOLERANCE)
    if has_unit_length or NORMALIZATION_OPS.fullmatch(output.last_op):
        return _allow("embedding" if output.size >= MIN_EMBEDDING_WIDTH else "regression")
    if output.last_op in (*VALUE_OPS, "Sigmoid"):
        return _allow("embedding", "regression") if _has_embedding_width(output) else _allow("regression")
    if _has_embedding_width(output):
        return _require_statement("embedding", "classification", "multilabel", "regression")
    return _require_statement("classification", "multilabel", "regression")


def _find_series_tasks(output: OutputFeatures) -> PossibleTasks:
    """For channels along one axis of positions."""
    if _is_softmax(output, 0) or output.matches_name(SCORE_NAME) or output.matches_name(MASK_NAME):
        return _allow("segmentation")
    if output.last_op == "Sigmoid":
        return _allow("segmentation", "regression")
    return _allow("regression") if output.last_op in IMAGE_OPS else _require_statement("regression", "segmentation")


def _find_table_tasks(output: OutputFeatures) -> PossibleTasks:
    """For rows of equal length: the steps of a sequence, keypoints, or a map of one channel."""
    row_count, width = output.long_axes
    if output.matches_name(MASK_NAME):
        return _allow("segmentation")
    if _is_softmax(output, -1):
        return _allow("ctc", "tokens")
    if output.matches_name(SCORE_NAME):
        return _allow("ctc", "tokens") if output.last_op != "Sigmoid" else _allow("segmentation")
    if width <= 3 and row_count in SKELETON_SIZES:
        return _allow("keypoints", "regression")
    if output.last_op == "Sigmoid":
        return _allow("segmentation", "regression")
    if output.last_op in IMAGE_OPS:
        return _allow("regression")
    if output.last_op == "Concat" or NORMALIZATION_OPS.fullmatch(output.last_op):
        return UNKNOWN
    return _require_statement("regression", "ctc", "tokens")


def _find_map_tasks(output: OutputFeatures, model: ModelInfo) -> PossibleTasks:
    channel_count = output.channel_count
    has_classes = output.matches_name(MASK_NAME) or output.matches_name(SCORE_NAME)
    if has_classes or _is_softmax(output, output.channel_axis) or len(model.class_names) == channel_count:
        return _allow("segmentation")
    if output.last_op == "Sigmoid":
        if channel_count in (1, 3) or len(output.shape) > 3:
            return _allow("segmentation", "regression")
        return (
            _allow("keypoints", "segmentation")
            if channel_count in SKELETON_SIZES
            else _allow("segmentation", "keypoints")
        )
    if len(output.shape) > 3:
        return UNKNOWN
    if channel_count in (1, 3):
        if output.last_op in IMAGE_OPS or _is_upscaled(output):
            return _allow("regression")
        return _allow("segmentation", "regression") if channel_count == 1 else _allow("regression", "segmentation")
    if channel_count in SKELETON_SIZES[:1]:
        return _allow("keypoints", "segmentation")
    if output.last_op in VALUE_OPS:
        return _allow("regression")
    if output.last_op in ("Concat", "Relu"):
        return UNKNOWN
    return _require_statement("segmentation", "keypoints", "regression")


def _is_softmax(output: OutputFeatures, class_axis: int | None) -> bool:
    """A softmax that an exporter has decomposed still gives rows that sum to 1."""
    if output.last_op in SOFTMAX_OPS:
        return True
    if output.last_op == "Sigmoid" or not output.has_fixed_size(class_axis):
        return False
    rows = output.stack_vectors() if output.is_vector else output.sample_rows(class_axis)
    return rows.shape[1] > 1 and are_shares(rows) and np.allclose(rows.sum(axis=1), 1, atol=SUM_TOLERANCE)


def _has_fitting_labels(output: OutputFeatures, hints: TaskHints) -> bool:
    """Labels of a few classes say nothing about a wide output: it may be an embedding."""
    class_count, width = hints.label_class_count, max(output.size, 2)
    return hints.has_class_labels and (class_count is None or width / 2 < class_count <= width + (output.size > 1))


def _has_embedding_width(output: OutputFeatures) -> bool:
    width = output.size if output.is_vector else output.shape[-1]
    return width >= 32 and width % 16 == 0


def _has_vocabulary_width(output: OutputFeatures) -> bool:
    graph = output.graph
    tables = (graph.weight(node.input(0)) for node in graph.nodes if node.op == "Gather")
    return any(
        table and len(table.shape) == 2 and table.shape[0] == output.shape[-1] > table.shape[1] for table in tables
    )


def _takes_images(output: OutputFeatures) -> bool:
    return any(len(spec.shape) == 4 for spec in output.graph.inputs)


def _is_upscaled(output: OutputFeatures) -> bool:
    shapes = [spec.shape[1:] for spec in output.graph.inputs if len(spec.shape) == 4]
    return any(isinstance(shape[1], int) and output.shape[1] >= 2 * shape[1] for shape in shapes)
