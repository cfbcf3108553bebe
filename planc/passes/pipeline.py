"""The passes, in order, and the loop that runs them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from planc.formats.lock import Choices
from planc.passes import (
    activations,
    bias,
    branches,
    channels,
    dead,
    depth,
    distill,
    factors,
    fuse,
    heads,
    int8,
    positions,
    readout,
    refit,
    streamline,
    tokens,
)
from planc.passes.context import CompilationState, Context, Section
from planc.passes.distill import rounding
from planc.passes.heads import fusable


class Pass(Protocol):
    """A module with these two functions."""

    def decide(self, context: Context, state: CompilationState) -> Section:
        """The pass's fields of the lock."""

    def apply(self, context: Context, state: CompilationState) -> CompilationState:
        """The state after what `state.choices` says. It chooses nothing."""


# fmt: off
PASSES: list[Pass] = [
    branches, dead.BEFORE_CUTS, readout, heads,  # What the plan alone decides
    channels, bias, activations, depth, refit, dead.AFTER_CUTS,  # Cuts that keep each position, and their refit
    fusable, fuse, streamline,  # Exact rewrites for the runtime
    factors, positions, tokens,  # Cuts that are quick to make
    distill, int8, rounding,  # Training, before and through quantization
]
# fmt: on


def run(
    context: Context, state: CompilationState, given: Choices | None, passes: Sequence[Pass] = PASSES
) -> CompilationState:
    """With `given` choices, as from a lock, nothing is decided."""
    for each in passes:
        choices = given or state.choices.model_copy(update=each.decide(context, state))
        state = each.apply(context, replace(state, choices=choices))
    return state
