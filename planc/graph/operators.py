"""What is known about each operator, apart from its pruning rule. Code asks for traits, and never lists operators."""

from enum import Flag, auto
from functools import cache
from typing import NamedTuple

MICROSOFT = "com.microsoft."


class Trait(Flag):
    CONVOLVES = auto()
    MULTIPLIES = auto()
    """A matrix product."""
    POINTWISE = auto()
    POOLS_WINDOWS = auto()
    POOLS_ALL = auto()
    RESAMPLES = auto()
    RECURS = auto()
    NORMALIZES = auto()
    RESHAPES = auto()
    """The same elements in the same order."""
    REORDERS = auto()
    PICKS = auto()
    COPIES = auto()
    CASTS = auto()
    MEASURES = auto()
    """Reads the shape of its input, and not its values."""
    HOMOGENEOUS = auto()
    """f(g·x) = g·f(x) for g > 0."""
    DISCRETE = auto()
    """A tiny change of the input can make another choice."""
    RANDOM = auto()
    QUANTIZES = auto()
    """To integer codes, or back."""
    ACTIVATES = auto()
    """A convolution or a Gemm with its activation fused in."""
    WEIGHS = auto()
    """Sums its input by float weights, and is no plain layer."""
    ROTATES = auto()
    """Applies fixed tables of sines and cosines."""
    HEAVY = auto()
    """Does as much arithmetic as a layer, in a way that is not counted."""
    WRAPS = auto()
    """Exporters and quantizers put it between a stored weight and its layer."""
    NEEDS_BLOCKS = auto()
    """Leaves ONNX Runtime's fast path unless its channels fill whole blocks."""

    LAYER = CONVOLVES | MULTIPLIES
    POOLS = POOLS_WINDOWS | POOLS_ALL
    MOVES = RESHAPES | REORDERS | PICKS | CASTS
    """Every element of the output is one of the first input."""


_OPERATORS = {
    Trait.CONVOLVES: "Conv ConvTranspose",
    Trait.MULTIPLIES: "Gemm MatMul",
    Trait.POINTWISE: """
        Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
        Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor GeGLU Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
        IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu
        Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum SwiGLU Swish Tan Tanh ThresholdedRelu
        Where Xor com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu""",
    Trait.POOLS_WINDOWS: "AveragePool MaxPool LpPool",
    Trait.POOLS_ALL: "GlobalAveragePool GlobalMaxPool GlobalLpPool",
    Trait.RESAMPLES: "Resize Upsample",
    Trait.RECURS: "LSTM GRU RNN",
    Trait.NORMALIZES: """
        BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization
        SimplifiedLayerNormalization""",
    Trait.RESHAPES: "Dropout Flatten Identity Reshape Squeeze Unsqueeze",
    Trait.REORDERS: "DepthToSpace SpaceToDepth Transpose",
    Trait.PICKS: "Gather GatherND Slice Split",
    Trait.COPIES: "Concat Expand Pad Tile",
    Trait.CASTS: "Cast CastLike",
    Trait.MEASURES: "Shape Size",
    Trait.HOMOGENEOUS: "AveragePool Identity LeakyRelu MaxPool PRelu Relu Reshape Resize Transpose Upsample",
    Trait.DISCRETE: "ArgMax ArgMin Floor Hardmax NonMaxSuppression NonZero Round TopK",
    Trait.RANDOM: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    Trait.QUANTIZES: "QuantizeLinear DequantizeLinear com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear",
    Trait.ACTIVATES: "com.microsoft.FusedConv com.microsoft.FusedGemm",
    Trait.WEIGHS: """
        DeformConv Einsum GRU LSTM RNN com.microsoft.Attention com.microsoft.FusedConv com.microsoft.FusedGemm
        com.microsoft.FusedMatMul""",
    Trait.ROTATES: "RotaryEmbedding com.microsoft.RotaryEmbedding",
    Trait.WRAPS: "Cast DequantizeLinear Identity QuantizeLinear Transpose",
    Trait.NEEDS_BLOCKS: "AveragePool Concat MaxPool",
    Trait.HEAVY: """
        CausalConvWithState LinearAttention com.microsoft.BeamSearch com.microsoft.CDist com.microsoft.EPContext
        com.microsoft.GatedDeltaNet com.microsoft.GreedySearch com.microsoft.MoE com.microsoft.QMoE
        com.microsoft.Sampling com.microsoft.WhisperBeamSearch""",
}


class Form(NamedTuple):
    """The plain operator that a fused or quantized one computes, and the port of each of that one's operands."""

    op: str
    ports: tuple[int, ...]
    quantized: bool = False


