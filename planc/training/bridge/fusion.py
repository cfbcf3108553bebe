"""Replacing the node sequences that exporters write with the PyTorch kernels that they came from.

Only the steps change. The graph and its weights stay as they are.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators import OPERATORS
from planc.training.bridge.operators.attention import attend
from planc.training.bridge.operators.layers import apply_linear, normalize_axis
from planc.training.bridge.operators.quantization import fake_quantize
from planc.training.bridge.operators.table import Operator, integers
from planc.training.bridge.patterns import Match, Matcher, Pattern
from planc.training.bridge.steps import Step

Constants = Mapping[str, Tensor]
Attributes = dict[str, Any] | None


@dataclass(frozen=True)
class Fusion:
    pattern: Pattern
    operator: Operator
    inputs: Sequence[str] = ("x",)
    """The pattern's variables that the operator takes. One that is not bound is passed as None."""
    get_attributes: Callable[[Match, Constants], Attributes] = lambda match, constants: {}
    """Returns None if the operator cannot replace the match."""
    weights: Sequence[str] = ()
    """The variables that, where bound, must be stored tensors."""


def fuse_steps(
    steps: Sequence[Step], outputs: Sequence[str], constants: Constants, stored_names: Container[str]
) -> list[Step]:
    """`constants` holds the values that do not train, and `stored_names` also names the weights."""
    matcher = Matcher(steps, outputs, constants)
    fused_steps: list[Step] = []
    replaced_ids: set[int] = set()
    # The last step of a sequence is its root, so going backwards finds the longest match first.
    for step in reversed(steps):
        if id(step) not in replaced_ids:
            fused_step, members = _fuse_at(step, matcher, stored_names)
            fused_steps.append(fused_step)
            replaced_ids.update(map(id, members))
    return fused_steps[::-1]


def _fuse_at(root: Step, matcher: Matcher, stored_names: Container[str]) -> tuple[Step, Sequence[Step]]:
    """Return the step that replaces `root`, and all the steps that it replaces."""
    for fusion in FUSIONS:
        for match in matcher.find_matches(fusion.pattern, root):
            if any(match.names[key] not in stored_names for key in fusion.weights if key in match.names):
                continue
            if (attributes := fusion.get_attributes(match, matcher.constants)) is not None:
                inputs = [match.names.get(variable, "") for variable in fusion.inputs]
                needs_float32 = all(step.needs_float32 for step in match.steps)
                step = replace(root, inputs=inputs, operator=fusion.operator, attributes=attributes)
                return replace(step, needs_float32=needs_float32), match.steps
    return root, ()


def _get_scalar(match: Match, constants: Constants, variable: str) -> float:
    """Return 1 if `variable` is not bound."""
    return constants[match.names[variable]].item() if variable in match.names else 1.0


def _get_attention_attributes(match: Match, constants: Constants) -> Attributes:
    softmax = match.get_steps("Softmax")[0].attributes
    axis = softmax.get("axis", -1 if softmax["opset"] >= 13 else 1)
    divisor = _get_scalar(match, constants, "#divisor")
    scale = math.prod(_get_scalar(match, constants, name) for name in ("#query_scale", "#key_scale", "#scale"))
    if not (axis == -1 or axis >= 2) or not divisor or len({id(step) for step in match.get_steps("Softmax")}) > 1:
        return None
    return {"scale": scale / divisor, "axis": axis, "opset": softmax["opset"]}


def _get_layer_norm_attributes(match: Match, constants: Constants) -> Attributes:
    reductions = set()
    for step in match.get_steps("ReduceMean"):
        axes = constants.get(step.inputs[1], ()) if len(step.inputs) > 1 else step.attributes.get("axes", ())
        reductions.add((*integers(axes), step.attributes.get("keepdims", 1)))
    match list(reductions):
        case [(axis, 1)]:
            return {"axis": axis, "epsilon": _get_scalar(match, constants, "#epsilon")}
    return None


def _get_hard_swish_attributes(match: Match, constants: Constants) -> Attributes:
    for step in match.get_steps("HardSigmoid"):
        alpha, beta = step.attributes.get("alpha", 0.2), step.attributes.get("beta", 0.5)
        if not math.isclose(alpha, 1 / 6, rel_tol=1e-5) or beta != 0.5:
            return None
    return {}


def _get_clip_attributes(match: Match, constants: Constants) -> Attributes:
    low, high = (constants[match.names[variable]] for variable in ("#low", "#high"))
    return {"min_val": low.item(), "max_val": high.item()} if low.is_floating_point() and low < high else None


