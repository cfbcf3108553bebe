"""Rounds of distillation. Each is validated, kept only if it improves the model, and saved as it goes."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from planc.base.deadline import get_remaining_seconds, suspend_deadline
from planc.base.errors import InputError, PlancError, RunnerError
from planc.base.memo import memoize
from planc.base.notes import note
from planc.base.status import update_status
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.passes.context import Context
from planc.passes.distill.config import CONFIG
from planc.passes.distill.schedule import Schedule, TrainingState

if TYPE_CHECKING:
    from planc.measure.agreement import Assessment, Evaluator
    from planc.passes.distill.trainer import Trainer

_logger = logging.getLogger(__name__)


def get_trainer(context: Context) -> "Trainer | None":
    """Return None, with a note, if the model cannot be trained."""

    def create_trainer() -> "Trainer | None":
        from planc.passes.distill.trainer import Trainer

        if not len(context.require_splits("recover", "distill").validation):
            note("Distillation is left out: the samples are too few to validate it. Pass a few hundred.")
            return None
        try:
            with suspend_deadline():
                return Trainer(context)
        except InputError as error:
            if error.place != context.original.graph.place:
                raise
            note(f"The model is only refitted, since it cannot be distilled: {error.cause}.")
            return None

    return memoize(context, "trainer", create_trainer)


def assess_model(context: Context, model: Traced) -> "Assessment":
    """Score `model` on the validation split."""

    def create_validator() -> "Evaluator":
        affordable = int(CONFIG.validation_flops / max(count(context.original).totals.flops, 1))
        return context.evaluators.validation.first(max(CONFIG.validation_samples, affordable))

    with suspend_deadline():
        return memoize(model, context, lambda: memoize(context, "validator", create_validator).assess(model.graph))


def measure_loss(context: Context, model: Traced) -> float:
    """Return the proxy loss on the validation split, or infinity if it is not a number."""
    loss = assess_model(context, model).proxy_loss
    return math.inf if math.isnan(loss) else loss


def get_available_seconds() -> float:
    remaining = get_remaining_seconds()
    return CONFIG.default_seconds if remaining == math.inf else max(remaining, 0)


def run_round(
    context: Context, state: TrainingState, schedule: Schedule, save_checkpoint: Callable[[TrainingState], None]
) -> TrainingState:
    """Return the better of `state` and its trained successor. After Ctrl-C, the result is `unfinished`.

    A round that fails, as on a loss that is not finite, is dropped with a note, and has an `improvement` of 0.
    """
    trainer, trained = get_trainer(context), state
    assert trainer is not None
    try:
        for trained in trainer.train(state, schedule):
            if trained.unfinished:
                save_checkpoint(trained)
        loss = measure_loss(context, trained.model)
    except (ArithmeticError, RuntimeError, PlancError) as error:
        if isinstance(error, RunnerError) or (isinstance(error, PlancError) and error.place != state.model.graph.place):
            raise
        _logger.debug("A round of distillation failed.", exc_info=True)
        cause = error.cause if isinstance(error, PlancError) else str(error).partition("\n")[0]
        note(f"A round of distillation was dropped, and the best model before it was kept: {cause}.")
        return replace(state, rate_factor=state.rate_factor / CONFIG.rate_backoff, improvement=0, unfinished=None)
    step_count = trained.step_count - state.step_count
    _logger.debug("%d steps took the proxy loss from %.4g to %.4g.", step_count, state.proxy_loss, loss)
    if loss < state.proxy_loss:
        return replace(trained, proxy_loss=loss, improvement=state.proxy_loss / loss if loss else 1)
    rate_factor, unfinished = state.rate_factor / CONFIG.rate_backoff, trained.unfinished
    return replace(state, seconds=trained.seconds, rate_factor=rate_factor, improvement=1, unfinished=unfinished)


def train_model(context: Context, model: Traced, key: object, seconds: float, steps: float = math.inf) -> TrainingState:
    """Train in ever longer rounds until the validation loss stops falling, or for `steps` if that is finite.

    The state is cached under `key`, so that another run resumes from it, and trains for what is left of `seconds`.
    """

    def save_checkpoint(checkpoint: TrainingState) -> None:
        context.cache.store(("distillation", key), checkpoint)

    untrained = TrainingState(model, measure_loss(context, model))
    state: TrainingState = context.cache.load(("distillation", key)) or untrained
    if state is not untrained:
        _logger.info("Resuming distillation after step %d.", state.step_count)
        state = replace(state, proxy_loss=measure_loss(context, state.model))
    if (trainer := get_trainer(context)) is None or trainer.was_interrupted:
        return untrained
    deadline_seconds = state.seconds + get_available_seconds()
    while schedule := _plan_round(state, min(seconds, deadline_seconds) - state.seconds, steps):
        update_status("distilling", best=f"proxy loss {state.proxy_loss:.3g} after {state.step_count:,} steps")
        state = run_round(context, state, schedule, save_checkpoint)
        if state.unfinished:
            note("Ctrl-C ended distillation early." + " Run it again to resume." * bool(context.cache.directory))
            break
        save_checkpoint(state)
    return min(untrained, state, key=lambda each: each.proxy_loss)


def _plan_round(state: TrainingState, seconds: float, total_steps: float) -> Schedule | None:
    """Return None when training is over. A round that would leave too little time for a longer one takes it all."""
    is_stalled = state.rate_factor < CONFIG.min_rate_factor or 1 < state.improvement < CONFIG.min_improvement
    if seconds < CONFIG.min_round_fraction * state.seconds or seconds <= 0 or state.step_count >= total_steps:
        return None
    if state.unfinished:
        return replace(state.unfinished, seconds=min(state.unfinished.seconds, seconds))
    if is_stalled or not state.proxy_loss:
        return None
    if total_steps < math.inf:
        return Schedule(total_steps - state.step_count, seconds)
    if not state.step_count:
        return Schedule(CONFIG.first_round_steps, CONFIG.first_round_fraction * seconds)
    is_last = CONFIG.round_growth**2 * state.seconds > seconds
    return Schedule(CONFIG.round_growth ** (1 + is_last) * state.step_count, seconds)
