"""From the flat view back to a model that a runtime can load.

An inner tensor that is also an output is computed outside its subgraph: one of a branch whatever the condition says,
and one of a loop as on the first trip. That is how verification and calibration see into subgraphs.
"""

from collections import defaultdict
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.graph.model import Node, rename_captures
from planc.graph.scopes import (
    BRANCHES,
    DEPTH,
    DOMAIN,
    ENTER,
    EXIT,
    IF,
    Iteration,
    Scope,
    find_scopes,
    is_flat_view,
    results,
    trip_nodes,
)


def nested(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Weights stay in the main graph, where every branch can read them."""
    if not is_flat_view(proto):
        return proto
    outputs = [value.name for value in proto.graph.output]
    nodes = [Node(node) for node in proto.graph.node]
    for enter in [node for node in nodes if node.op == ENTER]:
        nodes = _peeled(nodes, enter, set(outputs))
    model = deepcopy(proto)
    for field in ("node", "value_info"):
        model.graph.ClearField(field)
    model.opset_import.remove(next(entry for entry in model.opset_import if entry.domain == DOMAIN))
    _Nester(nodes, proto.graph).fill(model.graph, ())
    return model


class _Nester:
    def __init__(self, nodes: list[Node], flat: onnx.GraphProto) -> None:
        scopes = find_scopes(nodes, (value.name for value in flat.output))
        self._members: dict[Scope, list[Node]] = defaultdict(list)
        for node in nodes:
            if node in scopes and node.op != ENTER:
                self._members[scopes[node]].append(node)
        self._enters = {node.output: node for node in nodes if node.op == ENTER}
        self._described = {value.name: value for value in flat.value_info}

    def fill(self, graph: onnx.GraphProto, scope: Scope) -> None:
        for node in self._members[scope]:
            graph.node.append(node.proto)
            made = graph.node[-1]
            for entry in [entry for entry in made.metadata_props if entry.key == DEPTH]:
                made.metadata_props.remove(entry)
            if node.op in (IF, EXIT):
                self._restore(made, node, scope)
        returned = {value.name for value in graph.output}
        inner = (name for node in self._members[scope] for name in node.outputs if name not in returned)
        graph.value_info.extend(self._described[name] for name in inner if name in self._described)

    def _restore(self, made: onnx.NodeProto, marker: Node, scope: Scope) -> None:
        made.ClearField("domain")
        if marker.op == IF:
            del made.input[1:]
            for at, key in enumerate(BRANCHES):
                made.attribute.append(helper.make_attribute(key, self._subgraph((*scope, (marker, at)), key)))
            return
        enter = self._enters[marker.input(0)]
        made.op_type, made.input[:] = enter.get("op"), enter.inputs
        body = self._subgraph((*scope, (marker, 0)), "body")
        body.input.extend(map(self._value, enter.outputs[1:]))
        for value, counter in zip(body.input, _counters(enter), strict=False):
            value.type.CopyFrom(
                helper.make_tensor_type_proto(numpy_helper.from_array(counter).data_type, counter.shape)
            )
        made.attribute.append(helper.make_attribute("body", body))
        made.attribute.extend(each for each in enter.proto.attribute if each.name not in ("op", "ranks"))

    def _subgraph(self, scope: Scope, key: str) -> onnx.GraphProto:
        """Each output must be made by a node of the subgraph, and be returned once."""
        marker, at = scope[-1]
        graph, copies = onnx.GraphProto(name=f"{marker.label}/{key}"), []
        unreturned = {name for node in self._members[scope] for name in node.outputs}
        for port, name in enumerate(results(marker)[at]):
            graph.output.append(self._value(name))
            if name not in unreturned:
                graph.output[-1].name = f"{marker.output}/{key}/{port}"
                copies.append(helper.make_node("Identity", [name], [graph.output[-1].name]))
            unreturned.discard(name)
        self.fill(graph, scope)
        graph.node.extend(copies)
        return graph

    def _value(self, name: str) -> onnx.ValueInfoProto:
        return self._described.get(name) or onnx.ValueInfoProto(name=name)


def _peeled(nodes: list[Node], enter: Node, outputs: set[str]) -> list[Node]:
    """If tensors of a loop's body are outputs, the body becomes the first trip, and the loop gets a copy."""
    body = [enter, *trip_nodes(nodes, enter)]
    names = {name: f"{name}/{enter.output}" for node in body for name in node.outputs if name}
    if outputs.isdisjoint(names):
        return nodes
    replaced = {node: [node, _renamed(node, names)] for node in body}
    replaced[enter][:1] = _first_trip(enter)
    replaced |= {node: [_renamed(node, names)] for node in nodes if node.op == EXIT and node.input(0) == enter.output}
    return [each for node in nodes for each in replaced.get(node, [node])]


def _renamed(node: Node, names: dict[str, str]) -> Node:
    proto = deepcopy(node.proto)
    proto.input[:] = [names.get(name, name) for name in node.inputs]
    proto.output[:] = [names.get(name, name) for name in node.outputs]
    rename_captures(proto, names)
    return Node(proto)


def _counters(enter: Node) -> list[Array]:
    """The number and the condition that a Loop's first trip reads."""
    return [np.full([1] * rank, value) for rank, value in zip(enter.get("ranks", ()), (0, True), strict=False)]


def _first_trip(enter: Node) -> list[Node]:
    def constant(name: str, values: Array) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))

    loop, given = Iteration(enter), enter.outputs[1:]
    protos = [constant(enter.output, np.array(0)), *map(constant, given, _counters(enter))]
    protos += [helper.make_node("Identity", [enter.inputs[port]], [given[port]]) for port in loop.carried]
    backwards = enter.get("scan_input_directions") or [0] * len(loop.scanned)
    for (port, axis), last in zip(loop.scanned.items(), backwards, strict=True):
        protos.append(constant(index := f"{given[port]}/first", np.array(-last)))
        protos.append(helper.make_node("Gather", [enter.inputs[port], index], [given[port]], axis=axis))
    return [Node(proto) for proto in protos]
