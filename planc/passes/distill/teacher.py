"""The original model as a source of targets."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.graph.save import open_session, to_proto
from planc.graph.trace import Traced, with_outputs
from planc.graph.weights import is_float
from planc.passes.distill.features import select_features
from planc.runtime.sequences import padding_mask
from planc.runtime.session import fixed_batch
from planc.training.bridge.module import OnnxModule
from planc.training.bridge.steps import widened
from planc.training.tails import before_selection
from planc.training.tensors import predict


@dataclass(frozen=True)
class TeacherBatch:
    inputs: list[Tensor]
    targets: dict[str, Tensor]
    token_mask: Tensor | None

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.targets.values()))


class Teacher:
    """On the CPU it runs in ONNX Runtime, whose fused kernels are faster than PyTorch's."""

    def __init__(self, model: Traced, ignored_outputs: set[str], device: torch.device) -> None:
        self.model, self.device, graph = model, device, model.graph
        self.output_names = [
            name
            for name in before_selection(graph)
            if is_float(model.dtype(name)) and name not in model.known and name not in ignored_outputs
        ]
        self.feature_axes = select_features(model)
        self._names = list(dict.fromkeys([*self.output_names, *self.feature_axes]))
        if not self.output_names:
            raise InputError(graph.place, "it has no float output", "Export it with its scores as outputs.")
        # Building the module also checks that the bridge has all operators.
        module = OnnxModule(to_proto(graph.proto, graph.store), graph.place, self._names)
        if next(module.parameters(), None) is None:
            raise InputError(graph.place, "it has no float weights", "Start from the float model.")
        if device.type == "cpu":
            self._session = open_session(with_outputs(graph.proto, self._names), graph.store, place=graph.place)
        else:
            self._module = module.to(device)

    @torch.no_grad()
    def label_batch(self, inputs: list[Tensor], feeds: Mapping[str, Array]) -> TeacherBatch:
        """`inputs` are the `feeds` on the device, perhaps augmented."""
        outputs = self._run_session(inputs) if self.device.type == "cpu" else predict(self._module, inputs, self.device)
        mask = padding_mask(feeds)
        token_mask = None if mask is None or mask.all() else torch.tensor(mask, device=self.device)
        return TeacherBatch(inputs, dict(zip(self._names, outputs, strict=True)), token_mask)

    def _run_session(self, inputs: list[Tensor]) -> list[Tensor]:
        specs, arrays = self.model.graph.inputs, [tensor.numpy() for tensor in inputs]
        sample_count = len(arrays[0])
        size, runs = fixed_batch(specs) or sample_count, []
        for start in range(0, sample_count, size):
            parts = (array[start : start + size] if array.shape[:1] == (sample_count,) else array for array in arrays)
            feeds = {
                spec.name: np.asarray(part, spec.dtype, order="C") for spec, part in zip(specs, parts, strict=True)
            }
            runs.append([widened(torch.from_numpy(output)) for output in self._session.run(feeds, self._names)])
        if len(runs) == 1:
            return runs[0]
        return [torch.cat(parts) if parts[0].ndim else torch.stack(parts) for parts in zip(*runs, strict=True)]
