"""Quantization. Codes are held as floats, so that gradients pass straight through the rounding."""

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.table import DTYPES, operator

ROUNDING_MARGIN = 0.49
"""Values this far outside the integer range round to its limit, and keep their gradient."""


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole tensor, for one axis or for blocks, in a shape that fits `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(()) if values.numel() == 1 else values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero is None:
        zero = torch.zeros_like(scale, dtype=DTYPES[output_dtype] if output_dtype else torch.uint8)
    steps, limits = x / _spread(scale, x, axis, block_size), torch.iinfo(zero.dtype)
    quantized = steps.detach().round() + (steps - steps.detach()) + _spread(zero.float(), x, axis, block_size)
    # `clamp` would pass no gradient to the values that round to a limit, such as each channel's largest weight.
    clipped = quantized.detach().clamp(limits.min, limits.max)
    return torch.where(quantized == clipped, quantized, clipped)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    return steps * _spread(scale, x, axis, block_size)


def fake_quantize(x: Tensor, scale: Tensor, *, low: int, high: int, axis: int, tensor_scale: float | None) -> Tensor:
    """QuantizeLinear and DequantizeLinear in one. `low` and `high` are the integer limits less the zero point.

    Rounding the output of `hardtanh` in place hides it from autograd, which gives the straight-through gradient.
    """
    x, lower_bound, upper_bound = x.float(), low - ROUNDING_MARGIN, high + ROUNDING_MARGIN
    if tensor_scale is not None:
        clipped = functional.hardtanh(x, lower_bound * tensor_scale, upper_bound * tensor_scale)
        clipped.detach().div_(scale.reshape(())).round_().mul_(tensor_scale)
        return clipped
    scale = _spread(scale, x, axis, 0)
    quantized = functional.hardtanh(x / scale, lower_bound, upper_bound)
    quantized.detach().round_()
    return quantized * scale
