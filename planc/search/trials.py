"""Trials: candidates that were built, timed and scored on the validation split."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from planc.base.cache import Cache
from planc.base.failures import call_or_log
from planc.base.memo import memoize
from planc.measure.agreement import Assessment
from planc.measure.counts import count
from planc.passes.context import CompilationState
from planc.search.builder import CandidateBuilder
from planc.search.space import AXES, CandidateConfig, DropObservation

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    config: CandidateConfig
    proxy_loss: float = math.inf
    latency: float = 1
    flops: float = 1
    params: float = 1
    """Costs are ratios to the original's."""
    observation: DropObservation | None = None
    cuts: str = ""
    """Empty for an exact rewrite."""
    failed_axes: tuple[int, ...] = ()
    """If the candidate could not be built or run: the axes whose options are suspected together."""


def create_observation(assessment: Assessment) -> DropObservation | None:
    agreement, worst = assessment.agreement, assessment.agreement.worst
    if worst.drop is None:
        return None
    sample_count = max(agreement.groups or agreement.samples, 1)
    return DropObservation(assessment.proxy_loss, worst.drop, worst.standard_error, sample_count)


def run_trial(builder: CandidateBuilder, config: CandidateConfig, *, timed: bool, strict: bool = False) -> Trial:
    """A candidate that cannot be built or run gives a failed trial or, with `strict`, raises."""

    def measure() -> Trial:
        state = builder.build(config).state
        # Two options can give one model, as when a narrowed kernel has the same rank at both exchange rates.
        return replace(memoize(builder, state.choices.model_dump_json(), lambda: measure_state(state)), config=config)

    def measure_state(state: CompilationState) -> Trial:
        is_scored = state.choices.lossy and builder.context.has_enough_to_search
        assessment = builder.validator.assess(state.model.graph) if is_scored else None
        before, after = count(builder.context.original).totals, count(state.model).totals
        return Trial(
            config,
            assessment.proxy_loss if assessment else 0,
            builder.measure_latency(config) if timed else 1,
            after.flops / max(before.flops, 1),
            after.params / max(before.params, 1),
            assessment and create_observation(assessment),
            "; ".join(state.choices.cuts()) or "branches removed" if state.choices.lossy else "",
        )

    if trial := measure() if strict else call_or_log("a candidate", measure):
        _logger.debug("Trial: %.2f×, %s (%s)", 1 / trial.latency, trial.observation, trial.cuts)
        return trial
    suspects = [axis for axis in AXES[: builder.current_axis + 1] if config[axis].key]
    return Trial(config, failed_axes=tuple(suspects or AXES))


class TrialStore:
    """The results of a search, on disk. The same objective replays them, and another starts from them."""

    def __init__(self, builder: CandidateBuilder, objective: str, cost: str) -> None:
        options = builder.context.options
        # The user's functions may read anything, so nothing that they score is stored.
        self.cache = Cache() if options.metric or options.decode else builder.cache.narrow(cost == "latency")
        self.builder, self._objective, self._timed = builder, objective, cost == "latency"

    def load_earlier_trials(self) -> list[Trial]:
        journal: dict[tuple[str, ...], str] = self.cache.load("journal") or {}
        trials = (self.cache.load(key) for key, objective in journal.items() if objective != self._objective)
        return list(filter(None, trials))

    def get_trial(self, config: CandidateConfig, *, strict: bool = False, is_candidate: bool = True) -> Trial:
        trial: Trial | None = self.cache.load(config.key)
        if trial is not None:
            return trial
        trial = run_trial(self.builder, config, timed=self._timed, strict=strict)
        if not trial.failed_axes:
            self.cache.store(config.key, trial)
        if is_candidate and not trial.failed_axes:
            # A concurrent run can overwrite this entry of the journal, which only costs its reuse.
            self.cache.store("journal", {**(self.cache.load("journal") or {}), config.key: self._objective})
        return trial

    def iterate_test_assessments(self, config: CandidateConfig, sample_counts: list[int]) -> Iterator[Assessment]:
        remaining = list(sample_counts)
        while remaining and (stored := self.cache.load((config.key, remaining[0]))):
            del remaining[0]
            yield stored
        if remaining:
            graph, evaluator = self.builder.build(config).state.model.graph, self.builder.context.evaluators.test
            for index, assessment in enumerate(evaluator.assess_incrementally(graph, remaining)):
                self.cache.store((config.key, remaining[index]), assessment)
                yield assessment
