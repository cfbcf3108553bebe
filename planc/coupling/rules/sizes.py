"""Operators that read a tensor's sizes, or make a tensor of given sizes."""

from planc.coupling.site import Site, rule
from planc.coupling.slots import Axis


@rule("Shape", "Size")
def shape(site: Site) -> None:
    """Goes on reporting the original widths, so that an attention scale or a chunk bound keeps its meaning."""
    site.input()
    site.output([None] * len(site.shape(site.node.output)))
    site.on_cut(lambda cut: cut.report_original_shape(site.input()))


@rule("Expand", "ConstantOfShape")
def expand(site: Site) -> None:
    """New axes follow whatever they meet later; the target shape follows them."""
    port = int(site.node.op == "Expand")
    given = site.input() if port else []
    sizes = site.shape(site.node.output)
    padded: list[Axis | None] = [*[None] * (len(sizes) - len(given)), *given]
    axes = [axis if axis and axis.size == size else site.fresh(size) for axis, size in zip(padded, sizes, strict=True)]
    site.output(axes)
    target = site.integers(port, "shape") or []
    entries = {at: axis for at, axis in enumerate(axes[len(axes) - len(target) :]) if target[at] != 1}
    site.on_cut(lambda cut: cut.resize_operand(port, entries))


@rule("Tile")
def tile(site: Site) -> None:
    """The copies of a channel go together."""
    pairs = zip(site.input(), site.integers(1, "repeats") or [], strict=True)
    site.output([site.merge([site.fixed(count, "repeats this axis"), axis]) for axis, count in pairs])
