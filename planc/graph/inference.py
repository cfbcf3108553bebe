"""Output shapes that onnx cannot infer: of ONNX Runtime's own operators, and of GroupNormalization at opset 18."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper

from planc.graph.model import Node
from planc.graph.operators import MICROSOFT, Trait, form, has

Shape = tuple[int, ...]
Typed = tuple[int, Shape | None]
"""An element type and a shape: 0 and None where they are unknown, or the operand is left out."""
NOTHING: Typed = (0, None)
UNKNOWN = -1
PLAIN_OPSET = 21


class _Operands:
    def __init__(self, node: Node, given: Sequence[Typed]) -> None:
        self.node, self._given = node, given

    def has(self, port: int) -> bool:
        return bool(self.node.input(port))

    def element(self, port: int = 0) -> int:
        return self._given[port][0]

    def shape(self, port: int = 0, *ranks: int) -> Shape:
        shape = self._given[port][1] if self.has(port) else None
        if shape is None or (ranks and len(shape) not in ranks):
            raise ValueError(f"operand {port} is missing, or has the wrong rank")
        return shape

    def count(self, attribute: str, *multiples: int) -> int:
        """An attribute that must be positive, and divide these sizes."""
        value = self.node.get(attribute)
        if not isinstance(value, int) or value < 1 or any(size % value for size in multiples if size != UNKNOWN):
            raise ValueError(f"{attribute} does not fit")
        return value


def infer_outputs(node: Node, operands: Sequence[Typed]) -> list[Typed] | None:
    """None for an operator that is not known here. Raises ValueError if the node is against its specification."""
    if not (infer := _inference(node.op)):
        return None
    found = []
    if all(element and shape is not None for name, (element, shape) in zip(node.inputs, operands, strict=True) if name):
        try:
            found = infer(_Operands(node, operands))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, IndexError, TypeError) as error:
            raise ValueError(str(error)) from error
    return [*found, *[NOTHING] * len(node.outputs)][: len(node.outputs)]


def product_order(node: Node, port: int, rank: int) -> list[int]:
    """The axes of a product's operand, in the order in which a plain MatMul would take them."""
    side, order = "AB"[port], list(range(rank))
    if node.get(f"transBatch{side}") and rank > 2:
        order = [*order[1:-1], 0, rank - 1]
    return [*order[:-2], order[-1], order[-2]] if node.get(f"trans{side}") and rank > 1 else order


def projected_widths(node: Node, total: int) -> list[int]:
    """Of the queries, keys and values that one packed weight makes."""
    stated = node.get("qkv_hidden_sizes")
    return stated if stated and isinstance(stated, list) else [total // 3] * 3


def _inference(op: str) -> Callable[[_Operands], list[Typed]] | None:
    if op in _INFERENCES:
        return _INFERENCES[op]
    if not op.startswith(MICROSOFT):
        return None
    if has(op, Trait.POINTWISE):
        return _pointwise
    return _INFERENCES.get(form(op).op) or (_as_plain if form(op).op != op else None)


def _as_plain(given: _Operands) -> list[Typed]:
    """What onnx infers for the plain form."""
    node, (op, ports, _) = given.node, form(given.node.op)
    if node.get("channels_last") or "nchwc" in node.op:  # Only a run shows how the runtime lays these out.
        return []
    schema = onnx.defs.get_schema(op, PLAIN_OPSET)
    shapes = [given.shape(port) for port in ports[: schema.min_input]]
    if op == "MatMul":
        shapes = [tuple(shape[at] for at in product_order(node, side, len(shape))) for side, shape in enumerate(shapes)]
    elif op == "LSTM":  # Its quantized weights are transposed.
        shapes[1:] = [(shape[0], shape[2], shape[1]) for shape in shapes[1:]]
    elif "group" in node.attributes:
        given.count("group", shapes[1][0])
    types = {
        str(at): helper.make_tensor_type_proto(
            TensorProto.BOOL if (op, at) == ("Where", 0) else TensorProto.FLOAT,
            [None if size == UNKNOWN else size for size in shape],
        )
        for at, shape in enumerate(shapes)
    }
    plain = helper.make_node(op, list(types), [f"output{at}" for at in range(len(node.outputs))])
    plain.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name in schema.attributes)
    inferred = onnx.shape_inference.infer_node_outputs(schema, plain, types)
    tensors = [inferred.get(name, onnx.TypeProto()).tensor_type for name in plain.output]
    return [
        (_element(given), tuple(size.dim_value if size.HasField("dim_value") else UNKNOWN for size in each.shape.dim))
        if each.HasField("shape")
        else NOTHING
        for each in tensors
    ]


def _element(given: _Operands) -> int:
    match given.node.op.removeprefix(MICROSOFT):
        case "QGemm":
            return given.element(8) if given.has(8) else TensorProto.FLOAT
        case "MatMulIntegerToFloat" | "QAttention":
            return given.element(2)
        case "QLinearWhere":
            return given.element(1)
    return given.element()


def _unchanged(given: _Operands) -> list[Typed]:
    return [(given.element(), given.shape())]


def _pointwise(given: _Operands) -> list[Typed]:
    if given.has(1) and given.shape()[-1] not in (UNKNOWN, *given.shape(1, 1)):
        raise ValueError("the bias does not fit")
    return _unchanged(given)


def _group_normalization(given: _Operands) -> list[Typed]:
    given.count("num_groups", given.shape()[1])
    given.shape(1, 1)
    given.shape(2, 1)
    return _unchanged(given)


