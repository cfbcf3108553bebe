"""Identity operators that keep a runtime's optimizer away from the float nodes of an int8 model.

Each uses an operator that the rewrite in question does not look through, and that is not removed before it runs.
"""

from collections.abc import Collection

import numpy as np

from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.passes.int8.builder import QdqBuilder
from planc.passes.int8.region import Region, find_redundant_attributes, matches_attributes


def insert_barriers(builder: QdqBuilder, region: Region, quantized_floats: Collection[str]) -> None:
    """`quantized_floats` are the tensors from outside the region that a QuantizeLinear reads."""
    traced, spec, editor = builder.traced, builder.spec, builder.editor
    downstream = traced.graph.descendants(layer.output for layer in region.layers)
    quantized_inputs = {*quantized_floats, *(layer.data for layer in region.layers)}
    integer_nodes = region.nodes | {layer.node for layer in region.layers}
    for node in traced.graph.nodes:
        name = node.input(0)
        if node in integer_nodes or name not in downstream or traced.dtype(name) != np.float32:
            continue
        if spec.isolates_float_nodes and _would_be_quantized(builder, region, node, quantized_inputs):
            editor.set_input(node, 0, editor.insert(node, "Sum", [name]))
        elif matches_attributes(node, spec.layout_sensitive_attributes):
            editor.set_input(node, 0, editor.insert(node, "Einsum", [name], equation="...->..."))
        elif spec.guards_float_max_pool and node.op == "MaxPool":
            editor.set_input(
                node, 0, editor.insert(node, "Mul", [editor.constant(np.ones((), np.float32), "one"), name])
            )


def isolate_pooling(builder: QdqBuilder, reader: Node, name: str) -> str:
    """Return what to quantize for the float tensor `name`.

    The runtime would move QuantizeLinear above a MaxPool, whose integer kernel is slow in a float layer's layout.
    """
    producer = builder.traced.graph.producer.get(name)
    if builder.spec.isolates_float_nodes and producer and producer.op == "MaxPool":
        return builder.editor.insert(reader, "Sum", [name])
    return name


def _would_be_quantized(builder: QdqBuilder, region: Region, node: Node, quantized_inputs: set[str]) -> bool:
    """Whether a node that must stay float lies between a DequantizeLinear and a QuantizeLinear.

    The runtime looks through clips and scale-preserving operators.
    """
    graph, spec = builder.traced.graph, builder.spec
    is_unsupported = node.op in spec.requantizing_operators and matches_attributes(node, spec.unsupported_attributes)
    if not (is_unsupported or has(node.op, Trait.LAYER) or find_redundant_attributes(node)):
        return False
    producer = graph.producer.get(node.input(0))
    while producer not in region.nodes:
        if producer is None or producer.op not in spec.scale_preserving_operators:
            return False
        producer = graph.producer.get(producer.input(0))
    transparent = spec.scale_preserving_operators | spec.clip_operators
    names = [node.output]
    for name in names:
        names += [output for user in graph.users[name] if user.op in transparent for output in user.outputs]
    return not quantized_inputs.isdisjoint(names)
