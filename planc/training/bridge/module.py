"""An ONNX graph as a trainable module."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from planc.base.errors import InputError, nearest
from planc.graph.model import Graph, Node
from planc.runtime.session import fixed_batch
from planc.training.bridge.fusion import fuse_steps
from planc.training.bridge.operators import OPERATORS
from planc.training.bridge.operators.table import Operator, to_torch
from planc.training.bridge.placement import DEVICE, MAX_HOST_CONSTANT_SIZE, place_steps
from planc.training.bridge.program import CachingProgram, Program, behind, create_control_step, failure
from planc.training.bridge.stacks import Stack
from planc.training.bridge.steps import Step, read_attributes, remove_dead_steps, translate, widened
from planc.training.bridge.unsharing import hoist, untie
from planc.training.bridge.weights import Roles, nested

OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx")
BATCH_NORM_STATE = ("weight", "bias", "running_mean", "running_var")


class BatchNorm(nn.BatchNorm2d):
    """ONNX has one BatchNorm for every rank."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class OnnxModule(nn.Module):
    """Runs the graph node by node. Its parameters have the names of their tensors, where those can be module paths."""

    def __init__(
        self,
        source: onnx.ModelProto,
        place: str,
        outputs: Sequence[str] | None = None,
        find_roles: type[Roles] = Roles,
    ) -> None:
        super().__init__()
        self.source, self.place, self._find_roles = source, place, find_roles
        graph = self.trainable_model().graph
        roles = find_roles(graph)
        self.inputs = Graph(source, {}, place).inputs
        self.input_names = [spec.name for spec in self.inputs]
        self.output_names = list(outputs or (value.name for value in graph.output))
        self.fixed_batch = next(filter(None, (fixed_batch([spec]) for spec in self.inputs)), 0)
        self._input_ranks = {
            value.name: len(value.type.tensor_type.shape.dim)
            for value in graph.input
            if value.name in self.input_names and value.type.tensor_type.HasField("shape")
        }
        self.constants = nn.Module()
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        self._host_constants: dict[str, Tensor] = {}
        for name in self.output_names:
            if name not in roles.producers and name not in self.input_names:
                raise InputError(place, f"no node computes {name!r}", nearest(name, roles.producers))
        nodes = behind(self.output_names, graph.node)
        program = self._compiled(nodes, self.input_names, self.output_names, roles, self._checked_opset(nodes))
        self._program = CachingProgram(program)
        self._captures = {name: self._homes[name] for name in program.captures if name in self._homes}
        self.eval()

    def trainable_model(self) -> onnx.ModelProto:
        """A copy of the source in which every weight has a tensor of its own."""
        model = onnx.inliner.inline_local_functions(self.source) if self.source.functions else onnx.ModelProto()
        if not self.source.functions:
            model.CopyFrom(self.source)
        hoist(model.graph)
        untie(model.graph, self._find_roles(model.graph))
        return model

    def graph_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The weights, statistics and constants by their names in `trainable_model()`. Constants are read-only."""
        return ((name, getattr(owner, attribute)) for name, (owner, attribute) in self._homes.items())

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        """Takes the graph's inputs by position or name. Returns its output, or a tuple if it has several."""
        feeds = dict(zip(self.input_names, inputs, strict=False)) | named
        if set(feeds) != set(self.input_names) or len(inputs) + len(named) != len(feeds):
            raise InputError(self.place, f"takes the inputs {self.input_names}", "Pass each of them once.")
        feeds = {name: widened(feeds[name]) for name in self.input_names}
        values: dict[str, Any] = {name: getattr(*home) for name, home in self._captures.items()} | feeds
        values[DEVICE] = next((x.device for x in values.values()), torch.device("cpu"))
        stacks, sample_count, batch_size = self._split_batches(feeds)
        values = self._program.run(values | stacks, tuple(x.shape for x in feeds.values()), has_stacks=bool(stacks))
        outputs = [_remove_stack(values[name], sample_count, batch_size) for name in self.output_names]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _split_batches(self, feeds: dict[str, Tensor]) -> tuple[dict[str, Stack], int, int]:
        """Return the inputs that hold more samples than the graph takes, the sample count, and the graph's batch size.

        An input without a batch axis, such as a recurrent state, has its samples on an additional first axis.
        """
        unbatched = [name for name, rank in self._input_ranks.items() if feeds[name].ndim == rank + 1]
        if unbatched:
            sample_count, batch_size = len(feeds[unbatched[0]]), 1
        elif self.fixed_batch and (batch_size := self.fixed_batch) != len(feeds[self.input_names[0]]):
            sample_count = len(feeds[self.input_names[0]])
        else:
            return {}, 0, 0
        stacks = {
            name: Stack(x, sample_count, is_merged=False) if name in unbatched else _create_stack(x, batch_size)
            for name, x in feeds.items()
            if x.shape[:1] == (sample_count,)
        }
        return stacks, sample_count, batch_size

    def _checked_opset(self, nodes: list[onnx.NodeProto]) -> int:
        opset: int = max(
            (entry.version for entry in self.source.opset_import if entry.domain in STANDARD_DOMAINS), default=0
        )
        if opset < OLDEST_OPSET:
            fix = f"Convert it to opset {OLDEST_OPSET} or later with onnx.version_converter."
            raise InputError(self.place, f"has the opset {opset}, which is too old to train", fix)
        if missing := {Node(node).op for node in nested(nodes)} - {*OPERATORS, "Constant"}:
            fix = "Use an export without them, or pass `outputs` to stop before them."
            raise InputError(self.place, f"these operators cannot be trained: {', '.join(sorted(missing))}", fix)
        return opset

    def _compiled(
        self, nodes: Sequence[onnx.NodeProto], inputs: list[str], outputs: list[str], roles: Roles, opset: int
    ) -> Program:
        steps = []
        for node in nodes:
            try:
                steps += self._steps_of(node, roles, opset)
            except (TypeError, KeyError) as error:
                raise failure(
                    self.place, node.op_type, node.name, "has a form that is not translated", error
                ) from error
        for name in outputs:
            if name in roles.stored and name not in self._homes:
                self._add_tensor(name, roles)
        # Decoding needs more than 16 bits: a Sigmoid would round to 1 and lose its gradient, and a box its position.
        decoded = {name for node in behind(outputs, nodes, roles.layers) for name in node.output}
        steps = [replace(step, needs_float32=step.outputs[0] in decoded) for step in steps]
        steps = fuse_steps(
            remove_dead_steps(_bypass_identities(steps), outputs), outputs, self._host_constants, self._homes
        )
        return Program(self.place, place_steps(steps, outputs, self._host_constants), inputs, outputs)

    def _steps_of(self, node: onnx.NodeProto, roles: Roles, opset: int) -> list[Step]:
        if node.op_type == "Constant":
            if node.output[0] not in roles.stored:
                self._add_constant(node.output[0], torch.tensor(*read_attributes(node).values()))
            return []
        if _is_module(node, roles):
            return [self._add_batch_norm(node, roles)]
        if node.op_type == "Identity" and any(
            slot and _is_module(user, roles) for user, slot in roles.uses[node.output[0]]
        ):
            return []
        # A checkpoint knows its model by the order of the weights, which is that of their first use.
        for name in node.input:
            if name in roles.stored and name not in self._homes:
                self._add_tensor(name, roles)
        bodies = {
            key: self._compiled(
                body.node, [each.name for each in body.input], [each.name for each in body.output], roles, opset
            )
            for key, body in Node(node).attributes.items()
            if isinstance(body, onnx.GraphProto)
        }
        return [create_control_step(node, bodies) if bodies else translate(node, opset)]

    def _add_batch_norm(self, node: onnx.NodeProto, roles: Roles) -> Step:
        options = read_attributes(node)
        state = [roles.source(name) for name in node.input[1:]]
        values = [to_torch(roles.stored[name]) for name in state]
        layer = BatchNorm(len(values[0]), options.get("epsilon", 1e-5), 1 - options.get("momentum", 0.9))
        for name, attribute, value in zip(state, BATCH_NORM_STATE, values, strict=True):
            getattr(layer, attribute).data = value
            self._homes[name] = (layer, attribute)
        owner, attribute = self._vacancy(node.input[1].removesuffix(".weight"))
        owner.add_module(attribute, layer)
        return Step(node.op_type, node.name, [node.input[0]], list(node.output), Operator(layer, per_sample=True))

    def _add_tensor(self, name: str, roles: Roles) -> None:
        value = to_torch(roles.stored[name])
        if roles.is_weight(name):
            owner, attribute = self._homes[name] = self._vacancy(name)
            owner.register_parameter(attribute, nn.Parameter(value))
        else:
            self._add_constant(name, value)

    def _add_constant(self, name: str, value: Tensor) -> None:
        _, attribute = self._homes[name] = (self.constants, str(len(self._homes)))
        self.constants.register_buffer(attribute, value, persistent=False)
        if value.numel() <= MAX_HOST_CONSTANT_SIZE or value.ndim == 1:
            self._host_constants[name] = value

    def _vacancy(self, name: str) -> tuple[nn.Module, str]:
        """A free place in the module tree, at the dotted path `name` if that is possible."""
        *path, attribute = (re.sub(r"\W", "_", part) or "_" for part in name.split("."))
        owner: nn.Module = self
        for part in path:
            while hasattr(owner, part) and not isinstance(getattr(owner, part), nn.Module):
                part += "_"
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        while hasattr(owner, attribute):
            attribute += "_"
        return owner, attribute


