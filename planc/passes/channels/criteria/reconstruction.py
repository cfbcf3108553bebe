"""Ranking by what the consumers would miss, once they are refitted to the channels that stay.

Each group is emptied greedily, by downdating the inverse covariance of its consumers' inputs (Optimal Brain Surgeon:
Hassibi and Stork, 1992). That gives an order and an error curve. Probes of the whole model scale each curve, so that
groups can be compared.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg

from planc.base.arrays import Array
from planc.base.progress import progress
from planc.calibration.algebra import inverse, ridge
from planc.calibration.statistics import Observation, Observed
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.coupling.solver import FIXED
from planc.data.dataset import Dataset
from planc.formats.plan import Budget, Fastest, Global
from planc.graph.layers import Layer
from planc.measure.agreement.inference.hints import TaskHints
from planc.passes.channels.criteria.probes import SAMPLES, Curve, probed_harm
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.channels.criteria.weights import magnitude_scores
from planc.passes.context import Context

STEPS = 32
IMPORTANCE_POWER = 0.5
"""Each output's importance is a rough estimate, so it is trusted halfway."""
MIN_RIDGE = 2e-3
RIDGE_PER_FEATURE = 0.1
"""Added for each feature per row: a covariance from few rows makes channels look more alike than they are."""
QUIET = 1e-3
"""Of the mean variance: no channel of a normalised stream is weighted as if it were quieter than this."""
DEAD = 1e-6
"""A channel with less than this share of the mean variance is constant, and costs nothing."""
UNSEEN = 0.1
"""Of the mean variance, added to every channel: one that is quiet on a few hundred samples may fire on others."""


@dataclass
class Consumer:
    """A layer as a quadratic form over its input channels."""

    observed: Observed
    units: Array
    precisions: list[Array]
    """The inverse covariance of each block of channels. Empty if none can stand in for another."""
    roots: list[Array]
    """For each block, [rows, channels], such that an error e in the channels costs |root · e|² of a total of 1."""
    weight: float
    """How much that total matters beside those of other layers, by how noise would spread to the end."""


def reconstruction_ranking(
    context: Context, analysis: Analysis, narrowed: Mapping[str, Array | None], given: Ranking | None = None
) -> Ranking:
    """With a `given` ranking, its order stands, and only the harm of following it is measured."""
    dataset = context.require_splits("criterion", "reconstruction").calibration
    fallback = given or Ranking(analysis, magnitude_scores(analysis))
    if not analysis.groups or not any(layer.plain for layer in analysis.coupling.layers):
        return fallback
    measure = partial(_measure_units, context, analysis, narrowed, dataset, fallback, given)
    scores, harm = context.cache.get_or_compute(("ranking", given is None, context.plan.fastest), measure)
    return Ranking(analysis, scores, harm=harm)


def _measure_units(
    context: Context,
    analysis: Analysis,
    narrowed: Mapping[str, Array | None],
    dataset: Dataset,
    fallback: Ranking,
    given: Ranking | None,
) -> tuple[Array, Array]:
    """Return each unit's score, and the proxy loss of removing it."""
    compared = isinstance(context.plan.allocation, Budget | Fastest | Global)
    observation = Observation(analysis.coupling, dataset, spare=SAMPLES[1] * compared)
    consumers = _consumers(analysis, observation)
    scores, harm = fallback.scores.copy(), np.zeros(analysis.coupling.unit_count)
    attention, measured = _score_errors(analysis, narrowed), []
    for group in progress(analysis.groups, "ranking"):
        readers = [consumers[layer] for layer in group.consumers if layer in consumers]
        order, errors = attention.get(group, (given.order[group][::-1] if given else None, np.zeros(group.size)))
        if readers:
            order, missed = _eliminate(group, readers, order)
            errors = errors + missed
        if order is None or not (readers or group in attention):
            # Nothing reads these channels, so nothing can make up for them.
            harm[group.units] = fallback.harm[group.units]
            continue
        scores[order], harm[order] = np.arange(group.size), errors
        silenced = [
            (observation.layers[layer], analysis.coupling.outputs_of(layer))
            for layer in group.layers
            if layer in observation.layers
        ]
        reading = [(reader.observed, reader.units, reader.precisions) for reader in readers]
        measured.append(Curve(order, errors, reading, silenced if group in attention else []))
    if compared:
        hints = TaskHints(context.plan.task, context.plan.score, context.options.decode)
        for curve, scaled in zip(
            measured, probed_harm(observation, measured, hints, is_mild=context.plan.fastest), strict=True
        ):
            harm[curve.order] = scaled
    return scores, harm


