"""The numerical core of a refit: ridge regression that only counts the errors that the activation lets through."""

from collections.abc import Callable

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import Outcome, in_parallel
from planc.calibration.algebra import compute_gram, inverse, multiply, ridge

ITERATIONS = 3
"""Of conjugate gradients. They start from the linear fit, so a few are enough."""
BLOCK_ELEMENTS = 2**18
LEAK = 0.05
"""The weight of an error that the activation hides. A little keeps rarely active channels well posed."""
SPREAD_ROWS = (2048, 6000)
"""A spread is measured on this many rows. With fewer than the first, it is mostly noise, and is left alone."""
MAX_STRETCH = 1.5
RIDGE_STRENGTH = 0.6
"""The ridge at one row for each feature. It falls as the noise of a covariance does, with the root of the rows."""
STARVED_RIDGE = 2
"""Takes over once there are about as few rows as features, where the data alone determines nothing."""
NEARLY_EXACT, EXACT_ROUNDS = 0.2, 8
"""A fit that leaves less than this unexplained is solved again this many times, each from the last."""
BELIEVED = (1.0, 0.8, 0.6, 0.4, 0.2, 0.0)
"""The shares of a fit that are tried on samples that it has not seen."""
SPREAD_STEPS = 4
SPREAD_DAMPING = 0.2
"""Of an output's spread: a layer with less leverage than this on a residual sum does not try to stretch all of it."""
MIN_ACTIVE = 0.02
"""An output that fires on fewer rows is shifted as if it fired on this share, so that its bias cannot run away."""
EXACT = 0.02
"""What a fit may leave unexplained, as a share of what it gained over the prior, to count as exact."""


def ridge_strength(features: int, rows: int) -> float:
    """The strength of the pull toward the prior: the fewer rows for each feature, the less the data is trusted."""
    features_per_row = features / rows
    return float(RIDGE_STRENGTH * features_per_row**0.5 + STARVED_RIDGE * features_per_row**2)


def regress(
    inputs: Array,
    targets: Array,
    prior: Array,
    base: Array,
    seen: tuple[float, float],
    *,
    intercept: bool,
    stretch: bool,
    checked: int = 0,
) -> tuple[Array, Array]:
    """Weights [G, d, c] near `prior`, and a bias [G, 1, c], such that inputs·weights + bias + base ≈ targets.

    `inputs` is [G, rows, d], and is overwritten. Only the range `seen` of the result matters. With `stretch`, it also
    gets the spread of the targets. The last `checked` rows are not fitted: they say how much of the fit to believe.
    """
    fitted, unseen = slice(inputs.shape[1] - checked), slice(inputs.shape[1] - checked, None)
    centre = inputs[:, fitted].mean(axis=1, keepdims=True) * np.float32(intercept)
    inputs -= centre
    base = np.broadcast_to(base, targets.shape)
    fit = _Fit(inputs[:, fitted], targets[:, fitted], prior, base[:, fitted], seen, intercept)
    linear_bias = fit.bias.copy()
    if np.isfinite(seen).any():
        fit.follow_activation()
    if checked:
        fit.keep_what_holds(inputs[:, unseen], targets[:, unseen], base[:, unseen], prior, linear_bias)
    if stretch and intercept and inputs.shape[1] >= SPREAD_ROWS[0]:
        fit.restore_spread()
    return fit.weights, fit.bias - centre @ fit.weights