def _is_module(node: onnx.NodeProto, roles: Roles) -> bool:
    """Whether this is a BatchNorm that alone reads its four stored vectors."""
    return node.op_type == "BatchNormalization" and all(
        roles.source(name) in roles.stored and len(roles.uses[name]) == len(roles.uses[roles.source(name)]) == 1
        for name in node.input[1:]
    )


def _bypass_identities(steps: Sequence[Step]) -> list[Step]:
    """Make every step read the source of an Identity, as exporters put one before each use of a shared constant."""
    sources: dict[str, str] = {}
    renamed_steps = []
    for step in steps:
        renamed_steps.append(replace(step, inputs=[sources.get(name, name) for name in step.inputs]))
        if step.op_type == "Identity":
            sources[step.outputs[0]] = renamed_steps[-1].inputs[0]
    return renamed_steps


def _create_stack(samples: Tensor, batch_size: int) -> Stack:
    """Split `samples` into batches, and fill the last one by repeating the first samples."""
    if padding := -len(samples) % batch_size:
        samples = samples[torch.arange(len(samples) + padding, device=samples.device) % len(samples)]
    return Stack(samples, len(samples) // batch_size, is_merged=True)


def _remove_stack(value: Any, sample_count: int, batch_size: int) -> Any:
    """Return the rows of `value` that belong to the first `sample_count` samples."""
    if not isinstance(value, Stack):
        return value
    merged = value.to_merged()
    row_count = len(merged) * sample_count // (value.count * batch_size)
    return merged if row_count == len(merged) else merged[:row_count]
