"""Outputs that are images or waveforms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.measure.agreement.task_metric import Annotations, TaskMetric
from planc.measure.agreement.values import MAX_VALUE_COUNT, pad_to_common_length, subsample_values
from planc.measure.estimate import Estimate, compute_standard_error
from planc.measure.outputs import Outputs, Text, spaced

WINDOW_SIZE = 8
SSIM_CONSTANTS = (0.01, 0.03)
"""As in Wang et al. (2004), as fractions of the range of values."""
SILENCE_POWER = 0.01
"""A waveform counts as having at least this fraction of the mean power, so that silent samples do not dominate."""


@dataclass(frozen=True)
class Images(TaskMetric[Array, Array]):
    """R² stays near 1 for an image that has lost all its detail, so images are scored by SSIM."""

    task = "regression"
    output: str
    channel_axis: int | None

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        """Return a subsample of the image's windows, one in each row."""
        image = outputs[self.output]
        planes = image[None] if self.channel_axis is None else np.moveaxis(image, self.channel_axis, 0)
        height, width = (min(WINDOW_SIZE, size) for size in planes.shape[-2:])
        windows = np.lib.stride_tricks.sliding_window_view(planes, (height, width), (-2, -1))
        rows = windows[..., ::height, ::width, :, :].reshape(-1, height * width)
        subsample: Array = rows[spaced(len(rows), 2 * MAX_VALUE_COUNT // rows.shape[1])].astype(np.float32)
        return subsample

    def compare(self, expected: Array, outputs: Outputs) -> Array:
        return self.extract(outputs, None)

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array], annotations: Annotations) -> list[Estimate]:
        losses = self._compute_losses(expected, actual)
        squared_error = np.mean(
            [np.square(after - before).mean() for before, after in zip(expected, actual, strict=True)]
        )
        detail = _format_decibels("PSNR", float(squared_error) / _compute_range(expected) ** 2)
        error = compute_standard_error(losses, annotations.groups, losses.mean())
        return [Estimate(min(losses.mean(), 1), error, score="SSIM to the original's images", detail=detail)]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        return float(self._compute_losses(expected, actual).mean())

    def _compute_losses(self, expected: Sequence[Array], actual: Sequence[Array]) -> Array:
        mean_constant, variance_constant = np.square(np.multiply(SSIM_CONSTANTS, _compute_range(expected)))
        losses = []
        for pair in zip(expected, actual, strict=True):
            before, after = (windows.astype(float) for windows in pair)
            means = before.mean(axis=1), after.mean(axis=1)
            luminance = 1 - np.square(means[1] - means[0]) / (np.square(means).sum(axis=0) + mean_constant)
            structure = 1 - (after - before).var(axis=1) / (before.var(axis=1) + after.var(axis=1) + variance_constant)
            losses.append(1 - np.mean(luminance.clip(0) * structure))
        return np.array(losses)


@dataclass(frozen=True)
class Waveform(TaskMetric[Array, float]):
    """The drop is the mean ratio of noise power to signal power, so 0.01 is a signal-to-noise ratio of 20 dB."""

    task = "regression"
    output: str

    def extract(self, outputs: Outputs, text: Text | None) -> Array:
        return subsample_values(outputs[self.output])

    def compare(self, expected: Array, outputs: Outputs) -> float:
        """Return the noise power."""
        return float(np.square(np.subtract(*pad_to_common_length(expected, self.extract(outputs, None)))).mean())

    def estimate(self, expected: Sequence[Array], actual: Sequence[float], annotations: Annotations) -> list[Estimate]:
        losses = self._compute_losses(expected, actual)
        error = min(compute_standard_error(losses, annotations.groups, losses.mean()), 0.5)
        detail = _format_decibels("Signal-to-noise ratio", losses.mean())
        return [Estimate(min(losses.mean(), 1), error, score="the signal power", detail=detail)]

    def compute_proxy_loss(self, expected: Sequence[Array], actual: Sequence[float]) -> float:
        return float(self._compute_losses(expected, actual).mean())

    def _compute_losses(self, expected: Sequence[Array], actual: Sequence[float]) -> Array:
        powers = np.array([signal.var(dtype=float) for signal in expected])
        losses: Array = np.array(actual) / np.maximum(powers, SILENCE_POWER * powers.mean() or 1)
        return losses


def _compute_range(images: Sequence[Array]) -> float:
    return float(max(map(np.max, images)) - min(map(np.min, images))) or 1


def _format_decibels(name: str, noise_ratio: float) -> str | None:
    return f"{name}: {-10 * np.log10(noise_ratio):z.1f} dB" if noise_ratio else None
