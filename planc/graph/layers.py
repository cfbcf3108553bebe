"""Nodes that make channels from a constant weight, seen through one interface."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from planc.base.arrays import Array
from planc.graph.einsum import einsum_terms
from planc.graph.inference import product_order, projected_widths
from planc.graph.model import Graph, Node
from planc.graph.names import module_path, unique
from planc.graph.operators import GATES, Trait, form, has
from planc.graph.trace import UNKNOWN, Traced
from planc.graph.weights import is_float


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    name: str
    weight_shape: tuple[int, ...]
    data_port: int
    weight_port: int
    filter_axis: int
    """The weight's axis of output channels. In an affine layer, input channels lie on the other of its first two."""
    input_axis: int
    output_axis: int
    width: int
    input_width: int
    groups: int = 1

    @property
    def plain(self) -> bool:
        """A Conv, ConvTranspose, Gemm or MatMul."""
        return has(self.node.op, Trait.LAYER)

    @property
    def affine(self) -> bool:
        """A plain layer, or one with its activation fused in. Only these have `to_filters`, and a bias to shift."""
        return has(self.node.op, Trait.LAYER | Trait.ACTIVATES)

    @property
    def output(self) -> str:
        """A recurrence may return only its last state."""
        return next(filter(None, self.node.outputs), "")

    @property
    def data(self) -> str:
        return self.node.inputs[self.data_port]

    @property
    def weight(self) -> str:
        return self.node.inputs[self.weight_port]

    @property
    def transposed(self) -> bool:
        return self.node.op == "ConvTranspose"

    @property
    def taps(self) -> int:
        return prod(self.weight_shape[2:])

    @property
    def depthwise(self) -> bool:
        """Each output reads one input, so the layer hands channels on instead of making new ones."""
        return self.groups > 1 and self.groups == self.input_width

    def to_filters(self, weight: Array) -> Array:
        """The weight as [groups, outputs per group, inputs per group, taps]."""
        split = weight.reshape(self.groups, -1, self.weight_shape[1], self.taps)
        return split.swapaxes(1, 2) if self.filter_axis else split

    def from_filters(self, filters: Array) -> Array:
        return (filters.swapaxes(1, 2) if self.filter_axis else filters).reshape(self.weight_shape)


class _Layout(NamedTuple):
    """The fields of a Layer from `data_port` on."""

    data_port: int
    weight_port: int
    filter_axis: int
    input_axis: int
    output_axis: int
    width: int
    input_width: int
    groups: int = 1


def find_layers(traced: Traced) -> list[Layer]:
    """The plain layers."""
    return [layer for layer in find_all_layers(traced) if layer.plain]


def find_fed_layers(traced: Traced) -> list[Layer]:
    """The plain layers that samples reach. One that reads learned queries or a dead layer's constant sees none."""
    return [layer for layer in find_layers(traced) if layer.node.output not in traced.known]


def find_all_layers(traced: Traced) -> list[Layer]:
    """Also those that are fused or quantized, and recurrences, embedding tables and Einsum weights."""
    graph = traced.graph
    found = {node: layout for node in graph.nodes if (layout := _layout(traced, node))}
    # Numbered first, so that a layer has one name whether it is plain, fused or quantized.
    order = sorted(found, key=lambda node: not has(form(node.op).op, Trait.LAYER) or node.op == "DeformConv")
    names = dict(zip(order, unique(module_path(graph, node) for node in order), strict=True))
    return [
        Layer(node, names[node], traced[node.inputs[layout.weight_port]] or (), *layout)
        for node, layout in found.items()
    ]


def is_table(traced: Traced, node: Node) -> bool:
    """Whether a Gather reads rows of floats or of codes from a matrix. Wider integers are indices."""
    dtype = traced.dtype(table := node.input(0))
    return traced.rank(table) == 2 and (is_float(dtype) or (dtype.itemsize == 1 and "int" in dtype.name))


def following_batch_norm(graph: Graph, name: str) -> Node | None:
    """The BatchNorm with constant statistics that alone reads a tensor."""
    user = graph.only_user(name)
    return user if user and is_batch_norm(graph, user) else None


def is_batch_norm(graph: Graph, node: Node) -> bool:
    if node.op != "BatchNormalization" or node.get("training_mode") or not node.get("spatial", 1):
        return False
    return len(node.inputs) == 5 and not any(node.outputs[1:]) and graph.constants.issuperset(node.inputs[1:])


