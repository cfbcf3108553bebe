"""For deployment: BatchNorm folds into the layer before it, and parallel convolutions merge into one."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.layers import Layer, find_layers, following_batch_norm, is_batch_norm
from planc.graph.model import Node
from planc.graph.parameters import BIAS_PORT, batch_norm_affine, output_bias, writable, write
from planc.graph.sharing import parted
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, Section

Rewrite = Callable[[Editor, Traced, dict[str, Layer]], bool]
"""Takes the layers whose weights and bias can be set, by their outputs. Returns whether it changed anything."""


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # The plan alone says whether to fuse.


def apply(context: Context, state: CompilationState) -> CompilationState:
    return state.exactly(fuse(state.model)) if context.plan.fuse or context.plan.deploys else state


def fuse(traced: Traced) -> Traced:
    return rewrite_until_stable(traced, (_fold_batch_norms, _merge_sums))


def rewrite_until_stable(traced: Traced, rewrites: Sequence[Rewrite]) -> Traced:
    """One rewrite may make room for another: a sum of three branches takes two rounds."""
    idle, layers = 0, None
    for rewrite in cycle(rewrites):
        if idle == len(rewrites):
            break
        if layers is None:
            layers = {layer.node.output: layer for layer in find_layers(traced) if _fusable(traced, layer)}
        idle += 1
        if editor := _edits(rewrite, traced, layers):
            traced, idle, layers = trace(editor.finish(), traced.sizes), 0, None
    return traced


def _edits(rewrite: Rewrite, traced: Traced, layers: dict[str, Layer]) -> Editor | None:
    """A kernel that several layers share is only changed if it changes alike for all."""
    while rewrite(editor := Editor(traced.graph), traced, layers):
        if not (spared := parted(editor, list(layers.values()))):
            return editor
        layers = {name: layer for name, layer in layers.items() if layer.node not in spared}
    return None


def _fusable(traced: Traced, layer: Layer) -> bool:
    operands = filter(None, (layer.weight, layer.node.input(BIAS_PORT)))
    has_bias_port = layer.node.op != "MatMul" and layer.data_port == 0
    return (
        has_bias_port
        and all(writable(traced, name) for name in operands)
        and not np.isnan(output_bias(traced, layer)).any()
    )


def set_parameters(editor: Editor, traced: Traced, layer: Layer, weight: Array, bias: Array) -> None:
    write(editor, traced, layer.node, layer.weight_port, weight)
    editor.set_input(
        layer.node, BIAS_PORT, editor.constant(bias.astype(traced.dtype(layer.weight)), f"{layer.name}.bias")
    )
    editor.set_attribute(layer.node, "beta", None)


def _fold_batch_norms(editor: Editor, traced: Traced, layers: dict[str, Layer]) -> bool:
    pairs = [(layer, norm) for name, layer in layers.items() if (norm := following_batch_norm(traced.graph, name))]
    for layer, norm in pairs:
        gain, offset = batch_norm_affine(traced, norm)
        filters = layer.to_filters(traced.floats(layer.weight)) * gain.reshape(layer.groups, -1, 1, 1)
        set_parameters(editor, traced, layer, layer.from_filters(filters), output_bias(traced, layer) * gain + offset)
        editor.take_over(layer.node, norm)
    return bool(pairs)


def _merge_sums(editor: Editor, traced: Traced, layers: dict[str, Layer]) -> bool:
    graph, merged = traced.graph, False
    for total in graph.nodes:
        if total.op != "Add" or len(set(total.inputs)) != 2 or traced[total.inputs[0]] != traced[total.inputs[1]]:
            continue
        for name, other in (total.inputs, total.inputs[::-1]):
            host = layers.get(name)
            if not host or host.node.op != "Conv" or not graph.only_user(name) or not graph.only_user(other):
                continue
            if guest := _as_kernel_of(traced, host, layers.get(other) or graph.producer.get(other)):
                weight, bias = traced.floats(host.weight) + guest[0], output_bias(traced, host) + guest[1]
                set_parameters(editor, traced, host, weight, bias)
                editor.take_over(host.node, total)
                merged = True
                break
    return merged


def _as_kernel_of(traced: Traced, host: Layer, guest: Layer | Node | None) -> tuple[Array, Array] | None:
    """A convolution or a BatchNorm of the host's input, as weights and bias of the host's shape."""
    rank = len(host.weight_shape) - 2
    if isinstance(guest, Layer) and guest.node.op == "Conv" and guest.groups == host.groups:
        node, weight, bias = guest.node, traced.floats(guest.weight), output_bias(traced, guest)
    elif isinstance(guest, Node) and is_batch_norm(traced.graph, guest):
        gain, bias = batch_norm_affine(traced, node := guest)
        identity = np.tile(np.eye(host.weight_shape[1]), (host.groups, 1))
        weight = (identity * gain[:, None]).reshape(*host.weight_shape[:2], *[1] * rank)
    else:
        return None
    both = (host.node, node)
    strides, own_strides = (each.get("strides", [1] * rank) for each in both)
    plain = all(each.get("auto_pad", "NOTSET") == "NOTSET" and set(each.get("dilations", [1])) == {1} for each in both)
    if node.input(0) != host.data or strides != own_strides or not plain:
        return None
    # The guest's kernel sits inside the host's, offset by the difference of their paddings on both sides.
    margins = np.subtract(*(each.get("pads", [0] * 2 * rank) for each in both)).reshape(2, rank)
    if margins.min() < 0 or tuple(margins.sum(axis=0) + weight.shape[2:]) != host.weight_shape[2:]:
        return None
    return np.pad(weight, [(0, 0), (0, 0), *margins.T.tolist()]), bias
