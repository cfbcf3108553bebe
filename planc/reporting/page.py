"""The HTML report: the data that its scripts draw."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.graph.names import COLUMNS
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.measure.kernels import time_layers
from planc.reporting.conditions import list_conditions
from planc.reporting.content import Content, scales_of
from planc.reporting.findings import findings
from planc.reporting.frontier import FrontierView
from planc.reporting.shell import html_page
from planc.runtime.runner import open_runner

HISTOGRAM_BINS = 50
HISTOGRAM_PERCENTILE = 99.5
"""A few outliers would squeeze all other channels into one bin, so the last bin takes those above this."""
LEAST_EXPONENT = -8
"""Where a logarithmic axis puts a scale of zero."""
_SCRIPTS = ("layers.js", "cost.js", "channels.js", "tables.js", "main.js")


def page(report: Content, *, measure: bool) -> str:
    channels = report.compiled.channels if report.compiled else None
    # A plan ranks the scales that are left once the branches are chosen.
    ranked = channels.coupling.traced if channels else report.traced_baseline
    sides = {"before": ranked, "after": report.traced}
    threshold = channels.threshold if channels else None
    scales = {side: _scales(traced, threshold) for side, traced in sides.items() if traced}
    found = findings(report)
    lock = report.compiled.request.lock if report.compiled else None
    max_drop = lock.plan.drop_limit if lock else None
    data = {
        **report.to_json(),
        **asdict(found),
        "frontier": report.search and FrontierView(report.search, report.agreement).create_page_data(max_drop),
        "conditions": list_conditions(lock, max_drop) if lock else [],
        "verdict": report.verdict(),
        "remarks": report.remarks(),
        "threshold": None if threshold is None else {"value": threshold, "text": f"{threshold:.4g}"},
        "scales": {side: each for side, each in scales.items() if each},
        **(_times(report) if measure else {"times": {}, "unmeasured": "Measuring was turned off."}),
    }
    return html_page(f"{found.title} {found.comparison}".strip(), "report.html", _SCRIPTS, data)


def _times(report: Content) -> dict[str, Any]:
    sides = {"before": report.traced_baseline, "after": report.traced}
    target = report.compiled.request.plan.target if report.compiled else None
    try:
        runner = open_runner(target) if target == "openvino" else None
        measured = {side: time_layers(traced, runner) for side, traced in sides.items() if traced}
    except InputError as error:
        reason = f"{error.place}: {error.cause}"
        note(f"Time was not measured. {reason}")
        return {"times": {}, "unmeasured": reason}
    times = {side: {**asdict(each), "total": each.total} for side, each in measured.items()}
    by_layer = times["after"]["layers"]
    for name in (layer.name for layer in report.layers if layer.rank):
        by_layer[name] = by_layer.get(name, 0) + by_layer.pop(name + COLUMNS, 0)
    return {"times": times, "runtime": "OpenVINO" if runner else "ONNX Runtime"}


def _scales(traced: Traced, threshold: float | None) -> dict[str, Any] | None:
    """Each BatchNorm's least |γ|, quartiles and largest, and histograms over all channels."""
    rows = {row.node.output: row for row in count(traced).rows}
    found = [(row, values) for row in rows.values() if (values := scales_of(traced, row.node)) is not None]
    if not found:
        return None
    pooled = np.concatenate([values for _, values in found]).astype(np.float64)
    # The axes reach the threshold, also where no channel is near it.
    top = max(float(np.percentile(pooled, HISTOGRAM_PERCENTILE)), threshold or 0) or 1.0
    exponents = _exponents(pooled)
    span = _exponents(np.append(pooled, [] if threshold is None else threshold))
    return {
        "layers": [
            {
                "name": row.name,
                "layers": [rows[name].name for name in row.node.inputs if name in rows],
                "box": np.percentile(values, [0, 25, 50, 75, 100]).tolist(),
            }
            for row, values in found
        ],
        "linear": _histogram(pooled, 0, top),
        "logarithmic": _histogram(exponents, math.floor(span.min()), math.floor(span.max()) + 1),
    }


def _exponents(scales: Array) -> Array:
    exponents: Array = np.log10(np.maximum(scales, 10.0**LEAST_EXPONENT))
    return exponents


def _histogram(values: Array, low: float, high: float) -> dict[str, Any]:
    counts, _ = np.histogram(np.minimum(values, high), HISTOGRAM_BINS, (low, high))
    return {"low": low, "high": high, "counts": counts.tolist()}
