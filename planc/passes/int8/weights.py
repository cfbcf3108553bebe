"""Quantizing a layer's weights, with the bias correction for their rounding."""

from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.calibration.tensors import ActivationStatistics
from planc.graph.layers import Layer
from planc.graph.parameters import output_bias
from planc.graph.trace import Traced
from planc.passes.int8.ranges import Quantizer
from planc.targets.quantization import QuantizationSpec

MAX_QUANTIZED_BIAS = 2**30
BLOCK_ELEMENTS = 2**20
ADJACENT_CORRELATION = 0.8
"""The assumed correlation of a channel between two adjacent positions."""


@dataclass(frozen=True)
class QuantizedWeight:
    values: Array
    """In the shape of the layer's weight."""
    scales: Array
    bias: Array
    """Both have one value for each output channel."""


def get_weight_limit(layer: Layer, spec: QuantizationSpec) -> int:
    return spec.depthwise_weight_limit if layer.depthwise and layer.width == layer.groups else spec.weight_limit


def quantize_weight(
    traced: Traced,
    layer: Layer,
    limit: int,
    statistics: ActivationStatistics | None,
    quantizer: Quantizer | None,
    factors: Array | None,
) -> QuantizedWeight:
    """`statistics` and `quantizer` describe the layer's input after it is multiplied by any smoothing `factors`."""
    filters = layer.to_filters(traced.floats(layer.weight, np.float32))
    gain = np.float32(layer.node.get("alpha", 1.0)) / (np.float32(1) if factors is None else factors[:, None])
    bias = output_bias(traced, layer).reshape(layer.groups, -1).copy()
    values, scales = np.empty(filters.shape, np.int8), np.empty(bias.shape, np.float32)
    mean = rounded_mean = np.zeros(layer.input_width) if statistics is None else statistics.means.mean(axis=0)
    if statistics and quantizer:
        rounded_mean = mean + (quantizer.round_trip(statistics.rows) - statistics.rows).mean(axis=0)
    block_size = max(1, BLOCK_ELEMENTS * filters.shape[1] // filters.size)
    for outputs in (slice(start, start + block_size) for start in range(0, filters.shape[1], block_size)):
        block = filters[:, outputs] * gain
        min_scale = np.abs(bias[:, outputs]) / (MAX_QUANTIZED_BIAS * quantizer.scale) if quantizer else 0
        scales[:, outputs] = np.maximum(np.abs(block).max(axis=(2, 3)) / limit, min_scale + 1e-12)
        values[:, outputs] = rounded = _round_filters(block / scales[:, outputs, None, None], layer, limit)
        # Rounding the weights and rounding the input both shift the mean of each output.
        bias[:, outputs] += _apply_filters(block, mean) - _apply_filters(rounded, rounded_mean) * scales[:, outputs]
    return QuantizedWeight(layer.from_filters(values), scales.reshape(-1), bias.reshape(-1))


def _round_filters(filters: Array, layer: Layer, limit: int) -> Array:
    """Adjacent positions are correlated, so each tap's rounding error is diffused to the remaining taps, where it
    cancels (as in GPTQ: Frantar et al., 2023). `filters` is overwritten."""
    if layer.taps == 1:
        return np.round(filters, out=filters)
    offsets = np.indices(layer.weight_shape[2:]).reshape(-1, layer.taps)
    correlation = ADJACENT_CORRELATION ** np.abs(offsets[:, :, None] - offsets[:, None]).sum(axis=0)
    diffusion = np.linalg.cholesky(np.linalg.inv(correlation)).astype(np.float32)
    taps = np.ascontiguousarray(np.moveaxis(filters, -1, 0))
    for tap in range(layer.taps):
        error = taps[tap] - (rounded := np.round(taps[tap]).clip(-limit, limit))
        taps[tap] = rounded
        for later in tap + 1 + np.flatnonzero(np.abs(diffusion[tap + 1 :, tap]) > 1e-4):
            taps[later] -= error * (diffusion[later, tap] / diffusion[tap, tap])
    return np.moveaxis(taps, 0, -1)


def _apply_filters(filters: Array, channel_means: Array) -> Array:
    response: Array = filters.sum(axis=3) @ channel_means.astype(np.float32).reshape(len(filters), -1, 1)
    return response[..., 0]