def _layout(traced: Traced, node: Node) -> _Layout | None:
    op, ports, _ = form(node.op)
    if has(op, Trait.CONVOLVES):
        return _convolution(traced, node, *ports[:2])
    if has(op, Trait.MULTIPLIES):
        return _product(traced, node, 0) or _product(traced, node, 1)
    if op in GATES:
        return _recurrence(traced, node)
    if op == "Einsum" and len(node.inputs) == 2:
        return _einsum(traced, node, 0) or _einsum(traced, node, 1)
    if op == "Gather" and is_table(traced, node) and not node.get("axis"):
        return _table(traced, node, 0)
    if op == "com.microsoft.EmbedLayerNormalization":
        return _table(traced, node, 2)
    if op == "com.microsoft.Attention" and len(shape := _weight_shape(traced, node, 0, 1)) == 2:
        return _Layout(0, 1, 1, -1, -1, projected_widths(node, shape[1])[-1], shape[0])
    return None


def _weight_shape(traced: Traced, node: Node, data_port: int, port: int) -> tuple[int, ...]:
    """Empty unless a constant weight is applied to something that varies."""
    data, weight = node.input(data_port), node.input(port)
    shape = traced[weight] or ()
    if not data or traced.is_constant(data) or not traced.is_constant(weight) or UNKNOWN in shape or 0 in shape:
        return ()
    return shape if is_float(traced.dtype(weight)) or form(node.op).quantized or node.op == "Gather" else ()


def _convolution(traced: Traced, node: Node, data_port: int, port: int) -> _Layout | None:
    shape, groups = _weight_shape(traced, node, data_port, port), node.get("group", 1)
    if len(shape) < 3 or not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        return None
    if node.op == "ConvTranspose":
        return _Layout(data_port, port, 1, 1, 1, shape[1] * groups, shape[0], groups)
    channels = -1 if node.get("channels_last") else 1
    return _Layout(data_port, port, 0, channels, channels, shape[0], shape[1] * groups, groups)


def _product(traced: Traced, node: Node, side: int) -> _Layout | None:
    """With the data as the left operand, or as the right."""
    data_port, port = (form(node.op).ports[at] for at in (side, 1 - side))
    shape = _weight_shape(traced, node, data_port, port)
    if shape and isinstance(node.get("N"), int) and isinstance(node.get("K"), int):  # Packed into bytes.
        return _Layout(data_port, port, 0, -1, -1, node.get("N"), node.get("K"))
    if len(shape) != 2:
        return None
    flip_a, flip_b = (product_order(node, at, 2)[0] for at in (0, 1))
    if side == 0:
        return _Layout(data_port, port, 1 - flip_b, -2 if flip_a else -1, -1, shape[1 - flip_b], shape[flip_b])
    vector = traced.rank(node.input(data_port)) == 1
    axes = -1 if flip_b or vector else -2, -1 if vector else -2
    return _Layout(data_port, port, flip_a, *axes, shape[flip_a], shape[1 - flip_a])


def _recurrence(traced: Traced, node: Node) -> _Layout | None:
    if len(shape := _weight_shape(traced, node, 0, 1)) != 3:
        return None
    plain = form(node.op)
    filters, inputs = (2, 1) if plain.quantized else (1, 2)
    return _Layout(0, 1, filters, -1, -1, shape[filters] // GATES[plain.op], shape[inputs])


def _einsum(traced: Traced, node: Node, data_port: int) -> _Layout | None:
    """The channels lie on the first axis of the result that the weight alone has: in attention, the heads."""
    shape = _weight_shape(traced, node, data_port, 1 - data_port)
    if len(shape) < 2 or traced[node.output] is None:
        return None
    terms, result = einsum_terms(node.get("equation", ""), [traced.rank(name) for name in node.inputs])
    data, weight = terms[data_port], terms[1 - data_port]
    made = next((letter for letter in result if letter in weight and letter not in data), None)
    summed = next((letter for letter in data if letter in weight and letter not in result), None)
    if not made or not summed or len(weight) != len(shape) or len(result) != traced.rank(node.output):
        return None
    axes = weight.index(made), data.index(summed), result.index(made)
    return _Layout(data_port, 1 - data_port, *axes, shape[weight.index(made)], shape[weight.index(summed)])


def _table(traced: Traced, node: Node, port: int) -> _Layout | None:
    ids = 0 if port else 1
    if len(shape := _weight_shape(traced, node, ids, port)) != 2 or node.input(ids) in traced.known:
        return None
    return _Layout(ids, port, 1, -1, -1, (traced[node.output] or shape)[-1], shape[0])
