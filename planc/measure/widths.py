"""Costs as polynomials in the widths of a graph's axes, so that any pruning is priced without a rewrite."""

from collections.abc import Callable, Iterable, Sequence
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.coupling.solver import FIXED, Coupling
from planc.formats.lock import Totals
from planc.graph.control import Control
from planc.graph.layers import find_all_layers
from planc.graph.parameters import bias_slot
from planc.graph.scopes import Scope
from planc.graph.sharing import shared_kernels
from planc.measure.work import OUTPUT, Term, Work, find_work

Weighted = Iterable[tuple[Work, Term, float]]


class Polynomial:
    """Σ coefficient × Π width. A row of `factors` is padded with the index of a width that is always 1."""

    def __init__(self, coefficients: Array, factors: Array, scopes: Sequence[Scope], control: Control) -> None:
        """Each term is paid as often as its scope runs, so which branch of an If counts depends on the widths."""
        self._coefficients, self._factors, self._control = coefficients, factors, control
        self._scopes = {scope: number for number, scope in enumerate(dict.fromkeys(scopes))}
        self._scope_numbers = np.array([self._scopes[scope] for scope in scopes], np.int64)

    def __call__(self, widths: Array) -> float:
        products = widths[self._factors].prod(axis=1)
        return float(self._weights(products) @ products)

    def gradient(self, widths: Array) -> Array:
        sizes = widths[self._factors]
        products = sizes.prod(axis=1)
        terms = (self._weights(products) * products)[:, None] / np.maximum(sizes, 1)
        return np.bincount(self._factors.reshape(-1), terms.reshape(-1), len(widths))

    def _weights(self, products: Array) -> Array:
        if not any(self._scopes):
            return self._coefficients
        costs = np.bincount(self._scope_numbers, self._coefficients * products)
        runs = self._control.runs(dict(zip(self._scopes, costs, strict=True)))
        weights: Array = self._coefficients * np.array([runs[scope] for scope in self._scopes])[self._scope_numbers]
        return weights


class CostModel:
    """Build every polynomial before asking for `widths`: each may bring new axes."""

    def __init__(self, coupling: Coupling) -> None:
        self.coupling = coupling
        self.work = find_work(coupling.traced, find_all_layers(coupling.traced))
        self.axes: list[Array] = [np.array([FIXED])]
        """The units along each distinct axis."""
        self._axis_ids: dict[bytes, int] = {}
        self.params = self.polynomial(self._terms(lambda work: work.params), stored=True)
        self.macs = self.polynomial(self._terms(lambda work: work.macs))
        self.flops = self.polynomial([*self._terms(lambda work: work.macs, 2), *self._terms(lambda work: work.pooled)])

    def widths(self, keep: Array) -> Array:
        return np.array([np.count_nonzero(keep[units]) for units in self.axes], float)

    def totals(self, keep: Array) -> Totals:
        """Before recovery, which may add a bias."""
        widths = self.widths(keep)
        return Totals(params=round(self.params(widths)), macs=round(self.macs(widths)), flops=round(self.flops(widths)))

    def params_at_most(self) -> Polynomial:
        """With a bias on every layer that recovery could give one."""
        works = {work.node: work for work in self.work}
        uses = shared_kernels(self.coupling.traced.graph, self.coupling.layers).values()
        later = {node for users in uses for node, _ in users[1:]}  # Each may get a bias of its own.
        bare = [
            layer
            for layer in self.coupling.layers
            if layer.affine
            and (layer.node in later or not bias_slot(self.coupling.traced, layer))
            and not layer.depthwise
        ]
        biases = [
            (works[layer.node], [(OUTPUT, layer.output_axis)], 1.0)
            for layer in bare
            if self.coupling.inputs_of(layer) is not None
        ]
        return self.polynomial([*self._terms(lambda work: work.params), *biases], stored=True)

    def polynomial(self, terms: Weighted, *, stored: bool = False) -> Polynomial:
        """What is `stored` counts once, however often its node runs."""
        coefficients, rows, scopes, control = [], [], [], self.coupling.traced.control
        for work, term, weight in terms:
            scopes.append(control.scope(work.node) if term and not stored else ())
            row = []
            weight *= prod(float(factor) for factor in term if not isinstance(factor, tuple))
            for port, at in (factor for factor in term if isinstance(factor, tuple)):
                name = work.tensor(port)
                axis = self.coupling.axis(name, at) if port == OUTPUT else self.coupling.port_axis(work.node, port, at)
                if (units := self.coupling.units(axis)) is None:
                    weight *= (self.coupling.traced[name] or ())[at]
                else:
                    row.append(self._axis_ids.setdefault(units.tobytes(), len(self.axes)))
                    self.axes[len(self.axes) :] = [units] * (row[-1] == len(self.axes))
            coefficients.append(weight)
            rows.append(row)
        longest = max(map(len, rows), default=0)
        factors = np.array([row + [0] * (longest - len(row)) for row in rows], np.int64).reshape(len(rows), longest)
        return Polynomial(np.array(coefficients, float), factors, scopes, control)

    def _terms(self, pick: Callable[[Work], list[Term]], weight: float = 1.0) -> Weighted:
        return [(work, term, weight) for work in self.work for term in pick(work)]