def _get_power_attributes(match: Match, constants: Constants) -> Attributes:
    exponent = constants[match.names["#exponent"]]
    return {"exponent": int(exponent)} if exponent.ndim == 0 and exponent.item() in (2, 3) else None


def _get_quantization_attributes(match: Match, constants: Constants) -> Attributes:
    """Both nodes must have the same constant scales, and one zero point for all channels."""
    names = [match.names[variable] for variable in ("scale", "output_scale", "zero_point", "output_zero_point")]
    if any(name not in constants for name in names) or any(step.attributes.get("block_size") for step in match.steps):
        return None
    scale, output_scale, zero_point, output_zero_point = (constants[name] for name in names)
    axes = {step.attributes.get("axis", 1) for step in match.steps}
    zero_points = {*integers(zero_point), *integers(output_zero_point)}
    if len(axes) > 1 or len(zero_points) > 1 or not torch.equal(scale, output_scale) or scale.min() <= 0:
        return None
    limits, offset = torch.iinfo(zero_point.dtype), zero_points.pop()
    tensor_scale = scale.item() if scale.numel() == 1 else None
    return {"low": limits.min - offset, "high": limits.max - offset, "axis": axes.pop(), "tensor_scale": tensor_scale}


def _make_product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBE = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH = ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", "x", ("Mul", 0.044715, _CUBE))))
_RELU6 = ("Clip", ("Add", "x", 3.0), 0.0, 6.0)
_HARD_SWISH = [
    ("Mul", "x", [("HardSigmoid", "x"), ("Div", _RELU6, 6.0)]),
    ("Div", ("Mul", "x", _RELU6), 6.0),
    _make_product("x", _RELU6, 1 / 6),
]

_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_VARIANCE = ("ReduceMean", [("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED)])
_NORMALIZED = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "#epsilon")))
_LAYER_NORM = [("Add", ("Mul", _NORMALIZED, "scale"), "shift"), ("Mul", _NORMALIZED, "scale"), _NORMALIZED]

_PRODUCT = ("MatMul", [("Mul", "queries", "#query_scale"), "queries"], [("Mul", "keys", "#key_scale"), "keys"])
_SCORES = [("Mul", _PRODUCT, "#scale"), ("Div", _PRODUCT, "#divisor"), _PRODUCT]
_SOFTMAX = ("Softmax", [("Add", _SCORES, "mask"), _SCORES])
_ATTENTION = ("MatMul", [("Where", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX), _SOFTMAX], "values")

_QUANTIZED = ("QuantizeLinear", "x", "scale", "zero_point")

FUSIONS = (
    Fusion(
        _ATTENTION,
        Operator(attend, broadcast_rank=3),
        ("queries", "keys", "values", "mask"),
        _get_attention_attributes,
    ),
    Fusion(
        _LAYER_NORM,
        Operator(normalize_axis, broadcast_rank=2, default_axis=-1),
        ("x", "scale", "shift"),
        _get_layer_norm_attributes,
        weights=("scale", "shift"),
    ),
    Fusion(
        ("Add", ("MatMul", "x", "weight"), "bias"),
        Operator(apply_linear, broadcast_rank=3),
        ("x", "weight", "bias"),
        weights=("bias",),
    ),
    Fusion(
        ("DequantizeLinear", _QUANTIZED, "output_scale", "output_zero_point"),
        Operator(fake_quantize, broadcast_rank=2, default_axis=1),
        ("x", "scale"),
        _get_quantization_attributes,
    ),
    Fusion(_make_product("x", ("Add", _ERF, 1.0), 0.5), OPERATORS["Gelu"]),
    Fusion(
        _make_product("x", ("Add", _TANH, 1.0), 0.5),
        OPERATORS["Gelu"],
        get_attributes=lambda match, constants: {"approximate": "tanh"},
    ),
    Fusion(("Mul", "x", ("Sigmoid", "x")), OPERATORS["Swish"]),
    Fusion(_HARD_SWISH, OPERATORS["HardSwish"], get_attributes=_get_hard_swish_attributes),
    # With tensors as bounds or exponent, these two have no vectorized backward kernel.
    Fusion(
        ("Clip", "x", "#low", "#high"),
        Operator(functional.hardtanh, per_sample=True),
        get_attributes=_get_clip_attributes,
    ),
    Fusion(("Pow", "x", "#exponent"), Operator(torch.pow, per_sample=True), get_attributes=_get_power_attributes),
)
