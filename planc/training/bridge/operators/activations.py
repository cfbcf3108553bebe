"""Activations that have settings or several inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.table import operator


@operator("LeakyRelu", per_sample=True)
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("Elu", per_sample=True)
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu", per_sample=True)
def selu(x: Tensor, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * functional.elu(x, alpha)


@operator("Gelu", "com.microsoft.Gelu", per_sample=True)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("Swish", per_sample=True)
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


@operator("HardSigmoid", per_sample=True)
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return functional.hardtanh(alpha * x + beta, 0, 1)


@operator("Celu", per_sample=True)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@operator("ThresholdedRelu", per_sample=True)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Shrink", per_sample=True)
def shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0)


@operator("GeGLU")
def gelu_gate(gate: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate) * x


@operator("SwiGLU")
def swish_gate(gate: Tensor, x: Tensor, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha) * x


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, "tanh")


@operator("com.microsoft.QuickGelu", per_sample=True)
def quick_gelu(x: Tensor, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha)
