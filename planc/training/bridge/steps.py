"""One node as a PyTorch call."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import onnx
import torch
from torch import Tensor

from planc.graph.model import Node
from planc.training.bridge.operators import OPERATORS
from planc.training.bridge.operators.table import Operator, to_torch


@dataclass(frozen=True)
class Step:
    op_type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    operator: Operator
    attributes: Mapping[str, Any] = field(default_factory=dict)
    needs_float32: bool = False
    """Whether the step is exempt from mixed precision."""
    is_shape_dependent: bool = False
    """Whether the outputs depend only on constants and on the shapes of tensors."""

    @cached_property
    def function(self) -> Callable[..., Any]:
        return partial(self.operator.function, **self.attributes)

    def run(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        result = self.function(*arguments)
        return result if isinstance(result, tuple) else (result,)


def widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = Node(node).attributes
    return {name: to_torch(value) if isinstance(value, onnx.TensorProto) else value for name, value in values.items()}


def translate(node: onnx.NodeProto, opset: int) -> Step:
    """Raises TypeError if the node has inputs or attributes that its function does not take."""
    op = Node(node).op
    signature = inspect.signature(OPERATORS[op].function)
    context = {"opset": opset, "output_count": len(node.output)}
    keywords = read_attributes(node) | {name: value for name, value in context.items() if name in signature.parameters}
    signature.bind(*node.input, **keywords)
    return Step(op, node.name, list(node.input), list(node.output), OPERATORS[op], keywords)


def remove_dead_steps(steps: Sequence[Step], outputs: Iterable[str]) -> list[Step]:
    """Return the steps on which `outputs` depend, in their order."""
    live_names, live_steps = set(outputs), []
    for step in reversed(steps):
        if live_names.intersection(step.outputs):
            live_names.update(filter(None, step.inputs))
            live_steps.append(step)
    return live_steps[::-1]
