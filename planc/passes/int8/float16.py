"""Converting a float16 model to float32 inside, since integer kernels convert from and to float32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from planc.graph.edit import Editor
from planc.graph.model import Graph
from planc.graph.trace import Traced, trace
from planc.graph.weights import attach, kept


def can_convert_to_float32(traced: Traced) -> bool:
    """Subgraphs and functions declare types of their own."""
    graph = traced.graph
    return not (traced.control.scopes or graph.proto.functions or any(node.has_subgraph for node in graph.nodes))


def convert_to_float32(traced: Traced) -> Traced:
    """Return the model with float32 for each inner float16 tensor. Inputs, outputs and layer names do not change."""
    graph, editor = traced.graph, Editor(traced.graph)
    for name in (spec.name for spec in graph.inputs if spec.dtype == np.float16):
        editor.reroute(name, editor.insert(graph.nodes[0], "Cast", [name], to=TensorProto.FLOAT))
    output_casts = {}
    for node in graph.nodes:
        for key in ("to", "dtype", "output_dtype"):
            if node.get(key) == TensorProto.FLOAT16:
                editor.set_attribute(node, key, TensorProto.FLOAT)
        for port, name in enumerate(node.outputs):
            if name in graph.outputs and traced.dtype(name) == np.float16:
                output_casts[inner := editor.rename_output(node, port)] = node.label
                editor.insert_after(node, "Cast", [inner], name, to=TensorProto.FLOAT16)
                editor.reroute(name, inner)
    editor.forget_shapes()
    edited = editor.finish()
    proto, store = edited.proto, dict(edited.store)
    for name, tensor in edited.stored.items():
        if tensor.data_type == TensorProto.FLOAT16 and (weight := edited.weight(name)):
            attach(tensor, kept(weight.array().astype(np.float32)), store)
    for value in proto.graph.input:
        if value.name in edited.stored and value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node_proto in proto.graph.node:
        _convert_fill_value(node_proto)
        if not node_proto.name and node_proto.output[0] in output_casts:  # An unnamed layer is named by its output.
            node_proto.name = output_casts[node_proto.output[0]]
    return trace(Graph(proto, store, graph.place), traced.sizes)


def _convert_fill_value(node: onnx.NodeProto) -> None:
    if node.op_type == "ConstantOfShape" and node.attribute and node.attribute[0].t.data_type == TensorProto.FLOAT16:
        fill = numpy_helper.from_array(numpy_helper.to_array(node.attribute[0].t).astype(np.float32))
        node.attribute[0].CopyFrom(helper.make_attribute("value", fill))
