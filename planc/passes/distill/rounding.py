"""Quantization-aware training: the last steps of distillation run through the rounding of the int8 model."""

from dataclasses import replace

from planc.base.memo import memoize
from planc.passes.context import CompilationState, Context, Section
from planc.passes.distill.latent_weights import find_quantized_weights


def decide(context: Context, state: CompilationState) -> Section:
    """Dynamic quantization loses little, and has no weights that the bridge could train."""
    if context.plan.recover != "distill" or context.preview or not state.choices.int8:
        return {}
    if not find_quantized_weights(state.model):
        return {}
    from planc.passes.distill.rounds import get_available_seconds, train_model

    trained = train_model(context, state.model, state.choices.model_dump_json(), get_available_seconds())
    memoize(state.model, "distilled", lambda: trained)
    return {"rounding_steps": trained.step_count} if trained.step_count else {}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if context.preview or not (steps := state.choices.rounding_steps):
        return state
    from planc.passes.distill.rounds import get_available_seconds, train_model

    arguments = context, state.model, state.choices.model_dump_json(), get_available_seconds(), steps
    return replace(state, model=memoize(state.model, "distilled", lambda: train_model(*arguments)).model)
