"""ONNX Runtime on an x86 CPU."""

from dataclasses import replace

from planc.targets.onnxruntime import CPU_QUANTIZATION
from planc.targets.target import Target

TARGET = Target(
    name="onnxruntime-x86",
    runtime="onnxruntime",
    architecture="x86",
    channel_alignment=16,
    # Without VNNI, two uint8 × int8 products are added in 16 bits, which saturates with larger weights. Depthwise
    # kernels widen each product first.
    quantization=replace(CPU_QUANTIZATION, weight_limit=64),
)

QUANTIZATION_0_2 = replace(
    TARGET.quantization,
    unsupported_attributes={"Resize": ({"mode": ("cubic",)}, {"antialias": (1,)})},
    layout_sensitive_attributes={},
    dynamic_range="tensor",
    widens_ranges=False,
    source_types=frozenset({"float32"}),
    lstm_operator=None,
    avoids_float_gemm=False,
    isolates_float_nodes=False,
    guards_float_max_pool=False,
)
"""The scheme of the locks that planc 0.2 wrote. Their goldens fix its structure."""
