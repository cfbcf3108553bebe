"""Writing an LSTM with int8 weights.

The runtime's operator computes one range over the whole batch: for the input, and at each step for the hidden state.
So that no row depends on another, both ranges are pinned. The input is quantized beforehand, shifted to start at zero,
and gets a constant channel at the top of its range. The state gets two saturated units. No weight reads any of these.
"""

from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.passes.int8.builder import QdqBuilder
from planc.passes.int8.ranges import LEVELS, Quantizer

GATE_COUNT = 4
SATURATION = 20.0
"""Sigmoid and Tanh are 1 in float32 at this input."""
PINNING_BIAS = SATURATION * np.array([[1, 1], [1, 1], [1, 1], [1, -1]])
"""[gates, units], in ONNX's gate order i, o, f, c. From a zero state, these units are ±tanh(t) at step t, which no
other unit can exceed."""
PINNING_UNITS = PINNING_BIAS.shape[1]
BIAS_PORT, LENGTHS_PORT, HIDDEN_PORT, CELL_PORT = 3, 4, 5, 6


class _Matrix(NamedTuple):
    quantized: Array
    """[directions, inputs, gates × units]."""
    scale: Array
    zero_point: Array


def write_lstm(builder: QdqBuilder, layer: Layer, operator: str, *, per_tensor: bool) -> None:
    """With `per_tensor`, the recurrent weight has one scale for each direction."""
    node, editor, traced, hidden_size = layer.node, builder.editor, builder.traced, layer.width
    quantizer = builder.fit_quantizer(builder.statistics.get(layer.data))
    input_matrix = _quantize_matrix(builder, node.input(1), 1, per_tensor=False)
    recurrent_matrix = _quantize_matrix(builder, node.input(2), PINNING_UNITS, per_tensor=per_tensor)
    input_operands, recurrent_operands = (
        [editor.constant(part, f"{name}_{role}") for role, part in matrix._asdict().items()]
        for name, matrix in ((node.input(1), input_matrix), (node.input(2), recurrent_matrix))
    )
    inputs = [
        _insert_pinned_input(builder, layer, quantizer),
        input_operands[0],
        recurrent_operands[0],
        editor.constant(_compute_bias(builder, layer, input_matrix, quantizer), f"{layer.name}.bias"),
        node.input(LENGTHS_PORT),
        _insert_pinned_state(builder, node, node.input(HIDDEN_PORT), 1),
        _insert_pinned_state(builder, node, node.input(CELL_PORT), SATURATION),
        "",
        *input_operands[1:],
        *recurrent_operands[1:],
    ]
    domain, _, op_type = operator.rpartition(".")
    attributes = {"hidden_size": hidden_size + PINNING_UNITS, "direction": node.get("direction", "forward")}
    outputs = [name if traced.graph.users.get(name) or name in traced.graph.outputs else "" for name in node.outputs]
    editor.replace(node, op_type, inputs, outputs, domain=domain, **attributes)
    bounds = [editor.constant(np.array([value], np.int64), f"{layer.name}.slice") for value in (0, hidden_size, -1)]
    for port, name in enumerate(outputs):
        if name:
            editor.insert_after(node, "Slice", [editor.rename_output(node, port), *bounds], name)


def _quantize_matrix(builder: QdqBuilder, name: str, added_inputs: int, *, per_tensor: bool) -> _Matrix:
    weight = builder.traced.floats(name, np.float32)
    by_gate = weight.reshape(len(weight), GATE_COUNT, -1, weight.shape[2])
    padded = np.pad(by_gate, [(0, 0), (0, 0), (0, PINNING_UNITS), (0, added_inputs)])
    matrix = padded.reshape(len(weight), -1, padded.shape[3])
    magnitudes = np.abs(matrix).max(axis=(1, 2) if per_tensor else 2)
    scales = np.maximum(magnitudes / builder.spec.weight_limit, np.float32(1e-12))
    values = np.ascontiguousarray(np.round(matrix / scales.reshape(len(matrix), -1, 1)).swapaxes(1, 2), np.int8)
    return _Matrix(values, scales, np.zeros(scales.shape, np.int8))


def _compute_bias(builder: QdqBuilder, layer: Layer, input_matrix: _Matrix, quantizer: Quantizer) -> Array:
    """Return the operator's two biases: the sum of the original's, and the correction for the shifted input."""
    bias = np.zeros((layer.weight_shape[0], GATE_COUNT, layer.width + PINNING_UNITS))
    if name := layer.node.input(BIAS_PORT):
        bias[..., : layer.width] = builder.traced.floats(name).reshape(len(bias), 2, GATE_COUNT, -1).sum(axis=1)
    bias[..., layer.width :] = PINNING_BIAS
    correction = quantizer.bounds[0] * input_matrix.scale * input_matrix.quantized.sum(axis=1)
    return np.concatenate([bias.reshape(len(bias), -1), correction], axis=1).astype(np.float32)


def _insert_pinned_input(builder: QdqBuilder, layer: Layer, quantizer: Quantizer) -> str:
    node, name, editor = layer.node, layer.data, builder.editor
    quantized = editor.insert(node, "QuantizeLinear", [name, *builder.get_operands(name, quantizer)])
    pinned = _append_channel(builder, node, quantized, builder.to_activation_type(LEVELS))
    shifted = builder.get_operands(f"{name}_shifted", Quantizer(quantizer.scale, zero_point=0))
    return editor.insert(node, "DequantizeLinear", [pinned, *shifted])


def _insert_pinned_state(builder: QdqBuilder, node: Node, name: str, magnitude: float) -> str:
    """An initial state of zeros is omitted, since that is the default."""
    if not name or ((state := builder.traced.value(name)) is not None and not state.any()):
        return ""
    for value in (magnitude, -magnitude):
        name = _append_channel(builder, node, name, np.array(value, np.float32))
    return name


def _append_channel(builder: QdqBuilder, reader: Node, name: str, value: Array) -> str:
    """Append a constant channel to the last axis of a tensor of rank 3."""
    pads = builder.editor.constant(np.array([0, 0, 0, 0, 0, 1], np.int64), "one_channel")
    return builder.editor.insert(reader, "Pad", [name, pads, builder.editor.constant(value, f"{name}_bound")])
