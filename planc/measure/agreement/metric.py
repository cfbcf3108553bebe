"""The user's own score: `metric(session)` or `metric(session, indices)`; higher is better."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.progress import progress
from planc.data.dataset import Dataset
from planc.formats.agreement import Agreement
from planc.measure.estimate import Estimate, assign_folds, count_groups
from planc.measure.user_code import get_function_name, guard_user_code, load_function

Metric = Callable[..., float]
FOLD_COUNT = 10
"""The standard error of a metric comes from its values on this many disjoint folds of the samples."""
USAGE = (
    "A metric takes an onnxruntime.InferenceSession, and optionally an array of sample indices, and returns a number."
)


def load_metric(metric: str | Metric) -> Metric:
    return load_function(metric, "--metric")


def takes_indices(metric: Metric) -> bool:
    """Return whether `metric` has a second positional parameter that is required, or is named `indices`."""
    parameters = list(inspect.signature(metric).parameters.values())[1:2]
    return any(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (parameter.default is parameter.empty or parameter.name == "indices")
        for parameter in parameters
    )


def call_metric(metric: Metric, session: object, indices: Array | None = None, *, allow_nan: bool = False) -> float:
    place = f"the metric {get_function_name(metric)}"
    with guard_user_code(place, "failed", USAGE):
        score: Any = metric(session) if indices is None else metric(session, np.sort(indices))
    if getattr(score, "shape", None) in ((), (1,)):
        score = score.item()
    if not isinstance(score, Real | np.number) or not (allow_nan or math.isfinite(score)):
        raise InputError(place, f"returned {score!r:.60}", "Return one finite number, higher being better.")
    return float(score)


def select_metric_samples(metric: Metric, samples: Dataset | None) -> Dataset | None:
    """Return `samples` if `metric` takes their indices, else None."""
    if not takes_indices(metric):
        return None
    if not samples:
        cause = "takes the indices of samples, but there are no samples"
        raise InputError(f"the metric {get_function_name(metric)}", cause, "Pass the samples with --data.")
    return samples


def measure_metric(metric: Metric, session: object, samples: Dataset | None) -> Array:
    """Return the metric on all `samples`, and then on each of their folds, where it may be NaN."""
    if samples is None:
        return np.array([call_metric(metric, session)])
    folds = assign_folds(_get_groups(samples), FOLD_COUNT)
    fold_scores = [
        call_metric(metric, session, samples.rows[folds == fold], allow_nan=True)
        for fold in progress(range(folds.max() + 1), "calling the metric")
    ]
    return np.array([call_metric(metric, session, samples.rows), *fold_scores])


def estimate_metric_drop(before: Array, after: Array, samples: Dataset | None, *, is_unchanged: bool) -> Estimate:
    """`before` and `after` are the results of `measure_metric` for the original and for a candidate."""
    group_count, error = 0, 0.0
    if samples is not None:
        group_count = count_groups(_get_groups(samples))
        fold_drops = (before - after)[1:]
        fold_drops = fold_drops[np.isfinite(fold_drops)]
        if not is_unchanged or before[0] != after[0]:
            # As for a mean of 0 or 1, one more group may lose its whole score.
            spread = fold_drops.std(ddof=1) / math.sqrt(len(fold_drops)) if len(fold_drops) > 1 else abs(before[0])
            error = math.hypot(spread, before[0] / group_count)
    return Estimate(
        float(before[0] - after[0]),
        error,
        group_count=group_count,
        basis="metric",
        min_drop=-math.inf,
        max_drop=math.inf,
        scores=(before[0], after[0]),
    )


def create_metric_agreement(estimate: Estimate, samples: Dataset | None, on_outputs: Agreement | None) -> Agreement:
    """`on_outputs` is the task's own agreement on the samples, if there are any."""
    fields = on_outputs.model_dump(include={"change", "cosine"}, exclude_none=True) if on_outputs else {}
    if samples is not None and estimate.group_count < len(samples):
        fields["groups"] = estimate.group_count
    return estimate.to_agreement(len(samples or ()), **fields)


def _get_groups(samples: Dataset) -> Array:
    return np.arange(len(samples)) if samples.group_ids is None else samples.group_ids
