"""What a channel is expected to hold, where the graph alone tells.

Behind a BatchNorm, a channel is about normal with mean β and spread |γ|. Behind a filter that is about zero, it is
the bias. A folded bias says nothing about a live channel's mean, so such a channel stays unknown.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from planc.base.arrays import Array
from planc.coupling.analysis import Analysis
from planc.coupling.slots import Axis
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.layers import Layer, following_batch_norm, is_batch_norm
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.parameters import ABOUT_ZERO, about_zero, activated, batch_norm_affine, channel_vector, output_bias
from planc.graph.trace import Traced

DRAWS = 32
_QUANTILES = np.array([NormalDist().inv_cdf((draw + 0.5) / DRAWS) for draw in range(DRAWS)])


@dataclass(frozen=True)
class _Known:
    """Draws from the distribution of each of some slots. Keyed by slot, they pass through any change of layout."""

    slots: Array
    draws: Array


class Expectations:
    """With `certain`, only the channels that hold one value are known."""

    def __init__(self, analysis: Analysis, *, certain: bool = False) -> None:
        self._certain = certain
        self._analysis, self._coupling, self._traced = analysis, analysis.coupling, analysis.coupling.traced
        self._known: dict[str, _Known] = {}
        layers = {layer.node: layer for layer in analysis.coupling.layers}
        for node in analysis.coupling.sites:
            if node in layers:
                self._visit_layer(layers[node])
            elif is_batch_norm(self._traced.graph, node):
                self._visit_batch_norm(node)
            elif known := [self._known[name] for name in node.inputs if name in self._known]:
                self._visit_other(node, known)

    def draws(self, name: str, axis: Axis | None) -> Array | None:
        """[draws, positions] along one axis of a tensor, NaN where unknown. None if all is unknown."""
        known = self._known.get(name)
        if known is None or axis is None or axis.slots is None:
            return None
        found = np.minimum(np.searchsorted(known.slots, axis.slots), len(known.slots) - 1)
        hits = known.slots[found] == axis.slots
        return np.where(hits, known.draws[:, found], np.nan) if hits.any() else None

    def _record(self, name: str, slots: Array | None, draws: Array) -> None:
        if slots is None or np.isnan(draws).all():
            return
        distinct, first, inverse = np.unique(slots, return_index=True, return_inverse=True)
        draws = np.broadcast_to(draws, (DRAWS, len(slots)))
        unambiguous = draws[:, first]
        unambiguous[:, inverse[(draws != unambiguous[:, inverse]).any(axis=0)]] = np.nan
        self._known[name] = _Known(distinct, unambiguous)

    def constants(self, name: str, axis: int, width: int) -> Array:
        """The value of each channel that hardly varies, and NaN for the others."""
        draws = self.draws(name, self._coupling.axis(name, axis))
        if draws is None:
            return np.full(width, np.nan)
        means, spreads = draws.mean(axis=0), draws.std(axis=0)
        return np.where(spreads <= ABOUT_ZERO * (np.abs(means) + np.nan_to_num(spreads).max()), means, np.nan)

    def _visit_layer(self, layer: Layer) -> None:
        axis = self._coupling.axis(layer.node.output, layer.output_axis)
        if axis is None or self._coupling.units(axis) is None or (layer.transposed and layer.groups > 1):
            return
        if not layer.affine:
            return
        energy = self._analysis.weight_sums(layer)[layer.filter_axis]
        if self._certain and len(energy) == layer.width:
            energy = normalized_energy(self._traced, layer, energy)
        response = np.where(about_zero(energy), 0, np.nan)
        if layer.depthwise and layer.data in self._known:
            inputs = self.constants(layer.data, 1, layer.groups).repeat(layer.width // layer.groups)
            sums = self._traced.floats(layer.weight).reshape(layer.width, -1).sum(axis=1)
            response = np.where(response == 0, 0, inputs * sums)
        if not np.isnan(response).all():
            sums = response + output_bias(self._traced, layer)
            self._record(layer.output, axis.slots, activated(self._traced, layer, sums))

    def _visit_batch_norm(self, node: Node) -> None:
        axis = self._coupling.axis(node.output, 1)
        if axis is None or axis.slots is None:
            return
        gain, offset = batch_norm_affine(self._traced, node)
        exact = self.constants(node.input(0), 1, axis.size) * gain + offset
        # Each BatchNorm has its own order of draws, so that the terms of a sum are about independent.
        quantiles = np.random.RandomState(node.index).permutation(_QUANTILES)[:, None]
        normal = self._traced.floats(node.inputs[2]) + self._traced.floats(node.inputs[1]) * quantiles
        if self._certain:
            scale, shift = (self._traced.floats(name) for name in node.inputs[1:3])
            normal = np.where(about_zero(scale**2), shift, np.nan)
        self._record(node.output, axis.slots, np.where(np.isnan(exact), normal, exact))

    def _visit_other(self, node: Node, known: list[_Known]) -> None:
        if _keeps_values(node) and node.input(0) in self._known:
            self._known.update(dict.fromkeys(node.outputs, known[0]))
        elif node.op == "Concat":
            slots, draws = np.concatenate([each.slots for each in known]), np.hstack([each.draws for each in known])
            self._record(node.output, slots, draws)
        elif has(node.op, Trait.POINTWISE):
            name = next(name for name in node.inputs if name in self._known)
            for axis in range(-self._traced.rank(name), 0):
                if self.draws(name, self._coupling.axis(name, axis)) is not None:
                    self._visit_pointwise(node, axis)
                    break

    def _visit_pointwise(self, node: Node, at: int) -> None:
        if (axis := self._coupling.axis(node.output, at)) is None:
            return
        operands: list[Array | None] = []
        for name in node.inputs:
            operand = self.draws(name, self._coupling.axis(name, at))
            if name and operand is None and (operand := channel_vector(self._traced, name, at, axis.size)) is None:
                if node.op != "Mul":
                    return
                operand = np.full(axis.size, np.nan)
            operands.append(None if operand is None else np.broadcast_to(operand, (DRAWS, axis.size)))
        try:
            result = evaluate(node, operands, self._traced.graph.opsets)[0]
        except NotEvaluableError:
            return
        unknown = np.any([np.isnan(operand) for operand in operands if operand is not None], axis=0)
        result = np.where(unknown | ~np.isfinite(result), np.nan, result)
        if node.op == "Mul":  # No gate revives a channel of zeros.
            result[:, np.any([(operand == 0).all(axis=0) for operand in operands if operand is not None], axis=0)] = 0
        self._record(node.output, axis.slots, result)


def normalized_energy(traced: Traced, layer: Layer, energy: Array) -> Array:
    """The squared norm of each filter, as if the BatchNorm after it, if any, were folded in."""
    norm = following_batch_norm(traced.graph, layer.node.output)
    return energy * np.nan_to_num(batch_norm_affine(traced, norm)[0]) ** 2 if norm else energy


def _keeps_values(node: Node) -> bool:
    """Whether a channel that holds one value still holds about that value after the node."""
    rounds = node.op.endswith(("QuantizeLinear", "DequantizeLinear"))
    return rounds or node.op in ("Pad", "ReduceMean") or has(node.op, Trait.MOVES | Trait.POOLS | Trait.RESAMPLES)
