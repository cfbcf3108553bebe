"""Quantization-aware training: float weights stand behind the integer ones, and the scales stay fixed."""

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.layers import find_layers
from planc.graph.model import Node
from planc.graph.trace import Traced
from planc.graph.weights import along
from planc.passes.distill.operands import get_operand_key

MAX_OFFSET = 0.45
"""Latent weights start anywhere within this distance of their integer. From its center, none would move for long."""


def find_quantized_weights(model: Traced) -> list[Node]:
    """Return the DequantizeLinear nodes of the weights and biases that are symmetric, per tensor or per channel."""
    graph = model.graph
    operands = (name for layer in find_layers(model) if layer.plain for name in layer.node.inputs)
    nodes = dict.fromkeys(graph.producer.get(name) for name in operands if model.is_constant(name))
    return [
        node
        for node in nodes
        if node
        and node.op == "DequantizeLinear"
        and model.dtype(node.input(0)) in (np.int8, np.int32)
        and model.rank(node.input(1)) <= 1
        and not (node.input(2) and model.floats(node.input(2)).any())
    ]


class LatentWeights:
    def __init__(self, model: Traced) -> None:
        self._model, self._nodes = model, find_quantized_weights(model)

    def edit_graph(self, editor: Editor) -> None:
        generator = np.random.default_rng(0)
        for index, node in enumerate(self._nodes):
            values = self._model.floats(node.input(0), np.float32)
            offsets = generator.uniform(-MAX_OFFSET, MAX_OFFSET, values.shape).astype(np.float32)
            latent = editor.constant((values + offsets) * self._get_scales(node), f"latent_weights.{index}")
            if self._model.dtype(node.input(0)) == np.int32:
                editor.replace(node, "Identity", [latent])
                continue
            zero_point = editor.constant(np.zeros(self._model[node.input(1)] or (), np.int8), f"{latent}_zero_point")
            quantized = editor.insert(node, "QuantizeLinear", [latent, node.input(1), zero_point], **node.attributes)
            editor.set_input(node, 0, quantized)

    def read_operands(self, trained: Traced) -> dict[str, Array]:
        """No value exceeds the largest of its tensor so far, since the target may allow only 7 bits."""
        operands = {}
        for index, node in enumerate(self._nodes):
            is_bias = self._model.dtype(node.input(0)) == np.int32
            limit = 2**31 - 1 if is_bias else np.abs(self._model.floats(node.input(0), np.float32)).max()
            latent = trained.floats(f"latent_weights.{index}")
            operands[get_operand_key(node, 0)] = np.round(latent / self._get_scales(node)).clip(-limit, limit)
        return operands

    def _get_scales(self, node: Node) -> Array:
        scales, rank = self._model.floats(node.input(1), np.float32), self._model.rank(node.input(0))
        return scales.reshape(()) if scales.size == 1 else along(scales, node.get("axis", 1), rank)
