"""The loop that grows the chain. Each stage is cached as it trains, so a killed run resumes."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile

from planc.base.cache import Cache
from planc.base.deadline import DeadlineExceeded, limit_time, suspend_deadline
from planc.base.failures import call_or_log
from planc.base.notes import gathering
from planc.base.parallel import collect_garbage
from planc.base.status import update_status
from planc.distillation.config import CONFIG
from planc.distillation.evaluation import StageEvaluator
from planc.distillation.policies import Cut, Policy, TimeBudget, Train
from planc.distillation.proposals import Proposal, Proposer, propose_relu
from planc.distillation.stage import Candidate, Stage
from planc.formats.lock import MAX_STAGES
from planc.passes.distill.config import CONFIG as TRAINING_CONFIG
from planc.passes.distill.rounds import measure_loss, run_round
from planc.passes.distill.schedule import Schedule, TrainingState
from planc.search.builder import CandidateBuilder

_logger = logging.getLogger(__name__)


class Chain:
    def __init__(
        self, root: CandidateBuilder, objective: str, cost: str, get_max_loss: Callable[[Sequence[Stage]], float]
    ) -> None:
        """`objective` names the chain in the cache. `cost` is the one of `COSTS` that cuts are ordered by."""
        self._root, self._context, self._cost, self._get_max_loss = root, root.context, cost, get_max_loss
        options = root.context.options
        # The user's functions may read anything, so nothing that they score is stored.
        self._cache = Cache() if options.metric or options.decode else root.cache.narrow("chain", objective)
        self._evaluator = StageEvaluator(root, timed=cost == "latency")
        self.stages: list[Stage] = list(takewhile(bool, map(self._cache.load, count())))
        self.was_interrupted = False
        self._earlier_seconds: float = (self._cache.load("seconds") or 0) * bool(self.stages)
        self._start = time.monotonic()
        self._cut_overhead = self._evaluation_seconds = 0.0
        self._proposer: tuple[Stage | None, Proposer] | None = None

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for stage in self.stages for candidate in stage.candidates]

    def grow(self, policy: Policy, seconds: float) -> None:
        """Follow `policy` until it stops, Ctrl-C, or `seconds` have passed in this run and the cached ones together."""
        if self.stages:
            _logger.info("Resuming distillation at stage %d.", len(self.stages))
        update_status(fraction_done=1e-9)  # The time limit, and no estimate, now gives the time left.
        self._start = time.monotonic()
        end = self._start + max(seconds - self._earlier_seconds, 0)
        per_stage = CONFIG.stage_fraction * seconds
        try:
            for index, stage in enumerate(self.stages):
                if stage.training.unfinished:
                    rest = stage.training.unfinished
                    self._train_stage(index, replace(rest, seconds=min(rest.seconds, seconds / 2)))
                elif not (stage.candidates or stage.has_failed):
                    self._evaluate_stage(index, per_stage)
            while len(self.stages) < MAX_STAGES:
                remaining = (end - time.monotonic() - self._evaluation_seconds) / (1 + CONFIG.rounding_fraction)
                if remaining < per_stage / 4 or not (
                    action := policy(self.stages, TimeBudget(remaining, per_stage, self._cut_overhead))
                ):
                    return
                _logger.debug("%s, with %.0f s left", action, remaining)
                if isinstance(action, Train):
                    steps = max(3 * self.stages[action.index].training.step_count, CONFIG.first_round_steps)
                    self._train_stage(action.index, Schedule(steps, action.seconds))
                elif not self._add_stage(action, end):
                    return
        except DeadlineExceeded:
            _logger.debug("The time limit ended the chain.")
        except KeyboardInterrupt:
            self.was_interrupted = True

    def _add_stage(self, cut: Cut, end: float) -> bool:
        """Return False if nothing is left to cut."""
        update_status("choosing the next cuts")
        start, index = time.monotonic(), len(self.stages)
        collect_garbage()
        with gathering(), limit_time(end - start):
            rivals = call_or_log("the cuts of a stage", partial(self._create_rivals, cut))
        if not rivals:
            return False
        self._cut_overhead = time.monotonic() - start
        seconds = min(cut.seconds, 0.8 * (end - time.monotonic()))
        if len(rivals) > 1:
            update_status("comparing cuts after brief training")
            rivals = [self._race(rivals, CONFIG.race_fraction * seconds)]
            seconds *= 1 - 2 * CONFIG.race_fraction
        self.stages.append(rivals[0])
        self._train_stage(index, Schedule(CONFIG.first_round_steps, seconds))
        return True

    def _create_rivals(self, cut: Cut) -> list[Stage]:
        parent = None if cut.parent_index is None else self.stages[cut.parent_index]
        if self._proposer is None or self._proposer[0] is not parent:
            self._proposer = None  # Frees its models first.
            self._proposer = parent, Proposer(self._root, parent, self._cost, self._get_max_loss(self.stages))
        proposer, ratios, relu_section = self._proposer[1], cut.ratios, {}
        # ReLU is tried once. If that stage is abandoned, the model has too little to spare for it.
        if not self.stages and "latency" in ratios and "channels" in self._context.plan.means:
            layers, relu_ratio = propose_relu(self._root)
            relu_section = {"activations": layers} if layers else {}
            ratios = {**ratios, "latency": min(ratios["latency"] / relu_ratio, CONFIG.max_ratio)}

        def build_rival(proposal: Proposal) -> Stage:
            choices, model = proposer.build_stage({**proposal.section, **relu_section})
            rate_factor = (
                max(self.stages[-1].training.rate_factor, 1 / TRAINING_CONFIG.rate_backoff) if self.stages else 1
            )
            training = TrainingState(model, measure_loss(self._context, model), rate_factor=rate_factor)
            _logger.debug("Proposed, with proxy loss %.4g: %s", training.proxy_loss, "; ".join(choices.cuts()))
            return Stage(choices, training, cut.parent_index, min(cut.ratios.values()), proposal.loss_weights)

        rivals: list[Stage] = []
        for proposal in proposer.propose_cuts(ratios, len(self.stages)):
            start = time.monotonic()
            rivals += filter(None, [call_or_log("a proposal", partial(build_rival, proposal))])
            if rivals and time.monotonic() - start > CONFIG.race_fraction * cut.seconds:
                break  # A race that is shorter than a refit has too few steps to tell.
        return rivals

    def _race(self, rivals: list[Stage], seconds: float) -> Stage:
        """Return the rival with the least loss after equal training, corrected for the cost that it has."""

        def train_rival(stage: Stage) -> tuple[float, Stage]:
            schedule = Schedule(CONFIG.race_fraction * CONFIG.first_round_steps, seconds)
            training = run_round(self._context, stage.training, schedule, lambda _: None)
            if training.unfinished:
                raise KeyboardInterrupt
            cost = self._evaluator.measure_costs(training.model)[self._cost]
            _logger.debug("Raced: proxy loss %.4g at %.3f of the %s", training.proxy_loss, cost, self._cost)
            score = training.proxy_loss * cost**CONFIG.cost_exponent if training.improvement else math.inf
            return score, replace(stage, training=replace(training, rate_factor=stage.training.rate_factor))

        return min(map(train_rival, rivals), key=lambda pair: pair[0])[1]

    def _train_stage(self, index: int, schedule: Schedule) -> None:
        stage = self.stages[index]
        update_status(f"distilling stage {index + 1}")
        training = run_round(
            self._context, stage.training, schedule, lambda each: self._save(index, replace(stage, training=each))
        )
        if training.unfinished:
            raise KeyboardInterrupt
        has_failed = not training.improvement and not stage.candidates
        self.stages[index] = replace(stage, training=training, round_count=stage.round_count + 1, has_failed=has_failed)
        if not has_failed and (training.model is not stage.training.model or not stage.candidates):
            self._evaluate_stage(index, training.seconds - stage.training.seconds)
        else:
            self._save(index, self.stages[index])

    def _evaluate_stage(self, index: int, round_seconds: float) -> None:
        stage, start = self.stages[index], time.monotonic()
        evaluate = partial(self._evaluator.evaluate_stage, stage, self._get_max_loss(self.stages), round_seconds)
        with gathering(), suspend_deadline():
            stage = call_or_log("a stage", evaluate) or replace(stage, candidates=(), has_failed=True)
        self._evaluation_seconds = max(time.monotonic() - start - CONFIG.rounding_fraction * round_seconds, 0)
        self.stages[index] = stage
        self._save(index, stage)
        for each in stage.candidates:
            _logger.debug(
                "Stage %d: %s, %s (%s)", index + 1, each.costs, each.observation, "; ".join(each.choices.cuts())
            )
        if stage.candidates and (latency := stage.candidates[-1].latency) < 1:
            update_status(best=f"{1 / latency:.2f}× in stage {index + 1}, not yet tested")

    def _save(self, index: int, stage: Stage) -> None:
        if self._cache.directory:
            self._cache.store(index, stage)
            self._cache.store("seconds", self._earlier_seconds + time.monotonic() - self._start)
