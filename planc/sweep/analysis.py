"""The three analyses of the policy study, each beside the spread that seeds alone would give."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import harmonic_mean
from typing import TypeVar

from scipy.stats import studentized_range

from planc.formats.sweep import Roles
from planc.sweep.grid import AMOUNTS
from planc.sweep.results import Policy

CONFIDENCE = 0.95
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Comparison:
    """Policies of one level that differ in one respect. Validation ranks them; figures are of the test split."""

    level: str
    group: str
    stage: str
    policies: Sequence[Policy]
    noise: float | None
    """The spread that seeds alone stay under 19 times in 20. None where no policy was repeated."""

    @property
    def best(self) -> Policy:
        return max(self.policies, key=lambda policy: policy.mean(self.stage, "validation"))

    @property
    def worst(self) -> Policy:
        return min(self.policies, key=lambda policy: policy.mean(self.stage, "validation"))

    @property
    def spread(self) -> float:
        means = [policy.mean(self.stage) for policy in self.policies]
        return max(means) - min(means)


@dataclass(frozen=True)
class Study:
    policies: Sequence[Policy]
    roles: Roles
    stages: Sequence[str]

    def level(self, policy: Policy) -> str:
        return policy.point.level

    def name(self, policy: Policy, without: str = "") -> str:
        """What tells a policy from the others of its level."""
        settings = policy.point.settings
        levels = (self.roles.level,) if self.roles.level else AMOUNTS
        parts = [value for field, value in settings.items() if field not in (*levels, without)]
        return policy.point.contender or " ".join(parts) or "all"

    def levels(self) -> dict[str, list[Policy]]:
        return _grouped(self.policies, self.level)

    def winners(self) -> dict[str, Policy]:
        """The best policy of each level, contenders included, on the validation split after the last stage."""
        last = self.stages[-1]
        return {level: Comparison(level, "", last, rivals, None).best for level, rivals in self.levels().items()}

    def pairs(self, stage: str) -> list[Comparison]:
        """The first analysis: all policies of the grid at each level."""
        return self._compare(stage, lambda policy: "")

    def spreads(self, stage: str, over: str) -> list[Comparison]:
        """The second and third: policies that differ only in the field `over`."""
        comparisons = self._compare(stage, lambda policy: self.name(policy, without=over))
        return [comparison for comparison in comparisons if len(comparison.policies) > 1]

    def _compare(self, stage: str, group_of: Callable[[Policy], str]) -> list[Comparison]:
        comparisons = []
        for level, rivals in _grouped((one for one in self.policies if not one.point.contender), self.level).items():
            for group, members in _grouped(rivals, group_of).items():
                # A group that was not repeated borrows the variance of those at its level that were.
                noise = _noise(members, members, stage)
                comparisons.append(
                    Comparison(level, group, stage, members, _noise(members, rivals, stage) if noise is None else noise)
                )
        return comparisons


def _grouped(policies: Iterable[Policy], key: Callable[[Policy], Key]) -> dict[Key, list[Policy]]:
    groups = defaultdict(list)
    for policy in policies:
        groups[key(policy)].append(policy)
    return dict(groups)


def _noise(compared: Sequence[Policy], repeated: Sequence[Policy], stage: str) -> float | None:
    """Tukey's honest significant difference, from the variance over seeds pooled across `repeated`."""
    freedom = sum(len(policy.trials) - 1 for policy in repeated)
    if not freedom or len(compared) < 2:
        return None
    variance = sum((len(policy.trials) - 1) * (policy.deviation(stage) or 0) ** 2 for policy in repeated) / freedom
    seeds = harmonic_mean([len(policy.trials) for policy in compared])
    return _critical_range(len(compared), freedom) * math.sqrt(variance / seeds)


@cache
def _critical_range(means: int, freedom: int) -> float:
    return float(studentized_range.ppf(CONFIDENCE, means, freedom))
