"""One node under a cut: how its stated sizes follow the survivors."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.coupling.slots import Axis
from planc.graph.edit import Editor
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.model import Node
from planc.graph.trace import Traced

FIRST_OPSET_WITH_LIST_INPUTS = 13


class NodeCut:
    """What a rule's `on_cut` may ask about the survivors, and change on its node."""

    def __init__(self, editor: Editor, traced: Traced, node: Node, kept: Callable[[Axis], Array | None]) -> None:
        """`kept` gives the positions of an axis that survive, or None if all do."""
        self._editor, self._traced, self._graph, self._node, self._kept = editor, traced, traced.graph, node, kept

    def shrinks(self, axis: Axis) -> bool:
        return self._kept(axis) is not None

    def count(self, axis: Axis) -> int:
        mask = self._kept(axis)
        return axis.size if mask is None else int(mask.sum())

    def position(self, axis: Axis, bound: int) -> int:
        """Where the bound of a slice lies among the survivors."""
        mask = self._kept(axis)
        return bound if mask is None or abs(bound) > axis.size else int(mask[:bound].sum())

    def renumbered(self, axis: Axis, positions: Array) -> Array:
        """The survivors among `positions`, by their new numbers."""
        mask = self._kept(axis)
        return positions if mask is None else (np.cumsum(mask) - 1)[positions[mask[positions]]].astype(positions.dtype)

    def set_attribute(self, key: str, value: Any) -> None:
        self._editor.set_attribute(self._node, key, value)

    def set_input(self, port: int, values: Array) -> None:
        self._editor.set_constant(self._node, port, values)

    def set_integers(self, port: int, attribute: str, values: Sequence[int]) -> None:
        """A list that is an input since opset 13, and an attribute before."""
        if self._graph.opset >= FIRST_OPSET_WITH_LIST_INPUTS:
            self._editor.set_constant(self._node, port, np.array(values, np.int64), f"{self._node.output}_{attribute}")
        else:
            self.set_attribute(attribute, list(values))

    def replace(self, op: str, *inputs: str | Array, **attributes: Any) -> None:
        hint = f"{self._node.output}_indices"
        names = [item if isinstance(item, str) else self._editor.constant(item, hint) for item in inputs]
        self._editor.replace(self._node, op, names or [self._editor.input(self._node, 0)], **attributes)

    def scale_output(self, factor: float) -> None:
        name = self._node.output
        self._editor.append(
            self._node, "Mul", self._editor.constant(np.array(factor, self._traced.dtype(name)), f"{name}_share")
        )

    def resize_operand(self, port: int, entries: Mapping[int, Axis]) -> None:
        """These entries of an operand state the sizes of these axes."""
        self.set_operand(port, {at: self.count(axis) for at, axis in entries.items() if self.shrinks(axis)})

    def set_operand(self, port: int, entries: Mapping[int, int]) -> None:
        """Change some entries of a list of sizes. The others go on following the size of the model's inputs."""
        name = self._node.inputs[port]
        old = self._traced.value(name)
        assert old is not None
        new = old.copy()
        new[list(entries)] = list(entries.values())
        if not np.array_equal(old, new):
            self._editor.set_input(self._node, port, self._changed(name, old, new))

    def report_original_shape(self, measured_axes: Sequence[Axis]) -> None:
        node, editor = self._node, self._editor
        axes = measured_axes[node.get("start") : node.get("end")]
        if not any(map(self.shrinks, axes)):
            return
        original = np.array([axis.size for axis in axes], np.int64)
        pruned = np.array([self.count(axis) for axis in axes], np.int64)
        if node.op == "Size":
            original, pruned = np.asarray(prod(original)), np.asarray(prod(pruned))
        if self._traced.is_constant(node.output):
            editor.replace_with_constant(node, original)
        elif (
            any(self._notices(user, original, pruned) for user in self._graph.users[node.output])
            or node.output in self._graph.outputs
        ):
            measured = editor.insert(node, node.op, [editor.input(node, 0)], **node.attributes)
            editor.replace(node, "Identity", [self._scaled(measured, pruned, original)])

    def _changed(self, name: str, old: Array, new: Array) -> str:
        """A tensor that has the value `new` where `name` has the value `old`."""
        if np.array_equal(old, new):
            return name
        if name not in self._traced.varying:
            return self._editor.constant(new, name)
        joined = self._graph.producer[name]
        if joined.op != "Concat":
            return self._scaled(name, old, new)
        ends = np.cumsum([self._traced.size(part) or 0 for part in joined.inputs])[:-1]
        parts = zip(joined.inputs, np.split(old, ends), np.split(new, ends), strict=True)
        return self._editor.insert(self._node, "Concat", [self._changed(*part) for part in parts], axis=0)

    def _scaled(self, name: str, old: Array, new: Array) -> str:
        """By a ratio and not a difference, so that a size such as batch × heads is right at every batch."""
        common = np.maximum(np.gcd(old, new), 1)
        scales = (old != new) & (old != 0)
        steps = (
            ("Mul", np.where(scales, new // common, 1), 1),
            ("Div", np.where(scales, old // common, 1), 1),
            ("Add", np.where(old == 0, new, 0), 0),
        )
        for op, operand, neutral in steps:
            if (operand != neutral).any():
                constant = self._editor.constant(operand.astype(old.dtype), f"{name}_{op.lower()}_by")
                name = self._editor.insert(self._node, op, [name, constant])
        return name

    def _notices(self, user: Node, original: Array, pruned: Array) -> bool:
        """Whether a reader of a shape could tell the pruned one from the original. Most only pick the batch."""
        if user.op not in ("Gather", "Slice") or not all(map(self._traced.is_constant, user.reads[1:])):
            return True
        operands = [self._traced.value(name) for name in user.inputs[1:]]
        try:
            before, after = (evaluate(user, [shape, *operands], self._graph.opsets)[0] for shape in (original, pruned))
        except NotEvaluableError:
            return True
        return not np.array_equal(before, after)
