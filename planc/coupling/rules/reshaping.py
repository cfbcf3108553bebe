"""Operators that regroup or reorder axes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from planc.base.arrays import Array
from planc.coupling.cut import NodeCut
from planc.coupling.shuffles import find_shuffle
from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.trace import UNKNOWN


@rule("Transpose")
def transpose(site: Site) -> None:
    """Permutes the axes."""
    axes = site.input()
    site.output([axes[at] for at in site.get("perm", reversed(range(len(axes))))])


@rule("Flatten", "Squeeze", "Unsqueeze")
def flatten(site: Site) -> None:
    """As Reshape. All the features of one channel go together."""
    axes = site.input()
    site.output(_regrouped(site, axes, site.shape(site.node.output)))
    if site.node.op == "Squeeze" and site.integers(1, "axes") is None:
        # A channel axis that is pruned to one position must not be squeezed too.
        ones = [at for at, axis in enumerate(axes) if axis.size == 1]
        site.on_cut(lambda cut: cut.set_integers(1, "axes", ones) if ones else cut.replace("Identity"))


@rule("Reshape")
def reshape(site: Site) -> None:
    """Splits and merges axes as products; the target follows. A channel shuffle becomes a Gather."""
    if not site.has(1):
        raise RefusalError("is older than opset 5")
    if shuffle := _shuffle_ending_at(site):
        _follow_shuffle(site, *shuffle)
        return
    if _starts_shuffle(site):
        # The chain is followed as a whole at its end. Its inner tensors tie nothing, and go with the rewrite.
        site.input()
        site.hand_on()
        return
    given = site.input()
    axes = _regrouped(site, given, site.shape(site.node.output))
    site.output(axes)
    target = site.integers(1, "shape") or []

    def retarget(cut: NodeCut) -> None:
        # -1 follows by itself, and so does 0 wherever the input axis that it copies has the right size.
        follows = [
            size == -1 or (size == 0 and at < len(given) and cut.count(given[at]) == cut.count(axes[at]))
            for at, size in enumerate(target)
        ]
        cut.set_operand(1, {at: cut.count(axis) for at, axis in enumerate(axes) if not follows[at]})

    site.on_cut(retarget)


def _regrouped(site: Site, axes: Sequence[Axis], sizes: Sequence[int]) -> list[Axis]:
    """Cut both shapes at every boundary that either has, and hand the pieces over."""
    if axes and sizes and axes[0].size == UNKNOWN == sizes[0]:
        return [axes[0], *_regrouped(site, axes[1:], sizes[1:])]
    before = list(accumulate((axis.size for axis in axes), mul, initial=1))
    after = list(accumulate(sizes, mul, initial=1))
    if min(*before, *after) <= 0 or before[-1] != after[-1]:
        raise RefusalError("has an axis of unknown size")
    # Where the boundaries of the two shapes do not nest, as from [6, 4] to [4, 6], the stretch between stays whole.
    bounds = sorted({*before, *after})
    cuts = [cut for cut in bounds if all(max(cut, other) % min(cut, other) == 0 for other in bounds)]
    pieces: dict[int, Axis] = {}
    for axis, (low, high) in zip(axes, pairwise(before), strict=True):
        inside = [cut for cut in cuts if low <= cut <= high]
        if low < high and inside[:1] == [low] and inside[-1:] == [high]:
            pieces.update(zip(inside, site.factor(axis, [b // a for a, b in pairwise(inside)]), strict=False))
        else:
            site.pin(axis, "regroups this axis unevenly")
    result = []
    for low, high in pairwise(after):
        parts = [piece for start, piece in pieces.items() if low <= start and start * piece.size <= high]
        if parts and prod(part.size for part in parts) == high // low:
            result.append(site.merge(parts))
            continue
        for start, piece in pieces.items():
            if low < high and start < high and low < start * piece.size:
                site.pin(piece, "regroups this axis unevenly")
        result.append(site.fixed(high // low, "regroups this axis unevenly"))
    return result


def _starts_shuffle(site: Site) -> bool:
    return find_shuffle(site.traced, site.node.output) is not None


def _shuffle_ending_at(site: Site) -> tuple[str, int, Array] | None:
    middle = site.graph.producer.get(site.node.input(0))
    return find_shuffle(site.traced, middle.input(0)) if middle and middle.op == "Transpose" else None


def _follow_shuffle(site: Site, source: str, at: int, order: Array) -> None:
    axes = site.read(source)
    site.output([site.pick(axis, order) if index == at else axis for index, axis in enumerate(axes)])
    site.on_cut(lambda cut: cut.replace("Gather", source, cut.renumbered(axes[at], order), axis=at))
