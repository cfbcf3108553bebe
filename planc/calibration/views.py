"""One layer's activations and weights as the matrices of a linear problem."""

from functools import cached_property

import numpy as np

from planc.base.arrays import Array
from planc.calibration.stages import State, sequence_inputs
from planc.calibration.surroundings import find_input_channels, find_output_path, find_readout
from planc.graph.layers import Layer
from planc.graph.trace import Traced
from planc.graph.windows import windows
from planc.runtime.sequences import padding_mask

READOUT_SHARE = 0.3
"""Of the rows, for a class token. It is one position in hundreds, and the only one that the output reads."""


class LayerView:
    def __init__(self, traced: Traced, layer: Layer) -> None:
        self.traced, self.layer = traced, layer
        self.source, self.output_path = find_input_channels(traced, layer), find_output_path(traced, layer)
        self.positions = (traced.size(layer.node.output) or layer.width) // layer.width
        """Of the output, in one batch."""
        self.features = layer.input_width // layer.groups * layer.taps
        self.channels = layer.input_width // self.source.cells
        self.alpha = float(layer.node.get("alpha", 1.0))
        self._tokens, self._readout = find_readout(traced, layer) if len(layer.weight_shape) == 2 else (1, [])
        self._sequences = sequence_inputs(traced.graph)
        self._batch_shape = traced.sizes[self._sequences[0]] if self._sequences else ()

    @property
    def tensors(self) -> list[str]:
        """What must be at hand when the layer is reached."""
        return [self.layer.data, self.source.name, *filter(None, [self.output_path.shortcut])]

    def filters(self) -> Array:
        """[groups, outputs per group, inputs per group, taps]"""
        return self.layer.to_filters(self.traced.floats(self.layer.weight, np.float32))

    def by_channel(self, filters: Array) -> Array:
        """An ungrouped layer's filters as [outputs, taps × cells, channels]."""
        return self.source.per_channel(filters[0].swapaxes(1, 2)).reshape(filters.shape[1], -1, self.channels)

    def from_channels(self, by_channel: Array) -> Array:
        split = by_channel.reshape(len(by_channel), self.layer.taps, self.source.cells, -1)
        return self.source.per_feature(split).swapaxes(1, 2)[None]

    def chosen(self, available: int, count: int, seed: int, state: State | None = None) -> Array:
        """Up to `count` positions, and the same ones for the same seed. A position that weighs more is repeated.

        With the `state` that the positions are in, none is padding.
        """
        real = self._real(available, state) if state else None
        candidates = np.arange(available) if real is None else np.flatnonzero(real)
        positions = np.random.default_rng(seed).choice(candidates, min(count, len(candidates)), replace=False)
        tokens = self._tokens if real is None else real.shape[1]
        read = candidates[np.isin(candidates % tokens, np.mod(self._readout, tokens))]
        if len(read):
            repeats = int(np.ceil(READOUT_SHARE * len(positions)))
            positions[:repeats] = np.resize(read, repeats)
        return np.sort(positions)

    def _real(self, available: int, state: State) -> Array | None:
        """[samples, tokens], if the positions are those. The layer may also run on a class token, or on a picture."""
        real = padding_mask({name: state[name] for name in self._sequences})
        if real is None or real.size != available:
            return None
        is_time_first = (self.traced[self.layer.data] or ())[1::-1] == self._batch_shape != self._batch_shape[::-1]
        return real.T if is_time_first else real

    def channel_rows(self, state: State, count: int, seed: int) -> Array:
        rows = self.source.rows(state[self.source.name])
        return rows[self.chosen(len(rows), count, seed, state)].astype(np.float32, copy=False)

    def output_rows(self, array: Array, positions: Array) -> Array:
        """[positions, outputs] of the layer's output, or of a tensor of its shape."""
        moved = np.moveaxis(array, self.layer.output_axis, -1)
        rows: Array = moved.reshape(-1, moved.shape[-1])[positions].astype(np.float32, copy=False)
        return rows

    def sum_rows(self, state: State, positions: Array) -> Array:
        """What enters the activation."""
        rows: Array = (
            self.output_rows(state[self.layer.node.output], positions) * self.output_path.gain + self.output_path.offset
        )
        return (
            rows + self.output_rows(state[self.output_path.shortcut], positions) if self.output_path.shortcut else rows
        )

    def patches(self, state: State, positions: Array) -> Array:
        """[groups, positions, taps × inputs per group]"""
        layer, array = self.layer, state[self.layer.data]
        moved = np.moveaxis(array, layer.input_axis, -1)
        if len(layer.weight_shape) == 2:
            return np.asarray(moved.reshape(-1, layer.input_width)[positions][None], np.float32)
        padded = np.zeros((len(array), array[0, 0].size + 1, layer.input_width), np.float32)  # The last is padding.
        padded[:, :-1] = moved.reshape(len(array), -1, layer.input_width)
        sample, place = np.divmod(positions, len(self._windows))
        picked = padded[sample[:, None], self._windows[place]].reshape(len(positions), layer.taps, layer.groups, -1)
        return picked.transpose(2, 0, 1, 3).reshape(layer.groups, len(positions), -1)

    @cached_property
    def _windows(self) -> Array:
        return windows(
            self.layer, *((self.traced[name] or ())[2:] for name in (self.layer.data, self.layer.node.output))
        )
