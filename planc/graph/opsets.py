"""Converting a model to a newer opset, without reading its weights.

onnx's version converter does most of the work. This module handles what the converter rejects or gets wrong:

- Legacy operators are rewritten first (see `legacy.py`).
- Operators that ONNX Runtime defines in the default domain are hidden from the converter, and stay as they are.
- A nearest Resize of opset 10 rounds up along the axes that it downsamples. The converter always rounds down.
- The constants that the converter makes for Clip and Pad are float32 whatever the type of the data.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy

import onnx
from onnx import helper, numpy_helper, version_converter

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.graph.defaults import FIRST_IR_WITH_UNLISTED_INITIALIZERS
from planc.graph.legacy import NodeBuilder, replace_legacy_node
from planc.graph.model import Graph, Node, subgraphs

FIRST_OPSET_WITH_RESIZE = 10
_HIDDEN_DOMAIN = "planc.hidden"
_RENAMED_OPERATORS = {"DynamicSlice": "Slice"}
"""Experimental operators that became standard under another name in opset 10."""
_SCALAR_OPERAND_PORTS = {"Clip": (1, 2), "Pad": (2,)}
ConstantGetter = Callable[[str], Array | None]


def raise_opset(graph: Graph, version: int, get_constant: ConstantGetter = lambda name: None) -> Graph:
    """Return the same model at opset `version` or later. Tensors keep their names, and nodes their metadata.

    `get_constant` returns the value of a constant that is computed rather than stored, or None.
    """
    if graph.opset >= version:
        return graph
    converted = _run_converter(graph, version)
    _cast_scalar_operands(converted)

    def restore_node(node: Node) -> list[onnx.NodeProto]:
        if node.proto.domain == _HIDDEN_DOMAIN:
            node.proto.ClearField("domain")
            if version >= FIRST_OPSET_WITH_RESIZE:
                node.proto.op_type = _RENAMED_OPERATORS.get(node.proto.op_type, node.proto.op_type)
        if original := graph.producer.get(node.output):
            node.proto.ClearField("metadata_props")
            node.proto.metadata_props.extend(original.proto.metadata_props)
        if graph.opset == FIRST_OPSET_WITH_RESIZE and node.op == "Resize" and node.get("mode", "nearest") == "nearest":
            stored = graph.weight(node.input(2))
            return _fix_nearest_rounding(node, stored.array() if stored else get_constant(node.input(2)))
        return [node.proto]

    _replace_nodes(converted, restore_node)
    # Only nodes and new constants are taken: the converter drops metadata, and restates inputs and outputs.
    proto = deepcopy(graph.proto)
    proto.graph.ClearField("node")
    proto.graph.node.extend(converted.node)
    proto.graph.initializer.extend(tensor for tensor in converted.initializer if tensor.name not in graph.stored)
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = version
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", version)]))
    if graph.proto.ir_version < FIRST_IR_WITH_UNLISTED_INITIALIZERS <= proto.ir_version:
        # In the newer IR, a listed initializer would be an input that callers can override.
        proto.graph.ClearField("input")
        proto.graph.input.extend(value for value in graph.proto.graph.input if value.name not in graph.stored)
    return Graph(proto, graph.store, graph.place)


def _run_converter(graph: Graph, version: int) -> onnx.GraphProto:
    def create_error(cause: str) -> InputError:
        cause = f"cannot be converted from opset {graph.opset} to {version}: {cause}"
        return InputError(graph.place, cause, f"Export it again at opset {version} or later.")

    def prepare_node(node: Node) -> list[onnx.NodeProto]:
        if node.op == "Scan" and graph.opset < 9 <= version:
            raise create_error(f"the Scan {node.label!r} has a batch axis, which opset 9 removed")
        nodes = replace_legacy_node(node, graph.opset)
        if "." not in node.op and nodes[-1] is node.proto and not onnx.defs.has(node.op, graph.opset):
            node.proto.domain = _HIDDEN_DOMAIN
        return nodes

    source = deepcopy(graph.proto)
    source.opset_import.add(domain=_HIDDEN_DOMAIN, version=1)
    source.graph.ClearField("node")
    source.graph.node.extend(node.proto for node in graph.nodes)  # The converter requires topological order.
    _replace_nodes(source.graph, prepare_node)
    try:
        return version_converter.convert_version(source, version).graph
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise create_error(str(error).strip().splitlines()[-1].rpartition(" failed: ")[2]) from error


def _replace_nodes(graph: onnx.GraphProto, replace_node: Callable[[Node], list[onnx.NodeProto]]) -> None:
    """Replace each node of `graph` and of its subgraphs, in place."""
    for subgraph in (subgraph for node in graph.node for subgraph in subgraphs(node)):
        _replace_nodes(subgraph, replace_node)
    nodes = [deepcopy(proto) for node in graph.node for proto in replace_node(Node(node))]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _fix_nearest_rounding(node: Node, scales: Array | None) -> list[onnx.NodeProto]:
    """Unless the `scales` are known to lie on one side of 1, resize twice: down with ceil, then up with floor."""
    builder = NodeBuilder(node)
    data, roi, scales_name = node.inputs[:3]

    def add_resize(source: str, factors: str, nearest_mode: str) -> str:
        return builder.add_node("Resize", source, roi, factors, **(node.attributes | {"nearest_mode": nearest_mode}))

    if scales is None or scales.min() < 1 < scales.max():
        downsampled = add_resize(data, builder.add_node("Min", scales_name, 1.0), "ceil")
        add_resize(downsampled, builder.add_node("Max", scales_name, 1.0), "floor")
    elif scales.min() < 1:
        add_resize(data, scales_name, "ceil")
    return builder.get_nodes()


def _cast_scalar_operands(graph: onnx.GraphProto) -> None:
    """Give the bounds of each Clip and the fill value of each Pad the element type of the node's output, in place."""
    for scope in _iterate_graphs(graph):
        types = {value.name: value.type.tensor_type.elem_type for value in (*scope.value_info, *scope.output)}
        tensors = {tensor.name: tensor for tensor in scope.initializer}
        tensors |= {node.output[0]: node.attribute[0].t for node in scope.node if node.op_type == "Constant"}
        for node in map(Node, scope.node):
            element_type = types.get(node.output, 0)
            for port in _SCALAR_OPERAND_PORTS.get(node.op, ()) if element_type else ():
                if (tensor := tensors.get(node.input(port))) and tensor.data_type not in (0, element_type):
                    values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(element_type))
                    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for subgraph in (subgraph for node in graph.node for subgraph in subgraphs(node)):
        yield from _iterate_graphs(subgraph)