def _score_errors(analysis: Analysis, narrowed: Mapping[str, Array | None]) -> dict[Group, tuple[Array | None, Array]]:
    """For the widths of queries and keys, which no layer reads: the order of removal, and the error that each adds."""
    coupling, found = analysis.coupling, dict[Group, tuple[Array | None, Array]]()
    groups = {int(group.units[0]): group for group in analysis.groups}
    for name, errors in narrowed.items():
        units = coupling.units(coupling.port_axis(coupling.traced.graph.producer[name], 0, -1))
        if (
            units is not None
            and errors is not None
            and (group := groups.get(int(units.min())))
            and np.array_equal(np.sort(units), group.units)
        ):
            found[group] = units[::-1], errors[::-1]
    return found


def _consumers(analysis: Analysis, observation: Observation) -> dict[Layer, Consumer]:
    """From the last layer to the first, so that each output is weighted by what later layers make of it."""
    coupling, found = analysis.coupling, {}
    summing = {layer for group in analysis.groups for layer in group.consumers}
    used = np.zeros(coupling.unit_count + 1)
    for layer, observed in reversed(observation.layers.items()):
        view, units = observed.view, coupling.inputs_of(layer)
        if layer not in summing or units is None:
            continue
        by_cell = view.source.per_channel(units)
        if (by_cell != by_cell[0]).any():
            continue
        importance, weight = view.output_path.gain.astype(float) ** 2, 1.0
        if (outputs := coupling.outputs_of(layer)) is not None and FIXED not in outputs and used[outputs].any():
            variance = observed.sums.variance
            seen = used[outputs] / np.bincount(outputs)[outputs] / (variance + DEAD * variance.mean() + 1e-30)
            weight = float(np.clip(seen * importance @ observed.outputs.variance, 1e-30, 1e30))
            importance *= (seen / seen.mean()) ** IMPORTANCE_POWER
        elif view.output_path.shortcut:  # A normalised stream: its loud channels count no more than the others.
            variance = observed.sums.variance
            importance *= (variance + QUIET * variance.mean() + 1e-30) ** -IMPORTANCE_POWER
        roots, precisions = _quadratic_form(observed, importance)
        energy = np.concatenate([np.square(root).sum(axis=0) for root in roots]).astype(float)
        np.add.at(used, by_cell[0], weight * observed.inputs.variance * energy)
        found[layer] = Consumer(observed, by_cell[0], precisions, roots, weight)
    return found


def _quadratic_form(observed: Observed, importance: Array) -> tuple[list[Array], list[Array]]:
    """The roots and the precisions of a Consumer."""
    inputs, groups, spread = observed.inputs, observed.view.layer.groups, observed.inputs.variance
    rows = _weighted_rows(observed, importance)
    rows[:, spread <= DEAD * spread.mean()] = 0
    owners = np.arange(len(spread)) // (len(spread) // groups)
    roots, precisions, explained = [], [], 0.0
    for index, block in enumerate(inputs.blocks):
        covariance, root = inputs.covariance(index), rows[:, block]
        if groups > 1:  # A filter cannot read another group's channels.
            covariance *= owners[block, None] == owners[block]
            root = scipy.linalg.block_diag(*np.split(root, np.flatnonzero(np.diff(owners[block])) + 1, axis=1))
        features_per_row = min(len(covariance), len(spread) / groups) / inputs.count
        strength = MIN_RIDGE + RIDGE_PER_FEATURE * features_per_row * max(1, features_per_row)
        precisions.append(inverse(covariance, ridge(covariance, strength) + np.float32(UNSEEN * spread.mean())))
        roots.append(root := _compressed(root))
        explained += float(((root @ covariance) * root).sum())
    if not inputs.blocks:
        roots = [np.linalg.norm(rows, axis=0, keepdims=True)]
        explained = float(np.square(roots[0][0]) @ spread)
    return [root / np.float32(np.sqrt(max(explained, 1e-30))) for root in roots], precisions


