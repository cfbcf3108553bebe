"""Inserting QuantizeLinear, DequantizeLinear and quantized constants, in the types of a target."""

from collections.abc import Mapping

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.calibration.tensors import ActivationStatistics
from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.parameters import BIAS_PORT, bias_slot, stored_as, write
from planc.graph.trace import Traced
from planc.passes.int8.ranges import MIDPOINT, Quantizer, fit_quantizer
from planc.passes.int8.weights import QuantizedWeight, get_weight_limit, quantize_weight
from planc.targets.quantization import QuantizationSpec

Statistics = Mapping[str, ActivationStatistics]


class QdqBuilder:
    """Tensors without `statistics` get arbitrary ranges, and the same structure."""

    def __init__(self, traced: Traced, spec: QuantizationSpec, statistics: Statistics) -> None:
        self.traced, self.spec, self.statistics = traced, spec, statistics
        self.editor = Editor(traced.graph)
        self._constants: dict[object, str] = {}

    def fit_quantizer(self, statistics: ActivationStatistics | None, name: str | None = None) -> Quantizer:
        """With `name`, the error is measured after that tensor's activation function."""
        if statistics is None:
            return Quantizer()
        return memoize(statistics, (name, self.spec), lambda: fit_quantizer(self.traced, name, statistics, self.spec))

    def to_activation_type(self, quantized: Array | int) -> Array:
        """Convert values in 0..255 to the target's activation type."""
        offset = MIDPOINT if self.spec.activation_type == "int8" else 0
        return np.asarray(np.subtract(quantized, offset), self.spec.activation_type)

    def get_operands(self, name: str, quantizer: Quantizer) -> list[str]:
        """Return the scale and the zero point of the tensor `name`."""
        scale, zero_point = np.array(quantizer.scale, np.float32), self.to_activation_type(quantizer.zero_point)
        return [
            self._get_constant((name, quantizer, role), values, f"{name}_{role}")
            for role, values in (("scale", scale), ("zero_point", zero_point))
        ]

    def insert_round_trip(self, reader: Node, name: str, quantizer: Quantizer) -> str:
        """Quantize and dequantize `name` before `reader`, and return the result."""
        operands = self.get_operands(name, quantizer)
        quantized = self.editor.insert(reader, "QuantizeLinear", [name, *operands])
        return self.editor.insert(reader, "DequantizeLinear", [quantized, *operands])

    def quantize_weight(
        self,
        layer: Layer,
        statistics: ActivationStatistics | None,
        quantizer: Quantizer | None,
        factors: Array | None = None,
    ) -> QuantizedWeight:
        """The result is memoized, since the sensitivity probes quantize each layer many times."""
        limit = get_weight_limit(layer, self.spec)
        return memoize(
            statistics or layer,
            (layer, limit, quantizer, factors is None),
            lambda: quantize_weight(self.traced, layer, limit, statistics, quantizer, factors),
        )

    def get_weight_operands(self, layer: Layer, values: Array, scales: Array) -> list[str]:
        """Layers that share a weight still share it if they round it alike."""
        name = self.traced.graph.source(stored_as(self.traced, layer.weight))
        parts = (("quantized", values), ("scale", scales), ("zero_point", np.zeros(len(scales), np.int8)))
        key = (name, values.shape, values[:1].tobytes(), scales.tobytes())
        return [self._get_constant((key, role), np.ascontiguousarray(part), f"{name}_{role}") for role, part in parts]

    def insert_weight(self, layer: Layer, weight: QuantizedWeight) -> str:
        operands = self.get_weight_operands(layer, weight.values, weight.scales)
        return self.editor.insert(layer.node, "DequantizeLinear", operands, axis=layer.filter_axis)

    def set_parameters(self, layer: Layer, weight: QuantizedWeight, input_quantizer: Quantizer) -> None:
        """Give a Conv or a Gemm its quantized weight and its corrected bias."""
        node, editor = layer.node, self.editor
        editor.set_input(node, 1, self.insert_weight(layer, weight))
        if self.spec.integer_bias:
            scales = weight.scales * np.float32(input_quantizer.scale)
            values = np.round(weight.bias / scales).clip(1 - 2**31, 2**31 - 1).astype(np.int32)
            parts = (("quantized", values), ("scale", scales))
            operands = [editor.constant(part, f"{layer.name}.bias_{role}") for role, part in parts]
            bias = editor.insert(node, "DequantizeLinear", operands, axis=0)
        else:
            bias = editor.constant(weight.bias.astype(np.float32), f"{layer.name}.bias")
        editor.set_input(node, BIAS_PORT, bias)
        for key in ("alpha", "beta"):
            editor.set_attribute(node, key, None)

    def correct_following_bias(self, layer: Layer, weight: QuantizedWeight, min_rank: int = 0) -> None:
        """Apply the bias correction of a MatMul to the node that follows it, if that has a bias."""
        if slot := bias_slot(self.traced, layer):
            owner, port, factor = slot
            bias = self.traced.floats(owner.inputs[port])
            corrected = bias + weight.bias.reshape(bias.shape) / factor
            write(self.editor, self.traced, owner, port, np.array(corrected, ndmin=min_rank * (owner.op == "Add")))

    def _get_constant(self, key: object, values: Array, name: str) -> str:
        if key not in self._constants:
            self._constants[key] = self.editor.constant(values, name)
        return self._constants[key]
