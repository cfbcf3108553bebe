"""Telling a padding mask from one that depends on positions, by computing it for some padding."""

import numpy as np

from planc.base.arrays import Array
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.trace import Traced
from planc.passes.tokens.axes import PositionalError, require
from planc.runtime.sequences import Role, input_with

HIDDEN = -1e3
"""A score that is lowered this far gets no weight."""


class Masks:
    def __init__(self, traced: Traced, samples: int, length: int) -> None:
        self._traced, self._real = traced, np.ones(length, bool)
        self._real[length // 2 :] = False
        self._values: dict[str, Array] = {}
        self._input = input_with(Role.MASK, traced.graph.inputs)
        if self._input and traced[self._input.name] == (samples, length):
            self._values[self._input.name] = np.tile(self._real, (samples, 1)).astype(self._input.dtype)
        self.padding: str | None = None
        """The model's input that marks real tokens, once some attention was seen to obey it."""

    def check(self, added: Array) -> None:
        """What is added to the scores must hide the padding and do nothing else, or do nothing at all."""
        if not added.any():
            return
        require(self._input and added.ndim > 1 and added.shape[-1] == len(self._real))
        rows = added[..., : int(self._real.sum()), :]  # What padding attends to makes no difference.
        require(not rows[..., self._real].any() and (rows[..., ~self._real] <= HIDDEN).all())
        self.padding = self._input.name if self._input else None

    def value(self, name: str) -> Array:
        """Of a tensor that follows from the mask and from sizes alone."""
        traced, pending = self._traced, [name]
        while pending:
            if (current := pending.pop()) in self._values:
                continue
            if (known := traced.value(current)) is not None:
                self._values[current] = known
            elif (node := traced.graph.producer.get(current)) is None:
                raise PositionalError
            elif missing := [read for read in node.reads if read not in self._values]:
                pending += [current, *missing]
            else:
                try:
                    results = evaluate(node, [self._values.get(read) for read in node.inputs], traced.graph.opsets)
                except NotEvaluableError as error:
                    raise PositionalError from error
                self._values.update(zip(node.outputs, results, strict=False))
        return self._values[name]
