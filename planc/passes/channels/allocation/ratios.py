"""Counts that a plan states: `layers`, and `uniform`."""

from collections import defaultdict
from fractions import Fraction
from math import floor

from planc.base.errors import InputError, nearest
from planc.base.notes import note
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.formats.plan import Keep, exact
from planc.graph.layers import Layer, find_layers
from planc.graph.names import matching
from planc.passes.channels.allocation.alignment import nearest_allowed
from planc.passes.context import Context

Counts = dict[Group, int]
"""The number of units that each group keeps."""


def uniform_counts(context: Context, analysis: Analysis, ratio: float, decided: Counts) -> Counts:
    counts = dict(decided)
    _fill(context, analysis, [(layer, ratio) for layer in _narrow_first(analysis, analysis.coupling.layers)], counts)
    return counts


def layer_counts(context: Context, analysis: Analysis) -> Counts:
    """What the plan's `layers` decides. Later entries win, so they are filled in first."""
    layers = {layer.name: layer for layer in analysis.coupling.layers}
    aliases = {layer.node.label: layer for layer in analysis.coupling.layers} | layers
    wishes: list[tuple[Layer, float | Keep]] = []
    named: dict[Group, tuple[str, int]] = {}
    for pattern, wish in context.plan.layers.items():
        place = f"{context.request.place}: layers.{pattern}"
        matched = [aliases[pattern]] if pattern in aliases else [layers[name] for name in matching(pattern, layers)]
        if not matched and matching(pattern, (layer.name for layer in find_layers(context.original))):
            continue  # They went with their branch.
        if not matched:
            raise InputError(place, "matches no layer", f"{nearest(pattern, layers)} `planc explain` lists them all.")
        if pattern in aliases:
            _check_named(context, analysis, place, matched[0], wish, named)
        wishes[:0] = [(layer, wish) for layer in _narrow_first(analysis, matched)]
    counts: Counts = {}
    _fill(context, analysis, wishes, counts)
    return counts


def _check_named(
    context: Context,
    analysis: Analysis,
    place: str,
    layer: Layer,
    wish: float | Keep,
    named: dict[Group, tuple[str, int]],
) -> None:
    if isinstance(wish, Keep) and wish.keep > layer.width:
        raise InputError(place, f"keeps {wish.keep} channels of {layer.width}", f"Keep at most {layer.width}.")
    if not analysis.groups_of[layer] and wish not in (0, Keep(keep=layer.width)):
        reason = analysis.coupling.why_fixed(layer)[0]
        note(f"{layer.name} cannot be pruned. {reason}.")
    for group, count in _shares(context, analysis, layer, wish, analysis.groups_of[layer], {}).items():
        other, theirs = named.setdefault(group, (layer.name, count))
        if theirs != count and context.plan.layers.get(other) != wish:
            cause = f"keeps {count} of {group.size}, but it is coupled to {other!r}, which keeps {theirs}"
            raise InputError(place, cause, "They are pruned together: give both the same value, or name only one.")


def _narrow_first(analysis: Analysis, layers: list[Layer]) -> list[Layer]:
    """A layer with one group, and one channel to a unit, can follow a ratio exactly. The others follow it."""

    def breadth(layer: Layer) -> tuple[int, int]:
        groups = analysis.groups_of[layer]
        return len(groups), max((group.layers[layer] // group.size for group in groups), default=0)

    return sorted(layers, key=breadth)


def _fill(context: Context, analysis: Analysis, wishes: list[tuple[Layer, float | Keep]], counts: Counts) -> None:
    stepped: dict[int, list[str]] = defaultdict(list)
    for layer, wish in wishes:
        if not (groups := [group for group in analysis.groups_of[layer] if group not in counts]):
            continue
        counts |= _shares(context, analysis, layer, wish, groups, counts)
        step = max(group.layers[layer] // group.size for group in groups)
        kept = layer.width - sum(
            _channels(layer, group, group.size - counts[group]) for group in analysis.groups_of[layer]
        )
        wanted = wish.keep if isinstance(wish, Keep) else max(1, floor(layer.width * (1 - exact(wish))))
        if kept != wanted and (step > 1 or isinstance(wish, Keep)):
            stepped[step].append(f"{layer.name} keeps {kept} of {layer.width} channels, not {wanted}")
    for step, (first, *rest) in stepped.items():
        why = f"it shrinks in steps of {step}" if step > 1 else "some are fixed, or follow another layer"
        note(f"{first}: {why}, and this is the nearest." + (f" So do {len(rest)} more." if rest else ""))


def _shares(
    context: Context, analysis: Analysis, layer: Layer, wish: float | Keep, groups: list[Group], decided: Counts
) -> Counts:
    """Divide the channels that a layer keeps among these of its groups."""
    width = sum(group.layers[layer] for group in groups)
    align = 1 if isinstance(wish, Keep) else context.plan.align
    if isinstance(wish, Keep):
        gone = sum(
            _channels(layer, group, group.size - decided.get(group, group.size)) for group in analysis.groups_of[layer]
        )
        kept = min(wish.keep - (layer.width - width - gone), width)
    else:
        kept = floor(width * (1 - exact(wish)))
    ideal = {group: Fraction(group.size * max(kept, 1), width) for group in groups}
    if align != 1 or any(group.layers[layer] != group.size for group in groups):
        return {group: nearest_allowed(group, units, align) for group, units in ideal.items()}
    counts = {group: max(1, floor(units)) for group, units in ideal.items()}
    for group in sorted(groups, key=lambda group: counts[group] - ideal[group])[: max(0, kept - sum(counts.values()))]:
        counts[group] += 1
    return counts


def _channels(layer: Layer, group: Group, units: int) -> int:
    return group.layers[layer] * units // group.size
