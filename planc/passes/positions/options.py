"""The places and sizes at which a network's maps can shrink."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from planc.base.errors import InputError
from planc.formats.cuts import Resampling
from planc.graph.layers import find_layers
from planc.graph.operators import Trait, has
from planc.graph.trace import UNKNOWN, Traced, trace
from planc.passes.positions.reach import Reach, find_reach, map_size
from planc.passes.positions.resampling import has_dynamic_sides, new_size, shrink

SHARES = (13 / 14, 12 / 14, 11 / 14, 10 / 14, 9 / 14, 8 / 14, 7 / 14)
"""Of a side. Fourteenths keep the usual sizes, which halve down to 7, even for as long as possible."""
LATER_SHARES = (12 / 14, 10 / 14, 8 / 14)
MAX_STAGES = 3
MIN_SIDE = 4
MIN_SAVING = 0.04
LONG = 2
"""A map with one side this many times the other, such as a line of text, may also shrink along that side alone."""


def options(model: Traced, smallest: Traced | None = None) -> list[list[Resampling]]:
    """Return series of alternatives, each from the mildest to the deepest. Empty if no map can shrink.

    `smallest` is the model traced at the size of the smallest sample. Default: `model`.
    """
    ladders = []
    for index, start in enumerate(_stage_inputs(model)[: MAX_STAGES + 1]):
        if (reach := find_reach(model, start)) is None:
            continue
        height, width = map_size(model, start)
        fields: dict[str, Any] = {"at": start}
        if has_dynamic_sides(model.graph):
            confirmed = smallest if smallest and smallest.size(start) else model
            fields["confirmed_size"] = tuple(map_size(confirmed, start).tolist())
        shares = LATER_SHARES if index else SHARES
        kinds = [[Resampling(**fields, height=share, width=share) for share in _rounded(shares)]]
        if max(height, width) >= LONG * min(height, width):
            sides = [(share, 1.0) if height > width else (1.0, share) for share in _rounded(shares)]
            kinds.append([Resampling(**fields, height=tall, width=wide) for tall, wide in sides])
        # Where positions must line up with the input's, the borders cannot be left out.
        if all(model.rank(name) < 3 or prod((model[name] or ())[2:]) == 1 for name in model.graph.outputs):
            kinds.append([Resampling(**fields, crop=each, height=each, width=each) for each in _rounded(shares)])
        ladders += [list(_distinct(model, kind, reach)) for kind in kinds]
    return [ladder for ladder in ladders if ladder]


def shrunk(model: Traced, cut: Resampling) -> Traced | None:
    """The model after the cut, if that keeps the shapes of its outputs at another input size too."""
    try:
        smaller = shrink(model, cut)
        if (
            smaller is None
            or not _same_outputs(model, smaller)
            or _count_empty_maps(smaller) > _count_empty_maps(model)
        ):
            return None
    except InputError:
        return None
    sizes = {
        spec.name: tuple(size * (1 + isinstance(axis, str)) for axis, size in zip(spec.shape, given, strict=True))
        for spec in model.graph.inputs
        if len(spec.shape) == len(given := model.sizes[spec.name])
    }
    try:
        other = trace(model.graph, model.sizes | sizes)
    except InputError:
        return smaller  # Exports often declare axes as dynamic that are not.
    try:
        return smaller if _same_outputs(other, trace(smaller.graph, other.sizes)) else None
    except InputError:
        return None


def _same_outputs(model: Traced, smaller: Traced) -> bool:
    shapes = ((model[name], smaller[name]) for name in model.graph.outputs)
    return len(smaller.rejected) <= len(model.rejected) and all(
        old is None or UNKNOWN in old or old == new for old, new in shapes
    )


def _count_empty_maps(model: Traced) -> int:
    """Count the convolutions and poolings whose output is empty or unknown, as when the kernel exceeds the map."""
    nodes = (node for node in model.graph.nodes if has(node.op, Trait.CONVOLVES | Trait.POOLS_WINDOWS))
    return sum(not model.size(node.output) for node in nodes)


def _rounded(shares: tuple[float, ...]) -> list[float]:
    return [round(share, 3) for share in shares]


def _distinct(model: Traced, cuts: list[Resampling], reach: Reach) -> Iterator[Resampling]:
    area = float(prod(map_size(model, cuts[0].at)))
    for cut in cuts:
        size = new_size(map_size(model, cut.at), cut, reach)
        if size.min() >= MIN_SIDE and prod(size) <= (1 - MIN_SAVING) * area:
            area = float(prod(size))
            yield cut


def _stage_inputs(model: Traced) -> list[str]:
    """The first convolution's input; then, from the last to the first, each map that all later work starts from and
    that a stride thins next, which makes the blur of resampling least harmful."""
    graph = model.graph
    convolutions = [layer for layer in find_layers(model) if model.rank(layer.data) == 4 and model.size(layer.data)]
    convolutions = [layer for layer in convolutions if len(layer.weight_shape) == 4]
    if not convolutions:
        return []
    last_read = {name: node.index for node in graph.nodes if node.output not in model.known for name in node.reads}
    last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
    by_size, reached = {}, max((last_read.get(spec.name, 0) for spec in graph.inputs), default=0)
    for node in graph.nodes[: convolutions[-1].node.index]:
        if node.output in model.known:
            continue
        if reached <= node.index and model.rank(node.output) == 4 and model.size(node.output):
            by_size[tuple(map_size(model, node.output))] = node.output
        reached = max(reached, *(last_read.get(name, 0) for name in node.outputs))
    first = convolutions[0].data
    later = [name for size, name in by_size.items() if np.less(size, map_size(model, first)).any()]
    return [first, *later[-2::-1]]
