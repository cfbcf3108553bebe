"""ONNX Runtime on an Arm64 CPU."""

from dataclasses import replace

from planc.targets.onnxruntime import CPU_QUANTIZATION
from planc.targets.target import Target

TARGET = Target(
    name="onnxruntime-arm64",
    runtime="onnxruntime",
    architecture="arm64",
    channel_alignment=16,
    # MLAS has its symmetric GEMM, which runs 1×1 convolutions, only for int8 activations.
    quantization=replace(CPU_QUANTIZATION, activation_type="int8"),
)