def _weighted_rows(observed: Observed, importance: Array) -> Array:
    """[rows, channels]. Taps count as further outputs: the same channels are missing at each. Groups share rows."""
    view, groups = observed.view, observed.view.layer.groups
    filters = view.filters()
    scales = np.sqrt(importance / (importance.mean() or 1), dtype=np.float32).reshape(groups, -1, 1, 1)
    if groups > 1:
        return (filters * scales).transpose(1, 3, 0, 2).reshape(-1, view.channels)
    rows: Array = np.multiply(view.by_channel(filters), scales[0], order="C")
    return rows.reshape(-1, view.channels)


def _compressed(rows: Array) -> Array:
    """As few rows as channels, with the same products."""
    if len(rows) <= 1.5 * rows.shape[1]:
        return rows
    gram = (rows.T @ rows).astype(float)
    gram[np.diag_indices_from(gram)] += 1e-5 * gram.diagonal() + 1e-30
    return np.asarray(np.linalg.cholesky(gram).T, np.float32, order="C")


class _Remaining:
    """One consumer's view, in one block of its channels, of the units of a group that have not been removed yet."""

    def __init__(self, consumer: Consumer, index: int, group: Group, weight: float) -> None:
        inputs = consumer.observed.inputs
        block = inputs.blocks[index] if inputs.blocks else slice(None)
        units = consumer.units[block]
        columns = np.flatnonzero(np.isin(units, group.units))
        columns = columns[np.argsort(units[columns], kind="stable")]
        self.members = np.searchsorted(group.units, units[columns])
        self.root = consumer.roots[index].T[columns] * np.float32(np.sqrt(weight))
        self.precision = consumer.precisions[index][np.ix_(columns, columns)] if inputs.blocks else None
        self.variance = inputs.variance[block][columns]

    def costs(self, size: int) -> Array:
        if self.precision is None:
            return np.bincount(self.members, np.square(self.root).sum(axis=1) * self.variance, size)
        counts = np.unique(self.members, return_counts=True)[1]
        if not len(counts) or counts.max() == 1 or np.ptp(counts):
            each = np.einsum("ij,ij->i", self.root, self.root) / np.maximum(self.precision.diagonal(), 1e-30)
            return np.bincount(self.members, each, size)
        blocks = np.arange(len(self.members)).reshape(len(counts), -1)
        roots = self.root[blocks]
        solved = np.linalg.solve(self.precision[blocks[:, :, None], blocks[:, None, :]], roots @ roots.swapaxes(1, 2))
        return np.bincount(self.members[blocks[:, 0]], np.trace(solved, axis1=1, axis2=2), size)

    def remove(self, members: Array) -> float:
        """The error that this adds."""
        gone = np.isin(self.members, members)
        lost, self.root, self.members = self.root[gone], self.root[~gone], self.members[~gone]
        variance, self.variance = self.variance[gone], self.variance[~gone]
        if self.precision is None or not gone.any():
            return float(np.square(lost).sum(axis=1) @ variance)
        block = np.linalg.inv(self.precision[np.ix_(gone, gone)].astype(float)).astype(np.float32)
        rest = self.precision[~gone]
        cross, solved = rest[:, gone], block @ lost
        self.precision = rest[:, ~gone]
        self.precision -= (cross @ block) @ cross.T
        self.root -= cross @ solved
        return max(float(np.vdot(lost, solved)), 0)


def _eliminate(group: Group, consumers: list[Consumer], order: Array | None) -> tuple[Array, Array]:
    """The units from the first to go to the last, and the error that each adds."""
    total = sum(consumer.weight for consumer in consumers)
    readers = [
        _Remaining(consumer, index, group, consumer.weight / total)
        for consumer in consumers
        for index in range(len(consumer.roots))
    ]
    step = -(-group.size // STEPS)
    left, removed, errors = np.ones(group.size, bool), [], []
    for start in range(0, group.size, step):
        costs = np.maximum(np.sum([reader.costs(group.size) for reader in readers], axis=0), 1e-30)
        if order is None:
            members = np.argsort(np.where(left, costs, np.inf), kind="stable")[: min(step, group.size - start)]
        else:
            members = np.searchsorted(group.units, order[start : start + step])
        left[members] = False
        removed.append(members)
        errors.append(sum(reader.remove(members) for reader in readers) * costs[members] / costs[members].sum())
    return group.units[np.concatenate(removed)], np.concatenate(errors)
