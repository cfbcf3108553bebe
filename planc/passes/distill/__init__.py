"""Distillation: gradient steps that bring the compressed model's outputs back to the original's.

This pass trains the float model and replays the later stages of a chain. `rounding` trains the quantized model.
PyTorch is imported only once a step is to be taken.
"""

from dataclasses import replace

from planc.base.deadline import suspend_deadline
from planc.base.extras import require_extra
from planc.base.memo import memoize
from planc.base.notes import note
from planc.formats.lock import Choices, Request
from planc.formats.options import RunOptions
from planc.graph.trace import Traced
from planc.passes.context import CompilationState, Context, Section
from planc.passes.distill.config import CONFIG


def prepare_training(request: Request, options: RunOptions) -> RunOptions:
    """Fail before any work if PyTorch or the device is missing. Return `options` with the default time limit."""
    require_extra("torch", "torch", f'{request.place}: "recover": "distill"')
    if options.device:
        from planc.training.processes import select_device

        select_device(options.device)
    if request.lock and not request.is_transfer:
        note("The lock's weights file is missing, or the lock was edited, so the model is trained again.")
    return replace(options, time_limit=options.time_limit or CONFIG.default_seconds)


def decide(context: Context, state: CompilationState) -> Section:
    if context.plan.recover != "distill" or context.preview or not state.choices.lossy:
        return {}
    from planc.passes.distill.rounds import get_available_seconds, train_model

    fraction = CONFIG.float_time_fraction if "int8" in context.plan.means else 1
    trained = train_model(context, state.model, state.choices.model_dump_json(), fraction * get_available_seconds())
    memoize(state.model, ("distilled", context), lambda: trained.model)
    return {"distillation_steps": trained.step_count} if trained.step_count else {}


def apply(context: Context, state: CompilationState) -> CompilationState:
    choices = state.choices
    if not (choices.distillation_steps or choices.stages):
        return state
    from planc.passes.distill.stages import apply_stage, create_stage_context

    model = memoize(state.model, ("distilled", context), lambda: _retrain(context, state.model, choices, 0))
    for index, cuts in enumerate(choices.stages, 1):
        with suspend_deadline():  # The time limit shortens the training, and must not discard it.
            stage = apply_stage(create_stage_context(context, model), cuts)
        model, state = (
            _retrain(context, stage.model, choices, index),
            replace(state, proofs=state.proofs + stage.proofs),
        )
    return replace(state, model=model)


def _retrain(context: Context, model: Traced, choices: Choices, stage_index: int) -> Traced:
    """Take the recorded steps of one stage, or as many as fit its fraction of the time."""
    steps = [cuts.distillation_steps for cuts in (choices, *choices.stages)][stage_index:]
    if context.preview or not steps[0]:
        return model
    from planc.passes.distill.rounds import get_available_seconds, train_model

    reserved_steps = sum(steps[1:]) + choices.rounding_steps
    fraction = steps[0] / (steps[0] + reserved_steps) * (CONFIG.float_time_fraction if choices.int8 or steps[1:] else 1)
    key = choices.model_dump_json(), stage_index
    return train_model(context, model, key, fraction * get_available_seconds(), steps[0]).model
