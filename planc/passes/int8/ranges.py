"""Activation ranges that minimize the rounding and clipping error, measured after the activation function."""

from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.calibration.tensors import ActivationStatistics
from planc.graph.activations import activation
from planc.graph.trace import Traced
from planc.targets.quantization import QuantizationSpec

LEVELS = 255
MIDPOINT = 128
BINS = 1024
CLIP_RATIOS = 2.0 ** -np.arange(0, 6.1, 0.25)
"""The candidate bounds of a range, as fractions of the observed extremes."""
HEADROOM = 1.1
"""Unseen samples exceed the observed range, and clipping costs more than a coarser scale."""
SAMPLING_HEADROOM = 2.0
"""Added to HEADROOM after division by the root of the number of observed positions, which is small after pooling."""


@dataclass(frozen=True)
class Quantizer:
    """value = (quantized − zero_point) × scale, with quantized in 0..255. For int8, both are stored less 128."""

    scale: float = 1 / LEVELS
    zero_point: int = MIDPOINT

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.zero_point * self.scale, (LEVELS - self.zero_point) * self.scale

    def quantize(self, values: Array | float) -> Array:
        quantized: Array = np.clip(np.round(np.divide(values, self.scale)) + self.zero_point, 0, LEVELS)
        return quantized

    def round_trip(self, values: Array) -> Array:
        rounded: Array = (self.quantize(values) - self.zero_point) * self.scale
        return rounded


def cover_range(low: float, high: float, *, symmetric: bool = False) -> Quantizer:
    """Return the finest quantizer for [low, high]. Zero is always exact, since padding consists of it."""
    if symmetric:
        return Quantizer(max(-low, high, 1e-8) / (LEVELS - MIDPOINT))
    low, high = min(low, 0), max(high, 0)
    scale = max((high - low) / LEVELS, 1e-10)
    return Quantizer(scale, round(-low / scale))


def fit_quantizer(
    traced: Traced, name: str | None, statistics: ActivationStatistics, spec: QuantizationSpec
) -> Quantizer:
    """With a tensor's `name`, only the error that passes through its activation function counts."""
    symmetric, (values, weights) = spec.symmetric_activations, _compute_histogram(statistics)
    low, high = min(float(statistics.minima.min()), 0), max(float(statistics.maxima.max()), 0)
    extremes = (min(low, -high), max(high, -low)) if symmetric else (low, high)
    lows, highs = (np.unique(extreme * CLIP_RATIOS)[:, None] for extreme in extremes)
    grid = np.concatenate([values, lows[:, 0], highs[:, 0]])
    response = np.nan_to_num(activation(traced, name, grid)) if name else grid
    curve, at_lows, at_highs = np.split(response, [len(values), len(values) + len(lows)])
    slopes = np.gradient(curve, values) if len(values) > 1 else np.ones(1)
    # Clipping errs by the distance to the bound. Rounding adds uniform noise wherever the activation has a slope.
    below, above = (
        (weights * beyond * np.square(curve - clipped[:, None])).sum(axis=1)
        for clipped, beyond in ((at_lows, values < lows), (at_highs, values > highs))
    )
    noise_gain = (weights * slopes**2)[np.abs(values) > (high - low) / BINS].sum()
    widths = 2 * np.maximum(highs.T, -lows) if symmetric else highs.T - lows
    errors = below[:, None] + above + noise_gain * (widths / LEVELS) ** 2 / 12
    best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
    headroom = HEADROOM + spec.widens_ranges * SAMPLING_HEADROOM / np.sqrt(statistics.row_weight * len(statistics.rows))
    return cover_range(headroom * lows[best_low, 0], headroom * highs[best_high, 0], symmetric=symmetric)


def _compute_histogram(statistics: ActivationStatistics) -> tuple[Array, Array]:
    """Return bin centres and weights. The sampled rows miss the tails, so each channel's extremes are added."""
    low, high = float(statistics.minima.min()), float(statistics.maxima.max())
    span = low, high + 1e-3 * max(abs(low), abs(high)) + 1e-10
    bulk, edges = np.histogram(statistics.rows.astype(float), BINS, span)
    tails = np.histogram(np.concatenate([statistics.minima, statistics.maxima], dtype=float), BINS, span)[0]
    weights = bulk * statistics.row_weight + tails
    return ((edges[1:] + edges[:-1]) / 2)[weights > 0], weights[weights > 0]
