"""Changing the numbers of a layer, wherever the file keeps them."""

import numpy as np
from onnx import helper

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.graph.defaults import input_defaults
from planc.graph.edit import Editor
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.layers import Layer, is_batch_norm
from planc.graph.model import Node
from planc.graph.operators import form
from planc.graph.trace import Traced
from planc.graph.weights import along, is_float

BIAS_PORT, MEAN_PORT = 2, 3
ADDEND_PORT = 3
"""A FusedConv adds this tensor before its activation."""
ABOUT_ZERO = 1e-3
"""As a share of the root mean square over a layer."""


def writable(traced: Traced, name: str) -> bool:
    """Whether a constant holds floats. New values for quantized codes would need new scales."""
    root = stored_as(traced, name)
    producer = traced.graph.producer.get(traced.graph.source(root))
    quantized = producer is not None and "Dequantize" in producer.op
    overridable = traced.graph.source(root) in memoize(
        traced.graph, input_defaults, lambda: input_defaults(traced.graph)
    )
    return traced.is_constant(name) and is_float(traced.dtype(root)) and not quantized and not overridable


def write(editor: Editor, traced: Traced, node: Node, port: int, values: Array) -> None:
    """Replace a constant input, in the type that the file stores it in."""
    name = node.inputs[port]
    root = stored_as(traced, name)
    made = editor.constant(np.ascontiguousarray(values, traced.dtype(root)), root)
    if traced.dtype(root) != traced.dtype(name):
        made = editor.insert(node, "Cast", [made], to=traced.types[name].element)
    editor.set_input(node, port, made)


def output_bias(traced: Traced, layer: Layer) -> Array:
    """What the node itself adds to each output channel. NaN where that is not one constant."""
    name, axis = layer.node.input(BIAS_PORT), layer.output_axis if form(layer.node.op).op == "Gemm" else -1
    if layer.affine and not name:
        return np.zeros(layer.width)
    if not layer.affine or (vector := channel_vector(traced, name, axis, layer.width)) is None:
        return np.full(layer.width, np.nan)
    bias: Array = vector * layer.node.get("beta", 1.0)
    return bias


def activated(traced: Traced, layer: Layer, sums: Array) -> Array:
    """An affine layer's output, given its sums with their bias. NaN where that depends on more."""
    node = layer.node
    if node.input(ADDEND_PORT):
        return np.full_like(sums, np.nan)
    if not (op := node.get("activation")):
        return sums
    listed = node.get("activation_params") or [node.get(f"activation_{key}") for key in ("alpha", "beta")]
    keys = ("min", "max") if op == "Clip" else ("alpha", "beta")
    activation = Node(helper.make_node(op, ["x"], ["y"], **dict(zip(keys, listed, strict=False))))
    try:
        return np.where(np.isnan(sums), np.nan, evaluate(activation, [sums], traced.graph.opsets)[0])
    except NotEvaluableError:
        return np.full_like(sums, np.nan)


def batch_norm_affine(traced: Traced, norm: Node) -> tuple[Array, Array]:
    """The gain and offset of each channel."""
    scale, shift, mean, variance = map(traced.floats, norm.inputs[1:])
    gain = scale / np.sqrt(variance + norm.get("epsilon", 1e-5))
    return gain, shift - mean * gain


def about_zero(energy: Array) -> Array:
    """Which filters are too small to count, given their squared norms."""
    small: Array = energy <= ABOUT_ZERO**2 * energy.mean()
    return small


def channel_vector(traced: Traced, name: str, axis: int, width: int) -> Array | None:
    """A constant that varies along one axis at most, as one value for each channel. `axis` counts from the end."""
    shape = traced[name] or ()
    if not traced.is_constant(name) or any(size != 1 for at, size in enumerate(shape) if at - len(shape) != axis):
        return None
    return np.broadcast_to(traced.floats(name).reshape(-1), width) if traced.size(name) in (1, width) else None


def bias_slot(traced: Traced, layer: Layer) -> tuple[Node, int, float] | None:
    """The existing constant that can shift a layer's outputs: its node, its port, and the sign and scale it takes."""
    node, graph = layer.node, traced.graph
    slots = [(node, BIAS_PORT, node.get("beta", 1.0))] if node.input(BIAS_PORT) else []
    user = graph.only_user(node.output) if layer.plain else None  # Else an activation comes first.
    if user and is_batch_norm(graph, user) and layer.output_axis % traced.rank(node.output) == 1:
        slots.append((user, MEAN_PORT, -1.0))
    elif user and user.op == "Add":
        port = int(user.inputs[0] == node.output)
        if (
            channel_vector(traced, user.inputs[port], from_end(traced, node.output, layer.output_axis), layer.width)
            is not None
        ):
            slots.append((user, port, 1.0))
    fits = (
        slot for slot in slots if traced.size(name := slot[0].inputs[slot[1]]) == layer.width and writable(traced, name)
    )
    return next((slot for slot in fits if slot[2]), None)


def shift_output(editor: Editor, traced: Traced, layer: Layer, shift: Array) -> None:
    """Add a constant to each output channel, with a new bias if the layer has none."""
    node = layer.node
    if slot := bias_slot(traced, layer):
        owner, port, factor = slot
        old = traced.floats(owner.inputs[port])
        write(editor, traced, owner, port, old + shift.reshape(old.shape) / factor)
        return
    bias = shift.astype(traced.dtype(layer.weight))
    if node.op != "MatMul" and not node.input(BIAS_PORT) and layer.data_port == 0:
        editor.set_constant(node, BIAS_PORT, bias, f"{layer.name}.bias")
        editor.set_attribute(node, "beta", None)
    elif layer.plain:
        spread = along(bias, 0, -from_end(traced, node.output, layer.output_axis))
        editor.append(node, "Add", editor.constant(spread, f"{layer.name}.bias"))


def from_end(traced: Traced, name: str, axis: int) -> int:
    return axis if axis < 0 else axis - traced.rank(name)


def stored_as(traced: Traced, name: str) -> str:
    """The constant behind any Cast and Transpose."""
    while (node := traced.graph.producer.get(name)) and node.op in ("Cast", "Transpose"):
        name = node.input(0)
    return name
