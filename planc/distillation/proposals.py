"""The cuts of the next stage, from a sensitivity analysis of the last trained model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product

from planc.distillation.config import CONFIG
from planc.distillation.stage import Costs, Stage
from planc.formats.lock import Choices, Cuts
from planc.graph.trace import Traced
from planc.measure.prices import Prices
from planc.passes import activations, channels, distill
from planc.passes.channels import analysis_of
from planc.passes.channels.allocation.ratios import layer_counts
from planc.passes.channels.criteria import measured_ranking
from planc.passes.context import Section
from planc.passes.distill.stages import apply_stage, create_stage_context, limit_calibration
from planc.passes.pipeline import PASSES, run
from planc.search.builder import CandidateBuilder
from planc.search.sensitivity import SensitivityAnalysis
from planc.search.space import POSITIONS
from planc.search.trials import TrialStore
from planc.techniques.option import Option
from planc.techniques.structures import StructureEnumerator

TECHNIQUES = ("depth", "positions")
"""Their probed losses are weighted against those of channels."""
PROBED_LOSS_FACTOR = 10
"""Resolutions are probed up to this multiple of the allowed proxy loss, since training recovers most of it."""


@dataclass(frozen=True)
class Proposal:
    section: Section
    loss_weights: Mapping[str, float]


class Proposer:
    def __init__(self, root: CandidateBuilder, parent: Stage | None, cost: str, max_loss: float) -> None:
        """`root` builds from the original. `cost` is the one of `COSTS` that cuts are ordered by."""
        self._parent, self._builder, self._cost = parent, root, cost
        if parent:
            self._builder = CandidateBuilder(create_stage_context(root.context, parent.training.model))
            if parent.layer_times:
                self._builder.prices = Prices(self._builder.uncut.model, *parent.layer_times)
        builder, context = self._builder, self._builder.context
        store = TrialStore(builder, "distillation", cost)
        sensitivity = SensitivityAnalysis(store, cost, lambda _: (max_loss, PROBED_LOSS_FACTOR * max_loss))
        sensitivity.measure_positions()
        self._resolutions = sensitivity.get_sensitivities().options[POSITIONS]
        blocks, analysis = sensitivity.measure_blocks(), analysis_of(context, builder.prepared)
        narrow = "channels" in context.plan.means and bool(analysis.groups)
        ranking = measured_ranking(context, analysis, builder.prepared.narrowed) if narrow else None
        enumerator = StructureEnumerator(analysis, cost, _get_least_times(builder.prices) if cost == "latency" else {})
        fixed = layer_counts(context, analysis) if narrow else {}

        def list_structures(depth_weight: float) -> list[Option]:
            weighted = {block: depth_weight * loss for block, loss in blocks.items()}
            return enumerator.list_options(ranking, fixed, context.plan.align, weighted, narrow=narrow)

        self._list_structures, self._has_blocks = cache(list_structures), bool(blocks)

    def propose_cuts(self, ratios: Costs, turn: int) -> list[Proposal]:
        """Return the cuts with the least weighted loss, and a rival that favors one technique. `turn` picks that one.

        The list is empty if nothing is left to cut.
        """
        weights = self._parent.loss_weights if self._parent else dict.fromkeys(TECHNIQUES, 1.0)
        if not (section := self._select_cuts(ratios, weights)):
            return []
        for offset in range(len(TECHNIQUES)):
            technique = TECHNIQUES[(turn + offset) % len(TECHNIQUES)]
            favoring = {**weights, technique: CONFIG.challenger_discount * weights[technique]}
            rival = self._select_cuts(ratios, favoring)
            if any(rival.get(key) != section.get(key) for key in ("depth", "positions", "tokens")):
                return [Proposal(section, weights), Proposal(rival, favoring)]
        return [Proposal(section, weights)]

    def _select_cuts(self, ratios: Costs, weights: Mapping[str, float]) -> Section:
        def rank_options(options: tuple[Option, Option]) -> tuple[float, float]:
            """If no options are within `ratios`, the closest come first."""
            structure, resolution = options
            excess = max(getattr(structure, name) * getattr(resolution, name) / ratios[name] for name in ratios)
            return max(round(excess, 2), 1), structure.proxy_loss + weights["positions"] * resolution.proxy_loss

        structures = self._list_structures(weights["depth"] if self._has_blocks else 1)
        resolutions = [each for each in self._resolutions if math.isfinite(each.proxy_loss)]
        structure, resolution = min(product(structures, resolutions), key=rank_options)
        return {**(structure.setting or {}), **(resolution.setting or {})}

    def build_stage(self, section: Section) -> tuple[Choices, Traced]:
        """Return the choices of the whole chain with `section` as its last stage, and the refitted model."""
        context, prepared = self._builder.context, self._builder.prepared
        if self._parent is None:
            choices = prepared.choices.model_copy(update=section)
            passes = PASSES[PASSES.index(channels) : PASSES.index(distill)]
            return choices, run(limit_calibration(context), prepared, choices, passes).model
        cuts = Cuts(recover="refit", branches={}, **{"kept": {}, "narrowed": prepared.choices.narrowed, **section})
        earlier = self._parent.get_trained_choices()
        return earlier.model_copy(update={"stages": [*earlier.stages, cuts]}), apply_stage(context, cuts).model


def _get_least_times(prices: Prices) -> dict[str, float]:
    return {key: min(time, prices.integers.get(key, time)) for key, time in prices.floats.items()}


def estimate_uncut_latency(builder: CandidateBuilder) -> float:
    """Return the latency ratio that the faster precision of each layer would give."""
    return sum(_get_least_times(builder.prices).values()) / (sum(builder.prices.floats.values()) or 1)


def propose_relu(builder: CandidateBuilder) -> tuple[list[str], float]:
    """Return the layers whose activations to replace, and the fraction of the latency that this leaves."""
    model = builder.uncut.model
    if not (found := activations.find_activations(model)):
        return [], 1
    replaced = activations.replace_activations(model, list(found.values()))
    before, after = (builder.benchmark.measure_ratio(each.graph) for each in (model, replaced))
    # int8 shortens the layers and not the activations, so these weigh more there.
    ratio = 1 - (1 - after / before) / estimate_uncut_latency(builder)
    return (
        (list(activations.find_activations(builder.prepared.model)), max(ratio, 0.5))
        if ratio < CONFIG.max_relu_ratio
        else ([], 1)
    )
