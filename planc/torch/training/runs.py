"""From a recipe to a trained ONNX file."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from planc.base.errors import InputError
from planc.base.files import StrPath, is_directory
from planc.base.notes import note
from planc.base.outputs import default_output
from planc.data.detection.layout import YAML_SUFFIXES, Layout
from planc.data.detection.names import model_classes, names_metadata
from planc.data.folders import holds_images
from planc.formats.agreement import Task as Kind
from planc.formats.data import Preprocess, Preset
from planc.formats.recipe import NEEDS_BOXES, Data, Recipe, RecipeSource, Yolov7, with_data
from planc.graph.load import load
from planc.graph.model import Graph
from planc.runtime.session import InputSpec
from planc.torch.exporting import export
from planc.torch.files import save
from planc.torch.models import vgg16, yolov7
from planc.torch.storing import read_model
from planc.torch.training.checkpoints import FIRST_VERSION, transfer
from planc.torch.training.detection import Detection
from planc.torch.training.identity import FirstVersionRoles
from planc.torch.training.objective import Objective, TeacherLoss
from planc.torch.training.outcome import Outputs, Trained
from planc.torch.training.samples import Samples
from planc.torch.training.task import Needs, Original, Task
from planc.torch.training.trainer import Trainer
from planc.torch.training.validation import Validator, answers, as_run
from planc.training.bridge.module import OnnxModule
from planc.training.bridge.weights import Roles
from planc.training.processes import joined
from planc.training.tails import before_selection
from planc.training.tensors import channels_last, predict

PROBED_SAMPLES = 16
"""The outputs for this many samples show what they mean."""


def train(
    recipe: RecipeSource,
    output: StrPath,
    *,
    data: StrPath | None = None,
    preprocess: Preset | Preprocess | None = None,
    weights: StrPath | None = None,
    device: str = "auto",
    workers: int = 0,
    restart: bool = False,
) -> Trained:
    """Train the recipe's model and export it. A checkpoint beside `output` is resumed unless `restart` is set."""
    settings = _settings(recipe, None, path=data, preprocess=preprocess)
    if settings.model is None or (size := settings.data.image_size) is None:
        raise InputError("recipe", 'training needs "model" and "data.size"', "Add them, or use planc finetune.")
    weights = weights or settings.weights
    files = Outputs.claimed(output, recipe, weights, settings.data.path)
    with joined(device) as processes:
        earlier, inputs = files.earlier(restart), [InputSpec("images", np.dtype(np.float32), ("batch", 3, *size))]
        task = _task(settings, Needs(inputs, first_version=bool(earlier and earlier.version == FIRST_VERSION)))
        torch.manual_seed(settings.seed)
        model = _build(settings, len(task.classes), size)
        if weights:
            transfer(model, Path(weights))
        _place(model, processes.device)
        objective = Objective(task)
        validator = Validator(objective, processes.device) if processes.leads and task.has_validation else None
        trainer = Trainer(settings, objective, model, validator, files.checkpoint, processes, finetuning=False)
        trainer.run(earlier, workers)
        if not processes.leads:
            return Trained(files.model, [])
        example = task.batch(np.arange(1), np.random.default_rng(0))[0]
        model.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        export(model, example, files.model, input_names=["images"], metadata=names_metadata(task.classes))
        return _finished(files, trainer)


def finetune(
    recipe: RecipeSource,
    model: StrPath,
    output: StrPath | None = None,
    *,
    data: StrPath | None = None,
    preprocess: Preset | Preprocess | None = None,
    tokenizer: StrPath | None = None,
    teacher: StrPath | None = None,
    device: str = "auto",
    workers: int = 0,
    restart: bool = False,
) -> Trained:
    """Train an ONNX file as it is, and write the same graph with the best weights seen, which may be its own.

    With a teacher, labels are optional.
    """
    settings = _settings(recipe, teacher, path=data, preprocess=preprocess, tokenizer=tokenizer)
    if settings.model or settings.weights:
        raise InputError("recipe", 'fine-tuning takes no "model" or "weights"', "Remove them, or use planc train.")
    needs_labels = teacher is None or settings.distillation.weight < 1
    if needs_labels and settings.task not in ("classification", "detection"):
        cause = f"labels train classification and detection, and the task is {settings.task or 'not stated'}"
        raise InputError("recipe", cause, 'State one of them as "task", or learn from a --teacher alone.')
    loaded = [load(path) for path in (model, teacher) if path]
    sources = [recipe, settings.data.path, *(file for each in loaded for file in each.files)]
    files = Outputs.claimed(output or default_output(model, ".finetuned.onnx"), *sources)
    with joined(device) as processes:
        earlier = files.earlier(restart)
        first_version = bool(earlier and earlier.version == FIRST_VERSION)
        ends = None if needs_labels else _taught_outputs(loaded[0].graph, loaded[1].graph)
        student = _opened(model, ends, first_version, processes.device)
        if next(student.parameters(), None) is None:
            raise InputError(model, "has no trainable weights", "Fine-tune a model with floating-point weights.")
        guide = _opened(teacher, ends, first_version, processes.device) if teacher else student
        classes = model_classes(loaded[0].graph) or model_classes(loaded[-1].graph)
        original = Original(guide, loaded[-1].graph, classes, processes.device)
        needs = Needs(_sized(student.inputs, settings.data), original, needs_labels, True, first_version)
        task = _task(settings, needs)
        # Recipes once had to call every model that learnt from a teacher alone a classifier.
        kind = None if settings.task == "classification" and not needs_labels else settings.task
        objective = _distillation(settings, task, student, original, kind) if teacher else Objective(task)
        scores = processes.leads and task.has_validation
        validator = Validator(objective, processes.device, original, kind) if scores else None
        trainer = Trainer(settings, objective, student, validator, files.checkpoint, processes, finetuning=True)
        trainer.run(earlier, workers)
        if not processes.leads:
            return Trained(files.model, [])
        save(student, files.model)
        return _finished(files, trainer)


