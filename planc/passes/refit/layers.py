"""Each layer in turn is refitted, from what the pruned model feeds it to what the original made.

The original and the pruned model advance side by side, a layer at a time. Early layers have large maps and need few
samples, so only as many batches are held as fit a fixed amount of memory. The others join when the maps have shrunk.
"""

from functools import partial
from itertools import accumulate

import numpy as np

from planc.base.arrays import Array
from planc.base.cache import Cache
from planc.base.parallel import in_parallel, return_freed_memory
from planc.base.progress import progress
from planc.calibration.algebra import compute_gram, inverse, multiply, ridge
from planc.calibration.batches import Batches
from planc.calibration.stages import Overrides, Stages, State
from planc.data.dataset import Dataset
from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.parameters import bias_slot, output_bias, write
from planc.graph.trace import Traced, trace
from planc.measure.prices import estimate_calibration_flops
from planc.passes.context import ChannelCut, DepthCut
from planc.passes.refit.pairs import MAX_FEATURES, ROWS, Pair, find_pairs
from planc.passes.refit.regression import regress, ridge_strength
from planc.passes.refit.shared import SharedKernels

STATE_BYTES = 768 << 20
MAX_THOROUGH_FLOPS = 4e11
"""Of one pass over the samples."""
CHECKED_EVERY = 7
"""One batch in this many is never fitted, and shows how much of each fit holds."""
ROWS_PER_CHANNEL = 8
"""For remapping channels, which is a far smaller problem than a free fit."""
REMAPPED_FILTERS = 256
"""At a time, since a dense layer behind a flattened map can be most of a model."""
MIN_BATCHES, ENOUGH_SAMPLES = 8, 256
"""Every layer sees this many batches, whatever the memory; and this many samples, however few rows it needs."""


def refit(cut: ChannelCut, depth: DepthCut, pruned: Traced, dataset: Dataset, cache: Cache, *, is_mild: bool) -> Traced:
    """`cache` must be scoped to the other arguments.

    `is_mild` says that the cuts are within a tight limit. A large model is then fitted without mirrored samples, and
    layers that only follow a narrowed one keep their weights: both would cost minutes and gain little.
    """

    def fit_weights() -> dict[tuple[int, int], Array]:
        batches = Batches(cut.coupling.traced.graph, dataset)
        original, copy = (trace(traced.graph, batches.sizes) for traced in (cut.coupling.traced, pruned))
        is_quick = is_mild and estimate_calibration_flops(original) * batches.originals > MAX_THOROUGH_FLOPS
        pairs = list(find_pairs(cut, depth, original, copy, adapts_all=not is_quick))
        batch_count = batches.originals if is_quick else len(batches)
        fitted = fit_in_order(pairs, batches, batch_count, pruned if cut.coupling.shared else None) if pairs else {}
        return {(node.index, port): values for (node, port), values in fitted.items()}

    if not (weights := cache.get_or_compute("refit", fit_weights)):
        return pruned
    editor = Editor(pruned.graph)
    for (index, port), values in weights.items():
        write(editor, pruned, pruned.graph.nodes[index], port, values)
    return trace(editor.finish(), pruned.sizes)


