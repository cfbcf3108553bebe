"""Operators that work on height and width."""

from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.operators import Trait, operators

FIRST_OPSET_WITH_ROI = 11


@rule(*operators(Trait.POOLS), "GridSample")
def pool(site: Site) -> None:
    """Passes channels through."""
    batch, channels, *space = site.input()
    for axis in space:
        site.pin(axis)
    site.output([site.pin(batch) if site.has(1) else batch, channels, *[None] * len(space)])


@rule("RoiAlign")
def roi_align(site: Site) -> None:
    """Passes channels through."""
    batch, channels, *space = site.input()
    for axis in (batch, *space):
        site.pin(axis)
    site.output([None, channels, None, None])


@rule("Resize", "Upsample")
def resize(site: Site) -> None:
    """Passes through the axes that keep their size; `sizes` follows."""
    if site.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise RefusalError("crops by position")
    axes, shape = site.input(), site.shape(site.node.output)
    listed = [at % len(axes) for at in site.get("axes", range(len(axes)))]
    if site.has(3):
        stretches = site.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        changed = {at for at in listed if not stretches or shape[at] != axes[at].size}
        site.on_cut(lambda cut: cut.resize_operand(3, dict(enumerate(axes[at] for at in listed))))
    else:
        port = 2 if site.graph.opset >= FIRST_OPSET_WITH_ROI else 1
        scales = site.get("scales", ()) if (given := site.value(port)) is None else given
        changed = {at for at, scale in zip(listed, scales, strict=True) if scale != 1}
    for at in changed:
        site.pin(axes[at], "interpolates along this axis")
    site.output([None if at in changed else axis for at, axis in enumerate(axes)])


@rule("Pad")
def pad(site: Site) -> None:
    """Passes channels through. Constant padding on channels stays, around those that are kept."""
    axes = site.input()
    pads = site.integers(1, "pads") or []
    listed = site.integers(3, "axes") or range(len(axes))
    result: list[Axis | None] = list(axes)
    for at, before, after in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        if not before and not after:
            continue
        plain = site.get("mode", "constant") == "constant" and site.node.input(1) not in site.traced.varying
        if axes[at].slots is not None and plain and min(before, after) >= 0:
            result[at] = site.join(
                [site.fixed(before, "adds these channels"), axes[at], site.fixed(after, "adds these channels")]
            )
        else:
            site.pin(axes[at], "pads or crops this axis")
            result[at] = None
    site.output(result)


@rule("DepthToSpace")
def depth_to_space(site: Site) -> None:
    """The r × r channels of one output channel go together, in either mode."""
    batch, channels, height, width = site.input()
    cells = site.get("blocksize") ** 2
    if site.get("mode", "DCR") == "CRD":
        outputs, block = site.factor(channels, [channels.size // cells, cells])
    else:
        block, outputs = site.factor(channels, [cells, channels.size // cells])
    for axis in (block, height, width):
        site.pin(axis, "moves this axis into space")
    site.output([batch, outputs, None, None])


@rule("SpaceToDepth")
def space_to_depth(site: Site) -> None:
    """The r × r channels that come from one input channel go together."""
    batch, channels, height, width = site.input()
    site.pin(height)
    site.pin(width)
    parts = [site.fixed(site.get("blocksize") ** 2, "takes this axis from space"), channels]
    site.output([batch, site.merge(parts[::-1] if site.get("mode") == "CRD" else parts), None, None])
