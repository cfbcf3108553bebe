"""Choosing how the input of each matrix product is quantized.

Smoothing moves outlier channels into the weights (SmoothQuant: Xiao et al., 2023), and a range for each row confines
outlier rows. Both cost time in every run, so each is used only where it removes enough noise.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from planc.base.memo import memoize
from planc.calibration.tensors import ActivationStatistics
from planc.graph.layers import Layer
from planc.graph.trace import Traced
from planc.passes.int8.balance import Balance, compute_balance
from planc.passes.int8.ranges import LEVELS
from planc.targets.quantization import QuantizationSpec

MIN_SMOOTHING_GAIN = 0.25
MIN_ROW_RANGE_GAIN = 0.25
"""Each is the noise that must be removed, relative to the mean noise of a smoothed product."""


def compute_smoothing(
    traced: Traced, readers: Sequence[Layer], statistics: Mapping[str, ActivationStatistics], spec: QuantizationSpec
) -> Balance:
    """All `readers` read one tensor."""
    name, key = readers[0].data, (spec, *(layer.name for layer in readers))
    return memoize(statistics[name], key, lambda: compute_balance(traced, [name], readers, statistics, spec))


def choose_input_transforms(
    traced: Traced, products: Sequence[Layer], statistics: Mapping[str, ActivationStatistics], spec: QuantizationSpec
) -> tuple[list[str], list[str]]:
    """Return the names of the products to smooth, and of those for which a static range suffices."""
    readers = {name: [layer for layer in products if layer.data == name] for name in (each.data for each in products)}
    balances = {name: compute_smoothing(traced, layers, statistics, spec) for name, layers in readers.items()}
    mean_noise = np.mean([balance.noise_after for balance in balances.values()] or [0])
    smoothed, static = [], []
    for name, balance in balances.items():
        is_smoothed = balance.noise_before - balance.noise_after > MIN_SMOOTHING_GAIN * mean_noise
        factors = balance.factors if is_smoothed else np.ones_like(balance.factors)
        scaled = statistics[name].scale_channels(factors)
        static_scale = (max(scaled.maxima.max(), 0) - min(scaled.minima.min(), 0)) / LEVELS
        row_scales = np.abs(scaled.rows).max(axis=1) * (1 + (scaled.minima.min() < 0)) / LEVELS
        removed_noise = (static_scale**2 - np.mean(row_scales**2)) * (balance.input_gains / factors**2).sum()
        smoothed += [layer.name for layer in readers[name] if is_smoothed]
        static += [layer.name for layer in readers[name] if removed_noise < MIN_ROW_RANGE_GAIN * mean_noise]
    return smoothed, static
