"""Which layers are refitted, each beside its original."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.calibration.stages import State
from planc.calibration.views import LayerView
from planc.graph.layers import find_fed_layers
from planc.graph.parameters import output_bias, writable
from planc.graph.trace import Traced
from planc.passes.context import ChannelCut, DepthCut

MATRIX_ELEMENTS = 2**27
ROWS_PER_FEATURE = 24
ROWS = (12_000, 40_000)
DEPTHWISE_ROWS = 4000
KERNEL_ROWS = 24_000
"""Kernels are the dearest to fit, and start from a good remapping. Those that lost no inputs get half as many."""
OUTPUT_COPIES = 6
"""A fit holds about this many matrices of the size of its targets."""
MAX_FEATURES = 6144
"""A layer with more inputs for each output is only remapped channel by channel."""


@dataclass
class Pair:
    """A layer in the original and in the pruned model."""

    teacher: LayerView
    student: LayerView
    outputs: Array
    inputs: Array | None
    """Which of the original's channels the pruned layer still has. None where it stands in for a removed layer."""
    goal: str | None
    """A later sum of the original, which the layer is fitted to in place of its own."""

    @property
    def stop(self) -> int:
        """The original has run this many nodes when the layer is fitted."""
        graph = self.teacher.traced.graph
        return (graph.producer[self.goal] if self.goal else self.teacher.layer.node).index + 1

    @property
    def offset_gap(self) -> Array:
        """What `bias` recovery has already moved into a BatchNorm or an Add, in units of the layer's output."""
        old, new = self.teacher.output_path, self.student.output_path
        gap: Array = (old.offset[self.outputs] - new.offset) / np.where(new.gain == 0, np.inf, new.gain)
        return gap

    def targets(self, state: State, positions: Array) -> Array:
        teacher = self.teacher
        rows = teacher.output_rows(state[self.goal], positions) if self.goal else teacher.sum_rows(state, positions)
        return rows[:, self.outputs]

    @property
    def remaps(self) -> bool:
        """Whether the channels are seen at more positions than the layer has outputs, alike in both models."""
        teacher, student = self.teacher, self.student
        old, new = ((view.traced.size(view.source.name) or 0) // view.channels for view in (teacher, student))
        richer = student.layer.taps > 1 or student.source.name != student.layer.data or self.inputs is None
        return richer and old == new and teacher.layer.groups == 1 and teacher.channels <= MAX_FEATURES

    @property
    def rows(self) -> int:
        student = self.student
        wanted = int(np.clip(ROWS_PER_FEATURE * student.features, *ROWS))
        if student.layer.depthwise:
            wanted = DEPTHWISE_ROWS
        elif student.layer.taps > 1:
            wanted = min(wanted, KERNEL_ROWS // 2 if self.inputs is not None and self.inputs.all() else KERNEL_ROWS)
        return min(
            wanted, MATRIX_ELEMENTS // max(student.features * student.layer.groups, OUTPUT_COPIES * student.layer.width)
        )


def find_pairs(
    cut: ChannelCut, depth: DepthCut, original: Traced, pruned: Traced, *, adapts_all: bool
) -> Iterator[Pair]:
    """Yield the layers whose inputs changed. Those that only follow a narrowed layer need `adapts_all`."""
    coupling, keep = cut.coupling, cut.keep
    summing = {layer for group in cut.analysis.groups if not keep[group.units].all() for layer in group.consumers}
    disturbed = original.graph.descendants(layer.node.output for layer in summing)
    shallower = original.graph.descendants(depth.results)
    students = {layer.node.output: layer for layer in find_fed_layers(pruned)}
    for layer in coupling.layers:
        name = layer.node.output
        if not (student := students.get(name)) or not writable(pruned, student.weight) or not pruned.size(name):
            continue
        if not (depth.results or name in disturbed):
            continue
        views = LayerView(original, layer), LayerView(pruned, student)
        goal = depth.goals.get(views[0].output_path.shortcut or "")
        # Whole convolutions gain from adapting to their new inputs. Whole matrix products were measured to lose, so
        # only those are fitted that can give a residual stream back what a removed block added.
        adapts = len(layer.weight_shape) > 2 and ((adapts_all and name in disturbed) or name in shallower)
        restores = name in shallower and views[1].output_path.shortcut
        if not (layer in summing or adapts or restores or goal or name in depth.standing_in):
            continue
        masks = [(coupling.outputs_of(layer), layer.width), (coupling.inputs_of(layer), layer.input_width)]
        outputs, inputs = (np.ones(width, bool) if units is None else keep[units] for units, width in masks)
        # A layer that sees heads as a batch has lost rows, which no longer line up with the original's.
        old, new = ((view.positions, bool(view.output_path.shortcut)) for view in views)
        if old == new and not np.isnan(output_bias(pruned, student)).any():
            yield Pair(*views, outputs, None if name in depth.standing_in else inputs, goal)
