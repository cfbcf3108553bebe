"""Writing a computation as nodes, in any opset from 11 on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from planc.coupling.cut import FIRST_OPSET_WITH_LIST_INPUTS
from planc.graph.edit import Editor
from planc.graph.model import Node

MIN_OPSET = 11
Operand = str | float | Sequence[int]
"""A tensor's name, or a constant: float32 for a float, and int64 otherwise."""


class Nodes:
    def __init__(self, editor: Editor, place: Node, *, after: bool = False) -> None:
        """New nodes go before the `place`, or after it."""
        self._editor, self._place, self._after = editor, place, after
        self._constants: dict[str, str] = {}

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        add = self._editor.insert_after if self._after else self._editor.insert
        return add(self._place, op, [self._name(each) for each in operands], **attributes)

    def ranked(self, values: str, length: str) -> str:
        """The indices along the last axis, from the largest value down. Ties stay in their order."""
        return self._editor.insert_many(self._place, "TopK", [values, length], 2)[1]

    def sum(self, values: str, axis: int, *, keep: bool = False) -> str:
        """The one reduction whose shape ONNX Runtime's transformer optimizer can infer in every opset."""
        if self._editor.graph.opset >= FIRST_OPSET_WITH_LIST_INPUTS:
            return self("ReduceSum", values, [axis], keepdims=int(keep))
        return self("ReduceSum", values, axes=[axis], keepdims=int(keep))

    def floats(self, values: Operand) -> str:
        return self("Cast", values, to=TensorProto.FLOAT)

    def integers(self, values: Operand) -> str:
        return self("Cast", values, to=TensorProto.INT64)

    def size(self, values: str, axis: int) -> str:
        """As a float, in which every opset can calculate."""
        return self.floats(self("Gather", self("Shape", values), axis))

    def listed(self, size: Operand) -> str:
        """A size as the list of one integer that Slice, TopK and Reshape take."""
        return self("Reshape", self.integers(size), [1])

    def as_column(self, values: str) -> str:
        """[samples, tokens] → [samples, tokens, 1]"""
        return self("Reshape", values, [0, -1, 1])

    def as_row(self, values: str) -> str:
        return self("Reshape", values, [0, 1, -1])

    def products(self, left: str, right: str) -> str:
        """Of each row of `left` with each row of `right`."""
        return self("MatMul", left, self("Transpose", right, perm=[0, 2, 1]))

    def rows(self, values: str, width: int, *indices: str) -> list[str]:
        """Each sample's own rows, for each of the `indices`. One Gather over all samples copies whole rows at once."""
        samples, length = (self("Gather", self("Shape", values), axis) for axis in (0, 1))
        starts = self("Reshape", self("Mul", self("Range", 0, samples, 1), length), [-1, 1])
        table = self("Reshape", values, [-1, width])
        return [self("Gather", table, self("Add", each, starts)) for each in indices]

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if (key := repr(operand)) not in self._constants:
            values = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
            self._constants[key] = self._editor.constant(values, "tokens/constant")
        return self._constants[key]
