"""Options that remove channels and blocks: for each cost, those with the least proxy loss."""

from collections.abc import Iterator, Mapping

import numpy as np

from planc.base.arrays import Array
from planc.coupling.analysis import Analysis
from planc.measure.prices import OUTPUT_MACS, layer_key
from planc.measure.widths import CostModel
from planc.measure.work import OUTPUT, Term, Work
from planc.passes.channels.allocation.alignment import Align
from planc.passes.channels.allocation.descent import Descent, Limit
from planc.passes.channels.allocation.ratios import Counts
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.channels.listing import kept_channels
from planc.passes.depth import compatible
from planc.passes.depth.blocks import Block
from planc.techniques.option import COSTS, Option

NARROWING_LEVELS = np.geomspace(1, 0.13, 80)
"""The fractions of the cost that channels are narrowed to."""


class StructureEnumerator:
    def __init__(self, analysis: Analysis, cost: str, layer_times: Mapping[str, float]) -> None:
        """`cost` is the one of `COSTS` that cuts are ordered by. `layer_times` is by `layer_key`, and may be empty."""
        self._coupling, self._groups, self._cost = analysis.coupling, analysis.groups, COSTS.index(cost)
        self._model = model = CostModel(analysis.coupling)
        full_widths = model.widths(self._coupling.keep_all())
        self._terms = []
        for work in model.work:
            macs, outputs = [(work, term, 1.0) for term in work.macs], self._get_output_term(work)
            timed = [*macs, (work, outputs, OUTPUT_MACS)] if macs else []
            time = layer_times.get(layer_key(self._coupling.traced, work.node), 0) if macs else 0
            rate = time / max(model.polynomial(timed)(full_widths), 1)
            self._terms.append(
                (
                    [(work, term, rate * weight) for _, term, weight in timed],
                    [*((work, term, 2.0) for term in work.macs), *((work, term, 1.0) for term in work.pooled)],
                    [(work, term, 1.0) for term in work.params],
                )
            )
        self._polynomials = [[model.polynomial(terms) for terms in by_cost] for by_cost in self._terms]
        self._totals = self._compute_node_costs(self._coupling.keep_all()).sum(axis=0)

    def list_options(
        self, ranking: Ranking | None, fixed: Counts, align: Align, blocks: Mapping[Block, float], *, narrow: bool
    ) -> list[Option]:
        """Return the Pareto-optimal options, the mildest first. Without `narrow`, only `fixed` groups are cut."""
        losses = ranking.harm if ranking else np.zeros(self._coupling.unit_count)
        masks = self._iterate_masks(ranking, fixed, align, narrow) if ranking else [self._coupling.keep_all()]
        mildest, *others = (option for keep in masks for option in self._iterate_depths(keep, losses, blocks))
        options, lowest = [mildest], np.full(len(COSTS), np.inf)
        for option in sorted(others, key=lambda option: option.proxy_loss):
            costs = np.array([getattr(option, name) for name in COSTS])
            if (costs < lowest).any():
                options.append(option)
                lowest = np.minimum(lowest, costs)
        return options

    def _iterate_masks(self, ranking: Ranking, fixed: Counts, align: Align, narrow: bool) -> Iterator[Array]:
        cost = self._model.polynomial(term for by_cost in self._terms for term in by_cost[self._cost])
        descent, previous = Descent(self._model, ranking, fixed, align, timed=COSTS[self._cost] == "latency"), None
        total = cost(descent.full())
        for level in NARROWING_LEVELS if narrow and total else [1]:
            keep = ranking.mask(descent.solve([Limit("cost", cost, level * total)] if level < 1 else []))
            if previous is None or (keep != previous).any():
                yield (previous := keep)

    def _iterate_depths(self, keep: Array, unit_losses: Array, blocks: Mapping[Block, float]) -> Iterator[Option]:
        """Remove ever more blocks. A removed block takes the proxy loss of its own narrowed channels with it."""
        costs, losses = self._compute_node_costs(keep), np.where(keep[:-1], 0, unit_losses)
        members = {block: np.array([work.node in block.nodes for work in self._model.work]) for block in blocks}
        added_loss = {
            block: loss
            - sum(losses[group.units].sum() for group in self._groups if set(group.layers) <= set(block.layers))
            for block, loss in blocks.items()
        }
        order = sorted(blocks, key=lambda block: added_loss[block] / (costs[members[block], self._cost].sum() + 1e-30))
        kept, removed, alive = kept_channels(self._coupling, keep), list[Block](), np.ones(len(costs), bool)
        for block in (None, *order):
            if block and not compatible((*removed, block)):
                continue
            if block:
                removed, alive = [*removed, block], alive & ~members[block]
            section = {"kept": kept, **({"depth": [each.name for each in removed]} if removed else {})}
            loss = max(float(losses.sum() + sum(map(added_loss.__getitem__, removed))), 0)
            ratios = np.divide(costs[alive].sum(axis=0), self._totals, out=np.ones(len(COSTS)), where=self._totals > 0)
            yield Option(repr(section), section, loss, *ratios.tolist()) if kept or removed else Option()

    def _compute_node_costs(self, keep: Array) -> Array:
        """Return [nodes, costs]."""
        widths = self._model.widths(keep)
        return np.reshape([[each(widths) for each in by_cost] for by_cost in self._polynomials], (-1, len(COSTS)))

    def _get_output_term(self, work: Work) -> Term:
        return [(OUTPUT, axis) for axis in range(self._coupling.traced.rank(work.node.output))]
