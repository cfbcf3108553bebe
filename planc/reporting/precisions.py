"""The precision that each layer runs in, and why a layer is float.

The precision is read from the graph, so it also holds for a model that another tool quantized.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from planc.base.errors import InputError
from planc.formats.cuts import Int8
from planc.formats.lock import lock_path, read_request
from planc.graph.load import Loaded
from planc.graph.trace import Traced
from planc.measure.counts import Row
from planc.measure.predicted import runs_in_int8

Precision = Literal["int8", "float"]


@dataclass(frozen=True)
class LayerPrecision:
    precision: Precision
    reason: str | None = None
    """Why the layer is float. None in a float model, for a layer that could be quantized."""


def find_precisions(
    traced: Traced, rows: list[Row], section: Int8 | None, *, explain_float_model: bool = False
) -> dict[str, LayerPrecision]:
    """Return the precision of each row that has MACs, by name. `section` is that of the lock that made the model.

    A model without int8 layers gets reasons only with `explain_float_model`.
    """
    layers = [row for row in rows if row.macs]
    quantized = {row.name for row in layers if runs_in_int8(traced, row.node)}
    if not (quantized or explain_float_model):
        return {row.name: LayerPrecision("float") for row in layers}
    from planc.passes.int8.reasons import describe_precisions  # Slow to import.

    reasons = describe_precisions(traced, section or Int8(activations="static"))
    unknown = "the quantizer left it" if section else "no lock records why" if quantized else None
    return {
        row.name: LayerPrecision("int8")
        if row.name in quantized
        else LayerPrecision("float", reasons.get(row.name, unknown) if row.width else "it has no constant weight")
        for row in layers
    }


def read_adjacent_int8_section(model: Loaded) -> Int8 | None:
    """Return the `int8` section of the lock that `apply` wrote beside the model's file, if there is one."""
    with suppress(InputError):
        if model.files and (lock := read_request(lock_path(model.files[0])).lock):
            return lock.int8
    return None


def group_float_layers(precisions: Mapping[str, LayerPrecision]) -> dict[str, list[str]]:
    """Return reason → the names of the layers that are float for that reason."""
    groups = defaultdict(list)
    for name, entry in precisions.items():
        if entry.reason:
            groups[entry.reason].append(name)
    return dict(groups)
