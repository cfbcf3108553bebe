"""SeNPIS: a unit matters as much as each class's loss changes without it. Groups are scored and pruned in order."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.progress import progress
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.data.classes import class_indices
from planc.data.dataset import Dataset
from planc.data.detection.names import model_classes
from planc.measure.accuracy import class_scores
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.channels.criteria.senpis_ablation import NO_UNIT, Ablation
from planc.passes.channels.criteria.senpis_similarity import Responses
from planc.passes.context import Context
from planc.runtime.session import fixed_batch

SAMPLES_PER_CLASS = 5
BATCH_BYTES = 4 << 20
"""The largest activation of a batch stays about this small, so that it stays in the processor's cache."""


def senpis_ranking(context: Context, analysis: Analysis, counts: Mapping[Group, int] | None) -> Ranking:
    """An allocation that needs the scores first has no `counts` yet, and leaves nothing to prune on the way."""
    samples = balanced_batch(context)
    scores, keep = np.zeros(len(analysis.coupling.keep_all())), analysis.coupling.keep_all()
    pruned = [group for group in analysis.groups if counts is None or counts.get(group, group.size) < group.size]
    for group in progress(pruned, "ablating"):
        scores[group.units] = _importance(context, analysis, keep, group, samples).mean(axis=1)
        if counts is not None:
            keep &= Ranking(analysis, scores).mask({group: counts[group]})
    return Ranking(analysis, scores, across=scores)


def balanced_batch(context: Context) -> Dataset:
    dataset = context.require_splits("criterion", context.criterion).calibration
    if not dataset.has_labels:
        fix = 'Add a labels.csv, a folder for each class or a "labels" array, or use the criterion "reconstruction".'
        raise InputError(dataset.place, f"has no labels, which {context.criterion!r} needs", fix)
    graph = context.original.graph
    if context.original.control.has_loops:
        cause = f"has layers in a Loop or a Scan, which {context.criterion!r} cannot switch off one trip at a time"
        raise InputError(graph.place, cause, 'Use the criterion "reconstruction".')
    classes = (context.original.size(graph.outputs[0]) or 0) // context.original.sizes[graph.inputs[0].name][0]
    labels = class_indices(dataset, classes, model_classes(graph))
    dataset = replace(dataset, labels=labels, class_names=())
    shuffled = np.random.RandomState(context.plan.seed).permutation(len(dataset))
    drawn = [shuffled[labels[shuffled] == label][:SAMPLES_PER_CLASS] for label in np.unique(labels)]
    return dataset.subset(np.concatenate(drawn)).cached()


def _importance(context: Context, analysis: Analysis, keep: Array, group: Group, samples: Dataset) -> Array:
    """[units, classes]: the absolute change of the class's mean cross-entropy."""
    assert samples.labels is not None
    _, classes, sizes = np.unique(samples.labels, return_inverse=True, return_counts=True)
    responses = Responses(analysis.coupling, group) if context.criterion == "senpis" else None
    ablation = Ablation(analysis.coupling, keep, group, [responses.tensor] if responses else [])
    changes = np.zeros((len(keep), len(samples)))
    batch, place = _batch_size(analysis, len(samples)), analysis.coupling.traced.graph.place
    for start in range(0, len(samples), batch):
        indices = np.minimum(np.arange(start, start + batch), len(samples) - 1)
        values, labels = ablation.forward(samples.batch(indices)), samples.labels[indices]
        scores = class_scores(np.atleast_2d(values[ablation.output]), samples, samples.labels, ablation.whole)
        are_probabilities = bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-2))
        if responses:
            responses.add(values[responses.tensor], classes[start : start + batch])
        intact = np.zeros(batch)
        for unit, rows, output in ablation.outputs(values, batch):
            losses = _cross_entropy(output.reshape(len(rows), -1), labels[rows], are_probabilities)
            if unit == NO_UNIT:
                intact = losses
            else:
                changes[unit, indices[rows]] = losses - intact[rows]
    if not np.isfinite(changes).all():
        raise InputError(
            place, "its loss is NaN or infinite on these samples", "Check the model and the preprocessing."
        )
    importance: Array = np.abs(np.add.reduceat(changes[group.units], np.cumsum(sizes) - sizes, axis=1) / sizes)
    return responses.attenuate(importance) if responses else importance


def _cross_entropy(scores: Array, labels: Array, are_probabilities: bool) -> Array:
    wide = scores.astype(np.float64)
    logs = np.log(np.maximum(wide, np.finfo(np.float32).tiny)) if are_probabilities else log_softmax(wide, axis=1)
    losses: Array = -logs[np.arange(len(labels)), labels]
    return losses


def _batch_size(analysis: Analysis, count: int) -> int:
    coupling, traced = analysis.coupling, analysis.coupling.traced
    spec = traced.graph.inputs[0]
    batch = traced.sizes[spec.name][0]
    activations = [name for name in coupling.tensors if name not in traced.known]
    # Masks over an axis such as batch × heads fit one batch size only.
    if fixed_batch(traced.graph.inputs) or any(
        coupling.units(coupling.axis(name, 0)) is not None for name in activations
    ):
        return batch
    largest = max(4 * (traced.size(name) or 0) // batch for name in activations)
    batches = -(-count // max(1, BATCH_BYTES // max(largest, 1)))
    return -(-count // batches)
