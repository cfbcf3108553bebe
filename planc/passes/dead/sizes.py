"""The shape of a tensor that is no longer computed, from that of one which still is."""

from collections.abc import Set

import numpy as np

from planc.base.arrays import Array
from planc.graph.edit import Editor
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced

Step = Array
"""Rows m, a and d, with a column for each axis: a size n becomes (n · m + a) // d."""


def shape_without(editor: Editor, traced: Traced, node: Node, alive: Set[str], stated: Array) -> str:
    """The shape of a node's output, with 1 on the `stated` axes. A node that cannot be seen through goes on running."""
    name, steps = node.output, [np.array([~stated, stated, np.ones_like(stated)], np.int64)]
    while name not in alive and (found := _step_back(traced, name, alive)):
        name, step = found
        if (steps[0][0] == 1).all():  # Then two roundings down are one.
            steps[0] = np.array([step[0], step[1] + steps[0][1] * step[2], step[2] * steps[0][2]])
        else:
            steps.insert(0, step)
    if not traced.graph.dynamic and name not in alive:
        return editor.constant(np.where(stated, 1, traced[node.output] or ()), f"{node.output}_shape")
    shape = editor.insert(node, "Shape", [name])
    for step in steps:
        for op, operand, neutral in zip(("Mul", "Add", "Div"), step, (1, 0, 1), strict=True):
            if (operand != neutral).any():
                shape = editor.insert(node, op, [shape, editor.constant(operand, f"{node.output}_{op.lower()}_by")])
    return shape


def can_be_sized(traced: Traced, node: Node) -> bool:
    return not traced.graph.dynamic or _step_back(traced, node.output, set()) is not None


def last_resort(traced: Traced, node: Node) -> str:
    """The tensor that a node's shape is taken from if nothing nearer is computed."""
    name = node.output
    while found := _step_back(traced, name, set()):
        name = found[0]
    return name


def _step_back(traced: Traced, name: str, alive: Set[str]) -> tuple[str, Step] | None:
    """An input of the tensor's node that has its rank, and how the sizes follow from those of that input."""
    node, after = traced.graph.producer.get(name), traced[name] or ()
    if node is None or (name != node.output and node.op != "Split") or not traced.size(name):
        return None
    sources = [read for read in node.inputs if read and read not in traced.known and traced.rank(read) == len(after)]
    step = np.array([[1], [0], [1]]).repeat(len(after), axis=1)

    def fix(*axes: int) -> None:
        for axis in axes:
            step[:2, axis] = 0, after[axis]

    if has(node.op, Trait.POINTWISE):
        sources = [read for read in sources if traced[read] == after]
        if len(sources) > 1 and 1 in after[2:]:  # One of them may be a gate, which only at this size is as large.
            return None
    elif node.op == "Concat" and node.get("axis") % len(after) == 1 and len(after) > 3:
        fix(1)
    elif sources != node.inputs[:1] or not traced.size(sources[0]):
        return None
    elif len(after) > 3 and _picks_channels(traced, node):
        fix(1)
    elif has(node.op, Trait.MULTIPLIES) and not node.get("transA"):
        fix(-1)
    elif has(node.op, Trait.POOLS_ALL):
        fix(*range(2, len(after)))
    elif (spatial := _spatial_step(traced, node)) is not None:
        step[:, 2:] = spatial
        fix(1)
    elif not has(node.op, Trait.NORMALIZES):
        return None
    return (max(sources, key=alive.__contains__), step) if sources else None


def _picks_channels(traced: Traced, node: Node) -> bool:
    if node.op == "Slice":
        return node.integers("axes", traced.value(node.input(3))) == [1]
    return node.op == "Split" and node.get("axis") == 1


def _spatial_step(traced: Traced, node: Node) -> Step | None:
    before, after = (np.array(traced[name] or (), np.int64)[2:] for name in (node.input(0), node.output))
    ones = np.ones_like(before)
    strides = np.array(node.get("strides", ones))
    if has(node.op, Trait.RESAMPLES):
        given = node.inputs[-1]
        scales = traced.value(given) if traced.is_constant(given) and traced.dtype(given).kind == "f" else None
        whole = scales is not None and np.array_equal(scales, [1, 1, *(after // before)])
        return np.array([after // before, 0 * ones, ones]) if whole else None
    if node.op == "ConvTranspose":
        return None if node.get("output_shape") else np.array([strides, after - before * strides, ones])
    if node.op != "Conv" and not has(node.op, Trait.POOLS_WINDOWS):
        return None
    if node.get("auto_pad", "").startswith("SAME"):
        return np.array([ones, strides - 1, strides])
    kernel = np.array(node.get("kernel_shape") or (traced[node.input(1)] or ())[2:])
    reach = (kernel - 1) * node.get("dilations", ones) + 1
    pads = np.reshape(node.get("pads", [*0 * ones, *0 * ones]), (2, -1)).sum(axis=0)
    if node.get("ceil_mode") and (pads.any() or (reach < strides).any()):  # A last window may then be dropped.
        return None
    return np.array([ones, pads - reach + strides + node.get("ceil_mode", 0) * (strides - 1), strides])
