"""A classifier's output with one unit zeroed, for each unit of a group, without a whole forward pass for each.

What precedes the group runs once. A layer that reads the group directly is not run again: its output is updated by the
unit's contribution. Samples on which a unit is zero anyway are skipped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from planc.base.arrays import Array
from planc.coupling.groups import Group
from planc.coupling.solver import FIXED, Coupling
from planc.graph.layers import Layer
from planc.graph.model import Graph, Node
from planc.graph.parts import open_part
from planc.graph.save import open_session
from planc.graph.trace import UNKNOWN, TensorType, with_outputs
from planc.graph.weights import along
from planc.passes.channels.masking import masked_channels
from planc.runtime.session import Feeds, RunError, Session

NO_UNIT = FIXED - 1
SLICED = ("planc/data/", "planc/weight/")
"""Inputs whose size depends on the unit."""


@dataclass(frozen=True, eq=False)
class Reader:
    """An input of a node that sums over the group's channels."""

    node: Node
    port: int
    axis: int
    units: Array
    layer: Layer | None = None
    """Set where the node's output can be updated."""

    @property
    def tensor(self) -> str:
        return self.node.inputs[self.port]

    def own(self, role: str) -> str:
        return f"planc/{role}/{self.node.index}/{self.port}/{self.axis}"


