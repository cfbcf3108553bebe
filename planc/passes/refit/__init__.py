"""Recovery with data: layers are refitted to what the model made before the cuts."""

from dataclasses import replace
from functools import partial

from planc.base.memo import memoize
from planc.base.notes import note
from planc.graph.trace import Traced
from planc.passes.context import CompilationState, Context, Section

CHECKED_SAMPLES = 16


def decide(context: Context, state: CompilationState) -> Section:
    """The refit stays unless samples that it has not seen show it to be further from the original."""
    if context.recovery != "refit" or not (state.choices.kept or state.choices.depth):
        return {}
    samples = context.require_splits("recover", "refit")
    if not len(samples.validation):
        note("The samples are too few to refit on, and to check the refit. Pass a few hundred.")
        return {}
    if not context.preview:
        evaluator = context.evaluators.validation.first(CHECKED_SAMPLES)
        if evaluator.compute_proxy_loss(state.model.graph) <= evaluator.compute_proxy_loss(
            _refitted(context, state).graph
        ):
            note("The refit did not help on the samples kept aside, so it was left out.")
            return {}
    return {"recover": "refit"}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if state.choices.recover != "refit" or not (state.choices.kept or state.choices.depth) or context.preview:
        return state
    return replace(state, model=_refitted(context, state))


def _refitted(context: Context, state: CompilationState) -> Traced:
    from planc.passes.refit.layers import refit

    cut, samples = state.channels, context.require_splits("recover", "refit")
    assert cut is not None
    # The context's cache is scoped to the model and the samples, which leaves the choices before this pass.
    choices = state.choices.model_dump_json(include={"branches", "dead", "narrowed", "kept", "activations", "depth"})
    cache, is_mild = context.cache.narrow(choices, context.plan.fastest), context.plan.fastest
    compute = partial(refit, cut, state.depth, state.model, samples.calibration, cache, is_mild=is_mild)
    return memoize(state.model, ("refit", choices, samples.calibration), compute)
