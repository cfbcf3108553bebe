"""TensorRT, with explicit quantization."""

from planc.targets.quantization import QuantizationSpec
from planc.targets.target import Target

TARGET = Target(
    name="tensorrt",
    runtime="tensorrt",
    architecture=None,
    channel_alignment=32,
    quantization=QuantizationSpec(
        activation_type="int8",
        symmetric_activations=True,
        weight_limit=127,
        depthwise_weight_limit=127,
        integer_bias=False,
        placement="inputs",
        conversion_macs=10,
        # None is listed as scale-preserving: the builder itself moves QuantizeLinear up through MaxPool and the like.
        epilogue_operators=frozenset({"Add", "Clip", "HardSigmoid", "LeakyRelu", "Mul", "Relu", "Sigmoid"}),
    ),
)
