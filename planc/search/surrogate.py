"""The surrogate model: the predicted cost and loss of every candidate. All functions here are pure.

Costs multiply and proxy losses add across the axes. A Gaussian process on the trials' log residuals corrects both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from planc.base.arrays import Array
from planc.search.space import AXES, CandidateConfig, DropObservation, Index, Observations, Sensitivities
from planc.search.trials import Trial
from planc.techniques.option import COSTS, Option


@dataclass(frozen=True)
class Surrogate:
    options: list[list[Option]]
    predictions: dict[str, Array]
    """For "proxy_loss" and each of `COSTS`: an array with one entry for each candidate. Measured where known."""
    trials: dict[Index, Trial]
    observations: list[DropObservation]

    def get_config(self, index: Index) -> CandidateConfig:
        return CandidateConfig(*(options[position] for options, position in zip(self.options, index, strict=True)))


def fit_surrogate(sensitivities: Sensitivities, trials: Sequence[Trial]) -> Surrogate:
    """A trial from an earlier search adds its options. A failed trial gives its candidates an infinite proxy loss."""
    options = [list(dict.fromkeys([*sensitivities.options[axis], *(t.config[axis] for t in trials)])) for axis in AXES]
    indexed = {tuple(map(list.index, options, trial.config)): trial for trial in trials}
    measured = {index: trial for index, trial in indexed.items() if not trial.failed_axes}
    predictions = {}
    for name in ("proxy_loss", *COSTS):
        alone = [np.array([getattr(option, name) for option in axis], float) for axis in options]
        values = {index: getattr(trial, name) for index, trial in measured.items()}
        predictions[name] = (_predict_cost if name in COSTS else _predict_proxy_loss)(alone, values)
        for index, value in values.items():
            predictions[name][index] = value
    for index, trial in indexed.items():
        if trial.failed_axes:
            affected = tuple(index[axis] if axis in trial.failed_axes else slice(None) for axis in AXES)
            predictions["proxy_loss"][affected] = np.inf
    observations = [*sensitivities.observations, *(trial.observation for trial in trials if trial.observation)]
    return Surrogate(options, predictions, measured, observations)


def _predict_cost(alone: list[Array], measured: dict[Index, float]) -> Array:
    logs = [np.log(np.maximum(ratios, 1e-9)) for ratios in alone]
    # An option's error grows with its saving. The mildest options share one offset, such as the gain of fusion.
    scales = [np.abs(each) + 0.05 * (np.arange(len(each)) > 0) for each in logs]
    values = np.log(np.maximum(list(measured.values()), 1e-9))
    offset = dict(zip(measured, values, strict=True)).get((0,) * len(AXES), 0) - sum(each[0] for each in logs)
    residuals = values - offset - _gather(logs, measured).sum(axis=1)
    errors = _regress(residuals, _gather(scales, measured), logs, measured, length=0.2, noise=0.05)
    corrected = [log + scale * error for log, scale, error in zip(logs, scales, errors, strict=True)]
    return np.asarray(np.exp(offset + reduce(np.add.outer, corrected)))


def _predict_proxy_loss(alone: list[Array], measured: dict[Index, float]) -> Array:
    measured = {
        index: loss for index, loss in measured.items() if 0 < loss < np.inf and _gather(alone, {index: 0}).sum() > 0
    }
    terms = _gather(alone, measured)
    totals, logs = terms.sum(axis=1), [np.log(losses + 1e-30) for losses in alone]
    residuals = np.log(list(measured.values()) / totals)
    errors = _regress(residuals, terms / totals[:, None], logs, measured, length=1, noise=0.25)
    return np.asarray(reduce(np.add.outer, [losses * np.exp(each) for losses, each in zip(alone, errors, strict=True)]))


def _gather(by_axis: list[Array], indices: dict[Index, float]) -> Array:
    """Return [trials, axes]."""
    return np.reshape([[by_axis[axis][index[axis]] for axis in AXES] for index in indices], (-1, len(AXES)))


def _regress(
    residuals: Array, weights: Array, coordinates: list[Array], trials: dict[Index, float], length: float, noise: float
) -> list[Array]:
    """Return each option's posterior mean error, where a trial's residual is the weighted sum of its options' errors.

    An error is the sum of a part common to its axis and one that is smooth over `length` in `coordinates`.
    """
    known = _gather(coordinates, trials)
    kernels = [
        (1 + np.exp(-0.5 * np.square(np.subtract.outer(coordinates[axis], known[:, axis]) / length))) * weights[:, axis]
        for axis in AXES
    ]
    covariance = sum(weights[:, axis, None] * kernels[axis][[index[axis] for index in trials]] for axis in AXES)
    coefficients = np.linalg.solve(covariance + noise**2 * np.eye(len(trials)), residuals)
    return [kernel @ coefficients for kernel in kernels]


def estimate_proxy_loss(observations: Observations, drop: float) -> float:
    """Return the proxy loss at which `drop` is expected. One model's drop is noisy, so all observations are pooled.

    Wrong answers grow in proportion to the proxy loss, and lost neighbours with its square root. The root is used
    where it fits clearly better. Observations are weighted by their distance from the result.
    """
    losses, drops, _, counts = np.reshape([each for each in observations if 0 < each.proxy_loss < np.inf], (-1, 4)).T
    if not len(losses):
        return np.inf
    if counts @ drops <= 0:  # No sample was lost, so assume a quarter of one.
        return float(4 * drop * (counts @ losses))
    weights, loss = counts, np.inf
    for _ in range(3):
        fits = []
        for power in (1.0, 0.5):
            rate = max(weights @ drops, weights @ np.abs(drops) / 2, 1e-30) / (weights @ losses**power)
            fits.append((weights @ np.square(drops - rate * losses**power), (drop / rate) ** (1 / power)))
        loss = fits[int(len(losses) > 2 and fits[1][0] < 0.6 * fits[0][0])][1]
        ratios = losses / max(loss, 1e-30)
        weights = counts / (1 + np.square(np.log(ratios))) / np.maximum(ratios, 1)
    return float(loss)


def compute_max_proxy_loss(
    observations: Observations, max_drop: float | None, confidence: float, sample_count: int
) -> float:
    """Return the proxy loss whose upper bound on `sample_count` test samples is expected to equal `max_drop`."""
    if not max_drop:
        return np.inf if max_drop is None else 0.0
    # A sample's variance is about proportional to the drop.
    rates = [
        each.standard_error**2 * each.sample_count / each.drop for each in observations if each.drop > max_drop / 2
    ]
    variance_rate = np.median(rates) / max(sample_count, 1) if rates else 0.4 / sample_count if sample_count else 0

    def compute_excess(drop: float) -> float:
        return float(drop + ndtri(confidence) * np.sqrt(variance_rate * drop) - max_drop)

    return estimate_proxy_loss(observations, brentq(compute_excess, 0, max_drop))
