"""Some nodes of a graph as a model of their own."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from planc.graph.defaults import FIRST_IR_WITH_UNLISTED_INITIALIZERS
from planc.graph.model import Graph
from planc.graph.save import open_session
from planc.graph.trace import TensorType, type_proto
from planc.graph.weights import Weight, attach
from planc.runtime.session import Session


def open_part(
    source: Graph,
    nodes: Iterable[onnx.NodeProto],
    inputs: Mapping[str, TensorType],
    constants: Mapping[str, Weight],
    outputs: Iterable[str],
    **options: Any,
) -> Session:
    version = max(source.proto.ir_version, FIRST_IR_WITH_UNLISTED_INITIALIZERS)
    model = onnx.ModelProto(
        ir_version=version, opset_import=source.proto.opset_import, functions=source.proto.functions
    )
    graph, store = model.graph, dict(source.store)
    graph.node.extend(nodes)
    graph.input.extend(onnx.ValueInfoProto(name=name, type=type_proto(each)) for name, each in inputs.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name, weight in constants.items():
        attach(graph.initializer.add(name=name), weight, store)
    return open_session(model, store, place=source.place, **options)
