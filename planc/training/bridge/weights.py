"""Which stored tensors of a graph are weights. ONNX does not say, so it follows from how they are used."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod

import onnx
from onnx import TensorProto

from planc.graph.model import Node, subgraphs
from planc.graph.operators import Trait, form, has, parameter_ports

MADE_UP_NAME = re.compile(r"/|const|\btmp_|_tmp\b|^p2o\.", re.IGNORECASE)
"""What exporters call the plain numbers of a model's source code."""
FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}

Use = tuple[onnx.NodeProto, int]


def stored_tensors(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """Initializers and the tensors of Constant nodes, by the name that nodes read them under."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
    return stored


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from nested(body.node)


class Roles:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.stored = stored_tensors(graph)
        self.producers = {name: node for node in nested(graph.node) for name in node.output}
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for node in nested(graph.node):
            for position, name in enumerate(node.input):
                self.uses[name].append((node, position))

    def source(self, name: str) -> str:
        """The tensor behind any Identity nodes."""
        while name in self.producers and self.producers[name].op_type == "Identity":
            name = self.producers[name].input[0]
        return name

    def is_weight(self, name: str) -> bool:
        return any(self._learns(name, use) for use in self._final_uses(name)) and _may_learn(self.stored[name])

    @cached_property
    def layers(self) -> dict[str, set[int]]:
        """The outputs of the convolutions and products that learn, each with the widths that its weight allows."""
        widths = defaultdict(set)
        for name, tensor in self.stored.items():
            for node, position in self._final_uses(name):
                op = form(Node(node).op).op
                if has(op, Trait.LAYER | Trait.WEIGHS) and position < 2 and _may_learn(tensor):
                    widths[node.output[0]].update(tensor.dims[: 1 if op == "Conv" else None])
        return dict(widths)

    def is_statistic(self, name: str) -> bool:
        return any(node.op_type == "BatchNormalization" and position > 2 for node, position in self._final_uses(name))

    def _final_uses(self, name: str) -> Iterator[Use]:
        pending = list(self.uses[name])
        while pending:
            node, position = pending.pop()
            if position == 0 and _passes_on(node):
                pending += [use for output in node.output for use in self.uses[output]]
            else:
                yield node, position

    def _learns(self, name: str, use: Use) -> bool:
        node, position = use
        if position in parameter_ports(Node(node).op):
            return True
        if node.op_type == "Gather":
            return position == 0 and len(self.stored[name].dims) == 2
        if node.op_type in ("BiasGelu", "FastGelu"):
            return position == 1
        return node.op_type in ("Add", "Mul") and is_vector(self.stored[name]) and self.is_shift_or_scale(name, use)

    def is_shift_or_scale(self, name: str, use: Use) -> bool:
        """Strides, epsilons and the 3 of hard-swish are added and multiplied too."""
        (node, position), size = use, prod(self.stored[name].dims)
        is_bias = node.op_type == "Add" and size in self.layers.get(node.input[1 - position], ())
        has_module_name = "." in name and not MADE_UP_NAME.search(name)
        return is_bias or (has_module_name and (size == 1 or any(size in sizes for sizes in self.layers.values())))


def _passes_on(node: onnx.NodeProto) -> bool:
    """Whether a weight is still one behind the node. Behind a Gather, it is a table."""
    return has(node.op_type, Trait.MOVES | Trait.QUANTIZES) and not node.op_type.startswith("Gather")


def is_vector(tensor: TensorProto) -> bool:
    return sum(size > 1 for size in tensor.dims) <= 1


def _may_learn(tensor: TensorProto) -> bool:
    """A layer whose weights are 0, 1, 2, … takes the expected value of a distribution, as box decoders do."""
    size = prod(tensor.dims)
    counts_up = size > 2 and is_vector(tensor) and (onnx.numpy_helper.to_array(tensor).ravel() == range(size)).all()
    return tensor.data_type in FLOATS and not counts_up
