"""Operators that join, cut or pick along an axis."""

from itertools import accumulate, pairwise

import numpy as np

from planc.coupling.cut import NodeCut
from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.evaluate import slice_bounds


@rule("Concat")
def concat(site: Site) -> None:
    """Lays channels end to end, so single channels are tied, not whole tensors."""
    tensors = [site.input(port) for port in range(len(site.node.inputs))]
    joined = site.get("axis") % len(tensors[0])
    columns = enumerate(zip(*tensors, strict=True))
    site.output([site.join(axes) if at == joined else site.same(*axes) for at, axes in columns])


@rule("Split")
def split(site: Site) -> None:
    """Each piece shrinks by itself; the sizes follow."""
    axes = site.input()
    at = site.get("axis", 0) % len(axes)
    ends = accumulate((site.shape(name)[at] for name in site.node.outputs), initial=0)
    pieces = [site.pick(axes[at], slice(*bounds)) for bounds in pairwise(ends)]
    for index, piece in enumerate(pieces):
        site.output([*axes[:at], piece, *axes[at + 1 :]], index)

    def resize(cut: NodeCut) -> None:
        if not cut.shrinks(axes[at]):
            return
        if site.has(1):
            cut.resize_operand(1, dict(enumerate(pieces)))
        else:
            cut.set_attribute("num_outputs", None)
            cut.set_integers(1, "split", [cut.count(piece) for piece in pieces])

    site.on_cut(resize)


@rule("SplitToSequence", "SequenceAt")
def split_to_sequence(site: Site) -> None:
    """As Split, where each piece is taken by a constant index. Pieces of a shrunken axis become Slices."""
    if site.node.op == "SplitToSequence":
        users = site.graph.users[site.node.output]
        if site.node.output in site.graph.outputs or not all(map(site.traced.piece, users)):
            raise RefusalError("makes a sequence that is used as a whole")
        if site.graph.source(site.node.input(0)) not in site.graph.stored:
            site.input()
        site.hand_on()
        return
    if not (piece := site.traced.piece(site.node)):
        raise RefusalError("reads a sequence that cannot be followed")
    source, at, bounds = piece
    axes = site.ports[0] = site.read(source)
    site.output([*axes[:at], site.pick(axes[at], bounds), *axes[at + 1 :]])

    def slice_instead(cut: NodeCut) -> None:
        if cut.shrinks(axes[at]):
            operands = cut.position(axes[at], bounds.start), cut.position(axes[at], bounds.stop), at
            cut.replace("Slice", source, *(np.array([operand], np.int64) for operand in operands))

    site.on_cut(slice_instead)


@rule("Slice")
def slice_(site: Site) -> None:
    """Follows a range of channels; the bounds follow. An axis that is sliced in steps stays whole."""
    given = site.input()
    result: list[Axis | None] = list(given)
    ranges = {}
    for entry, (at, bounds) in enumerate(slice_bounds(site.node, [site.value(port) for port in range(1, 5)])):
        if bounds.step == 1 and given[at].slots is not None:
            ranges[entry] = (given[at], bounds)
            result[at] = site.pick(given[at], bounds)
        else:
            site.pin(given[at], "takes this axis in steps")
            result[at] = site.pick(given[at], bounds) if given[at].slots is None and given[at].size > 0 else None
    site.output(result)

    def rebound(cut: NodeCut) -> None:
        for port, key, side in ((1, "starts", "start"), (2, "ends", "stop")):
            moved = {entry: cut.position(axis, getattr(bounds, side)) for entry, (axis, bounds) in ranges.items()}
            if site.has(port):
                cut.set_operand(port, moved)
            else:  # Attributes, before opset 10.
                cut.set_attribute(key, [moved.get(entry, old) for entry, old in enumerate(site.get(key))])

    site.on_cut(rebound)


@rule("Gather")
def gather(site: Site) -> None:
    """Passes the other axes through, as for embeddings. A constant list of channels is renumbered."""
    axes = site.input()
    at = site.get("axis", 0) % len(axes)
    indices = site.node.input(1)
    listed = site.traced.is_constant(indices) and site.traced.rank(indices) == 1
    if listed and site.node.input(0) not in site.traced.known and (order := site.value(1)) is not None:
        picked = [site.pick(axes[at], order)]
        site.on_cut(lambda cut: cut.set_input(1, cut.renumbered(axes[at], order)) if cut.shrinks(axes[at]) else None)
    else:
        site.pin(axes[at], "picks from this axis by position")
        picked = [site.pin(axis) for axis in site.input(1)]
    site.output([*axes[:at], *picked, *axes[at + 1 :]])


@rule("GatherND")
def gather_nd(site: Site) -> None:
    """Passes through the axes that it does not index."""
    axes, indices = site.input(), site.shape(site.node.input(1))
    if indices[-1] < 0:
        raise RefusalError("has an axis of unknown size")
    indexed = site.get("batch_dims", 0) + indices[-1]
    for axis in axes[:indexed]:
        site.pin(axis, "picks from this axis by position")
    site.output([*[None] * (len(indices) - 1), *axes[indexed:]])
