"""Shrinking a map inside the graph, and resampling it back where its old size is needed."""

from dataclasses import replace

import numpy as np

from planc.base.arrays import Array
from planc.formats.cuts import Resampling
from planc.graph.edit import Editor
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced, trace
from planc.passes.opsets import at_opset
from planc.passes.positions.reach import PLANES, Map, Reach, Resizing, find_reach, map_size

PER_MILLE = 1000
FIRST_OPSET_WITH_OPTIONAL_SCALES = 13
Sizes = Array | str
"""Height and width: known now, or a tensor that holds them at run time."""


def has_dynamic_sides(graph: Graph) -> bool:
    """Return whether an input has a dynamic axis other than the batch."""
    return bool(graph.unranked) or any(isinstance(size, str) for spec in graph.inputs for size in spec.shape[1:])


def size_step(reach: Reach) -> Array:
    """Maps that were halved and doubled again meet their like only if the first map's size is a multiple of this."""
    doubled = (each.steps for each in reach.maps.values() if each.steps and np.max(each.steps[-1].times) > 1)
    halved = [np.prod([np.broadcast_to(step.over, 2) for step in steps], axis=0) for steps in doubled]
    largest: Array = np.max([np.ones(2, np.int64), *halved], axis=0)
    return largest


def new_size(old: Array, cut: Resampling, reach: Reach) -> Array:
    for step in _shrinking(cut, reach):
        old = step(old)
    return old


def shrink(model: Traced, cut: Resampling) -> Traced | None:
    model = at_opset(model, FIRST_OPSET_WITH_OPTIONAL_SCALES)
    reach = find_reach(model, cut.at, cut.until) if model.rank(cut.at) == 4 else None
    if reach is None:
        return None
    graph = _resample(model, cut, reach)
    if shape_nodes := _find_stale_shape_nodes(model, graph, reach):
        restored = sorted([*reach.restored, *((node, 0) for node in shape_nodes)], key=lambda use: use[0].index)
        graph = _resample(model, cut, replace(reach, restored=restored))
    return trace(graph, model.sizes)


def _find_stale_shape_nodes(original: Traced, resampled: Graph, reach: Reach) -> set[Node]:
    """Return the Shape nodes that read a smaller map, and thereby size a tensor that must keep its original shape.

    One example is the Reshape that turns the tokens of an attention block back into a map.
    """
    graph = original.graph
    shape_nodes = {node for node in graph.nodes if has(node.op, Trait.MEASURES) and node.input(0) in reach.maps}
    if not shape_nodes:
        return set()
    traced, stale = Traced(resampled, original.sizes), set()
    sources: dict[str, set[Node]] = {node.output: {node} for node in shape_nodes}
    for node in graph.nodes:
        if node in shape_nodes or not (found := set().union(*(sources.get(name, ()) for name in node.reads))):
            continue
        is_kept = node.output in resampled.producer and node.output not in reach.maps
        if is_kept and original.size(node.output) and traced[node.output] != original[node.output]:
            stale |= found
        elif node.output in original.known:
            sources |= dict.fromkeys(node.outputs, found)
    return stale


def _resample(traced: Traced, cut: Resampling, reach: Reach) -> Graph:
    graph, writer = traced.graph, _Writer(traced)
    editor = writer.editor
    readers = [user for user in graph.users[cut.at] if not has(user.op, Trait.MEASURES)]
    first, source = readers[0], cut.at
    old = writer.sizes_of(first, cut.at)
    new = writer.reduce_sizes(first, old, _shrinking(cut, reach), cut.confirmed_size)
    only_crops = cut.crop == cut.height == cut.width
    crop_limit = cut.confirmed_size if cut.crop < 1 else None
    kept = new if only_crops else writer.reduce_sizes(first, old, [_share(cut.crop, 1)], crop_limit)
    if cut.crop < 1:
        source = writer.centre(first, source, old, kept)
    if kept is not new:
        source = writer.resize(first, source, Map(), new)
    for reader in readers:
        for port in (port for port, name in enumerate(reader.inputs) if name == cut.at):
            editor.set_input(reader, port, source)

    def restored(before: Node, name: str, shrunk: str) -> str:
        return writer.resize(before, shrunk, reach.maps[name], writer.resized(before, old, reach.maps[name].steps))

    made = {cut.at: cut.at}
    for node, port in reach.restored:
        name = node.inputs[port]
        made[name] = made.get(name) or restored(node, name, name)
        editor.set_input(node, port, made[name])
    for node, step in reach.stated.items():
        writer.restate(node, reach.maps[node.input(0)], step)
    for name in (name for name in graph.outputs if name in reach.maps and name != cut.at):
        maker = graph.producer[name]
        shrunk = editor.rename_output(maker, maker.outputs.index(name))
        editor.reroute(name, shrunk)
        writer.behind = True
        editor.insert_after(maker, "Identity", [restored(maker, name, shrunk)], name)
    editor.forget_shapes()
    return editor.finish()


