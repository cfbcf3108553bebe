"""What a model's structure and weights allow. It is built once, never changes, and serves any number of decisions."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.coupling.groups import Group, find_groups
from planc.coupling.site import Options
from planc.coupling.solver import Coupling, couple
from planc.graph.layers import Layer
from planc.graph.trace import Traced


@dataclass(frozen=True, eq=False)
class Analysis:
    coupling: Coupling
    _sums: dict[tuple[Layer, int], list[Array]] = field(default_factory=dict)

    @cached_property
    def groups(self) -> list[Group]:
        return find_groups(self.coupling)

    @cached_property
    def groups_of(self) -> dict[Layer, list[Group]]:
        found: dict[Layer, list[Group]] = {layer: [] for layer in self.coupling.layers}
        for group in self.groups:
            for layer in group.layers:
                found[layer].append(group)
        return found

    def weight_sums(self, layer: Layer, power: int = 2) -> list[Array]:
        """Σ |w|^power at each position of each of the weight's axes.

        The sums are in float64, so that the order in which a machine adds cannot change a ranking.
        """
        if (layer, power) not in self._sums:
            weight = self.coupling.traced.weight(layer.weight)
            if weight is None:
                raise InputError(layer.name, "its weight cannot be computed", "Export the model with constants folded.")
            rows, columns = [], np.zeros(layer.weight_shape[1] * layer.taps)
            for block in weight.blocks():
                flat = block.reshape(len(block), -1).astype(np.float64)
                factors = (flat, flat) if power == 2 else (flat, np.sign(flat))
                rows.append(np.einsum("ij,ij->i", *factors))
                columns += np.einsum("ij,ij->j", *factors)
            if not np.isfinite(columns).all():
                raise InputError(layer.name, "has weights that are NaN or infinite", "Export an earlier checkpoint.")
            grid = columns.reshape(layer.weight_shape[1:])
            inner = [np.moveaxis(grid, at, 0).reshape(size, -1).sum(axis=1) for at, size in enumerate(grid.shape)]
            self._sums[layer, power] = [np.concatenate(rows), *inner]
        return self._sums[layer, power]


def analyse(traced: Traced, options: Options | None = None) -> Analysis:
    """Without `options`, as for a plan that leaves them at their defaults."""
    return Analysis(couple(traced, options or Options(whole_groups=True)))
