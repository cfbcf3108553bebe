"""The stretch of a graph over which the number of tokens is free, and the places in it where that can change.

From a tensor of [samples, tokens, channels], the tokens are followed node by node, for as long as each treats them all
alike. Wherever they all pass through one such tensor, they can be merged, or spread back to their positions.
"""

from dataclasses import dataclass, field

import numpy as np

from planc.base.memo import memoize
from planc.graph.layers import Layer, find_layers
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.passes.tokens.axes import (
    COLUMNS,
    ROWS,
    Layout,
    PositionalError,
    leading_picked,
    output_layout,
    require,
    softmax_axes,
    spans,
)
from planc.passes.tokens.masks import Masks

MIN_TOKENS = 4
"""At a smaller size, an axis of tokens cannot be told from one that is broadcast."""
MASK_PORT = 3


@dataclass
class Span:
    """The nodes from one tensor that holds all the tokens to the next."""

    start: str
    nodes: list[Node] = field(default_factory=list)
    attention: list[Node] = field(default_factory=list)
    """Each Softmax over the tokens, or Attention."""
    masks: dict[Node, str] = field(default_factory=dict)
    """The nodes that hide padding, with the scores that each takes."""
    layers: list[Layer] = field(default_factory=list)
    """Those that run on every token."""


@dataclass
class Stream:
    length: int
    layouts: dict[str, Layout]
    spans: list[Span] = field(default_factory=list)
    end: str | None = None
    """The tensor that must have every position again. None if only leading tokens are read."""
    leading: int = 1
    """How many tokens at the front are never merged."""
    padding: str | None = None
    obstacle: Node | None = None

    @property
    def depth(self) -> int:
        return sum(len(span.attention) for span in self.spans)


def find_stream(traced: Traced) -> Stream | None:
    """The one with the most attention, or else the one that is stopped nearest to some."""
    return memoize(traced, "stream", lambda: _longest(traced))


def _longest(traced: Traced) -> Stream | None:
    graph, found, seen = traced.graph, [], set[str]()
    layers = {layer.node: layer for layer in find_layers(traced)}
    if not any(node.op in ("Softmax", "Attention") for node in graph.nodes):
        return None
    for name in (*(spec.name for spec in graph.inputs), *(node.output for node in graph.nodes)):
        shape = traced[name] or ()
        fits = len(shape) == 3 and traced.size(name) and shape[1] >= MIN_TOKENS and traced.dtype(name) == np.float32
        if fits and name not in seen and name not in traced.known:
            found.append(stream := _Walk(traced, layers, name).run())
            seen.update(node.output for span in stream.spans for node in span.nodes)
    return max(found, key=lambda stream: (stream.depth, len(stream.layouts)), default=None)


class _Walk:
    def __init__(self, traced: Traced, layers: dict[Node, Layer], start: str) -> None:
        self._traced, self._layers, self._span = traced, layers, Span(start)
        self._samples, length, _ = traced[start] or ()
        self._stream = Stream(length, {start: (ROWS,)})
        self._masks = Masks(traced, self._samples, length)
        self._weights: set[str] = set()
        """What comes of a Softmax over the tokens. Only that may sum them up."""

    def run(self) -> Stream:
        graph, stream, start = self._traced.graph, self._stream, self._span.start
        unread = {start: self._readers(start)}
        for node in graph.nodes[graph.producer[start].index + 1 if start in graph.producer else 0 :]:
            if self._span.start in graph.outputs or not unread:
                break
            if not any(node in unread.get(name, ()) for name in node.reads):
                continue
            try:
                layout = self._step(node)
                made = list(filter(None, node.outputs)) if layout else []
                unread = {name: left for name, readers in unread.items() if (left := readers - {node})}
                is_whole = not unread and len(made) == 1 and layout == (ROWS,) and self._is_plain(made[0])
                require(is_whole or not set(made) & set(graph.outputs))
            except PositionalError:
                stream.obstacle = node
                break
            stream.layouts |= dict.fromkeys(made, layout)
            unread |= {name: readers for name in made if (readers := self._readers(name))}
            self._span.nodes.append(node)
            if is_whole or not unread:
                stream.spans.append(self._span)
                stream.padding, self._span = self._masks.padding, Span(made[0] if is_whole else "")
        stream.end = self._span.start or None
        return stream

    def _readers(self, name: str) -> set[Node]:
        return {user for user in self._traced.graph.users[name] if user.output not in self._traced.known}

    def _is_plain(self, name: str) -> bool:
        traced = self._traced
        return (traced[name] or ())[:-1] == (self._samples, self._stream.length) and traced.dtype(name) == np.float32

    def _step(self, node: Node) -> Layout:
        traced, layouts = self._traced, self._stream.layouts
        require(all(map(traced.size, (*node.reads, node.output))) and not traced.control.scopes.get(node))
        own = layouts.get(node.input(0), ())
        if picked := leading_picked(traced, node, own):
            self._stream.leading = max(self._stream.leading, picked)
            return ()
        if node.op == "Attention":
            return self._fused_attention(node)
        if node.op == "Softmax" and own[-1] == COLUMNS and softmax_axes(traced, node) == [COLUMNS.axis]:
            shape = traced[node.output] or ()
            require(shape[-1] == self._stream.length and len(shape) in (3, 4) and shape[0] % self._samples == 0)
            self._span.attention.append(node)
            self._weights.add(node.output)
            return own
        if node.op == "MatMul" and node.input(0) in self._weights:
            require(own[-1] == COLUMNS and layouts.get(node.input(1)) == (ROWS,))
            return own[:-1]
        if node.op in ("Add", "Where") and (scores := self._masked_scores(node)):
            self._span.masks[node] = scores
            return layouts[scores]
        layout = output_layout(traced, node, layouts, self._stream.length)
        if node.op == "Reshape":  # Its target will get a -1 for an axis that the tokens share, and can have only one.
            target, shape = traced.value(node.input(1)), traced[node.output] or ()
            shared = [each.axis for each in layout if shape[each.axis] != self._stream.length]
            require(target is not None and (not shared or (len(layout) == 1 and -1 not in np.delete(target, shared))))
        if self._weights.intersection(node.reads) and has(node.op, Trait.POINTWISE | Trait.RESHAPES):
            self._weights.add(node.output)
        if node in self._layers:
            self._span.layers.append(self._layers[node])
        return layout

    def _masked_scores(self, node: Node) -> str | None:
        layouts = self._stream.layouts
        scores, *more = [name for name in node.reads if name in layouts]
        others = [name for name in node.reads if name != scores]
        if more or layouts[scores][-1] != COLUMNS or not any(spans(self._traced, n, layouts[scores]) for n in others):
            return None
        require(scores not in self._weights and self._traced[scores] == self._traced[node.output])
        operands = [np.zeros((), np.float32) if name == scores else self._masks.value(name) for name in node.inputs]
        self._masks.check(np.where(*operands) if node.op == "Where" else np.add(*operands))
        return scores

    def _fused_attention(self, node: Node) -> Layout:
        require(all(self._stream.layouts.get(name) == (ROWS,) for name in node.inputs[:MASK_PORT]))
        require(not node.get("is_causal") and not any(node.inputs[MASK_PORT + 1 :]) and not any(node.outputs[1:]))
        if node.input(MASK_PORT):
            mask = self._masks.value(node.input(MASK_PORT))
            self._masks.check(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
        self._span.attention.append(node)
        return (ROWS,)
