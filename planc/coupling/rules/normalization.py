"""Normalisation. Statistics over an axis hold it, unless the plan sets `prune_normalized`."""

from planc.coupling.rules.operands import divided, recount
from planc.coupling.site import RefusalError, Site, rule
from planc.coupling.slots import Axis
from planc.graph.operators import parameter_ports

FIRST_OPSET_WITH_CHANNEL_SCALES = 21


@rule("BatchNormalization")
def batch_normalization(site: Site) -> None:
    """Cuts the four per-channel vectors."""
    if site.get("training_mode"):
        raise RefusalError("is in training mode")
    if not site.get("spatial", 1):
        raise RefusalError("has statistics for each position")
    axes = site.input()
    axes[1] = site.same(axes[1], *(axis for port in range(1, 5) for axis in site.input(port)))
    site.output(axes)


@rule("InstanceNormalization")
def instance_normalization(site: Site) -> None:
    """Cuts scale and bias. Behind the Reshape that spells GroupNorm, that removes whole groups."""
    batch, channels, *space = site.input()
    channels = site.same(channels, *site.input(1), *site.input(2))
    if channels.size == 1:
        site.normalized += range(2, 2 + len(space))
        site.output([batch, channels, *(site.statistic(0, 2 + at) for at in range(len(space)))])
    else:
        site.output([batch, channels, *(site.pin(axis, "takes statistics over each group") for axis in space)])


@rule("GroupNormalization")
def group_normalization(site: Site) -> None:
    """Removes whole groups; `num_groups` follows. A single group is like LayerNorm."""
    batch, channels, *space = site.input()
    count = site.get("num_groups")
    groups, within = divided(site, channels, count)
    per_channel = site.graph.opset >= FIRST_OPSET_WITH_CHANNEL_SCALES
    site.same(channels if per_channel else groups, *site.input(1), *site.input(2))
    if count == 1:
        site.normalized.append(1)
        for port, axis in ((0, 1), (1, 0), (2, 0)):
            site.statistic(port, axis)
    else:
        site.pin(within, "takes statistics over each group")
    site.output([batch, channels, *map(site.pin, space)])
    recount(site, num_groups=groups)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization(site: Site) -> None:
    """Holds the normalised axes. Under `prune_normalized`, cuts scale and bias with them."""
    ports = list(filter(site.has, range(3)))
    axes = site.broadcast(*map(site.input, ports))
    for axis in range(site.get("axis", -1) % len(axes) - len(axes), 0):
        site.normalized.append(axis)
        for port in ports:
            if len(site.input(port)) >= -axis:
                site.statistic(port, axis)
    site.output(axes)


@rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalization(site: Site) -> None:
    """As Add and LayerNormalization. The normalised axis stays if the sum is returned too."""
    ports = list(filter(site.has, range(len(site.node.inputs))))
    *outer, _ = site.broadcast(*map(site.input, ports))
    axes = [*outer, _normalized_last(site, ports)]
    site.output(axes)
    site.output(axes, 3)


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(site: Site) -> None:
    """As Gather, Add and LayerNormalization: under `prune_normalized`, cuts the tables' columns."""
    ports = [port for port in parameter_ports(site.node.op) if site.has(port)]
    for port in ports:
        for rows in site.input(port)[:-1]:
            site.pin(rows, "picks from this axis by position")
    axes = [None, None, _normalized_last(site, ports)]
    site.output(axes)
    site.output([None], 1)
    site.output(axes, 2)


def _normalized_last(site: Site, ports: list[int]) -> Axis:
    """The last axis of operands that are added up and normalised."""
    site.normalized.append(-1)
    axis = site.same(*(site.statistic(port, -1) for port in ports))
    if any(site.graph.users[name] or name in site.graph.outputs for name in site.node.outputs[2:] if name):
        return site.pin(axis, "also returns the sum that it normalises")
    return axis


@rule("LpNormalization")
def lp_normalization(site: Site) -> None:
    """Holds the normalised axis, except under `prune_normalized`."""
    site.statistic(0, site.get("axis", -1))
    site.normalized.append(site.get("axis", -1))
    site.output(site.input())
