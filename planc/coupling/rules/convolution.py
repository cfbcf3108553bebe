"""Convolutions: plain, depthwise, grouped and transposed."""

from planc.coupling.rules.operands import divided, recount
from planc.coupling.shuffles import shuffled_classes, shuffles_groups
from planc.coupling.site import Site, rule
from planc.coupling.slots import Axis
from planc.graph.operators import form
from planc.graph.parameters import ADDEND_PORT

MIN_WHOLE_GROUPS = 4
"""Fewer groups than this are too coarse a step."""


@rule("Conv", "ConvTranspose", "com.microsoft.FusedConv")
def convolution(site: Site) -> None:
    """Ties channels to weight axes. Groups go whole, or each loses the same positions; `group` follows."""
    batch, outputs, *space = _convolved(site)
    if site.has(ADDEND_PORT):
        added_batch, added, *added_space = site.input(ADDEND_PORT)
        batch, outputs = site.same(batch, added_batch), site.same(outputs, added)
        for axis in added_space:
            site.pin(axis)
    site.output([batch, outputs, *[None] * len(space)])


@rule("DeformConv")
def deformable_convolution(site: Site) -> None:
    """As Conv. Offsets and mask stay, so each offset group loses the same positions."""
    channels, count = site.input()[1], site.get("offset_group", 1)
    site.pin(divided(site, channels, count)[0], "has offsets for each of these groups")
    batch, outputs, *space = _convolved(site)
    site.output([site.pin(batch), outputs, *[None] * len(space)])


def _convolved(site: Site) -> list[Axis]:
    """The batch, the output channels and the input's spatial axes."""
    batch, channels, *space = site.input(0)
    leading, per_group, *kernel = site.input(1)
    for axis in (*space, *kernel):
        site.pin(axis)
    count = site.get("group", 1)
    carrier = 0 if site.options.whole_groups and _can_lose_groups(site, count) else 1
    # Conv stores [outputs, inputs per group], and ConvTranspose [inputs, outputs per group].
    if site.node.op != "ConvTranspose" and (classes := shuffled_classes(site.traced, site.node)) is not None:
        groups = site.fixed(count, "has its groups shuffled")
        site.same(leading, site.pick(site.fresh(int(classes.max()) + 1), classes))
    else:
        groups, _ = divided(site, leading, count, 0 if per_group.size == 1 else carrier)
    trailing = site.merge([groups, per_group], 0 if leading.size == count else carrier)
    inputs, outputs = (leading, trailing) if site.node.op == "ConvTranspose" else (trailing, leading)
    site.same(channels, inputs)
    site.summed(0, 1)
    if site.has(bias := form(site.node.op).ports[2]):
        site.same(outputs, *site.input(bias))
    if count > 1:
        recount(site, group=groups)
    return [batch, outputs, *space]


def _can_lose_groups(site: Site, count: int) -> bool:
    """A channel shuffle puts part of each group into every other, so that all would have to go together."""
    return count >= MIN_WHOLE_GROUPS and not shuffles_groups(site.traced, count)
