"""The reference for a channel cut."""

from planc.base.arrays import Array
from planc.coupling.solver import Coupling
from planc.graph.operators import Trait, has
from planc.graph.weights import along
from planc.passes.reference import Reference, around_choices, branch_ends


def masked_channels(coupling: Coupling, keep: Array, *, zero: bool = False) -> Reference:
    """Removed channels are zeroed wherever they would be summed."""
    traced = coupling.traced
    reference = Reference(traced, zeroed=zero)
    for node, site in coupling.sites.items():
        for port, axis in site.sums:
            activation = node.inputs[port] not in traced.graph.constants or node.output in traced.graph.constants
            # A recurrence sums over its own state, which no input holds: there, the weight is masked instead.
            masked = activation or has(node.op, Trait.RECURS)
            if masked and (mask := coupling.kept(site.ports[port][axis], keep)) is not None:
                reference.mask(node, port, along(mask, axis, len(site.ports[port])))
        for port, axis in site.statistics:
            if (mask := coupling.kept(site.ports[port][axis], keep)) is not None:
                reference.narrow(node, port, axis, mask)
        for axis in site.normalized:
            if (mask := coupling.kept(coupling.axis(node.output, axis), keep)) is not None:
                reference.widen(node, axis, mask)
    for name in [
        *(layer.output for layer in coupling.layers if not zero),
        *around_choices(traced),
        *branch_ends(traced),
    ]:
        masks = enumerate(coupling.kept(axis, keep) for axis in coupling.tensors.get(name, ()))
        reference.kept[name] = {axis: mask for axis, mask in masks if mask is not None}
    return reference
