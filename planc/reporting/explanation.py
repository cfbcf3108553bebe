"""An explanation: what is pruned together with what, and what holds the rest."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from planc.base.text import wrapped
from planc.coupling.fixed import fixed_layers, fixed_weights, why_nothing_can_go
from planc.coupling.groups import Group, find_groups
from planc.coupling.ranges import format_ranges
from planc.coupling.slots import Reason
from planc.coupling.solver import Coupling
from planc.measure.counts import count
from planc.measure.widths import CostModel
from planc.reporting.precisions import LayerPrecision, group_float_layers

SHOWN_AS_ZERO = 0.0005
_OTHER_CUTS = {
    "depth": "the blocks that can go, each named by its last layer",
    "positions": "the maps that can shrink, and the tokens",
    "int8": "the layers that can be quantized",
}


@dataclass(frozen=True)
class Tie:
    """Layers whose outputs are pruned together, in `units` steps of `step` channels."""

    layers: list[str]
    consumers: list[str]
    units: int
    step: int


@dataclass(frozen=True)
class Explanation:
    prunable_flops: float
    """The share of the FLOPs that pruning could remove, with one unit left in each group."""
    groups: list[Tie]
    fixed: dict[str, list[Reason]]
    """For each layer or other weight with channels that cannot be removed: the nodes that hold them, and why."""
    gates: dict[str, list[float]]
    """The gates of each multi-branch module, from b1 on."""
    cause: str = ""
    """Why `prunable_flops` is about zero, if it is."""
    other_cuts: dict[str, list[str]] = field(default_factory=dict)
    """What each means of a plan's `use`, other than "channels", could cut."""
    tokens: str = ""
    """For a model with attention: whether "positions" can merge its tokens, or why not."""
    fixed_channels: dict[str, str] = field(default_factory=dict)
    """For each of the `fixed` layers that can lose some of its channels: those that it cannot lose."""
    precisions: dict[str, LayerPrecision] = field(default_factory=dict)
    """For each layer: int8 or float, and why it is float. In a float model, only those that int8 cannot take have a
    reason."""

    def text(self) -> str:
        lines = [f"{self.prunable_flops:.1%} of the model's FLOPs can be pruned."]
        lines += wrapped(f"That is because {self.cause}.", "", "  ") if self.cause else []
        lines += ["", "Pruned together:"] if self.groups else []
        for tie in self.groups:
            size = f"{tie.units} channels" if tie.step == 1 else f"{tie.units} steps of {tie.step} channels"
            lines += _wrapped(f"{size}: ", tie.layers, 2) + _wrapped("read by ", tie.consumers, 4)
        by_reason: dict[Reason, list[str]] = defaultdict(list)
        for layer, reasons in self.fixed.items():
            channels = self.fixed_channels.get(layer)
            for reason in reasons:
                by_reason[reason].append(f"{layer} (only {channels})" if channels else layer)
        lines += ["", "Fixed:"] if by_reason else []
        for reason, layers in by_reason.items():
            lines += _wrapped("", layers, 2) + _wrapped("by ", [str(reason)], 4)
        lines += ["", "Multi-branch modules:"] if self.gates else []
        for name, gates in self.gates.items():
            lines += _wrapped(f"{name}: ", [f"b{index} {gate:.3g}" for index, gate in enumerate(gates, 1)], 2)
        for means, places in self.other_cuts.items():
            listed = _wrapped("", places, 2) + (
                wrapped(self.tokens, "  ", "    ") if self.tokens and means == "positions" else []
            )
            lines += ["", f'With "{means}" in "use", {_OTHER_CUTS[means]}:', *(listed or ["  none"])]
        return "\n".join(lines + self._describe_precisions())

    def _describe_precisions(self) -> list[str]:
        quantized = [name for name, entry in self.precisions.items() if entry.precision == "int8"]
        lines = _wrapped("int8: ", quantized, 2)
        for reason, names in group_float_layers(self.precisions).items():
            lines += _wrapped(f"float, since {reason}: ", names, 2)
        return ["", "Precision:" if quantized else 'Even with "int8" in "use":', *lines] if lines else []


def explain_coupling(coupling: Coupling, names: set[str] | None, gates: dict[str, list[float]]) -> Explanation:
    """Of the layers with these `names`, or else of all layers and weights."""
    groups, costs = find_groups(coupling), CostModel(coupling)
    least = coupling.keep_all()
    ties = []
    for group in groups:
        least[group.units[1:]] = False
        layers = [layer.name for layer in group.layers]
        if group.size > 1 and (names is None or not names.isdisjoint(layers)):
            ties.append(Tie(layers, [layer.name for layer in group.consumers], group.size, group.unit_width))
    fixed = {layer.name: reasons for layer, reasons in fixed_layers(coupling).items()}
    fixed = _other_weights(coupling, fixed) if names is None else {name: fixed[name] for name in fixed if name in names}
    whole = costs.totals(coupling.keep_all()).flops
    prunable, cause = 1 - costs.totals(least).flops / whole if whole else 0.0, ""
    if least.all():
        cause = why_nothing_can_go(coupling)
    elif prunable < SHOWN_AS_ZERO:
        cause = "the layers that can lose channels do next to none of the arithmetic that is counted"
    return Explanation(
        prunable, ties, fixed, gates, cause, fixed_channels=_find_fixed_channels(coupling, groups, fixed)
    )


def _find_fixed_channels(coupling: Coupling, groups: list[Group], fixed: Container[str]) -> dict[str, str]:
    """Describe the fixed channels of each layer in `fixed` that has removable ones too."""
    removable = ~coupling.keep_all()
    for group in groups:
        removable[group.units] = group.size > 1
    descriptions = {}
    for layer in coupling.layers:
        if layer.name in fixed and (units := coupling.outputs_of(layer)) is not None and removable[units].any():
            descriptions[layer.name] = f"channels {format_ranges(~removable[units])} of {len(units)}"
    return descriptions


def _other_weights(coupling: Coupling, layers: dict[str, list[Reason]]) -> dict[str, list[Reason]]:
    """The fixed `layers`, and after them the weights that belong to no layer."""
    account = count(coupling.traced)
    names = {row.node: row.name for row in account.rows}
    holders = [*(row.node for row in account.rows if row.params), *account.missed["params"]]
    return layers | {names.get(node, node.label): why for node, why in fixed_weights(coupling, holders).items()}


def _wrapped(lead: str, names: list[str], indent: int) -> list[str]:
    return wrapped(lead + ", ".join(names), " " * indent, "    ") if names else []
