"""Recovery without data: the expected value of a removed channel moves into the bias of its consumers."""

from dataclasses import replace

from planc.formats.plan import Timed
from planc.passes.bias.shifts import recover_bias
from planc.passes.context import CompilationState, Context, Section


def decide(context: Context, state: CompilationState) -> Section:
    return {"recover": "none" if context.recovery == "none" else "bias"}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.channels or state.channels.keep.all() or state.choices.recover == "none":
        return state
    plan, lock = context.plan, context.request.lock
    zero = plan.mode == "zero"
    # A replay may be without the samples that its lock was made with, and must give the same graph.
    refits = plan.recover in ("refit", "distill") or (
        not plan.recover and bool(context.splits or (lock and lock.data_sha256))
    )
    # A budget and a refit both count on the widths that were chosen.
    may_widen = not (zero or refits or isinstance(plan.allocation, Timed))
    return replace(state, model=recover_bias(state.channels, state.model, zero=zero, may_widen=may_widen))
