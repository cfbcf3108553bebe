"""Score a model on labelled samples, by your own metric, or against its original."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planc.base.errors import InputError
from planc.base.text import table
from planc.cli.options import add_metric, add_preprocess, add_shape, add_tokenizer, count
from planc.cli.runner_options import add_runner_options, get_runner_keywords

if TYPE_CHECKING:
    from planc.api.evaluate import Evaluation
    from planc.formats.agreement import TaskSpec
    from planc.formats.data import Columns, DataSpec

BOX_OPTIONS = ("classes", "confidence", "iou", "unlabelled")
SAMPLE_OPTIONS = ("output", "tokenizer", "metric")
SHARED_OPTIONS = ("against", "samples", "split", "decode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--data", metavar="PATH", help="arrays, images, a table, text, audio or video")
    add_preprocess(parser)
    add_tokenizer(parser)
    parser.add_argument(
        "--columns", action="append", default=[], metavar="ROLE=NAME", help="for tables: text=A,B, group=C or label=D"
    )
    parser.add_argument("--sample-rate", type=count, metavar="HZ", help="for audio: the rate that the model takes")
    parser.add_argument("--plan", help="take the data, its preprocessing, the task and the score from this plan")
    parser.add_argument("--against", metavar="ORIGINAL", help="also score this model, and what MODEL loses against it")
    add_metric(parser)
    parser.add_argument("--task", help="such as classification or detection (default: inferred from the model)")
    parser.add_argument("--score", help="which of the task's scores the drop is of, such as map50-95 or mrr")
    parser.add_argument("--split", help="train, val or test")
    parser.add_argument("--samples", type=count, help="use at most this many, spread over the classes")
    parser.add_argument("--output", metavar="NAME", help="the model output to score (default: the first)")
    parser.add_argument("--per-class", action="store_true", help="add a row for each class")
    parser.add_argument("--format", choices=["table", "json"], default="table")
    add_shape(parser)
    add_runner_options(parser, threads=0)
    boxes = parser.add_argument_group("detection", "mAP on a folder of YOLO or VOC labels")
    boxes.add_argument("--decode", metavar="FILE.py:FUNCTION", help="turns a raw head's outputs into boxes")
    boxes.add_argument("--classes", type=_names, metavar="A,B,C", help="class names, if the model does not hold them")
    boxes.add_argument("--confidence", type=float, help="the threshold for precision and recall")
    boxes.add_argument("--iou", type=float, help="the overlap at which a box is suppressed")
    boxes.add_argument("--unlabelled", choices=["error", "background"], help="what an image without a label file is")


def run(arguments: argparse.Namespace) -> int:
    data, task, score = _resolve_plan_options(arguments)
    by_boxes = _has_boxes_to_score(arguments, data, task)
    for option in _given(arguments, SAMPLE_OPTIONS if by_boxes else BOX_OPTIONS):
        cause = f"does not apply to {'detection' if by_boxes else 'this task'}"
        raise InputError(f"--{option}", cause, "Leave it out, or choose another --task.")
    options = _given(arguments, SHARED_OPTIONS)
    options |= {"shapes": dict(arguments.shape), "score": score} | get_runner_keywords(arguments)
    print(_on_boxes(arguments, data, options) if by_boxes else _on_samples(arguments, data, options | {"task": task}))
    return 0


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _given(arguments: argparse.Namespace, options: tuple[str, ...]) -> dict[str, Any]:
    return {option: value for option in options if (value := getattr(arguments, option)) is not None}


def _resolve_plan_options(arguments: argparse.Namespace) -> tuple[DataSpec, TaskSpec | None, str | None]:
    """Return the data, the task and the score. An option overrides the plan."""
    from planc.api.evaluate import check_task_options
    from planc.formats.data import DataSpec
    from planc.formats.lock import read_request

    data, task, score = DataSpec(), arguments.task, arguments.score
    check_task_options(task, score)
    if arguments.plan:
        request = read_request(arguments.plan)
        data = request.plan.data or data
        paths = {key: str(request.beside(path)) for key in ("path", "tokenizer") if (path := getattr(data, key))}
        data = data.model_copy(update=paths | {"samples": None})
        task, score = task or request.plan.task, score or (None if task else request.plan.score)
    overrides = {"path": arguments.data, "preprocess": arguments.preprocess, "tokenizer": arguments.tokenizer}
    overrides |= {"sample_rate": arguments.sample_rate, "columns": _parse_columns(arguments.columns)}
    return data.model_copy(update={key: value for key, value in overrides.items() if value}), task, score


def _parse_columns(values: list[str]) -> Columns | None:
    from planc.formats.data import Columns
    from planc.formats.documents import parse_document

    pairs = (value.partition("=")[::2] for value in values)
    content = {role: _names(names) if role in ("text", "features") else names for role, names in pairs}
    return parse_document(Columns, content, "--columns") if content else None


def _has_boxes_to_score(arguments: argparse.Namespace, data: DataSpec, task: TaskSpec | None) -> bool:
    """Return whether to print mAP on box labels. Without them, a detector is compared as any model is."""
    from planc.data.folders import holds_images
    from planc.measure.detection.layouts import BEYOND_BOXES
    from planc.runtime.session import Session

    if task not in (None, "detection") and not (isinstance(task, dict) and "detection" in task.values()):
        return False
    if _given(arguments, BOX_OPTIONS):
        return True
    has_labels = bool(data.path and _has_box_labels(Path(data.path)))
    if arguments.metric or (arguments.against and not has_labels):
        return False
    is_stated = task is not None or arguments.decode is not None
    if (
        arguments.output
        or not data.path
        or not (has_labels or (Path(data.path).is_dir() and holds_images(Path(data.path))))
    ):
        return is_stated
    session = Session(arguments.model, threads=1).native
    if arguments.against and session.get_modelmeta().custom_metadata_map.get("task") in BEYOND_BOXES:
        return False
    shapes = [output.shape for output in session.get_outputs()]
    may_hold_boxes = any(len(shape) > 2 or shape[-1:] in ([4], [6], [7]) for shape in shapes)
    return is_stated or (has_labels and (may_hold_boxes or not Path(data.path).is_dir())) or len(shapes[0]) == 3


def _has_box_labels(path: Path) -> bool:
    from planc.data.folders import SUFFIXES, walk

    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    images, labels = ({file.stem.lower() for file in walk(path, ends)} for ends in (SUFFIXES, (".txt", ".xml")))
    return not images.isdisjoint(labels)


def _on_boxes(arguments: argparse.Namespace, data: DataSpec, options: dict[str, Any]) -> str:
    from planc.measure.detection.detector import evaluate_detection

    if not data.path:
        raise InputError("--data", "is missing", "Pass a folder of images with YOLO or VOC labels.")
    options |= _given(arguments, BOX_OPTIONS)
    score = evaluate_detection(arguments.model, data.path, preprocess=data.preprocess, **options)
    return json.dumps(score.to_json(), indent=2) if arguments.format == "json" else score.text()


def _on_samples(arguments: argparse.Namespace, data: DataSpec, options: dict[str, Any]) -> str:
    from planc.api.evaluate import evaluate

    options |= _given(arguments, ("output", "metric"))
    result = evaluate(arguments.model, data if data.path else None, **options)
    if arguments.format == "table":
        return _tables(result, arguments)
    drop = result.drop and result.drop.model_dump(mode="json")
    return json.dumps(asdict(replace(result, drop=None)) | {"drop": drop}, indent=2)


def _tables(result: Evaluation, arguments: argparse.Namespace) -> str:
    parts = []
    if result.accuracy:
        models = [(arguments.model, result.accuracy), (arguments.against, result.against_accuracy)]
        rows = [(name, *_percent(of.top1, of.top5, of.macro_f1)) for name, of in models if of]
        parts.append(table(["model", "top-1", "top-5", "macro F1"], rows))
    if result.accuracy and arguments.per_class:
        classes = [(of.name, of.samples, *_percent(of.precision, of.recall, of.f1)) for of in result.accuracy.classes]
        parts.append(table(["class", "samples", "precision", "recall", "F1"], classes))
    if result.ranking:
        parts.append(table(["model", "NDCG@10", "MRR@10"], [(arguments.model, *_percent(*astuple(result.ranking)))]))
    if result.agreement:
        pooled = any(of.pooled_cosine is not None for of in result.agreement)
        header = ["output", "same top-1", "cosine", "relative error", "pooled cosine"][: 4 + pooled]
        outputs = [
            (of.output, *_percent(of.top1), *_fixed(of.cosine, of.relative_error, of.pooled_cosine))[: len(header)]
            for of in result.agreement
        ]
        parts.append(table(header, outputs))
    if result.drop:
        return "\n\n".join([*parts, result.drop.text()])
    last = [f"{result.samples} samples"] if result.samples else []
    return "\n\n".join([*parts, *last, *([] if result.metric is None else [f"Your metric: {result.metric:.6g}"])])


def _percent(*shares: float | None) -> list[str]:
    return ["-" if share is None else f"{share:.2%}" for share in shares]


def _fixed(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{value:.4f}" for value in values]
