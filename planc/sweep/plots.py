"""The analyses as figures. It needs the extra `plots`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from planc.base.text import printable
from planc.sweep.analysis import Comparison, Study
from planc.sweep.results import STAGES, Policy

# Users' names are not mathematics, and the same results give the same file.
STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "planc", "svg.fonttype": "none", "font.size": 9}
MAX_LEVELS = 12


def write_plots(study: Study, unpruned: float, metric: str, folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for name, figure in _figures(study, unpruned, f"test {metric} (%)"):
            figure.savefig(folder / f"{name}.svg", format="svg", metadata={"Date": None})


def _figures(study: Study, unpruned: float, label: str) -> Iterator[tuple[str, Figure]]:
    for stage in study.stages:
        yield f"pairs-{stage}", _pairs(study, stage, unpruned, label)
        for role, field in (("distribution", study.roles.distribution), ("method", study.roles.method)):
            if comparisons := study.spreads(stage, field):
                yield f"{role}s-{stage}", _spreads(study, comparisons, f"Spread over {role}s, {STAGES[stage]}")
    if any(policy.latency_share is not None for policy in study.policies):
        yield "latency", _latency(study, unpruned, label)


def _panels(study: Study, title: str, label: str) -> tuple[Figure, dict[str, Axes]]:
    levels = list(study.levels())[:MAX_LEVELS]
    figure = Figure(figsize=(2 + 3.2 * len(levels), 3.4), layout="constrained")
    figure.suptitle(title)
    panels = dict(zip(levels, figure.subplots(1, len(levels), sharey=True, squeeze=False)[0], strict=True))
    for level, axes in panels.items():
        axes.set_title(printable(f"{study.roles.level or 'level'} {level}"))
    panels[levels[0]].set_ylabel(label)
    return figure, panels


def _legend(figure: Figure) -> None:
    entries = {name: mark for axes in figure.axes for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False)


def _method(study: Study, policy: Policy) -> str:
    return printable(study.name(policy, without=study.roles.distribution))


def _pairs(study: Study, stage: str, unpruned: float, label: str) -> Figure:
    """Points, not bars: the differences are too small for an axis that starts at zero."""
    figure, panels = _panels(study, f"Method and distribution, {STAGES[stage]} (± sd over seeds)", label)
    shapes = list(dict.fromkeys(policy.point.settings.get(study.roles.distribution) for policy in study.policies))
    methods = list(dict.fromkeys(_method(study, policy) for policy in study.policies))
    for level, axes in panels.items():
        for policy in study.levels()[level]:
            shape = policy.point.settings.get(study.roles.distribution)
            offset = 0.7 * ((shapes.index(shape) + 0.5) / len(shapes) - 0.5) if shape else 0
            axes.errorbar(
                methods.index(_method(study, policy)) + offset,
                policy.mean(stage),
                policy.deviation(stage),
                fmt="o" if shape else "D",
                color=f"C{shapes.index(shape)}" if shape else "black",
                label=printable(shape or ""),
            )
        axes.axhline(unpruned, color="grey", linestyle="--", label="unpruned")
        axes.set_xticks(range(len(methods)), methods, rotation=15)
    _legend(figure)
    return figure


def _spreads(study: Study, comparisons: Sequence[Comparison], title: str) -> Figure:
    figure, panels = _panels(study, title, "best minus worst (points)")
    for level, axes in panels.items():
        here = [comparison for comparison in comparisons if comparison.level == level]
        for position, comparison in enumerate(here):
            axes.bar(position, comparison.spread, color="C0", label="spread")
            if comparison.noise is not None:
                axes.hlines(comparison.noise, position - 0.4, position + 0.4, color="C3", label="noise of seeds")
        axes.set_xticks(range(len(here)), [printable(comparison.group) for comparison in here], rotation=15)
    _legend(figure)
    return figure


def _latency(study: Study, unpruned: float, label: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, stage = figure.subplots(), study.stages[-1]
    timed = [policy for policy in study.policies if policy.latency_share is not None]
    for method in dict.fromkeys(_method(study, policy) for policy in timed):
        chosen = [policy for policy in timed if _method(study, policy) == method]
        shares, scores = [policy.latency_share or 0 for policy in chosen], [policy.mean(stage) for policy in chosen]
        axes.plot(shares, scores, "D" if chosen[0].point.contender else "o", label=method)
    axes.plot(1, unpruned, "*", color="black", markersize=12, label="unpruned")
    axes.set(xlabel="measured time, as a share of the unpruned model's", ylabel=label, title=STAGES[stage].capitalize())
    _legend(figure)
    return figure
