"""From a trained stage to its candidates: in float, and in int8 if that is faster."""

import math
from contextlib import suppress
from dataclasses import replace

from planc.base.deadline import DeadlineExceeded, limit_time
from planc.base.failures import call_or_log
from planc.base.status import update_status
from planc.distillation.config import CONFIG
from planc.distillation.stage import Candidate, Costs, LayerTimes, Stage
from planc.formats.cuts import Int8
from planc.formats.lock import Choices
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.measure.latency import LatencyBenchmark
from planc.measure.prices import Prices, layer_key, work_by_layer
from planc.passes import int8
from planc.passes.context import CompilationState
from planc.passes.distill.latent_weights import find_quantized_weights
from planc.passes.distill.rounds import assess_model, run_round
from planc.passes.distill.schedule import Schedule, TrainingState
from planc.passes.distill.stages import create_stage_context
from planc.passes.int8.layers import quantizable
from planc.passes.int8.pricing import measure_prices
from planc.passes.int8.selection import iterate_precisions
from planc.search.builder import CandidateBuilder
from planc.search.config import CONFIG as SEARCH_CONFIG
from planc.search.trials import create_observation
from planc.techniques.option import MIN_SAVING


class StageEvaluator:
    def __init__(self, root: CandidateBuilder, *, timed: bool) -> None:
        """Unless it is `timed`, every latency is 1 and nothing is quantized."""
        self._root, self._context, self._timed = root, root.context, timed

    def evaluate_stage(self, stage: Stage, max_loss: float, round_seconds: float) -> Stage:
        """A stage that was evaluated before keeps its latencies and its float layers."""
        update_status("evaluating a stage")
        model, earlier = stage.training.model, stage.candidates
        costs = earlier[0].costs if earlier else self.measure_costs(model)
        candidates = [self._create_candidate(stage.get_trained_choices(), stage.training, costs)]
        if self._timed and not earlier:
            stage = replace(stage, layer_times=self._measure_layer_times(model))
        if self._timed and "int8" in self._context.plan.means and len(earlier) != 1:
            quantized = call_or_log("int8 for a stage", lambda: self._quantize(stage, candidates[0], max_loss))
            if quantized and quantized.latency < (1 - MIN_SAVING) * costs["latency"]:
                is_decisive = candidates[0].proxy_loss < 1.3 * max_loss and quantized.proxy_loss > 0.6 * max_loss
                if is_decisive and quantized.proxy_loss > 1.05 * candidates[0].proxy_loss:
                    quantized = self._train_rounding(quantized, stage, round_seconds)
                candidates.append(quantized)
        return replace(stage, candidates=tuple(candidates))

    def measure_costs(self, model: Traced) -> Costs:
        before, after = count(self._context.original).totals, count(model).totals
        latency = self._measure_latency(model, model, None) if self._timed else 1
        return {
            "latency": latency,
            "flops": after.flops / max(before.flops, 1),
            "params": after.params / max(before.params, 1),
        }

    def _measure_latency(self, model: Traced, unquantized: Traced, section: Int8 | None) -> float:
        root = self._root
        if not root.profile:
            return root.benchmark.measure_ratio(
                model.graph, 3 if root.original_milliseconds < SEARCH_CONFIG.steady_milliseconds else 1
            )
        layers = quantizable(unquantized, self._context.target.quantization)
        floats = [layer_key(unquantized, each.node) for each in layers if section and each.name in section.floats]
        return root.prices.predict(unquantized, floats if section else None) / root.original_milliseconds

    def _measure_layer_times(self, model: Traced) -> LayerTimes:
        """With a profile, the original's times are scaled by each layer's remaining work."""
        if not self._root.profile:
            benchmark = LatencyBenchmark(model, self._context.runner)
            prices = measure_prices(model, benchmark, int8="int8" in self._context.plan.means)
            return LayerTimes(prices.floats, prices.integers, prices.products_as_convolutions)
        prices = self._root.prices
        work = {layer_key(model, node): amount for node, amount in work_by_layer(model).items()}
        floats, integers = (
            {key: time * work.get(key, 0) / prices.work.get(key, 1) for key, time in times.items()}
            for times in (prices.floats, prices.integers)
        )
        return LayerTimes(floats, integers)

    def _quantize(self, stage: Stage, unquantized: Candidate, max_loss: float) -> Candidate | None:
        model, earlier = stage.training.model, stage.candidates[1:]
        if (section := earlier[0].choices.int8 if earlier else self._select_precision(stage, max_loss)) is None:
            return None
        choices = unquantized.choices.model_copy(update={"int8": section})
        quantized = int8.apply(self._context, CompilationState(model, choices)).model
        latency = earlier[0].latency if earlier else self._measure_latency(quantized, model, section)
        return self._create_candidate(choices, TrainingState(quantized), {**unquantized.costs, "latency": latency})

    def _select_precision(self, stage: Stage, max_loss: float) -> Int8 | None:
        """Return the fastest precision that takes little of `max_loss`, or else the most careful that was found."""
        model = stage.training.model
        context = create_stage_context(self._context, model)
        assert stage.layer_times is not None
        prices = Prices(model, *stage.layer_times)
        evaluator = context.evaluators.validation.first(SEARCH_CONFIG.validation_samples)
        precisions = iterate_precisions(context, prices, evaluator)
        best = next(precisions, None)
        with suppress(DeadlineExceeded), limit_time(max(stage.training.seconds / 3, 1)):
            while best and best.proxy_loss > CONFIG.max_int8_fraction * max_loss and (other := next(precisions, None)):
                best = min(best, other, key=lambda each: each.proxy_loss)
        return best.section(model) if best else None

    def _train_rounding(self, candidate: Candidate, stage: Stage, round_seconds: float) -> Candidate:
        seconds, training = CONFIG.rounding_fraction * round_seconds, stage.training
        is_too_short = seconds * training.step_count < CONFIG.min_rounding_steps * training.seconds
        if is_too_short or not find_quantized_weights(candidate.training.model):
            return candidate
        update_status("training through the int8 rounding")
        schedule = Schedule(max(CONFIG.rounding_fraction * training.step_count, CONFIG.min_rounding_steps), seconds)
        trained = run_round(self._context, candidate.training, schedule, lambda _: None)
        if trained.unfinished:
            raise KeyboardInterrupt
        if not trained.step_count:
            return candidate
        choices = candidate.choices.model_copy(update={"rounding_steps": trained.step_count})
        return self._create_candidate(choices, trained, candidate.costs)

    def _create_candidate(self, choices: Choices, training: TrainingState, costs: Costs) -> Candidate:
        assessment = assess_model(self._context, training.model)
        loss = math.inf if math.isnan(assessment.proxy_loss) else assessment.proxy_loss
        return Candidate(choices, replace(training, proxy_loss=loss), costs, create_observation(assessment))
