"""F1 and IoU against a truth that is only probable: the drop for labels, masks and tags."""

from math import hypot

import numpy as np

from planc.base.arrays import Array
from planc.measure.estimate import Estimate, assign_folds, count_groups

HALF_WEIGHT_SAMPLE_COUNT = 3
"""A class that is found in this many samples has half the weight, since its own score is mostly noise."""
MAX_FOLD_COUNT = 256
PREDICTED, TRUE, CORRECT, SHARP_TRUE, SHARP_CORRECT = range(5)
"""The rows of a model's counts for one sample: the predicted positions, the expected true ones, and their overlap.
The last two are those under the sharpened probabilities."""
SHARPENING = 2.0
"""Focal loss and label smoothing make a model underconfident: its logits are too small by about this factor."""
BIAS_PER_SHARPENING = 0.6
"""The systematic error, as a fraction of the increase of the drop under the sharpened probabilities."""


def estimate_overlap_drop(
    counts: Array, groups: Array, score: str, changed_rate: float, *, iou: bool = False
) -> list[Estimate]:
    """Return the relative drop of the mean score over the classes, or nothing if the original predicts no class.

    `counts` has the shape [samples, 2, 5, classes]: the original's counts, and then the candidate's.
    """
    is_found = counts[:, 0, CORRECT] > 0
    if not is_found.any():
        return []
    weights = is_found.sum(axis=0) / (is_found.sum(axis=0) + HALF_WEIGHT_SAMPLE_COUNT)
    folds = assign_folds(groups, MAX_FOLD_COUNT)
    fold_counts = np.zeros((folds.max() + 1, *counts.shape[1:]))
    np.add.at(fold_counts, folds, counts)
    total = fold_counts.sum(axis=0)
    jackknife_drops = _compute_relative_drop((total - fold_counts)[..., :SHARP_TRUE, :], weights, iou)
    unobserved_error = 0.5 / count_groups(groups[is_found.any(axis=1)])
    error = hypot(np.sqrt(len(jackknife_drops) - 1) * jackknife_drops.std(), unobserved_error)
    drop, sharp_drop = (
        max(float(_compute_relative_drop(total[:, [PREDICTED, *rows]], weights, iou)), 0)
        for rows in ((TRUE, CORRECT), (SHARP_TRUE, SHARP_CORRECT))
    )
    bias = BIAS_PER_SHARPENING * abs(sharp_drop - drop)
    return [Estimate(drop, error, bias, score=score, changed_rate=changed_rate)]


def _compute_relative_drop(counts: Array, weights: Array, iou: bool) -> Array:
    predicted, true, correct = np.moveaxis(counts, -2, 0)
    denominators = true + predicted - correct if iou else (true + predicted) / 2
    before, after = np.moveaxis((correct / np.maximum(denominators, 1e-9)) @ weights, -1, 0)
    drops: Array = (before - after) / np.maximum(before, 1e-9)
    return drops