class Ablation:
    def __init__(self, coupling: Coupling, keep: Array, group: Group, watched: list[str]) -> None:
        """`keep` masks what earlier groups have lost. `forward` also returns the tensors in `watched`."""
        self.group, self.traced, self.unit_count = group, coupling.traced, coupling.unit_count
        self.graph = graph = Graph(
            masked_channels(coupling, keep).proto(), self.traced.graph.store, self.traced.graph.place
        )
        self.output = graph.outputs[0]
        self.readers = _readers(coupling, graph, group)
        self._updated = {reader: reader.layer for reader in self.readers if reader.layer}
        self._weights = {
            reader: self.traced.floats(layer.weight, self.traced.dtype(layer.weight).type)
            for reader, layer in self._updated.items()
        }
        self._nodes, self._cached = self._rest_of_graph()
        self._inputs = [
            *self._cached,
            *(one.tensor for one in self.readers),
            *(one.node.output for one in self._updated),
        ]
        given = {spec.name for spec in graph.inputs}
        model = with_outputs(graph.proto, [name for name in (*self._inputs, *watched) if name not in given])
        self.whole = open_session(model, graph.store, place=graph.place)
        self._rest: Session | None = None
        self._separable = False

    def forward(self, feeds: Feeds) -> dict[str, Array]:
        return {**feeds, **dict(zip(self.whole.outputs, self.whole.run(feeds), strict=True))}

    def outputs(self, values: Feeds, count: int) -> Iterator[tuple[int, Array, Array]]:
        """For NO_UNIT and then each unit that matters: the samples that it can change, and their outputs without it."""
        if self.output in self._cached:
            return
        everyone = np.arange(count)
        if self._rest is None:
            self._open_rest(values, count)
        yield NO_UNIT, everyone, self._run(values, NO_UNIT, None)
        alive = self._alive(values, count)
        for unit in self.group.units.tolist():
            rows = np.flatnonzero(alive[unit])
            if len(rows):
                yield unit, rows, self._run(values, unit, rows if len(rows) < count else None)

    def _alive(self, values: Feeds, count: int) -> Array:
        """For each unit, the samples on which it is not zero."""
        alive = np.zeros((self.unit_count + 1, count), bool)
        for reader in self.readers:
            nonzero = np.moveaxis(values[reader.tensor] != 0, reader.axis, 0)
            by_sample = nonzero.reshape(len(nonzero), count if self._separable else 1, -1).any(axis=2)
            np.logical_or.at(alive, reader.units, by_sample)
        return alive

    def _run(self, values: Feeds, unit: int, rows: Array | None) -> Array:
        assert self._rest is not None
        return self._rest.run(self._feeds(values, unit, rows))[0]

    def _feeds(self, values: Feeds, unit: int, rows: Array | None) -> dict[str, Array]:
        chosen = slice(None) if rows is None else rows
        feeds = {name: values[name] if rows is None else values[name][rows] for name in self._cached}
        for reader in self.readers:
            source, mine = values[reader.tensor], reader.units == unit
            if reader.layer is None:
                feeds[reader.own("mask")] = along(~mine, reader.axis, source.ndim).astype(source.dtype)
                continue
            positions = np.flatnonzero(mine) if mine.any() else np.array([0])
            weight = self._weights[reader].take(positions, 1 - reader.layer.filter_axis)
            feeds[reader.own("before")] = values[reader.node.output][chosen]
            feeds[reader.own("data")] = source.take(positions, reader.axis)[chosen]
            feeds[reader.own("weight")] = weight if mine.any() else np.zeros_like(weight)
        return feeds

    def _rest_of_graph(self) -> tuple[list[Node], list[str]]:
        """The nodes between the readers and the output, and the tensors that they take from the whole model's run."""
        changed = self.graph.descendants(name for reader in self.readers for name in reader.node.outputs)
        updated = {reader.node for reader in self._updated}
        needed, nodes, cached = {self.output}, [], []
        for node in reversed(self.graph.nodes):
            wanted = [name for name in node.outputs if name in needed]
            if wanted and node in updated:
                nodes.append(node)
            elif wanted and (wanted[0] in changed or wanted[0] in self.graph.constants):
                nodes.append(node)
                needed.update(node.reads)
            else:
                cached += wanted
        return nodes[::-1], cached + [spec.name for spec in self.graph.inputs if spec.name in needed]

    def _rest_nodes(self) -> Iterator[onnx.NodeProto]:
        for node in self._nodes:
            copy = onnx.NodeProto()
            copy.CopyFrom(node.proto)
            readers = [reader for reader in self.readers if reader.node is node]
            if readers and (reader := readers[0]).layer:
                copy.input[:] = [reader.own("data"), reader.own("weight")][:: -1 if reader.port else 1]
                copy.output[0] = reader.own("contribution")
                yield copy
                yield helper.make_node("Sub", [reader.own("before"), copy.output[0]], [node.output])
                continue
            for reader in readers:
                yield helper.make_node("Mul", [copy.input[reader.port], reader.own("mask")], [reader.own("masked")])
                copy.input[reader.port] = reader.own("masked")
            yield copy

    def _open_rest(self, values: Feeds, count: int) -> None:
        graph, inputs = self.graph, {}
        for name, array in self._feeds(values, NO_UNIT, None).items():
            shape = (UNKNOWN if axis == 0 or name.startswith(SLICED) else size for axis, size in enumerate(array.shape))
            inputs[name] = TensorType(helper.np_dtype_to_tensor_dtype(array.dtype), tuple(shape))
        read = (name for node in self._nodes for name in node.reads if name not in graph.producer)
        constants = {name: weight for name in read if (weight := graph.weight(name))}
        self._rest = open_part(graph, self._rest_nodes(), inputs, constants, [self.output])
        self._separable = count > 1 and self._samples_are_rows(values, count)

    def _samples_are_rows(self, values: Feeds, count: int) -> bool:
        """Whether the rest of the graph can run on some of the samples. Only a trial can tell."""
        if any(values[name].shape[:1] != (count,) for name in self._inputs) or any(
            one.axis == 0 for one in self.readers
        ):
            return False
        rows = np.array([count - 1, 0][: count - 1])
        try:
            found, expected = self._run(values, NO_UNIT, rows), values[self.output][rows]
        except RunError:
            return False
        return found.shape == expected.shape and np.allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def _readers(coupling: Coupling, masked: Graph, group: Group) -> list[Reader]:
    constants, found = coupling.traced.graph.constants, []
    for node, site in coupling.sites.items():
        for port, axis in site.sums:
            units = coupling.units(site.ports[port][axis])
            if node.inputs[port] not in constants and units is not None and np.isin(units, group.units).any():
                found.append((node, port, axis % len(site.ports[port]), units))
    changed = masked.descendants(node.output for node, *_ in found)
    layers = {(layer.node, layer.data_port): layer for layer in coupling.layers if layer.plain and layer.groups == 1}
    readers = []
    for node, port, axis, units in found:
        twin = masked.producer[node.output]
        readers.append(
            Reader(twin, port, axis, units, None if twin.inputs[port] in changed else layers.get((node, port)))
        )
    return readers
