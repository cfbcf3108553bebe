"""A new basis in every head, whose last channels matter least. The model computes the same, and can then lose them.

Heads must all lose the same positions. As trained, those hold different things in each. The singular vectors of a
head's query-key product, and of its value-reader product, sort them, weighted by what the samples put through.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.calibration.batches import Batches
from planc.calibration.stages import Stages
from planc.calibration.views import LayerView
from planc.data.dataset import Dataset
from planc.graph.edit import Editor
from planc.graph.parameters import bias_slot
from planc.graph.trace import Traced, trace
from planc.passes.heads.edits import Edits
from planc.passes.heads.paths import Attention

MIN_SAMPLES, MIN_ROWS = 32, 4096
FLOOR = 0.02
"""Of a head's mean variance, added in every direction. It also keeps the change of basis well conditioned."""
IDLE = 1e-3
"""A head that hands on less than this share of the mean is better removed whole."""


@dataclass(frozen=True)
class HeadMoments:
    """Second moments, each [heads, width, width]."""

    queries: Array
    keys: Array
    mixed: Array
    """Of what reaches the reader."""
    read: Array
    """Of the reader's weights."""

    @property
    def finite(self) -> bool:
        return all(np.isfinite(each).all() for each in vars(self).values())

    @property
    def has_idle_head(self) -> bool:
        handed_on = np.einsum("hij,hij->h", self.mixed, self.read)
        return bool(handed_on.min() <= IDLE * handed_on.mean())


def measure_heads(traced: Traced, attention: Mapping[str, Attention], dataset: Dataset) -> dict[str, HeadMoments]:
    found = {}
    for (name, each), moments in zip(attention.items(), _moments(traced, [*attention.values()], dataset), strict=True):
        layer = each.reader.layer
        columns = Edits(traced).filters(layer).swapaxes(0, 1).reshape(layer.input_width, -1)[each.reader.channels]
        found[name] = HeadMoments(*moments, columns.astype(float) @ columns.swapaxes(1, 2))
    return found


def rebase(traced: Traced, chosen: list[tuple[Attention, HeadMoments]]) -> tuple[Traced, dict[str, Array]]:
    """The model in the new bases; and for all scores, the share of their variance that each position carries."""
    edits, errors = Edits(traced), {}
    for attention, moments in chosen:
        for_queries, for_keys, strengths = _balanced(moments.queries, moments.keys)
        for_values, for_reader, _ = _balanced(moments.mixed, moments.read, even=True)
        edits.mix_outputs(attention.query, for_queries)
        edits.mix_outputs(attention.key, for_keys)
        edits.mix_outputs(attention.value, for_values)
        edits.mix_inputs(attention.reader, for_reader)
        errors[attention.scores.output] = np.square(strengths).sum(axis=0) / np.square(strengths).sum()
    edits.write(editor := Editor(traced.graph))
    return trace(editor.finish(), traced.sizes), errors


def _moments(traced: Traced, candidates: list[Attention], dataset: Dataset) -> list[tuple[Array, Array, Array]]:
    """For each attention, [3][heads, width, width]: of the queries, the keys, and what reaches the reader.

    The keys' mean is left out, since a softmax ignores it, and so is the reader's if a bias can take it.
    """
    batches = Batches(traced.graph, dataset)
    sized = trace(traced.graph, batches.sizes)
    projections = [projection for each in candidates for projection in (each.query, each.key, each.reader)]
    centred = [flag for each in candidates for flag in (False, True, bool(bias_slot(traced, each.reader.layer)))]
    views = [LayerView(sized, projection.layer) for projection in projections]
    stages = Stages(
        sized,
        [max(projection.layer.node.index for projection in projections) + 1],
        [[projection.tensor for projection in projections]],
    )
    wanted = max(-(-MIN_SAMPLES // batches.size), -(-MIN_ROWS // max(view.positions for view in views)))

    def observe(index: int) -> list[Array]:
        state, found = stages.run(0, batches[index]), []
        for projection, view, centre in zip(projections, views, centred, strict=True):
            axis = (
                projection.layer.input_axis
                if projection.tensor == projection.layer.data
                else projection.layer.output_axis
            )
            rows = np.moveaxis(state[projection.tensor], axis, -1)
            rows = rows.reshape(-1, rows.shape[-1])
            by_head = (
                rows[view.chosen(len(rows), len(rows), index, state)][:, projection.channels]
                .swapaxes(0, 1)
                .astype(float)
            )
            by_head = np.concatenate([by_head, np.full((*by_head.shape[:2], 1), float(centre))], axis=2)
            found.append(by_head.swapaxes(1, 2) @ by_head / len(rows))
        return found

    sums, count = [np.zeros(())] * len(projections), min(batches.originals, wanted)
    for found in progress(in_parallel(observe, range(count)), "observing attention", count):
        sums = [total + each / count for total, each in zip(sums, found, strict=True)]
    # The last row holds the mean, where it is to be left out.
    moments = [each[:, :-1, :-1] - each[:, :-1, -1:] * each[:, -1:, :-1] for each in sums]
    return list(zip(moments[::3], moments[1::3], moments[2::3], strict=True))


def _balanced(left: Array, right: Array, *, even: bool = False) -> tuple[Array, Array, Array]:
    """Matrices P and Q with P·Qᵀ = 1, after which the terms of a·b are uncorrelated and fall in size; and those sizes.

    `left` and `right` are the second moments of a and b. Both share each size, unless a is to stay `even`.
    """
    left_root, right_root = (np.linalg.cholesky(_floored(each)) for each in (left, right))
    vectors, sizes, _ = np.linalg.svd(left_root.swapaxes(1, 2) @ right_root)
    # The signs of singular vectors differ between libraries.
    vectors *= np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1, keepdims=True), axis=1))
    scales = np.sqrt(_mean_variance(_floored(left)) if even else sizes[:, None, :])
    forward = np.linalg.solve(left_root.swapaxes(1, 2), vectors) * scales
    return forward, left_root @ vectors / scales, sizes


def _mean_variance(moments: Array) -> Array:
    mean: Array = np.einsum("hii->h", moments)[:, None, None] / moments.shape[1]
    return mean


def _floored(moments: Array) -> Array:
    variance = np.abs(_mean_variance(moments))
    floored: Array = moments + (FLOOR * variance + 1e-6 * variance.mean() + 1e-12) * np.eye(moments.shape[1])
    return floored
