"""What a sweep found: trials, and policies, which are trials that differ only in their seed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from planc.formats.sweep import Metric
from planc.sweep.grid import Point

STAGES = {"pruned": "before fine-tuning", "tuned": "after fine-tuning"}
SPLITS = ("validation", "test")
Scores = Mapping[str, Mapping[str, float]]
"""By split, then by metric, as shares from 0 to 1."""


@dataclass
class Trial:
    point: Point
    params: int = 0
    flops: int = 0
    scores: dict[str, Scores] = field(default_factory=dict)
    """By stage."""
    model: Path | None = None
    """After the last stage."""
    latency_ms: float | None = None
    latency_share: float | None = None
    """Of the unpruned model's time, measured in the same run."""
    error: str | None = None


@dataclass(frozen=True)
class Policy:
    trials: Sequence[Trial]
    metric: Metric

    @property
    def point(self) -> Point:
        return self.trials[0].point

    def values(self, stage: str, split: str) -> list[float]:
        """In percent, one for each seed."""
        return [100 * trial.scores[stage][split][self.metric] for trial in self.trials]

    def mean(self, stage: str, split: str = "test") -> float:
        return fmean(self.values(stage, split))

    def deviation(self, stage: str, split: str = "test") -> float | None:
        return stdev(self.values(stage, split)) if len(self.trials) > 1 else None

    @property
    def flops(self) -> float:
        return fmean(trial.flops for trial in self.trials)

    @property
    def latency_share(self) -> float | None:
        shares = [trial.latency_share for trial in self.trials if trial.latency_share is not None]
        return fmean(shares) if shares else None


def policies(trials: Sequence[Trial], metric: Metric) -> list[Policy]:
    repeats = defaultdict(list)
    for trial in trials:
        if trial.error is None:
            repeats[trial.point.contender, frozenset(trial.point.settings.items())].append(trial)
    return [Policy(same, metric) for same in repeats.values()]
