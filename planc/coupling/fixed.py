"""What cannot be cut, and why."""

from collections import Counter

from planc.coupling.groups import find_groups
from planc.coupling.site import RULES
from planc.coupling.slots import Reason
from planc.coupling.solver import Coupling
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.operators import Trait, form, has

MOST_LISTED = 3


def fixed_layers(coupling: Coupling) -> dict[Layer, list[Reason]]:
    """Those with outputs that cannot be removed. A group's last unit is among them where it is the only one."""
    found = {layer: coupling.why_fixed(layer) for layer in coupling.layers}
    for group in find_groups(coupling):
        for layer in group.layers if group.size == 1 else ():
            found[layer].append(Reason(group.name, "its channels can only go all together, which would leave none"))
    return {layer: reasons for layer, reasons in found.items() if reasons}


def fixed_weights(coupling: Coupling, holders: list[Node]) -> dict[Node, list[Reason]]:
    """The matrices of `holders` that are no layers and cannot shrink, and layers whose weights are not constant."""
    traced, layers = coupling.traced, {layer.node for layer in coupling.layers}
    found = {node: [reason] for node in traced.graph.nodes if node not in layers and (reason := _fed(coupling, node))}
    for node in holders:
        matrix = any(name in traced.known and sum(size > 1 for size in traced[name] or ()) > 1 for name in node.reads)
        axis = coupling.axis(node.output, -1)
        if node not in layers and (matrix or node.op not in RULES) and coupling.units(axis) is None:
            found.setdefault(node, coupling.why_held(node, axis))
    return found


def why_nothing_can_go(coupling: Coupling) -> str:
    """For a model in which no channel can be removed."""
    held = Counter(reasons[0] for reasons in fixed_layers(coupling).values())
    held.update(filter(None, (_fed(coupling, node) for node in coupling.traced.graph.nodes)))
    if held:
        return f"every layer is fixed ({'; '.join(str(reason) for reason, _ in held.most_common(MOST_LISTED))})"
    unknown = sorted({node.op for node in coupling.traced.graph.nodes if "." in node.op and node.op not in RULES})
    return "the model has no layer with constant weights" + (f" outside {', '.join(unknown)}" if unknown else "")


def _fed(coupling: Coupling, node: Node) -> Reason | None:
    """Two activations may meet in a product. Other layers take a weight, as does a product that reads an input."""
    traced, (op, ports, _) = coupling.traced, form(node.op)
    if not has(op, Trait.LAYER | Trait.RECURS) or any(traced.is_constant(node.input(port)) for port in ports[:2]):
        return None
    weight = node.input(ports[1])
    if has(op, Trait.MULTIPLIES) and (weight in traced.graph.producer or traced.rank(weight) != 2):
        return None
    return Reason(node.label, f"{node.op} takes its weight {weight!r} at run time")
