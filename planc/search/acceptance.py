"""Acceptance by a fixed sequence of tests (Learn then Test; Angelopoulos et al., 2021).

The sequence runs from mild to fast and does not depend on the test split. It stops at the first failure, so the chance
that any accepted candidate breaks the limit is at most that of one test, with no correction for their number.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from planc.base.deadline import DeadlineExceeded
from planc.formats.agreement import Agreement
from planc.measure.agreement import Assessment
from planc.measure.estimate import Estimate, round_for_lock
from planc.search.config import CONFIG
from planc.search.space import Observations

INTERIM_ERROR_FRACTION = 0.01
"""Each early look spends this fraction of the error probability, and the last look the rest (Haybittle, 1971)."""
REJECTION_CONFIDENCE = 0.95
"""An early rejection can only lose speed, so it needs less evidence."""


@dataclass(frozen=True)
class Verdict:
    assessment: Assessment
    upper_bound: float
    passed: bool

    @property
    def agreement(self) -> Agreement:
        return self.assessment.agreement

    @property
    def stored_bound(self) -> float | None:
        return round_for_lock(self.upper_bound) if math.isfinite(self.upper_bound) else None


@dataclass
class Selection[Item]:
    accepted: list[tuple[Item, Verdict]] = field(default_factory=list)
    rejected: tuple[Item, Verdict] | None = None
    interruption: BaseException | None = None


def compute_upper_bound(estimates: Sequence[Estimate], confidence: float) -> float:
    """Return the one-sided bound of the worst score. All scores must pass, so none needs a correction."""
    return max((each.compute_upper_bound(confidence) for each in estimates), default=math.inf)


def compute_required_samples(estimates: Sequence[Estimate], max_drop: float, confidence: float) -> int | None:
    """Return about how many independent samples would make these drops pass, or None if no number would."""
    counts = [each.compute_required_group_count(max_drop, confidence) for each in estimates]
    return None if None in counts else max(filter(None, counts), default=None)


def compute_pooled_bound(observations: Observations, confidence: float) -> float:
    """Return the upper bound of one model's drop on several splits together."""
    _, drops, errors, counts = np.transpose(observations)
    return float(counts @ drops + ndtri(confidence) * np.linalg.norm(counts * errors)) / float(counts.sum())


def run_test(
    assess: Callable[[list[int]], Iterable[Assessment]],
    sample_count: int,
    max_drop: float | None,
    confidence: float,
    flops: float = 1,
) -> Verdict:
    """Score a candidate on ever more of `sample_count` samples, until the bound decides. Without `max_drop` it passes.

    `assess` yields the assessment on the first n samples, for each n that it is given. One sample takes `flops`.
    """
    most = min(sample_count, max(CONFIG.first_acceptance, int(CONFIG.test_flops / flops) * (max_drop is not None)))
    doublings = range(0 if max_drop is None else most.bit_length())
    early = min(most, CONFIG.first_acceptance)
    rejections = [n for n in (CONFIG.first_rejection << k for k in doublings) if 1.5 * n <= early]
    acceptances = [n for n in (CONFIG.first_acceptance << k for k in doublings) if 1.5 * n <= most]
    interim_error, limit = INTERIM_ERROR_FRACTION * (1 - confidence), math.inf if max_drop is None else max_drop
    looks = [*rejections, *acceptances, most]
    for look, assessment in zip(looks, assess(looks), strict=False):
        estimates = assessment.estimates
        bound = compute_upper_bound(estimates, confidence + len(acceptances) * interim_error)
        if look in acceptances and compute_upper_bound(estimates, 1 - interim_error) <= limit:
            break
        # A score with no standard error, such as that of one input size, cannot be judged early.
        if any(e.standard_error and e.compute_upper_bound(1 - REJECTION_CONFIDENCE) > limit for e in estimates):
            break
    return Verdict(assessment, bound, bound <= limit and not assessment.agreement.failure)


def select_candidate[Item](candidates: Iterable[Item], test: Callable[[Item], Verdict | None]) -> Selection[Item]:
    """Test `candidates` in order until one fails, time runs out or the user interrupts.

    `candidates` may be lazy, but must not depend on the verdicts. `test` returns None for one that does not run.
    """
    selection = Selection[Item]()
    try:
        for candidate in candidates:
            if (verdict := test(candidate)) is None:
                continue
            if not verdict.passed:
                selection.rejected = candidate, verdict
                break
            selection.accepted.append((candidate, verdict))
    except (DeadlineExceeded, KeyboardInterrupt) as interruption:
        selection.interruption = interruption.with_traceback(None)
    return selection
