"""From a plan to the units that stay."""

from dataclasses import replace

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import gathering, note
from planc.coupling.analysis import Analysis
from planc.coupling.fixed import why_nothing_can_go
from planc.formats.plan import Budget, Fastest, Keep
from planc.graph.operators import form
from planc.passes.channels.allocation import planned_counts, ranked_counts
from planc.passes.channels.allocation.alignment import FINER_STEPS
from planc.passes.channels.criteria import rank
from planc.passes.context import CompilationState, Context


def choose_channels(context: Context, analysis: Analysis, state: CompilationState) -> tuple[Array, float | None]:
    """A mask over the units, and the threshold that led to it if there is one."""
    if context.plan.recover in ("refit", "distill"):
        context.require_splits("recover", "refit")
    keep, threshold, reasons = _chosen(context, analysis, state)
    if keep.all() and context.plan.align == "auto" and analysis.groups and _asks_for_channels(context, analysis):
        for step in FINER_STEPS:
            request = replace(context.request, plan=context.plan.model_copy(update={"align": step}))
            keep, threshold, reasons = _chosen(replace(context, request=request), analysis, state)
            if not keep.all():
                reasons.insert(0, f'The default "align" would remove nothing, so widths go in steps of {step}.')
                break
    if keep.all() and _asks_for_channels(context, analysis):
        error = _nothing_removed(context, analysis, reasons)
        if state.model is context.original:
            raise error
        reasons.append(f"The plan {error.cause}.")
    for reason in reasons:
        note(reason)
    return keep, threshold


def _chosen(context: Context, analysis: Analysis, state: CompilationState) -> tuple[Array, float | None, list[str]]:
    """Also the notes made on the way, which the user only gets for the choice that stands."""
    keep, threshold = analysis.coupling.keep_all(), None
    with gathering() as reasons:
        if (counts := planned_counts(context, analysis)) is None:
            ranking = rank(context, analysis, None, state.narrowed)
            counts, threshold = ranked_counts(context, analysis, ranking)
            keep = ranking.mask(counts)
        elif any(count < group.size for group, count in counts.items()):
            keep = rank(context, analysis, counts, state.narrowed).mask(counts)
    return keep, threshold, reasons


def _asks_for_channels(context: Context, analysis: Analysis) -> bool:
    allocation = context.plan.allocation
    widths = {layer.name: layer.width for layer in analysis.coupling.layers}
    wishes = (
        wish.keep != widths.get(name) if isinstance(wish, Keep) else wish > 0
        for name, wish in context.plan.layers.items()
    )
    if allocation is None or isinstance(allocation, Budget | Fastest):
        return any(wishes)
    return allocation.ratio > 0 or any(wishes)


def _nothing_removed(context: Context, analysis: Analysis, reasons: list[str]) -> InputError:
    place, explain = context.request.place, "`planc explain` shows what is fixed, and why."
    if all(group.size == 1 for group in analysis.groups):
        quantized = any(form(layer.node.op).quantized for layer in analysis.coupling.layers)
        fix = "Prune the float model, and quantize it afterwards." if quantized else explain
        return InputError(place, f"removes nothing: {why_nothing_can_go(analysis.coupling)}", fix)
    if reasons:
        return InputError(place, f"removes nothing: {' '.join(reasons).removesuffix('.')}", explain)
    cause = "removes nothing: the layers that it reaches are fixed or spared, or round back to their full width"
    finer = "" if context.plan.align in ("auto", 1) else ', or set "align": 1'
    return InputError(place, cause, f"Raise the ratio{finer}. {explain}")
