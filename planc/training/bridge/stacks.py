"""Running a graph with a fixed batch size on several batches at once.

Every step computes what it would for one batch, so batch sizes that are baked into constants stay right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from planc.graph.operators import Trait, has
from planc.training.bridge.operators.table import integers
from planc.training.bridge.steps import Step


@dataclass(slots=True)
class Stack:
    """The values that one tensor of the graph takes for `count` batches."""

    tensor: Any
    count: int
    is_merged: bool
    """Whether the values are concatenated along axis 0. Otherwise they are stacked on a new first axis."""

    @property
    def ndim(self) -> int:
        """The rank of one value, or 0 for a sequence."""
        return self.tensor.ndim - (not self.is_merged) if isinstance(self.tensor, Tensor) else 0

    @property
    def row_count(self) -> int:
        """The length of axis 0 of one value."""
        return int(self.tensor.shape[0] // self.count if self.is_merged else self.tensor.shape[1])

    def to_merged(self) -> Tensor:
        merged: Tensor = self.tensor if self.is_merged or self.ndim == 0 else self.tensor.flatten(0, 1)
        return merged

    def to_stacked(self) -> Any:
        return torch.unflatten(self.tensor, 0, (self.count, self.row_count)) if self.is_merged else self.tensor


def run_on_stacks(step: Step, arguments: list[Any]) -> Sequence[Any]:
    """Run `step` on arguments of which any may be a `Stack`. The results are stacks if they differ between batches."""
    # An input's shape and type are the same for every batch.
    index = 0 if has(step.op_type, Trait.MEASURES) else 1 if step.op_type == "CastLike" else None
    if index is not None and isinstance(arguments[index], Stack):
        arguments[index] = arguments[index].to_stacked()[0]
    stacks = [argument for argument in arguments if isinstance(argument, Stack)]
    if not stacks:
        return step.run(arguments)
    count = stacks[0].count
    if step.op_type == "Reshape" and _is_only_stack(arguments[0], stacks) and (sizes := integers(arguments[1])):
        sizes[0] *= count if sizes[0] > 0 else 1
        return [Stack(step.function(stacks[0].to_merged(), sizes), count, True)]
    # BatchNorm must see all samples at once. For other steps this avoids vmap's overhead and keeps the memory format.
    if _accepts_merged_batches(step, arguments, stacks):
        results = step.run([x.to_merged() if isinstance(x, Stack) else x for x in arguments])
        return [Stack(result, count, True) for result in results]
    axes = tuple(0 if isinstance(x, Stack) else None for x in arguments)
    arguments = [x.to_stacked() if isinstance(x, Stack) else x for x in arguments]
    if step.operator.decides:
        runs = (
            step.run([x if axis is None else x[batch_index] for x, axis in zip(arguments, axes, strict=True)])
            for batch_index in range(count)
        )
        results = tuple(map(torch.stack, zip(*runs, strict=True)))
    else:
        results = torch.vmap(lambda *values: step.run(values), in_dims=axes)(*arguments)
    return [Stack(result, count, False) for result in results]


def _is_only_stack(value: Any, stacks: list[Stack]) -> bool:
    """Return whether `stacks` holds only `value`, and its values have an axis along which to merge them."""
    return len(stacks) == 1 and stacks[0] is value and stacks[0].ndim > 0


def _accepts_merged_batches(step: Step, arguments: list[Any], stacks: list[Stack]) -> bool:
    operator, first = step.operator, stacks[0]
    if _is_only_stack(arguments[0], stacks) and (
        operator.per_sample or all(axis % first.ndim for axis in _get_changed_axes(step, arguments))
    ):
        return True
    if operator.broadcast_rank is None or (rank := first.ndim) < operator.broadcast_rank:
        return False
    if operator.default_axis is not None and step.attributes.get("axis", operator.default_axis) % rank == 0:
        return False
    if step.op_type == "Concat" and len(stacks) < len(arguments):
        return False
    return all(stack.ndim == rank and stack.row_count == first.row_count for stack in stacks) and all(
        x.ndim < rank or (x.ndim == rank and len(x) == 1) for x in arguments if isinstance(x, Tensor)
    )


def _get_changed_axes(step: Step, arguments: list[Any]) -> list[int]:
    """Return the axes that a Transpose moves, a Slice cuts or a reduction reduces, and [0] if they are not known."""
    if step.op_type == "Transpose":
        axes = [axis for index, axis in enumerate(step.attributes.get("perm", ())) if axis != index]
    elif step.op_type == "Slice" or step.op_type.startswith("Reduce"):
        index = 3 if step.op_type == "Slice" else 1
        has_input = len(arguments) > index and arguments[index] is not None
        axes = integers(arguments[index] if has_input else step.attributes.get("axes", ()))
    else:
        axes = []
    return axes or [0]