# A product's third operand is its bias, whether or not the plain operator has a port for one.
_FORMS = {
    "ConvInteger": Form("Conv", (0, 1), True),
    "DeformConv": Form("Conv", (0, 1, 3)),
    "MatMulInteger": Form("MatMul", (0, 1), True),
    "QLinearConv": Form("Conv", (0, 3, 8), True),
    "QLinearMatMul": Form("MatMul", (0, 3), True),
} | {
    MICROSOFT + op: form
    for op, form in {
        "BiasGelu": Form("Add", (0, 1)),
        "DynamicQuantizeLSTM": Form("LSTM", tuple(range(8)), True),
        "DynamicQuantizeMatMul": Form("MatMul", (0, 1, 4), True),
        "FastGelu": Form("Add", (0, 1)),
        "FusedConv": Form("Conv", (0, 1, 2)),
        "FusedGemm": Form("Gemm", (0, 1, 2)),
        "FusedMatMul": Form("MatMul", (0, 1)),
        "GatherBlockQuantized": Form("Gather", (0, 1), True),
        "MatMulBnb4": Form("MatMul", (0, 1), True),
        "MatMulIntegerToFloat": Form("MatMul", (0, 1, 6), True),
        "MatMulNBits": Form("MatMul", (0, 1, 5), True),
        "QAttention": Form("com.microsoft.Attention", (0, 1, 2, 5, 8), True),
        "QEmbedLayerNormalization": Form("com.microsoft.EmbedLayerNormalization", tuple(range(8)), True),
        "QGemm": Form("Gemm", (0, 3, 6), True),
        "QLinearAdd": Form("Add", (0, 3), True),
        "QLinearAveragePool": Form("AveragePool", (0,), True),
        "QLinearConv": Form("Conv", (0, 3, 8), True),
        "QLinearGlobalAveragePool": Form("GlobalAveragePool", (0,), True),
        "QLinearLeakyRelu": Form("LeakyRelu", (0,), True),
        "QLinearMul": Form("Mul", (0, 3), True),
        "QLinearSigmoid": Form("Sigmoid", (0,), True),
        "QLinearSoftmax": Form("Softmax", (0,), True),
        "QLinearWhere": Form("Where", (0, 1, 4), True),
        "nchwc.Conv": Form("Conv", (0, 1, 2)),
    }.items()
}
MOST_OPERANDS = 32
_OWN_PORTS = tuple(range(MOST_OPERANDS))

_PARAMETERS = {
    **dict.fromkeys(_OPERATORS[Trait.NORMALIZES].split(), (1, 2)),
    **dict.fromkeys(_OPERATORS[Trait.RECURS].split(), (1, 2, 3, 7)),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Einsum": (0, 1, 2),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1, 2),
    "PRelu": (1,),
    "com.microsoft.Attention": (1, 2),
    "com.microsoft.EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "com.microsoft.GroupNorm": (1, 2),
    "com.microsoft.GroupQueryAttention": (11, 14, 15),
    "com.microsoft.MultiHeadAttention": (3,),
    "com.microsoft.SkipLayerNormalization": (2, 3, 4),
    "com.microsoft.SkipSimplifiedLayerNormalization": (2, 3),
}
"""The operands of plain operators that are learned, if they are constant."""

KEY_PORTS = {
    "Attention": (1, 4),
    "com.microsoft.Attention": (0, 4),
    "com.microsoft.GroupQueryAttention": (0, 3),
    "com.microsoft.MultiHeadAttention": (1, 6),
}
"""Of each attention: the operands that hold a row for each new key, and for each cached one."""

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def operators(traits: Trait) -> list[str]:
    """Those that have any of the traits."""
    return [op for trait in traits for op in _OPERATORS[trait].split()]


@cache
def has(op: str, traits: Trait) -> bool:
    return op in operators(traits)


@cache
def form(op: str) -> Form:
    """A plain operator is its own form."""
    return _FORMS.get(op) or Form(op, _OWN_PORTS)


def quantized_operators() -> list[str]:
    return [op for op, plain in _FORMS.items() if plain.quantized]


def parameter_ports(op: str) -> list[int]:
    plain = form(op)
    return [plain.ports[operand] for operand in _PARAMETERS.get(plain.op, ()) if operand < len(plain.ports)]


def is_described(op: str) -> bool:
    """Whether anything here says what the operator's constants are."""
    return has(op, ~Trait(0)) or op in _FORMS or op in _PARAMETERS
