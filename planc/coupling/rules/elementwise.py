"""Operators that treat each element alone."""

from planc.coupling.site import RefusalError, Site, rule
from planc.graph.operators import Trait, operators


@rule(*operators(Trait.POINTWISE))
def elementwise(site: Site) -> None:
    """Ties the axes that meet, skipping those that are broadcast."""
    if site.get("broadcast") and site.get("axis") is not None:
        raise RefusalError("broadcasts as before opset 7")
    site.output(site.broadcast(*(site.input(port) for port in range(len(site.node.inputs)) if site.has(port))))


@rule("Dropout")
def dropout(site: Site) -> None:
    """Passes channels through, to the mask too."""
    site.output(site.input())
    site.output(site.input(), 1)


@rule("CastLike")
def cast_like(site: Site) -> None:
    """Passes channels through. The second input only lends its type."""
    site.input(1)
    site.output(site.input())


@rule(*operators(Trait.QUANTIZES))
def quantization(site: Site) -> None:
    """Cuts per-axis scales and zero points with the codes. Blocked scales go by whole blocks."""
    axes, at = site.input(), site.get("axis", 1)
    for port in filter(site.has, (1, 2)):
        parameter = site.input(port)
        if block := site.get("block_size"):
            parameter[at] = site.merge([parameter[at], site.fixed(block, "shares one scale in each block")])
            axes = site.broadcast(axes, parameter)
        elif parameter and parameter[0].size > 1:
            axes[at] = site.same(axes[at], parameter[0])
    site.output(axes)
