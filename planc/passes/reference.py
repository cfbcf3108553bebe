"""What an exact pass is proven against. It keeps every weight and size, and shares no code with the rewriter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.scopes import IF
from planc.graph.trace import Traced, with_outputs


@dataclass
class Reference:
    """The original graph, with masks put on the inputs of some nodes."""

    traced: Traced
    kept: dict[str, Mapping[int, Array]] = field(default_factory=dict)
    """Inner tensors to compare too, with the positions that the rewritten graph still has. A deep network with
    few live channels can hide a fault from its outputs."""
    zeroed: bool = False
    """The rewritten graph has the other positions too, and they may hold anything."""
    _nodes: dict[Node, list[onnx.NodeProto]] = field(default_factory=dict)
    _added: list[onnx.TensorProto] = field(default_factory=list)

    def mask(self, node: Node, port: int, mask: Array) -> None:
        """Multiply an input by zeros and ones."""
        self._filter(node, port, "Mul", mask.astype(self.traced.dtype(node.inputs[port])))

    def narrow(self, node: Node, port: int, axis: int, mask: Array) -> None:
        self._filter(node, port, "Gather", np.flatnonzero(mask), axis=axis)

    def widen(self, node: Node, axis: int, mask: Array) -> None:
        """Put a narrowed output back in its places. The others hold copies, which a later mask removes."""
        nodes = self._copy(node)
        nodes[-1].output[0] = narrow = f"planc/narrow{len(self._added)}"
        places = self._constant(np.maximum(np.cumsum(mask) - 1, 0))
        nodes.append(helper.make_node("Gather", [narrow, places], [node.output], axis=axis))

    def proto(self) -> onnx.ModelProto:
        graph = self.traced.graph
        masked = with_outputs(graph.proto, [])
        masked.graph.ClearField("node")
        masked.graph.node.extend(
            helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in self._added
        )
        masked.graph.node.extend(proto for node in graph.nodes for proto in self._nodes.get(node, [node.proto]))
        return masked

    def _filter(self, node: Node, port: int, op: str, operand: Array, **attributes: int) -> None:
        nodes, constant = self._copy(node), self._constant(operand)
        own = next(proto for proto in nodes if proto.doc_string == "own")
        filtered = helper.make_node(
            op, [own.input[port], constant], [f"{constant}/applied"], None, None, None, None, **attributes
        )
        nodes.insert(nodes.index(own), filtered)
        own.input[port] = filtered.output[0]

    def _copy(self, node: Node) -> list[onnx.NodeProto]:
        if node not in self._nodes:
            copy = onnx.NodeProto()
            copy.CopyFrom(node.proto)
            copy.doc_string = "own"
            self._nodes[node] = [copy]
        return self._nodes[node]

    def _constant(self, values: Array) -> str:
        self._added.append(numpy_helper.from_array(values, f"planc/mask{len(self._added)}"))
        return self._added[-1].name


def around_choices(traced: Traced) -> list[str]:
    """What goes into each discrete operator and what comes out. Only if the first agrees may the second differ."""
    nodes = [node for node in traced.graph.nodes if has(node.op, Trait.DISCRETE)]
    return [name for node in nodes for name in (*node.inputs, *node.outputs) if name and name not in traced.known]


def branch_ends(traced: Traced) -> list[str]:
    """What each branch returns, or the last that it computes at this size. To watch these runs every branch."""
    idle = traced.control.idle
    ends = [node for node in traced.control.scopes if node.op == IF or node.output in idle]
    return [name for node in ends for name in node.reads if name not in traced.known and name not in idle]
