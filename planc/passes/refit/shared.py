"""A kernel that several layers share is fitted once, to the rows of all its uses."""

from collections.abc import Iterator, Sequence

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.calibration.stages import Stages, State
from planc.graph.layers import Layer, find_layers
from planc.graph.parameters import bias_slot, output_bias
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced
from planc.passes.refit.pairs import Pair
from planc.passes.refit.regression import regress


class SharedKernels:
    """`pairs` are by stage."""

    def __init__(self, pruned: Traced, pairs: Sequence[Pair], teacher: Stages, student: Stages) -> None:
        self._pruned, self._pairs, self._teacher, self._student = pruned, pairs, teacher, student
        self._layers = {layer.node: layer for layer in find_layers(pruned)}
        found = shared_kernels(pruned.graph, list(self._layers.values())).values()
        self.uses = {node: uses for uses in found if len(uses) > 1 for node, _ in uses}
        """For each node that shares a kernel: all uses of that."""

    def fit(self, stage: int, states: list[tuple[State, State]]) -> None:
        """At the kernel's first use. It stays as it is if some use could not be fitted along."""
        view = self._pairs[stage].student
        nodes = [node for node, _ in self.uses[view.layer.node]]
        stages = [at for at, pair in enumerate(self._pairs) if pair.student.layer.node in nodes]
        running = [node for node in nodes if node.output not in self._student.traced.control.idle]
        layers = [self._layers[node] for node in nodes if node in self._layers]
        if stage != stages[0] or (len(stages), len(layers)) != (len(running), len(nodes)):
            return
        if not all(self._are_alike(view.layer, layer) for layer in layers):
            return
        inputs, targets = (np.concatenate(side, axis=1) for side in zip(*self._rows(stages, states), strict=True))
        slots = [bias_slot(self._pruned, layer) for layer in layers]
        filters = view.filters()
        start = filters.transpose(0, 3, 2, 1).reshape(len(filters), view.features, -1) * view.alpha
        base = np.zeros_like(targets[:, :1])
        weights, bias = regress(inputs, targets, start, base, (-np.inf, np.inf), intercept=all(slots), stretch=False)
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            return
        filters = weights.reshape(len(filters), view.layer.taps, -1, weights.shape[2]).transpose(0, 3, 2, 1)
        overrides = self._student.overrides
        for layer, slot in zip(layers, slots, strict=True):
            overrides[layer.node, layer.weight_port] = layer.from_filters(filters / view.alpha)
            if slot and all(slots):
                owner, port, factor = slot
                old = self._pruned.floats(owner.inputs[port])
                overrides[owner, port] = old + bias.reshape(old.shape) / factor

    def _are_alike(self, first: Layer, other: Layer) -> bool:
        """A matrix and its transpose are not."""
        layouts = {(each.filter_axis, each.groups, each.node.get("alpha", 1.0)) for each in (first, other)}
        own, same = (self._pruned.floats(each.weight, np.float32) for each in (first, other))
        return len(layouts) == 1 and np.array_equal(own, same)

    def _rows(self, stages: list[int], states: list[tuple[State, State]]) -> Iterator[tuple[Array, Array]]:
        """Both models run ahead to the last use. The layers on the way are yet to be fitted, so no session is kept."""
        ahead = range(stages[0] + 1, stages[-1] + 1)
        sessions = {stage: self._student.open(stage, self._student.overrides) for stage in ahead}
        positions = sum(self._pairs[stage].student.positions for stage in stages)
        share = max(self._pairs[stage].rows for stage in stages) / (positions * len(states))

        def rows(index: int) -> list[tuple[Array, Array]]:
            (old, new), found = states[index], []
            for stage in (stages[0], *ahead):
                if stage in sessions:
                    old, new = self._teacher.run(stage, old), self._student.run(stage, new, sessions[stage])
                if stage in stages:
                    found.append(_sampled(self._pairs[stage], old, new, share, index))
            return found

        return (each for found in in_parallel(rows, range(len(states))) for each in found)


def _sampled(pair: Pair, old: State, new: State, share: float, seed: int) -> tuple[Array, Array]:
    """The patches of one use, and what the kernel alone should make of them, both by group."""
    teacher, student = pair.teacher, pair.student
    made = old[teacher.layer.node.output]
    positions = student.chosen(made.size // teacher.layer.width, int(np.ceil(share * student.positions)), seed, new)
    wanted = teacher.output_rows(made, positions)[:, pair.outputs] + pair.offset_gap
    wanted = (wanted - output_bias(student.traced, student.layer)).astype(np.float32)
    return student.patches(new, positions), wanted.reshape(len(positions), student.layer.groups, -1).swapaxes(0, 1)
