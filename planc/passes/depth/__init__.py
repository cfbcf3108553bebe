"""Fewer layers: a residual block loses its branch, or a layer leaves its work to the next."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from planc.base.errors import InputError, nearest
from planc.base.notes import note
from planc.graph.edit import Editor
from planc.graph.layers import Layer, following_batch_norm
from planc.graph.operators import Trait, has
from planc.graph.parameters import batch_norm_affine
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, DepthCut, Section
from planc.passes.depth.blocks import Block, find_blocks


def decide(context: Context, state: CompilationState) -> Section:
    """Only a search can tell what a block costs."""
    if "depth" in context.plan.means:
        note('Only dead layers go: to weigh "depth", planc needs samples, and "fastest" or a budget.')
    return {}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.choices.depth:
        return state
    blocks, place = find_blocks(state.model, state.choices.depth), f"{context.request.place}: depth"
    for name in set(state.choices.depth) - blocks.keys():
        raise InputError(place, f"{name!r} is no block that can go", nearest(name, blocks))
    chosen = [block for name, block in blocks.items() if name in state.choices.depth]
    if not compatible(chosen):
        raise InputError(place, "removes a layer and the one that stands in for it", "Apply the plan again.")
    cut = DepthCut(
        results=frozenset(block.result for block in chosen),
        standing_in=frozenset(block.reader.node.output for block in chosen if block.reader),
        goals=_goals(state.model, chosen),
    )
    return replace(state, model=remove_blocks(state.model, chosen), depth=cut)


def compatible(blocks: Iterable[Block]) -> bool:
    listed = list(blocks)
    readers = {block.reader.node for block in listed if block.reader}
    return all(readers.isdisjoint(block.nodes) for block in listed)


def remove_blocks(traced: Traced, blocks: Iterable[Block]) -> Traced:
    editor = Editor(traced.graph)
    for block in blocks:
        if block.reader:
            _stand_in(editor, traced, block.layers[0], block.reader)
        else:
            editor.replace(traced.graph.producer[block.result], "Identity", [block.source])
    return trace(editor.finish(), traced.sizes)


def _stand_in(editor: Editor, traced: Traced, layer: Layer, reader: Layer) -> None:
    """The reader starts from the product of the two, as if the activation were linear and the maps smooth."""
    mixing = layer.to_filters(traced.floats(layer.weight, np.float32))[0].sum(axis=2) * layer.node.get("alpha", 1.0)
    if norm := following_batch_norm(traced.graph, layer.node.output):
        mixing = mixing * batch_norm_affine(traced, norm)[0][:, None].astype(np.float32)
    filters = (reader.to_filters(traced.floats(reader.weight, np.float32))[0].swapaxes(1, 2) @ mixing).swapaxes(1, 2)
    shape = list(reader.weight_shape)
    shape[1 - reader.filter_axis] = layer.input_width
    weight = replace(reader, weight_shape=tuple(shape)).from_filters(filters[None])
    editor.set_input(reader.node, 0, layer.data)
    editor.set_constant(reader.node, 1, np.ascontiguousarray(weight, traced.dtype(reader.weight)))


def _goals(traced: Traced, blocks: list[Block]) -> dict[str, str]:
    """The sum before a removed one is to make what that one made, so its last layer stands in for the branch."""
    graph, goals = traced.graph, dict[str, str]()
    removed = {block.result: block.source for block in blocks if not block.reader}
    for result, name in removed.items():
        while (node := graph.producer.get(name)) and (
            name in removed or node.op == "Relu" or has(node.op, Trait.CASTS)
        ):
            name = removed.get(name, node.input(0))
        if node and node.op == "Add":
            goals |= dict.fromkeys(node.inputs, result)
    return goals
