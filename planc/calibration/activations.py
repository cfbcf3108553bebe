"""Running modified copies of a model from their first changed node on, on the model's stored activations."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.data.dataset import Dataset
from planc.graph.model import Graph, Node
from planc.graph.parts import open_part
from planc.graph.trace import UNKNOWN, TensorType, Traced
from planc.runtime.session import fixed_batch


class ActivationStore:
    """Holds the activations at one cut at a time, so calls in increasing order of `start` run each node once."""

    def __init__(self, model: Traced, samples: Dataset) -> None:
        self._model, self.batch_size = model, fixed_batch(model.graph.inputs) or 1
        indices = np.minimum(np.arange(len(samples) + -len(samples) % self.batch_size), len(samples) - 1)
        self._batches = [samples.batch(batch) for batch in indices.reshape(-1, self.batch_size)]

    def run_suffix(self, modified: Graph, start: int) -> list[list[Array]]:
        """Return the outputs of `modified` for each batch. It must equal the model before the node index `start`."""
        graph = self._model.graph
        inputs = [spec.name for spec in graph.inputs]
        unchanged = {
            name
            for node in graph.nodes[: 0 if self._model.control.scopes else start]
            for name in node.outputs
            if name not in graph.constants and self._model.types[name].element
        }
        reads = {name for node in _find_ancestors(modified, modified.outputs, unchanged) for name in node.reads}
        if boundary := sorted((reads | set(modified.outputs)) & unchanged):
            self._batches = self._run(graph, [*inputs, *boundary], self._batches[0].keys())
        outputs = self._run(modified, modified.outputs, [*inputs, *boundary])
        return [[batch[name] for name in modified.outputs] for batch in outputs]

    def _run(self, graph: Graph, outputs: Sequence[str], stored: Collection[str]) -> list[dict[str, Array]]:
        nodes = _find_ancestors(graph, outputs, stored)
        computed = [name for name in dict.fromkeys(outputs) if name not in stored]
        if not computed:
            return [{name: batch[name] for name in outputs} for batch in self._batches]
        produced = {name for node in nodes for name in node.outputs}
        external = {*computed, *(name for node in nodes for name in node.reads)} - produced
        inputs = {name: self._get_type(name) for name in sorted(external) if name in stored}
        weights = {name: weight for name in external - inputs.keys() if (weight := graph.weight(name))}
        session = open_part(graph, (node.proto for node in nodes), inputs, weights, computed, threads=1)

        def run_batch(batch: dict[str, Array]) -> dict[str, Array]:
            tensors = batch | dict(zip(computed, session.run({name: batch[name] for name in inputs}), strict=True))
            return {name: tensors[name] for name in outputs}

        return list(in_parallel(run_batch, self._batches))

    def _get_type(self, name: str) -> TensorType:
        shapes = np.array([batch[name].shape for batch in self._batches], np.int64)
        shape = np.where((shapes == shapes[0]).all(axis=0), shapes[0], UNKNOWN)
        return TensorType(self._model.types[name].element, tuple(shape.tolist()))


def _find_ancestors(graph: Graph, outputs: Iterable[str], available: Collection[str]) -> list[Node]:
    """Return the nodes that compute `outputs` from the `available` tensors, in topological order."""
    required, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if any(name in required and name not in available for name in node.outputs):
            nodes.append(node)
            required.update(node.reads)
    return nodes[::-1]
