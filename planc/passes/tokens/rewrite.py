"""Putting merges into a stream, and fitting what follows them to fewer tokens."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil

import numpy as np

from planc.graph.edit import Editor
from planc.graph.model import Node
from planc.graph.trace import Traced, trace
from planc.passes.positions.resampling import has_dynamic_sides
from planc.passes.tokens.axes import COLUMNS, ROWS
from planc.passes.tokens.merging import MIN_KEPT, Sequences, attention_bias, merge
from planc.passes.tokens.nodes import Nodes, Operand
from planc.passes.tokens.stream import MASK_PORT, Span, Stream


def with_merges(traced: Traced, stream: Stream, shares: Mapping[int, float], confirmed_length: int | None) -> Traced:
    """`shares` of the tokens stay at the start of the spans of these numbers.

    Each merge keeps at least as many tokens as it does of a sequence of `confirmed_length`.
    """
    editor, first, min_count = Editor(traced.graph), min(shares), confirmed_length or 0
    if stream.end is None:
        # The attention that guides the first merge is rewritten too: an optimizer would fuse its weights away.
        first = max((at for at, span in enumerate(stream.spans[:first]) if span.attention), default=first)
    tokens: Sequences | None = None
    guide: Node | None = None
    bias: str | None = None
    for at, span in enumerate(stream.spans[first:], first):
        op = Nodes(editor, span.nodes[0])
        tokens = tokens or _unmerged(op, traced, stream, span.start)
        if at in shares:
            arriving = replace(tokens, values=span.start, width=(traced[span.start] or ())[-1])
            attention = _class_attention(op, traced, stream, guide, bias) if guide and bias else None
            min_count = max(ceil(np.float32(min_count) * np.float32(shares[at])), MIN_KEPT)  # As the graph rounds.
            tokens = merge(
                op, arriving, shares[at], min_count, stream.leading, attention, tracked=stream.end is not None
            )
            guide = bias = None
            _read_instead(editor, span, tokens.values)
        if span.attention:
            bias = bias or attention_bias(op, tokens.sizes)
            _weigh(editor, traced, span, bias)
            guide = span.attention[-1] if stream.end is None else None
        for node in span.nodes:
            if node.op == "Reshape" and at >= min(shares):
                _retarget(editor, traced, stream, node, tokens.length)
    if stream.end and tokens and tokens.homes:
        producer = traced.graph.producer[stream.end]
        op, merged = Nodes(editor, producer, after=True), editor.rename_output(producer)
        op("Identity", *op.rows(merged, (traced[stream.end] or ())[-1], tokens.homes), output=stream.end)
    editor.forget_shapes()
    return trace(editor.finish(), traced.sizes)


def _unmerged(op: Nodes, traced: Traced, stream: Stream, values: str) -> Sequences:
    length = op.size(values, 1) if has_dynamic_sides(traced.graph) else float(stream.length)
    if stream.padding:
        sizes = op.floats(stream.padding)
    else:
        sizes = op("Expand", 1.0, op("Slice", op("Shape", values), [0], [2]))
    return Sequences(values, (traced[values] or ())[-1], sizes, length)


def _read_instead(editor: Editor, span: Span, merged: str) -> None:
    """Nodes that only measure the old tensor keep it: what they tell may be needed where all positions are back."""
    for node in span.nodes:
        for port in (port for port, name in enumerate(node.inputs) if name == span.start):
            editor.set_input(node, port, merged)


def _class_attention(op: Nodes, traced: Traced, stream: Stream, node: Node, bias: str) -> str | None:
    """[samples, tokens], summed over the heads. None where those have no axis of their own."""
    if traced.rank(node.input(0)) != 4:
        return None
    if node.op == "Softmax":
        if stream.layouts[node.output] != (ROWS, COLUMNS):
            return None
        weights = op("Gather", node.output, [0], axis=2)
    else:  # The fused operator keeps its weights to itself, so their first row is computed again.
        (_, heads, _, width), (_, key_heads, _, _) = (traced[name] or () for name in node.inputs[:2])
        if heads != key_heads:
            return None
        query = op("Mul", op("Gather", node.input(0), [0], axis=2), float(node.get("scale", width**-0.5)))
        scores = op("MatMul", node.input(1), op("Reshape", query, [0, 0, -1, 1]))
        weights = op("Softmax", op("Add", op("Reshape", scores, [0, 0, 1, -1]), bias), axis=3)
    return op("Flatten", op.sum(weights, 1))


def _weigh(editor: Editor, traced: Traced, span: Span, bias: str) -> None:
    """The sizes take the place of the padding mask."""
    for node, scores in span.masks.items():
        editor.replace(node, "Identity", [scores])
    for node in span.attention:
        op, shape = Nodes(editor, node), traced[node.input(0)] or ()
        if node.op == "Attention":  # ONNX Runtime does not broadcast its mask over the queries.
            editor.set_input(node, MASK_PORT, op("Expand", bias, op("Shape", op("Transpose", bias, perm=[0, 1, 3, 2]))))
        elif len(shape) == 4:
            editor.set_input(node, 0, op("Add", node.input(0), bias))
        else:  # The heads lie beside the samples.
            by_head = op("Expand", bias, [1, shape[0] // (traced[span.start] or ())[0], 1, 1])
            editor.set_input(node, 0, op("Add", node.input(0), op.as_row(op("Flatten", by_head, axis=2))))


def _retarget(editor: Editor, traced: Traced, stream: Stream, node: Node, length: Operand) -> None:
    """A Reshape's target may be a constant, or come from the shape of a tensor that had all the tokens."""
    op, before, after = Nodes(editor, node), traced[node.input(0)] or (), traced[node.output] or ()
    axes = [len(after) + each.axis for each in stream.layouts[node.output]]
    stays = [len(before) + each.axis for each in stream.layouts[node.input(0)]] == axes == [1]
    if stays and before[:2] == after[:2] and after[1] == stream.length:
        editor.set_constant(node, 1, np.array([0, 0, *after[2:]], np.int64))
        editor.set_attribute(node, "allowzero", None)
        return
    # An axis that holds more than the tokens is left for Reshape to work out.
    size = op.listed(length) if all(after[axis] == stream.length for axis in axes) else [-1]
    is_tokens = editor.constant(np.isin(np.arange(len(after)), axes), f"{node.output}_tokens")
    editor.set_input(node, 1, op("Where", is_tokens, size, node.input(1)))
