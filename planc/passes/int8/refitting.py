"""Refitting convolutions to their quantized inputs. Rounding biases small channels, and later layers amplify that."""

from dataclasses import replace

import numpy as np

from planc.calibration.batches import Batches
from planc.calibration.views import LayerView
from planc.data.dataset import Dataset
from planc.graph.edit import Editor
from planc.graph.layers import Layer, find_layers
from planc.graph.model import Graph
from planc.graph.parameters import write
from planc.graph.trace import Traced, trace
from planc.passes.refit.layers import fit_in_order
from planc.passes.refit.pairs import Pair

SAMPLES = 64
"""Rounding is alike on all samples, so few are enough."""


def refit_to_rounding(model: Traced, rounded: Graph, layers: list[Layer], dataset: Dataset) -> Traced:
    """`rounded` is `model` with rounded activations, and with its weights still in float."""
    batches = Batches(model.graph, dataset)
    teacher, student = (trace(graph, batches.sizes) for graph in (model.graph, rounded))
    twins = dict(zip((layer.node for layer in find_layers(model)), find_layers(student), strict=True))
    pairs = [_pair(LayerView(teacher, layer), LayerView(student, twins[layer.node])) for layer in layers]
    originals, editor = {twin.node: node for node, twin in twins.items()}, Editor(model.graph)
    most = min(batches.originals, -(-SAMPLES // batches.size))
    for (node, port), values in fit_in_order(pairs, batches, most, student).items() if pairs else ():
        write(editor, model, originals[node], port, values)
    return trace(editor.finish(), model.sizes)


def _pair(teacher: LayerView, student: LayerView) -> Pair:
    """The layer's own output is fitted, as far as its activation lets that through."""
    path, own, layer = teacher.output_path, student.output_path, teacher.layer
    if not path.shortcut and (path.gain == 1).all() and not path.offset.any():
        own = replace(own, low=path.low, high=path.high)
    teacher.output_path = student.output_path = own
    return Pair(teacher, student, np.ones(layer.width, bool), np.ones(layer.input_width, bool), None)
