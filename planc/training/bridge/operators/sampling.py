"""Operators that read a map at computed places."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.table import operator

_MODES = {"linear": "bilinear", "cubic": "bicubic"}
"""Opset 20 renamed them. PyTorch has the older names."""


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    return functional.grid_sample(x, grid, _MODES.get(mode, mode), padding_mode, bool(align_corners))


@operator("RoiAlign", decides=True)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    pooled = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    for image, (left, top, right, bottom) in zip(images, regions * spatial_scale - 0.5 * centred, strict=True):
        rows, down = _taps(top, bottom, x.shape[2], output_height, sampling_ratio, centred)
        columns, across = _taps(left, right, x.shape[3], output_width, sampling_ratio, centred)
        # The axes are channel, then bin, point and tap down, then the same across.
        terms = x[image][:, rows][..., columns] * down[..., None, None, None] * across
        # ONNX defines the maximum over the weighted taps, not over the points that they interpolate.
        pooled.append((terms.sum((3, 6)).mean((2, 4)) if mode == "avg" else terms.amax((2, 3, 5, 6)))[None])
    return torch.cat(pooled)


def _taps(start: Tensor, end: Tensor, size: int, bins: int, points: int, centred: bool) -> tuple[Tensor, Tensor]:
    """The two pixels around each point along one side of a region, and their weights, as [bins, points, 2]."""
    length = end - start if centred else (end - start).clamp(min=1)
    points = points or max(1, math.ceil(length.item() / bins))
    places = start + (torch.arange(bins * points, device=start.device) + 0.5) * length / (bins * points)
    inside = (places >= -1) & (places <= size)
    places = places.clamp(0, size - 1)
    low, beyond = places.long(), places.frac()
    pixels = torch.stack([low, (low + 1).clamp(max=size - 1)], 1)
    weights = torch.stack([1 - beyond, beyond], 1) * inside[:, None]
    return pixels.reshape(bins, points, 2), weights.reshape(bins, points, 2)


@operator("DeformConv")
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> Tensor:
    """Each tap is read where its offset points, and the taps then meet the filters as channels."""
    kernel, out = weight.shape[2:], offsets.shape[2:]
    steps = torch.meshgrid(*(torch.arange(size, device=x.device) for size in (*kernel, *out)), indexing="ij")
    moves = offsets.reshape(-1, *kernel, 2, *out).unbind(3)
    places = [steps[at] * dilations[at] + steps[at + 2] * strides[at] - pads[at] + moves[at] for at in (0, 1)]
    grid = torch.stack([(2 * places[at] + 1) / x.shape[2 + at] - 1 for at in (1, 0)], -1).flatten(1, 3)
    taps = functional.grid_sample(x.reshape(len(x) * offset_group, -1, *x.shape[2:]), grid, align_corners=False)
    if mask is not None:
        taps = taps * mask.reshape(len(taps), 1, *taps.shape[2:])
    return torch.conv2d(taps.reshape(len(x), -1, *out), weight.flatten(1)[..., None, None], bias, groups=group)
