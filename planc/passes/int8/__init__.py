"""Quantization to 8-bit integers, where that gains time and the accuracy allows it."""

from dataclasses import replace

from planc.base.errors import InputError
from planc.base.notes import gathering, note
from planc.formats.plan import FASTEST_DROP
from planc.graph.trace import trace
from planc.passes.context import CompilationState, Context, Section
from planc.passes.int8.layers import quantizable
from planc.passes.int8.reasons import find_kept_layers
from planc.passes.opsets import require_opset
from planc.targets import get_quantization_spec

NO_LAYERS = 'The model has no float Conv, Gemm, MatMul or LSTM that the target can quantize, so "int8" is left out.'


def decide(context: Context, state: CompilationState) -> Section:
    """Outside a search: the fastest precision that loses at most a point, or half of `max_drop`. Else float."""
    model = state.model
    find_kept_layers(context, model)  # Validates the patterns.
    if "int8" not in context.plan.means:
        return {}
    splits = context.require_splits("use", "int8")
    if not quantizable(model, context.target.quantization):
        note(NO_LAYERS)
        return {}
    if not len(splits.validation):
        raise InputError(f"{context.request.place}: use", "'int8' needs more samples", "Pass a few hundred.")
    from planc.calibration.evaluators import Evaluators
    from planc.passes.int8.pricing import obtain_prices
    from planc.passes.int8.quantize import quantize
    from planc.passes.int8.selection import iterate_precisions

    prices = obtain_prices(context, model)
    # The limit is on the loss that int8 adds, so the reference is the model after the earlier passes.
    evaluators = Evaluators(model.graph, splits, context.plan, context.options, context.runner)
    max_drop, accepted, rejected = min(FASTEST_DROP, (context.plan.drop_limit or 1) / 2), None, []
    with gathering():
        for precision in iterate_precisions(context, prices, evaluators.validation):
            agreement = precision.agreement
            if (agreement.drop or 0) <= max_drop and len(splits.test):
                agreement = evaluators.test.score(quantize(model, precision.section(model), splits.calibration))
            if (agreement.drop or 0) <= max_drop:
                accepted = precision
                break
            rejected.append(agreement)
    if accepted is None:
        if best := min(rejected, key=lambda each: each.drop or 0, default=None):
            loss, limit = best.format_drop(best.drop or 0), best.format_drop(max_drop)
            note(f"The model stays float: int8 loses {loss} at best, and its limit is {limit}.")
        else:
            note("The model stays float: keep_float names all layers, or no int8 form runs (see --verbose).")
        return {}
    if accepted.milliseconds > sum(prices.floats.values()):
        note("int8 makes the file smaller, but the model no faster.")
    return {"int8": accepted.section(model)}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if (section := state.choices.int8) is None:
        return state
    from planc.passes.int8.quantize import get_required_opset, quantize

    layers = quantizable(state.model, get_quantization_spec(section.scheme))
    for name in set(section.floats) - {layer.name for layer in layers}:
        raise InputError(
            f"{context.request.place}: int8.floats", f"{name!r} is no float layer", "Apply the plan again."
        )
    state = require_opset(state, get_required_opset(state.model, section), "int8")
    dataset = None if context.preview else context.require_splits("use", "int8").calibration
    return replace(state, model=trace(quantize(state.model, section, dataset), state.model.sizes))