def fit_in_order(pairs: list[Pair], batches: Batches, most: int, tied: Traced | None = None) -> Overrides:
    """The new weights and biases of the students, from at most this many batches.

    With `tied`, the students' model, a kernel that layers share there is fitted once.
    """
    original, copy = pairs[0].teacher.traced, pairs[0].student.traced
    teacher = Stages(
        original,
        list(accumulate((pair.stop for pair in pairs), max)),
        [[*pair.teacher.tensors, pair.teacher.layer.node.output, *filter(None, [pair.goal])] for pair in pairs],
    )
    student = Stages(copy, [pair.student.layer.node.index for pair in pairs], [pair.student.tensors for pair in pairs])
    # Mirrored pictures join only if some layer would be short of rows without them.
    needed = max(
        min(batches.originals, ENOUGH_SAMPLES // batches.size),
        *(-(-pair.rows // pair.student.positions) for pair in pairs),
    )
    states: list[tuple[State, State]] = []
    shared = SharedKernels(tied, pairs, teacher, student) if tied else None

    def advance(stage: int, index: int) -> None:
        first = stage if states[index][0] else 0
        old, new = states[index] if states[index][0] else (feeds := batches[index], feeds)
        states[index] = teacher.run_through(first, stage, old), student.run_through(first, stage, new)

    # A batch that was dropped would have to start over, so none joins before it can stay to the end.
    sizes = [teacher.state_bytes(stage) + student.state_bytes(stage) for stage in range(len(pairs))]
    peaks = np.maximum.accumulate(sizes[::-1])[::-1]
    for stage, pair in enumerate(progress(pairs, "refitting")):
        count = min(most, needed, max(MIN_BATCHES, STATE_BYTES // max(int(peaks[stage]), 1)))
        states += [({}, {})] * (count - len(states))
        list(in_parallel(partial(advance, stage), range(count)))
        if count == min(most, needed):  # No batch is left that would start from the input.
            teacher.close()
            student.close()
        return_freed_memory()
        if not (shared and pair.student.layer.node in shared.uses):
            is_checked = np.arange(count) % batches.originals % CHECKED_EVERY == CHECKED_EVERY - 1
            ordered = [states[index] for index in np.argsort(is_checked, kind="stable")]
            _fit_layer(pair, ordered, int(is_checked.sum()), student)
        elif pair.student.features <= MAX_FEATURES:
            shared.fit(stage, states)
    return student.overrides


def _fit_layer(pair: Pair, states: list[tuple[State, State]], checked: int, stages: Stages) -> None:
    """The last `checked` states only check the fit."""
    view, layer = pair.student, pair.student.layer
    slot = bias_slot(view.traced, layer)
    old_bias = output_bias(view.traced, layer)
    if pair.remaps:
        filters, shift = _remapped(pair, states, checked)
        shift += output_bias(pair.teacher.traced, pair.teacher.layer)[pair.outputs] - old_bias
        shift += pair.offset_gap
    else:
        filters, shift = view.filters(), np.zeros(layer.width, np.float32)
    if view.features <= MAX_FEATURES:
        filters, shift = _regressed(pair, states, checked, filters, old_bias, intercept=slot is not None)
    if not (np.isfinite(filters).all() and np.isfinite(shift).all()):
        return
    stages.overrides[layer.node, layer.weight_port] = layer.from_filters(filters)
    if slot:
        owner, port, factor = slot
        old = view.traced.floats(owner.inputs[port])
        stages.overrides[owner, port] = old + shift.reshape(old.shape) / factor


def _remapped(pair: Pair, states: list[tuple[State, State]], checked: int) -> tuple[Array, Array]:
    """The original filters, applied to the original channels as predicted from the pruned ones.

    Every tap and every pooled position is a sample of the same small problem, so this needs far less data than a
    free fit, which then starts from it.
    """
    teacher, student = pair.teacher, pair.student
    each = -(-max(ROWS[0], ROWS_PER_CHANNEL * student.channels) // len(states))

    def rows(index: int) -> tuple[Array, Array]:
        return teacher.channel_rows(states[index][0], each, index), student.channel_rows(states[index][1], each, index)

    found = list(in_parallel(rows, range(len(states))))
    old, new = (np.concatenate(side) for side in zip(*found, strict=True))
    old_mean, new_mean = old.mean(axis=0), new.mean(axis=0)
    old -= old_mean
    new -= new_mean
    fitted = sum(len(part) for part, _ in found[: len(found) - checked])
    own = np.zeros((student.channels, teacher.channels), np.float32)
    if pair.inputs is not None:
        own[np.arange(student.channels), np.flatnonzero(teacher.source.per_channel(pair.inputs)[0])] = 1
    covariance = compute_gram(new[:fitted]) / np.float32(fitted)
    penalty = ridge(covariance, ridge_strength(student.channels, fitted))
    change = inverse(covariance, penalty) @ (
        multiply(new[:fitted].T, old[:fitted]) / np.float32(fitted) - covariance @ own
    )
    if checked:  # Each channel keeps as much of its change as holds on the other samples.
        moved, wanted = new[fitted:] @ change, old[fitted:] - new[fitted:] @ own
        change *= np.clip((moved * wanted).sum(axis=0) / (np.square(moved).sum(axis=0) + 1e-30), 0, 1)
    mapping, whole = own + change, teacher.filters()
    outputs = np.arange(whole.shape[1])[pair.outputs]
    filters = np.empty((1, len(outputs), student.features // student.layer.taps, student.layer.taps), np.float32)
    shift = np.empty(len(outputs), np.float32)
    for start in range(0, len(outputs), REMAPPED_FILTERS):
        block = slice(start, start + REMAPPED_FILTERS)
        original = teacher.by_channel(whole[:, outputs[block]])
        mapped = (original.reshape(-1, teacher.channels) @ mapping.T).reshape(*original.shape[:2], -1)
        filters[:, block] = student.from_channels(mapped)
        shift[block] = original.sum(axis=1) @ old_mean - mapped.sum(axis=1) @ new_mean
    return filters, shift * student.alpha


def _regressed(
    pair: Pair, states: list[tuple[State, State]], checked: int, prior: Array, old_bias: Array, *, intercept: bool
) -> tuple[Array, Array]:
    """New filters, and the shift of the output."""
    teacher, student, output_path = pair.teacher, pair.student, pair.student.output_path
    layer: Layer = student.layer
    each = min(student.positions, -(-pair.rows // len(states)))
    inputs = np.empty((layer.groups, len(states) * each, student.features), np.float32)
    targets = np.empty((len(states) * each, layer.width), np.float32)
    base = np.zeros((len(targets) if output_path.shortcut else 1, layer.width), np.float32)

    def fill(index: int) -> None:
        (old, new), rows = states[index], slice(index * each, (index + 1) * each)
        positions = np.resize(
            student.chosen(old[teacher.layer.node.output].size // teacher.layer.width, each, index, new), each
        )
        inputs[:, rows] = student.patches(new, positions)
        targets[rows] = pair.targets(old, positions)
        if output_path.shortcut:
            base[rows] = student.output_rows(new[output_path.shortcut], positions)

    list(in_parallel(fill, range(len(states))))
    base += (output_path.offset + output_path.gain * old_bias).astype(np.float32)

    def by_group(matrix: Array) -> Array:
        return np.ascontiguousarray(matrix.reshape(len(matrix), layer.groups, -1).swapaxes(0, 1))

    gain = by_group(output_path.gain[None])
    start = prior.transpose(0, 3, 2, 1).reshape(layer.groups, student.features, -1)
    # Restoring the spread helps convolutional networks, and was measured to harm transformers.
    weights, bias = regress(
        inputs,
        by_group(targets),
        start * (gain * student.alpha),
        by_group(base),
        (output_path.low, output_path.high),
        intercept=intercept,
        checked=checked * each,
        stretch=len(layer.weight_shape) > 2,
    )
    silent = np.abs(gain) <= 1e-6 * np.abs(gain).max()  # Behind a BatchNorm scale of zero, there is nothing to fit.
    gain = np.where(silent, np.inf, gain)
    weights = np.where(silent, start, weights / (gain * student.alpha))
    return weights.reshape(layer.groups, layer.taps, -1, weights.shape[2]).transpose(0, 3, 2, 1), (bias / gain).reshape(
        -1
    )
