"""Executing a decision: weights are indexed by the survivors, and every stated size becomes a count of survivors."""

from collections.abc import Sequence

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.coupling.cut import NodeCut
from planc.coupling.site import Site
from planc.coupling.slots import Axis
from planc.coupling.solver import Coupling
from planc.graph.edit import Editor
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.weights import Cut

BATCH_NORM_VARIANCE = 4


def rewrite(coupling: Coupling, keep: Array, *, zero: bool = False) -> Graph:
    """The graph without the units that `keep` leaves out. With `zero`, their weights become zeros instead."""
    editor = Editor(coupling.traced.graph)
    made: dict[object, str] = {}
    flushed = _flushed(coupling)
    for site in coupling.sites.values():
        cut = _NodeRewrite(editor, coupling, keep, site)
        cut.cut_weights(made, flushed, zero=zero)
        if not zero:
            cut.follow_sizes()
    return editor.finish()


def _multiplies(node: Node) -> bool:
    return has(node.op, Trait.LAYER | Trait.WEIGHS) or node.op == "BatchNormalization"


def _flushed(coupling: Coupling) -> set[str]:
    """The weights whose negligible values become zero. Not one that some reader would go on needing as it is."""
    graph = coupling.traced.graph
    multiplied, needed = set(), set()
    for node, site in coupling.sites.items():
        for port, name in enumerate([*node.inputs, *node.captures]):
            if port not in site.ports:
                needed.add(graph.source(name))
            elif _multiplies(node):
                multiplied.add(graph.source(name))
    return multiplied - needed


class _NodeRewrite(NodeCut):
    """What happens to every node, whatever its rule."""

    def __init__(self, editor: Editor, coupling: Coupling, keep: Array, site: Site) -> None:
        super().__init__(editor, coupling.traced, site.node, lambda axis: coupling.kept(axis, keep))
        self._site, self._tensors = site, coupling.tensors

    def cut_weights(self, made: dict[object, str], flushed: set[str], *, zero: bool) -> None:
        """`made` lets uses of one tensor that are cut alike go on sharing it."""
        node = self._node
        if zero and node.op.endswith("DequantizeLinear"):
            self._require_symmetric()
        for port, axes in self._site.ports.items():
            source = self._graph.source(node.inputs[port])
            if source not in self._graph.stored or (
                zero and (node.op, port) == ("BatchNormalization", BATCH_NORM_VARIANCE)
            ):
                continue
            if zero and not (_multiplies(node) or port == 0 or node.op == "Add"):
                continue
            masks, flush = self._masks(axes), source in flushed
            if masks or flush:
                key = (source, *((at, mask.tobytes()) for at, mask in masks.items()))
                if key not in made and (weight := self._graph.weight(source)):
                    made[key] = self._editor.constant(Cut(weight, masks, zero=zero, flush=flush), node.inputs[port])
                self._editor.set_input(node, port, made[key])

    def _require_symmetric(self) -> None:
        node = self._node
        points = self._traced.value(node.input(2)) if node.input(0) in self._graph.constants else None
        if points is not None and points.any() and self._masks(self._site.ports.get(0, ())):
            cause = 'has zero points, so the codes of "mode": "zero" would not stand for zero'
            raise InputError(node.label, cause, "Remove the channels instead, or zero them before quantizing.")

    def follow_sizes(self) -> None:
        node = self._node
        outputs = {name: self._masks(self._tensors.get(name, ())) for name in node.outputs}
        for name, masks in outputs.items():
            self._editor.resize(name, {at: int(mask.sum()) for at, mask in masks.items()})
        if self._site.edits and (any(outputs.values()) or any(map(self._masks, self._site.ports.values()))):
            for edit in self._site.edits:
                edit(self)
        elif has(node.op, Trait.MEASURES) and node.input(0) in self._graph.stored:
            # Else the whole original tensor would stay in the file, only to be measured.
            self._editor.replace_with_constant(node, np.asarray(self._traced.value(node.output)))

    def _masks(self, axes: Sequence[Axis]) -> dict[int, Array]:
        return {at: mask for at, axis in enumerate(axes) if (mask := self._kept(axis)) is not None}
