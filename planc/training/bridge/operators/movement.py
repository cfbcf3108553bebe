"""Operators that move, select or make values, and the arithmetic of shapes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from planc.training.bridge.operators.layers import pad_last_axes
from planc.training.bridge.operators.table import Integers, integers, operator


@operator("Identity", per_sample=True)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@operator("ConstantOfShape", host_inputs=(0,))
def fill(shape: Tensor, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(1) if value is None else value
    return torch.full(integers(shape), value.item(), dtype=value.dtype, device=shape.device)


@operator("Range", decides=True)
def count(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype, device=start.device)


@operator("Reshape", host_inputs=(1,))
def reshape(x: Tensor, shape: Integers, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))])


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", host_inputs=(1,))
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(integers(axes))


@operator("Unsqueeze", host_inputs=(1,))
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    listed = integers(axes)
    for axis in sorted(axis % (x.ndim + len(listed)) for axis in listed):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@operator("Expand", host_inputs=(1,))
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, integers(shape)))  # type: ignore[no-untyped-call]


@operator("Tile", host_inputs=(1,))
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(integers(repeats))


@operator("Concat", broadcast_rank=2, default_axis=0)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split", broadcast_rank=2, default_axis=0, host_inputs=(1,))
def split(
    x: Tensor, split: Integers | None = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    sizes = math.ceil(x.shape[axis] / output_count) if split is None else integers(split)
    return tuple(torch.split(x, sizes, axis))


@operator("SplitToSequence", host_inputs=(1,))
def split_to_sequence(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(torch.split(x, 1, axis) if keepdims else x.unbind(axis))
    return list(torch.split(x, integers(split) if split.ndim else int(split), axis))


@operator("SequenceAt", host_inputs=(1,))
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[int(position)]


@operator("Slice", host_inputs=(1, 2, 3, 4))
def slice_(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Tensor | None = None
) -> Tensor:
    along = range(len(starts)) if axes is None else integers(axes)
    strides = [1] * len(starts) if steps is None else integers(steps)
    # The gradient of a slice is contiguous in the order of its axes. Slicing an NHWC view keeps it channels-last.
    is_channels_last = x.ndim == 4 and x.stride(1) == 1
    if is_channels_last:
        x, along = x.permute(0, 2, 3, 1), [(0, 3, 1, 2)[axis] for axis in along]
    for axis, start, end, step in zip(along, integers(starts), integers(ends), strides, strict=True):
        size = x.shape[axis]
        start, end, step = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # PyTorch slices forwards only.
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x.permute(0, 3, 1, 2) if is_channels_last else x


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        return torch.stack([gather_nd(*pair, batch_dims - 1) for pair in zip(x, indices, strict=True)])
    return x[indices.unbind(-1)]


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise NotImplementedError(f"the reduction {reduction!r} is not translated")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@operator("Trilu", host_inputs=(1,))
def triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@operator("Pad", host_inputs=(1, 2, 3))
def pad(
    x: Tensor, pads: Integers, value: Tensor | float | None = None, axes: Tensor | None = None, mode: str = "constant"
) -> Tensor:
    amounts = integers(pads)
    before, after = [0] * x.ndim, [0] * x.ndim
    for position, axis in enumerate(range(x.ndim) if axes is None else integers(axes)):
        before[axis], after[axis] = amounts[position], amounts[position + len(amounts) // 2]
    if min(amounts, default=0) < 0 and mode != "constant":
        raise NotImplementedError(f"negative pads in the mode {mode!r} are not translated")
    if mode == "constant":
        return pad_last_axes(x, before, after, float(value or 0))
    for axis, size in enumerate(x.shape):
        if before[axis] or after[axis]:
            wanted = torch.arange(-before[axis], size + after[axis], device=x.device)
            mirrored = size - 1 - (wanted % max(2 * size - 2, 1) - (size - 1)).abs()
            x = x.index_select(
                axis, {"edge": wanted.clamp(0, size - 1), "wrap": wanted % size, "reflect": mirrored}[mode]
            )
    return x


@operator("DepthToSpace", per_sample=True)
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth", per_sample=True)
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    x = torch.pixel_unshuffle(x, blocksize)
    return torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
