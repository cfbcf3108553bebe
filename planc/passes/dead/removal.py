"""Putting constants in the place of the nodes that compute them."""

import numpy as np

from planc.graph.edit import Editor
from planc.graph.layers import Layer, find_layers
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.opsets import raise_opset
from planc.graph.parameters import shift_output, writable, write
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced
from planc.passes.dead.constants import Constants, reads_no_padding, response
from planc.passes.dead.sizes import can_be_sized, last_resort, shape_without

FIRST_OPSET_WITH_EXPAND = 8
MAX_WITNESSED_ELEMENTS = 2**25


def remove_constants(constants: Constants) -> Graph:
    """A constant joins a bias or is broadcast where it can be. Elsewhere, it is expanded to its tensor's shape."""
    traced, graph = constants.traced, constants.traced.graph
    editor, alive, expanded = Editor(graph), set(graph.outputs), []
    for node in reversed(graph.nodes):
        if alive.isdisjoint(node.outputs):
            continue
        if _goes(constants, node):
            expanded.append(node)
            alive.update([last_resort(traced, node)] if graph.dynamic else [])
        else:
            alive.update(_absorbed(editor, constants, node) or _broadcast(editor, constants, node))
    computed = (alive - {node.output for node in expanded}) | {spec.name for spec in graph.inputs}
    for node in expanded:
        values = constants.values[node.output]
        shape = shape_without(editor, traced, node, computed, np.array(values.shape) > 1)
        editor.replace(node, "Expand", [editor.constant(values, f"{node.output}_values"), shape])
    return raise_opset(editor.finish(), FIRST_OPSET_WITH_EXPAND)


def witnesses(traced: Traced, result: Traced) -> list[str]:
    """What the remaining layers read. The outputs alone could hide a change."""
    names = dict.fromkeys(layer.data for layer in find_layers(result) if layer.data in result.graph.producer)
    same = [name for name in names if result.size(name) and result[name] == traced[name]]
    return same[:: 1 + sum(result.size(name) or 0 for name in same) // MAX_WITNESSED_ELEMENTS]


def _goes(constants: Constants, node: Node) -> bool:
    return node.output in constants.values and can_be_sized(constants.traced, node)


def _broadcast(editor: Editor, constants: Constants, node: Node) -> list[str]:
    """Returns what the node still reads."""
    traced = constants.traced
    others = [name for name in node.reads if name not in constants.values]
    # At another size, the constant may be the larger of the two: a gate is as large as a map of one pixel.
    sizes = traced[node.output] or ()
    is_sure = not traced.graph.dynamic or len(sizes) < 4 or 1 not in sizes[2:]
    if not (
        has(node.op, Trait.POINTWISE)
        and is_sure
        and any(traced[name] == sizes for name in others if name not in traced.known)
    ):
        return node.reads
    for port, name in enumerate(node.inputs):
        if name in constants.values:
            editor.set_input(node, port, editor.constant(constants.values[name], f"{name}_values"))
    return others


def _absorbed(editor: Editor, constants: Constants, node: Node) -> list[str] | None:
    """The constant parts of a Concat move into the biases of the layers that read it. Returns the other parts."""
    traced, graph = constants.traced, constants.traced.graph
    if node.op != "Concat" or node.output in graph.outputs or not traced.size(node.output):
        return None
    axis = node.get("axis") % traced.rank(node.output)
    parts = [(constants.channels(name, axis), (traced[name] or ())[axis]) for name in node.inputs]
    live = [name for name, (values, _) in zip(node.inputs, parts, strict=True) if values is None]
    readers = [layer for user in graph.users[node.output] if (layer := constants.layers.get(user))]
    if len(live) in (0, len(parts)) or len(readers) < len(graph.users[node.output]):
        return None
    kept = np.concatenate([np.full(width, values is None) for values, width in parts])
    inputs = np.concatenate([np.zeros(width) if values is None else values for values, width in parts])
    if not all(
        _takes_channels(traced, layer, node, axis) and (reads_no_padding(layer) or not inputs.any())
        for layer in readers
    ):
        return None
    for layer in readers:
        if not _goes(constants, layer.node):
            weight = traced.floats(layer.weight).compress(kept, 1 - layer.filter_axis)
            write(editor, traced, layer.node, layer.weight_port, weight)
            shift_output(editor, traced, layer, response(traced, layer, inputs))
    editor.replace(node, "Concat", live, axis=axis)
    editor.resize(node.output, {axis: int(kept.sum())})
    return live


def _takes_channels(traced: Traced, layer: Layer, joined: Node, axis: int) -> bool:
    """Whether a layer sums over that axis of the Concat, by a weight of its own."""
    sums = layer.data == joined.output and layer.input_axis % traced.rank(layer.data) == axis and layer.groups == 1
    return sums and writable(traced, layer.weight) and not shared_kernels(traced.graph, [layer])
