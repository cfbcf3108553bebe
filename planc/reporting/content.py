"""What a report holds: every parameter and FLOP of a model, alone, under a plan, or beside another model."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from planc.base.arrays import Array
from planc.base.text import quantity, share
from planc.formats.agreement import Agreement
from planc.formats.cuts import Int8
from planc.formats.lock import Totals
from planc.formats.search import Search
from planc.graph.layers import is_batch_norm
from planc.graph.model import Node
from planc.graph.names import COLUMNS
from planc.graph.trace import Traced
from planc.measure.counts import Row
from planc.reporting.fates import Fate, fates_of_missing
from planc.reporting.precisions import LayerPrecision, Precision, find_precisions, group_float_layers
from planc.reporting.totals import MEASURES, size_text, totals_cells
from planc.reporting.verdict import verdict
from planc.runtime.feeds import shape_text

if TYPE_CHECKING:
    from planc.compiler.driver import Compiled

PREVIEW = "This is a preview: the plan has not been applied, so no weights are refitted and the drop is not measured."
MAX_NAMED_LAYERS = 4
NOT_COMPARED = "Accuracy is not compared here: planc eval --against measures the drop."


@dataclass(frozen=True)
class Figures:
    width: int | None = None
    """The output channels of a convolution or a matrix product."""
    params: int = 0
    macs: int = 0
    flops: int = 0


@dataclass(frozen=True)
class Scales:
    """|γ| of a BatchNorm."""

    min: float
    median: float
    max: float


@dataclass(frozen=True)
class LayerReport:
    name: str
    op: str
    figures: Figures
    baseline: Figures | None
    bn_scale: Scales | None = None
    fate: Fate | None = None
    precision: Precision | None = None
    precision_reason: str | None = None
    """Why the layer is float, in a model that is quantized."""
    rank: int | None = None
    """Of a kernel that was split: the channels between its two factors. The figures are those of both."""


@dataclass(frozen=True)
class Content:
    """`baseline` is the model before the plan, or the model that it is held against."""

    model: str
    shapes: dict[str, tuple[int, ...]]
    totals: Totals
    baseline: Totals | None
    layers: list[LayerReport]
    uncounted: dict[str, int]
    notes: list[str]
    file_bytes: int
    """With any external data. Under a plan: what would be written."""
    baseline_file_bytes: int | None
    traced: Traced = field(repr=False)
    compiled: "Compiled | None" = field(default=None, repr=False)
    traced_baseline: Traced | None = field(default=None, repr=False)

    @property
    def preview(self) -> bool:
        """Whether this shows a plan that has not been applied. A lock has been."""
        return bool(self.compiled and not self.compiled.request.lock)

    @property
    def agreement(self) -> Agreement | None:
        """What `apply` measured when it wrote the lock."""
        return lock.agreement if self.compiled and (lock := self.compiled.request.lock) else None

    @property
    def search(self) -> Search | None:
        return lock.search if self.compiled and (lock := self.compiled.request.lock) else None

    @property
    def cuts(self) -> list[str]:
        return self.compiled.lock.cuts() if self.compiled else []

    @property
    def total(self) -> LayerReport:
        return LayerReport("total", "", _total(self.totals), _total(self.baseline) if self.baseline else None)

    def to_json(self) -> dict[str, Any]:
        def layer_json(layer: LayerReport) -> dict[str, Any]:
            parts = {"baseline": layer.baseline, "bn_scale": layer.bn_scale}
            extras = {key: _present(asdict(part)) for key, part in parts.items() if part}
            marks = {key: getattr(layer, key) for key in ("fate", "precision", "precision_reason", "rank")}
            return _present({"name": layer.name, "op": layer.op, **asdict(layer.figures), **marks, **extras})

        counts = {
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "totals": self.totals.model_dump(),
            "baseline": self.baseline and self.baseline.model_dump(),
            "file_bytes": self.file_bytes,
            "baseline_file_bytes": self.baseline_file_bytes,
            "layers": [layer_json(layer) for layer in self.layers],
            "uncounted": self.uncounted,
            "notes": self.notes,
        }
        outcome = {
            "preview": self.preview,
            "cuts": self.cuts,
            "agreement": self.agreement and self.agreement.model_dump(mode="json"),
            "search": self.search and self.search.model_dump(mode="json"),
        }
        return _present(counts) | (outcome if self.compiled else {})

    def totals_cells(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the table of totals."""
        size = size_text(self.file_bytes)
        if not (self.baseline and self.baseline_file_bytes):
            rows = [[label, quantity(getattr(self.totals, key))] for key, label in MEASURES.items()]
            return ["", "total"], [*rows, ["File size", size]]
        header, rows = totals_cells(self.baseline, self.totals)
        before = self.baseline_file_bytes
        return header, [*rows, ["File size", size_text(before), size, share(self.file_bytes, before)]]

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the table of layers, with the total last."""
        scaled = any(layer.bn_scale for layer in self.layers)
        header = [
            "layer",
            "op",
            "width",
            "params",
            "MACs",
            "FLOPs",
            *(["kept"] if self.baseline else ["median |γ|"] * scaled),
        ]
        rows = []
        for layer in (*self.layers, self.total):
            now, old = layer.figures, layer.baseline
            width = (
                f"{now.width or 0}/{old.width}" if old and old.width not in (None, now.width) else str(now.width or "")
            )
            kept = old and (share(now.flops, old.flops) if old.flops else share(now.params, old.params))
            last = kept or (f"{layer.bn_scale.median:.3g}" if layer.bn_scale else "")
            op = _short(layer.op) + " split" * bool(layer.rank) + " int8" * (layer.fate == "int8")
            if layer.fate in ("fused", "removed"):
                width, last = "", layer.fate
            elif old == Figures() and layer.op:
                last = "added"
            counts = [quantity(value) if value else "" for value in (now.params, now.macs, now.flops)]
            rows.append([layer.name, op, width, *counts, last][: len(header)])
        return header, rows

    def remarks(self) -> list[str]:
        sizes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in self.shapes.items())
        uncounted = ", ".join(f"{op} ×{nodes}" for op, nodes in self.uncounted.items())
        return [f"Counted at {sizes}.", *([f"Arithmetic not counted: {uncounted}."] if uncounted else []), *self.notes]

    def verdict(self) -> list[str]:
        """What was cut, and last what is known about the damage. A model alone has neither."""
        lines = self._describe_float_layers()
        if not self.compiled:
            return [*lines, NOT_COMPARED] if self.baseline else lines
        lock = self.compiled.request.lock
        return lines + [f"Cuts: {'; '.join(self.cuts)}."] * bool(self.cuts) + (verdict(lock) if lock else [PREVIEW])

    def _describe_float_layers(self) -> list[str]:
        precisions = {layer.name: LayerPrecision("float", layer.precision_reason) for layer in self.layers}
        lines = []
        for reason, names in group_float_layers(precisions).items():
            more = f" and {len(names) - MAX_NAMED_LAYERS:,} more" * (len(names) > MAX_NAMED_LAYERS)
            lines.append(f"Float, since {reason}: {', '.join(names[:MAX_NAMED_LAYERS])}{more}.")
        return lines


def scales_of(traced: Traced, node: Node) -> Array | None:
    """|γ| of each channel, if the node is a BatchNorm."""
    if not is_batch_norm(traced.graph, node):
        return None
    scales: Array = np.abs(np.nan_to_num(traced.floats(node.inputs[1])))
    return scales.ravel()


def layer_reports(
    traced: Traced, rows: list[Row], baseline: Traced | None, before: list[Row], section: Int8 | None
) -> list[LayerReport]:
    """Layers are paired by name. One that only the baseline has is listed with zeros.

    `section` is the `int8` section of the lock that made `traced`, if that is known.
    """
    now, old = ({row.name: row for row in each} for each in (rows, before))
    fates = fates_of_missing(baseline, before, now) if baseline else {}
    precisions = find_precisions(traced, rows, section)
    fates |= {name: "int8" for name, entry in precisions.items() if entry.precision == "int8"}
    layers = {}
    for name in _merged(list(old), list(now)):
        row = now.get(name)
        values = scales_of(traced, row.node) if row else None
        scales = None if values is None else Scales(*np.percentile(values, [0, 50, 100]).tolist())
        earlier = _figures(old.get(name)) if baseline else None
        layer = LayerReport(name, (row or old[name]).node.op, _figures(row), earlier, scales, fates.get(name))
        if entry := precisions.get(name):
            layer = replace(layer, precision=entry.precision, precision_reason=entry.reason)
        layers[name] = layer
    for name in old:
        if name in now and name + COLUMNS in now and name + COLUMNS not in old:
            layers[name] = _merge_factors(layers.pop(name + COLUMNS), layers[name])
    return list(layers.values())


def _merge_factors(first: LayerReport, second: LayerReport) -> LayerReport:
    """Return the two factors of a split kernel as one layer, which is float if either factor is."""
    totals = {key: getattr(first.figures, key) + getattr(second.figures, key) for key in Totals.model_fields}
    wider = first if first.precision == "float" and second.precision == "int8" else second
    return replace(
        second,
        figures=replace(second.figures, **totals),
        rank=first.figures.width,
        fate=wider.fate,
        precision=wider.precision,
        precision_reason=wider.precision_reason,
    )


def _merged(old: list[str], new: list[str]) -> list[str]:
    """The old order, with each added name before the one that it precedes in the new."""
    places = {name: (index, 0) for index, name in enumerate(old)}
    following = len(old)
    for distance, name in enumerate(reversed(new), 1):
        following, _ = places.setdefault(name, (following, -distance))
    return sorted(places, key=places.__getitem__)


def _figures(row: Row | None) -> Figures:
    return Figures(row.width, row.params, row.macs, row.flops) if row else Figures()


def _total(totals: Totals) -> Figures:
    return Figures(None, **totals.model_dump())


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _short(op: str) -> str:
    return op.replace("Normalization", "Norm").replace("Average", "Avg").replace("GlobalAvgPool", "GlobalAvg")
