"""Convolutions, dense layers, pooling and normalization."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planc.graph.windows import padding_before, window_span
from planc.training.bridge.operators.convolution import SmallConvolution, is_small_convolution
from planc.training.bridge.operators.table import operator

Sizes = list[int] | tuple[int, ...]


def _padding(x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str) -> list[list[int]]:
    """The padding before and after each spatial axis."""
    rank = len(kernel)
    if not auto_pad.startswith("SAME"):
        return [list(pads[:rank] or [0] * rank), list(pads[rank:] or [0] * rank)]
    totals = [
        max(0, window_span(-(-size // stride), extent, stride, dilation) - size)
        for size, extent, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    before = [padding_before(total, auto_pad) for total in totals]
    return [before, [total - first for total, first in zip(totals, before, strict=True)]]


def pad_last_axes(x: Tensor, before: Sizes, after: Sizes, value: float = 0.0) -> Tensor:
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


@operator("Conv", per_sample=True)
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = pad_last_axes(x, before, after), [0] * rank
    if group == 1 and max(dilations) == 1 and is_small_convolution(x, weight, strides):
        result: Tensor = SmallConvolution.apply(x, weight, bias, strides, before)
        return result
    return (torch.conv1d, torch.conv2d, torch.conv3d)[rank - 1](x, weight, bias, strides, before, dilations, group)


@operator("ConvTranspose", per_sample=True)
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    rank = x.ndim - 2
    strides, dilations, zeros = strides or [1] * rank, dilations or [1] * rank, [0] * rank
    function = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)[rank - 1]
    whole = pad_last_axes(
        function(x, weight, None, strides, zeros, zeros, group, dilations), zeros, output_padding or zeros
    )
    before, after = pads[:rank] or zeros, pads[rank:] or zeros
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
        totals = [size - target for size, target in zip(whole.shape[2:], wanted, strict=True)]
        before = [padding_before(total, auto_pad) for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    cropped = pad_last_axes(whole, [-amount for amount in before], [-amount for amount in after])
    return cropped if bias is None else cropped + _per_channel(bias, x)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """MatMul and Add in one kernel."""
    if x.ndim < 2 or weight.ndim != 2 or bias.shape != weight.shape[1:] or not x.is_floating_point():
        return x @ weight + bias
    return torch.addmm(bias, x.flatten(0, -2), weight).view(*x.shape[:-1], len(bias))


@operator("MaxPool", per_sample=True)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not _torch_pads(before, after, kernel_shape):
        x, before = pad_last_axes(x, before, after, -torch.inf), [0] * rank
    function = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[rank - 1]
    return function(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


@operator("AveragePool", per_sample=True)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    if any(dilation != 1 for dilation in dilations):
        raise NotImplementedError("PyTorch has no dilated average pooling")
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    before, after = _padding(x, kernel_shape, strides, [1] * rank, pads, auto_pad)
    function = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[rank - 1]
    if _torch_pads(before, after, kernel_shape):
        return function(x, kernel_shape, strides, before, bool(ceil_mode), bool(count_include_pad))
    means, covered = (
        function(pad_last_axes(values, before, after), kernel_shape, strides, 0, bool(ceil_mode))
        for values in (x, torch.ones_like(x[:1, :1]))
    )
    return means if count_include_pad else means / covered


def _torch_pads(before: Sizes, after: Sizes, kernel: Sizes) -> bool:
    """PyTorch's pooling pads both ends alike, by half the kernel at most."""
    return before == after and all(2 * amount <= extent for amount, extent in zip(before, kernel, strict=True))


@operator("LpPool", per_sample=True)
def lp_pool(x: Tensor, *, kernel_shape: Sizes, p: int = 2, **window: Any) -> Tensor:
    means = average_pool(x.abs() ** p, kernel_shape=kernel_shape, count_include_pad=1, **window)
    # The root of zero has no gradient.
    return (means * math.prod(kernel_shape)).clamp(min=torch.finfo(x.dtype).tiny) ** (1 / p)


@operator("GlobalLpPool", per_sample=True)
def global_lp_pool(x: Tensor, p: int = 2) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)
    return norms


@operator("GlobalAveragePool", per_sample=True)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool", per_sample=True)
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


@operator("BatchNormalization", per_sample=True)
def frozen_batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    """For statistics that the graph computes. Stored ones get a real BatchNorm module."""
    return (x - _per_channel(mean, x)) * _per_channel(scale * (variance + epsilon).rsqrt(), x) + _per_channel(shift, x)


@operator("InstanceNormalization", per_sample=True)
def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, shift, epsilon)


@operator("GroupNormalization", per_sample=True)
def group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # Before opset 21 there is one scale for each group.
    return functional.group_norm(
        x, num_groups, scale.repeat_interleave(repeats), shift.repeat_interleave(repeats), epsilon
    )


def normalize_axis(x: Tensor, scale: Tensor | None, shift: Tensor | None, *, axis: int, epsilon: float) -> Tensor:
    """Layer normalization along `axis` alone. `scale` and `shift` broadcast against `x`."""
    if axis % x.ndim == x.ndim - 1 and all(vector is None or vector.shape == x.shape[-1:] for vector in (scale, shift)):
        return functional.layer_norm(x, x.shape[-1:], scale, shift, epsilon)
    x = functional.layer_norm(x.movedim(axis, -1), [x.shape[axis]], eps=epsilon).movedim(-1, axis)
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


@operator("LayerNormalization", broadcast_rank=2, default_axis=-1)
def layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if scale.shape == x.shape[axis:] and (shift is None or shift.shape == scale.shape):
        return functional.layer_norm(x, scale.shape, scale, shift, epsilon)
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if shift is None else scaled + shift


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x * (x.square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True) + epsilon).rsqrt() * scale


@operator("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return functional.normalize(x, p, axis)


@operator("LRN", per_sample=True)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    # PyTorch's own puts the longer half of an even window first, and ONNX last.
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


@operator("Dropout", per_sample=True, host_inputs=(1, 2))
def dropout(x: Tensor, ratio: Tensor | float = 0.5, training_mode: Tensor | None = None, seed: int = 0) -> Tensor:
    return functional.dropout(x, float(ratio)) if training_mode else x