def _settings(source: RecipeSource, teacher: StrPath | None, **data: object) -> Recipe:
    recipe = with_data(source, **data)
    if "distillation" in recipe.model_fields_set and not teacher:
        fix = "Pass the unpruned model to planc finetune as --teacher, or remove the key."
        raise InputError("recipe: distillation", "has no effect without a teacher", fix)
    return recipe


def _sized(inputs: list[InputSpec], data: Data) -> list[InputSpec]:
    """The model's inputs, with the recipe's image size in their dynamic axes."""
    if (size := data.image_size) is None:
        return inputs
    spec = inputs[0]
    sides = spec.shape[2:]
    if len(sides) != 2 or any(isinstance(a, int) and a != b for a, b in zip(sides, size, strict=True)):
        raise InputError("data.size", f"is {list(size)}, but the model takes {list(spec.shape)}", "Remove it.")
    return [InputSpec(spec.name, spec.dtype, (*spec.shape[:2], *size)), *inputs[1:]]


def _task(recipe: Recipe, needs: Needs) -> Task:
    path, preprocess = Path(str(recipe.data.path)), recipe.data.preprocess
    if recipe.task != "detection" or not (needs.labels or (preprocess is None and _lists_images(path))):
        return Samples(recipe, path, needs)
    if not (needs.labels or (needs.original and needs.original.classes) or _describes_boxes(recipe, Layout(path))):
        return Samples(with_data(recipe, preprocess="yolo"), path, needs)
    if preprocess not in (None, "yolo"):
        cause = "images with boxes are always letterboxed RGB in 0..1"
        raise InputError("data.preprocess", cause, "Remove it, or learn from a --teacher alone.")
    return Detection(recipe, path, needs)


def _lists_images(path: Path) -> bool:
    return holds_images(path) if is_directory(path) else path.suffix.lower() in YAML_SUFFIXES


def _describes_boxes(recipe: Recipe, layout: Layout) -> bool:
    return bool(recipe.changed(NEEDS_BOXES) or layout.files or layout.classes())


def _build(recipe: Recipe, num_classes: int, size: tuple[int, int]) -> nn.Module:
    assert recipe.model is not None
    options = recipe.model.model_dump(exclude={"name"})
    if isinstance(recipe.model, Yolov7):
        return yolov7(num_classes, **options)
    if size[0] != size[1]:
        raise InputError("data.size", "vgg16 takes square images", "Give one number.")
    return vgg16(num_classes, image_size=size[0], **options)


def _taught_outputs(student: Graph, teacher: Graph) -> list[str] | None:
    """None where they are the models' own."""
    ends = before_selection(student)
    if ends == student.outputs or not teacher.producer.keys() >= set(ends):
        return None
    note(f"{student.place} ends by selecting, so it is trained and scored on what it selects from: {', '.join(ends)}.")
    return ends


def _opened(path: StrPath, outputs: list[str] | None, first_version: bool, device: torch.device) -> OnnxModule:
    module = OnnxModule(read_model(Path(path)), str(path), outputs, FirstVersionRoles if first_version else Roles)
    _place(module, device)
    return module


def _place(module: nn.Module, device: torch.device) -> None:
    for weight in module.to(device).eval().parameters():
        weight.data = channels_last(weight.data)


@torch.no_grad()
def _distillation(recipe: Recipe, task: Task, student: OnnxModule, teacher: Original, kind: Kind | None) -> Objective:
    count = min(len(task), PROBED_SAMPLES, max(recipe.batch_size, 2))
    inputs = task.batch(np.arange(count) * len(task) // count, np.random.default_rng(0))[0]
    ours, theirs = predict(student, inputs, teacher.device), teacher.outputs(inputs)
    readings = answers(teacher, [as_run(teacher, inputs, theirs)], range(len(theirs)), kind).task_metrics
    layout = task.layout if isinstance(task, Detection) else None
    teacher_loss = TeacherLoss(recipe, student, teacher.module, ours, theirs, readings, layout)
    return Objective(task, teacher_loss, recipe.distillation.weight)


def _finished(files: Outputs, trainer: Trainer) -> Trained:
    trained = Trained(files.model, trainer.history, trainer.steps)
    if chosen := trainer.selection:
        trained = Trained(files.model, trainer.history, chosen.step, chosen.start.agreement, chosen.best.agreement)
    files.write_history(trained)
    return trained
