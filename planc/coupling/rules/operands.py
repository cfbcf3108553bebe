"""What rules of several families do with operands. Shape inference does not check these, so they refuse."""

from planc.coupling.cut import NodeCut
from planc.coupling.site import RefusalError, Site
from planc.coupling.slots import Axis


def ranked(site: Site, port: int, *ranks: int) -> list[Axis]:
    """The axes of an operand that must have one of these ranks."""
    if len(axes := site.input(port)) not in ranks:
        raise RefusalError(f"has an operand of rank {len(axes)}, which its rule does not follow")
    return axes


def divided(site: Site, axis: Axis, count: int | None, carrier: int | None = None) -> list[Axis]:
    """An axis as `count` equal groups, and the positions within one."""
    if axis.size < 1:
        raise RefusalError("has an axis of unknown size")
    if not count or count < 1 or axis.size % count:
        raise RefusalError(f"cannot divide {axis.size} channels into {count} parts")
    return site.factor(axis, [count, axis.size // count], carrier)


def recount(site: Site, **counted: Axis) -> None:
    """Those of these attributes that the node has follow their axes."""

    def edit(cut: NodeCut) -> None:
        for key, axis in counted.items():
            if site.get(key):
                cut.set_attribute(key, cut.count(axis))

    site.on_cut(edit)
