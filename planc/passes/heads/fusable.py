"""Attention that was cut is written as optimizers assume it to be, so that it stays right when they fuse it.

They never read its scale, which they take to be 1/√(head width). And unless a Reshape plainly states the heads, they
take as many as the model's configuration has.
"""

import numpy as np

from planc.graph.edit import Editor
from planc.graph.model import Node
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, Section
from planc.passes.heads.edits import Edits
from planc.passes.heads.paths import Attention, find_attention

HEADS_AXIS = 2
"""Of [samples, tokens, heads, width]."""


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # It follows from what was cut.


def apply(context: Context, state: CompilationState) -> CompilationState:
    traced = state.model
    if not state.choices.kept or not any(node.op == "Softmax" for node in traced.graph.nodes):
        return state
    splits = [node for node in traced.graph.nodes if _hides_fewer_heads(context.original, traced, node)]
    narrowed = [
        each
        for each in (find_attention(traced) if state.choices.narrowed else ())
        if each.query.layer.name in state.choices.narrowed and each.scales and _is_narrower(context.original, each)
    ]
    if not splits and not narrowed:
        return state
    editor, edits = Editor(traced.graph), Edits(traced)
    for node in splits:
        editor.set_constant(node, 1, np.array([0, 0, *(traced[node.output] or ())[HEADS_AXIS:]], np.int64))
        editor.set_attribute(node, "allowzero", None)
    for each in narrowed:
        _move_scale_into_queries(editor, edits, traced, each)
    edits.write(editor)
    return state.exactly(trace(editor.finish(), traced.sizes))


def _hides_fewer_heads(original: Traced, traced: Traced, node: Node) -> bool:
    if node.op != "Reshape" or (traced.rank(node.input(0)), traced.rank(node.output)) != (3, 4):
        return False
    shape, before = traced[node.output] or (), original[node.output] or ()
    splits_channels = shape[:HEADS_AXIS] == (traced[node.input(0)] or ())[:HEADS_AXIS]
    is_fewer = len(before) == len(shape) and 0 < shape[HEADS_AXIS] < before[HEADS_AXIS]
    return splits_channels and is_fewer and not _states_heads(traced, node.input(1))


def _states_heads(traced: Traced, target: str) -> bool:
    graph, sizes = traced.graph, traced.value(target)
    joined = graph.producer.get(target)
    parts = joined.inputs[HEADS_AXIS:] if joined and joined.op == "Concat" and len(joined.inputs) == 4 else [target]
    return sizes is not None and int(min(sizes[HEADS_AXIS:])) > 0 and all(part in graph.stored for part in parts)


def _is_narrower(original: Traced, attention: Attention) -> bool:
    before = original[attention.scores.input(0)]
    return not before or int(attention.query.channels.shape[1]) < before[-1]


def _move_scale_into_queries(editor: Editor, edits: Edits, traced: Traced, attention: Attention) -> None:
    heads, width = attention.query.channels.shape
    stated = 1.0
    for node, port in attention.scales:
        power, old = 1 if node.op == "Mul" else -1, traced.floats(node.input(port))
        stated *= old.item() ** power
        new = np.full(old.shape, width ** (-power / 2 / len(attention.scales)), traced.dtype(node.input(port)))
        editor.set_constant(node, port, new)
    edits.mix_outputs(attention.query, np.tile(np.eye(width) * stated * np.sqrt(width), (heads, 1, 1)))
