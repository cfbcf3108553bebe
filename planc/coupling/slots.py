"""The solver's state: a slot for every position of every axis that could be a channel, in a union-find."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from planc.base.arrays import Array

FREE = -1


@dataclass(frozen=True)
class Reason:
    """Why something cannot be pruned, and the node that says so."""

    node: str
    text: str

    def __str__(self) -> str:
        return f"{self.node}: {self.text}" if self.node else self.text


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis of a tensor. One that is known to stay whole, as most are, has a `reason` instead of slots."""

    size: int
    slots: Array | None = None
    reason: int = FREE


@dataclass(frozen=True)
class _Product:
    whole: Axis
    parts: Sequence[Axis]
    carrier: int | None
    reason: int


class Slots:
    """Collects `same`, `pin` and `product` statements. `solve` turns them into classes."""

    def __init__(self) -> None:
        self.reasons: list[Reason] = []
        self._reason_ids: dict[Reason, int] = {}
        self._count = 0
        self._ties: list[tuple[Array, Array]] = []
        self._pins: list[tuple[Array, int]] = []
        self._products: list[_Product] = []
        self._avoided: list[Array] = []
        self._parent = self._pinned = np.empty(0, np.int64)

    def reason(self, reason: Reason) -> int:
        if reason not in self._reason_ids:
            self._reason_ids[reason] = len(self.reasons)
            self.reasons.append(reason)
        return self._reason_ids[reason]

    def fresh(self, size: int) -> Axis:
        self._count += size
        return Axis(size, np.arange(self._count - size, self._count))

    def slots_of(self, axis: Axis) -> Array:
        """Slots for any axis, so that a fixed one can be joined to one that is not."""
        if axis.slots is None:
            pinned = np.repeat(self.slots_of(self.fresh(1)), axis.size)
            self._pins.append((pinned[:1], axis.reason))
            return pinned
        return axis.slots

    def pin(self, axis: Axis, reason: int) -> Axis:
        if axis.slots is None:
            return axis
        self._pins.append((axis.slots, reason))
        return Axis(axis.size, None, reason)

    def same(self, first: Axis, second: Axis) -> Axis:
        if first.slots is None:
            self.pin(second, first.reason)
            return first
        if second.slots is None:
            return self.pin(first, second.reason)
        if first.slots is not second.slots:
            self._ties.append((first.slots, second.slots))
        return first

    def product(self, whole: Axis, parts: Sequence[Axis], reason: int, carrier: int | None = None) -> None:
        """`whole` is the row-major product of `parts`. `carrier` is the part that should shrink, given the choice."""
        self._products.append(_Product(whole, parts, carrier, reason))

    def avoid(self, axis: Axis) -> None:
        """Let this axis carry a product only if no other factor can."""
        if axis.slots is not None:
            self._avoided.append(axis.slots)

    def solve(self, find_dead: Callable[[], Array]) -> tuple[Array, Array]:
        """For each slot: the first slot of its class, and the reason that pins the class or FREE.

        `find_dead` lists the slots whose filters are all zero. It is called only if a product leaves a choice.
        """
        self._parent = np.arange(self._count)
        self._pinned = np.full(self._count, FREE)
        for slots, reason in reversed(self._pins):
            self._pinned[slots] = reason
        if self._ties:
            self._union(*(np.concatenate(side) for side in zip(*self._ties, strict=True)))
        avoided = np.zeros(self._count, bool)
        for slots in self._avoided:
            avoided[self._find(slots)] = True
        # Forced products go first, because each may take a choice away from another. Sweeps alternate in direction.
        open_products = self._products
        while len(left := [product for product in open_products if not self._settle(product)]) < len(open_products):
            open_products = left[::-1]
        undecided = set(map(id, open_products))
        dead = np.zeros(self._count, bool)
        if undecided:
            dead[self._find(find_dead())] = True
        for product in self._products:
            if id(product) in undecided:
                self._settle(product, self._preference(product, avoided, dead))
        roots = self._find(np.arange(self._count))
        return roots, self._pinned[roots]

    def _preference(self, product: _Product, avoided: Array, dead: Array) -> list[int]:
        """The factors, the best carrier first. One that can remove dead positions alone beats the rule's choice."""
        grid = self._find(self.slots_of(product.whole)).reshape([part.size for part in product.parts])

        def rank(at: int) -> tuple[bool, ...]:
            slots, slices = product.parts[at].slots, np.moveaxis(grid, at, 0).reshape(grid.shape[at], -1)
            unwanted = slots is None or bool(avoided[self._find(slots)].any())
            # A class that reaches into every slice would tie the whole axis together, and then nothing could go.
            ties_all = (slices == slices[0, 0]).any(axis=1).all()
            return unwanted, bool(ties_all), not dead[slices].all(axis=1).any(), at != product.carrier

        return sorted(range(len(product.parts)), key=rank)

    def _settle(self, product: _Product, preference: list[int] | None = None) -> bool:
        """Let one factor carry the pruning and pin the others. Without a `preference`, only if there is no choice."""
        whole = product.whole
        if (reason := self._fixed_by(whole)) != FREE:
            for part in product.parts:
                self._pin_now(part, reason)
            return True
        reasons = [self._fixed_by(part) for part in product.parts]
        free = [index for index, reason in enumerate(reasons) if reason == FREE]
        if not free:
            self._pin_now(whole, reasons[int(np.argmax([part.size for part in product.parts]))])
            return True
        if len(free) > 1:
            if preference is None:
                return False
            free.sort(key=preference.index)
        for index in free[1:]:
            self._pin_now(product.parts[index], product.reason)
        self._union(self.slots_of(whole), spread(product.parts, free[0]))
        return True

    def _fixed_by(self, axis: Axis) -> int:
        if axis.slots is None:
            return axis.reason
        reasons = self._pinned[self._find(axis.slots)]
        return FREE if (reasons == FREE).any() else int(reasons[0])

    def _pin_now(self, axis: Axis, reason: int) -> None:
        if axis.slots is not None:
            roots = self._find(axis.slots)
            self._pinned[roots[self._pinned[roots] == FREE]] = reason

    def _find(self, slots: Array) -> Array:
        roots: Array = self._parent[slots]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]  # Halve the path, so that long chains cost log n steps.
            roots = self._parent[roots]
        self._parent[slots] = roots
        return roots

    def _union(self, first: Array, second: Array) -> None:
        while len(first):
            first, second = self._find(first), self._find(second)
            apart = first != second
            first, second = np.minimum(first, second)[apart], np.maximum(first, second)[apart]
            np.minimum.at(self._parent, second, first)
            pinned = second[self._pinned[second] != FREE]
            roots = self._find(pinned)
            unpinned = self._pinned[roots] == FREE
            self._pinned[roots[unpinned]] = self._pinned[pinned[unpinned]]


def spread(parts: Sequence[Axis], carrier: int) -> Array:
    """The slots of one factor, repeated as they are along the row-major product of all."""
    slots = parts[carrier].slots
    assert slots is not None
    sizes = [part.size for part in parts]
    return np.tile(np.repeat(slots, prod(sizes[carrier + 1 :])), prod(sizes[:carrier]))
