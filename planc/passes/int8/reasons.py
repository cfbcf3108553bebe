"""The plan's `keep_float`, and the reason why each float layer is not quantized."""

from planc.base.errors import InputError, nearest
from planc.formats.cuts import FloatReason, Int8
from planc.graph.layers import find_all_layers
from planc.graph.names import matching
from planc.graph.trace import Traced
from planc.measure.prices import layer_key
from planc.passes.context import Context
from planc.passes.int8.layers import explain_unsupported
from planc.targets import get_quantization_spec

_DESCRIPTIONS: dict[FloatReason | None, str] = {
    "keep_float": "keep_float names it",
    "sensitive": "int8 loses too much accuracy here",
    "no_gain": "int8 gains no time here",
    None: "the lock lists it",
}


def find_kept_layers(context: Context, model: Traced) -> set[str]:
    """Return the `layer_key` of each layer that `keep_float` matches, by its name in `model` or in the original."""
    if not context.plan.keep_float:
        return set()
    tables = [
        {layer.name: layer_key(traced, layer.node) for layer in find_all_layers(traced)}
        for traced in (context.original, model)
    ]
    kept: set[str] = set()
    for pattern in context.plan.keep_float:
        if not (keys := [table[name] for table in tables for name in matching(pattern, table)]):
            fix = f"{nearest(pattern, tables[0])} `planc explain` lists them all."
            raise InputError(f"{context.request.place}: keep_float", f"{pattern!r} matches no layer", fix)
        kept.update(keys)
    return kept


def describe_precisions(model: Traced, section: Int8) -> dict[str, str]:
    """Return layer name → why it is float, for each layer of the float `model` that `section` does not quantize."""
    spec, descriptions = get_quantization_spec(section.scheme), {}
    for layer in find_all_layers(model):
        if layer.name in section.floats:
            descriptions[layer.name] = _DESCRIPTIONS[section.reasons.get(layer.name)]
        elif not section.baseline and (cause := explain_unsupported(model, layer, spec)):
            descriptions[layer.name] = cause
    return descriptions
