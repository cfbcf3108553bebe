"""What the user states about the task, and what the model's metadata and its `config.json` declare."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planc.base.errors import InputError
from planc.data.detection.names import model_classes
from planc.formats.agreement import Score, Task, TaskSpec
from planc.formats.documents import read_json
from planc.graph.model import Graph

ARCHITECTURE_TASKS: dict[str, tuple[Task, ...]] = {
    "For(Sequence|Image|Video)Classification|ForMultipleChoice": ("classification",),
    "ForAudioClassification": ("classification", "multilabel"),
    "ForTokenClassification|For(Causal|Masked)LM|LMHeadModel|ForConditionalGeneration": ("tokens",),
    "ForQuestionAnswering": ("span",),
    "ForCTC": ("ctc",),
    "ForSemanticSegmentation": ("segmentation",),
    "ForDepthEstimation|ForImageSuperResolution|ForImageMatting": ("regression",),
    "ForPoseEstimation": ("keypoints",),
}
"""By the head in the name of a Transformers class."""
PROBLEM_TYPE_TASKS: dict[str, tuple[Task, ...]] = {
    "single_label_classification": ("classification",),
    "multi_label_classification": ("multilabel",),
    "regression": ("regression",),
}


@dataclass(frozen=True)
class TaskHints:
    task: TaskSpec | None = None
    score: Score | None = None
    decode: Callable[..., Any] | None = None
    has_class_labels: bool = False
    label_class_count: int | None = None
    """The number of classes that the labels show. None if they are known to be those of the first output."""
    has_queries: bool = False
    has_boxes: bool = False


@dataclass(frozen=True)
class ModelInfo:
    metadata: Mapping[str, str]
    class_names: tuple[str, ...]
    declared_tasks: tuple[Task, ...]
    """The possible tasks of the model's head. Empty if nothing declares them."""
    feeds_decoder: bool
    """Whether the model's hidden states are the input of a decoder."""
    has_config: bool


def read_model_info(graph: Graph) -> ModelInfo:
    metadata = {entry.key: entry.value for entry in graph.proto.metadata_props}
    config = _read_config(Path(graph.place))
    architectures = str(config.get("architectures"))
    tasks = next((tasks for head, tasks in ARCHITECTURE_TASKS.items() if re.search(head, architectures)), ())
    if tasks[:1] == ("classification",):
        tasks = PROBLEM_TYPE_TASKS.get(str(config.get("problem_type")), tasks)
    if metadata.get("task") == "classify":
        tasks = ("classification",)
    feeds_decoder = config.get("is_encoder_decoder") is True and "EncoderModel" not in architectures
    return ModelInfo(metadata, model_classes(graph), tasks, feeds_decoder, bool(config))


def _read_config(model_path: Path) -> dict[str, Any]:
    """Return the Transformers configuration beside the model, or above its directory `onnx`. Empty if there is none."""
    with suppress(InputError, OSError):  # Any program may have a config.json.
        if model_path.is_file():
            directory = model_path.absolute().parent
            is_above = directory.name == "onnx" and not (directory / "config.json").exists()
            config = read_json((directory.parent if is_above else directory) / "config.json")
            return config if isinstance(config, dict) and not {"model_type", "architectures"}.isdisjoint(config) else {}
    return {}
