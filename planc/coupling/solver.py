"""Runs each node's rule, and numbers the classes that can be removed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import planc.coupling.rules  # noqa: F401
from planc.base.arrays import Array
from planc.coupling.causes import unknown_shape_cause
from planc.coupling.site import RULES, Options, RefusalError, Site, Tracing
from planc.coupling.slots import FREE, Axis, Reason
from planc.graph.defaults import input_defaults
from planc.graph.layers import Layer, find_all_layers
from planc.graph.model import Node
from planc.graph.scopes import IF
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced

FIXED = -1
"""In place of a unit: the position stays. A mask over units has one more entry, always True, that this indexes."""
INPUT_CAUSE = "an input of the model"
DEFAULT_INPUT_CAUSE = "an input of the model, with a default value"
OUTPUT_CAUSE = "an output of the model"
UNOWNED = Reason("", "no layer produces these channels")


@dataclass(frozen=True, eq=False)
class Coupling:
    """A unit is a set of positions, over all tensors, that can only be removed together."""

    traced: Traced
    layers: list[Layer]
    sites: dict[Node, Site]
    tensors: dict[str, list[Axis]]
    shared: list[str]
    """The kernels that several nodes read, and the inputs with a default. Each has one shape for all its uses."""
    unit_count: int
    _unit_of_slot: Array
    _reason_of_slot: Array
    _reasons: list[Reason]

    def units(self, axis: Axis | None) -> Array | None:
        """The unit at each position, or None if the whole axis stays."""
        if axis is None or axis.slots is None:
            return None
        units: Array = self._unit_of_slot[axis.slots]
        return units if (units != FIXED).any() else None

    def axis(self, name: str, index: int) -> Axis | None:
        axes = self.tensors.get(name, ())
        return axes[index] if -len(axes) <= index < len(axes) else None

    def port_axis(self, node: Node, port: int, index: int) -> Axis | None:
        axes = self.sites[node].ports.get(port, ()) if node in self.sites else ()
        return axes[index] if -len(axes) <= index < len(axes) else None

    def outputs_of(self, layer: Layer) -> Array | None:
        return self.units(self.axis(layer.output, layer.output_axis))

    def inputs_of(self, layer: Layer) -> Array | None:
        return self.units(self.port_axis(layer.node, layer.data_port, layer.input_axis))

    def kept(self, axis: Axis | None, keep: Array) -> Array | None:
        """Which positions survive a mask over units, or None if all do."""
        if axis is None or axis.slots is None:
            return None
        mask: Array = keep[self._unit_of_slot[axis.slots]]
        return None if mask.all() else mask

    def keep_all(self) -> Array:
        return np.ones(self.unit_count + 1, bool)

    def why_fixed(self, layer: Layer) -> list[Reason]:
        """What holds those of a layer's outputs that cannot be removed."""
        return self.why_held(layer.node, self.axis(layer.output, layer.output_axis))

    def why_held(self, node: Node, axis: Axis | None) -> list[Reason]:
        """The same for any axis of a node's operands or outputs."""
        if axis is None:
            cause = unknown_shape_cause(self.traced, node) if node.op in RULES else "has no pruning rule"
            return [Reason(node.label, f"{node.op} {cause}")]
        if axis.slots is None:
            return [self._reasons[axis.reason]]
        held = self._reason_of_slot[axis.slots[self._unit_of_slot[axis.slots] == FIXED]]
        return [UNOWNED if reason == FREE else self._reasons[reason] for reason in np.unique(held)]

    def distinct_axes(self) -> Iterator[Array]:
        """The units along each axis of each tensor, once for each different arrangement."""
        visited, seen = set(), set()
        for axis in (axis for axes in self.tensors.values() for axis in axes):
            if id(axis.slots) not in visited:
                visited.add(id(axis.slots))
                if (units := self.units(axis)) is not None and (key := units.tobytes()) not in seen:
                    seen.add(key)
                    yield units


def couple(traced: Traced, options: Options) -> Coupling:
    graph, tracing = traced.graph, Tracing(traced, options)
    slots = tracing.slots
    for spec in graph.inputs:
        reason = slots.reason(Reason(spec.name, INPUT_CAUSE))
        tracing.tensors[spec.name] = [Axis(size, None, reason) for size in traced[spec.name] or ()]
    layers = find_all_layers(traced)
    if not options.parted:
        for name in shared_kernels(graph, layers):
            tracing.shared[name] = list(map(Site(tracing, graph.users[name][0]).fresh, traced[name] or ()))
        for name in sorted(input_defaults(graph)):
            reason = slots.reason(Reason(name, DEFAULT_INPUT_CAUSE))
            tracing.shared[name] = [Axis(size, None, reason) for size in traced[name] or ()]
    sites = {node: _trace(tracing, node) for node in graph.nodes if graph.source(node.output) not in graph.stored}
    for name in graph.outputs:
        for axis in tracing.tensors.get(name, ()):
            slots.pin(axis, slots.reason(Reason(name, OUTPUT_CAUSE)))
    roots, reasons = slots.solve(lambda: _dead_slots(traced, layers, sites))

    produced = np.zeros(len(roots), bool)
    for layer in layers:
        if (axes := tracing.tensors.get(layer.output)) and (made := axes[layer.output_axis].slots) is not None:
            produced[roots[made]] = True
    removable = produced & (reasons == FREE)
    unit_of_slot = np.where(removable, np.cumsum(removable) - 1, FIXED)[roots]
    return Coupling(
        traced,
        layers,
        sites,
        tracing.tensors,
        list(tracing.shared),
        int(removable.sum()),
        unit_of_slot,
        reasons,
        slots.reasons,
    )


def _dead_slots(traced: Traced, layers: list[Layer], sites: dict[Node, Site]) -> Array:
    found = [np.empty(0, np.int64)]
    for layer in layers:
        axes = sites[layer.node].ports.get(layer.weight_port)
        slots = None if axes is None or layer.depthwise else axes[layer.filter_axis].slots
        if slots is None or (weight := traced.weight(layer.weight)) is None:
            continue
        others = tuple(axis for axis in range(len(weight.shape)) if axis != layer.filter_axis)
        live = [(block != 0).any(axis=others) for block in weight.blocks()]
        found.append(slots[~(np.any(live, axis=0) if layer.filter_axis else np.concatenate(live))])
    return np.concatenate(found)


def _trace(tracing: Tracing, node: Node) -> Site:
    site, control = Site(tracing, node), tracing.traced.control
    if not control.idle.isdisjoint(node.outputs):
        branching = next(marker for marker, _ in control.scope(node) if marker.op == IF)
        site.refuse("has a branch that cannot run at this input size; choose another with --shape", branching)
        return site
    try:
        if node.op not in RULES:
            raise RefusalError("has a subgraph that is not followed" if node.has_subgraph else "has no pruning rule")
        if node in tracing.traced.rejected and any(tracing.traced.size(name) is None for name in node.reads):
            raise RefusalError(unknown_shape_cause(tracing.traced, node))
        if node in tracing.traced.rejected:  # Rules trust the specification, so this node is left for the runtime.
            raise RefusalError("has operands or attributes that its specification does not allow")
        RULES[node.op](site)
        site.close()
    except RefusalError as refusal:
        site.refuse(str(refusal))
    return site
