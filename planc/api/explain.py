"""`planc explain`: what is pruned together with what, and what holds the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from planc.base.errors import InputError, nearest
from planc.coupling.analysis import analyse
from planc.coupling.site import Options
from planc.graph.load import ModelLike, load
from planc.graph.names import matching
from planc.graph.trace import Traced, trace_at
from planc.measure.counts import count
from planc.passes.branches import find_modules
from planc.passes.depth.blocks import find_blocks
from planc.passes.int8.layers import quantizable
from planc.passes.positions.options import options, shrunk
from planc.passes.tokens import describe
from planc.reporting.explanation import Explanation, explain_coupling
from planc.reporting.precisions import find_precisions, read_adjacent_int8_section


def explain(
    model: ModelLike,
    layer: str | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    prune_normalized: bool = False,
) -> Explanation:
    """For the whole model, or for the layers that a name or a glob matches."""
    loaded = load(model)
    traced = trace_at(loaded.graph, shapes)
    precisions = find_precisions(
        traced, count(traced).rows, read_adjacent_int8_section(loaded), explain_float_model=True
    )
    coupling = analyse(traced, Options(prune_normalized, whole_groups=True)).coupling
    names = [each.name for each in coupling.layers]
    if layer is None:
        gates = {module.name: module.gates for module in find_modules(traced)}
        explanation = explain_coupling(coupling, None, gates)
        return replace(explanation, other_cuts=_other_cuts(traced), tokens=describe(traced), precisions=precisions)
    if not (matched := matching(layer, names)):
        raise InputError(layer, "matches no layer", nearest(layer, names))
    precisions = {name: precisions[name] for name in matched if name in precisions}
    return replace(explain_coupling(coupling, set(matched), {}), precisions=precisions)


def _other_cuts(traced: Traced) -> dict[str, list[str]]:
    maps: list[str] = []
    for ladder in options(traced):
        if ladder[0].at not in maps and any(shrunk(traced, cut) for cut in ladder):
            maps.append(ladder[0].at)
    return {
        "depth": list(find_blocks(traced)),
        "positions": maps,
        "int8": [layer.name for layer in quantizable(traced)],
    }
