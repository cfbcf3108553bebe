"""The harm to the model's answers when one group alone is pruned and its consumers make up for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.calibration.stages import State
from planc.calibration.statistics import Observation, Observed
from planc.graph.weights import along
from planc.measure.agreement import Reference
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.reference import Comparison
from planc.measure.counts import count

PROBING_FLOPS = 2.5e12
SAMPLES = (12, 48)
QUICK_SAMPLES, DEEP_PROBE_INTERVAL = 8, 5
LEVELS = ((0.03, 0.15, 0.4), (0.15, 0.5, 0.7))
"""A group is probed where its consumers have lost this share of their output, within these shares of its units."""
CLEAR_SPAN = 0.3
"""Two probes tell a power only if the logarithms of their local errors are this far apart."""
NO_ERROR = 1e-6
"""A smaller local error is rounding."""
POWERS = (1.0, 2.5)
"""The error at the end grows at least in step with the local one, and a steeper power is taken for noise."""


@dataclass(frozen=True)
class Curve:
    """A group's units from the first to go, with the error that each adds where the group is read."""

    order: Array
    errors: Array
    readers: list[tuple[Observed, Array, list[Array]]]
    """For each consumer: its statistics, the units of its input channels, and each block's inverse covariance."""
    silenced: list[tuple[Observed, Array | None]]
    """Layers whose outputs are set to zero, with the units of those."""

    @property
    def stage(self) -> int:
        return min([each.stage for each, _, _ in self.readers] + [each.stage for each, _ in self.silenced])


Edits = Mapping[int, tuple[str, Callable[[Array], Array]]]
"""For some stages: a tensor, and what becomes of it."""


@dataclass(frozen=True)
class Changes:
    """A probe changes activations and no weights, so it needs no session of its own."""

    read: Edits
    """As that stage alone reads it."""
    made: Edits


def probed_harm(observation: Observation, curves: list[Curve], hints: TaskHints, *, is_mild: bool) -> list[Array]:
    """Return what each unit adds to the proxy loss: a power of the local error, through a mild and a deep probe.

    If only mild cuts matter and the probes exceed their budget, few groups get the deep one, for the usual power.
    """
    totals = [np.cumsum(curve.errors) for curve in curves]
    counts = np.reshape([[_level(total, *level) for level in LEVELS] for total in totals], (-1, 2))
    flops = count(observation.traced).totals.flops
    is_quick = is_mild and flops * len(curves) * SAMPLES[0] > PROBING_FLOPS / 4
    if is_quick:
        is_mild_only = np.arange(len(curves)) % DEEP_PROBE_INTERVAL > 0
        counts[is_mild_only, 1] = counts[is_mild_only, 0]
    probes = list(dict.fromkeys((index, removed) for index, pair in enumerate(counts.tolist()) for removed in pair))
    sample_count = QUICK_SAMPLES if is_quick else np.clip(PROBING_FLOPS / max(flops * len(probes) / 2, 1), *SAMPLES)
    losses = _measure(observation, [(curves[index], removed) for index, removed in probes], hints, sample_count)
    by_probe = dict(zip(probes, losses, strict=True))
    local = np.reshape([total[pair - 1] for total, pair in zip(totals, counts, strict=True)], (-1, 2))
    final = np.reshape([by_probe[index, removed] for index, pair in enumerate(counts) for removed in pair], (-1, 2))
    near, far = np.log(np.maximum(local, 1e-9)), np.log(np.maximum(final, 1e-12))
    spans = near[:, 1] - near[:, 0]
    clear = (spans > CLEAR_SPAN) & (local[:, 0] > NO_ERROR)
    powers = np.clip((far[:, 1] - far[:, 0]) / np.where(clear, spans, 1), *POWERS)
    # A few samples give a noisy power, so each is pulled halfway to the usual one.
    usual = np.median(powers[clear]) if clear.any() else 1
    powers = np.where(clear, (powers + usual) / 2, usual)
    harms = []
    for total, power, here, there, seen in zip(totals, powers, near, far, local > NO_ERROR, strict=True):
        scaled = np.exp(there[seen].mean()) * (total / np.exp(here[seen].mean())) ** power if seen.any() else total
        harms.append(np.diff(scaled, prepend=0))
    return harms


