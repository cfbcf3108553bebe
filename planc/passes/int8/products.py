"""Writing int8 matrix products.

A dynamic range covers one row, so that no output depends on another row of the batch or on padding: each row is
divided by its largest magnitude, multiplied as in the static case, and scaled back.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.calibration.tensors import ActivationStatistics
from planc.formats.cuts import Int8
from planc.graph.activations import response_curves
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.parameters import bias_slot
from planc.graph.weights import along
from planc.passes.int8.builder import QdqBuilder
from planc.passes.int8.ranges import Quantizer, cover_range
from planc.passes.int8.smoothing import compute_smoothing
from planc.passes.int8.weights import QuantizedWeight

MIN_ROW_RANGE = 1e-30
"""Prevents a division by zero in a row of zeros."""
AXES_INPUT_OPSET = 18


@dataclass(frozen=True)
class _Input:
    """The quantized input that all products of one tensor share."""

    tensors: list[str]
    """The dequantized tensor and any row ranges, or the three outputs of DynamicQuantizeLinear."""
    statistics: ActivationStatistics | None
    factors: Array | None
    quantizer: Quantizer | None
    """None for a dynamic range."""


class ProductWriter:
    def __init__(self, builder: QdqBuilder, section: Int8, products: Iterable[Layer]) -> None:
        self._builder, self._editor, self._section = builder, builder.editor, section
        self._inputs: dict[str, _Input] = {}
        self._readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in products:
            self._readers[layer.data].append(layer)
        self._channels_first: set[str] = set()
        """The tensors between two products that keep the layout of a convolution."""

    def write_product(self, layer: Layer) -> None:
        """Write a product whose input is float."""
        if layer.data not in self._inputs:
            self._inputs[layer.data] = self._quantize_input(layer)
        source = self._inputs[layer.data]
        weight = self._builder.quantize_weight(layer, source.statistics, source.quantizer, source.factors)
        if self._is_convolution(layer):
            self._write_convolution(layer, weight, source)
        elif source.quantizer:
            self.write_static_product(layer, source.tensors[0], weight, source.quantizer)
        elif self._builder.spec.dynamic_range == "row":
            self._write_row_scaled_product(layer, weight, *source.tensors)
        else:
            self._write_tensor_scaled_product(layer, weight, *source.tensors)

    def write_static_product(self, layer: Layer, data: str, weight: QuantizedWeight, quantizer: Quantizer) -> None:
        """`data` is the output of a DequantizeLinear with `quantizer`."""
        builder, node = self._builder, layer.node
        self._editor.set_input(node, 0, data)
        if node.op == "Gemm":
            builder.set_parameters(layer, weight, quantizer)
            return
        # The fusion that `avoids_float_gemm` names does not apply to a Gemm, nor to a bias of rank 3 or more.
        rank = builder.traced.rank(layer.data) if builder.spec.avoids_float_gemm else 0
        self._editor.replace(node, "Gemm" if rank == 2 else "MatMul", [data, builder.insert_weight(layer, weight)])
        builder.correct_following_bias(layer, weight, min_rank=rank if rank > 2 else 0)

    def _is_convolution(self, layer: Layer) -> bool:
        return self._section.products_as_convolutions and self._builder.traced.rank(layer.data) in (3, 4)

    def _has_static_range(self, name: str) -> bool:
        readers = self._readers[name]
        return self._section.activations == "static" or all(layer.name in self._section.static for layer in readers)

    def _write_convolution(self, layer: Layer, weight: QuantizedWeight, source: _Input) -> None:
        builder, editor, traced, node = self._builder, self._editor, self._builder.traced, layer.node
        rank, output = traced.rank(layer.data), node.output
        kernel = weight.values.T.reshape(layer.width, layer.input_width, *[1] * (rank - 2))
        operands = builder.get_weight_operands(layer, kernel, weight.scales)
        inputs = [source.tensors[0], editor.insert(node, "DequantizeLinear", operands, axis=0)]
        to_channels_last = [0, *range(2, rank), 1]
        if source.quantizer is None:
            editor.replace(node, "Conv", inputs)
            product = editor.insert_after(node, "Transpose", [editor.rename_output(node)], perm=to_channels_last)
            self._write_rescaling(layer, weight, product, source.tensors[1])
            return
        bias, slot = weight.bias, bias_slot(traced, layer)
        addition = slot[0] if slot and slot[0].op == "Add" and traced.graph.users[output] == [slot[0]] else None
        if slot and addition and traced[addition.output] == traced[output]:
            bias, output = bias + traced.floats(addition.inputs[slot[1]]).ravel(), addition.output
        editor.replace(node, "Conv", [*inputs, editor.constant(bias.astype(np.float32), f"{layer.name}.bias")])
        if addition and output == addition.output:
            editor.take_over(node, addition)
        if chain := self._find_activation_chain(output):
            self._channels_first |= chain
        else:
            editor.insert_after(node, "Transpose", [editor.rename_output(node)], output, perm=to_channels_last)

    def _find_activation_chain(self, name: str) -> set[str]:
        """Return `name` and the tensors of its activation function, if only static int8 products read any of them."""
        traced = self._builder.traced
        chain = set(response_curves(traced, name, np.ones(1)))
        for tensor in chain:
            products = {layer.node for layer in self._readers[tensor]} if self._has_static_range(tensor) else ()
            has_other_users = any(
                user.output not in chain and user not in products for user in traced.graph.users[tensor]
            )
            if has_other_users or tensor in traced.graph.outputs or traced[tensor] != traced[name]:
                return set()
        return chain

    def _quantize_input(self, layer: Layer) -> _Input:
        builder, node, name = self._builder, layer.node, layer.data
        readers, statistics, factors = self._readers[name], builder.statistics.get(name), None
        if any(reader.name in self._section.smoothed for reader in readers):
            factors = np.ones(layer.input_width, np.float32)
            if unsmoothed := statistics:
                smoothing = compute_smoothing(builder.traced, readers, builder.statistics, builder.spec)
                factors = smoothing.factors
                statistics = memoize(smoothing, "statistics", lambda: unsmoothed.scale_channels(smoothing.factors))
            operand = along(factors, 0, builder.traced.rank(name) - 1) if name in self._channels_first else factors
            name = self._editor.insert(node, "Mul", [name, self._editor.constant(operand, f"{name}_smoothing")])
        if self._has_static_range(layer.data):
            quantizer = builder.fit_quantizer(statistics)
            return _Input([self._insert_round_trip(layer, name, quantizer)], statistics, factors, quantizer)
        if builder.spec.dynamic_range == "tensor":
            return _Input(self._editor.insert_many(node, "DynamicQuantizeLinear", [name], 3), statistics, factors, None)
        producer = builder.traced.graph.producer.get(layer.data)
        is_signed = producer is None or producer.op not in ("Relu", "Sigmoid")
        row_ranges = self._insert_row_maxima(node, self._editor.insert(node, "Abs", [name]) if is_signed else name)
        quantizer = cover_range(-is_signed, 1, symmetric=is_signed or builder.spec.symmetric_activations)
        data = self._insert_round_trip(layer, self._editor.insert(node, "Div", [name, row_ranges]), quantizer)
        return _Input([data, row_ranges], statistics, factors, None)

    def _insert_round_trip(self, layer: Layer, name: str, quantizer: Quantizer) -> str:
        if self._is_convolution(layer) and layer.data not in self._channels_first:
            rank = self._builder.traced.rank(layer.data)
            name = self._editor.insert(layer.node, "Transpose", [name], perm=[0, rank - 1, *range(1, rank - 1)])
        return self._builder.insert_round_trip(layer.node, name, quantizer)

    def _insert_row_maxima(self, reader: Node, name: str) -> str:
        editor = self._editor
        if self._builder.traced.graph.opset >= AXES_INPUT_OPSET:
            maxima = editor.insert(reader, "ReduceMax", [name, editor.constant(np.array([-1], np.int64), "row_axis")])
        else:
            maxima = editor.insert(reader, "ReduceMax", [name], axes=[-1])
        floor = editor.constant(np.array(MIN_ROW_RANGE, np.float32), "min_row_range")
        return editor.insert(reader, "Add", [maxima, floor])

    def _write_row_scaled_product(self, layer: Layer, weight: QuantizedWeight, data: str, row_ranges: str) -> None:
        node, editor = layer.node, self._editor
        editor.replace(node, node.op, [data, self._builder.insert_weight(layer, weight)], transB=node.get("transB"))
        self._write_rescaling(layer, weight, editor.rename_output(node), row_ranges)

    def _write_tensor_scaled_product(
        self, layer: Layer, weight: QuantizedWeight, data: str, scale: str, zero_point: str
    ) -> None:
        node, editor = layer.node, self._editor
        matrix = weight.values if layer.filter_axis else weight.values.T
        values, scales, zero_points = self._builder.get_weight_operands(layer, matrix, weight.scales)
        output_scales = editor.insert(node, "Mul", [scale, scales])
        editor.replace(node, "MatMulInteger", [data, values, zero_point, zero_points])
        sums = editor.insert_after(node, "Cast", [editor.rename_output(node)], to=onnx.TensorProto.FLOAT)
        self._write_rescaling(layer, weight, sums, output_scales)

    def _write_rescaling(self, layer: Layer, weight: QuantizedWeight, product: str, scales: str) -> None:
        node, editor = layer.node, self._editor
        if node.op == "MatMul":
            editor.insert_after(node, "Mul", [product, scales], node.output)
            self._builder.correct_following_bias(layer, weight)
        else:
            bias = editor.constant(weight.bias.astype(np.float32), f"{layer.name}.bias")
            editor.insert_after(node, "Add", [editor.insert_after(node, "Mul", [product, scales]), bias], node.output)
