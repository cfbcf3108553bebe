"""Where the tokens lie in a node's outputs, for the operators that treat all tokens alike, however many there are."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from planc.graph.evaluate import slice_bounds
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.picks import constant_axes
from planc.graph.trace import Traced

FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13
MAX_LEADING = 4
"""A node may pick this many tokens from the front, such as a class token. Those are never merged."""


@dataclass(frozen=True, order=True)
class TokenAxis:
    axis: int
    """Counted from the end, as broadcasting does."""
    step: int = 1
    """From one token to the next, where the axis holds something else too."""


Layout = tuple[TokenAxis, ...]
"""Attention scores have two such axes."""
ROWS, COLUMNS = TokenAxis(-2), TokenAxis(-1)


class PositionalError(Exception):
    """A node tells tokens apart by their positions, or may do so."""


def require(condition: object) -> None:
    if not condition:
        raise PositionalError


def output_layout(traced: Traced, node: Node, layouts: Mapping[str, Layout], length: int) -> Layout:
    """Attention and the picking of leading tokens are left to the caller."""
    own, rank = layouts.get(node.input(0), ()), traced.rank(node.input(0))
    if has(node.op, Trait.POINTWISE) or (node.op == "CastLike" and own):
        return _pointwise(traced, node, layouts)
    if has(node.op, Trait.MULTIPLIES):
        return _product(traced, node, layouts)
    require(own and not any(name in layouts for name in node.reads[1:]))
    if has(node.op, Trait.RESHAPES):
        require(node.op != "Squeeze" or constant_axes(traced, node, 1))
        return tuple(_reshaped(traced, node, each, length) for each in own)
    if node.op == "Transpose":
        order = node.get("perm") or list(range(rank))[::-1]
        return tuple(sorted(TokenAxis(order.index(each.axis + rank) - rank, each.step) for each in own))
    touched = [axis % rank - rank for axis in _touched_axes(traced, node)]
    require(touched and not any(each.axis in touched for each in own))
    lost = rank - traced.rank(node.output)
    return tuple(TokenAxis(each.axis + lost * (each.axis < touched[0]), each.step) for each in own)


def leading_picked(traced: Traced, node: Node, layout: Layout) -> int:
    """How many tokens from the front a node needs, if it takes only those. Else 0."""
    if node.op not in ("Gather", "Slice") or layout != (ROWS,) or not all(map(traced.is_constant, node.reads[1:])):
        return 0
    rank, operands = traced.rank(node.input(0)), [traced.value(name) for name in node.inputs[1:]]
    if [axis % rank - rank for axis in _touched_axes(traced, node)] != [ROWS.axis]:
        return 0
    if node.op == "Gather":
        first, stop = int(np.min(traced.floats(node.input(1)))), int(np.max(traced.floats(node.input(1)))) + 1
    else:
        [(_, bounds)] = slice_bounds(node, operands)
        first, stop = bounds.start, bounds.stop * (bounds.step > 0)
    return stop if 0 <= first < stop <= MAX_LEADING else 0


def softmax_axes(traced: Traced, node: Node) -> list[int]:
    rank = traced.rank(node.input(0))
    if traced.graph.opset >= FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS:
        return [node.get("axis", -1) % rank - rank]
    return list(range(node.get("axis", 1) % rank - rank, 0))


def spans(traced: Traced, name: str, layout: Layout) -> bool:
    """Whether a tensor has entries of its own for the tokens that it is broadcast against."""
    return any(traced.rank(name) >= -each.axis and (traced[name] or ())[each.axis] != 1 for each in layout)


def _pointwise(traced: Traced, node: Node, layouts: Mapping[str, Layout]) -> Layout:
    reads = node.reads[:1] if node.op == "CastLike" else node.reads
    found = {layouts[name] for name in reads if name in layouts}
    require(len(found) == 1)
    [layout] = found
    require(not any(spans(traced, name, layout) for name in reads if name not in layouts))
    return layout


def _product(traced: Traced, node: Node, layouts: Mapping[str, Layout]) -> Layout:
    left, right = (layouts.get(node.input(port), ()) for port in (0, 1))
    require(min(traced.rank(node.input(port)) for port in (0, 1)) >= 2 and not node.get("transA"))
    if not right and traced.rank(node.input(1)) == 2:
        require(left and left[-1].axis < -1 and not spans(traced, node.input(2), left))
        return left
    require(node.op == "MatMul" and left in ((), (ROWS,)) and right in ((), (COLUMNS,)))
    return left + right


def _reshaped(traced: Traced, node: Node, old: TokenAxis, length: int) -> TokenAxis:
    before, after = traced[node.input(0)] or (), traced[node.output] or ()
    stride = old.step * prod(before[len(before) + old.axis + 1 :])
    for axis in range(-len(after), 0):
        inner = prod(after[len(after) + axis + 1 :])
        if stride % inner == 0 and inner * after[axis] % (stride * length) == 0:
            return TokenAxis(axis, stride // inner)
    raise PositionalError


def _touched_axes(traced: Traced, node: Node) -> list[int]:
    """Along which a node picks, sums or normalises. Empty for any other node."""
    rank = traced.rank(node.input(0))
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return list(range(node.get("axis", -1) % rank, rank))
    if node.op in ("ReduceMean", "ReduceSum", "ReduceL2") and node.get("keepdims", 1):
        return constant_axes(traced, node, 1)
    if node.op == "Softmax":
        return softmax_axes(traced, node)
    if node.op in ("Gather", "Split"):
        return [node.get("axis", 0)]
    return constant_axes(traced, node, 3) if node.op == "Slice" else []