def _level(total: Array, error: float, least: float, most: float) -> int:
    low, high = (max(1, round(share * len(total))) for share in (least, most))
    return int(np.clip(np.searchsorted(total, error), low, high))


def _measure(
    observation: Observation, probes: list[tuple[Curve, int]], hints: TaskHints, sample_count: float
) -> list[float]:
    """The harm of each probe. It runs from its first change on."""
    stages, batches, names = observation.stages, observation.batches, observation.answers
    runs = min(observation.spared or batches.originals, -(-int(sample_count) // batches.size))
    # The last samples are those that the statistics have not seen. On the others, a wide layer seems to lose nothing.
    indices = range(batches.originals - runs, batches.originals)
    states, reached = [batches[index] for index in indices], 0
    starts = np.cumsum([0, *map(batches.samples_in, indices)]).tolist()
    answered = ((feeds, _answers(observation, Changes({}, {}), 0, feeds)) for feeds in states)
    reference = Reference.of(
        observation.traced.graph, answered, names=names, task=hints.task, score=hints.score, decode=hints.decode
    )

    def compare(changes: Changes, run: int) -> list[Comparison]:
        answers = _answers(observation, changes, reached, states[run])
        return reference.compare(starts[run], answers, starts[run + 1] - starts[run])

    harms = [0.0] * len(probes)
    for index in progress(sorted(range(len(probes)), key=lambda index: probes[index][0].stage), "probing"):
        curve, removed = probes[index]
        states, reached = list(in_parallel(partial(stages.run_through, reached, curve.stage - 1), states)), curve.stage
        compared = in_parallel(partial(compare, _changes(curve, curve.order[:removed])), range(runs))
        harms[index] = reference.compute_proxy_loss([record for records in compared for record in records])
    return harms


def _changes(curve: Curve, gone: Array) -> Changes:
    read = {
        each.stage: (each.view.layer.data, _substitution(each, lost, precisions))
        for each, units, precisions in curve.readers
        if (lost := np.isin(units, gone)).any()
    }
    made = {
        each.stage: (each.view.layer.node.output, partial(_silenced, each, np.isin(units, gone)))
        for each, units in curve.silenced
        if units is not None
    }
    return Changes(read, made)


def _silenced(observed: Observed, gone: Array, output: Array) -> Array:
    """The layer's output is to cancel the bias that follows it."""
    path, axis = observed.view.output_path, observed.view.layer.output_axis
    cancelling = (-path.offset / np.where(path.gain == 0, np.inf, path.gain)).astype(output.dtype)
    return np.where(along(gone, axis, output.ndim), along(cancelling, axis, output.ndim), output)


def _substitution(observed: Observed, gone: Array, precisions: list[Array]) -> Callable[[Array], Array]:
    """Turns a consumer's input into one whose removed channels are predicted from the others of their block."""
    source, axis, mean = observed.view.source, observed.view.layer.input_axis, observed.inputs.mean
    channels, predictions = np.arange(len(gone)), []
    for block, precision in zip(observed.inputs.blocks, precisions, strict=True):
        lost = gone[block]
        weights = -np.linalg.solve(precision[np.ix_(lost, lost)], precision[np.ix_(lost, ~lost)])
        predictions.append((channels[block][lost], channels[block][~lost], weights))

    def substituted(data: Array) -> Array:
        by_channel = np.moveaxis(source.per_channel(np.moveaxis(data, axis, -1)), -1, 0)
        rows = by_channel.reshape(len(gone), -1).astype(np.float32)
        rows[gone] = mean[gone, None]
        for missing, kept, weights in predictions:
            rows[missing] += weights @ (rows[kept] - mean[kept, None])
        features = source.per_feature(np.moveaxis(rows.reshape(by_channel.shape), 0, -1))
        return np.ascontiguousarray(np.moveaxis(features, -1, axis), data.dtype)

    return substituted


def _answers(observation: Observation, changes: Changes, first: int, state: State) -> list[Array]:
    for stage in range(first, len(observation.stages)):
        if stage in changes.read:
            name, change = changes.read[stage]
            state = observation.stages.run(stage, state | {name: change(state[name])}) | {name: state[name]}
        else:
            state = observation.stages.run(stage, state)
        if stage in changes.made:
            name, change = changes.made[stage]
            state[name] = change(state[name])
    return [state[name] for name in observation.answers]
