"""Positions that no output reads. A transformer that classifies its first token needs its last layers for that alone.

The Gather or Slice that picks the token moves up past every node that treats each position alone, which is exact.
"""

import numpy as np

from planc.base.notes import note
from planc.graph.edit import Editor
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.picks import constant_axes, picked_axis
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, Section


def decide(context: Context, state: CompilationState) -> Section:
    return {}  # The plan alone says whether work is to be saved.


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not context.plan.saves_work or (hoisted := hoist_readouts(state.model)) is state.model:
        return state
    note("The last layers now run only on the positions that the output reads.")
    return state.exactly(hoisted)


def hoist_readouts(traced: Traced) -> Traced:
    """The same `traced` if no matrix product would be spared."""
    editor, taken = None, set[Node]()
    for pick in reversed(traced.graph.nodes):
        if pick in taken or (axis := picked_axis(traced, pick)) is None:
            continue
        region = _feeding_only(traced, pick, axis)
        if any(node.op == "MatMul" for node in region):
            _hoist(editor := editor or Editor(traced.graph), traced, pick, axis, region)
            taken |= region
    return trace(editor.finish(), traced.sizes) if editor else traced


def _feeding_only(traced: Traced, pick: Node, axis: int) -> set[Node]:
    """The nodes whose results reach nothing but `pick`, and that could do without the other positions."""
    graph, region, pending = traced.graph, set[Node](), [pick.input(0)]
    length = (traced[pick.input(0)] or ())[axis]
    # A node is looked at again for each reader that joins, and joins itself after the last.
    while pending:
        if (
            (node := graph.producer.get(name := pending.pop()))
            and node.output == name
            and node not in region
            and node.output not in traced.known
            and node.output not in graph.outputs
            and not any(node.outputs[1:])
            and all(user is pick or user in region for user in graph.users[node.output])
            and all(map(traced.size, node.reads))
            and _length(traced, node.output, axis) == length
            and _treats_positions_alone(traced, node, axis)
        ):
            region.add(node)
            pending += (node.inputs[port] for port in _ports_along(traced, node, axis))
    return region


def _treats_positions_alone(traced: Traced, node: Node, axis: int) -> bool:
    rank = traced.rank(node.output)
    if node.op == "MatMul":
        return traced.rank(node.input(1)) == 2 and traced.is_constant(node.input(1))
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return int(node.get("axis", -1)) % rank - rank > axis
    if node.op == "ReduceMean":
        return bool(node.get("keepdims", 1)) and {each % rank for each in constant_axes(traced, node, 1)} == {rank - 1}
    if node.op == "Dropout":
        return not node.input(2) or (traced.is_constant(node.input(2)) and not traced.floats(node.input(2)).any())
    return has(node.op, Trait.POINTWISE)


def _length(traced: Traced, name: str, axis: int) -> int:
    return (traced[name] or ())[axis] if traced.rank(name) >= -axis else 1


def _ports_along(traced: Traced, node: Node, axis: int) -> list[int]:
    """The inputs that have the positions, as opposed to being broadcast over them."""
    inputs = node.inputs[:1] if node.op == "MatMul" else node.inputs
    return [port for port, name in enumerate(inputs) if _length(traced, name, axis) > 1]


def _hoist(editor: Editor, traced: Traced, pick: Node, axis: int, region: set[Node]) -> None:
    inside, narrowed = {node.output for node in region}, dict[str, str]()
    count = (traced.size(pick.output) or 0) * _length(traced, pick.input(0), axis) // (traced.size(pick.input(0)) or 1)
    for node in sorted(region, key=lambda node: node.index):
        for port in _ports_along(traced, node, axis):
            if (name := editor.input(node, port)) not in inside:
                if name not in narrowed:
                    narrowed[name] = _narrow(editor, traced, pick, node, name, axis + traced.rank(node.inputs[port]))
                editor.set_input(node, port, narrowed[name])
        editor.resize(node.output, {axis + traced.rank(node.output): count})
    if pick.op == "Gather":
        editor.set_constant(pick, 1, np.arange(count).reshape(traced[pick.input(1)] or ()))
    else:
        editor.replace(pick, "Identity", pick.inputs[:1])


def _narrow(editor: Editor, traced: Traced, pick: Node, before: Node, name: str, axis: int) -> str:
    """The picked positions of a tensor, which keeps its rank."""

    def vector(port: int) -> str:
        return editor.constant(np.asarray(traced.value(pick.input(port)), np.int64).ravel(), f"{name}_picked{port}")

    if pick.op == "Gather":
        return editor.insert(before, "Gather", [name, vector(1)], axis=axis)
    if len(pick.inputs) == 1:
        return editor.insert(before, "Slice", [name], **{**pick.attributes, "axes": [axis]})
    axes = editor.constant(np.array([axis], np.int64), f"{name}_picked_axis")
    return editor.insert(before, "Slice", [name, vector(1), vector(2), axes, *([vector(4)] if pick.input(4) else [])])
