"""Mixing the channels of each head, in the weights of the layers that make or read them."""

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.parameters import bias_slot, write
from planc.graph.trace import Traced
from planc.passes.heads.paths import Projection


class Edits:
    """One layer may be several projections, so changes are gathered before they are written."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._filters: dict[Layer, Array] = {}
        self._biases: dict[Layer, Array] = {}

    def filters(self, layer: Layer) -> Array:
        """[outputs, inputs, taps]"""
        if layer in self._filters:
            return self._filters[layer]
        return np.array(layer.to_filters(self._traced.floats(layer.weight, self._traced.dtype(layer.weight).type))[0])

    def mix_outputs(self, projection: Projection, matrices: Array) -> None:
        _mix(self._filters.setdefault(projection.layer, self.filters(projection.layer)), projection.channels, matrices)
        if slot := bias_slot(self._traced, projection.layer):
            bias = self._biases.setdefault(projection.layer, self._traced.floats(slot[0].inputs[slot[1]]).copy())
            _mix(bias.reshape(-1), projection.channels, matrices)

    def mix_inputs(self, projection: Projection, matrices: Array) -> None:
        _mix(
            self._filters.setdefault(projection.layer, self.filters(projection.layer)).swapaxes(0, 1),
            projection.channels,
            matrices,
        )

    def write(self, editor: Editor) -> None:
        traced = self._traced
        for layer, filters in self._filters.items():
            write(editor, traced, layer.node, layer.weight_port, layer.from_filters(filters[None]))
            if layer in self._biases and (slot := bias_slot(traced, layer)):
                write(editor, traced, slot[0], slot[1], self._biases[layer])


def _mix(array: Array, channels: Array, matrices: Array) -> None:
    """In place, along the first axis."""
    old = array[channels]
    array[channels] = (matrices.swapaxes(1, 2) @ old.reshape(*channels.shape, -1)).reshape(old.shape)