class _Fit:
    """Starts as the linear fit to centred inputs. Each output is a problem of its own, and all are solved at once."""

    def __init__(
        self, inputs: Array, targets: Array, prior: Array, base: Array, seen: tuple[float, float], intercept: bool
    ) -> None:
        self._inputs, self._targets, self._prior, self._base = inputs, targets, prior, base
        self._low, self._high = np.float32(seen[0]), np.float32(seen[1])
        self._rows, self._intercept = np.float32(inputs.shape[1]), np.float32(intercept)
        across = inputs.swapaxes(1, 2)
        covariance = compute_gram(inputs[0])[None] if len(inputs) == 1 else across @ inputs
        covariance /= self._rows
        penalty = ridge(covariance, ridge_strength(inputs.shape[2], inputs.shape[1]))
        self._precision, self._penalty = inverse(covariance, penalty), penalty[..., None]
        wanted = targets - base
        self.bias = wanted.mean(axis=1, keepdims=True) * self._intercept
        related = multiply(across, wanted) / self._rows
        self.weights = multiply(self._precision, related + self._penalty * prior)
        if inputs.shape[1] > 2 * inputs.shape[2]:
            self._trust_exact_fits(covariance, related, wanted)
        self._fitted = multiply(inputs, self.weights, out=wanted)
        self._fitted += self.bias
        self._fitted += base

    def _trust_exact_fits(self, covariance: Array, related: Array, wanted: Array) -> None:
        """Where the data explains nearly all of an output, as when a removed channel has a twin, believe the data."""
        variance = _dot(wanted, wanted) / self._rows - self.bias**2

        def unexplained(weights: Array, prior: Array) -> Array:
            moved = weights - self._prior
            residual = variance - _dot(weights, related + self._penalty * (weights - prior))
            share: Array = residual / (_dot(moved, multiply(covariance, moved)) + 1e-30)
            return share

        # The cautious fit is a cheap first test. Solving again from each result then tends to the fit with no ridge.
        if np.median(unexplained(weights := self.weights, self._prior)) > NEARLY_EXACT:
            return
        for _ in range(EXACT_ROUNDS):
            prior, weights = weights, self._precision @ (related + self._penalty * weights)
        exact = unexplained(weights, prior) < EXACT
        self.weights, self._prior = np.where(exact, weights, self.weights), np.where(exact, prior, self._prior)

    def follow_activation(self) -> None:
        """Conjugate gradients on the difference after the activation, preconditioned by the linear fit."""
        direction, nudge = np.zeros_like(self.weights), np.zeros_like(self.bias)
        previous, length = np.full_like(self.bias, np.inf), np.zeros_like(self.bias)
        goal, scratch = np.empty_like(self._fitted), np.zeros_like(self._fitted)

        def set_goal(rows: slice) -> None:
            goal[:, rows] = self._activated(self._targets[:, rows])

        def move(rows: slice) -> Array:
            """Take the step that `scratch` holds, and leave the new error there. Returns its sum."""
            fitted, error = self._fitted[:, rows], scratch[:, rows]
            error *= length
            fitted -= error
            total: Array = np.subtract(self._activated(fitted), goal[:, rows], out=error).sum(axis=1, keepdims=True)
            return total

        def bend(rows: slice) -> Array:
            fitted, change = self._fitted[:, rows], scratch[:, rows]
            change += nudge
            active = (fitted > self._low) & (fitted < self._high)
            return (1 - LEAK) * _dot(change * active, change) + LEAK * _dot(change, change)

        self._in_blocks(set_goal)
        for _ in range(ITERATIONS):
            slope = np.sum(self._in_blocks(move), axis=0) / self._rows * self._intercept
            gradient = multiply(self._inputs.swapaxes(1, 2), scratch) / self._rows + self._penalty * (
                self.weights - self._prior
            )
            step = multiply(self._precision, gradient)
            steepness = _dot(gradient, step) + slope**2
            momentum = np.minimum(steepness / (previous + 1e-30), 1)
            direction, nudge, previous = step + momentum * direction, slope + momentum * nudge, steepness
            multiply(self._inputs, direction, out=scratch)
            curvature = np.sum(self._in_blocks(bend), axis=0) / self._rows
            curvature += _dot(self._penalty * direction, direction) + 1e-30
            length = (_dot(gradient, direction) + slope * nudge) / curvature
            self.weights -= length * direction
            self.bias -= length * nudge
        self._in_blocks(move)

    def keep_what_holds(self, inputs: Array, targets: Array, base: Array, prior: Array, bias: Array) -> None:
        """Go back toward the prior as far as other samples ask. A late layer learns a few hundred photos by heart."""
        start = multiply(inputs, prior) + bias + base
        change, goal = multiply(inputs, self.weights - prior) + (self.bias - bias), self._activated(targets)
        errors = [np.square(self._activated(start + share * change) - goal).sum() for share in BELIEVED]
        if (share := BELIEVED[int(np.argmin(errors))]) < 1:
            self.weights, self.bias = prior + share * (self.weights - prior), bias + share * (self.bias - bias)
            self._fitted = multiply(self._inputs, self.weights) + self.bias + self._base

    def _in_blocks(self, work: Callable[[slice], Outcome]) -> list[Outcome]:
        """Elementwise work takes as long as the matrix products, unless it stays in the cache and uses every core."""
        step = max(256, BLOCK_ELEMENTS // self.bias.size)
        return list(in_parallel(work, (slice(start, start + step) for start in range(0, int(self._rows), step))))

    def restore_spread(self) -> None:
        """Least squares shrinks every layer a little, and that compounds. Give each output its mean and spread back.

        Both are taken after the activation, so the stretch and the shift come from Newton's method.
        """
        sample = slice(None, None, -(-self._fitted.shape[1] // SPREAD_ROWS[1]))
        base = self._base[:, sample] + self.bias
        own, goal = self._fitted[:, sample] - base, np.clip(self._targets[:, sample], self._low, self._high)
        mean, spread = goal.mean(axis=1, keepdims=True), goal.std(axis=1, keepdims=True)
        stretch, shift, rows = np.ones_like(self.bias), np.zeros_like(self.bias), own.shape[1]
        for _ in range(SPREAD_STEPS):
            result = own * stretch + (base + shift)
            visible = np.clip(result, self._low, self._high)
            active = (visible == result).astype(np.float32)
            now = visible.mean(axis=1, keepdims=True)
            visible -= now
            deviation = np.sqrt(_dot(visible, visible) / rows) + 1e-12
            moved = active * own
            mean_by_stretch, mean_by_shift = (each.mean(axis=1, keepdims=True) for each in (moved, active))
            spread_by_stretch, spread_by_shift = (_dot(visible, each) / rows / deviation for each in (moved, active))
            spread_by_mean = spread_by_shift / (mean_by_shift + 1e-3)
            leverage = spread_by_stretch - spread_by_mean * mean_by_stretch
            missing = spread - deviation - spread_by_mean * (mean - now)
            wish = missing * leverage / (leverage**2 + (SPREAD_DAMPING * deviation) ** 2 + 1e-20)
            stretched = np.clip(stretch + wish, 1, MAX_STRETCH)
            shift += (mean - now - mean_by_stretch * (stretched - stretch)) / np.maximum(mean_by_shift, MIN_ACTIVE)
            stretch = stretched
        self.weights *= stretch
        self.bias += shift

    def _activated(self, values: Array) -> Array:
        result: Array = np.clip(values, self._low, self._high)
        result *= (1 - LEAK) / LEAK
        result += values
        result *= LEAK
        return result


def _dot(left: Array, right: Array) -> Array:
    """For each output: the sum over rows."""
    result: Array = np.einsum("grc,grc->gc", left, right)[:, None]
    return result
