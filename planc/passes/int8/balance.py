"""Per-channel factors that trade the rounding noise of activations against that of weights.

All channels of a tensor share one range, and so do all weights of a filter.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from planc.base.arrays import Array
from planc.calibration.tensors import ActivationStatistics
from planc.graph.layers import Layer
from planc.graph.trace import Traced
from planc.passes.int8.ranges import LEVELS
from planc.passes.int8.weights import get_weight_limit
from planc.targets.quantization import QuantizationSpec

RANGE_EXPONENTS, WEIGHT_EXPONENTS = (0.5, 0.75, 1), (0, 0.25, 0.5)
FLOOR_QUANTILES = (0.5, 0.9)
"""Channels with a range below such a quantile get one factor, since they may be large on other samples."""
MIN_RELATIVE_MAGNITUDE = 1 / 16
SAMPLED_FILTERS = 128


@dataclass(frozen=True)
class Balance:
    factors: Array
    """For the activations. The weights are divided by them."""
    noise_before: float
    noise_after: float
    """The noise of both roundings in the outputs of the readers, relative to their variance."""
    input_gains: Array
    """The noise that a scale of 1 causes through each channel, without the factors."""


def compute_balance(
    traced: Traced,
    tensors: Sequence[str],
    layers: Sequence[Layer],
    statistics: Mapping[str, ActivationStatistics],
    spec: QuantizationSpec,
) -> Balance:
    """All `tensors` have the same channels, and each of `layers` reads one of them."""
    minima = np.array([statistics[name].minima.min(axis=0) for name in tensors]).clip(max=0)
    maxima = np.array([statistics[name].maxima.max(axis=0) for name in tensors]).clip(0)
    magnitudes = compute_relative_magnitudes([statistics[name] for name in tensors]).max(axis=0) + np.float32(1e-6)
    readers = [_NoiseModel(traced, layer, statistics[layer.data], get_weight_limit(layer, spec)) for layer in layers]
    input_gains = np.sum([reader.input_gains for reader in readers], axis=0)
    importance = np.sqrt(input_gains / (input_gains.max() or 1)).clip(MIN_RELATIVE_MAGNITUDE)
    input_count = len({layer.data for layer in layers})

    def compute_noise(factors: Array) -> float:
        scales = ((maxima * factors).max(axis=1) - (minima * factors).min(axis=1)) / LEVELS
        return sum(reader.compute_noise(factors, float(scales @ scales) / input_count) for reader in readers)

    floors = np.quantile(magnitudes, FLOOR_QUANTILES).astype(np.float32)
    divisors = [magnitudes.clip(floor) ** exponent for floor, exponent in product(floors, RANGE_EXPONENTS)]
    candidates = [
        importance**exponent / divisor
        for divisor, exponent in product([np.ones_like(magnitudes), *divisors], WEIGHT_EXPONENTS)
    ]
    noises = [compute_noise(factors) for factors in candidates]  # The first candidate is the identity.
    best = candidates[int(np.argmin(noises))]
    return Balance(best / np.median(best), noises[0], min(noises), input_gains)


def compute_relative_magnitudes(tensors: Sequence[ActivationStatistics]) -> Array:
    """Return [batches, channels]: each channel's magnitude as a fraction of its tensor's, maximized over `tensors`."""
    batch_count = min(len(each.maxima) for each in tensors)
    magnitudes = np.array([np.maximum(each.maxima, -each.minima)[:batch_count] for each in tensors])
    fractions: Array = np.max(magnitudes / (magnitudes.max(axis=(1, 2), keepdims=True) + 1e-30), axis=0)
    return fractions


class _NoiseModel:
    def __init__(self, traced: Traced, layer: Layer, statistics: ActivationStatistics, weight_limit: int) -> None:
        filters = layer.to_filters(traced.floats(layer.weight, np.float32))
        filters = filters[:, :: -(-filters.shape[1] // SAMPLED_FILTERS)]
        energy = np.square(filters).sum(axis=(1, 3)).ravel()
        squares = np.square(statistics.rows - statistics.rows.mean(axis=0))
        signal = float(np.median(squares @ energy)) + 1e-20  # In a transformer, a few tokens dominate the mean.
        self.input_gains, self._variance = energy / signal, squares.mean(axis=0)
        self._scales = np.abs(filters).max(axis=3) / np.float32(weight_limit * np.sqrt(signal / layer.taps))

    def compute_noise(self, factors: Array, squared_input_scale: float) -> float:
        groups = len(self._scales)
        squared_scales = np.square((self._scales / factors.reshape(groups, 1, -1)).max(axis=2)).sum(axis=1)
        variance = (self._variance * factors**2).reshape(groups, -1).sum(axis=1)
        return float(squared_input_scale * (self.input_gains / factors**2).sum() + squared_scales @ variance)
