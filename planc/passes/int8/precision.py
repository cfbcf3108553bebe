"""A way to quantize a model that also applies to any cut of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from planc.formats.agreement import Agreement
from planc.formats.cuts import FloatReason, Int8
from planc.graph.names import COLUMNS
from planc.graph.trace import Traced
from planc.measure.agreement import Assessment
from planc.measure.prices import layer_key
from planc.passes.int8.layers import quantizable
from planc.targets import get_quantization_spec


@dataclass(frozen=True)
class Precision:
    template: Int8
    """The lock's section, with `layer_key` for each layer name, since cuts renumber the names."""
    milliseconds: float
    """Predicted, for the uncut model."""
    assessment: Assessment
    """Of the uncut model."""

    @property
    def floats(self) -> frozenset[str]:
        return frozenset(self.template.floats)

    @property
    def agreement(self) -> Agreement:
        return self.assessment.agreement

    @property
    def proxy_loss(self) -> float:
        return self.assessment.proxy_loss

    @property
    def is_candidate(self) -> bool:
        """False for the dynamic baseline, whose ranges span the batch and make its rows depend on each other."""
        return self.template.baseline != "dynamic"

    def section(self, model: Traced) -> Int8:
        return resolve_template(self.template, model)


def exclude_layers(template: Int8, reasons: Mapping[str, FloatReason]) -> Int8:
    return template.model_copy(update={"floats": list(reasons), "reasons": dict(reasons)})


def resolve_template(template: Int8, model: Traced) -> Int8:
    """Replace the layer keys in `template` by the layer names of `model`."""
    layers = quantizable(model, get_quantization_spec(template.scheme))
    keys = {layer.name: layer_key(model, layer.node) for layer in layers}
    # The first factor of a split kernel follows the second, which has the kernel's key.
    reader_keys = {layer.data: keys[layer.name] for layer in layers}
    keys |= {
        layer.name: reader_keys[layer.output]
        for layer in layers
        if layer.name.endswith(COLUMNS) and layer.output in reader_keys
    }
    reasons = {name: template.reasons[key] for name, key in keys.items() if key in template.reasons}
    fields: dict[str, list[str]] = {
        field: [name for name, key in keys.items() if key in getattr(template, field) and name not in reasons]
        for field in ("smoothed", "static")
        if field in template.model_fields_set
    }
    return exclude_layers(template.model_copy(update=fields), reasons)
