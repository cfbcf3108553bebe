"""Removing channels. A criterion orders the units of each group, and an allocation says how many of them stay."""

from dataclasses import replace
from functools import partial

from planc.base.memo import memoize
from planc.base.notes import note
from planc.coupling.analysis import Analysis, analyse
from planc.coupling.rewrite import rewrite
from planc.coupling.site import Options
from planc.formats.plan import Budget
from planc.graph.trace import trace
from planc.passes.channels.choice import choose_channels
from planc.passes.channels.listing import kept_channels, replayed_mask
from planc.passes.channels.masking import masked_channels
from planc.passes.context import ChannelCut, CompilationState, Context, Section


def decide(context: Context, state: CompilationState) -> Section:
    plan = context.plan
    if "channels" not in plan.means:
        if isinstance(plan.allocation, Budget) and "positions" in plan.means:
            context.require_splits("use", "positions")
        if plan.layers or not isinstance(plan.allocation, Budget | None):
            note('"use" does not list "channels", so the plan\'s ratios are left out.')
        return {}
    analysis = analysis_of(context, state)
    keep, threshold = choose_channels(context, analysis, state)
    return {"kept": kept_channels(analysis.coupling, keep)} | ({} if threshold is None else {"threshold": threshold})


def apply(context: Context, state: CompilationState) -> CompilationState:
    analysis, zero = analysis_of(context, state), context.plan.mode == "zero"
    keep = replayed_mask(analysis.coupling, state.choices.kept, context.request.place)
    state = replace(state, channels=ChannelCut(analysis, keep, state.choices.threshold))
    if keep.all():
        return state
    pruned = trace(rewrite(analysis.coupling, keep, zero=zero), state.model.sizes)
    return state.exactly(pruned, partial(masked_channels, analysis.coupling, keep, zero=zero))


def analysis_of(context: Context, state: CompilationState) -> Analysis:
    plan, lock = context.plan, context.request.lock
    parted = lock is not None and not lock.shared
    options = Options(plan.prune_normalized, plan.align == "auto", frozenset(state.narrowed), parted)
    return memoize(state.model, options, partial(analyse, state.model, options))
