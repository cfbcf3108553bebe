"""A CPU convolution for wide layers on small feature maps, as one matrix product for each kernel position.

There oneDNN spends most of its time on reordering the weights, and on products with padding.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from planc.training.bridge.operators.table import is_mapped

MAX_OUTPUT_PIXELS, MIN_CHANNEL_PAIRS_PER_PIXEL = 16, 48**2
"""The products beat oneDNN from 96 channels on for a 2×2 output, and from 192 on for a 4×4 output."""

Window = tuple[slice, slice, slice]
"""An index into a tensor in NHWC layout."""


def is_small_convolution(x: Tensor, weight: Tensor, strides: Sequence[int]) -> bool:
    """Return whether `SmallConvolution` is the faster kernel for a convolution without groups or dilation."""
    if not x.is_cpu or x.ndim != 4 or weight.shape[2:] == (1, 1):
        return False
    pixel_count = x.shape[2] * x.shape[3] / (strides[0] * strides[1])
    return pixel_count <= min(
        MAX_OUTPUT_PIXELS, weight.shape[0] * weight.shape[1] / MIN_CHANNEL_PAIRS_PER_PIXEL
    ) and not (torch.is_autocast_enabled("cpu") or is_mapped(x) or is_mapped(weight))


class SmallConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sequence[int], pads: Sequence[int]
    ) -> Tensor:
        axes = zip(x.shape[2:], weight.shape[2:], strides, pads, strict=True)
        output_size = [(size + 2 * pad - extent) // stride + 1 for size, extent, stride, pad in axes]
        context.taps = list(_find_taps(x.shape[2:], output_size, weight.shape[2:], strides, pads))
        context.save_for_backward(x, weight)
        output = torch.empty((len(x), len(weight), *output_size), dtype=x.dtype, memory_format=torch.channels_last)
        output[:] = 0 if bias is None else bias[:, None, None]
        inputs, outputs, filters = _to_nhwc(x), _to_nhwc(output), _to_nhwc(weight).contiguous()
        for (row, column), source, target in context.taps:
            outputs[target].add_(inputs[source].contiguous() @ filters[:, row, column].T)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,) = context.saved_tensors, gradients
        input_gradient, weight_gradient = (
            torch.zeros_like(tensor, memory_format=torch.channels_last) if is_needed else None
            for tensor, is_needed in zip((x, weight), context.needs_input_grad, strict=False)
        )
        inputs, filters = _to_nhwc(x), _to_nhwc(weight).contiguous()
        for (row, column), source, target in context.taps:
            part = _to_nhwc(gradient)[target].contiguous()
            if weight_gradient is not None:
                weight_gradient[:, :, row, column].addmm_(part.flatten(0, 2).T, inputs[source].flatten(0, 2))
            if input_gradient is not None:
                _to_nhwc(input_gradient)[source].add_(part @ filters[:, row, column])
        bias_gradient = gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return input_gradient, weight_gradient, bias_gradient, None, None


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _find_taps(*axes: Sequence[int]) -> Iterator[tuple[tuple[int, int], Window, Window]]:
    """Yield each kernel position with the input pixels that it reads and the output pixels that it adds to.

    `axes` are the input sizes, output sizes, kernel sizes, strides and pads. Padding is left out.
    """
    rows, columns = (_find_axis_taps(*axis) for axis in zip(*axes, strict=True))
    for (row, source_rows, target_rows), (column, source_columns, target_columns) in product(rows, columns):
        yield (row, column), (slice(None), source_rows, source_columns), (slice(None), target_rows, target_columns)


def _find_axis_taps(
    input_size: int, output_size: int, kernel_size: int, stride: int, pad: int
) -> Iterator[tuple[int, slice, slice]]:
    for index in range(kernel_size):
        offset = index - pad
        first, last = max(0, -(offset // stride)), min(output_size - 1, (input_size - 1 - offset) // stride)
        if first <= last:
            yield index, slice(first * stride + offset, last * stride + offset + 1, stride), slice(first, last + 1)
