"""Initializers that are also inputs. ONNX makes them default values, but exporters also list plain weights so."""

from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, form, has, parameter_ports

FIRST_IR_WITH_UNLISTED_INITIALIZERS = 4


def input_defaults(graph: Graph) -> set[str]:
    """The inputs with a default that are no operand of a layer. They stay inputs, and keep their shape."""
    listed = {value.name for value in graph.proto.graph.input if value.name in graph.stored}
    if not listed or graph.proto.ir_version < FIRST_IR_WITH_UNLISTED_INITIALIZERS:
        return set()
    readers = {name: graph.uses(name) for name in listed}
    others = {name for name in listed if not all(_is_operand(*reader) for reader in readers[name])}
    # A bias in an Add looks like any other input, unless the exporter has listed the kernels too.
    if any(len(graph.stored[name].dims) > 1 and readers[name] for name in listed - others):
        others -= {name for name in others if all(_is_bias(graph, name, *reader) for reader in readers[name])}
    return others | (listed & set(graph.outputs))


def _is_operand(node: Node, port: int) -> bool:
    op, _, quantized = form(node.op)
    scales = port > 0 and (quantized or has(op, Trait.NORMALIZES | Trait.QUANTIZES))
    return scales or port in parameter_ports(node.op) or (op, port) == ("Gather", 0)


def _is_bias(graph: Graph, name: str, node: Node, port: int) -> bool:
    """Or a scale: one value for each channel, and no axis for the batch."""
    if _is_operand(node, port):
        return True
    sizes = graph.stored[name].dims
    follows_convolution = any(
        has(graph.producer[read].op, Trait.CONVOLVES) for read in node.reads if read in graph.producer
    )
    is_vector = sum(size > 1 for size in sizes) == 1 and (sizes[0] > 1 or follows_convolution)
    return is_vector and node.op in ("Add", "Sub", "Mul", "Div")
