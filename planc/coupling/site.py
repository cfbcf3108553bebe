"""One node as its rule sees it, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.coupling.causes import unknown_shape_cause
from planc.coupling.cut import NodeCut
from planc.coupling.slots import Axis, Reason, Slots, spread
from planc.graph.model import Node
from planc.graph.scopes import spoken
from planc.graph.trace import Traced

MAX_AXIS = 2**24
"""A longer axis is no channel axis, and its slots would only take memory."""

Rule = Callable[["Site"], None]
RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Register a rule. The first line of its docstring is its row in the operator table of the docs."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class RefusalError(Exception):
    """A rule cannot follow this node, so everything that the node touches stays."""


@dataclass(frozen=True)
class Options:
    prune_normalized: bool = False
    whole_groups: bool = False
    """Shrink grouped convolutions by whole groups, which keeps their fast width, and not inside each group."""
    narrowed: frozenset[str] = frozenset()
    """The outputs of the matrix products whose heads all stay, so that their width shrinks instead."""
    parted: bool = False
    """Cut every use of a stored tensor by itself, as the locks that list nothing as shared were made."""


@dataclass
class Tracing:
    """What the rules have said so far."""

    traced: Traced
    options: Options
    slots: Slots = field(default_factory=Slots)
    tensors: dict[str, list[Axis]] = field(default_factory=dict)
    shared: dict[str, list[Axis]] = field(default_factory=dict)
    """The stored tensors that have the same axes at every use."""


class Site:
    def __init__(self, tracing: Tracing, node: Node) -> None:
        self.node, self.traced, self.options = node, tracing.traced, tracing.options
        self.graph = tracing.traced.graph
        self._tensors, self._shared, self._slots = tracing.tensors, tracing.shared, tracing.slots
        self.ports: dict[int, list[Axis]] = {}
        """The axes of the inputs that the rule asked for. Whatever it does not ask for stays whole."""
        self.sums: list[tuple[int, int]] = []
        """(port, axis) that the node sums over: here the masked original zeroes the removed channels."""
        self.statistics: list[tuple[int, int]] = []
        """(port, axis) that the masked original narrows instead, so that statistics cover the kept channels."""
        self.normalized: list[int] = []
        """Output axes that are narrowed with `statistics`."""
        self.edits: list[Callable[[NodeCut], None]] = []

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.get(attribute, default)

    def has(self, port: int) -> bool:
        return bool(self.node.input(port))

    def input(self, port: int = 0) -> list[Axis]:
        """A stored tensor gets slots of its own at each use, unless it is shared."""
        if port not in self.ports:
            name = self.node.input(port)
            own = (source := self.graph.source(name)) in self.graph.stored and source not in self._shared
            self.ports[port] = [self.fresh(size) for size in self.shape(name)] if own else self.read(name)
        return list(self.ports[port])

    def read(self, name: str) -> list[Axis]:
        """The axes of a tensor that an earlier node has made."""
        if axes := self._made(name):
            return list(axes)
        return [self.fixed(size, unknown_shape_cause(self.traced, self.node)) for size in self.shape(name)]

    def output(self, axes: Sequence[Axis | None], index: int = 0) -> None:
        """None stands for a new axis that stays whole, such as the height after a convolution."""
        if index >= len(self.node.outputs) or not (name := self.node.outputs[index]):
            return
        shape = self.shape(name)
        if len(axes) != len(shape) or any(axis and axis.size != size for axis, size in zip(axes, shape, strict=True)):
            raise self._misfit()
        # A single position cannot shrink, and it could not be told from a broadcast.
        self._tensors[name] = [
            self.fixed(size, "works along this axis")
            if axis is None
            else axis
            if size > 1
            else self.pin(axis, "leaves one channel")
            for axis, size in zip(axes, shape, strict=True)
        ]

    def fixed_output(self, index: int, why: str) -> None:
        """This output stays whole, and may be of unknown shape."""
        name = self.node.outputs[index]
        self._tensors[name] = [self.fixed(size, why) for size in self.traced[name] or ()]

    def hand_on(self) -> None:
        """The output ties nothing: the rules of its readers look past this node, to its input."""
        self._tensors[self.node.output] = [
            self.fixed(size, "is followed by its readers") for size in self.traced[self.node.output] or ()
        ]

    def shape(self, name: str) -> tuple[int, ...]:
        if (shape := self.traced[name]) is None:
            raise RefusalError(unknown_shape_cause(self.traced, self.node))
        return shape

    def value(self, port: int) -> Array | None:
        """An operand's value at the size that the model is traced at, or None if the operand is left out."""
        if not self.has(port):
            return None
        if (value := self.traced.value(self.node.inputs[port])) is None:
            raise RefusalError("takes sizes or axes that are known only at run time")
        if value.ndim > 1:
            raise RefusalError("takes sizes or axes that are not a list")
        return value

    def integers(self, port: int, attribute: str) -> list[int] | None:
        """An operand that older opsets give as an attribute."""
        return self.node.integers(attribute, self.value(port))

    def fresh(self, size: int) -> Axis:
        return (
            self._slots.fresh(size)
            if 1 < size <= MAX_AXIS
            else self.fixed(size, "has one channel, or a width out of range")
        )

    def fixed(self, size: int, why: str) -> Axis:
        return Axis(size, None, self._reason(why))

    def same(self, first: Axis, *others: Axis) -> Axis:
        """The positions of these axes live or die together."""
        for other in others:
            if other.size != first.size:
                if min(other.size, first.size) >= 0:
                    raise self._misfit()
                first, other = (self.pin(axis, "has an axis of unknown size") for axis in (first, other))
                first = max(first, other, key=lambda axis: axis.size)
            else:
                first = self._slots.same(first, other)
        return first

    def pin(self, axis: Axis, why: str = "works along this axis") -> Axis:
        """This axis stays whole."""
        return axis if axis.slots is None else self._slots.pin(axis, self._reason(why))

    def broadcast(self, *tensors: Sequence[Axis]) -> list[Axis]:
        """The axes of an elementwise result: `same`, skipping the axes that are broadcast."""
        result = []
        for back in range(max(map(len, tensors)), 0, -1):
            met = [axes[-back] for axes in tensors if len(axes) >= back]
            result.append(self.same(*([axis for axis in met if axis.size != 1] or met)))
        return result

    def join(self, parts: Sequence[Axis]) -> Axis:
        """Axes laid end to end."""
        size = sum(part.size for part in parts)
        if any(part.size < 0 for part in parts):
            raise RefusalError("has an axis of unknown size")
        if size > MAX_AXIS or all(part.slots is None for part in parts):
            pinned = [self.pin(part) for part in parts]
            return Axis(size, None, pinned[0].reason)
        return Axis(size, np.concatenate([self._slots.slots_of(part) for part in parts]))

    def pick(self, axis: Axis, positions: Array | slice) -> Axis:
        """Some positions of an axis."""
        if axis.slots is not None:
            return Axis(len(picked := axis.slots[positions]), picked)
        count = len(range(axis.size)[positions] if isinstance(positions, slice) else positions)
        return Axis(count if axis.size >= 0 else axis.size, None, axis.reason)

    def merge(self, parts: Sequence[Axis], carrier: int | None = None) -> Axis:
        """One axis that is the row-major product of `parts`."""
        size, free = prod(part.size for part in parts), [at for at, part in enumerate(parts) if part.slots is not None]
        if not free or not 0 < size <= MAX_AXIS:
            return Axis(size, None, max((self.pin(part) for part in parts), key=lambda part: part.size).reason)
        if len(free) == 1:
            return parts[0] if len(parts) == 1 else Axis(size, spread(parts, free[0]))
        self._product(whole := self.fresh(size), parts, carrier)
        return whole

    def factor(self, whole: Axis, sizes: Sequence[int], carrier: int | None = None) -> list[Axis]:
        """The axes whose row-major product is `whole`. One of them will shrink: the outermost that is free to."""
        if whole.slots is None:
            return [Axis(size, None, whole.reason) for size in sizes]
        if whole.size in sizes:
            return [whole if size == whole.size else self.fresh(1) for size in sizes]
        self._product(whole, parts := [self.fresh(size) for size in sizes], carrier)
        return parts

    def summed(self, port: int, axis: int) -> None:
        """The node adds up the positions of this input axis, so removing one is the same as zeroing it."""
        self.sums.append((port, axis))

    def statistic(self, port: int, axis: int) -> Axis:
        """The node takes statistics over this input axis, so removing a position changes the others."""
        found = self.input(port)[axis]
        if not self.options.prune_normalized:
            return self.pin(found, 'takes statistics over these channels; "prune_normalized" frees them')
        self._slots.avoid(found)
        self.statistics.append((port, axis))
        return found

    def on_cut(self, edit: Callable[[NodeCut], None]) -> None:
        """How the node's own sizes follow, if anything that it touches shrinks."""
        self.edits.append(edit)

    def refuse(self, why: str, blamed: Node | None = None) -> None:
        """Fix everything that the node reads and writes."""
        reason = self._reason(why, blamed)
        for axes in (*map(self._made, self.node.reads), *self.ports.values()):
            for axis in axes:
                self._slots.pin(axis, reason)
        for name in self.node.outputs:
            if (shape := self.traced[name]) is not None:
                self._tensors[name] = [Axis(size, None, reason) for size in shape]
        self.edits.clear()

    def close(self) -> None:
        """Whatever the rule left unsaid stays whole."""
        for port, name in enumerate(self.node.inputs):
            if port not in self.ports:
                for axis in self._made(name):
                    self.pin(axis, "reads this tensor as a whole")
        if any(
            name not in self._tensors and (self.graph.users[name] or name in self.graph.outputs)
            for name in filter(None, self.node.outputs)
        ):
            self.refuse("has an optional output in use")

    def _made(self, name: str) -> Sequence[Axis]:
        return self._tensors.get(name) or self._shared.get(self.graph.source(name), ())

    def _misfit(self) -> RefusalError:
        if any(self.traced.size(name) is None for name in (*self.node.reads, *filter(None, self.node.outputs))):
            return RefusalError(unknown_shape_cause(self.traced, self.node))
        return RefusalError("has shapes that its rule cannot match")

    def _product(self, whole: Axis, parts: Sequence[Axis], carrier: int | None) -> None:
        self._slots.product(whole, parts, self._reason("shrinks along another factor of this axis"), carrier)

    def _reason(self, why: str, blamed: Node | None = None) -> int:
        node = blamed or self.node
        return self._slots.reason(Reason(node.label, f"{spoken(self.graph, node)} {why}"))
