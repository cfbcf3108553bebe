"""A read-only, indexed view of a model's skeleton."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.graph.operators import Trait, has
from planc.graph.weights import Held, Weight, attached
from planc.runtime.session import InputSpec


class Node:
    """`op` carries its domain unless that is ONNX's own. `captures` are the outer tensors that its subgraphs read."""

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        self.index = 0
        self.op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.has_subgraph = any(True for _ in subgraphs(proto))
        self.captures = sorted(_captures(proto)) if self.has_subgraph else []
        self.reads = [name for name in self.inputs if name] + self.captures

    @property
    def output(self) -> str:
        return self.outputs[0] if self.outputs else ""

    @property
    def label(self) -> str:
        return self.proto.name or self.output

    def input(self, index: int) -> str:
        """The name of an input, or "" where an optional one is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {
            key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in values.items()
        }

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def integers(self, attribute: str, operand: Array | None) -> list[int] | None:
        """A list that newer opsets give as an operand, and older ones as an attribute."""
        value = self.get(attribute) if operand is None else operand
        return None if value is None else [int(item) for item in np.ravel(value)]


class Graph:
    """The skeleton `proto`, whose large tensors are keys into `store`. Edits make a new Graph."""

    def __init__(
        self, proto: onnx.ModelProto, store: dict[str, Weight], place: str, written: onnx.ModelProto | None = None
    ) -> None:
        self.proto, self.store, self.place = proto, store, place
        self.written = written or proto
        """The skeleton to save. That of a view which no edit has touched is the model as it came."""
        self.opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}
        self.opset = self.opsets.get("", 0)
        if not all(0 <= version < 2**31 for version in self.opsets.values()):
            raise malformed(place, "its opset version is out of range")
        self.stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        given = {*self.stored, *(sparse.values.name for sparse in proto.graph.sparse_initializer)}
        self.inputs = [self._input_spec(value) for value in proto.graph.input if value.name not in given]
        self.unranked = {
            value.name for value in proto.graph.input if not value.type.tensor_type.HasField("shape")
        } - given
        self.outputs = [value.name for value in proto.graph.output]
        self.producer: dict[str, Node] = {}
        self.nodes = self._ordered(
            [Node(node) for node in proto.graph.node], given | {spec.name for spec in self.inputs}
        )
        self.users: dict[str, list[Node]] = defaultdict(list)
        self.constants = set(self.stored)
        """Tensors whose value does not depend on the model's inputs."""
        for index, node in enumerate(self.nodes):
            node.index = index
            for name in dict.fromkeys(node.reads):
                self.users[name].append(node)
            if node.op == "Constant" and (tensor := _constant_tensor(node)) is not None:
                self.stored[node.output] = tensor
                self.constants.add(node.output)
            elif node.reads and is_pure(node) and self.constants.issuperset(node.reads):
                self.constants.update(filter(None, node.outputs))

    @property
    def dynamic(self) -> bool:
        return bool(self.unranked) or any(isinstance(size, str) for spec in self.inputs for size in spec.shape)

    def source(self, name: str) -> str:
        """The tensor that `name` is a copy of, through any Identity nodes."""
        while (node := self.producer.get(name)) and node.op == "Identity":
            name = node.input(0)
        return name

    def weight(self, name: str) -> Weight | None:
        """The stored tensor behind a name, if there is one."""
        tensor = self.stored.get(self.source(name))
        return None if tensor is None else attached(tensor, self.store) or Held(numpy_helper.to_array(tensor))

    def only_user(self, name: str) -> Node | None:
        """The one node that reads a tensor's values, if nothing else does."""
        users = [user for user in self.users[name] if not has(user.op, Trait.MEASURES) and not _lends_type(user, name)]
        return users[0] if len(users) == 1 and name not in self.outputs else None

    def uses(self, name: str) -> list[tuple[Node, int]]:
        """Where the values of a constant, or of one computed from it, meet what depends on the model's inputs."""
        found, pending, seen = [], [name], {name}
        while pending:
            current = pending.pop()
            for user in (user for user in self.users[current] if not has(user.op, Trait.MEASURES)):
                if user.output in self.constants and user.output not in self.outputs:
                    pending += [output for output in user.outputs if output not in seen]
                    seen.update(user.outputs)
                elif not _lends_type(user, current):
                    found += [(user, at) for at, read in enumerate([*user.inputs, *user.captures]) if read == current]
        return sorted(found, key=lambda use: use[0].index)

    def descendants(self, names: Iterable[str]) -> set[str]:
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(node.reads):
                reached.update(node.outputs)
        return reached

    def _input_spec(self, value: onnx.ValueInfoProto) -> InputSpec:
        tensor = value.type.tensor_type
        if tensor.elem_type not in helper.get_all_tensor_dtypes():
            raise InputError(self.place, f"the input {value.name!r} is not a tensor", "Export with tensors as inputs.")
        shape = tuple(
            size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
            for size in tensor.shape.dim
        )
        return InputSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)

    def _ordered(self, nodes: list[Node], given: set[str]) -> list[Node]:
        """The nodes in an order in which they can run, which is the file's own unless that is wrong."""
        in_order = True
        for node in nodes:
            in_order = in_order and all(name in given or name in self.producer for name in node.reads)
            for name in filter(None, node.outputs):
                if name in given or self.producer.setdefault(name, node) is not node:
                    raise malformed(self.place, f"the tensor {name!r} is defined twice")
        for name in [*self.outputs, *(() if in_order else (name for node in nodes for name in node.reads))]:
            if name not in given and name not in self.producer:
                raise malformed(self.place, f"nothing produces the tensor {name!r}")
        if in_order:
            return nodes
        before = {node: [self.producer[name] for name in node.reads if name not in given] for node in nodes}
        try:
            return list(TopologicalSorter(before).static_order())
        except CycleError as error:
            raise malformed(self.place, f"the node {error.args[1][0].label!r} depends on itself") from error


def malformed(place: str, cause: str) -> InputError:
    return InputError(place, f"is not a valid ONNX model: {cause}", "Export it again, and test it with onnx.checker.")


def is_pure(node: Node) -> bool:
    """Whether the outputs follow from the inputs by the standard's definition alone."""
    return "." not in node.op and not node.has_subgraph and not has(node.op, Trait.RANDOM)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def rename_captures(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Make a node's subgraphs read other outer tensors."""
    for graph in subgraphs(node):
        hidden = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        hidden.update(name for inner in graph.node for name in inner.output)
        visible = {old: new for old, new in names.items() if old != new and old not in hidden}
        for inner in graph.node if visible else ():
            inner.input[:] = [visible.get(name, name) for name in inner.input]
            rename_captures(inner, visible)
        for value in graph.output:
            value.name = visible.get(value.name, value.name)


def _lends_type(node: Node, name: str) -> bool:
    return node.op == "CastLike" and node.input(0) != name


def _captures(node: onnx.NodeProto) -> set[str]:
    captured: set[str] = set()
    for graph in subgraphs(node):
        read = {value.name for value in graph.output}
        local = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
        for inner in graph.node:
            read |= {*inner.input, *_captures(inner)}
            local.update(inner.output)
        captured |= read - local
    return captured


def _constant_tensor(node: Node) -> onnx.TensorProto | None:
    for key, value in node.attributes.items():
        if key == "value" and isinstance(value, onnx.TensorProto):
            return value
        if key in ("value_int", "value_ints", "value_float", "value_floats"):
            return numpy_helper.from_array(np.array(value, np.int64 if "int" in key else np.float32))
    return None