def _layer_normalization(given: _Operands) -> list[Typed]:
    shape = given.shape()
    given.shape(1, *range(len(shape) + 1))
    at = range(len(shape))[given.node.get("axis", -1)]
    statistic = (given.node.get("stash_type", TensorProto.FLOAT), (*shape[:at], *[1] * (len(shape) - at)))
    return [*_unchanged(given), statistic, statistic]


def _skip_normalization(given: _Operands) -> list[Typed]:
    given.shape(1, 2, 3)
    given.shape(2, 1)
    whole, statistic = (given.element(), given.shape(0, 2, 3)), (TensorProto.FLOAT, (*given.shape()[:-1], 1))
    return [whole, statistic, statistic, whole]


def _embedding(given: _Operands) -> list[Typed]:
    batch, tokens = given.shape(0, 2)
    given.shape(3, 2)
    element = TensorProto.FLOAT if form(given.node.op).quantized else given.element(2)
    whole = (element, (batch, tokens, given.shape(2, 2)[1]))
    return [whole, (TensorProto.INT32, (batch,)), whole]


def _quantization(given: _Operands) -> list[Typed]:
    if (scales := prod(given.shape(1, 0, 1))) > 1 and given.shape()[given.node.get("axis", 1)] not in (UNKNOWN, scales):
        raise ValueError("the scales do not fit")
    codes = given.element(2) if given.has(2) else TensorProto.UINT8
    return [(given.element(1) if "Dequantize" in given.node.op else codes, given.shape())]


def _packed_product(given: _Operands) -> list[Typed]:
    return [(given.element(), (*given.shape()[:-1], given.count("N")))]


def _packed_table(given: _Operands) -> list[Typed]:
    table, at = list(given.shape(0)), given.node.get("gather_axis", 0)
    if given.element() == TensorProto.UINT8:
        table[-1] *= 8 // max(given.node.get("bits", 4), 1)
    return [(given.element(2), (*table[:at], *given.shape(1), *table[at:][1:]))]


def _quantized_concat(given: _Operands) -> list[Typed]:
    shapes, at = np.array([given.shape(port) for port in range(2, len(given.node.inputs), 3)]), given.node.get("axis")
    shape = shapes.max(axis=0).tolist()
    shape[at] = _sum(*shapes[:, at].tolist())
    return [(given.element(1), tuple(shape))]


def _projecting_attention(given: _Operands) -> list[Typed]:
    batch, tokens, _ = given.shape(0, 3)
    total = given.shape(1, 2)[1]
    queries, keys, values = projected_widths(given.node, total)
    if queries + keys + values != total or queries != keys or min(queries, values) < 1:
        raise ValueError("qkv_hidden_sizes does not fit")
    heads, past = given.count("num_heads", queries, values), form(given.node.op).ports[4]
    present = (2, batch, heads, _cached(given, past, tokens), keys // heads)
    return [(_element(given), (batch, tokens, values)), (_element(given), present)]


def _multi_head_attention(given: _Operands) -> list[Typed]:
    batch, tokens, *width = given.shape(0, 3, 5)
    if len(width) > 1:  # Queries, keys and values are packed.
        return [(given.element(), (batch, tokens, width[0] * width[2]))]
    if not given.has(2):
        return _unchanged(given)
    keys, values = given.shape(1, 3, 4), given.shape(2, 3, 4)
    heads = given.count("num_heads", width[0], *values[2:] * (len(values) == 3))
    hidden = values[-1] if len(values) == 3 else values[-1] * heads
    length = _cached(given, 6, keys[-2])
    presents = [(batch, heads, length, size // heads) for size in (width[0], hidden)]
    shapes = [(batch, tokens, max(hidden, UNKNOWN)), *presents, (batch, heads, tokens, length)]
    return [(given.element(), shape) for shape in shapes]


def _group_query_attention(given: _Operands) -> list[Typed]:
    batch, tokens, width = given.shape(0, 3)
    heads = given.count("num_heads")
    shared = given.count("kv_num_heads", heads)
    size, left = divmod(width, heads if given.has(1) else heads + 2 * shared)
    if width == UNKNOWN:
        return []
    if left or given.has(1) != given.has(2):
        raise ValueError("the heads do not fit")
    length = _cached(given, 3, tokens)
    present = (given.element(3 if given.has(3) else 0), (batch, shared, length, size))
    scores = (given.element(), (batch, heads, tokens, length))
    return [(given.element(), (batch, tokens, heads * size)), present, present, scores]


def _cached(given: _Operands, past: int, new: int) -> int:
    """The number of keys, if the cache is full."""
    return _sum(new, given.shape(past, 4, 5)[-2]) if given.has(past) else new


def _sum(*sizes: int) -> int:
    return UNKNOWN if UNKNOWN in sizes else sum(sizes)


_INFERENCES: dict[str, Callable[[_Operands], list[Typed]]] = {
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _layer_normalization,  # ONNX Runtime writes it into opsets that lack it.
    "SimplifiedLayerNormalization": _layer_normalization,
    "com.microsoft.Attention": _projecting_attention,
    "com.microsoft.DequantizeLinear": _quantization,
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.GatherBlockQuantized": _packed_table,
    "com.microsoft.GroupNorm": _unchanged,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MatMulBnb4": _packed_product,
    "com.microsoft.MatMulNBits": _packed_product,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.QLinearConcat": _quantized_concat,
    "com.microsoft.QuantizeLinear": _quantization,
    "com.microsoft.RotaryEmbedding": _unchanged,
    "com.microsoft.SkipLayerNormalization": _skip_normalization,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_normalization,
}
