"""Elementwise arithmetic and reductions."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.table import DTYPES, Integers, integers, operator

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BitwiseNot": torch.bitwise_not,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Mish": functional.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}

_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, keepdim=True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, dim=axes, keepdim=True),
    "ReduceLogSum": lambda x, axes: x.sum(axes, keepdim=True).log(),
    "ReduceLogSumExp": lambda x, axes: x.logsumexp(axes, keepdim=True),
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "ReduceMin": lambda x, axes: x.amin(axes, keepdim=True),
    "ReduceProd": lambda x, axes: reduce(lambda rest, axis: rest.prod(axis, keepdim=True), axes, x),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
}


def _map(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def _fold(function: Callable[[Tensor, Tensor], Tensor], *terms: Tensor) -> Tensor:
    return reduce(function, terms)


def _reduce(
    function: Callable[[Tensor, list[int]], Tensor],
    x: Tensor,
    axes: Integers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = [] if axes is None else integers(axes)
    if not listed and noop_with_empty_axes:
        return function(x.unsqueeze(0), [0]).squeeze(0)
    listed = listed or list(range(x.ndim))
    result = function(x, listed)
    return result if keepdims else result.squeeze(listed)


for _name, _unary in _UNARY.items():
    operator(_name, per_sample=True)(partial(_map, _unary))
for _name, _binary in _FOLDS.items():
    operator(_name, broadcast_rank=3 if _name == "MatMul" else 1)(partial(_fold, _binary))
for _name, _reduction in _REDUCTIONS.items():
    operator(_name, host_inputs=(1,))(partial(_reduce, _reduction))


@operator("Div", broadcast_rank=1)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator("Mean")
def mean(*terms: Tensor) -> Tensor:
    return _fold(torch.add, *terms) / len(terms)


@operator("BitShift")
def shift_bits(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return x << amount if direction == "LEFT" else x >> amount


@operator("IsInf")
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow", broadcast_rank=1)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    return base.pow(exponent).to(base.dtype)


@operator("Where", broadcast_rank=1)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Clip", per_sample=True)
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@operator("Cast", per_sample=True)
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


def _normalize(function: Callable[[Tensor, int], Tensor], x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


def _one_at_largest(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1.0)


operator("Softmax", broadcast_rank=2, default_axis=-1)(partial(_normalize, torch.softmax))
operator("LogSoftmax")(partial(_normalize, torch.log_softmax))
operator("Hardmax")(partial(_normalize, _one_at_largest))


@operator("ArgMax")
def arg_max(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, keepdim=bool(keepdims))
    return x.argmax(axis, keepdim=bool(keepdims))


@operator("ArgMin")
def arg_min(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return arg_max(-x, axis, keepdims, select_last_index)


@operator("TopK", host_inputs=(1,))
def top_k(x: Tensor, k: Tensor, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    # torch.topk breaks ties in no stated order; ONNX takes the lower index.
    return tuple(part.narrow(axis, 0, int(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


@operator("CumSum", host_inputs=(1,))
def cumulative_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    sums = x.flip(along).cumsum(along, dtype=x.dtype).flip(along) if reverse else x.cumsum(along, dtype=x.dtype)
    return sums - x if exclusive else sums


@operator("CumProd", host_inputs=(1,))
def cumulative_product(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    if reverse:
        return cumulative_product(x.flip(along), axis, exclusive).flip(along)
    if exclusive:
        x = torch.cat([torch.ones_like(x.narrow(along, 0, 1)), x.narrow(along, 0, x.shape[along] - 1)], along)
    return x.cumprod(along, dtype=x.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
