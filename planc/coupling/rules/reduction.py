"""Operators that mix the positions of one axis and leave the others alone."""

from planc.coupling.site import Site, rule
from planc.coupling.slots import Axis

FIRST_OPSET_WITH_SINGLE_AXIS_SOFTMAX = 13
_MIXES = "mixes these channels"
_KINDS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


@rule(*(f"Reduce{kind}" for kind in _KINDS))
def reduce(site: Site) -> None:
    """Holds the reduced axes, except under `prune_normalized`. This is how spelled-out LayerNorm is followed."""
    axes = site.input()
    everything = [] if site.get("noop_with_empty_axes") else range(len(axes))
    reduced = {at % len(axes) for at in site.integers(1, "axes") or everything}
    if site.node.op == "ReduceMean" and len(reduced) == 1 and _summarises_channels(site):
        _follow_mean(site, min(reduced))
    else:
        for at in sorted(reduced):
            site.statistic(0, at)
    site.output(_without(site, axes, reduced))


@rule("ArgMax", "ArgMin")
def arg_extreme(site: Site) -> None:
    """Holds the searched axis."""
    axes = site.input()
    at = site.get("axis", 0) % len(axes)
    site.pin(axes[at], "returns positions on this axis")
    site.output(_without(site, axes, {at}))


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(site: Site) -> None:
    """Holds its axis; before opset 13, all axes from there on."""
    axes = site.input()
    single = site.graph.opset >= FIRST_OPSET_WITH_SINGLE_AXIS_SOFTMAX
    first = site.get("axis", -1 if single else 1) % len(axes)
    for at in range(first, first + 1 if single else len(axes)):
        axes[at] = site.pin(axes[at], _MIXES)
    site.output(axes)


@rule("CumSum", "CumProd", "LRN", "Trilu")
def along_axis(site: Site) -> None:
    """Holds the axes that it runs along."""
    axes = site.input()
    for at in {"LRN": [1], "Trilu": [-2, -1]}.get(site.node.op) or site.integers(1, "axis") or []:
        axes[at] = site.pin(axes[at], _MIXES)
    site.output(axes)


def _summarises_channels(site: Site) -> bool:
    """Whether the input is one norm for each channel. Their mean only compares channels, as a layer's sum would."""
    node = site.graph.producer.get(site.node.input(0))
    while node and node.op in ("Sqrt", "Pow", "Cast"):
        node = site.graph.producer.get(node.input(0))
    return node is not None and node.op in ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")


def _follow_mean(site: Site, at: int) -> None:
    """A removed channel counts as zero, so the mean is still taken over the original number."""
    axis = site.input()[at]
    site.summed(0, at)
    site.on_cut(lambda cut: cut.scale_output(cut.count(axis) / axis.size) if cut.shrinks(axis) else None)


def _without(site: Site, axes: list[Axis], reduced: set[int]) -> list[Axis | None]:
    keep_dims = site.get("keepdims", 1)
    return [None if at in reduced else axis for at, axis in enumerate(axes) if keep_dims or at not in reduced]
