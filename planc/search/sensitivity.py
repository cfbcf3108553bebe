"""Sensitivity analysis: what each cut saves, and what proxy loss it causes, when it is made alone."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count as count_up

import numpy as np

from planc.base.deadline import DeadlineExceeded, check_deadline, get_remaining_seconds, limit_time
from planc.base.failures import call_or_log
from planc.base.notes import gathering, note
from planc.base.status import update_status
from planc.calibration.activations import ActivationStore
from planc.formats.plan import Means
from planc.graph.model import Graph
from planc.graph.trace import Traced
from planc.passes.channels import analysis_of
from planc.passes.channels.allocation.ratios import layer_counts
from planc.passes.channels.criteria import measured_ranking
from planc.passes.depth.blocks import Block
from planc.passes.int8 import NO_LAYERS
from planc.passes.int8.layers import quantizable
from planc.passes.int8.precision import Precision
from planc.passes.int8.selection import find_baseline, iterate_precisions
from planc.search.config import CONFIG
from planc.search.space import POSITIONS, PRECISION, RANKS, STRUCTURE, DropObservation, Observations, Sensitivities
from planc.search.trials import TrialStore, create_observation
from planc.techniques.blocks import find_large_blocks, measure_block_losses
from planc.techniques.option import Option, Probe
from planc.techniques.positions import iterate_position_options
from planc.techniques.ranks import measure_rank_options
from planc.techniques.structures import StructureEnumerator

LossRange = Callable[[Observations], tuple[float, float]]
"""From the observations so far to the least and the largest proxy loss of interest."""
_logger = logging.getLogger(__name__)


def measure_sensitivities(store: TrialStore, cost: str, get_loss_range: LossRange) -> Iterator[Sensitivities]:
    """Yield the sensitivities after each of `strategy.STAGES`. `cost` is what the cuts are to reduce."""
    analysis = SensitivityAnalysis(store, cost, get_loss_range)
    if store.builder.context.plan.layers:  # Then even the mildest candidate has a structure.
        analysis.measure_structures()
    analysis.measure_precisions(CONFIG.int8_fraction)
    yield analysis.get_sensitivities()
    with _spend_time(0.25):
        analysis.measure_baseline()
    yield analysis.get_sensitivities()
    with _spend_time(0.4):
        analysis.measure_positions()  # First, since its probes show how much proxy loss is allowed.
        analysis.measure_precisions(CONFIG.negligible_fraction)
    yield analysis.get_sensitivities()
    with _spend_time(0.5):
        analysis.measure_ranks()
        if not store.builder.context.plan.layers:
            call_or_log("channels and depth", analysis.measure_structures)
    yield analysis.get_sensitivities()


@contextmanager
def _spend_time(fraction: float) -> Iterator[None]:
    """Abandon the block after `fraction` of the remaining time, so that candidates can still be tested."""
    with suppress(DeadlineExceeded), limit_time(fraction * get_remaining_seconds()):
        yield
    check_deadline()


class SensitivityAnalysis:
    def __init__(self, store: TrialStore, cost: str, get_loss_range: LossRange) -> None:
        self._cache, self._builder, self._context = store.cache, store.builder, store.builder.context
        self._model, self._cost, self._get_loss_range = store.builder.uncut.model, cost, get_loss_range
        self._options = [[Option()] for _ in Sensitivities().options]
        self._observations: list[DropObservation] = []
        self._baseline: Option | None = None
        layers = quantizable(self._model, self._context.target.quantization)
        self._quantizes = cost == "latency" and self._allows("int8", bool(layers), NO_LAYERS)
        self._precisions = self._iterate_precisions() if self._quantizes else iter(())

    def get_sensitivities(self) -> Sensitivities:
        return Sensitivities(tuple(map(tuple, self._options)), tuple(self._observations), self._baseline)

    def measure_precisions(self, loss_fraction: float) -> None:
        """Add ever more careful precisions, until one takes at most `loss_fraction` of the allowed proxy loss."""
        update_status("measuring int8")
        options = self._options[PRECISION]
        if len(options) == 1 and (fastest := next(self._precisions, None)):
            options.append(self._create_precision_option(fastest))
        with _spend_time(0.5):
            least_loss = min((each.proxy_loss for each in options[1:]), default=0)
            while least_loss > loss_fraction * self._get_loss_range(self._observations)[0]:
                if (precision := next(self._precisions, None)) is None:
                    break
                options.append(self._create_precision_option(precision))
                least_loss = min(least_loss, precision.proxy_loss)

    def measure_baseline(self) -> None:
        is_timed = not (self._builder.profile or self._context.runner.timing_caveat)
        if self._quantizes and is_timed and self._context.plan.fastest:
            update_status("running the runtime's own quantizer")
            arguments = self._context, self._builder.prices, self._builder.validator, self._context.plan.drop_limit or 1
            (found,) = self._cache.get_or_compute("baseline", lambda: (find_baseline(*arguments),))
            self._baseline = self._create_precision_option(found) if found else None

    def measure_positions(self) -> None:
        if "positions" not in self._context.plan.means:
            return
        update_status("probing resolutions")
        model, splits = self._model, self._context.splits
        options = iterate_position_options(
            model,
            splits.calibration if splits else None,
            partial(self._create_probe, model, "positions"),
            self._predict_latency,
            lambda: CONFIG.hopeless_factor * self._get_loss_range(self._observations)[1],
        )
        call_or_log("resolutions", partial(self._options[POSITIONS].extend, options))
        if len(self._options[POSITIONS]) == 1 and self._context.plan.use:
            note('No map or sequence of this model can shrink while its outputs keep their shapes: no "positions".')

    def measure_ranks(self) -> None:
        """The channels between a kernel's factors count as channels. Layers that the plan names keep their form."""
        context, start = self._context, len(self._observations)

        def measure() -> tuple[list[Option], list[DropObservation]]:
            probe = partial(self._create_probe, self._model, "ranks")
            dataset, alignment = context.require_splits("use", "channels").calibration, context.target.channel_alignment
            return measure_rank_options(self._model, dataset, alignment, probe), self._observations[start:]

        if not context.plan.layers and self._allows("channels", True, ""):
            update_status("probing kernels")
            if found := call_or_log("kernel factors", partial(self._cache.get_or_compute, "ranks", measure)):
                self._options[RANKS], self._observations[start:] = found

    def measure_structures(self) -> None:
        context, prepared = self._context, self._builder.prepared
        blocks, analysis = self.measure_blocks(), analysis_of(context, prepared)
        reason = 'No layer of this model can lose "channels": `planc explain` shows why.'
        narrow = self._allows("channels", bool(analysis.groups), reason)
        fixed = layer_counts(context, analysis) if "channels" in context.plan.means else {}
        times = self._builder.prices.times(self._get_likely_floats()) if self._cost == "latency" else {}
        list_options = partial(StructureEnumerator(analysis, self._cost, times).list_options, align=context.plan.align)
        self._options[STRUCTURE] = list_options(None, {}, blocks=blocks, narrow=False)
        if narrow or any(kept < group.size for group, kept in fixed.items()):
            update_status("ranking channels")
            ranking = measured_ranking(context, analysis, prepared.narrowed)
            self._options[STRUCTURE] = list_options(ranking, fixed, blocks=blocks, narrow=narrow)

    def measure_blocks(self) -> dict[Block, float]:
        model, splits = self._builder.prepared.model, self._context.splits
        blocks = find_large_blocks(model, self._cost) if "depth" in self._context.plan.means else []
        reason = 'The model has no residual branch, and no layer that the next can stand in for: no "depth".'
        if not self._allows("depth", bool(blocks), reason) or splits is None:
            return {}
        update_status("probing blocks")
        return measure_block_losses(
            model, blocks, splits.calibration, self._create_probe(model, "depth", len(blocks)), self._cache
        )

    def _create_probe(self, model: Traced, technique: str, probe_count: int) -> Probe:
        affordable = int(CONFIG.probe_flops / (self._builder.flops * max(probe_count, 1)))
        evaluator = self._builder.validator.first(int(np.clip(affordable, *CONFIG.probe_samples)))
        activations = evaluator.samples and ActivationStore(model, evaluator.samples)

        def assess(graph: Graph, start: int) -> tuple[float, DropObservation | None]:
            if activations and start and self._builder.flops > CONFIG.min_suffix_flops:
                found = evaluator.assess_outputs(activations.run_suffix(graph, start), activations.batch_size)
            elif evaluator.metric and evaluator.samples:  # The user's metric may be slow, so probes do not call it.
                return evaluator.compute_proxy_loss(graph), None
            else:
                found = evaluator.assess(graph)
            return found.proxy_loss, None if activations and evaluator.metric else create_observation(found)

        def probe(name: str, graph: Graph, start: int) -> float:
            measure = partial(self._cache.get_or_compute, (technique, name), partial(assess, graph, start))
            loss, observation = call_or_log(f"the probe {name}", measure) or (math.inf, None)
            _logger.debug("Probe of %s, %s: %s", technique, name, observation or loss)
            self._observations += [observation] if observation else []
            return loss

        return probe

    def _iterate_precisions(self) -> Iterator[Precision]:
        computed = enumerate(iterate_precisions(self._context, self._builder.prices, self._builder.validator))

        def compute(index: int) -> tuple[Precision | None]:
            with gathering():
                return (next((precision for number, precision in computed if number == index), None),)

        for index in count_up():
            (precision,) = self._cache.get_or_compute(("precision", index), partial(compute, index))
            if precision is None:
                return
            yield precision

    def _create_precision_option(self, precision: Precision) -> Option:
        self._observations += filter(None, [create_observation(precision.assessment)])
        latency = precision.milliseconds / (sum(self._builder.prices.floats.values()) or 1)
        return Option(precision.template.model_dump_json(), precision, precision.proxy_loss, latency)

    def _get_likely_floats(self) -> frozenset[str] | None:
        """Cuts are priced in the precision that the result is likely to run in."""
        most = CONFIG.int8_fraction * self._get_loss_range(self._observations)[1]
        likely = min(self._options[PRECISION], key=lambda each: (each.proxy_loss > most, each.latency))
        return likely.setting.floats if likely.key else None

    def _predict_latency(self, smaller: Traced) -> float:
        if self._cost != "latency":
            return 1
        prices, floats = self._builder.prices, self._get_likely_floats()
        return prices.predict(smaller, floats) / (prices.predict(self._model, floats) or 1)

    def _allows(self, technique: Means, is_possible: bool, reason: str) -> bool:
        context = self._context
        if technique not in context.plan.means:
            return False
        if not (context.splits and context.splits.validation):
            if context.plan.use and technique == "int8":
                context.require_splits("use", technique)
            note(f'"{technique}" needs a few hundred samples, so it is left out.')
            return False
        if not is_possible and context.plan.use:
            note(reason)
        return is_possible
