"""What a runtime needs from a graph to run it on integer kernels. `passes.int8` reads it and holds no such facts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

AttributeValues = Mapping[str, tuple[object, ...]]


@dataclass(frozen=True, eq=False)
class QuantizationSpec:
    activation_type: Literal["uint8", "int8"]
    symmetric_activations: bool
    """Whether every activation has zero point 0. Weights always do."""
    weight_limit: int
    depthwise_weight_limit: int
    """The largest magnitude of a quantized weight."""
    integer_bias: bool
    """Whether a bias is int32 behind a DequantizeLinear. Otherwise it is float."""
    placement: Literal["outputs", "inputs"]
    """With "outputs", a kernel is an operator between DequantizeLinear and QuantizeLinear. With "inputs", only its
    inputs are quantized, and the runtime fuses the `epilogue_operators` and the next QuantizeLinear into it."""
    conversion_macs: float
    """The cost of converting one value between a float layer and an int8 layer, in float MACs."""
    scale_preserving_operators: frozenset[str] = frozenset()
    """These run on quantized values if their inputs and outputs share one scale and zero point."""
    requantizing_operators: frozenset[str] = frozenset()
    """These have integer kernels whose output has its own scale."""
    clip_operators: frozenset[str] = frozenset()
    """These are written as a Clip of the quantized values, or left to the saturation of QuantizeLinear."""
    epilogue_operators: frozenset[str] = frozenset()
    """These fuse into the preceding convolution. An Add among them takes its residual input quantized."""
    unsupported_attributes: Mapping[str, tuple[AttributeValues, ...]] = field(default_factory=dict)
    """Operator → patterns that its integer kernel rejects or computes wrongly. A node matches a pattern if each of
    the pattern's attributes has one of the listed values. No listed values means any value."""
    layout_sensitive_attributes: Mapping[str, tuple[AttributeValues, ...]] = field(default_factory=dict)
    """Patterns of float nodes that fail once the runtime converts them to the layout of its integer kernels."""
    dynamic_range: Literal["row", "tensor"] = "row"
    """The extent of an activation range that is computed at run time."""
    widens_ranges: bool = True
    """Whether ranges get extra headroom where few positions were observed, and at the top of a last layer."""
    source_types: frozenset[str] = frozenset({"float32", "float16"})
    """The weight types of the layers that are quantized."""
    lstm_operator: str | None = None
    """The runtime's own operator for an LSTM with int8 weights."""
    may_prefer_convolutions: bool = False
    """Whether a matrix product is faster as a 1×1 convolution on some processors, so that both forms are timed."""
    avoids_float_gemm: bool = False
    """Write MatMul so that the runtime cannot fuse it with an Add into a Gemm with a float bias."""
    isolates_float_nodes: bool = False
    """Keep a node that must stay float apart from DequantizeLinear, or the runtime quantizes it at load time."""
    guards_float_max_pool: bool = False
    """Write Mul(1, x) before a float MaxPool, which ONNX Runtime removes. OpenCV 5 takes a MaxPool for int8, and then
    asserts, if a chain of first operands leads back to a DequantizeLinear."""
