"""Narrower attention heads, in place of fewer. This pass gives them a basis in which `channels` can narrow them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from planc.base.errors import InputError
from planc.base.memo import memoize
from planc.formats.plan import Budget, Fastest
from planc.graph.names import matching
from planc.passes.context import CompilationState, Context, Section
from planc.passes.heads.paths import Attention, find_attention

if TYPE_CHECKING:
    from planc.passes.heads.basis import HeadMoments

MIN_WIDTH = 16
"""Narrower heads have too little to spare, and go whole."""


def decide(context: Context, state: CompilationState) -> Section:
    """Only where planc has a free hand, and samples to measure and refit on. A ratio always means whole heads."""
    plan = context.plan
    is_free = isinstance(plan.allocation, Budget | Fastest) and "channels" in plan.means
    if (context.criterion, context.recovery) != ("reconstruction", "refit") or not is_free:
        return {"narrowed": []}
    moments = _moments(context, state)
    free = [name for name, each in _attention(state).items() if not _is_named(each, list(plan.layers))]
    return {"narrowed": [name for name in free if moments[name].finite and not moments[name].has_idle_head]}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.choices.narrowed:
        return state
    found = _attention(state)
    for name in set(state.choices.narrowed) - found.keys():
        fix = "Apply the plan again to get a new lock."
        raise InputError(f"{context.request.place}: narrowed", f"{name!r} is no attention whose heads can narrow", fix)
    chosen = {name: each for name, each in found.items() if name in state.choices.narrowed}
    products = dict.fromkeys(node.output for each in chosen.values() for node in (each.scores, each.mixing))
    if context.splits is None:  # The preview of a lock: the basis does not change the structure.
        return replace(state, narrowed=products)
    from planc.passes.heads.basis import rebase

    moments = _moments(context, state)
    rebased, score_errors = rebase(state.model, [(each, moments[name]) for name, each in chosen.items()])
    return replace(state.exactly(rebased), narrowed={**products, **score_errors})


def _attention(state: CompilationState) -> dict[str, Attention]:
    found = memoize(state.model, "attention", lambda: find_attention(state.model))
    return {each.query.layer.name: each for each in found if each.query.channels.shape[1] >= MIN_WIDTH}


def _moments(context: Context, state: CompilationState) -> dict[str, "HeadMoments"]:
    from planc.passes.heads.basis import measure_heads

    found, samples = _attention(state), context.require_splits("criterion", "reconstruction")
    return (
        memoize(state.model, "heads", lambda: measure_heads(state.model, found, samples.calibration)) if found else {}
    )


def _is_named(attention: Attention, patterns: list[str]) -> bool:
    names = [projection.layer.name for projection in (attention.query, attention.key, attention.value)]
    return any(matching(pattern, names) for pattern in patterns)
