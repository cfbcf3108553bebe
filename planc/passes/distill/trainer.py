"""The gradient steps of one round of distillation."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from planc.formats.recipe import Optimizer
from planc.graph.operators import Trait, has
from planc.passes.context import Context
from planc.passes.distill.batches import BatchStream
from planc.passes.distill.config import CONFIG
from planc.passes.distill.operands import write_operands
from planc.passes.distill.schedule import Schedule, TrainingState
from planc.passes.distill.student import Student
from planc.passes.distill.teacher import Teacher, TeacherBatch
from planc.training.feature_loss import FeatureLoss
from planc.training.loop import run_steps
from planc.training.losses import DistillationLoss
from planc.training.optimizers import Optimizers
from planc.training.processes import select_device

SCHEDULE_STEPS = 10_000
"""The resolution of the learning rate schedule. A round's progress is mapped onto it."""
EXAMPLE_BATCHES = 4
"""The projections of the feature losses are fitted to these."""


class Trainer:
    """Holds what all rounds of a run share: the teacher, its batches and the loss on its outputs."""

    def __init__(self, context: Context) -> None:
        """Raise InputError if the graph cannot be trained."""
        self._device, task = select_device(context.options.device or "auto"), context.plan.task
        ignored_outputs = {name for name, kind in task.items() if kind == "ignore"} if isinstance(task, dict) else set()
        self._teacher = Teacher(context.original, ignored_outputs, self._device)
        dataset = context.require_splits("recover", "distill").training
        self._batches = BatchStream(dataset, self._teacher, context.plan.seed)
        self.was_interrupted = False
        self._examples = [next(self._batches) for _ in range(EXAMPLE_BATCHES)]
        names, reference = self._teacher.output_names, context.evaluators.validation.reference
        targets = [self._examples[0].targets[name] for name in names]
        self._output_loss = DistillationLoss(names, targets, reference.task_metrics if reference else [])

    def train(self, state: TrainingState, schedule: Schedule) -> Iterator[TrainingState]:
        """Yield checkpoints and then the result, which is `unfinished` too if Ctrl-C ended the round.

        A quantized model trains through its rounding. Raise DivergenceError if the loss is not finite.
        """
        start, model = time.monotonic(), state.model
        features = [name for name in self._teacher.feature_axes if name in model.graph.producer]
        student = Student(model, list(dict.fromkeys([*self._teacher.output_names, *features])), self._device)
        feature_losses = self._fit_feature_losses(student, features)
        spec = Optimizer(name="muon", vector_gain=CONFIG.vector_gain)
        rate = state.rate_factor * (CONFIG.rounding_rate if student.is_quantized else CONFIG.learning_rate)
        if not any(has(node.op, Trait.CONVOLVES) for node in model.graph.nodes):
            rate *= CONFIG.matrix_rate_factor
        modules = nn.ModuleList([student.module, *feature_losses.values()])
        optimizers = Optimizers(modules, spec, rate, SCHEDULE_STEPS, relative=True)
        step_count, progress = 0, schedule.start_progress
        checkpoint_time = step_time = first_step_time = time.monotonic()
        # Exporting and validating the result take about as long as this set-up did.
        schedule = replace(schedule, seconds=max(schedule.seconds - 2 * (step_time - start), schedule.seconds / 2))

        def generate_batches() -> Iterator[tuple[int, TeacherBatch]]:
            while progress < 1:
                yield int(progress * SCHEDULE_STEPS), next(self._batches)

        def create_state() -> TrainingState:
            trained = write_operands(model, student.export_operands())
            rest = schedule.advance(step_count, step_time - first_step_time) if progress < 1 else None
            totals = state.step_count + step_count, state.seconds + time.monotonic() - start
            return TrainingState(trained, math.inf, *totals, state.rate_factor, unfinished=rest)

        with suppress(KeyboardInterrupt):
            for _ in run_steps(generate_batches(), partial(self._compute_loss, student, feature_losses), optimizers):
                step_count, step_time = step_count + 1, time.monotonic()
                progress = schedule.compute_progress(step_count, step_time - first_step_time)
                if progress < 1 and step_time - checkpoint_time > CONFIG.checkpoint_seconds:
                    yield create_state()
                    checkpoint_time = time.monotonic()
        self.was_interrupted = progress < 1
        yield create_state()

    def _compute_loss(
        self, student: Student, feature_losses: dict[str, FeatureLoss], step: int, batch: TeacherBatch
    ) -> Tensor:
        outputs, targets, names = student.predict(batch.inputs), batch.targets, self._teacher.output_names
        loss = self._output_loss([outputs[name] for name in names], [targets[name] for name in names], batch.token_mask)
        weight = CONFIG.feature_weight * (1 - step / SCHEDULE_STEPS) / max(len(feature_losses), 1)
        for name, feature_loss in feature_losses.items():
            loss = loss + weight * feature_loss(outputs[name], targets[name], batch.token_mask)
        return loss

    @torch.no_grad()
    def _fit_feature_losses(self, student: Student, names: list[str]) -> dict[str, FeatureLoss]:
        pairs = [(student.predict(batch.inputs), batch) for batch in self._examples]
        return {
            name: FeatureLoss(
                self._teacher.feature_axes[name],
                [(outputs[name], batch.targets[name], batch.token_mask) for outputs, batch in pairs],
            )
            for name in names
        }
