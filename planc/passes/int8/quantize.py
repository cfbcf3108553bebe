"""Building the int8 model from a float model and the lock's section."""

from dataclasses import dataclass

import numpy as np

from planc.base.memo import memoize
from planc.calibration.tensors import observe
from planc.data.dataset import Dataset
from planc.formats.cuts import Int8
from planc.graph.model import Graph
from planc.graph.trace import Traced
from planc.passes.int8.baseline import quantize_with_onnxruntime
from planc.passes.int8.builder import Statistics
from planc.passes.int8.equalizing import equalize_channels
from planc.passes.int8.float16 import convert_to_float32
from planc.passes.int8.layers import is_convolution, quantizable
from planc.passes.int8.refitting import refit_to_rounding
from planc.passes.int8.region import find_region, get_data_inputs
from planc.passes.int8.writing import write_int8
from planc.passes.opsets import at_opset
from planc.targets import get_quantization_spec
from planc.targets.quantization import QuantizationSpec

PER_CHANNEL_OPSET, DYNAMIC_QUANTIZE_OPSET = 13, 11
CALIBRATION_SAMPLES = 48


@dataclass(frozen=True)
class CalibratedModel:
    model: Traced
    """Equivalent to the float model, in the form that is quantized."""
    statistics: Statistics


def quantize(traced: Traced, section: Int8, dataset: Dataset | None) -> Graph:
    """Without a `dataset`, the result has its final structure and speed, but arbitrary ranges."""
    model = prepare_model(traced, section)
    if not (dataset and (section.refit or section.baseline)):
        return _build_graph(model, section, dataset)
    # These take seconds, and a precision is built again after it is assessed.
    return memoize(model, (section.model_dump_json(), dataset), lambda: _build_graph(model, section, dataset))


def _build_graph(traced: Traced, section: Int8, dataset: Dataset | None) -> Graph:
    spec = get_quantization_spec(section.scheme)
    if section.baseline:
        return quantize_with_onnxruntime(traced, section.baseline, spec, dataset, section.floats)
    calibrated = calibrate_model(traced, section, dataset)
    model, statistics = calibrated.model, calibrated.statistics
    if section.refit and dataset:
        other_layers = [layer.name for layer in quantizable(model, spec) if not is_convolution(layer)]
        region = find_region(model, [*section.floats, *other_layers], spec)
        rounded = write_int8(model, region, section, statistics, weights=False)
        model = refit_to_rounding(model, rounded, region.layers, dataset)
    return write_int8(model, find_region(model, section.floats, spec), section, statistics)


def get_required_opset(traced: Traced, section: Int8) -> int:
    spec = get_quantization_spec(section.scheme)
    is_dynamic = spec.dynamic_range == "tensor" and section.activations == "dynamic"
    has_convolutions = any(map(is_convolution, quantizable(traced, spec)))
    return DYNAMIC_QUANTIZE_OPSET if is_dynamic and not has_convolutions else PER_CHANNEL_OPSET


def prepare_model(traced: Traced, section: Int8) -> Traced:
    """Return the model in float32, at the opset that `section` needs."""
    model = at_opset(traced, get_required_opset(traced, section))
    layers = quantizable(model, get_quantization_spec(section.scheme))
    if any(model.dtype(layer.weight) == np.float16 for layer in layers):
        return memoize(model, convert_to_float32, lambda: convert_to_float32(model))
    return model


def calibrate_model(traced: Traced, section: Int8, dataset: Dataset | None) -> CalibratedModel:
    """The result is memoized on the model, and serves any choice of float layers."""
    spec, model = get_quantization_spec(section.scheme), prepare_model(traced, section)
    if not dataset:
        return CalibratedModel(model, {})

    def calibrate() -> CalibratedModel:
        statistics = observe(model, _find_channel_axes(model, spec), dataset, CALIBRATION_SAMPLES)
        return CalibratedModel(*equalize_channels(model, statistics, spec))

    return memoize(model, (spec, dataset), calibrate)


def _find_channel_axes(traced: Traced, spec: QuantizationSpec) -> dict[str, int]:
    """Return the channel axis of each tensor that any choice of float layers can quantize."""
    region = find_region(traced, (), spec)
    absorbed = {node.input(0) for node in region.absorbed}
    names = [
        name
        for node in traced.graph.nodes
        if node in region.nodes or node in region.quantized_ports
        for name in (*get_data_inputs(node), *(node.outputs if node in region.nodes else ()))
        if name not in absorbed and not traced.is_constant(name)
    ]
    axes = {name: 1 if traced.rank(name) > 1 else 0 for name in names}
    return axes | {layer.data: layer.input_axis for layer in region.layers}
