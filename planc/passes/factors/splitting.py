"""Writing a kernel as its two factors."""

from collections.abc import Mapping

import numpy as np

from planc.graph.edit import Editor
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.names import COLUMNS
from planc.graph.parameters import BIAS_PORT, output_bias
from planc.graph.trace import Traced, trace
from planc.passes.factors.spectra import Spectrum


def split_kernels(traced: Traced, ranks: Mapping[Layer, int], spectra: Mapping[Node, Spectrum]) -> Traced:
    """A layer without a spectrum gets its final structure, and noise: equal weights would be stored once."""
    editor = Editor(traced.graph)
    for layer, rank in ranks.items():
        node, (height, width) = layer.node, layer.weight_shape[2:]
        noise = np.random.default_rng(node.index).standard_normal
        columns = noise((rank, height, 1, layer.input_width), np.float32)
        rows, bias = noise((1, width, layer.width, rank), np.float32), output_bias(traced, layer)
        if spectrum := spectra.get(node):
            columns[:] = spectrum.columns[:rank].reshape(columns.shape)
            rows[:] = spectrum.rows[:, :rank].reshape(rows.shape)
            bias = bias + (spectrum.rows[:, rank:] @ spectrum.means[rank:]).reshape(width, -1).sum(axis=0)
        down, across = ({key: _along(node, key, axis) for key in ("strides", "dilations", "pads")} for axis in (0, 1))
        weight = editor.constant(np.ascontiguousarray(columns.transpose(0, 3, 1, 2)), f"{layer.name}{COLUMNS}.weight")
        editor.set_input(node, 0, editor.insert(node, "Conv", [layer.data, weight], **down))
        editor.set_constant(node, 1, np.ascontiguousarray(rows.transpose(2, 3, 0, 1)))
        editor.set_constant(node, BIAS_PORT, bias.astype(np.float32), f"{layer.name}.bias")
        for key, value in (*across.items(), ("kernel_shape", [1, width])):
            editor.set_attribute(node, key, value)
    return trace(editor.finish(), traced.sizes)


def _along(node: Node, key: str, axis: int) -> list[int]:
    """An attribute with the other axis left alone."""
    neutral = [0] * 4 if key == "pads" else [1] * 2
    return [value if at % 2 == axis else neutral[at] for at, value in enumerate(node.get(key, neutral))]
