"""A compressed model as a trainable module, and the way back."""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.layers import find_layers
from planc.graph.load import load
from planc.graph.save import to_proto
from planc.graph.trace import Traced, trace
from planc.passes.distill.latent_weights import LatentWeights, find_quantized_weights
from planc.passes.distill.operands import read_changed_operands
from planc.training.bridge.module import OnnxModule
from planc.training.bridge.weights import FLOATS, stored_tensors
from planc.training.loop import DivergenceError
from planc.training.tensors import channels_last, predict


class Student:
    """BatchNorm keeps its statistics, and dropout stays off: the targets are those of a model in inference mode."""

    def __init__(self, model: Traced, output_names: Sequence[str], device: torch.device) -> None:
        self._model, self._device, self._latent_weights = model, device, LatentWeights(model)
        self.is_quantized = bool(find_quantized_weights(model))
        self._latent_weights.edit_graph(editor := Editor(model.graph))
        graph = editor.finish()
        self.module = OnnxModule(to_proto(graph.proto, graph.store), graph.place, output_names).to(device)
        # A batch reads few rows of an embedding table, but its gradient and optimizer state would be dense.
        tables = {
            graph.source(layer.weight)
            for layer in find_layers(model)
            if layer.node.op in ("Gather", "com.microsoft.EmbedLayerNormalization")
        }
        for name, tensor in self.module.graph_tensors():
            tensor.data = channels_last(tensor.data)
            if name in tables:
                tensor.requires_grad_(False)

    def predict(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.module.output_names, predict(self.module, inputs, self._device), strict=True))

    def export_operands(self) -> dict[str, Array]:
        """Return the model's constants that training changed. Raise DivergenceError if one is not finite."""
        proto = self.module.trainable_model()
        stored = stored_tensors(proto.graph)
        for name, tensor in self.module.graph_tensors():
            if name in stored and stored[name].data_type in FLOATS and tensor.requires_grad:
                with np.errstate(over="ignore"):
                    values = (
                        tensor.detach()
                        .cpu()
                        .numpy()
                        .astype(onnx.helper.tensor_dtype_to_np_dtype(stored[name].data_type))
                    )
                if not np.isfinite(values).all():
                    raise DivergenceError(f"the weight {name!r} is not finite")
                stored[name].CopyFrom(onnx.numpy_helper.from_array(values, stored[name].name))
        trained = trace(load(proto).graph, self._model.sizes)
        return read_changed_operands(trained, self._model) | self._latent_weights.read_operands(trained)
