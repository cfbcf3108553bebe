"""Graph edits, made by onnx-graphsurgeon on the skeleton.

graphsurgeon gets the topology alone. Each node is written back from its own NodeProto, and the model from its own
ModelProto, because a round trip through graphsurgeon drops metadata, doc strings, overloads and annotations.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from planc.base.arrays import Array
from planc.graph.defaults import FIRST_IR_WITH_UNLISTED_INITIALIZERS, input_defaults
from planc.graph.model import Graph, Node, rename_captures
from planc.graph.weights import Weight, attach, kept

SAMPLED_ELEMENTS = 256
"""Of an array, to find an equal one without reading all of each."""


class Editor:
    """Collects edits to a graph; `finish` returns the edited copy, without whatever fell out of use.

    Weights that were listed as inputs are listed no more.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._tensors: dict[str, gs.Variable] = {}
        self._taken = {*graph.stored, *graph.producer, *(spec.name for spec in graph.inputs)}
        self._repeats: dict[str, int] = defaultdict(int)
        self._nodes = [self._node(node.proto, node.inputs, node.captures) for node in graph.nodes]
        self._before: dict[int, list[gs.Node]] = defaultdict(list)
        self._after: dict[int, list[gs.Node]] = defaultdict(list)
        self._value_info: Sequence[onnx.ValueInfoProto] = graph.proto.graph.value_info
        self._constants: dict[str, tuple[Weight, str]] = {}
        self._arrays: dict[object, tuple[str, Array]] = {}
        self._resized: dict[str, Mapping[int, int]] = {}

    def input(self, node: Node, port: int) -> str:
        """What a node reads after the edits so far."""
        inputs = self._nodes[node.index].inputs
        return str(inputs[port].name) if port < len(inputs) - len(node.captures) else ""

    def constant(self, values: Weight | Array, name: str) -> str:
        """A new initializer. It ends up with exactly this `name` if the tensor that had it falls out of use.

        Equal matrices become one tensor, and so do equal vectors of one name. So a weight that is changed alike at
        each of its uses stays shared.
        """
        provisional = self._fresh(name)
        if isinstance(values, np.ndarray):
            sample = values.flat[:: 1 + values.size // SAMPLED_ELEMENTS].tobytes()
            kind = (sum(size > 1 for size in values.shape) > 1 or name, values.shape, values.dtype)
            twin, twin_values = self._arrays.setdefault((kind, sample), (provisional, values))
            if twin != provisional and np.array_equal(values, twin_values):
                return twin
        self._constants[provisional] = (values if isinstance(values, Weight) else kept(np.asarray(values)), name)
        return provisional

    def set_input(self, node: Node, port: int, name: str) -> None:
        inputs = self._nodes[node.index].inputs
        while len(inputs) <= port:
            inputs.append(self._tensor(""))
        inputs[port] = self._tensor(name)

    def set_constant(self, node: Node, port: int, values: Weight | Array, name: str = "") -> None:
        """Give one node its own new value for an input. Other users of the old tensor keep theirs."""
        self.set_input(node, port, self.constant(values, node.input(port) or name or f"{node.output}_input{port}"))

    def set_attribute(self, node: Node, key: str, value: Any) -> None:
        """None removes it."""
        self._nodes[node.index].attrs["changes"][key] = value

    def insert(self, before: Node, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Add a node with one output, and return that."""
        return self.insert_many(before, op, inputs, 1, **attributes)[0]

    def insert_many(self, before: Node, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return those."""
        outputs = [self._fresh(f"{before.output}_{op.lower()}") for _ in range(count)]
        proto = helper.make_node(op, inputs, outputs, name=outputs[0], **attributes)
        self._before[before.index].append(self._node(proto, inputs))
        return outputs

    def insert_after(
        self, node: Node, op: str, inputs: Sequence[str], output: str | None = None, **attributes: Any
    ) -> str:
        """Add a node behind `node` and those added there so far. `output` is a name that `rename_output` freed."""
        name = self._fresh(f"{node.output}_{op.lower()}")
        proto = helper.make_node(op, inputs, [output or name], name=name, **attributes)
        self._after[node.index].append(self._node(proto, inputs))
        return output or name

    def rename_output(self, node: Node, port: int = 0) -> str:
        """The node writes a fresh name, which is returned. Its readers still read the old one."""
        fresh = self._fresh(f"{node.outputs[port]}_inner")
        self._nodes[node.index].outputs[port] = self._tensor(fresh)
        return fresh

    def reroute(self, old: str, new: str) -> None:
        """The graph's own nodes, and their subgraphs, read `new` for `old`. Added nodes and graph outputs do not."""
        for node in self._nodes:
            for port in [port for port, tensor in enumerate(node.inputs) if tensor.name == old]:
                node.inputs[port] = self._tensor(new)

    def forget_shapes(self) -> None:
        """Drop the stated shapes of inner tensors, after an edit that changes too many to follow."""
        self._value_info = ()

    def append(self, node: Node, op: str, operand: str) -> None:
        """Pass a node's output through one more operator, under the same name."""
        inner = self._fresh(f"{node.output}_before_{op.lower()}")
        self._nodes[node.index].outputs[0] = self._tensor(inner)
        proto = helper.make_node(op, [inner, operand], [node.output], name=self._fresh(f"{node.output}_{op.lower()}"))
        self._after[node.index].insert(0, self._node(proto, proto.input))

    def replace(
        self, node: Node, op: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any
    ) -> None:
        """Another operator computes the node's `outputs`, by default the first. Its name and metadata stay."""
        proto = helper.make_node(op, inputs, outputs or node.outputs[:1], **attributes)
        if node.proto.name:
            proto.name = node.proto.name
        proto.metadata_props.extend(node.proto.metadata_props)
        self._nodes[node.index].outputs.clear()
        self._nodes[node.index] = self._node(proto, inputs)

    def replace_with_constant(self, node: Node, values: Array) -> None:
        self.replace(node, "Constant", [], value=onnx.numpy_helper.from_array(values))

    def take_over(self, node: Node, successor: Node) -> None:
        """`node` produces the output of `successor`, which goes."""
        self._nodes[successor.index].outputs.clear()
        self._nodes[node.index].outputs[0] = self._tensor(successor.output)

    def resize(self, name: str, sizes: Mapping[int, int]) -> None:
        """Record new sizes for some axes of a tensor. Stale `value_info` would fail the checker."""
        self._resized[name] = sizes

    def finish(self) -> Graph:
        ordered = [node for at, own in enumerate(self._nodes) for node in (*self._before[at], own, *self._after[at])]
        surgery = gs.Graph(ordered, outputs=[self._tensor(name) for name in self.graph.outputs])
        surgery.cleanup(recurse_subgraphs=False, recurse_functions=False)
        live = {tensor.name for node in surgery.nodes for tensor in (*node.inputs, *node.outputs)}
        inputs = {spec.name for spec in self.graph.inputs} | input_defaults(self.graph)
        live.update(self.graph.outputs, inputs)

        proto, store = onnx.ModelProto(), dict(self.graph.store)
        proto.CopyFrom(self.graph.proto)
        old, new = self.graph.proto.graph, proto.graph
        for field in ("node", "initializer", "input", "value_info", "quantization_annotation"):
            new.ClearField(field)
        new.initializer.extend(tensor for tensor in old.initializer if tensor.name in live)
        originals = {tensor.name: tensor for tensor in old.initializer}
        for provisional, (weight, name) in self._constants.items():
            if provisional in live:
                tensor = new.initializer.add()
                if name in originals:
                    tensor.CopyFrom(originals[name])
                tensor.name = self._tensor(provisional).name = provisional if name in live else name
                live.add(tensor.name)
                attach(tensor, weight, store)
                self._resized[tensor.name] = dict(enumerate(weight.shape))
        for node in surgery.nodes:
            _export(node, new.node.add())
        # ONNX Runtime cannot prepare a weight that a caller might replace.
        always_listed = proto.ir_version < FIRST_IR_WITH_UNLISTED_INITIALIZERS
        new.input.extend(self._described(old.input, live if always_listed else inputs))
        new.value_info.extend(self._described(self._value_info, live))
        new.quantization_annotation.extend(note for note in old.quantization_annotation if note.tensor_name in live)
        if always_listed:
            listed = {value.name for value in new.input}
            unlisted = [tensor for tensor in new.initializer if tensor.name not in listed]
            new.input.extend(helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in unlisted)
        return Graph(proto, store, self.graph.place)

    def _described(self, values: Iterable[onnx.ValueInfoProto], live: set[str]) -> Iterable[onnx.ValueInfoProto]:
        for value in values:
            if value.name in live:
                copy = onnx.ValueInfoProto()
                copy.CopyFrom(value)
                for axis, size in enumerate(copy.type.tensor_type.shape.dim):
                    if (resized := self._resized.get(value.name, {}).get(axis)) is None:
                        continue
                    if size.HasField("dim_value"):
                        size.dim_value = resized
                    else:
                        size.ClearField("dim_param")
                yield copy

    def _tensor(self, name: str) -> gs.Variable:
        if not name:
            return gs.Variable.empty()
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def _node(self, proto: onnx.NodeProto, inputs: Sequence[str], captures: Sequence[str] = ()) -> gs.Node:
        return gs.Node(
            proto.op_type,
            proto.name,
            {"proto": proto, "captures": captures, "changes": {}},
            [self._tensor(name) for name in (*inputs, *captures)],
            [self._tensor(name) for name in proto.output],
        )

    def _fresh(self, name: str) -> str:
        candidate = name
        while candidate in self._taken:
            self._repeats[name] += 1
            candidate = f"{name}__{self._repeats[name]}"
        self._taken.add(candidate)
        return candidate


def without_listed_weights(graph: Graph) -> Graph:
    """For a model that is otherwise left as it is. The same graph if its inputs hold no weights."""
    edited = Editor(graph).finish()
    return edited if len(edited.proto.graph.input) < len(graph.proto.graph.input) else graph


def _export(node: gs.Node, proto: onnx.NodeProto) -> None:
    proto.CopyFrom(node.attrs["proto"])
    names, captures = [tensor.name for tensor in node.inputs], node.attrs["captures"]
    proto.input[:] = names[: len(names) - len(captures)]
    rename_captures(proto, dict(zip(captures, names[len(proto.input) :], strict=True)))
    proto.output[:] = [tensor.name for tensor in node.outputs]
    for key, value in node.attrs["changes"].items():
        for attribute in [attribute for attribute in proto.attribute if attribute.name == key]:
            proto.attribute.remove(attribute)
        if value is not None:
            proto.attribute.append(helper.make_attribute(key, value))
