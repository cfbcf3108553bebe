"""One search: it connects the sensitivity analysis, the strategy, the store and the test."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from planc.base.deadline import DeadlineExceeded, suspend_deadline
from planc.base.failures import call_or_log
from planc.base.status import update_status
from planc.formats.search import Point, Search
from planc.measure.prices import estimate_calibration_flops
from planc.passes.context import MIN_TEST_SAMPLES, CompilationState, Context
from planc.search.acceptance import Verdict, compute_pooled_bound, run_test
from planc.search.builder import CandidateBuilder
from planc.search.config import CONFIG
from planc.search.sensitivity import LossRange, measure_sensitivities
from planc.search.space import CandidateConfig, Sensitivities
from planc.search.strategy import WITH_BASELINE, Goal, propose_candidates
from planc.search.surrogate import Surrogate, fit_surrogate
from planc.search.trials import Trial, TrialStore, create_observation
from planc.techniques.option import MIN_SAVING


@dataclass(frozen=True)
class SearchResult:
    state: CompilationState
    verdict: Verdict | None
    """None if the search has not used the test split."""
    record: Search | None
    notes: list[str]
    session: "SearchSession"


class SearchSession:
    def __init__(self, context: Context, objective: str, cost: str, get_loss_range: LossRange) -> None:
        """`objective` names what is searched for, and `cost` is the one of `COSTS` that cuts are ordered by."""
        with suspend_deadline():  # Without the mildest candidate, there would be nothing to write.
            self.context, self.builder = context, CandidateBuilder(context)
            self._store = TrialStore(self.builder, objective, cost)
            self._stages = measure_sensitivities(self._store, cost, get_loss_range)
            self._sensitivities = [Sensitivities()]
            self.earlier_trials = self._store.load_earlier_trials()
            # With `layers`, the mildest candidate has cuts, which need the first stage.
            config = self._get_sensitivities(0).mildest if context.plan.layers else CandidateConfig()
            self.mildest = self._store.get_trial(config, strict=True)
        sample_cost = max(estimate_calibration_flops(self.builder.uncut.model), 1)
        self.max_builds = int(np.clip(CONFIG.build_flops / sample_cost, *CONFIG.build_counts))
        self.interruption: BaseException | None = None
        self._trials = [self.mildest, *self.earlier_trials]

    def propose_candidates(self, goals: Sequence[Goal], cost_to_beat: float, effort: int = 1) -> Iterator[Trial]:
        built = {trial.config.structure for trial in self._trials} - {self.mildest.config.structure}
        max_builds = max(effort * self.max_builds - len(built) // effort, 1)
        get_trial = self._store.get_trial
        return propose_candidates(goals, self._get_sensitivities, get_trial, self._trials, max_builds, cost_to_beat)

    def fit_surrogate(self) -> Surrogate:
        return fit_surrogate(self._sensitivities[-1], self._trials)

    def test(self, trial: Trial, max_drop: float | None) -> Verdict | None:
        """Return None if the candidate does not run on the test split."""
        return call_or_log("a tested candidate", partial(self._run_test, trial, max_drop))

    def test_mildest(self) -> Verdict:
        """An exact rewrite needs no evidence, so a few samples only show that there is a drop to measure."""
        with suspend_deadline():
            verdict = None if self.mildest.cuts else self._run_test(self.mildest, None, MIN_TEST_SAMPLES)
            if verdict is None or verdict.agreement.drop is None:
                verdict = self._run_test(self.mildest, None)
        self.context.require_drop(verdict.agreement)
        return verdict

    def _run_test(self, trial: Trial, max_drop: float | None, max_samples: float = math.inf) -> Verdict:
        update_status("testing a candidate")
        assess, confidence = partial(self._store.iterate_test_assessments, trial.config), self.context.plan.confidence
        sample_count = int(min(len(self.context.evaluators.test), max_samples))
        verdict = run_test(assess, sample_count, max_drop, confidence, self.builder.flops)
        # A lucky test split must not overrule the validation split. A further condition keeps the confidence.
        splits = [each for each in (trial.observation, create_observation(verdict.assessment)) if each]
        is_comparable = max_drop is not None and verdict.agreement.basis == "estimated" and len(splits) == 2
        is_refuted = is_comparable and compute_pooled_bound(splits, confidence) > (max_drop or 0)
        return replace(verdict, passed=False) if is_refuted else verdict

    def list_earlier_winners(self) -> list[Trial]:
        """Return the trials of earlier searches that no trial beats in both latency and proxy loss."""
        return [trial for trial in self.earlier_trials if not self._is_dominated(trial)]

    def _is_dominated(self, trial: Trial) -> bool:
        """A lead that is within the noise of a measurement does not count."""
        milder = (other for other in self._trials if other.proxy_loss < trial.proxy_loss)
        return any((1 - MIN_SAVING) * other.latency < trial.latency for other in milder)

    def create_result(
        self, trial: Trial, verdict: Verdict | None, record: Search | None, notes: Sequence[str] = ()
    ) -> SearchResult:
        with suspend_deadline():
            candidate = self.builder.build(trial.config)
        return SearchResult(candidate.state, verdict if trial.cuts else None, record, [*notes, *candidate.notes], self)

    def measure_baseline(self) -> Point | None:
        """Return the point of the runtime's own quantizer, if the sensitivity analysis got to it."""
        if (option := self._sensitivities[-1].baseline) is None:
            return None
        with suppress(DeadlineExceeded, KeyboardInterrupt):
            trial = self._store.get_trial(CandidateConfig(precision=option), is_candidate=False)
            if not trial.failed_axes and (verdict := self.test(trial, None)):
                return self.create_point("plain int8", trial, verdict)
        return None

    def create_point(self, name: str, trial: Trial, verdict: Verdict) -> Point:
        interval = verdict.agreement.interval if trial.cuts else None
        return Point(
            name=name,
            cuts=trial.cuts or "nothing",
            speedup=_round(1 / trial.latency),
            milliseconds=_round(trial.latency * self.builder.original_milliseconds),
            drop=verdict.agreement.drop,
            interval=(interval[0], interval[1]) if interval else None,
            upper_bound=verdict.stored_bound if trial.cuts else None,
        )

    def create_record(self, points: list[Point], chosen: str | None, baseline: Point | None) -> Search:
        profile, runner = self.builder.profile, self.context.runner
        return Search(
            threads=(profile or runner).threads,
            provider=(profile or runner).provider,
            original_milliseconds=_round(self.builder.original_milliseconds),
            predicted=bool(profile or runner.timing_caveat),
            chosen=chosen,
            points=points,
            plain_int8=baseline,
        )

    def _get_sensitivities(self, stage: int) -> Sensitivities:
        while len(self._sensitivities) <= stage + 1:
            self._sensitivities.append(found := next(self._stages))
            # The result must not be slower than the baseline, so that joins the trials unless one of them beats it.
            if len(self._sensitivities) == 2 + WITH_BASELINE and found.baseline and found.baseline.setting.is_candidate:
                trial = self._store.get_trial(found.mildest._replace(precision=found.baseline), is_candidate=False)
                self._trials += [] if self._is_dominated(trial) else [trial]
        return self._sensitivities[-1]


def _round(value: float) -> float:
    return float(f"{value:.4g}")
