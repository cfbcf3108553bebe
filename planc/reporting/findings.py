"""What a page or a pull request tells beyond the counts: kept channels, gates, and what is fixed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from planc.coupling.site import Options
from planc.coupling.solver import DEFAULT_INPUT_CAUSE, INPUT_CAUSE, OUTPUT_CAUSE, couple
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.passes.branches import find_modules
from planc.reporting.content import Content
from planc.reporting.explanation import explain_coupling

_HOLDERS = {INPUT_CAUSE: "model's input", DEFAULT_INPUT_CAUSE: "model's input", OUTPUT_CAUSE: "model's output"}


@dataclass(frozen=True)
class Gates:
    name: str
    gates: list[float]
    kept: str | None
    """The branch that the plan keeps, as in "b2"."""
    layers: list[str]


@dataclass(frozen=True)
class Fixed:
    """Layers with outputs that stay for one reason, each with the nodes that hold it."""

    why: str
    holder: str
    """What the names in `layers` refer to: nodes, or inputs or outputs of the model."""
    layers: dict[str, list[str]]


@dataclass(frozen=True)
class Findings:
    title: str
    comparison: str
    """What "before" means, if there is a baseline."""
    kept: dict[str, int]
    """The output channels left in each layer that is there both before and after."""
    modules: list[Gates]
    fixed: list[Fixed]
    fixed_channels: dict[str, str]
    """For each fixed layer: which of its output channels must stay."""
    prunable_flops: float


def findings(report: Content) -> Findings:
    compiled, baseline = report.compiled, report.traced_baseline
    if compiled:
        coupling, keep, request = compiled.channels.coupling, compiled.channels.keep, compiled.request
        comparison = f"under {request.path.name if request.path else 'a plan'}"
        # The mask knows better than the widths: zeroing keeps them, and fusing merges layers.
        removed = {layer.name for layer in report.layers if layer.fate == "removed"}
        units = {layer: coupling.outputs_of(layer) for layer in coupling.layers if layer.name not in removed}
        kept = {layer.name: layer.width if own is None else int(keep[own].sum()) for layer, own in units.items()}
        if compiled.lock.stages:  # The mask covers only the first stage.
            kept |= {
                each.name: each.figures.width for each in report.layers if each.name in kept and each.figures.width
            }
    else:
        coupling = couple(report.traced, Options(whole_groups=True))
        comparison = f"against {Path(baseline.graph.place).name}" if baseline else ""
        paired = (layer for layer in report.layers if layer.baseline and layer.baseline.width)
        kept = {layer.name: layer.figures.width for layer in paired if layer.figures.width}
    chosen = compiled.lock.branches if compiled else {}
    explanation = explain_coupling(coupling, {layer.name for layer in coupling.layers}, {})
    held: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reasons in explanation.fixed.items():
        for reason in reasons:
            held[reason.text][name] += [reason.node] if reason.node else []
    fixed = [Fixed(why, _HOLDERS.get(why, "node"), dict(layers)) for why, layers in held.items()]
    return Findings(
        title=Path(report.model).name,
        comparison=comparison,
        kept=kept,
        modules=(_gates(baseline, chosen) if baseline else []) or _gates(report.traced, chosen),
        fixed=sorted(fixed, key=lambda each: -len(each.layers)),
        fixed_channels={name: explanation.fixed_channels.get(name, "all channels") for name in explanation.fixed},
        prunable_flops=explanation.prunable_flops,
    )


def _gates(traced: Traced, chosen: Mapping[str, str]) -> list[Gates]:
    modules = find_modules(traced)
    names = {row.node: row.name for row in count(traced).rows} if modules else {}
    return [
        Gates(each.name, each.gates, chosen.get(each.name), [names[node] for node in each.nodes if node in names])
        for each in modules
    ]