def _shrinking(cut: Resampling, reach: Reach) -> list[Resizing]:
    step = size_step(reach)
    return [_share(np.array([cut.height, cut.width]), step), Resizing(step)]


def _share(share: Array | float, step: Array | int) -> Resizing:
    """To the nearest number of steps."""
    over = PER_MILLE * step
    return Resizing(np.round(np.multiply(share, PER_MILLE)).astype(np.int64), over // 2, over)


class _Writer:
    def __init__(self, traced: Traced) -> None:
        self.editor, self._traced = Editor(traced.graph), traced
        self.behind = False
        """Whether new nodes go behind the node that is named, and not before it."""

    def sizes_of(self, node: Node, name: str) -> Sizes:
        if has_dynamic_sides(self._traced.graph):
            return self._axes_of(node, name, PLANES)
        return map_size(self._traced, name)

    def reduce_sizes(
        self, node: Node, sizes: Sizes, steps: list[Resizing], confirmed_size: tuple[int, int] | None
    ) -> Sizes:
        """Apply `steps` to `sizes`, but stop at their result for `confirmed_size`, and never enlarge a map."""
        reduced = self.resized(node, sizes, steps)
        if confirmed_size is None or isinstance(sizes, np.ndarray):
            return reduced
        min_sizes = self.resized(node, np.array(confirmed_size), steps)
        return self._add(node, "Min", self._add(node, "Max", reduced, min_sizes), sizes)

    def resized(self, node: Node, sizes: Sizes, steps: list[Resizing] | tuple[Resizing, ...]) -> Sizes:
        for step in steps:
            if isinstance(sizes, np.ndarray):
                sizes = np.maximum(step(sizes), 1)
                continue
            for op, operand, neutral in (("Mul", step.times, 1), ("Add", step.plus, 0), ("Div", step.over, 1)):
                if np.any(operand != neutral):
                    sizes = self._add(node, op, sizes, np.asarray(operand))
            if np.any(step.over != 1):
                sizes = self._add(node, "Max", sizes, np.array(1))
        return sizes

    def centre(self, node: Node, name: str, old: Sizes, kept: Sizes) -> str:
        if isinstance(old, np.ndarray) and isinstance(kept, np.ndarray):
            return self._add(node, "Slice", name, (old - kept) // 2, (old + kept) // 2, np.array([2, 3]))
        starts, ends = (self._add(node, "Div", self._add(node, op, old, kept), np.array(2)) for op in ("Sub", "Add"))
        return self._add(node, "Slice", name, starts, ends, np.array([2, 3]))

    def resize(self, node: Node, name: str, layout: Map, sizes: Sizes) -> str:
        rank = self._traced.rank(name) or 4
        order = np.arange(rank)
        order[list(layout.axes)] = rank, rank + 1
        joined = self._add(node, "Concat", self._add(node, "Shape", name), sizes, axis=0)
        return self._add(node, "Resize", name, "", "", self._add(node, "Gather", joined, order), mode="linear")

    def restate(self, node: Node, source: Map, step: Resizing) -> None:
        """Replace the height and width that a Reshape or a Resize states by `step` of its input's."""
        if node.op == "Reshape":
            leading = self._add(node, "Gather", node.input(1), np.arange(self._traced.rank(node.output) - 2))
            own = self.resized(node, self._axes_of(node, node.input(0), source.axes), [step])
            self.editor.set_input(node, 1, self._add(node, "Concat", leading, own, axis=0))
            return
        scales = np.array([1, 1, *np.broadcast_to(step.times, 2)], np.float32)
        self.editor.set_input(node, 2, self.editor.constant(scales, f"{node.output}_scales"))
        self.editor.set_input(node, 3, "")
        for key in ("axes", "keep_aspect_ratio_policy"):
            self.editor.set_attribute(node, key, None)

    def _axes_of(self, node: Node, name: str, axes: tuple[int, int]) -> str:
        return self._add(node, "Gather", self._add(node, "Shape", name), np.array(axes))

    def _add(self, node: Node, op: str, *operands: Sizes, **attributes: int | str) -> str:
        hint = f"{node.output}_{op.lower()}_by"
        names = [
            each if isinstance(each, str) else self.editor.constant(each.astype(np.int64), hint) for each in operands
        ]
        if self.behind:
            return self.editor.insert_after(node, op, names, None, **attributes)
        return self.editor.insert(node, op, names, **attributes)
