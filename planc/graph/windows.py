"""Which input positions each output position of a convolution reads."""

from collections.abc import Sequence

import numpy as np

from planc.base.arrays import Array
from planc.graph.layers import Layer

PADDING = -1


def window_span(count: int, taps: int, stride: int, dilation: int) -> int:
    """The positions that `count` windows reach over."""
    return (count - 1) * stride + (taps - 1) * dilation + 1


def padding_before(total: int, auto_pad: str) -> int:
    """The part of an axis's automatic padding that comes first."""
    return max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)


def windows(layer: Layer, inputs: Sequence[int], outputs: Sequence[int]) -> Array:
    """[output positions, taps]: flat positions in the input, or PADDING where a tap reads nothing."""
    node, kernel = layer.node, layer.weight_shape[2:]
    rank = len(kernel)
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    flat, valid = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for at, (size, count, taps, stride, dilation) in enumerate(
        zip(inputs, outputs, kernel, strides, dilations, strict=True)
    ):
        before = node.get("pads", [0] * rank)[at]
        if (mode := node.get("auto_pad", "NOTSET")).startswith("SAME") or node.get("output_shape"):
            narrow, wide = (
                (size, count - node.get("output_padding", [0] * rank)[at]) if layer.transposed else (count, size)
            )
            before = padding_before(window_span(narrow, taps, stride, dilation) - wide, mode)
        positions, offsets = np.arange(count)[:, None], np.arange(taps) * dilation - before
        read, between = (
            np.divmod(positions - offsets, stride) if layer.transposed else (positions * stride + offsets, 0)
        )
        inside = (read >= 0) & (read < size) & (between == 0)
        shape = (len(flat) * count, -1)
        flat = (flat[:, None, :, None] * size + read[None, :, None, :]).reshape(shape)
        valid = (valid[:, None, :, None] & inside[None, :, None, :]).reshape(shape)
    return np.where(valid, flat, PADDING)


def tap_coverage(layer: Layer, inputs: Sequence[int], outputs: Sequence[int]) -> tuple[Array, float]:
    """For each tap, the share of the outputs at which it reads the input; and the share at which all taps do."""
    valid = windows(layer, inputs, outputs) != PADDING
    return valid.mean(axis=0), float(valid.all(axis=1).mean())
