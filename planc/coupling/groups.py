"""Units gathered into groups: the sets within which they are ranked and counted."""

from dataclasses import dataclass, field

import numpy as np

from planc.base.arrays import Array
from planc.coupling.solver import FIXED, Coupling
from planc.graph.layers import Layer
from planc.graph.operators import Trait, has

MIN_PIECE = 8


@dataclass(eq=False)
class Group:
    """Units that the same layers produce."""

    units: Array
    unit_width: int = 0
    """The fewest channels that one unit takes from a layer: 1, or a head's or a convolution group's width."""
    layers: dict[Layer, int] = field(default_factory=dict)
    """The layers whose outputs shrink with the group, and how many of their outputs belong to it."""
    consumers: list[Layer] = field(default_factory=list)
    """The layers that sum over the group's channels."""

    needs_blocks: bool = False
    """Whether a Concat or a pooling window reads the group. Those leave a runtime's fast path at any odd width."""
    within_heads: bool = False
    """Whether a unit is one position in every head of an attention."""

    @property
    def name(self) -> str:
        return next(iter(self.layers)).name

    @property
    def size(self) -> int:
        return len(self.units)


def find_groups(coupling: Coupling) -> list[Group]:
    """In the order of the graph."""
    outputs = {layer: units for layer in coupling.layers if (units := coupling.outputs_of(layer)) is not None}
    by_layers = _partition(coupling.unit_count, list(outputs.values()))
    # The pieces of a Split are ranked apart, so that each keeps its share and stays aligned. The ever smaller
    # pieces that channel shuffles leave are not: their widths cannot follow a ratio.
    by_axes = _partition(coupling.unit_count, list(coupling.distinct_axes()))
    piece_sizes = np.bincount(by_axes, minlength=1)[by_axes]
    ragged = np.isin(by_layers, by_layers[(piece_sizes < MIN_PIECE) | (piece_sizes % 2 == 1)])
    group_of = _numbered(np.where(ragged, -1 - by_layers, by_axes))
    members = np.split(np.argsort(group_of, kind="stable"), np.cumsum(np.bincount(group_of))[:-1])
    groups = [Group(units) for units in members if len(units)]

    for layer in coupling.layers:
        for index, count in _tally(group_of, outputs.get(layer)):
            groups[index].layers[layer] = count
        for index, _ in _tally(group_of, coupling.inputs_of(layer)):
            if layer.groups == 1 or layer not in groups[index].layers:  # Else it loses whole groups, and hands them on.
                groups[index].consumers.append(layer)
        weight_axes = [coupling.units(coupling.port_axis(layer.node, layer.weight_port, axis)) for axis in (0, 1)]
        for index, count in (entry for units in weight_axes for entry in _tally(group_of, units)):
            width = max(1, count // groups[index].size)
            groups[index].unit_width = min(groups[index].unit_width or width, width)
    for node, site in coupling.sites.items():
        for port in site.ports if has(node.op, Trait.NEEDS_BLOCKS) else ():
            for index, _ in _tally(group_of, coupling.units(coupling.port_axis(node, port, 1))):
                groups[index].needs_blocks = True
        for port in site.ports if node.output in site.options.narrowed else ():
            for index, _ in _tally(group_of, coupling.units(coupling.port_axis(node, port, -1))):
                groups[index].within_heads = True
    return groups


def _tally(group_of: Array, units: Array | None) -> list[tuple[int, int]]:
    if units is None:
        return []
    owners = group_of[units[units != FIXED]]
    if (owners == owners[0]).all():  # The usual case, and far quicker than sorting.
        return [(int(owners[0]), len(owners))]
    indices, counts = np.unique(owners, return_counts=True)
    return list(zip(indices.tolist(), counts.tolist(), strict=True))


def _partition(count: int, axes: list[Array]) -> Array:
    """Number the units so that two share a number if each axis holds both equally often."""
    signatures = np.zeros(count + 1, np.uint64)
    marks = np.random.default_rng(0).integers(0, 2**64, len(axes), np.uint64)
    for units, mark in zip(axes, marks, strict=True):
        np.add.at(signatures, units, mark)
    return _numbered(signatures[:-1])


def _numbered(keys: Array) -> Array:
    """Equal keys get equal numbers, in the order of their first appearance."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    numbers: Array = np.argsort(np.argsort(first))[inverse]
    return numbers
