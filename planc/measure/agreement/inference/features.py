"""The name, shape and last operators of one output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.graph.model import Graph, Node
from planc.measure.agreement.positions import by_position
from planc.measure.outputs import Text, spaced

MAX_ROW_COUNT = 2**10
"""The scale of a sample's scores is inferred from this many rows."""
MIN_MAP_SIDE = 4
LAYOUT_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Dropout")
ROUNDING_OPS = ("QuantizeLinear", "DequantizeLinear")
SELECTION_OPS = ("Resize", "Upsample", "Slice", "Split", "Gather")
AFFINE_OPS = ("Add", "Sub", "Mul", "Div")
MONOTONE_OPS = ("Softmax", "LogSoftmax", "Sigmoid")


@dataclass(frozen=True)
class OutputFeatures:
    graph: Graph
    name: str
    arrays: Sequence[Array]
    """The original's values for the first samples, without the batch axis."""
    texts: Sequence[Text | None]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the largest sample."""
        return max((array.shape for array in self.arrays), key=prod)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def long_axes(self) -> tuple[int, ...]:
        """The shape without its axes of size 1."""
        return tuple(size for size in self.shape if size > 1)

    @cached_property
    def last_op(self) -> str:
        """The operator that computes the values. Those that only move, select, round or scale them are skipped."""
        node = self._trace(self.name, (*LAYOUT_OPS, *ROUNDING_OPS, *SELECTION_OPS))[1]
        return node.op if node else ""

    @cached_property
    def is_rescaled(self) -> bool:
        """Whether constants scale or shift the result of `last_op`, which then is no probability."""
        node = self.graph.producer.get(self.name)
        while node and node.op in (*LAYOUT_OPS, *ROUNDING_OPS, *SELECTION_OPS):
            node = self.graph.producer.get(node.input(0))
        return node is not None and node.op != self.last_op

    @cached_property
    def logits_name(self) -> str:
        """The tensor whose order this output preserves, or whose largest entry it names."""
        return self._trace(self.name, (*LAYOUT_OPS, *MONOTONE_OPS, "ArgMax"))[0]

    @cached_property
    def is_convolution_output(self) -> bool:
        """Whether the last layer is a convolution whose positions the output keeps."""
        node = self._trace(self.name, (*LAYOUT_OPS, *ROUNDING_OPS, "Slice", "Tanh", "Sigmoid", "Clip"))[1]
        return node is not None and node.op in ("Conv", "ConvTranspose")

    @property
    def is_by_token(self) -> bool:
        return all(text is not None and self.name in text.outputs for text in self.texts)

    @property
    def has_token_width(self) -> bool:
        """Whether it has one number for each token, padding included."""
        pairs = zip(self.arrays, self.texts, strict=True)
        return all(text is not None and array.shape == (text.width,) for array, text in pairs)

    @property
    def is_vector(self) -> bool:
        """Whether all samples have one row of the same length."""
        return len({array.shape for array in self.arrays}) == 1 and not self.is_by_token and len(self.long_axes) <= 1

    @property
    def is_map(self) -> bool:
        """Whether it has at least two spatial axes."""
        sides = self.shape if self.channel_axis is None else np.delete(self.shape, self.channel_axis)
        return len(sides) >= 2 and min(sides[-2:]) >= MIN_MAP_SIDE and not self.is_by_token

    @property
    def is_integer(self) -> bool:
        return self.arrays[0].dtype.kind in "biu"

    @cached_property
    def channel_axis(self) -> int | None:
        """The axis of the channels, if the other axes are positions. None for a table or a map of one channel."""
        if len(self.shape) < 2 or self.is_by_token:
            return None
        node = self._trace(self.name, (*ROUNDING_OPS, *MONOTONE_OPS, "Identity", "Cast", "Resize", "Tanh"))[1]
        is_convolved = node is not None and node.op in ("Conv", "ConvTranspose")
        if is_convolved or (self.has_fixed_size(0) and not self.has_fixed_size(-1)):
            return 0
        if len(self.shape) == 2:
            return None
        is_first = self.shape[0] <= self.shape[-1] or self.shape[-1] == self.shape[-2]
        return 0 if is_first and self.has_fixed_size(0) else -1

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    def has_fixed_size(self, axis: int | None) -> bool:
        """Return whether all samples have the same size along `axis`."""
        return axis is None or len({array.shape[axis:][:1] for array in self.arrays}) == 1

    def matches_name(self, pattern: re.Pattern[str]) -> bool:
        """Only the last part of a path counts: exporters name an output after every module that it lies in."""
        return bool(pattern.search(self.name.rpartition("/")[2]))

    def stack_vectors(self) -> Array:
        return np.stack([array.reshape(-1) for array in self.arrays])

    def sample_rows(self, class_axis: int | None) -> Array:
        tables = [by_position(array, class_axis) for array in self.arrays]
        return np.concatenate([table[spaced(len(table), MAX_ROW_COUNT)] for table in tables])

    def _trace(self, name: str, skipped_ops: Sequence[str]) -> tuple[str, Node | None]:
        """Follow `name` up through `skipped_ops` and arithmetic with constants. Return the tensor and its producer."""
        while node := self.graph.producer.get(name):
            variables = [operand for operand in node.inputs if operand not in self.graph.constants]
            if node.op in AFFINE_OPS and len(variables) == 1:
                name = variables[0]
            elif node.op in skipped_ops:
                name = node.input(0)
            else:
                break
        return name, node
