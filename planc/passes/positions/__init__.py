"""Fewer positions in a convolutional network: a map is cropped or resampled, and what follows runs on less.

The outputs keep their shapes, because the maps are pooled on the way, or else are resampled back.
"""

from dataclasses import replace

from planc.base.errors import InputError
from planc.base.notes import note
from planc.passes.context import CompilationState, Context, Section
from planc.passes.opsets import require_opset
from planc.passes.positions.resampling import FIRST_OPSET_WITH_OPTIONAL_SCALES, shrink


def decide(context: Context, state: CompilationState) -> Section:
    """Only a search can tell what a resolution costs."""
    if "positions" in context.plan.means:
        note('No map shrinks: to weigh "positions", planc needs samples, and "fastest" or a budget.')
    return {}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.choices.positions:
        return state
    state = require_opset(state, FIRST_OPSET_WITH_OPTIONAL_SCALES, "resampling")
    model = state.model
    for cut in state.choices.positions:
        if (smaller := shrink(model, cut)) is None:
            fix = "Apply the plan again to get a new lock."
            raise InputError(f"{context.request.place}: positions", f"{cut.at!r} is no map that can shrink", fix)
        model = smaller
    return replace(state, model=model)
