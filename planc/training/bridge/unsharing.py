"""Giving every weight a tensor of its own in the main graph, so that it can be trained and written back."""

from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto

from planc.graph.model import rename_captures, subgraphs
from planc.training.bridge.weights import Roles, is_vector, nested, stored_tensors


def untie(graph: onnx.GraphProto, roles: Roles) -> None:
    """Give each layer its own copy of the vectors that an exporter merged because their values were equal.

    Matrices stay shared: equal ones are tied on purpose.
    """
    taken = {*roles.stored, *roles.producers, *(value.name for value in graph.input)}
    for name, tensor in roles.stored.items():
        if (
            len(roles.uses[name]) < 2
            or not is_vector(tensor)
            or not (roles.is_weight(name) or roles.is_statistic(name))
        ):
            continue
        # A direct use comes first, so that the layer which the tensor is named after keeps it.
        for node, position in sorted(roles.uses[name], key=lambda use: use[0].op_type == "Identity")[1:]:
            copy = graph.initializer.add()
            copy.CopyFrom(tensor)
            copy.name = node.output[0] if node.op_type == "Identity" else name
            while copy.name in taken:
                copy.name += f"_{len(taken)}"
            taken.add(copy.name)
            node.input[position] = copy.name


def hoist(graph: onnx.GraphProto) -> None:
    """Move the stored tensors of subgraphs into the main graph. Two branches may use one name, so some get another."""
    taken = {tensor.name for tensor in graph.initializer} | {value.name for value in graph.input}
    computed = Counter(name for node in nested(graph.node) for name in node.output)
    for body in [body for node in nested(graph.node) for body in subgraphs(node)]:
        constants = [node for node in body.node if node.op_type == "Constant"]
        renamed = {}
        for name, tensor in ({node.output[0]: _value(node) for node in constants} | stored_tensors(body)).items():
            computed[name] -= any(name in node.output for node in constants)
            (copy := graph.initializer.add()).CopyFrom(tensor)
            copy.name = name
            while copy.name in taken or computed[copy.name] or any(value.name == copy.name for value in body.output):
                copy.name += "_"
            taken.add(copy.name)
            renamed[name] = copy.name
        body.ClearField("initializer")
        for node in constants:
            body.node.remove(node)
        for node in body.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            rename_captures(node, renamed)
        # A subgraph must compute its own outputs.
        for name in renamed.keys() & {value.name for value in body.output}:
            body.node.insert(0, onnx.helper.make_node("Identity", [renamed[name]], [name]))
            computed[name] += 1


def _value(constant: onnx.NodeProto) -> TensorProto:
    value = onnx.helper.get_attribute_value(attribute := constant.attribute[0])
    if isinstance(value, TensorProto):
        return value
    return onnx.numpy_helper.from_array(np.array(value, np.float32 if "float" in attribute.name else np.int64))
