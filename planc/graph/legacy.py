"""Operators of old opsets that ONNX Runtime runs and onnx's version converter rejects.

Each is rewritten with operators that are valid in its own opset, so that the converter can take over from there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.graph.model import Graph, Node

_MAX_INDEX = 2**63 - 1
_EQUIVALENT_HALF_PIXEL_MODES = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
"""tf_half_pixel_for_nn coordinates are half_pixel coordinates plus 0.5, which another nearest_mode compensates."""


class NodeBuilder:
    """Collects the nodes that replace `node`. The last one added produces the output of `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._nodes: list[onnx.NodeProto] = []

    def add_node(self, op: str, *operands: str | float | Array, **attributes: Any) -> str:
        """Add a node and return its output. An operand that is not a name becomes a float32 constant."""
        inputs = [
            operand
            if isinstance(operand, str)
            else self.add_node("Constant", value=numpy_helper.from_array(np.asarray(operand, np.float32)))
            for operand in operands
        ]
        output = f"{self.node.output}/planc_{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def get_nodes(self) -> list[onnx.NodeProto]:
        if not self._nodes:
            return [self.node.proto]
        self._nodes[-1].output[0], self._nodes[-1].name = self.node.output, self.node.proto.name
        return self._nodes


def normalize_batch_norms(graph: Graph) -> None:
    """Remove spatial=0, in place, from each BatchNormalization that has one parameter per channel.

    MXNet exports these. ONNX Runtime runs them only after fusing them, and then computes what spatial=1 does.
    """
    for node in graph.nodes:
        scale = graph.stored.get(node.input(1))
        if node.op == "BatchNormalization" and scale is not None and len(scale.dims) == 1:
            for attribute in [each for each in node.proto.attribute if each.name == "spatial" and not each.i]:
                node.proto.attribute.remove(attribute)


def replace_legacy_node(node: Node, opset: int) -> list[onnx.NodeProto]:
    """Return equivalent nodes that the version converter accepts: the node itself, unless it is a legacy form."""
    builder = NodeBuilder(node)
    if node.op in _STANDARD_OPERATOR_REWRITES:
        _STANDARD_OPERATOR_REWRITES[node.op](builder, node)
    elif node.op in _EXPERIMENTAL_OPERATOR_REWRITES and not onnx.defs.has(node.op, opset):
        _EXPERIMENTAL_OPERATOR_REWRITES[node.op](builder, node)
    return builder.get_nodes()


def _rewrite_batch_norm(builder: NodeBuilder, node: Node) -> None:
    """With spatial=0, the parameters have the shape of one sample."""
    if node.get("spatial", 1) or any(node.outputs[1:]):
        return
    data, scale, bias, mean, variance = node.inputs
    deviation = builder.add_node("Sqrt", builder.add_node("Add", variance, node.get("epsilon", 1e-5)))
    gain = builder.add_node("Div", scale, deviation)
    offset = builder.add_node("Sub", bias, builder.add_node("Mul", mean, gain))
    builder.add_node("Add", builder.add_node("Mul", data, gain), offset)


def _rewrite_pad(builder: NodeBuilder, node: Node) -> None:
    """Remove a `value` that the mode ignores. The converter would keep it as an attribute."""
    if "value" in node.attributes and node.get("mode", "constant") != "constant":
        builder.add_node("Pad", node.input(0), mode=node.get("mode"), pads=node.get("pads"))


def _rewrite_resize(builder: NodeBuilder, node: Node) -> None:
    nearest_mode = _EQUIVALENT_HALF_PIXEL_MODES.get(node.get("nearest_mode", "round_prefer_floor"))
    is_nearest = node.get("mode", "nearest") == "nearest"
    if node.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn" and is_nearest and nearest_mode:
        builder.add_node("Resize", *node.inputs, coordinate_transformation_mode="half_pixel", nearest_mode=nearest_mode)


def _rewrite_affine(builder: NodeBuilder, node: Node) -> None:
    builder.add_node("Add", builder.add_node("Mul", node.input(0), node.get("alpha", 1.0)), node.get("beta", 0.0))


def _rewrite_image_scaler(builder: NodeBuilder, node: Node) -> None:
    scaled = builder.add_node("Mul", node.input(0), node.get("scale", 1.0))
    builder.add_node("Add", scaled, np.reshape(node.get("bias", 0.0), (-1, 1, 1)))


def _rewrite_scale(builder: NodeBuilder, node: Node) -> None:
    builder.add_node("Mul", node.input(0), node.get("scale", 1.0))


def _rewrite_scaled_activation(builder: NodeBuilder, node: Node) -> None:
    """Write alpha × f(beta × x)."""
    op = "Tanh" if node.op == "ScaledTanh" else "Softplus"
    activated = builder.add_node(op, builder.add_node("Mul", node.input(0), node.get("beta", 1.0)))
    builder.add_node("Mul", activated, node.get("alpha", 1.0))


def _rewrite_crop(builder: NodeBuilder, node: Node) -> None:
    left, top, right, bottom = node.get("border")
    size = node.get("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _MAX_INDEX, -right or _MAX_INDEX]
    builder.add_node("Slice", node.input(0), starts=[top, left], ends=ends, axes=[2, 3])


def _rewrite_mean_variance_norm(builder: NodeBuilder, node: Node) -> None:
    """The axes are those of ONNX Runtime's kernel, which include the batch."""
    axes = [0, 1, 2, 3] if node.get("across_channels") else [0, 2, 3]
    centered = builder.add_node("Sub", node.input(0), builder.add_node("ReduceMean", node.input(0), axes=axes))
    if node.get("normalize_variance", 1):
        variance = builder.add_node("ReduceMean", builder.add_node("Mul", centered, centered), axes=axes)
        builder.add_node("Div", centered, builder.add_node("Sqrt", variance))


_Rewrites = dict[str, Callable[[NodeBuilder, Node], None]]
_STANDARD_OPERATOR_REWRITES: _Rewrites = {
    "BatchNormalization": _rewrite_batch_norm,
    "Pad": _rewrite_pad,
    "Resize": _rewrite_resize,
}
_EXPERIMENTAL_OPERATOR_REWRITES: _Rewrites = {
    "Affine": _rewrite_affine,
    "Crop": _rewrite_crop,
    "ImageScaler": _rewrite_image_scaler,
    "MeanVarianceNormalization": _rewrite_mean_variance_norm,
    "ParametricSoftplus": _rewrite_scaled_activation,
    "Scale": _rewrite_scale,
    "ScaledTanh": _rewrite_scaled_activation,
}
