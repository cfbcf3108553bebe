"""The integer kernels of ONNX Runtime's CPU provider, on any architecture."""

from planc.targets.quantization import QuantizationSpec

CPU_QUANTIZATION = QuantizationSpec(
    activation_type="uint8",
    symmetric_activations=False,
    weight_limit=127,
    depthwise_weight_limit=127,
    integer_bias=True,
    placement="outputs",
    conversion_macs=45,  # It includes the change of layout: float kernels use NCHWc, and integer kernels NHWC.
    scale_preserving_operators=frozenset(
        {"Flatten", "Identity", "MaxPool", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
    ),
    requantizing_operators=frozenset(
        {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"}
    ),
    clip_operators=frozenset({"Clip", "HardSigmoid", "Relu"}),
    unsupported_attributes={
        # QLinearAveragePool divides by the whole kernel size where a window overruns the padded input.
        "AveragePool": ({"dilations": ()}, {"ceil_mode": (1,), "count_include_pad": (1,)}),
        "Resize": (
            {"mode": ("linear", "cubic")},
            {"axes": ()},
            {"coordinate_transformation_mode": ("tf_crop_and_resize",)},
        ),
    },
    layout_sensitive_attributes={"Resize": ({"mode": ("cubic",)}, {"axes": ()})},
    lstm_operator="com.microsoft.DynamicQuantizeLSTM",
    avoids_float_gemm=True,
    isolates_float_nodes=True,
    guards_float_max_pool=True,
)
