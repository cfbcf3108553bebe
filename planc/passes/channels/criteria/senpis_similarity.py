"""What SeNPIS adds to SeNPIS-Faster: of two units that respond alike to a class, the less important loses a tenth."""

from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from planc.base.arrays import Array
from planc.coupling.groups import Group
from planc.coupling.solver import Coupling
from planc.graph.layers import following_batch_norm
from planc.graph.operators import Trait, form, has

ATTENUATION = 0.9
WINDOW, SIGMA = 3, 1.5
STABILIZERS = (0.01, 0.03)
"""SSIM's K1 and K2 (Wang et al., 2004)."""


class Responses:
    """The rectified output of a group's first layer, class by class."""

    def __init__(self, coupling: Coupling, group: Group) -> None:
        self.layer = next(iter(group.layers))
        norm = following_batch_norm(coupling.traced.graph, self.layer.output)
        self.tensor = (norm or self.layer).output
        units = coupling.outputs_of(self.layer)
        assert units is not None
        self._positions = np.array([np.flatnonzero(units == unit) for unit in group.units])
        self._are_maps = has(form(self.layer.node.op).op, Trait.CONVOLVES)
        self._by_class: defaultdict[int, list[Array]] = defaultdict(list)
        self._counts: defaultdict[int, int] = defaultdict(int)

    def add(self, output: Array, classes: Array) -> None:
        """`classes` numbers the class of each sample. Samples past its end only fill the batch."""
        by_unit = np.moveaxis(np.maximum(output, 0), self.layer.output_axis, 0)[self._positions].astype(np.float32)
        for sample, label in zip(np.moveaxis(np.atleast_3d(by_unit), 2, 0), classes.tolist(), strict=False):
            seen = self._by_class[label]
            self._counts[label] += 1
            seen.append(sample + seen.pop() if seen and self._are_maps else sample)

    def attenuate(self, importance: Array) -> Array:
        """`importance` is [units, classes]. Units are compared as they were before any attenuation."""
        result = importance.copy()
        for label, seen in self._by_class.items() if len(importance) > 1 else ():
            if self._are_maps:
                similarity = structural_similarity(seen[0] / self._counts[label])
            else:
                similarity = cosine_similarity(np.concatenate([one.reshape(len(one), -1) for one in seen], axis=1))
            pairs = np.abs(similarity[np.triu_indices(len(similarity), 1)])
            alike = np.abs(similarity) > pairs.mean() + pairs.std()
            weaker = importance[:, label, None] < importance[None, :, label]
            result[:, label] *= ATTENUATION ** (alike & weaker).sum(axis=1)
        return result


def cosine_similarity(vectors: Array) -> Array:
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    similarity: Array = directions @ directions.T
    return similarity


def structural_similarity(maps: Array) -> Array:
    """The mean SSIM of each pair among maps of the shape [units, channels of a unit, *space]."""
    space = tuple(range(2, maps.ndim))
    extents = [min(WINDOW, maps.shape[axis]) for axis in space]
    squares = sum((offsets - offsets.mean()) ** 2 for offsets in np.indices(extents)).reshape(-1)  # type: ignore[union-attr]
    weights = np.exp(-squares / (2 * SIGMA**2)).astype(np.float32)
    weights /= weights.sum()
    scaled = maps / (maps.max() or 1)
    windows = sliding_window_view(scaled, extents, space).reshape(len(maps), -1, len(weights))
    c1, c2 = (stabilizer**2 for stabilizer in STABILIZERS)
    total = np.zeros((len(maps), len(maps)))
    for window in windows.swapaxes(0, 1):
        means = window @ weights
        centred = window - means[:, None]
        covariance = (centred * weights) @ centred.T
        variance, energy = covariance.diagonal(), means**2
        brightness = (2 * np.outer(means, means) + c1) / (energy[:, None] + energy + c1)
        total += brightness * (2 * covariance + c2) / (variance[:, None] + variance + c2)
    similarity: Array = total / windows.shape[1]
    return similarity
