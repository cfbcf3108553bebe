"""What a run minimizes: the loss on labels, the distillation loss, or a weighted sum of both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from planc.base.errors import InputError
from planc.formats.recipe import Recipe
from planc.measure.agreement.task_metric import TaskMetric
from planc.measure.detection.anchors import ANCHORS
from planc.measure.detection.outputs import Layout
from planc.runtime.sequences import padding_mask
from planc.torch.training.task import Batch, Task
from planc.training.bridge.module import OnnxModule
from planc.training.losses import DistillationLoss
from planc.training.tensors import as_arrays, predict


class TeacherLoss:
    """The distillation loss against a teacher from another file, whose outputs may differ in name and number."""

    def __init__(
        self,
        recipe: Recipe,
        student: OnnxModule,
        teacher: OnnxModule,
        student_examples: list[Tensor],
        teacher_examples: list[Tensor],
        task_metrics: Sequence[TaskMetric[Any, Any]],
        row_layout: Layout | None,
    ) -> None:
        self.teacher, self._input_names = teacher, student.input_names
        self.pairs = _pair_outputs(student, teacher, student_examples, teacher_examples)
        """The indices of the matching outputs, in the student and in the teacher."""
        self._loss = DistillationLoss(
            [teacher.output_names[index] for _, index in self.pairs],
            [teacher_examples[index] for _, index in self.pairs],
            task_metrics,
            temperature=recipe.distillation.temperature,
            row_layout=row_layout,
            # The scale of the box term of the loss on labels, with which this one can be mixed.
            row_weight=recipe.batch_size * len(ANCHORS) * recipe.detection_loss.box,
        )
        if not self._loss.has_terms:
            fix = "Export it with its scores as outputs, and not only the choices made from them."
            raise InputError(student.place, "has no output of floats to train", fix)

    def __call__(self, inputs: list[Tensor], outputs: list[Tensor]) -> Tensor:
        device = outputs[0].device
        with torch.no_grad():
            targets = predict(self.teacher, inputs, device)
        mask = padding_mask(dict(zip(self._input_names, as_arrays(inputs), strict=True)))
        return self._loss(
            [outputs[index] for index, _ in self.pairs],
            [targets[index] for _, index in self.pairs],
            None if mask is None else torch.from_numpy(mask).to(device),
        )


@dataclass(frozen=True)
class Objective:
    task: Task
    teacher_loss: TeacherLoss | None = None
    teacher_weight: float = 0.0

    def __call__(self, outputs: list[Tensor], batch: Batch) -> Tensor:
        """Labels are those of the first output."""
        inputs, labels = batch
        if self.teacher_loss is None:
            return self.task.loss(outputs[0], labels)
        loss = self.teacher_weight * self.teacher_loss(inputs, outputs)
        if self.teacher_weight < 1 and labels is not None:
            loss = loss + (1 - self.teacher_weight) * self.task.loss(outputs[0], labels)
        return loss


def _pair_outputs(
    student: OnnxModule, teacher: OnnxModule, student_examples: list[Tensor], teacher_examples: list[Tensor]
) -> list[tuple[int, int]]:
    """Pair by name if the teacher has all the names, else in order. Later outputs of unequal shape are skipped."""
    names = teacher.output_names
    by_name = set(student.output_names) <= set(names)
    pairs = list(enumerate(map(names.index, student.output_names) if by_name else range(len(names))))
    pairs = pairs[: len(student_examples)]
    if (shape := student_examples[0].shape) != (expected := teacher_examples[pairs[0][1]].shape):
        cause = f"its output has the shape {list(expected)}, and that of {student.place} has {list(shape)}"
        raise InputError(teacher.place, cause, "Use the model that this one was pruned from.")
    return [pair for pair in pairs if student_examples[pair[0]].shape == teacher_examples[pair[1]].shape]
