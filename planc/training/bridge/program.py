"""The steps of a graph or subgraph, run in order."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import onnx
import torch
from torch import Tensor

from planc.base.errors import InputError
from planc.graph.model import Node
from planc.training.bridge.operators import OPERATORS
from planc.training.bridge.placement import DEVICE, has_static_shapes
from planc.training.bridge.stacks import Stack, run_on_stacks
from planc.training.bridge.steps import Step, read_attributes, widened

Values = dict[str, Any]
"""Tensors, sequences of tensors and stacks, by name."""
MAX_CACHE_BYTES, MAX_CACHE_ENTRIES = 64 << 20, 1024


@dataclass(frozen=True)
class Program:
    place: str
    steps: list[Step]
    inputs: list[str]
    outputs: list[str]

    @cached_property
    def captures(self) -> list[str]:
        """The names that the steps read from the enclosing scope."""
        read = {*self.outputs, *(name for step in self.steps for name in step.inputs)}
        return sorted(read - {"", *self.inputs, *(name for step in self.steps for name in step.outputs)})

    @cached_property
    def _last_uses(self) -> dict[str, int]:
        uses = {name: index for index, step in enumerate(self.steps) for name in step.inputs if name}
        return uses | dict.fromkeys(self.outputs, len(self.steps))

    @cached_property
    def _schedule(self) -> list[tuple[Step, set[str]]]:
        """Each step, with the names of the values that can be freed after it."""
        return [
            (step, {name for name in step.inputs if self._last_uses.get(name) == index})
            for index, step in enumerate(self.steps)
        ]

    def run(self, values: Values, *, has_stacks: bool = False) -> Values:
        """Update `values`, which holds the inputs and the captures, until it holds the outputs."""
        autocast_devices = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        run_step = run_on_stacks if has_stacks else Step.run
        for step, dead_names in self._schedule:
            arguments = [values[name] if name else None for name in step.inputs]
            try:
                if autocast_devices and step.needs_float32:
                    with torch.autocast(autocast_devices[-1], enabled=False):
                        results = run_step(step, list(map(_widen_value, arguments)))
                else:
                    results = run_step(step, arguments)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, IndexError, KeyError) as error:
                raise failure(self.place, step.op_type, step.name, "fails in PyTorch", error) from error
            values.update(zip(step.outputs, results, strict=False))
            if len(results) < len(step.outputs) and self._last_uses.keys() & step.outputs[len(results) :]:
                raise failure(self.place, step.op_type, step.name, "is not translated", "an output is not computed")
            for name in dead_names:
                del values[name]
        return values

    def call(self, scope: Mapping[str, Any], *inputs: Tensor) -> list[Tensor]:
        values = self.run({**scope, **dict(zip(self.inputs, inputs, strict=True))})
        return [values[name] for name in self.outputs]


class CachingProgram:
    """Runs the shape arithmetic of a program once for each set of input shapes."""

    def __init__(self, program: Program) -> None:
        self._is_cacheable = has_static_shapes(program.steps)
        self._cached_program = replace(program, steps=[step for step in program.steps if not step.is_shape_dependent])
        self._cached_names = sorted({*self._cached_program.captures} - {*program.captures})
        self._full_program = replace(program, outputs=[*program.outputs, *self._cached_names])
        self._cache: dict[Hashable, Values] = {}
        self._byte_count = 0

    def run(self, values: Values, input_shapes: Hashable, *, has_stacks: bool) -> Values:
        # Autograd refuses tensors that were created in inference mode.
        key = input_shapes, values[DEVICE], torch.is_inference_mode_enabled()
        if key in self._cache:
            return self._cached_program.run(values | self._cache[key], has_stacks=has_stacks)
        values = self._full_program.run(values, has_stacks=has_stacks)
        if self._is_cacheable:
            if self._byte_count > MAX_CACHE_BYTES or len(self._cache) >= MAX_CACHE_ENTRIES:
                self._cache, self._byte_count = {}, 0
            self._cache[key] = {name: values[name] for name in self._cached_names}
            self._byte_count += sum(x.nbytes for x in self._cache[key].values() if isinstance(x, Tensor))
        return values


def _widen_value(value: Any) -> Any:
    return replace(value, tensor=widened(value.tensor)) if isinstance(value, Stack) else widened(value)


def create_control_step(node: onnx.NodeProto, bodies: dict[str, Program]) -> Step:
    """Return the step of an If, Loop or Scan. The captures of its subgraphs follow its own inputs."""
    captures = sorted({DEVICE, *(name for body in bodies.values() for name in body.captures)})
    attributes = {key: value for key, value in read_attributes(node).items() if key not in bodies}
    operator = OPERATORS[node.op_type]
    function = partial(_run_with_bodies, partial(operator.function, **attributes), bodies, captures)
    inputs = [*node.input, *captures]
    return Step(node.op_type, node.name, inputs, list(node.output), replace(operator, function=function))


def _run_with_bodies(
    function: partial[tuple[Tensor, ...]], bodies: dict[str, Program], captures: list[str], *arguments: Any
) -> tuple[Tensor, ...]:
    input_count = len(arguments) - len(captures)
    scope = dict(zip(captures, arguments[input_count:], strict=True))
    callables = {key: partial(body.call, scope) for key, body in bodies.items()}
    return function(*arguments[:input_count], device=scope[DEVICE], **callables)


def behind(names: Sequence[str], nodes: Sequence[onnx.NodeProto], ends: Container[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that compute some tensors from the inputs, or from `ends`."""
    needed, found = set(names), []
    for node in reversed(nodes):
        if needed.intersection(node.output) and node.output[0] not in ends:
            needed.update(Node(node).reads)
            found.append(node)
    return found[::-1]


def failure(place: str, op_type: str, name: str, what: str, reason: object) -> InputError:
    cause = f"the {op_type} node {name!r} {what}: {reason}"
    return InputError(place, cause, "Check that the inputs fit the model, or pass `outputs` to stop earlier.")
