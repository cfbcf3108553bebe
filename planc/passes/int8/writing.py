"""Writing the quantized graph of a region."""

from dataclasses import replace

from onnx import helper

from planc.formats.cuts import Int8
from planc.graph.layers import Layer
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.passes.int8.barriers import insert_barriers, isolate_pooling
from planc.passes.int8.builder import QdqBuilder, Statistics
from planc.passes.int8.layers import is_convolution
from planc.passes.int8.products import ProductWriter
from planc.passes.int8.quantizers import QuantizerAssignment
from planc.passes.int8.ranges import Quantizer, cover_range
from planc.passes.int8.recurrent import write_lstm
from planc.passes.int8.region import Region, find_redundant_attributes, get_clip_bounds
from planc.targets import get_quantization_spec


def write_int8(traced: Traced, region: Region, section: Int8, statistics: Statistics, *, weights: bool = True) -> Graph:
    """Without `statistics`, the ranges are arbitrary. With `weights=False`, only activations are quantized."""
    builder = QdqBuilder(traced, get_quantization_spec(section.scheme), statistics)
    _RegionWriter(builder, region, section).write_nodes(weights=weights)
    builder.editor.forget_shapes()
    graph = builder.editor.finish()
    if missing := {node.domain for node in graph.proto.graph.node} & {"com.microsoft"} - graph.opsets.keys():
        graph.proto.opset_import.extend(helper.make_opsetid(domain, 1) for domain in missing)
        return Graph(graph.proto, graph.store, graph.place)
    return graph


class _RegionWriter:
    def __init__(self, builder: QdqBuilder, region: Region, section: Int8) -> None:
        self._builder, self._editor, self._traced = builder, builder.editor, builder.traced
        self._region, self._section = region, section
        self._assignment = QuantizerAssignment(builder, region)
        products = (layer for layer in region.layers if has(layer.node.op, Trait.MULTIPLIES))
        self._products = ProductWriter(builder, section, products)
        self._integer_tensors: dict[str, str] = {}
        """The output of a node of the region → its quantized values."""
        self._dequantized: dict[str, str] = {}
        """A tensor from outside the region → the same after QuantizeLinear and DequantizeLinear."""
        self._quantizers: dict[str, Quantizer] = {}

    def write_nodes(self, *, weights: bool) -> None:
        region, layers = self._region, {layer.node: layer for layer in self._region.layers}
        for node in self._traced.graph.nodes:
            if layer := layers.get(node):
                self._write_layer(layer, weights=weights)
            elif node in region.quantized_ports:
                self._write_operator(node)
            elif node in region.nodes:
                self._write_clip(node)
            elif has(node.op, Trait.MEASURES) and node.input(0) in self._integer_tensors:
                self._editor.set_input(node, 0, self._integer_tensors[node.input(0)])
        insert_barriers(self._builder, region, self._dequantized.keys())

    def _write_layer(self, layer: Layer, *, weights: bool) -> None:
        builder, node = self._builder, layer.node
        if not layer.plain:
            assert builder.spec.lstm_operator
            write_lstm(builder, layer, builder.spec.lstm_operator, per_tensor=self._section.lstm_scales == "tensor")
            return
        if not is_convolution(layer) and layer.data not in self._integer_tensors:
            self._products.write_product(layer)
            return
        data = self._get_dequantized(node, layer.data)
        statistics, quantizer = builder.statistics.get(layer.data), self._quantizers[layer.data]
        if not is_convolution(layer):
            weight = builder.quantize_weight(layer, statistics, quantizer)
            self._products.write_static_product(layer, data, weight, quantizer)
            return
        self._editor.set_input(node, 0, data)
        if statistics and self._section.refit:  # The refit has compensated for the rounding of the input.
            statistics = replace(statistics, rows=quantizer.round_trip(statistics.rows))
        if weights:
            builder.set_parameters(layer, builder.quantize_weight(layer, statistics, quantizer), quantizer)
        if node in self._region.nodes:
            self._quantize_outputs(node)

    def _write_operator(self, node: Node) -> None:
        for port in self._region.quantized_ports[node]:
            self._editor.set_input(node, port, self._get_dequantized(node, node.inputs[port]))
        if node.op in self._builder.spec.unsupported_attributes:
            for key in find_redundant_attributes(node):
                self._editor.set_attribute(node, key, None)
        if node in self._region.nodes and self._builder.spec.placement == "outputs":
            self._quantize_outputs(node)
        elif node in self._region.nodes:  # The runtime moves the DequantizeLinear down. It would keep a second pair.
            self._dequantized |= {name: name for name in node.outputs}
            self._quantizers |= dict.fromkeys(node.outputs, self._quantizers[node.input(0)])

    def _write_clip(self, node: Node) -> None:
        builder, editor = self._builder, self._editor
        quantized, quantizer = self._integer_tensors[node.input(0)], self._quantizers[node.input(0)]
        if node not in self._region.absorbed:
            low, high = (int(quantizer.quantize(bound)) for bound in get_clip_bounds(self._traced, node))
            bounds = [editor.constant(builder.to_activation_type(each), f"{node.output}_bound") for each in (low, high)]
            quantized = editor.insert(node, "Clip", [quantized, *bounds])
            if node.op == "HardSigmoid":  # The same integers, with another scale and zero point.
                quantizer = Quantizer(quantizer.scale * node.get("alpha", 0.2), low)
        editor.replace(node, "DequantizeLinear", [quantized, *builder.get_operands(node.output, quantizer)])
        self._integer_tensors[node.output], self._quantizers[node.output] = quantized, quantizer

    def _quantize_outputs(self, node: Node) -> None:
        preserves_scale = node.op in self._builder.spec.scale_preserving_operators
        for port, name in enumerate(node.outputs):
            quantizer = (
                self._quantizers[node.input(0)] if preserves_scale else self._assignment.get_output_quantizer(name)
            )
            operands = self._builder.get_operands(name, quantizer)
            unrounded = self._editor.rename_output(node, port)
            quantized = self._editor.insert_after(node, "QuantizeLinear", [unrounded, *operands])
            self._editor.insert_after(node, "DequantizeLinear", [quantized, *operands], name)
            self._integer_tensors[name], self._quantizers[name] = quantized, quantizer

    def _get_dequantized(self, reader: Node, name: str) -> str:
        """Return `name` as an integer kernel must find it: as the output of a DequantizeLinear."""
        builder = self._builder
        if name in self._integer_tensors:
            return name
        if name not in self._dequantized:
            if self._traced.is_constant(name) and builder.spec.placement == "outputs":
                values = self._traced.floats(name)
                quantizer = cover_range(values.min(), values.max())
                integers = builder.to_activation_type(quantizer.quantize(values))
                operands = [
                    self._editor.constant(integers, f"{name}_quantized"),
                    *builder.get_operands(name, quantizer),
                ]
                self._dequantized[name] = self._editor.insert(reader, "DequantizeLinear", operands)
            else:
                quantizer = self._assignment.get_input_quantizer(name)
                self._dequantized[name] = builder.insert_round_trip(
                    reader, isolate_pooling(builder, reader, name), quantizer
                )
            self._quantizers[name] = quantizer
        return self._dequantized[name]
