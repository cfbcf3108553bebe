"""What each layer's outputs lose with its removed inputs."""

from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.layers import Layer, find_all_layers
from planc.graph.parameters import shift_output, writable, write
from planc.graph.trace import Traced, trace
from planc.passes.bias.borders import tap_coverage
from planc.passes.bias.expectations import Expectations
from planc.passes.context import ChannelCut

PADS_ARE_INPUTS = 11
"""The opset from which Pad takes its amounts and its value as inputs."""


def recover_bias(cut: ChannelCut, pruned: Traced, *, zero: bool, may_widen: bool) -> Traced:
    """With `may_widen`, a layer for which no bias is exact gets one input channel more instead."""
    coupling, keep = cut.coupling, cut.keep
    expectations = Expectations(cut.analysis)
    shifts, kernels = {}, {}
    for layer in (layer for layer in coupling.layers if layer.affine):
        axis = coupling.port_axis(layer.node, layer.data_port, layer.input_axis)
        kept, draws = coupling.kept(axis, keep), expectations.draws(layer.data, axis)
        if kept is None or draws is None or layer.depthwise or not writable(coupling.traced, layer.weight):
            continue
        lost = np.where(kept, 0, np.nan_to_num(draws.mean(axis=0)))
        if not lost.any():
            continue
        outputs = coupling.kept(coupling.axis(layer.node.output, layer.output_axis), keep)
        outputs = np.ones(layer.width, bool) if outputs is None else outputs
        interleaves = layer.transposed and layer.groups == 1 and prod(layer.node.get("strides", ())) > 1
        if may_widen and interleaves and lost[np.isfinite(expectations.constants(layer.data, 1, len(lost)))].any():
            kernels[layer.node.output] = np.tensordot(lost, coupling.traced.floats(layer.weight), 1)[outputs]
        elif (shift := _response(coupling.traced, layer, lost))[outputs].any():
            shifts[layer.node.output] = shift * outputs if zero else shift[outputs]
    if not shifts and not kernels:
        return pruned
    editor = Editor(pruned.graph)
    for layer in find_all_layers(pruned):
        if layer.node.output in shifts:
            shift_output(editor, pruned, layer, shifts[layer.node.output])
        elif layer.node.output in kernels:
            _add_channel_of_ones(editor, pruned, layer, kernels[layer.node.output])
    return trace(editor.finish(), pruned.sizes)


def _response(traced: Traced, layer: Layer, inputs: Array) -> Array:
    """The layer's output, less its bias, where each input channel holds one value."""
    taps = np.ones(layer.taps)
    if layer.transposed:
        taps /= prod(layer.node.get("strides", ()))
    elif len(layer.weight_shape) > 2:
        # Away from the zero padding the whole kernel is exact. On a map that is mostly border, the mean errs less.
        coverage, interior = tap_coverage(traced, layer)
        taps = taps if interior >= 0.5 else coverage
    filters = layer.to_filters(traced.floats(layer.weight, np.float32))
    response: Array = np.einsum("goit,gi,t->go", filters, inputs.reshape(layer.groups, -1), taps)
    return response.reshape(-1) * float(layer.node.get("alpha", 1.0))


def _add_channel_of_ones(editor: Editor, traced: Traced, layer: Layer, kernel: Array) -> None:
    """Neighbouring outputs of a strided ConvTranspose read different taps, so a constant input makes a pattern.

    One channel of ones, with the removed channels' kernels summed, makes the same pattern at any input size.
    """
    node, rank = layer.node, len(layer.weight_shape)
    pads = np.zeros(2 * rank, np.int64)
    pads[rank + 1] = 1
    if traced.graph.opset < PADS_ARE_INPUTS:
        padded = editor.insert(node, "Pad", [layer.data], pads=pads.tolist(), value=1.0)
    else:
        one = editor.constant(np.ones((), traced.dtype(layer.weight)), f"{layer.name}.one")
        padded = editor.insert(node, "Pad", [layer.data, editor.constant(pads, f"{layer.name}.pads"), one])
    editor.set_input(node, layer.data_port, padded)
    write(editor, traced, node, layer.weight_port, np.concatenate([traced.floats(layer.weight), kernel[None]]))
