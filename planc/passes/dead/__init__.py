"""Dead layer elimination: a layer that no output needs is removed, and one whose output is constant is folded."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError, nearest
from planc.formats.plan import Timed
from planc.graph.edit import Editor
from planc.graph.model import Graph
from planc.graph.operators import Trait, form, has
from planc.graph.parameters import ABOUT_ZERO
from planc.graph.save import open_session
from planc.graph.steering import runnable_feeds
from planc.graph.trace import Traced, trace, with_outputs
from planc.graph.weights import is_float
from planc.passes.context import CompilationState, Context, Section
from planc.passes.dead.constants import Constants, Seed, find_seeds
from planc.passes.dead.removal import remove_constants, witnesses
from planc.passes.reference import Reference
from planc.runtime.session import RunError

UNNOTICED = 2.5e-4
"""Of a tensor's largest magnitude: a quarter of what verification allows."""


@dataclass(frozen=True)
class DeadLayers:
    """A budget or a search should not pay for dead layers, so there they go first. Elsewhere they go after the
    channels, since a ratio, and the layers that a plan names, are those of the model as it came.
    """

    first: bool

    def decide(self, context: Context, state: CompilationState) -> Section:
        plan = context.plan
        if not self._is_due(context) or not (plan.deploys or "depth" in plan.means):
            return {}
        dead = _find_unused_layers(state.model.graph)
        if "depth" in plan.means:
            seeds = [seed for seed in find_seeds(state.model) if seed.spread <= ABOUT_ZERO and seed.name not in dead]
            dead += [seed.name for seed in _unnoticed(state.model, seeds)]
        return {"dead": dead} if dead else {}

    def apply(self, context: Context, state: CompilationState) -> CompilationState:
        if not state.choices.dead or not self._is_due(context):
            return state
        traced, unused = state.model, _find_unused_layers(state.model.graph)
        if not (constant := [name for name in state.choices.dead if name not in unused]):
            return state.exactly(trace(Editor(traced.graph).finish(), traced.sizes))
        seeds = {seed.name: seed for seed in find_seeds(traced)}
        for name in set(constant) - seeds.keys():
            raise InputError(f"{context.request.place}: dead", f"{name!r} is no layer's output", nearest(name, seeds))
        result = trace(remove_constants(Constants(traced, [seeds[name] for name in constant])), traced.sizes)
        kept: dict[str, Mapping[int, Array]] = {name: {} for name in witnesses(traced, result)}
        return state.exactly(result, partial(Reference, traced, kept))

    def _is_due(self, context: Context) -> bool:
        return self.first == isinstance(context.plan.allocation, Timed)


BEFORE_CUTS, AFTER_CUTS = DeadLayers(first=True), DeadLayers(first=False)


def _find_unused_layers(graph: Graph) -> list[str]:
    """Return the outputs of the layers that no graph output depends on."""
    needed, unused = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
        elif has(form(node.op).op, Trait.LAYER | Trait.WEIGHS):
            unused.append(node.output)
    return unused[::-1]


def _unnoticed(traced: Traced, seeds: list[Seed]) -> list[Seed]:
    """All that are zero, and as many of those that are about zero as nothing downstream magnifies."""
    ranked = sorted(seeds, key=lambda seed: seed.spread)
    count = zeros = sum(seed.spread == 0 for seed in seeds)
    if zeros < len(ranked):
        noticed = partial(_is_noticed, traced, ranked)
        count = bisect_left(range(1, len(ranked)), True, zeros, key=noticed) if noticed(len(ranked)) else len(ranked)
    return [seed for seed in seeds if seed in ranked[:count]]


def _is_noticed(traced: Traced, seeds: list[Seed], count: int) -> bool:
    constants = Constants(traced, seeds[:count])
    # Then the weights are small because the inputs are large, which noise cannot show.
    if constants.independent.issuperset(traced.graph.outputs):
        return True
    result = trace(remove_constants(constants), traced.sizes)
    names, feeds = witnesses(traced, result), runnable_feeds(traced)

    def run(graph: Graph) -> list[Array]:
        return open_session(with_outputs(graph.proto, names), graph.store, optimize=False, arena=False).run(feeds)

    try:
        pairs = zip(run(traced.graph), run(result.graph), strict=True)
    except RunError:
        return True
    return not all(
        old.shape == new.shape and np.allclose(new, old, 0, UNNOTICED * np.abs(old[np.isfinite(old)]).max(initial=0))
        for old, new in pairs
        if isinstance(old, np.ndarray) and is_float(old.dtype)
    )
