"""Which nodes run on integers.

The selected layers do, and so do the operators between convolutions that the target has integer kernels for. An
operator that feeds no int8 layer stays float, so a head that concatenates boxes and scores never shares one range.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.trace import Traced
from planc.passes.int8.layers import DEFAULT_SPEC, is_convolution, quantizable
from planc.targets.quantization import AttributeValues, QuantizationSpec


@dataclass(frozen=True)
class Region:
    layers: list[Layer]
    nodes: set[Node] = field(default_factory=set)
    """The nodes whose outputs are quantized. Under placement "inputs", only scale-preserving nodes."""
    absorbed: set[Node] = field(default_factory=set)
    """Clips that the saturation of their input's QuantizeLinear replaces."""
    quantized_ports: dict[Node, list[int]] = field(default_factory=dict)
    """The inputs that are quantized, of nodes other than layers and clips."""


def find_region(traced: Traced, floats: Collection[str], spec: QuantizationSpec = DEFAULT_SPEC) -> Region:
    region = Region([layer for layer in quantizable(traced, spec) if layer.name not in floats])
    (_place_at_outputs if spec.placement == "outputs" else _place_at_inputs)(traced, region, spec)
    return region


def get_data_inputs(node: Node) -> list[str]:
    return node.inputs if node.op in ("Add", "Mul", "Concat") else node.inputs[:1]


def get_clip_bounds(traced: Traced, node: Node) -> tuple[float, float]:
    """Return the input values beyond which a Relu, Clip or HardSigmoid is constant."""
    if node.op == "HardSigmoid":
        alpha, beta = node.get("alpha", 0.2), node.get("beta", 0.5)
        return -beta / alpha, (1 - beta) / alpha
    low, high = (
        traced.floats(node.input(port)).item() if node.input(port) else node.get(key, default)
        for port, key, default in ((1, "min", 0.0 if node.op == "Relu" else -np.inf), (2, "max", np.inf))
    )
    return low, high


def find_redundant_attributes(node: Node) -> list[str]:
    """Return the pooling attributes that have no effect on `node`. An integer kernel may reject them all the same."""
    is_padded = any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME")
    is_redundant = {
        "dilations": set(node.get("dilations", ())) == {1},
        "count_include_pad": node.get("ceil_mode") and not is_padded,
    }
    return [key for key in is_redundant if node.op == "AveragePool" and is_redundant[key]]


def matches_attributes(node: Node, patterns: Mapping[str, tuple[AttributeValues, ...]]) -> bool:
    present = node.attributes.keys() - find_redundant_attributes(node)
    return any(
        all(key in present and (not values or node.get(key) in values) for key, values in pattern.items())
        for pattern in patterns.get(node.op, ())
    )


def _place_at_outputs(traced: Traced, region: Region, spec: QuantizationSpec) -> None:
    graph = traced.graph
    supported = [node for node in graph.nodes if _has_kernel(traced, node, spec)]
    feeding = {layer.data for layer in region.layers if layer.plain}
    for node in reversed(supported):
        if not feeding.isdisjoint(node.outputs):
            feeding.update(get_data_inputs(node))
    region.nodes.update(layer.node for layer in region.layers if is_convolution(layer))
    for node in supported:
        # The largest and latest input decides. The others are cheap to quantize, or are quantized already.
        producers = [(traced.size(name) or 0, graph.producer.get(name)) for name in get_data_inputs(node)]
        _, producer = max(producers, key=lambda each: (each[0], each[1].index if each[1] else -1))
        if producer is None or producer not in region.nodes:
            continue
        has_own_scale = producer.op == "Conv" or producer.op in spec.requantizing_operators
        if node.op in ("Relu", "Clip") and has_own_scale and graph.users[node.input(0)] == [node]:
            if node.input(0) not in graph.outputs:
                region.absorbed.add(node)
                region.nodes.add(node)
        elif not feeding.isdisjoint(node.outputs) and (node.op != "HardSigmoid" or has_own_scale):
            region.nodes.add(node)
            if node.op not in spec.clip_operators:
                region.quantized_ports[node] = list(range(len(get_data_inputs(node))))


def _place_at_inputs(traced: Traced, region: Region, spec: QuantizationSpec) -> None:
    """Move quantization up through scale-preserving operators until it fuses into the producing convolution."""
    graph = traced.graph
    convolutions = [layer for layer in region.layers if is_convolution(layer)]
    fused_into = {layer.output: layer.node.index for layer in convolutions}
    residual_ports = {}
    for node in graph.nodes:
        if node.op in spec.epilogue_operators and not fused_into.keys().isdisjoint(node.inputs):
            main_input = max(node.inputs, key=lambda name: fused_into.get(name, -1))
            fused_into[node.output] = fused_into[main_input]
            if node.op == "Add" and _is_float_activation(traced, node):
                port = 1 - node.inputs.index(main_input)
                residual = node.inputs[port]
                is_residual = residual not in traced.known and traced[residual] == traced[main_input]
                if is_residual and fused_into.get(residual) != fused_into[main_input]:
                    residual_ports[node] = port
    quantized = {layer.data for layer in convolutions}
    feeding = set(quantized)
    for node in reversed(graph.nodes):
        if quantized.issuperset(node.outputs) and _has_kernel(traced, node, spec):
            region.nodes.add(node)
            region.quantized_ports[node] = list(range(len(get_data_inputs(node))))
            quantized.update(get_data_inputs(node))
        elif node in residual_ports and (node.output in feeding or node.inputs[residual_ports[node]] in quantized):
            region.quantized_ports[node] = [residual_ports[node]]
            quantized.add(node.inputs[residual_ports[node]])
        if not feeding.isdisjoint(node.outputs) and (node.op in spec.epilogue_operators or node in region.nodes):
            feeding.update(node.inputs)


def _is_float_activation(traced: Traced, node: Node) -> bool:
    if node.output in traced.known or traced.dtype(node.output) != np.float32 or not traced.size(node.output):
        return False
    operands = [name for name in get_data_inputs(node) if name in traced.known]
    return all(traced.is_constant(name) and np.isfinite(traced.floats(name)).all() for name in operands)


def _has_kernel(traced: Traced, node: Node, spec: QuantizationSpec) -> bool:
    operators = (spec.scale_preserving_operators, spec.requantizing_operators, spec.clip_operators)
    if not any(node.op in each for each in operators) or not _is_float_activation(traced, node):
        return False
    if node.op in spec.clip_operators:
        if not all(map(traced.is_constant, node.reads[1:])) or node.get("alpha", 1) <= 0:
            return False
        low, high = get_clip_bounds(traced, node)
        return low < 0 < high if node.op == "HardSigmoid" else low <= 0 < high
    return not matches_attributes(node, spec.unsupported_attributes) and (len(node.outputs) == 1 or node.op == "Split")
