"""The training loop."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from planc.base.errors import CheckError, InputError
from planc.base.progress import progress
from planc.formats.recipe import ByProfile, Recipe
from planc.torch.prices import channel_prices
from planc.torch.sparsity import Sparsity
from planc.torch.training.checkpoints import FIRST_VERSION, RESTART, VERSION, Checkpoint, Record
from planc.torch.training.identity import identities
from planc.torch.training.objective import Objective
from planc.torch.training.rates import sparse_vector_gain, suited_rate, usual_rate
from planc.torch.training.selection import Selection, snapshot
from planc.torch.training.task import Batch, Batches
from planc.torch.training.validation import Score, Validator
from planc.training.loop import DivergenceError, prefetch_batches, run_steps
from planc.training.optimizers import Optimizers
from planc.training.processes import Processes
from planc.training.tensors import predict

TRIAL_STEPS, TRIAL_SCORINGS = 4, 2
"""A rate is tried on the first batches, and judged on the next."""
STATISTICS_BATCHES = 32
"""About as many as BatchNorm's usual running average spans."""
SEED_STRIDE = 0x9E3779B1
"""PyTorch's CPU generator uses 32 bits of a seed. This odd multiplier spreads recipe seeds evenly over them."""

log = logging.getLogger("planc")


@dataclass
class Trainer:
    """Only the first process has a `validator`, and only if there is something to score."""

    recipe: Recipe
    objective: Objective
    model: nn.Module
    validator: Validator | None
    checkpoint: Path
    processes: Processes
    finetuning: bool

    def __post_init__(self) -> None:
        recipe = self.recipe
        if recipe.batch_size % self.processes.count:
            cause = f"{recipe.batch_size} cannot be shared among {self.processes.count} processes"
            raise InputError("batch_size", cause, "Use a multiple of their number.")
        self.batches = Batches(self.objective.task, recipe.batch_size, recipe.seed, self.processes)
        self.steps = recipe.steps or (recipe.epochs or 0) * self.batches.per_epoch
        self.sparsity = self._sparsity()
        self.history: list[Record] = []
        self.losses: list[float] = []
        self.selection: Selection | None = None

    def run(self, earlier: Checkpoint | None, workers: int) -> None:
        """Train to the end, from a checkpoint or from the start. The model is then the one to write."""
        self.version = earlier.version if earlier else VERSION
        self.identity = self._identity(earlier)
        start = earlier.step if earlier else 0
        if self.processes.mean(start) != start:
            raise InputError(self.checkpoint, "differs between the machines", "Write to a folder that they share.")
        if self.finetuning and self.validator:
            first = self.validator.score(self.model)
            self.selection = Selection(self.model, first, keeps_last=self.sparsity is not None)
            _log_figures("before training", first.figures)
        self.network = self.processes.synchronized(self.model)
        self.optimizers = self._optimizers(earlier)
        if earlier:
            self._resume(earlier)
        steps = range(start, self.steps)
        losses = self._run_steps(self.optimizers, prefetch_batches(self.batches.__getitem__, steps, workers))
        try:
            for step_count, loss in enumerate(
                progress(losses, "training", len(steps)) if self.processes.leads else losses, start + 1
            ):
                self._finish_step(step_count, loss)
        except DivergenceError as error:
            kept = f" The last good state is kept in {self.checkpoint}." if self.checkpoint.exists() else ""
            fix = f"Lower the learning rate, or lengthen the warm-up.{kept}"
            raise CheckError("training", str(error), fix) from error
        if self.selection:
            self.selection.restore()
        self.model.eval()

    def _run_steps(self, optimizers: Optimizers, batches: Iterable[tuple[int, Batch]]) -> Iterator[float]:
        compute_loss = partial(self._loss, self.network)
        return run_steps(
            batches, compute_loss, optimizers, compute_penalty=self.sparsity, reduce_loss=self.processes.mean
        )

    def _finish_step(self, step_count: int, loss: float) -> None:
        self.losses.append(loss)
        if step_count == self.steps and self.version != FIRST_VERSION:
            self._measure_statistics()
        if self.processes.leads and self._is_due(step_count, self.recipe.validate_every):
            self._validate(step_count)
        if self.processes.leads and self._is_due(step_count, self.recipe.checkpoint_every):
            self._save(step_count)

    def _loss(self, network: nn.Module, step: int, batch: Batch) -> Tensor:
        torch.manual_seed((self.recipe.seed * SEED_STRIDE + step * self.processes.count + self.processes.rank) % 2**32)
        if not self.model.training:
            network.train()
        device = self.processes.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.recipe.precision == "bfloat16"):
            outputs = predict(network, batch[0], device)
        return self.objective(outputs, batch)

    def _optimizers(self, earlier: Checkpoint | None) -> Optimizers:
        spec, usual = self.recipe.optimizer, usual_rate(self.recipe.optimizer, self.finetuning)
        rate = spec.learning_rate or (earlier.rate or usual if earlier else None)
        # A model that can be made sparse has its BatchNorm, and its loss is meant to rise.
        if rate is None and self.finetuning and not self.sparsity:
            rate = self._tried_rate(usual)
        if self.sparsity and spec.vector_gain is None and self.version != FIRST_VERSION:
            spec = spec.model_copy(update={"vector_gain": sparse_vector_gain(spec, rate or usual, self.steps)})
        return Optimizers(self.model, spec, rate or usual, self.steps)

    def _tried_rate(self, usual: float) -> float:
        weights = snapshot(self.model)
        steady = self.recipe.optimizer.model_copy(update={"warmup": 0.0, "schedule": "constant"})
        batches = [(step, self.batches[step]) for step in range(TRIAL_STEPS + TRIAL_SCORINGS)]

        def loss_after(rate: float) -> float:
            optimizers = Optimizers(self.model, steady, rate, TRIAL_STEPS)
            with suppress(DivergenceError):
                list(self._run_steps(optimizers, batches[:TRIAL_STEPS] if rate else ()))
            with torch.no_grad():
                loss = fmean(self.processes.mean(self._loss(self.model, *each)) for each in batches[TRIAL_STEPS:])
            self.model.load_state_dict(weights)
            return loss if math.isfinite(loss) else math.inf

        rate = suited_rate(usual, loss_after)
        if self.processes.leads:
            log.info("learning rate: %.2g, from trials on this model", rate)
        return rate

    def _sparsity(self) -> Sparsity | None:
        if (spec := self.recipe.sparsity) is None:
            return None
        prices = None
        if spec.price != "equal":
            example = [x[:1].to(self.processes.device) for x in self.batches[0][0]]
            prices = channel_prices(
                self.model, example, spec.price.profile if isinstance(spec.price, ByProfile) else None
            )
        return Sparsity(
            self.model,
            spec.a,
            spec.b,
            steps=self.steps,
            reference_steps=spec.reference_steps or self.steps,
            exclude=spec.exclude,
            prices=prices,
            log_every=None,
        )

    @torch.no_grad()
    def _measure_statistics(self) -> None:
        """BatchNorm's running averages lag behind the weights. After a short or a sparse run that ruins the model."""
        momenta = {norm: norm.momentum for norm in self.model.modules() if isinstance(norm, nn.BatchNorm2d)}
        for number in range(STATISTICS_BATCHES if momenta else 0):
            for norm in momenta:
                norm.momentum = 1 / (number + 1)
            predict(self.model, self.batches[self.steps + number][0], self.processes.device)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def _is_due(self, done: int, every: int | None) -> bool:
        return done == self.steps or done % (every or self.batches.per_epoch) == 0

    def _validate(self, done: int) -> None:
        score = self.validator.score(self.model) if self.validator else Score({})
        figures = {"loss": fmean(self.losses), **score.figures}
        _log_figures(f"step {done}/{self.steps}", figures)
        if self.selection:
            self.selection.offer(done, score)
        if self.sparsity:
            log.info("  %s", self.sparsity.summary())
            figures |= self.sparsity.distribution()
        self.history.append({"step": done, **figures})
        self.losses.clear()

    def _save(self, done: int) -> None:
        best_step, best = self.selection.stored() if self.selection else (0, {})
        progress = done, self.history, self.losses, self.optimizers.peak_rate, best_step
        state = Checkpoint(
            self.version, self.identity, *progress, self.model.state_dict(), self.optimizers.state(), best
        )
        if not state.is_finite():
            raise DivergenceError(f"a weight is not finite after step {done}")
        state.write(self.checkpoint)

    def _resume(self, state: Checkpoint) -> None:
        """Scores are not stored, so the best weights and the last are scored again."""
        for step, weights in ((state.best_step, state.best), (state.step, state.model)):
            if weights:
                self.model.load_state_dict(weights)
            if weights and self.selection and self.validator and (weights is state.best or step == self.steps):
                self.selection.offer(step, self.validator.score(self.model))
        self.optimizers.restore(state.optimizer)
        self.history, self.losses = state.history, state.losses
        if self.processes.leads:
            log.info("%s: resuming after step %d of %d", self.checkpoint, state.step, self.steps)

    def _identity(self, earlier: Checkpoint | None) -> str:
        teacher_loss = self.objective.teacher_loss
        models = [self.model, teacher_loss.teacher] if teacher_loss else [self.model]
        found = identities(self.recipe, self.objective.task.fingerprint(), models, self.version == FIRST_VERSION)
        if earlier and earlier.identity not in found:
            raise InputError(
                self.checkpoint, "belongs to a run with another recipe, data set or starting model", RESTART
            )
        return earlier.identity if earlier else found[0]


def _log_figures(when: str, figures: Mapping[str, float]) -> None:
    log.info("%s: %s", when, ", ".join(f"{name} {value:.4f}" for name, value in figures.items()))
