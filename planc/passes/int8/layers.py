"""The layers that have an integer kernel."""

import numpy as np

from planc.base.memo import memoize
from planc.graph.layers import Layer, find_all_layers
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import output_bias, writable
from planc.graph.trace import Traced
from planc.passes.int8.float16 import can_convert_to_float32
from planc.targets import TARGETS
from planc.targets.quantization import QuantizationSpec

DEFAULT_SPEC = TARGETS["onnxruntime-x86"].quantization
_LSTM_ACTIVATIONS = (b"Sigmoid", b"Tanh", b"Tanh")
_PEEPHOLE_PORT = 7


def quantizable(traced: Traced, spec: QuantizationSpec = DEFAULT_SPEC) -> list[Layer]:
    """Return the layers that the scheme can quantize, in graph order."""
    return memoize(
        traced,
        ("quantizable", spec),
        lambda: [layer for layer in find_all_layers(traced) if not explain_unsupported(traced, layer, spec)],
    )


def find_matrix_products(traced: Traced, spec: QuantizationSpec) -> list[Layer]:
    return [layer for layer in quantizable(traced, spec) if has(layer.node.op, Trait.MULTIPLIES)]


def is_convolution(layer: Layer) -> bool:
    return has(layer.node.op, Trait.CONVOLVES)


def find_post_processing(traced: Traced) -> set[Node]:
    """Return the nodes that feed no learned layer, such as a detector's box decoding.

    A layer that reads a Softmax computes an expectation, and is among them.
    """
    graph, probabilities = traced.graph, set[str]()
    for node in graph.nodes:
        if node.op == "Softmax" or (has(node.op, Trait.MOVES) and node.input(0) in probabilities):
            probabilities.update(node.outputs)
    needed = {layer.output for layer in find_all_layers(traced) if layer.data not in probabilities}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
    return {node for node in graph.nodes if needed.isdisjoint(node.outputs)}


def explain_unsupported(traced: Traced, layer: Layer, spec: QuantizationSpec) -> str | None:
    """Return why the scheme cannot quantize `layer`, or None if it can."""
    node, weight_type = layer.node, traced.dtype(layer.weight).name
    if node.op not in ("Conv", "Gemm", "MatMul") and not (node.op == "LSTM" and spec.lstm_operator):
        return f"{node.op} has no int8 form for this target"
    if layer.output in traced.known:
        return "its input is constant"
    if layer.data_port or node.get("transA") or (spec.avoids_float_gemm and traced.rank(layer.data) == 1):
        return "its operands are not a batch of rows times a weight"
    if weight_type not in spec.source_types:
        return f"its weight is {weight_type}"
    if weight_type == "float16" and not can_convert_to_float32(traced):
        return "it is float16 in a model with subgraphs or functions"
    parameters = node.inputs[1 : 4 if node.op == "LSTM" else 3]
    if not all(writable(traced, name) for name in parameters if name):
        return "its parameters are already quantized, or are not constant"
    if node.op != "LSTM":
        return "its bias is not one value for each channel" if np.isnan(output_bias(traced, layer)).any() else None
    activations = tuple(node.get("activations", ()))
    is_standard = activations == _LSTM_ACTIVATIONS * (len(activations) // 3) and not node.input(_PEEPHOLE_PORT)
    if not is_standard or any(node.get(key) for key in ("layout", "clip", "input_forget")):
        return "it has peepholes, or non-default activations, layout, clip or input_forget"
    return None
