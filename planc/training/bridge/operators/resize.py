"""Resize. PyTorch's interpolation covers only some of ONNX's coordinate rules; the others go one axis at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from planc.training.bridge.operators.table import integers, operator

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda positions: (positions - 0.5).ceil(),
    "round_prefer_ceil": lambda positions: (positions + 0.5).floor(),
}
_EXACT_FACTORS = (2, 4, 8, 16, 32)
"""PyTorch multiplies coordinates by the factor's reciprocal, which is exact for these."""
_REPEATING_RULES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
"""The coordinate and rounding rules under which an integer factor repeats each pixel."""
_ALIGN_CORNERS = {"half_pixel": False, "pytorch_half_pixel": False, "align_corners": True}


@operator("Resize", host_inputs=(1, 2, 3))
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if opset < 11:  # Its second input is `scales` there.
        assert roi is not None
        return upsample(x, roi, mode)
    if antialias or exclude_outside or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("antialias, exclude_outside and keep_aspect_ratio_policy are not translated")
    resized_axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    if sizes is not None and sizes.numel():
        new_sizes = dict(zip(resized_axes, integers(sizes), strict=True))
        factors = {axis: size / x.shape[axis] for axis, size in new_sizes.items()}
    else:
        assert scales is not None
        factors = dict(zip(resized_axes, scales.tolist(), strict=True))
        new_sizes = {axis: int(scale * x.shape[axis]) for axis, scale in zip(resized_axes, scales, strict=True)}
    factors = {axis: factor for axis, factor in factors.items() if factor != 1}
    if (
        x.ndim == 4
        and x.is_floating_point()
        and all(axis > 1 and scale in _EXACT_FACTORS for axis, scale in factors.items())
    ):
        size = [new_sizes.get(axis, x.shape[axis]) for axis in (2, 3)]
        if mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING_RULES:
            return functional.interpolate(x, size, mode="nearest")
        if mode == "linear" and coordinate_transformation_mode in _ALIGN_CORNERS:
            align_corners = _ALIGN_CORNERS[coordinate_transformation_mode]
            return functional.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    for axis, scale in factors.items():
        old = x.shape[axis]
        sources = _sources(coordinate_transformation_mode, old, new_sizes[axis], scale).to(x.device, non_blocking=True)
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](sources).clamp(0, old - 1).long())
        else:
            x = _interpolate(x, axis, sources, cubic_coeff_a if mode == "cubic" else None)
    return x


@operator("Upsample", host_inputs=(1,))
def upsample(x: Tensor, scales: Tensor | Sequence[float], mode: str = "nearest") -> Tensor:
    factors = torch.as_tensor(scales)
    if factors.min() < 1:
        raise NotImplementedError("shrinking is not defined exactly before opset 11")
    return resize(
        x, None, factors, opset=11, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor"
    )


def _sources(rule: str, old: int, new: int, scale: float) -> Tensor:
    """Where each output position lies in the input."""
    targets = torch.arange(new, dtype=torch.float32)
    if rule == "asymmetric":
        return targets / scale
    if rule == "align_corners":
        return targets * (old - 1) / max(new - 1, 1)
    if rule == "pytorch_half_pixel" and new == 1:
        return targets
    if rule in ("half_pixel", "pytorch_half_pixel"):
        return (targets + 0.5) / scale - 0.5
    raise NotImplementedError(f"the coordinate rule {rule!r} is not translated")


def _interpolate(x: Tensor, axis: int, sources: Tensor, cubic: float | None) -> Tensor:
    terms = []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        taps = sources.floor() + offset
        gap = (sources - taps).abs()
        if cubic is None:
            weights = 1 - gap
        else:
            near, far = ((cubic + 2) * gap - cubic - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * cubic
            weights = torch.where(gap <= 1, near, far)
        values = x.index_select(axis, taps.clamp(0, x.shape[axis] - 1).long())
        terms.append(values * weights.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)))
    return sum(terms[1:], terms[0])
