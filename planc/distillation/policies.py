"""What the chain does next. A policy is a pure function of the stages so far and of the time that is left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from planc.distillation.config import CONFIG
from planc.distillation.stage import Candidate, Costs, Stage
from planc.passes.distill.config import CONFIG as TRAINING_CONFIG


@dataclass(frozen=True)
class Cut:
    parent_index: int | None
    ratios: Costs
    """The largest fraction of each of the parent's costs that may remain."""
    seconds: float
    """For training the new stage."""


@dataclass(frozen=True)
class Train:
    index: int
    seconds: float


@dataclass(frozen=True)
class TimeBudget:
    remaining: float
    per_stage: float
    cut_overhead: float
    """What the last cut took besides training. All three are in seconds."""

    @property
    def allows_cut(self) -> bool:
        return self.remaining > self.cut_overhead + self.per_stage / 2

    def get_stage_seconds(self) -> float:
        """A stage takes all the time if too little would be left for another."""
        available = self.remaining - self.cut_overhead
        seconds = max(self.per_stage, 2 * self.cut_overhead)
        return available if available < 1.5 * seconds + self.cut_overhead else seconds


Policy = Callable[[Sequence[Stage], TimeBudget], Cut | Train | None]


def choose_within_loss(
    stages: Sequence[Stage], time: TimeBudget, get_risk: Callable[[Candidate], float], untrained_ratio: float
) -> Cut | Train | None:
    """Cut while a stage is expected to pass the test. Else train on, or retreat to a milder cut if that is futile.

    `get_risk` returns a candidate's proxy loss as a fraction of that which would just pass. `untrained_ratio` is the
    fraction of the latency that cuts leave without training.
    """

    def cut(parent_index: int | None, ratio: float) -> Cut:
        return Cut(parent_index, {"latency": ratio}, time.get_stage_seconds())

    if not stages:
        return cut(None, CONFIG.first_ratio * untrained_ratio)
    index, stage = len(stages) - 1, stages[-1]
    # The tests stop at the first failure, so the chain first needs one candidate with a margin.
    has_safe = any(get_risk(each) <= CONFIG.safe_risk for earlier in stages for each in earlier.candidates)
    max_risk, risks = 1 if has_safe else CONFIG.safe_risk, list(map(get_risk, stage.candidates))
    if (passing := [risk for risk in risks if risk <= max_risk]) and time.allows_cut:
        ratio = CONFIG.ratio_range[1] * passing[-1] ** (1 / CONFIG.cost_exponent)
        return cut(index, max(ratio, CONFIG.ratio_range[0]))
    if _can_improve(stage):
        excess = min(min(risks) / (0.9 * max_risk), 100)
        needed = stage.training.seconds * (excess ** (1 / CONFIG.time_exponent) - 1)
        if needed < 3 * time.remaining or not time.allows_cut:
            seconds = max(needed, time.per_stage)
            return Train(index, time.remaining if seconds > time.remaining / 2 else seconds)
    base = untrained_ratio if stage.parent_index is None else 1
    if time.allows_cut and (milder := math.sqrt(stage.ratio / base)) < CONFIG.max_ratio:
        return cut(stage.parent_index, base * milder)
    return Train(index, time.remaining) if _can_improve(stage) else None


def choose_within_costs(stages: Sequence[Stage], time: TimeBudget, limits: Costs) -> Cut | Train | None:
    """Reach `limits` in equal ratios, and train for the rest of the time."""
    if sum(stage.has_failed for stage in stages) > 1:
        return None
    index = max((index for index, stage in enumerate(stages) if stage.candidates), default=None)
    costs = dict.fromkeys(limits, 1.0) if index is None else stages[index].candidates[-1].costs
    ratios = {name: 0.97 * limit / costs[name] for name, limit in limits.items() if costs[name] > limit}
    if not ratios:
        return Train(index, time.remaining) if index is not None and _can_improve(stages[index]) else None
    affordable = time.remaining / 2 / (time.per_stage + time.cut_overhead)
    stage_count = max(1, min(round(math.log(min(ratios.values()), CONFIG.first_ratio)), int(affordable)))
    seconds = min(time.per_stage, time.remaining / 3)
    return Cut(index, {name: ratio ** (1 / stage_count) for name, ratio in ratios.items()}, seconds)


def _can_improve(stage: Stage) -> bool:
    """A later round that gains little shows convergence, or overfitting to the training split."""
    training = stage.training
    has_converged = stage.round_count > 1 and 1 < training.improvement < TRAINING_CONFIG.min_improvement
    return bool(stage.candidates) and not has_converged and training.rate_factor >= TRAINING_CONFIG.min_rate_factor
