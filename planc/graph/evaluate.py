"""Single operators on numpy arrays: shape arithmetic, gates, weights behind a Cast, and activations."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.graph.model import Node
from planc.graph.weights import along


class NotEvaluableError(Exception):
    pass


def evaluate(node: Node, inputs: Sequence[Array | None], opsets: Mapping[str, int]) -> list[Array]:
    """The common operators are written out here, because onnx's reference evaluator takes long to start."""
    try:
        with np.errstate(all="ignore"):
            if kernel := _KERNELS.get(node.op):
                return [np.asarray(kernel(node, *inputs))]
            from onnx.reference import ReferenceEvaluator

            feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
            return [np.asarray(value) for value in ReferenceEvaluator(node.proto, opsets=dict(opsets)).run(None, feeds)]
    except Exception as error:  # The inputs come from the user's file, and each kernel fails in its own way.
        raise NotEvaluableError(node.label) from error


def slice_bounds(node: Node, operands: Sequence[Array | None]) -> list[tuple[int, slice]]:
    """A Slice as (axis, slice) pairs. `operands` are its inputs after the data."""
    starts, ends, axes, steps = [*operands, None, None, None, None][:4]
    if starts is None or ends is None:
        starts, ends, axes = node.get("starts"), node.get("ends"), node.get("axes")
    if starts is None or ends is None:
        raise ValueError("a Slice needs starts and ends")
    columns = (
        range(len(starts)) if axes is None else axes,
        starts,
        ends,
        [1] * len(starts) if steps is None else steps,
    )
    return [
        (int(axis), slice(int(start), int(end), int(step))) for axis, start, end, step in zip(*columns, strict=True)
    ]


def _axes(node: Node, axes: Array | None) -> tuple[int, ...] | None:
    listed = node.integers("axes", axes)
    return None if listed is None else tuple(listed)


def _slice(node: Node, data: Array, *operands: Array | None) -> Array:
    index = [slice(None)] * data.ndim
    for axis, bounds in slice_bounds(node, operands):
        index[axis] = bounds
    return data[tuple(index)]


def _reshape(node: Node, data: Array, shape: Array) -> Array:
    copies = not node.get("allowzero", 0)
    return data.reshape([data.shape[axis] if size == 0 and copies else size for axis, size in enumerate(shape)])


def _divide(_: Node, left: Array, right: Array) -> Any:
    return (left - np.fmod(left, right)) // right if left.dtype.kind in "iu" else left / right


def _softmax(node: Node, data: Array) -> Any:
    axis = node.get("axis", -1)
    powers = np.exp(data - data.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _clip(node: Node, data: Array, low: Array | None = None, high: Array | None = None) -> Array:
    bounds = node.get("min") if low is None else low, node.get("max") if high is None else high
    return data if all(bound is None for bound in bounds) else data.clip(*bounds)


def _erf(data: Array) -> Any:
    return np.vectorize(math.erf, otypes=[data.dtype])(data)


def _gelu(node: Node, data: Array) -> Any:
    if node.get("approximate") == "tanh":
        return data * (1 + np.tanh(math.sqrt(2 / math.pi) * (data + 0.044715 * data**3))) / 2
    return data * (1 + _erf(data / math.sqrt(2))) / 2


def _dequantize(node: Node, codes: Array, scale: Array, zero: Array | None = None) -> Array:
    def spread(values: Array) -> Array:
        axis, wide = node.get("axis", 1), values.astype(np.float32)
        if block := node.get("block_size"):
            return wide.repeat(block, axis).take(np.arange(codes.shape[axis]), axis)
        return along(wide, axis, codes.ndim) if values.size > 1 else wide.reshape(())

    values: Array = (codes.astype(np.float32) - (0 if zero is None else spread(zero))) * spread(scale)
    return values.astype(scale.dtype)


def _filled(node: Node, shape: Array) -> Array:
    value = np.float32(0) if node.get("value") is None else numpy_helper.to_array(node.get("value")).reshape(())
    return np.full(shape, value)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: function(*inputs)


def _sigmoid(data: Array) -> Any:
    return 1 / (1 + np.exp(-data))


# fmt: off
_UFUNCS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Equal": np.equal, "Erf": _erf,
    "Exp": np.exp, "Floor": np.floor, "Greater": np.greater, "Identity": np.asarray, "Less": np.less,
    "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not, "Or": np.logical_or,
    "Reciprocal": np.reciprocal, "Sigmoid": _sigmoid, "Sqrt": np.sqrt, "Sub": np.subtract, "Tanh": np.tanh,
    "Where": np.where,
}
# fmt: on
_KERNELS: dict[str, Callable[..., Any]] = {
    **{op: _plain(function) for op, function in _UFUNCS.items()},
    "Cast": lambda node, data: data.astype(helper.tensor_dtype_to_np_dtype(node.get("to"))),
    "CastLike": lambda _, data, like: data.astype(like.dtype),
    "Clip": _clip,
    "Concat": lambda node, *parts: np.concatenate(parts, node.get("axis")),
    "ConstantOfShape": _filled,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Expand": lambda _, data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape))),
    "Gather": lambda node, data, indices: data.take(indices, node.get("axis", 0)),
    "Gelu": _gelu,
    "HardSigmoid": lambda node, data: np.clip(data * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1),
    "HardSwish": lambda _, data: data * np.clip(data / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda node, data: np.where(data < 0, data * node.get("alpha", 0.01), data),
    "Max": lambda _, *parts: reduce(np.maximum, parts),
    "Min": lambda _, *parts: reduce(np.minimum, parts),
    "Mod": lambda node, left, right: (np.fmod if node.get("fmod") else np.mod)(left, right),
    "Pow": lambda _, base, power: np.power(base, power).astype(base.dtype),
    "Range": lambda _, start, limit, delta: np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Relu": lambda _, data: np.maximum(data, 0),
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": _softmax,
    "Squeeze": lambda node, data, axes=None: data.squeeze(_axes(node, axes)),
    "Sum": lambda _, *parts: reduce(np.add, parts),
    "Transpose": lambda node, data: data.transpose(node.get("perm")),
    "Unsqueeze": lambda node, data, axes=None: np.expand_dims(data, _axes(node, axes) or ()),
}
