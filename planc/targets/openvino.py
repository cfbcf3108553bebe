"""OpenVINO on a CPU."""

from planc.targets.quantization import QuantizationSpec
from planc.targets.target import Target

TARGET = Target(
    name="openvino",
    runtime="openvino",
    architecture=None,
    channel_alignment=16,
    quantization=QuantizationSpec(
        activation_type="uint8",
        symmetric_activations=False,
        weight_limit=64,  # oneDNN's x86 kernels without VNNI add two products in 16 bits.
        depthwise_weight_limit=127,
        integer_bias=False,
        placement="inputs",
        conversion_macs=10,
        scale_preserving_operators=frozenset({"Concat", "MaxPool", "Resize", "Split"}),
        epilogue_operators=frozenset(
            {"Add", "Clip", "Elu", "Gelu", "HardSigmoid", "LeakyRelu", "Mish", "Mul", "PRelu", "Relu", "Sigmoid"}
        ),
        unsupported_attributes={"Resize": ({"mode": ("linear", "cubic")},)},
        may_prefer_convolutions=True,  # With AVX2 alone, its int8 FullyConnected is no faster than float.
    ),
)
